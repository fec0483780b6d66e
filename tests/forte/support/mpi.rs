//! MPI programs, built with each library's own compiler wrapper.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    sync::Mutex,
};

use super::{Drive, command};

/// An installed MPI library.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mpi {
    /// Debian's Open MPI.
    OpenMpi,
    /// Debian's MPICH.
    Mpich,
}

impl Mpi {
    /// Both of Debian's libraries.
    pub const DEBIAN: [Self; 2] = [Self::OpenMpi, Self::Mpich];

    fn compiler(self) -> PathBuf {
        match self {
            Self::OpenMpi => "mpicc.openmpi".into(),
            Self::Mpich => "mpicc.mpich".into(),
        }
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
            command(self.compiler()).arg(&source).arg("-o").arg(&draft).finish().ok();
            fs::rename(draft, &program).unwrap();
            built.insert(program.clone());
        }
        program
    }
}
