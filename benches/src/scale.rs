//! Three real servers under a fleet of simulated agents.

pub mod fleet;

use std::time::{Duration, Instant};

use forte_api::{Client, GateQuery};
use forte_statemachine::{App, GateName, GateState, JobId, JobSpec, JobState, NodeState, Step};
use futures_util::{StreamExt, TryStreamExt, stream};
use rustix::process::{Pid, Signal, kill_process};
use tokio::{runtime::Runtime, time::sleep};

use self::fleet::{Fleet, SLOTS};
use crate::harness::{Bench, Cluster, Result, access, heading, largest, milliseconds, row};

const LIMIT: Duration = Duration::from_secs(300);
const POLL: Duration = Duration::from_millis(10);

/// A cluster whose nodes are all simulated.
struct Site<'a> {
    _fleet: Fleet,
    cluster: Cluster<'a>,
    client: Client,
    runtime: Runtime,
    nodes: u32,
}

impl<'a> Site<'a> {
    fn start(bench: &'a Bench, nodes: u32) -> Result<Self> {
        let cluster = bench.cluster("--nodes 0")?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (fleet, client) = (Fleet::start(cluster.dir(), nodes)?, cluster.client()?);
        let site = Self { _fleet: fleet, cluster, client, runtime, nodes };
        site.run(async {
            while site.nodes_up().await? < nodes {
                sleep(Duration::from_secs(1)).await;
            }
            Ok(())
        })?;
        Ok(site)
    }

    fn run<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.runtime.block_on(async { tokio::time::timeout(LIMIT, work).await? })
    }

    async fn nodes_up(&self) -> Result<u32> {
        let nodes = self.client.cluster().await?.nodes;
        Ok(nodes.iter().filter(|node| node.state == NodeState::Up).count() as u32)
    }

    /// The servers' process ids, the leader's first.
    fn servers(&self) -> Result<Vec<u32>> {
        let mut view = self.run(async { Ok(self.client.cluster().await?) })?;
        view.servers.sort_by_key(|server| Some(server.id) != view.leader);
        Ok(view.servers.iter().filter_map(|server| server.pid).collect())
    }

    /// Runs a job on every slot while `meanwhile` does, and says how long it took.
    fn fill<T>(&self, meanwhile: impl AsyncFn(JobId) -> Result<T>) -> Result<(Duration, T)> {
        self.run(async {
            let begun = Instant::now();
            let job = self.client.submit(&spec(self.nodes * SLOTS)).await?.summary.id;
            let ended = async {
                let state = self.client.wait(job).await?.summary.state;
                let succeeded = (state == JobState::Succeeded).then(|| begun.elapsed());
                succeeded.ok_or_else(|| format!("the job {state}").into())
            };
            tokio::try_join!(ended, meanwhile(job))
        })
    }

    /// The median and 99th percentile of status queries, made for as long as `goes_on` says.
    async fn status_times(
        &self,
        mut goes_on: impl FnMut(Option<JobState>) -> Option<JobId>,
    ) -> Result<String> {
        let (mut samples, mut state) = (Vec::new(), None);
        while let Some(job) = goes_on(state) {
            let begun = Instant::now();
            state = Some(self.client.job(job).await?.summary.state);
            samples.push(begun.elapsed());
            sleep(Duration::from_millis(1)).await;
        }
        samples.sort_unstable();
        let at = |percent| samples.get(samples.len() * percent / 100).copied().unwrap_or_default();
        Ok([50, 99].map(|percent| milliseconds(at(percent))).join(", "))
    }

    async fn submit_many(&self, count: usize, spec: &JobSpec) -> Result<JobId> {
        let submissions = stream::iter(0..count).map(|_| self.client.submit(spec));
        let last =
            |last: JobId, job: forte_api::JobView| async move { Ok(last.max(job.summary.id)) };
        Ok(submissions.buffer_unordered(64).try_fold(JobId(0), last).await?)
    }
}

fn spec(ranks: u32) -> JobSpec {
    let app = App { argv: vec!["simulated".into()], procs: Some(ranks), ..App::default() };
    JobSpec { apps: vec![app], ..JobSpec::default() }
}

/// A field of `/proc/PID/stat` or `/proc/PID/io`, counting words from 0, summed over processes.
fn total(pids: &[u32], file: &str, words: &[usize]) -> Result<u64> {
    let mut sum = 0;
    for pid in pids {
        let text = std::fs::read_to_string(format!("/proc/{pid}/{file}"))?;
        for word in words {
            sum += text.split_whitespace().nth(*word).unwrap_or_default().parse::<u64>()?;
        }
    }
    Ok(sum)
}

/// A job of 100 ranks per node, from submission through two fences to its end.
pub fn nodes(bench: &Bench) -> Result<()> {
    const IDLE: Duration = Duration::from_secs(5);
    let columns = [
        "Nodes",
        "Job",
        "Status p50, p99",
        "Peak memory",
        "Disk writes",
        "Idle CPU",
        "Job, leader killed",
    ];
    heading("A job on every slot, with simulated agents", &columns);
    for nodes in [100, 1000, 10_000] {
        let site = Site::start(bench, nodes)?;
        let servers = site.servers()?;
        let (cpu_ticks, written) =
            (|| total(&servers, "stat", &[13, 14]), || total(&servers, "io", &[11]));
        let before = cpu_ticks()?;
        std::thread::sleep(IDLE);
        let ticks_per_second = rustix::param::clock_ticks_per_second() as f64;
        let cores = (cpu_ticks()? - before) as f64 / ticks_per_second / IDLE.as_secs_f64();

        let before = written()?;
        let (took, status) = site.fill(async |job| {
            site.status_times(|state| Some(job).filter(|_| !state.is_some_and(JobState::has_ended)))
                .await
        })?;
        let (written, memory) = ((written()? - before) / 3, largest(&servers, "VmHWM:")?);

        let leader = Pid::from_raw(site.servers()?[0].cast_signed()).ok_or("no leader")?;
        let (with_failover, ()) = site.fill(async |job| {
            let is_halfway = |gate: &forte_api::GateView| {
                gate.name == GateName::Fence(1) && gate.state == GateState::Open
            };
            while !site.client.gates(job, &GateQuery::default()).await?.gates.iter().any(is_halfway)
            {
                sleep(POLL).await;
            }
            Ok(kill_process(leader, Signal::KILL)?)
        })?;
        if site.run(site.nodes_up())? < nodes {
            return Err("a node was lost in the failover".into());
        }
        row([
            nodes.to_string(),
            milliseconds(took),
            status,
            format!("{memory} MiB"),
            format!("{} KiB", written >> 10),
            format!("{cores:.2} cores"),
            milliseconds(with_failover),
        ]);
    }
    Ok(())
}

/// Status, listing and a restart, with 100,000 ended jobs and 10,000 queued.
pub fn history(bench: &Bench) -> Result<()> {
    const ENDED: u64 = 100_000;
    heading("100,000 ended jobs and 10,000 queued, with simulated agents", &["", "Forte"]);
    let site = Site::start(bench, 1)?;
    let timed = |case: &str, work: &dyn Fn() -> Result<()>| -> Result<()> {
        let begun = Instant::now();
        work()?;
        row([case.to_owned(), milliseconds(begun.elapsed())]);
        Ok(())
    };
    timed("Running them all", &|| {
        site.run(async {
            for _ in 0..10 {
                site.client.wait(site.submit_many(ENDED as usize / 10, &spec(1)).await?).await?;
            }
            Ok(())
        })
    })?;
    site.run(async {
        site.client.submit(&JobSpec { stop_after: Some(Step::Allocate), ..spec(SLOTS) }).await?;
        site.submit_many(10_000, &spec(1)).await
    })?;

    let mut jobs = (1..=ENDED + 10_000).step_by(53).map(JobId);
    let status = site.run(site.status_times(|_| jobs.next()))?;
    row(["Status of any job, p50, p99".to_owned(), status]);
    row(["Peak memory".to_owned(), format!("{} MiB", largest(&site.servers()?, "VmHWM:")?)]);
    timed("`forte jobs`, listing them all", &|| {
        bench.time(&mut site.cluster.forte("jobs")).map(drop)
    })?;

    let view = site.run(async { Ok(site.client.cluster().await?) })?;
    let server = view.servers.first().ok_or("no server")?;
    let pid = server.pid.and_then(|pid| Pid::from_raw(pid.cast_signed())).ok_or("no process")?;
    kill_process(pid, Signal::KILL)?;
    while rustix::process::test_kill_process(pid).is_ok() {
        std::thread::sleep(POLL);
    }
    let alone = Client::new([server.endpoint.clone()], access(site.cluster.dir())?.1);
    let status = |job| site.run(async { Ok(alone.job(JobId(job)).await.map(drop)?) });
    timed("A killed server is started, and answers for a queued job", &|| {
        bench.time(site.cluster.forte("cluster up").arg(site.cluster.dir()))?;
        status(ENDED + 2)
    })?;
    timed("Then for the oldest job, from its rebuilt index", &|| status(1))
}
