//! The sockets of a node's server. Nothing here waits for a rank.

mod peer;
mod socket;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeSet, HashMap},
    fs::{self, DirBuilder},
    io,
    mem::MaybeUninit,
    net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpListener, TcpStream},
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::fs::DirBuilderExt,
    },
    path::{Path, PathBuf},
    sync::Arc,
};

use forte_statemachine::{Rank, placement::NodeShare};
use rustix::event::{Timespec, epoll};

use self::socket::{Closed, Socket};
use super::{
    Downstream, Notice, World,
    environment::{Command, Environment, Machine, Variables, localities},
    service::{ConnectionId, Service},
    world::View,
};

const LISTENER: ConnectionId = ConnectionId(0);
/// Beyond this many for each rank, PMIx connections are turned away.
const MAX_SOCKETS_PER_RANK: usize = 8;
/// How often to read from a rank that has exited. Its children may still be writing.
const LAST_READS: usize = 64;

/// The PMI-1 and PMIx server for one run on one node.
///
/// Its descriptor is readable when [`poll`](Self::poll) has work to do. Call that also after
/// telling it anything.
pub(crate) struct Server {
    epoll: OwnedFd,
    /// Gone once it has failed.
    listener: Option<TcpListener>,
    address: SocketAddrV4,
    sockets: HashMap<ConnectionId, Socket>,
    last_id: ConnectionId,
    /// Each rank's PMI-1 connection.
    attached: HashMap<Rank, ConnectionId>,
    /// Every PMIx connection.
    accepted: Vec<ConnectionId>,
    service: Service,
    environment: Environment,
    /// What [`prepare`](Self::prepare) needs, until it has run.
    unprepared: Option<(NodeShare, PathBuf)>,
    topology_file: PathBuf,
    litter: BTreeSet<PathBuf>,
}

impl Server {
    /// Listens on loopback for the ranks of this node's `share`.
    ///
    /// `directory` must not exist. It is made if a rank needs it.
    pub fn new(world: Arc<World>, share: &NodeShare, directory: &Path) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        listener.set_nonblocking(true)?;
        // Every rank connects at once, and one that overflows the backlog loses a second.
        rustix::net::listen(&listener, i32::MAX)?;
        let address = SocketAddrV4::new(Ipv4Addr::LOCALHOST, listener.local_addr()?.port());
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(
            &epoll,
            &listener,
            epoll::EventData::new_u64(LISTENER.0),
            epoll::EventFlags::IN,
        )?;

        let machine = Machine::holding(share, &world);
        let view = View { world, local: share.ranks.clone() };
        let environment = Environment::new(view.clone(), machine.clone(), share, address);
        Ok(Self {
            epoll,
            listener: Some(listener),
            address,
            sockets: HashMap::new(),
            last_id: LISTENER,
            attached: HashMap::new(),
            accepted: Vec::new(),
            service: Service::new(view, machine, directory.to_owned()),
            unprepared: Some((share.clone(), directory.to_owned())),
            environment,
            topology_file: directory.with_extension("xml"),
            litter: BTreeSet::new(),
        })
    }

    /// The variables to set for the ranks of one program.
    pub fn job_environment(&mut self, command: &Command) -> Variables {
        let variables = self.environment.for_program(command);
        if self.service.topology.is_none()
            && let Some(mut topology) = self.environment.topology.take()
        {
            topology.destination = self.topology_file.clone();
            self.service.exchange.notify(Notice::Cleanup(self.topology_file.clone()));
            self.service.topology = Some(topology);
        }
        self.service.pmix.provided.extend(variables.clone());
        variables
    }

    /// The variables to set for one rank.
    pub fn rank_environment(&self, rank: Rank) -> Variables {
        vec![("PMIX_RANK".into(), rank.to_string().into())]
    }

    /// The start-up remedies among the variables given so far.
    pub fn tuned(&self) -> &[(String, String)] {
        self.environment.tuned()
    }

    /// Takes this end of the socket that a rank knows as `PMI_FD`.
    pub fn attach(&mut self, rank: Rank, socket: OwnedFd) -> io::Result<()> {
        let id = self.open(socket, Some(rank))?;
        self.attached.insert(rank, id);
        Ok(())
    }

    /// Releases the ranks at whole-job fences up to `count`.
    pub fn open_fences(&mut self, count: u32) {
        self.service.exchange.open_fences(count);
    }

    /// Takes a message from the hub.
    pub fn deliver(&mut self, message: Downstream) {
        self.service.exchange.deliver(message.0);
    }

    /// Tells the hub everything again, after messages in either direction may have been lost.
    pub fn resend(&mut self) {
        self.service.exchange.resend();
    }

    /// Serves the ranks that have written something, and sends the replies that are ready.
    pub fn poll(&mut self) -> Vec<Notice> {
        let mut events = [MaybeUninit::uninit(); 256];
        if let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default())) {
            for event in events {
                match ConnectionId(event.data.u64()) {
                    LISTENER => self.accept(),
                    id => drop(self.serve(id)),
                }
            }
        }
        self.finish_round()
    }

    /// Reads what a rank wrote before it exited. Heed the notices before judging the exit.
    pub fn rank_exited(&mut self, rank: Rank) -> Vec<Notice> {
        let mut connections = self.accepted.clone();
        connections.retain(|&id| self.service.rank_of(id) == Some(rank));
        for id in connections.into_iter().chain(self.attached.remove(&rank)) {
            (0..LAST_READS).take_while(|_| self.serve(id)).for_each(drop);
            self.close(id);
        }
        self.service.exchange.rank_exited(rank);
        let notices = self.finish_round();
        // The job may go on for long elsewhere.
        if self.service.exchange.have_all_exited() {
            self.clean_up();
        }
        notices
    }

    fn clean_up(&mut self) {
        for path in std::mem::take(&mut self.litter) {
            // A rank that finalizes removes most of these itself.
            fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)).ok();
        }
    }

    fn open(&mut self, fd: OwnedFd, rank: Option<Rank>) -> io::Result<ConnectionId> {
        self.last_id.0 += 1;
        let id = self.last_id;
        self.sockets.insert(id, Socket::new(fd, rank.is_none(), id, self.epoll.as_fd())?);
        self.service.open(id, rank);
        Ok(id)
    }

    fn close(&mut self, id: ConnectionId) {
        if let Some(socket) = self.sockets.remove(&id) {
            socket.close(self.epoll.as_fd());
            self.service.close(id);
            self.accepted.retain(|&other| other != id);
        }
    }

    fn accept(&mut self) {
        let Some(listener) = &self.listener else { return };
        let error = match listener.accept().and_then(|(stream, peer)| self.admit(stream, peer)) {
            Ok(()) => return,
            Err(error) => error,
        };
        if !matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::ConnectionAborted) {
            // A rank that is turned away would carry on as a job of one, so end the job instead.
            self.listener = None;
            let rank = self.service.exchange.view().local.first().unwrap_or_default();
            let message = format!("cannot accept a PMIx connection: {error}");
            self.service.exchange.notify(Notice::Abort { rank, code: 125, message });
        }
    }

    /// Takes on a connection from the job's own user, and drops any other.
    fn admit(&mut self, stream: TcpStream, peer: SocketAddr) -> io::Result<()> {
        let SocketAddr::V4(peer) = peer else { return Ok(()) };
        let room = MAX_SOCKETS_PER_RANK * self.service.exchange.view().local.len() as usize;
        if self.accepted.len() >= room
            || peer::owner(peer, self.address)? != Some(rustix::process::geteuid().as_raw())
        {
            return Ok(());
        }
        self.prepare()?;
        stream.set_nodelay(true)?;
        let id = self.open(stream.into(), None)?;
        self.accepted.push(id);
        Ok(())
    }

    /// Does, for the first PMIx client, the work that other jobs are spared.
    fn prepare(&mut self) -> io::Result<()> {
        let Some((share, directory)) = self.unprepared.take() else { return Ok(()) };
        self.service.pmix.localities = localities(&share);
        for directory in [&*directory].into_iter().chain(self.environment.shared_memory()) {
            DirBuilder::new().mode(0o700).create(directory).map_err(|error| {
                io::Error::new(error.kind(), format!("{}: {error}", directory.display()))
            })?;
            self.service.exchange.notify(Notice::Cleanup(directory.to_owned()));
        }
        Ok(())
    }

    /// Serves a connection, and says whether it may have more to read.
    fn serve(&mut self, id: ConnectionId) -> bool {
        let Some(socket) = self.sockets.get_mut(&id) else { return false };
        let mut buffer = [MaybeUninit::uninit(); 8 << 10];
        match socket.read(&mut buffer, self.epoll.as_fd()) {
            Ok([]) => return false,
            Ok(bytes) if self.service.receive(id, bytes).is_ok() => return true,
            // The last reply may say why.
            Ok(_) => self.write(),
            Err(Closed) => {}
        }
        self.close(id);
        false
    }

    fn write(&mut self) {
        let output = self.service.take_output();
        let mut touched: Vec<_> = output.iter().map(|&(id, _)| id).collect();
        touched.dedup();
        for (id, bytes) in output {
            self.sockets.entry(id).and_modify(|socket| socket.queue(bytes));
        }
        for id in touched {
            self.sockets.entry(id).and_modify(|socket| socket.flush(self.epoll.as_fd()));
        }
    }

    fn finish_round(&mut self) -> Vec<Notice> {
        self.write();
        let mut notices = self.service.take_notices();
        notices.retain(|notice| match notice {
            Notice::Cleanup(path) => self.litter.insert(path.clone()),
            _ => true,
        });
        notices
    }
}

impl AsFd for Server {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.clean_up();
    }
}
