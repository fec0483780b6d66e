//! MPI programs, built with each library's own compiler wrapper.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::Mutex,
};

use super::{Drive, Site, command};

/// An installed MPI library.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mpi {
    /// Debian's Open MPI.
    OpenMpi,
    /// Debian's MPICH.
    Mpich,
    /// conda-forge's Open MPI 5.
    OpenMpi5,
    /// conda-forge's MPICH 5.
    Mpich5,
}

impl Mpi {
    /// Both of Debian's libraries.
    pub const DEBIAN: [Self; 2] = [Self::OpenMpi, Self::Mpich];

    /// Where it is installed. `scripts/test` creates conda-forge's.
    pub fn prefix(self) -> PathBuf {
        let default = || Path::new(env!("CARGO_MANIFEST_DIR")).join("target/environments");
        let environments = std::env::var_os("TEST_ENVIRONMENTS").map_or_else(default, Into::into);
        match self {
            Self::OpenMpi | Self::Mpich => "/usr".into(),
            Self::OpenMpi5 => environments.join("openmpi5"),
            Self::Mpich5 => environments.join("mpich5"),
        }
    }

    fn compiler(self, source: &Path) -> Command {
        let prefix = self.prefix();
        let mut compiler = command(prefix.join(match self {
            Self::OpenMpi => "bin/mpicc.openmpi",
            Self::Mpich => "bin/mpicc.mpich",
            Self::OpenMpi5 | Self::Mpich5 => "bin/mpicc",
        }));
        compiler.arg(source);
        if self == Self::OpenMpi {
            let pmix = format!("/usr/lib/{}-linux-gnu/pmix2/include", std::env::consts::ARCH);
            compiler.args(["-isystem", &pmix, "-lpmix"]);
        } else if self == Self::Mpich5 {
            compiler.arg(format!("-Wl,-rpath,{}/lib", prefix.display()));
        }
        compiler
            .envs([("OMPI_CC", "gcc"), ("MPICH_CC", "gcc")])
            .args(["-Wall", "-Wextra", "-Werror"]);
        compiler
    }

    /// Its own launcher, allowed to oversubscribe.
    pub fn launcher(self, site: &Site) -> Command {
        let open_mpi = ["--allow-run-as-root", "--oversubscribe"];
        let (program, options) = match self {
            Self::OpenMpi => ("bin/mpirun.openmpi", &open_mpi[..]),
            Self::OpenMpi5 => ("bin/mpirun", &open_mpi[..]),
            Self::Mpich | Self::Mpich5 => ("bin/mpiexec.hydra", &[][..]),
        };
        let mut launcher = site.command(self.prefix().join(program));
        launcher.args(options).envs(ON_LOOPBACK).envs(YIELDING);
        launcher
    }

    /// `mpi_check [EXPECTED_SIZE [EXPECTED_NODES]]`, which prints `ok size=N sum=S nodes=K`.
    pub fn check(self) -> PathBuf {
        self.build("tests/data/mpi_check.c")
    }

    /// Builds a C file, named from the repository's root, once per test run.
    pub fn build(self, source: &str) -> PathBuf {
        static BUILT: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(source);
        let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{self:?}"));
        let program = dir.join(source.file_stem().unwrap());
        let mut built = BUILT.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        if !built.contains(&program) {
            // Renamed into place, since another test process may be running the last build.
            let draft = program.with_extension(std::process::id().to_string());
            fs::create_dir_all(&dir).unwrap();
            self.compiler(&source).arg("-o").arg(&draft).finish().ok();
            fs::rename(draft, &program).unwrap();
            built.insert(program.clone());
        }
        program
    }
}

/// Keeps idle ranks from starving other tests.
const YIELDING: [(&str, &str); 2] =
    [("OMPI_MCA_mpi_yield_when_idle", "1"), ("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")];

/// Keeps the traffic of every MPI library on loopback.
pub const ON_LOOPBACK: [(&str, &str); 4] = [
    ("OMPI_MCA_btl_tcp_if_include", "lo"),
    ("OMPI_MCA_oob_tcp_if_include", "lo"),
    ("UCX_NET_DEVICES", "lo"),
    ("FI_TCP_IFACE", "lo"),
];

impl Site {
    /// `forte run` with these arguments, for a job that uses MPI.
    pub fn run_mpi(&self, arguments: &str) -> Command {
        let mut command = self.forte(&format!("run --oversubscribe {arguments}"));
        command.envs(ON_LOOPBACK).envs(YIELDING);
        command
    }
}
