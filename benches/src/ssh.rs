//! Launching across 16 test hosts over ssh, and beside `srun`. These need root.

#[path = "../../tests/forte/support/hosts/lan.rs"]
pub mod lan;

use std::{fs, thread, time::Duration};

use self::lan::Lan;
use crate::harness::{Bench, Contender, Result, command, heading};

const HOSTS: usize = 16;
/// What is still exiting after one run must not slow the next.
const SETTLING: Duration = Duration::from_millis(150);
const HYDRA: &str = "mpiexec.hydra -f /mnt/hosts -ppn 1 -n 16 true";
const OPEN_MPI: &str = "mpirun.openmpi --allow-run-as-root --hostfile /mnt/hosts -N 1 true";

fn hosts(bench: &Bench, count: usize) -> Result<Lan> {
    let lan = Lan::new(count)?;
    lan.names().iter().try_for_each(|host| lan.install(host, &bench.binary()))?;
    Ok(lan)
}

/// Timed by the shell on `login`, so that entering that host is not counted.
fn on_login<'a>(bench: &'a Bench, lan: &'a Lan, name: &str, line: &str) -> Contender<'a> {
    let script = format!("from=$EPOCHREALTIME; {line} && echo $from $EPOCHREALTIME >/tmp/took");
    let mut nsenter = command("nsenter", "");
    lan.enter("login", &mut nsenter).args(["bash", "-c", &script]);
    Contender::new(name, move || {
        bench.time(&mut nsenter)?;
        thread::sleep(SETTLING);
        let took = fs::read_to_string(lan.path("login", "/tmp/took"))?;
        let (from, to) = took.trim().split_once(' ').ok_or("bash gave no times")?;
        Ok(Duration::try_from_secs_f64(to.parse::<f64>()? - from.parse::<f64>()?)?)
    })
}

fn race_over_ssh(bench: &Bench, lan: &Lan, case: &str, forte: &str) -> Result<()> {
    heading(
        &format!("One rank of `true` on each of {HOSTS} hosts"),
        &["", "Forte", "Hydra", "Open MPI"],
    );
    let lines = [("Forte", forte), ("Hydra", HYDRA), ("Open MPI", OPEN_MPI)];
    bench.race(case, 5, &mut lines.map(|(name, line)| on_login(bench, lan, name, line)))
}

/// Every launcher starts from nothing.
pub fn cold(bench: &Bench) -> Result<()> {
    let lan = hosts(bench, HOSTS)?;
    race_over_ssh(bench, &lan, "Nothing running", "forte run --hostfile /mnt/hosts -N 1 true")
}

/// Forte has a cluster running, and its peers start from nothing.
pub fn warm(bench: &Bench) -> Result<()> {
    let lan = hosts(bench, HOSTS)?;
    lan.on("login", "forte cluster up lab --hostfile /mnt/hosts")?;
    race_over_ssh(bench, &lan, "On a running cluster", "forte run --cluster lab -N 1 true")
}

/// Slurm has its daemons running, on loopback.
pub fn srun(bench: &Bench) -> Result<()> {
    let lan = hosts(bench, 0)?;
    lan.start_slurm("login")?;
    lan.on("login", "forte cluster up lab --nodes 1 --slots 4")?;
    heading("Four ranks of `true` on one node", &["", "Forte", "srun"]);
    for (case, options) in [("Standalone", ""), ("On a running cluster", "--cluster lab")] {
        let forte = on_login(bench, &lan, "Forte", &format!("forte run {options} -n 4 true"));
        bench.race(case, 21, &mut [forte, on_login(bench, &lan, "srun", "srun -N 1 -n 4 true")])?;
    }
    Ok(())
}
