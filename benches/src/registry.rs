//! The registry beside etcd: three members each, durable writes, 256-byte values, and clients
//! that talk to the leader from one thread.

mod workloads;

use std::{
    process::Stdio,
    time::{Duration, Instant},
};

use forte_api::Arrive;
use forte_statemachine::{GateName, JobId, Rank};
use futures_util::future::try_join_all;
use tokio::runtime::Runtime;

pub use self::workloads::share;
use self::workloads::{OfEtcd, OfForte, Workload, barriers, fill};
use crate::{
    etcd::Etcd,
    harness::{Bench, Cluster, Contender, Result, command, heading, largest, milliseconds, row},
};

const COLUMNS: &[&str] = &["", "Forte", "etcd"];
const NO_NODES: &str = "--nodes 0";
/// The limit on one run of a workload.
const LIMIT: Duration = Duration::from_secs(120);

/// Both stores, side by side.
struct Pair<'a> {
    bench: &'a Bench,
    forte: OfForte,
    etcd: OfEtcd,
    forte_cluster: Cluster<'a>,
    etcd_cluster: Etcd,
    runtime: Runtime,
}

impl<'a> Pair<'a> {
    fn start(bench: &'a Bench, nodes: &str) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let etcd_cluster = Etcd::start("")?;
        let forte_cluster = bench.cluster(nodes)?;
        let forte = OfForte::new(forte_cluster.client()?)?;
        let etcd = OfEtcd::new(runtime.block_on(etcd_cluster.leader())?.1);
        Ok(Self { bench, forte, etcd, forte_cluster, etcd_cluster, runtime })
    }

    fn run<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.runtime.block_on(async { tokio::time::timeout(LIMIT, work).await? })
    }

    fn race(
        &self,
        case: &str,
        forte: impl AsyncFn() -> Result<Duration>,
        etcd: impl AsyncFn() -> Result<Duration>,
    ) -> Result<()> {
        let forte = Contender::new("Forte", || self.run(forte()));
        self.bench.race(case, 3, &mut [forte, Contender::new("etcd", || self.run(etcd()))])
    }

    fn race_alike(&self, case: &str, workload: Workload) -> Result<()> {
        self.race(
            case,
            async || workload.run(&self.forte).await,
            async || workload.run(&self.etcd).await,
        )
    }
}

/// Puts and linearizable gets.
pub fn keys(bench: &Bench) -> Result<()> {
    let pair = Pair::start(bench, NO_NODES)?;
    heading("Keys", COLUMNS);
    for (count, clients) in [(1000, 1), (20_000, 64), (20_000, 256)] {
        pair.race_alike(
            &format!("{count} puts, {clients} at a time"),
            Workload::Puts { count, clients },
        )?;
    }
    for (count, clients) in [(20_000, 64), (20_000, 256)] {
        pair.race(
            &format!("{count} puts, {clients} at a time, a request for each"),
            async || pair.forte.put_over_plain_http(count, clients).await,
            async || Workload::Puts { count, clients }.run(&pair.etcd).await,
        )?;
    }
    for (count, clients) in [(2000, 1), (20_000, 64)] {
        pair.race_alike(
            &format!("{count} gets, {clients} at a time"),
            Workload::Gets { count, clients },
        )?;
    }
    Ok(())
}

/// The way from a put to its subscribers.
pub fn subscribers(bench: &Bench) -> Result<()> {
    let pair = Pair::start(bench, NO_NODES)?;
    heading("Subscribers", COLUMNS);
    pair.race_alike("put to subscriber, median", Workload::Delay { count: 1000 })?;
    for (count, clients) in [(100, 1), (1000, 64)] {
        let case = format!("{count} puts, {clients} at a time, to 1000 subscribers");
        pair.race_alike(&case, Workload::Deliveries { count, clients, subscribers: 1000 })?;
    }
    Ok(())
}

/// A user's gate, beside a barrier built from etcd's put and watch.
pub fn gates(bench: &Bench) -> Result<()> {
    const RANKS: u32 = 32;
    const ROUNDS: usize = 200;

    let pair = Pair::start(bench, &format!("--nodes 1 --slots {RANKS}"))?;
    bench.time(&mut pair.forte_cluster.forte(&format!("run --detach -n {RANKS} sleep 600")))?;
    let gate: GateName = "step".parse()?;
    let take_part = async |rank| -> Result<()> {
        let arrive = Arrive { rank: Rank(rank), ..Arrive::default() };
        for _ in 0..ROUNDS {
            pair.forte.0.arrive(JobId(1), &gate, &arrive).await?;
        }
        Ok(())
    };
    let rounds = async || {
        let start = Instant::now();
        try_join_all((0..RANKS).map(&take_part)).await.map(|_| start.elapsed())
    };
    heading("Gates", COLUMNS);
    let case = format!("{ROUNDS} rounds among {RANKS}");
    pair.race(&case, rounds, async || barriers(&pair.etcd, RANKS as usize, ROUNDS).await)
}

/// Memory with a million keys.
pub fn memory(bench: &Bench) -> Result<()> {
    const KEYS: usize = 1_000_000;

    let pair = Pair::start(bench, NO_NODES)?;
    let loads = [pair.run(fill(&pair.forte, KEYS))?, pair.run(fill(&pair.etcd, KEYS))?];
    let servers = pair.run(async { Ok(pair.forte.0.cluster().await?.servers) })?;
    let pids: [Vec<u32>; 2] = [
        servers.iter().filter_map(|server| server.pid).collect(),
        pair.etcd_cluster.members.iter().map(|member| member.process.id()).collect(),
    ];
    heading("A million keys", COLUMNS);
    row(["load, 100 keys a transaction".into()].into_iter().chain(loads.map(milliseconds)));
    for (title, field) in
        [("resident", "VmRSS:"), ("of that, not files", "RssAnon:"), ("peak", "VmHWM:")]
    {
        let [ours, theirs] = [largest(&pids[0], field)?, largest(&pids[1], field)?];
        row([format!("{title}, largest member"), format!("{ours} MiB"), format!("{theirs} MiB")]);
    }
    Ok(())
}

/// Memory and disk over ten million puts, with 100 MB of history kept.
pub fn retention(bench: &Bench) -> Result<()> {
    const STRETCH: usize = 2_000_000;

    let cluster = bench.cluster(&format!("{NO_NODES} --retain-bytes 100000000"))?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let store = OfForte::new(cluster.client()?)?;
    let servers = runtime.block_on(store.0.cluster())?.servers;
    let pids: Vec<_> = servers.iter().filter_map(|server| server.pid).collect();
    heading("Retention", &["Puts", "Largest server's memory", "One server's disk"]);
    for stretch in 1..=5 {
        runtime.block_on(Workload::Puts { count: STRETCH, clients: 256 }.run(&store))?;
        let mut usage = command("du", "-sm");
        usage.arg(cluster.dir().join("server1")).stdout(Stdio::piped());
        let usage = String::from_utf8(usage.output()?.stdout)?;
        let disk = usage.split_whitespace().next().unwrap_or_default();
        let memory = largest(&pids, "VmRSS:")?;
        row([(stretch * STRETCH).to_string(), format!("{memory} MiB"), format!("{disk} MiB")]);
    }
    Ok(())
}
