//! An agent's shepherds: the busy ones, and a few idle ones that save the next job a fork.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    os::unix::net::UnixStream,
    path::Path,
};

use forte_registry::net::Channel;
use forte_statemachine::RunId;
use tokio::sync::mpsc;

use super::{ledger::Ledger, outbox::Outbox, worker::Event};
use crate::{
    node::{
        Nursery,
        shared_buffer::SharedBuffer,
        socket,
        wire::{Fed, FromShepherd, ToShepherd},
    },
    protocol::Link,
};

/// The most idle shepherds that are kept.
const IDLE: usize = 16;

/// Tells connections to shepherds apart. Unlike a slot, it is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ShepherdId(u64);

#[derive(Debug)]
struct Shepherd {
    outbox: Outbox<ToShepherd>,
    /// Its place in the ledger, and the name of its socket.
    slot: usize,
    run: Option<RunId>,
    fed: Option<Fed>,
}

#[derive(Debug)]
pub(super) struct Flock {
    nursery: Nursery,
    inbox: mpsc::Sender<Event>,
    shepherds: BTreeMap<ShepherdId, Shepherd>,
    busy: BTreeMap<RunId, ShepherdId>,
    idle: Vec<ShepherdId>,
    /// Those that keep processes of an ended run, with a description of the processes.
    keeping: BTreeMap<ShepherdId, (RunId, String)>,
    /// Descriptions of the kept processes that have been killed after all.
    pub killed: Vec<String>,
    connections: u64,
}

impl Flock {
    pub fn new(nursery: Nursery, inbox: mpsc::Sender<Event>) -> Self {
        let (shepherds, busy, idle, keeping, killed) = Default::default();
        Self { nursery, inbox, shepherds, busy, idle, keeping, killed, connections: 0 }
    }

    /// Closes every connection.
    pub fn into_nursery(self) -> Nursery {
        self.nursery
    }

    /// Connects to the shepherd that an earlier agent gave `run`.
    pub fn adopt(&mut self, slot: usize, run: RunId, path: &Path) -> io::Result<()> {
        let id = self.connect(socket::at(path, UnixStream::connect)?, None, slot)?;
        self.occupy(id, run);
        Ok(())
    }

    /// Finds a shepherd for `run`, records that in the ledger, and returns its slot.
    pub fn engage(&mut self, run: RunId, ledger: &mut Ledger) -> io::Result<usize> {
        let id = match self.idle.last() {
            Some(&id) => id,
            None => {
                let used: BTreeSet<_> = self.shepherds.values().map(|it| it.slot).collect();
                let is_free = |slot: &usize| {
                    !used.contains(slot) && ledger.slots.get(*slot).is_none_or(Option::is_none)
                };
                let (socket, buffer) = self.nursery.shepherd()?;
                let id = self.connect(
                    socket,
                    buffer,
                    (0..usize::MAX).find(is_free).unwrap_or_default(),
                )?;
                self.idle.push(id);
                id
            }
        };
        let slot = self.shepherds[&id].slot;
        ledger.record(slot, Some(run))?;
        self.idle.pop();
        self.occupy(id, run);
        Ok(slot)
    }

    fn connect(
        &mut self,
        socket: UnixStream,
        buffer: Option<SharedBuffer>,
        slot: usize,
    ) -> io::Result<ShepherdId> {
        socket.set_nonblocking(true)?;
        let (reader, writer) = tokio::net::UnixStream::from_std(socket)?.into_split();
        self.connections += 1;
        let id = ShepherdId(self.connections);
        let link = link_to_shepherd(Channel::from_halves(reader, writer), buffer);
        let (outbox, pump) =
            Outbox::pump(link, self.inbox.clone(), move |message| Event::Shepherd(id, message));
        tokio::spawn(pump);
        self.shepherds.insert(id, Shepherd { outbox, slot, run: None, fed: None });
        Ok(id)
    }

    fn occupy(&mut self, id: ShepherdId, run: RunId) {
        self.shepherds.entry(id).and_modify(|it| (it.run, it.fed) = (Some(run), None));
        self.busy.insert(run, id);
    }

    pub fn run_of(&self, id: ShepherdId) -> Option<RunId> {
        self.shepherds.get(&id)?.run
    }

    /// Sends to the shepherd of `run`, and says whether there is one.
    pub fn send(&mut self, run: RunId, message: ToShepherd) -> bool {
        let shepherd = self.busy.get(&run).and_then(|id| self.shepherds.get_mut(id));
        shepherd.map(|shepherd| shepherd.outbox.send(message)).is_some()
    }

    pub fn send_to_all_busy(&mut self, message: impl Fn() -> ToShepherd) {
        let busy = self.shepherds.values_mut().filter(|shepherd| shepherd.run.is_some());
        busy.for_each(|shepherd| shepherd.outbox.send(message()));
    }

    pub fn fed(&self, run: RunId) -> Option<Fed> {
        self.shepherds.get(self.busy.get(&run)?)?.fed
    }

    pub fn set_fed(&mut self, id: ShepherdId, fed: Fed) {
        self.shepherds.entry(id).and_modify(|shepherd| shepherd.fed = Some(fed));
    }

    /// The shepherd has finished its run.
    pub fn rest(&mut self, id: ShepherdId) {
        if self.idle.len() == IDLE {
            self.dismiss(id);
        } else if let Some(run) = self.shepherds.get_mut(&id).and_then(|it| it.run.take()) {
            self.busy.remove(&run);
            self.idle.push(id);
        }
    }

    /// The shepherd has finished its run, but keeps `processes` that the ranks left running.
    pub fn keep(&mut self, id: ShepherdId, processes: String) {
        if let Some(run) = self.shepherds.get_mut(&id).and_then(|it| it.run.take()) {
            self.busy.remove(&run);
            self.keeping.insert(id, (run, processes));
        }
    }

    /// Lets every process that is being kept live on.
    pub fn spare_kept(&mut self) {
        for id in std::mem::take(&mut self.keeping).into_keys() {
            self.shepherds.entry(id).and_modify(|it| it.outbox.send(ToShepherd::Spare));
        }
    }

    /// Has the processes killed that are kept of the `chosen` runs, and notes which they were.
    pub fn kill_kept(&mut self, chosen: impl Fn(RunId) -> bool) {
        let doomed: Vec<_> = self.keeping.extract_if(.., |_, (run, _)| chosen(*run)).collect();
        for (id, (_, processes)) in doomed {
            self.dismiss(id);
            self.killed.push(processes);
        }
    }

    pub fn dismiss(&mut self, id: ShepherdId) {
        self.keeping.remove(&id);
        if let Some(run) = self.shepherds.remove(&id).and_then(|shepherd| shepherd.run) {
            self.busy.remove(&run);
        }
        self.idle.retain(|&idle| idle != id);
    }
}

/// Like `Link::from`, but for messages that records may follow.
fn link_to_shepherd(
    channel: Channel,
    mut buffer: Option<SharedBuffer>,
) -> Link<ToShepherd, FromShepherd> {
    let (near, Link { tx, mut rx }) = Link::pair();
    let (mut sender, mut receiver) = channel.split::<ToShepherd, FromShepherd>();
    tokio::spawn(async move {
        let deliver = async {
            while let Ok(Some((message, rest))) = receiver.recv_with_rest().await
                && tx.send(message.with_records(rest, buffer.as_mut())).await.is_ok()
            {}
        };
        tokio::select! {
            _ = sender.forward(&mut rx) => {}
            () = deliver => {}
        }
    });
    near
}
