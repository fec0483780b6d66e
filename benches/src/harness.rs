//! Alternating runs under a time limit, reported as medians and ratios.

use std::{
    ffi::OsStr,
    fs, io,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use forte_api::Client;
use forte_registry::net::{Dialer, Endpoint};
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::Value;
use tempfile::TempDir;

/// A benchmark's errors are only ever printed.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The settings that all comparisons share.
#[derive(clap::Args)]
pub struct Bench {
    /// The binary to time [default: the one beside this program]
    #[arg(long)]
    forte: Option<PathBuf>,
    /// Runs of each contender [default: each comparison's own number]
    #[arg(long)]
    rounds: Option<usize>,
    /// Seconds after which a run counts as hung
    #[arg(long, default_value_t = 20)]
    limit: u64,
}

/// One side of a comparison: a name, and a way to measure one run.
pub struct Contender<'a> {
    name: String,
    measure: Box<dyn FnMut() -> Result<Duration> + 'a>,
}

impl<'a> Contender<'a> {
    /// A contender that times itself.
    pub fn new(name: &str, measure: impl FnMut() -> Result<Duration> + 'a) -> Self {
        Self { name: name.to_owned(), measure: Box::new(measure) }
    }
}

/// A command with no input and no output, in a process group of its own.
pub fn command(program: impl AsRef<OsStr>, arguments: &str) -> Command {
    let mut command = Command::new(program);
    command.args(arguments.split_whitespace()).env_remove("FORTE_CLUSTER").process_group(0);
    command.stdin(Stdio::null()).stdout(Stdio::null());
    command
}

/// Where `scripts/test` creates the conda environment of this name.
pub fn environment(name: &str) -> PathBuf {
    let default = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/environments");
    std::env::var_os("TEST_ENVIRONMENTS").map_or_else(default, Into::into).join(name)
}

/// Hydra's `mpiexec` with these arguments.
pub fn hydra(arguments: &str) -> Command {
    command("mpiexec.hydra", arguments)
}

/// Open MPI's `mpirun` with these arguments, allowed to oversubscribe.
pub fn open_mpi(arguments: &str) -> Command {
    command("mpirun.openmpi", &format!("--allow-run-as-root --oversubscribe {arguments}"))
}

impl Bench {
    /// The binary to time.
    pub fn binary(&self) -> PathBuf {
        let beside = || std::env::current_exe().unwrap_or_default().with_file_name("forte");
        self.forte.as_ref().and_then(|path| std::path::absolute(path).ok()).unwrap_or_else(beside)
    }

    /// `forte` with these arguments.
    pub fn forte(&self, arguments: &str) -> Command {
        command(self.binary(), arguments)
    }

    /// Starts a loopback cluster with these options of `forte cluster up`.
    pub fn cluster(&self, options: &str) -> Result<Cluster<'_>> {
        let cluster = Cluster { bench: self, dir: tempfile::tempdir()? };
        self.time(self.forte(&format!("cluster up {options}")).arg(cluster.dir()))?;
        Ok(cluster)
    }

    /// Runs a command, which must succeed within the limit, and says how long it took.
    pub fn time(&self, command: &mut Command) -> Result<Duration> {
        let limit = Duration::from_secs(self.limit);
        let (started, watched) = mpsc::channel();
        let watchdog = thread::spawn(move || {
            let Ok(group) = watched.recv() else { return false };
            let hung = watched.recv_timeout(limit) == Err(mpsc::RecvTimeoutError::Timeout);
            hung && kill_process_group(group, Signal::KILL).is_ok()
        });
        let start = Instant::now();
        let mut child = command.spawn()?;
        started.send(Pid::from_child(&child))?;
        let status = child.wait()?;
        let took = start.elapsed();
        drop(started);
        match watchdog.join() {
            Ok(false) if status.success() => Ok(took),
            Ok(false) => Err(status.to_string().into()),
            _ => Err(io::Error::from(io::ErrorKind::TimedOut).into()),
        }
    }

    /// A contender whose run is one command.
    pub fn contender(&self, name: &str, mut command: Command) -> Contender<'_> {
        Contender::new(name, move || self.time(&mut command))
    }

    /// Runs the contenders in turn, after one round to warm up, and prints a row of medians.
    ///
    /// The first contender is Forte; the others also get their time as a multiple of its time.
    /// A peer's failed runs are counted and left out, but a failure of Forte's is an error.
    pub fn race(&self, case: &str, rounds: usize, contenders: &mut [Contender]) -> Result<()> {
        let rounds = self.rounds.unwrap_or(rounds).max(1);
        let mut samples = vec![Vec::new(); contenders.len()];
        for round in 0..=rounds {
            for (index, contender) in contenders.iter_mut().enumerate() {
                match (contender.measure)() {
                    Ok(took) if round > 0 => samples[index].push(took),
                    Ok(_) => {}
                    Err(error) if index == 0 => return Err(format!("{case}: {error}").into()),
                    Err(error) => eprintln!("{case}: {}: {error}", contender.name),
                }
            }
        }
        let ours = samples.first_mut().and_then(|runs| median(runs)).unwrap_or_default();
        let cells = samples.iter_mut().enumerate().map(|(index, runs)| {
            let Some(time) = median(runs) else { return "failed".to_owned() };
            let mut cell = milliseconds(time);
            if index > 0 {
                cell += &format!(" ({:.2}x)", time.div_duration_f64(ours));
            }
            if runs.len() < rounds {
                cell += &format!(", {} of {rounds} failed", rounds - runs.len());
            }
            cell
        });
        row([case.to_owned()].into_iter().chain(cells));
        Ok(())
    }
}

/// A running loopback cluster, taken down when dropped.
pub struct Cluster<'a> {
    bench: &'a Bench,
    dir: TempDir,
}

impl Cluster<'_> {
    /// Its directory, which holds `cluster.json`.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// A client of its API, with the owner's token.
    pub fn client(&self) -> Result<Client> {
        access(self.dir()).map(|(endpoints, dialer)| Client::new(endpoints, dialer))
    }

    /// `forte` with these arguments, on this cluster.
    pub fn forte(&self, arguments: &str) -> Command {
        let mut command = self.bench.forte(arguments);
        command.env("FORTE_CLUSTER", self.dir());
        command
    }
}

impl Drop for Cluster<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.bench.time(&mut self.forte("cluster down")) {
            eprintln!("cannot take down the cluster in {}: {error}", self.dir().display());
        }
    }
}

/// The way in to the cluster in `dir`.
pub fn access(dir: &Path) -> Result<(Vec<Endpoint>, Dialer)> {
    let mut access: Value = serde_json::from_slice(&fs::read(dir.join("cluster.json"))?)?;
    let endpoints = serde_json::from_value(access["endpoints"].take())?;
    Ok((endpoints, Dialer::new(serde_json::from_value(access["token"].take())?)))
}

/// Prints a title and the head of a Markdown table.
pub fn heading(title: &str, columns: &[&str]) {
    println!("\n### {title}\n");
    row(columns);
    row(columns.iter().map(|_| "---"));
}

/// Prints a row of a Markdown table.
pub fn row(cells: impl IntoIterator<Item = impl ToString>) {
    let cells: Vec<_> = cells.into_iter().map(|cell| cell.to_string()).collect();
    println!("| {} |", cells.join(" | "));
}

/// The middle sample, if there is any. Sorts the samples.
pub fn median(samples: &mut [Duration]) -> Option<Duration> {
    samples.sort_unstable();
    samples.get(samples.len() / 2).copied()
}

/// A time in milliseconds, to about three digits.
pub fn milliseconds(time: Duration) -> String {
    let millis = time.as_secs_f64() * 1e3;
    let decimals = [100.0, 10.0, 1.0].iter().filter(|&&bound| millis < bound).count();
    format!("{millis:.decimals$} ms")
}

/// The largest of these processes' values for a field of `/proc/PID/status`, in MiB.
pub fn largest(pids: &[u32], field: &str) -> Result<u64> {
    pids.iter().try_fold(0, |largest, &pid| Ok(largest.max(status(pid, field)? >> 10)))
}

/// A process's value for a field of `/proc/PID/status`.
pub fn status(pid: u32, field: &str) -> Result<u64> {
    proc_field(pid, "status", field)
}

/// The number after `field` in one of a process's files in `/proc`.
pub fn proc_field(pid: u32, file: &str, field: &str) -> Result<u64> {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}"))?;
    let value = text.split_whitespace().skip_while(|word| *word != field).nth(1);
    Ok(value.ok_or(field)?.parse()?)
}
