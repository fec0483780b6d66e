//! The time for `forte torchrun` and PyTorch's own torchrun to run `true` four times.

use crate::harness::{Bench, Result, command, environment, heading};

const JOB: &str = "--standalone --nproc-per-node 4 --no-python true";

pub fn compare(bench: &Bench) -> Result<()> {
    heading("Launching `true` as torchrun", &["Workers", "Forte", "torchrun"]);
    let mut torchrun = command(environment("pytorch").join("bin/torchrun"), JOB);
    // Otherwise it looks up this host's name, and meets itself at that address.
    torchrun.env("PET_LOCAL_ADDR", "127.0.0.1").stderr(std::process::Stdio::null());
    let mut contenders = [
        bench.contender("Forte", bench.forte(&format!("torchrun {JOB}"))),
        bench.contender("torchrun", torchrun),
    ];
    bench.race("4", 7, &mut contenders)
}
