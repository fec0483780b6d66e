//! From the leader's fault to the next acknowledged write, beside etcd with its default timers.
//!
//! Each run has a new cluster of three. Forte is timed through its client, which starts out
//! connected to the leader. etcd loses a write that it forwards to a dead leader, so it is given
//! the best client that it could have: one on a follower, which sends a new write every 5 ms.

use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{StreamExt, stream::FuturesUnordered};
use rustix::process::{Pid, Signal, kill_process};
use tokio::time::{interval, timeout};

use crate::{
    etcd::{Etcd, EtcdClient},
    harness::{Bench, Contender, Result, heading},
};

const ROUNDS: usize = 9;
const WRITES_BEFORE: usize = 200;
const ETCD_RESEND: Duration = Duration::from_millis(5);
const LIMIT: Duration = Duration::from_secs(20);

pub fn compare(bench: &Bench) -> Result<()> {
    heading("Failover: from the fault to the next acknowledged write", &["", "Forte", "etcd"]);
    for (case, fault) in [("leader killed", Signal::KILL), ("leader frozen", Signal::STOP)] {
        let forte = Contender::new("Forte", || forte(bench, fault));
        bench.race(case, ROUNDS, &mut [forte, Contender::new("etcd", || etcd(fault))])?;
    }
    Ok(())
}

fn forte(bench: &Bench, fault: Signal) -> Result<Duration> {
    let cluster = bench.cluster("--nodes 1 --slots 1")?;
    let client = cluster.client()?;
    let (key, value) = ("bench/key".parse()?, "1".parse()?);
    let put = async || Ok(client.put(&key, &value).await.map(drop)?);
    run(async {
        let view = client.cluster().await?;
        let leader = view.servers.iter().find(|server| Some(server.id) == view.leader);
        let pid = leader.and_then(|leader| Pid::from_raw(leader.pid?.cast_signed()));
        time(pid.ok_or("there is no leader")?, fault, put).await
    })
}

fn etcd(fault: Signal) -> Result<Duration> {
    let cluster = Etcd::start("")?;
    run(async {
        let (leader, _) = cluster.leader().await?;
        let follower = EtcdClient::connect(cluster.members[(leader + 1) % 3].address).await?;
        let value = Bytes::from_static(b"1");
        let put = async || {
            let (mut resend, mut sent) = (interval(ETCD_RESEND), FuturesUnordered::new());
            loop {
                tokio::select! {
                    _ = resend.tick() => sent.push(follower.put("bench/key", &value)),
                    Some(Ok(())) = sent.next() => return Ok(()),
                }
            }
        };
        time(Pid::from_child(&cluster.members[leader].process), fault, put).await
    })
}

async fn time(leader: Pid, fault: Signal, put: impl AsyncFn() -> Result<()>) -> Result<Duration> {
    for _ in 0..WRITES_BEFORE {
        put().await?;
    }
    let start = Instant::now();
    kill_process(leader, fault)?;
    // A signal takes effect a moment later, and the old leader must not be the one that answers.
    while is_running(leader) {
        std::thread::yield_now();
    }
    let written = timeout(LIMIT, put()).await;
    let took = start.elapsed();
    if fault == Signal::STOP {
        kill_process(leader, Signal::KILL)?;
    }
    written?.map(|()| took)
}

fn is_running(pid: Pid) -> bool {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_pid()));
    stat.is_ok_and(|stat| {
        stat.rsplit_once(") ").is_some_and(|(_, rest)| !rest.starts_with(['T', 'Z']))
    })
}

fn run<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}
