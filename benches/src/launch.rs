//! The time to start ranks of `true` and collect their exits.

use crate::harness::{Bench, Result, heading, hydra, open_mpi};

pub fn compare(bench: &Bench) -> Result<()> {
    heading("Launching `true`", &["Ranks", "Forte", "Hydra", "Open MPI"]);
    for (ranks, rounds) in [(1, 41), (4, 41), (64, 11), (256, 5)] {
        let job = format!("-n {ranks} true");
        let mut contenders = [
            bench.contender("Forte", bench.forte(&format!("run --oversubscribe {job}"))),
            bench.contender("Hydra", hydra(&job)),
            bench.contender("Open MPI", open_mpi(&job)),
        ];
        bench.race(&ranks.to_string(), rounds, &mut contenders)?;
    }
    Ok(())
}
