//! The variables that ranks get.

use std::{
    ffi::{CString, OsStr, OsString},
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
    sync::LazyLock,
};

use forte_statemachine::{App, JobSpec, Rank, placement::NodeShare};

use super::spawn::PMI_FD;
use crate::{
    node::wire::Start,
    pmi,
    resources::variables::{self, Variables},
};

/// The agent's variables, which a shepherd has too.
static NODE: LazyLock<Variables> = LazyLock::new(|| std::env::vars_os().collect());

/// Set only for some jobs, so a job started from inside another must not inherit them.
const OCCASIONAL: [&str; 3] = ["FORTE_CA", "FORTE_CHECKPOINT", "FORTE_PROGRESS"];

/// Variables by name.
#[derive(Default)]
pub(super) struct Environment(Variables);

impl Environment {
    /// What the user asked for one program, joined with what the node has set.
    pub fn submitted(spec: &JobSpec, app: &App) -> Self {
        let mut environment = Self(variables::for_app(spec, app, &NODE));
        environment
            .0
            .retain(|name, _| !pmi::is_stale(name) && !OCCASIONAL.iter().any(|it| name == it));
        environment.extend(app.env.iter().flat_map(|own| own.iter()));
        if let Some(prefix) = &app.prefix {
            environment.prepend("PATH", Path::new(&**prefix).join("bin"));
            environment.prepend("LD_LIBRARY_PATH", Path::new(&**prefix).join("lib"));
        }
        environment
    }

    /// What tells one rank from another.
    pub fn of_rank(rank: Rank, incarnation: u32, seat: &NodeShare) -> Self {
        let local = seat.ranks.position(rank).unwrap_or_default();
        let mut environment = Self::default();
        environment.set_all(&["FORTE_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"], rank);
        environment
            .set_all(&["FORTE_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"], local);
        let local_size = ["FORTE_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"];
        environment.set_all(&local_size, seat.ranks.len());
        environment.set_all(&["OMPI_COMM_WORLD_NODE_RANK"], seat.node_rank(local));
        environment.set_all(&["FORTE_RESTARTS"], incarnation);
        environment
    }

    /// Adds what all ranks of a run share.
    pub fn add_run(&mut self, Start { assignment, endpoints, ca, .. }: &Start) {
        let size: u32 = assignment.app_sizes.iter().sum();
        self.set_all(&["FORTE_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"], size);
        self.set_all(&["PMI_FD"], PMI_FD);
        self.extend([
            ("FORTE_JOB", assignment.run.job.to_string()),
            ("FORTE_ATTEMPT", assignment.run.attempt.to_string()),
            ("FORTE_SEGMENT", assignment.run.segment()),
            ("FORTE_NODE", assignment.node.to_string()),
            ("FORTE_ENDPOINTS", endpoints.clone()),
            ("FORTE_TOKEN", assignment.token.expose().to_owned()),
        ]);
        self.extend(ca.iter().map(|file| ("FORTE_CA", file)));
        self.extend(assignment.checkpoint.iter().map(|reference| ("FORTE_CHECKPOINT", reference)));
    }

    /// Training libraries that find an MPI launcher's variables believe them over torchrun's.
    pub fn hide_mpi(&mut self) {
        let prefixes = ["OMPI_COMM_WORLD_", "PMI_", "PMIX_", "MPI_LOCAL"].map(str::as_bytes);
        self.0.retain(|name, _| !prefixes.iter().any(|it| name.as_bytes().starts_with(it)));
    }

    /// Corrects `PWD`, unless it is just another name for `directory`, as through a link.
    pub fn enter(&mut self, directory: &Path) {
        let identity = |path: &Path| path.metadata().ok().map(|it| (it.dev(), it.ino()));
        if let Some(known) = self.get("PWD").map(Path::new)
            && known != directory
            && identity(known) != identity(directory)
        {
            self.extend([("PWD", directory)]);
        }
    }

    pub fn get(&self, name: impl AsRef<OsStr>) -> Option<&OsStr> {
        self.0.get(name.as_ref()).map(OsString::as_os_str)
    }

    pub fn all(&self) -> &Variables {
        &self.0
    }

    pub fn extend(
        &mut self,
        pairs: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>,
    ) {
        self.0.extend(pairs.into_iter().map(|(name, value)| (name.into(), value.into())));
    }

    pub fn names(&self) -> Vec<OsString> {
        self.0.keys().cloned().collect()
    }

    /// Leaves out the names that `other` has.
    pub fn subtract(&mut self, other: &Self) {
        other.0.keys().for_each(|name| drop(self.0.remove(name)));
    }

    /// Each variable as `execve` takes it. A job with a NUL in one is refused on submission.
    pub fn entries(&self) -> Vec<CString> {
        let entry = |(name, value): (&OsString, &OsString)| {
            CString::new([name.as_bytes(), b"=", value.as_bytes()].concat()).ok()
        };
        self.0.iter().filter_map(entry).collect()
    }

    fn set_all(&mut self, names: &[&str], value: impl ToString) {
        self.extend(names.iter().map(|name| (name, value.to_string())));
    }

    fn prepend(&mut self, name: &str, directory: PathBuf) {
        let mut list = directory.into_os_string();
        if let Some(rest) = self.get(name).filter(|rest| !rest.is_empty()) {
            list.extend([OsStr::new(":"), rest]);
        }
        self.extend([(name, list)]);
    }
}
