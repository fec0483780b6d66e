//! The time to start ranks of `true` and collect their exits.

use std::{
    io,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use crate::harness::{Bench, Contender, Result, heading, hydra, open_mpi};

pub fn compare(bench: &Bench) -> Result<()> {
    heading("Launching `true`", &["Ranks", "Forte", "Hydra", "Open MPI", "Bare spawn loop"]);
    for (ranks, rounds) in [(1, 41), (4, 41), (64, 11), (256, 5)] {
        let job = format!("-n {ranks} true");
        let mut contenders = [
            bench.contender("Forte", bench.forte(&format!("run --oversubscribe {job}"))),
            bench.contender("Hydra", hydra(&job)),
            bench.contender("Open MPI", open_mpi(&job)),
            Contender::new("Bare spawn loop", || spawn_in_parallel(ranks)),
        ];
        bench.race(&ranks.to_string(), rounds, &mut contenders)?;
    }
    Ok(())
}

/// The floor: `posix_spawn` from a thread on each core of a process that is already running, with
/// no search of `PATH`, no pipes and no sessions.
fn spawn_in_parallel(ranks: usize) -> Result<Duration> {
    let threads = thread::available_parallelism()?.get().min(ranks);
    let share = |first| -> io::Result<()> {
        let spawn = |_| Command::new("/bin/true").spawn();
        let children: Vec<_> = (first..ranks).step_by(threads).map(spawn).collect();
        children.into_iter().try_for_each(|child| child?.wait().map(drop))
    };
    let start = Instant::now();
    thread::scope(|scope| {
        let others: Vec<_> = (1..threads).map(|first| scope.spawn(move || share(first))).collect();
        share(0)?;
        others
            .into_iter()
            .try_for_each(|other| other.join().map_err(|_| io::Error::other("panicked"))?)
    })?;
    Ok(start.elapsed())
}
