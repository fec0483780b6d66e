//! Forwarding output, and the memory that a launcher holds while its ranks run.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    process::{Command, Stdio},
    time::Instant,
};

use crate::harness::{
    Bench, Result, heading, hydra, milliseconds, open_mpi, proc_field, row, status,
};

const RANKS: usize = 8;
const LINE_BYTES: usize = 200;
const LINES: usize = 250_000;

pub fn compare(bench: &Bench) -> Result<()> {
    let directory = tempfile::tempdir()?;
    let (lines, received) = (directory.path().join("lines"), directory.path().join("received"));
    fs::write(&lines, format!("{:1$}\n", "", LINE_BYTES - 1).repeat(LINES))?;
    let job = format!("-n {RANKS} cat {}", lines.display());
    let forte = |options: &str| bench.forte(&format!("run --oversubscribe {options} {job}"));

    heading("400 MB of output from 8 ranks", &["Case", "Forte", "Hydra"]);
    for (case, ours, theirs) in [("Plain", "", ""), ("Tagged", "--tag-output", "-l")] {
        let hydra = bench.contender("Hydra", hydra(&format!("{theirs} {job}")));
        bench.race(case, 5, &mut [bench.contender("Forte", forte(ours)), hydra])?;
    }
    let torn = |mut command: Command| -> Result<String> {
        bench.time(command.stdout(File::create(&received)?))?;
        let mut whole = 0;
        for line in BufReader::new(File::open(&received)?).split(b'\n') {
            whole += usize::from(line?.len() == LINE_BYTES - 1);
        }
        Ok((RANKS * LINES - whole).to_string())
    };
    row(["Lines torn".into(), torn(forte(""))?, torn(hydra(&job))?]);
    Ok(())
}

/// A detached job's output, written to a cluster's disk and read back. It needs 20 GB free.
pub fn stored(bench: &Bench) -> Result<()> {
    let columns = ["Output", "Storing", "`forte logs`", "Agent's peak memory", "Shepherd's"];
    heading("A detached job's output", &columns);
    for gigabytes in [1, 10] {
        let cluster = bench.cluster("--nodes 1")?;
        let timed = |command: &mut Command| -> Result<String> {
            let start = Instant::now();
            let ended = command.status()?;
            if ended.success() {
                Ok(milliseconds(start.elapsed()))
            } else {
                Err(ended.to_string().into())
            }
        };
        let script =
            format!("echo $PPID > shepherd; yes $(printf %0199d 0) | head -c {gigabytes}GB");
        let mut submit = cluster.forte("run --detach -n 1 sh -c");
        bench.time(submit.arg(script).current_dir(cluster.dir()))?;
        let storing = timed(&mut cluster.forte("wait 1"))?;
        let reading = timed(&mut cluster.forte("logs 1"))?;

        let shepherd = fs::read_to_string(cluster.dir().join("shepherd"))?.trim().parse()?;
        let fork_server = status(shepherd, "PPid:")? as u32;
        let agent = status(fork_server, "PPid:")? as u32;
        let peak = |pid| Result::Ok(format!("{} MiB", status(pid, "VmHWM:")? >> 10));
        row([format!("{gigabytes} GB"), storing, reading, peak(agent)?, peak(shepherd)?]);
    }
    Ok(())
}

pub fn footprint(bench: &Bench) -> Result<()> {
    const RANKS: usize = 64;
    // Each rank names its parent, from which the chain leads up to the launcher.
    let script = ["sh", "-c", "echo $PPID; exec sleep 2"];
    heading(
        "A launcher's own processes at 64 ranks: PSS (and RSS, which counts shared pages again)",
        &["Forte", "Hydra", "Open MPI"],
    );
    let job = format!("-n {RANKS}");
    let launchers =
        [bench.forte(&format!("run --oversubscribe {job}")), hydra(&job), open_mpi(&job)];
    let measure = |mut launcher: Command| -> Result<String> {
        let mut child = launcher.args(script).stdout(Stdio::piped()).spawn()?;
        let mut lines = BufReader::new(child.stdout.as_mut().ok_or("no pipe")?).lines();
        let mut pid: u32 = lines.nth(RANKS - 1).ok_or("too few ranks")??.parse()?;
        let (mut resident, mut proportional) = (0, 0);
        while pid != std::process::id() {
            resident += status(pid, "VmRSS:")?;
            proportional += proc_field(pid, "smaps_rollup", "Pss:")?;
            pid = status(pid, "PPid:")? as u32;
        }
        child.wait()?;
        let [resident, proportional] = [resident, proportional].map(|it| it as f64 * 1024.0 / 1e6);
        Ok(format!("{proportional:.1} MB ({resident:.1} MB)"))
    };
    row(launchers.into_iter().map(measure).collect::<Result<Vec<_>>>()?);
    Ok(())
}
