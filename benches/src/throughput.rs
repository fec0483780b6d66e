//! Many tiny jobs beside HyperQueue: one node of 8 slots, one client, one request for each job.

use std::{
    process::Stdio,
    time::{Duration, Instant},
};

use forte_statemachine::{App, JobSpec, JobState};

use crate::harness::{Bench, Contender, Result, command, heading};

const JOBS: usize = 2000;

/// `python3` must have the `hyperqueue` package.
pub fn compare(bench: &Bench) -> Result<()> {
    heading(
        "Jobs of one rank of `true`",
        &["", "Forte, 3 durable servers", "HyperQueue, no journal"],
    );
    let cluster = bench.cluster("--nodes 1 --slots 8")?;
    let client = cluster.client()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let app = App { argv: vec!["true".into()], procs: Some(1), ..App::default() };
    let spec = JobSpec { apps: vec![app], ..JobSpec::default() };

    let forte = Contender::new("Forte", || {
        runtime.block_on(async {
            let (begun, mut jobs) = (Instant::now(), Vec::new());
            for _ in 0..JOBS {
                jobs.push(client.submit(&spec).await?.summary.id);
            }
            // Jobs start in order, so only the last few can still be running after the last.
            let (earlier, last) = jobs.split_at(JOBS - 8);
            for job in last {
                client.wait(*job).await?;
            }
            let took = begun.elapsed();
            for job in earlier.iter().chain(last) {
                let ended = client.job(*job).await?.summary.state;
                if ended != JobState::Succeeded {
                    return Err(format!("job {job} is {ended}").into());
                }
            }
            Ok(took)
        })
    });
    let hyperqueue = Contender::new("HyperQueue", || {
        let mut script = command("python3", "-c");
        script.arg(include_str!("throughput/run_hyperqueue.py")).arg(JOBS.to_string());
        let printed = String::from_utf8(script.stdout(Stdio::piped()).output()?.stdout)?;
        Ok(Duration::try_from_secs_f64(printed.lines().last().unwrap_or_default().parse()?)?)
    });
    bench.race(&format!("{JOBS} jobs"), 3, &mut [forte, hyperqueue])
}
