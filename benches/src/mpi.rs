//! MPI jobs under Forte and under each library's own launcher: start-up, and running speed.
//!
//! The version 5 libraries are those that `scripts/test` installs from conda-forge.

use std::{
    io::{Read, Seek},
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use crate::harness::{Bench, Contender, Result, command, environment, heading};

const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const MELT: &str = "lmp -log none -in /usr/share/lammps/examples/melt/in.melt";

/// An installed MPI library.
pub struct Library {
    name: &'static str,
    /// Its conda environment, unless it is Debian's.
    environment: Option<&'static str>,
    compiler: &'static str,
    launcher: &'static str,
}

pub const OPEN_MPI_4: Library = Library {
    name: "Open MPI 4",
    environment: None,
    compiler: "mpicc.openmpi",
    launcher: "mpirun.openmpi",
};
pub const OPEN_MPI_5: Library = Library {
    name: "Open MPI 5",
    environment: Some("openmpi5"),
    compiler: "mpicc",
    launcher: "mpirun",
};
pub const MPICH_4: Library = Library {
    name: "MPICH 4",
    environment: None,
    compiler: "mpicc.mpich",
    launcher: "mpiexec.hydra",
};
pub const MPICH_5: Library = Library {
    name: "MPICH 5",
    environment: Some("mpich5"),
    compiler: "mpicc",
    launcher: "mpiexec.hydra",
};

impl Library {
    fn prefix(&self) -> PathBuf {
        self.environment.map_or("/usr".into(), environment)
    }

    fn is_open_mpi(&self) -> bool {
        self.launcher.starts_with("mpirun")
    }

    fn build(&self, bench: &Bench, source: &str, directory: &Path) -> Result<String> {
        let (prefix, program) = (self.prefix(), directory.join("program"));
        let mut compiler = command(prefix.join("bin").join(self.compiler), "-O2 -Wall -o");
        compiler.arg(&program).arg(Path::new(REPOSITORY).join(source));
        if self.environment.is_some() {
            compiler.arg(format!("-Wl,-rpath,{}/lib", prefix.display()));
        }
        bench.time(compiler.envs([("OMPI_CC", "gcc"), ("MPICH_CC", "gcc")]))?;
        Ok(program.display().to_string())
    }

    fn launcher(&self, job: &str) -> Command {
        let options = if self.is_open_mpi() { "--allow-run-as-root --oversubscribe" } else { "" };
        command(self.prefix().join("bin").join(self.launcher), &format!("{options} {job}"))
    }

    /// Forte, binding as this library's launcher does.
    fn forte(&self, bench: &Bench, job: &str) -> Command {
        let name = if self.is_open_mpi() { "mpirun" } else { "run" };
        bench.forte(&format!("{name} --oversubscribe {job}"))
    }

    /// Times `mpi_check` from launch to exit.
    pub fn start_up(&self, bench: &Bench) -> Result<()> {
        let columns = ["Ranks", "Forte", "Its own launcher", "The same, with Forte's settings"];
        heading(&format!("A small job on {}", self.name), &columns);
        let directory = tempfile::tempdir()?;
        let program = self.build(bench, "tests/data/mpi_check.c", directory.path())?;
        for (ranks, rounds) in [(2, 11), (8, 5), (32, 3)] {
            let job = format!("-n {ranks} {program} {ranks}");
            let said = output(bench, &mut self.forte(bench, &format!("--verbose {job}")))?;
            let mut tuned = self.launcher(&job);
            tuned.envs(said.split_whitespace().filter_map(|setting| setting.split_once('=')));
            let mut contenders = [
                bench.contender("Forte", self.forte(bench, &job)),
                bench.contender(self.launcher, self.launcher(&job)),
                bench.contender("tuned", tuned),
            ];
            bench.race(&ranks.to_string(), rounds, &mut contenders)?;
        }
        Ok(())
    }

    /// Compares the time that a program itself reports for its main loop.
    fn race_loop(&self, bench: &Bench, case: &str, program: &str) -> Result<()> {
        let job = format!("-n 2 {program}");
        let contender = |name, mut command: Command| {
            Contender::new(name, move || {
                let output = output(bench, &mut command)?;
                let report =
                    output.split_once("Loop time of ").ok_or("it reported no loop time")?;
                let seconds = report.1.split_whitespace().next().unwrap_or_default();
                Ok(Duration::try_from_secs_f64(seconds.parse()?)?)
            })
        };
        let mut contenders = [
            contender("Forte", self.forte(bench, &job)),
            contender(self.launcher, self.launcher(&job)),
        ];
        bench.race(&format!("{case}, {}", self.name), 21, &mut contenders)
    }
}

/// What a command writes to stdout and stderr.
fn output(bench: &Bench, command: &mut Command) -> Result<String> {
    let mut file = tempfile::tempfile()?;
    bench.time(command.stdout(file.try_clone()?).stderr(file.try_clone()?))?;
    let mut text = String::new();
    file.rewind()?;
    file.read_to_string(&mut text)?;
    Ok(text)
}

pub fn running_speed(bench: &Bench) -> Result<()> {
    heading("Running speed of two ranks", &["Program", "Forte", "Its own launcher"]);
    OPEN_MPI_4.race_loop(bench, "LAMMPS melt", MELT)?;
    let directory = tempfile::tempdir()?;
    for library in [OPEN_MPI_4, MPICH_4, OPEN_MPI_5, MPICH_5] {
        let program = library.build(bench, "benches/data/ping_pong.c", directory.path())?;
        library.race_loop(bench, "100,000 round trips", &program)?;
    }
    Ok(())
}
