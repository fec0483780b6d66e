//! A node's server without its sockets: bytes from connections in, bytes for connections out.

use std::{collections::HashMap, mem, path::PathBuf};

use bytes::{Bytes, BytesMut};
use forte_statemachine::Rank;

use super::{
    Notice,
    environment::{Machine, TopologyFile},
    exchange::{Exchange, Operation},
    pmi1,
    pmix::{self, Client, Pmix, Tag},
    world::View,
};

/// The most requests that a connection may have waiting.
const MAX_WAITING: usize = 4096;

/// Names a connection. Never reused, so a late reply cannot reach the wrong one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct ConnectionId(pub u64);

/// Input after which a connection cannot go on, and is closed.
#[derive(Debug, PartialEq)]
pub(super) struct Violation;

/// What a protocol makes of a request.
pub(super) enum Step<Owed> {
    Reply(Bytes),
    Wait(Operation, Owed),
    /// The protocol has no reply to it.
    Silent,
}

/// Who waits for an operation, and for what kind of reply.
pub(super) enum Ticket {
    Pmi1(ConnectionId, pmi1::Owed),
    Pmix(ConnectionId, Client, Tag, pmix::Owed),
}

enum Protocol {
    Pmi1(Rank, pmi1::Parser),
    /// PMIx, before the client has said who it is.
    Stranger,
    Pmix(Client),
}

struct Connection {
    protocol: Protocol,
    input: BytesMut,
    waiting: usize,
}

pub(super) struct Service {
    pub exchange: Exchange<Ticket>,
    pub pmix: Pmix,
    pub topology: Option<TopologyFile>,
    connections: HashMap<ConnectionId, Connection>,
    output: Vec<(ConnectionId, Bytes)>,
}

impl Service {
    pub fn new(view: View, machine: Machine, directory: PathBuf) -> Self {
        let (exchange, pmix) = (Exchange::new(view), Pmix::new(machine, directory));
        Self { exchange, pmix, topology: None, connections: HashMap::new(), output: Vec::new() }
    }

    /// Takes on a PMI-1 connection if it belongs to a rank, or else a PMIx one.
    pub fn open(&mut self, id: ConnectionId, rank: Option<Rank>) {
        let pmi1 = |rank| Protocol::Pmi1(rank, pmi1::Parser::default());
        let protocol = rank.map_or(Protocol::Stranger, pmi1);
        self.connections.insert(id, Connection { protocol, input: BytesMut::new(), waiting: 0 });
    }

    pub fn close(&mut self, id: ConnectionId) {
        self.connections.remove(&id);
    }

    /// The rank behind a connection, once that is known.
    pub fn rank_of(&self, id: ConnectionId) -> Option<Rank> {
        match self.connections.get(&id)?.protocol {
            Protocol::Pmi1(rank, _) | Protocol::Pmix(Client { rank, .. }) => Some(rank),
            Protocol::Stranger => None,
        }
    }

    /// Serves every request that these bytes complete.
    pub fn receive(&mut self, id: ConnectionId, bytes: &[u8]) -> Result<(), Violation> {
        self.connections.get_mut(&id).ok_or(Violation)?.input.extend_from_slice(bytes);
        loop {
            let connection = self.connections.get_mut(&id).ok_or(Violation)?;
            let Connection { protocol, input, waiting } = connection;
            if *waiting > MAX_WAITING {
                return Err(Violation);
            }
            match protocol {
                Protocol::Pmi1(rank, parser) => {
                    let Some(request) = parser.next(input)? else { return Ok(()) };
                    let rank = *rank;
                    match pmi1::serve(&mut self.exchange, self.topology.as_mut(), rank, &request) {
                        Step::Reply(line) => self.output.push((id, line)),
                        Step::Wait(operation, owed) => {
                            *waiting += 1;
                            self.exchange.start(Ticket::Pmi1(id, owed), rank, operation);
                        }
                        Step::Silent => {}
                    }
                }
                Protocol::Stranger => {
                    let Some(hello) = pmix::next_hello(input)? else { return Ok(()) };
                    let (reply, client) = Pmix::greet(&mut self.exchange, hello);
                    self.output.push((id, reply));
                    *protocol = Protocol::Pmix(client.ok_or(Violation)?);
                }
                &mut Protocol::Pmix(client) => {
                    let Some((tag, body)) = pmix::next_message(input)? else { return Ok(()) };
                    let step = self.pmix.serve(&mut self.exchange, client, body);
                    self.follow_pmix(id, client, tag, step);
                }
            }
            // PMI-1 has no tags, so a reply that is ready must precede the next.
            self.settle();
        }
    }

    fn follow_pmix(&mut self, id: ConnectionId, client: Client, tag: Tag, step: Step<pmix::Owed>) {
        match step {
            Step::Reply(body) => self.output.extend([(id, pmix::header(tag, &body)), (id, body)]),
            Step::Wait(operation, owed) => {
                self.connections.entry(id).and_modify(|connection| connection.waiting += 1);
                self.exchange.start(Ticket::Pmix(id, client, tag, owed), client.rank, operation);
            }
            Step::Silent => {}
        }
    }

    /// Turns finished operations into replies.
    fn settle(&mut self) {
        while let outcomes = self.exchange.take_outcomes()
            && !outcomes.is_empty()
        {
            for (ticket, result) in outcomes {
                let (Ticket::Pmi1(id, _) | Ticket::Pmix(id, ..)) = ticket;
                let Some(connection) = self.connections.get_mut(&id) else { continue };
                connection.waiting -= 1;
                match ticket {
                    Ticket::Pmi1(_, owed) => self.output.push((id, owed.reply(result))),
                    Ticket::Pmix(_, client, tag, owed) => {
                        let step = self.pmix.resume(&mut self.exchange, client, owed, result);
                        self.follow_pmix(id, client, tag, step);
                    }
                }
            }
        }
    }

    /// What to write to each connection, in order.
    pub fn take_output(&mut self) -> Vec<(ConnectionId, Bytes)> {
        self.settle();
        mem::take(&mut self.output)
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        self.exchange.take_notices()
    }
}
