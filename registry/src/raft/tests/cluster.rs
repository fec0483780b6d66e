use std::{
    collections::BTreeMap,
    io::{self, Read, Write},
    net::{Ipv4Addr, TcpListener},
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use bytes::Bytes;
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::{runtime, sync::oneshot};
use uuid::Uuid;

use crate::{
    Version,
    net::{Acceptor, Authority, ClusterId, Dialer, Endpoint, Incoming, ServerId, Token},
    raft::{Config, Machine, OpenError, Replica, machine::StateWriter, stored, types::Endpoints},
};

/// A list of distinct commands. Its history is a file that only imports change.
pub struct List {
    commands: Mutex<Vec<Bytes>>,
    pub history: PathBuf,
}

impl List {
    pub fn new(dir: &Path) -> Arc<Self> {
        Arc::new(Self { commands: Mutex::default(), history: dir.join("history") })
    }

    pub fn commands(&self) -> Vec<Bytes> {
        self.commands.lock().clone()
    }
}

impl Machine for List {
    fn apply(&self, commands: &[Bytes]) -> io::Result<u64> {
        let mut list = self.commands.lock();
        for command in commands {
            if command == "poison" {
                return Err(io::Error::other("poisoned"));
            }
            if !list.contains(command) {
                list.push(command.clone());
            }
        }
        Ok(0)
    }

    fn checksum(&self) -> Option<u32> {
        None
    }

    fn newest_version(&self) -> Version {
        Version::NEWEST
    }

    fn snapshot(&self) -> StateWriter {
        let commands = self.commands();
        Box::new(move |to| to.write_all(&stored::encode(&commands)?))
    }

    fn restore(&self, from: &mut dyn Read) -> io::Result<()> {
        *self.commands.lock() = rmp_serde::from_read(from).map_err(io::Error::other)?;
        Ok(())
    }

    fn export_history(&self, to: &mut dyn Write) -> io::Result<()> {
        to.write_all(&std::fs::read(&self.history).unwrap_or_default())
    }

    fn import_history(&self, from: &mut dyn Read) -> io::Result<()> {
        io::copy(from, &mut std::fs::File::create(&self.history)?).map(drop)
    }
}

pub struct Running {
    pub replica: Replica,
    pub list: Arc<List>,
    runtime: runtime::Handle,
    kill: oneshot::Sender<()>,
    thread: thread::JoinHandle<()>,
}

pub struct Cluster {
    pub dir: TempDir,
    pub running: BTreeMap<u64, Running>,
    pub founders: Endpoints,
    pub patience: Duration,
    pub snapshot_after_bytes: u64,
    endpoints: BTreeMap<u64, Endpoint>,
    pub acceptor: Acceptor,
    dialer: Dialer,
    tls: bool,
}

impl Cluster {
    /// A cluster whose servers have not started yet.
    pub fn planned(servers: u64, tls: bool) -> Self {
        let (id, token) = (ClusterId::generate(), Token::generate());
        let authority = Authority::generate().unwrap();
        let identity = authority.issue(["localhost"]).unwrap();
        let mut cluster = Self {
            dir: TempDir::new().unwrap(),
            running: BTreeMap::new(),
            founders: Endpoints::new(),
            patience: Duration::from_secs(30),
            snapshot_after_bytes: 1 << 30,
            endpoints: BTreeMap::new(),
            acceptor: Acceptor::new(id, token.clone()).presenting(&identity).unwrap(),
            dialer: Dialer::new(token).in_cluster(id).trusting(&authority.certificate).unwrap(),
            tls,
        };
        cluster.founders = (1..=servers).map(|id| (ServerId(id), cluster.endpoint(id))).collect();
        cluster
    }

    pub async fn of(servers: u64) -> Self {
        Self::planned(servers, false).started().await
    }

    pub async fn started(mut self) -> Self {
        for id in self.founders.clone().into_keys() {
            self.start(id.0).await;
        }
        self
    }

    /// On a loopback address of its own, so that nothing takes the port while the server is down.
    pub fn endpoint(&mut self, id: u64) -> Endpoint {
        let choose = || {
            let [a, b, ..] = Uuid::new_v4().into_bytes();
            let listener = TcpListener::bind((Ipv4Addr::new(127, a, b, 2), 0)).unwrap();
            Endpoint::of(listener.local_addr().unwrap(), self.tls)
        };
        self.endpoints.entry(id).or_insert_with(choose).clone()
    }

    pub fn config(&self, id: u64) -> Config {
        let founder = self.founders.contains_key(&ServerId(id));
        let bootstrap = if founder { self.founders.clone() } else { Endpoints::new() };
        let dir = self.dir.path().join(id.to_string());
        let mut config = Config::new(ServerId(id), dir, self.dialer.clone(), bootstrap);
        config.patience = self.patience;
        config.snapshot_after_bytes = self.snapshot_after_bytes;
        config
    }

    pub async fn start(&mut self, id: u64) {
        self.try_start(id).await.unwrap();
    }

    pub async fn try_start(&mut self, id: u64) -> Result<(), OpenError> {
        let (endpoint, config, acceptor) =
            (self.endpoint(id), self.config(id), self.acceptor.clone());
        let list = List::new(&config.dir);
        let runtime = runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let handle = runtime.handle().clone();
        let (kill, killed) = oneshot::channel();
        let thread = thread::spawn(move || _ = runtime.block_on(killed));
        let machine = list.clone();
        let opening = handle.spawn(async move {
            let listener = tokio::net::TcpListener::bind(endpoint.authority()).await.unwrap();
            let replica = Replica::open(config, machine).await?;
            tokio::spawn(serve(listener, acceptor, replica.clone()));
            Ok::<_, OpenError>(replica)
        });
        let replica = opening.await.unwrap()?;
        self.running.insert(id, Running { replica, list, runtime: handle, kill, thread });
        Ok(())
    }

    /// Drops a server's tasks and sockets wherever they stand.
    pub fn kill(&mut self, id: u64) {
        let Running { kill, thread, .. } = self.running.remove(&id).unwrap();
        drop(kill);
        thread.join().unwrap();
    }

    /// Stops a server's runtime, leaving its sockets open, until the result is dropped.
    pub async fn freeze(&self, id: u64) -> mpsc::Sender<()> {
        let ((thaw, thawed), (freezing, frozen)) = (mpsc::channel(), oneshot::channel());
        self.running[&id].runtime.spawn(async move {
            freezing.send(()).unwrap();
            thawed.recv().ok();
        });
        frozen.await.unwrap();
        thaw
    }

    pub fn replica(&self, id: u64) -> Replica {
        self.running[&id].replica.clone()
    }

    /// The leader that every running server agrees on.
    pub async fn leader(&self) -> u64 {
        let leader_of = |server: &Running| server.replica.leadership().borrow().leader;
        until("all agree on a leader", || {
            let leader = leader_of(self.running.values().next()?)?;
            let agreed = self.running.values().all(|server| leader_of(server) == Some(leader));
            (agreed && self.running.contains_key(&leader.0)).then_some(leader.0)
        })
        .await
    }

    pub async fn follower(&self) -> u64 {
        let leader = self.leader().await;
        *self.running.keys().find(|&&id| id != leader).unwrap()
    }

    pub async fn write(&self, via: u64, numbers: std::ops::Range<usize>) {
        for number in numbers {
            self.replica(via).propose(command(number)).await.unwrap();
        }
    }

    /// What a linearizable read at `id` finds.
    pub async fn read(&self, id: u64) -> Vec<Bytes> {
        self.replica(id).read_barrier().await.unwrap();
        self.running[&id].list.commands()
    }

    pub async fn assert_all_hold(&self, count: usize) {
        let expected: Vec<_> = (0..count).map(command).collect();
        for &id in self.running.keys() {
            assert_eq!(self.read(id).await, expected, "on server {id}");
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        while let Some(&id) = self.running.keys().next() {
            self.kill(id);
        }
    }
}

pub async fn serve(listener: tokio::net::TcpListener, acceptor: Acceptor, replica: Replica) {
    while let Ok((tcp, _)) = listener.accept().await {
        let (acceptor, replica) = (acceptor.clone(), replica.clone());
        tokio::spawn(async move {
            if let Ok(Incoming::Peer(channel)) = acceptor.accept(tcp).await {
                replica.serve(channel).await;
            }
        });
    }
}

pub fn command(number: usize) -> Bytes {
    format!("command {number}").into()
}

pub async fn until<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(found) = check() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

/// The value of one of a replica's metrics.
pub fn metric(replica: &Replica, name: &str) -> f64 {
    let (mut registry, mut text) =
        (prometheus_client::registry::Registry::default(), String::new());
    replica.register_metrics(&mut registry);
    prometheus_client::encoding::text::encode(&mut text, &registry).unwrap();
    text.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok()).unwrap()
}
