//! Reading the files that name hosts, with errors that give file, line and cause.

use std::{
    env,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use forte_statemachine::{
    NodeName,
    placement::{
        DeclaredNode, InputError, LineError, RankEntry,
        hostfile::{self, Hostfile},
        rankfile,
    },
};

use super::is_this_host;

/// A rankfile for a million ranks is about half of this.
const MAX_FILE_BYTES: u64 = 64 << 20;

/// Why the hosts to run on cannot be read.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message explains its variant and fields")]
pub enum ResourceError {
    #[error("cannot read the {kind} {}: {source}", path.display())]
    Unreadable { kind: &'static str, path: PathBuf, source: io::Error },
    #[error("{}:{}: {}", path.display(), error.line, error.cause)]
    Line { kind: &'static str, path: PathBuf, error: Box<LineError> },
    #[error("the {kind} {} names no host", path.display())]
    Empty { kind: &'static str, path: PathBuf },
    #[error("cannot read the allocation in ${variable}: {cause}")]
    Allocation { variable: &'static str, cause: Box<InputError> },
}

impl ResourceError {
    /// A stable name for programs to match on, such as `hostfile-not-found`.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Unreadable { kind: "hostfile", .. } => "hostfile-not-found",
            Self::Unreadable { kind: "rankfile", .. } => "rankfile-not-found",
            Self::Unreadable { .. } => "file-not-found",
            Self::Line { kind, error, .. } => match (*kind, &error.cause) {
                (_, InputError::Redefined { key: "slots", .. }) => "hostfile-slots-redefined",
                (_, InputError::DuplicateRank { .. }) => "rankfile-duplicate-rank",
                ("rankfile", _) => "rankfile-bad-value",
                _ => "hostfile-bad-value",
            },
            Self::Empty { .. } => "no-hosts",
            Self::Allocation { .. } => "bad-allocation",
        }
    }
}

/// The text of a file of bounded size. `kind` names the file in errors.
pub fn read_text(kind: &'static str, path: &Path) -> Result<String, ResourceError> {
    let read = || {
        let mut bytes = Vec::new();
        match File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 {
            0..=MAX_FILE_BYTES => Ok(String::from_utf8_lossy(&bytes).into_owned()),
            _ => Err(io::Error::other(format!("it is over {} MiB", MAX_FILE_BYTES >> 20))),
        }
    };
    read().map_err(|source| ResourceError::Unreadable { kind, path: path.into(), source })
}

fn read<T>(
    kind: &'static str,
    path: &Path,
    parse: fn(&str) -> Result<Vec<T>, LineError>,
) -> Result<Vec<T>, ResourceError> {
    match parse_file(kind, path, parse)? {
        entries if entries.is_empty() => Err(ResourceError::Empty { kind, path: path.into() }),
        entries => Ok(entries),
    }
}

fn parse_file<T>(
    kind: &'static str,
    path: &Path,
    parse: fn(&str) -> Result<T, LineError>,
) -> Result<T, ResourceError> {
    parse(&read_text(kind, path)?).map_err(|error| ResourceError::Line {
        kind,
        path: path.into(),
        error: error.into(),
    })
}

/// A hostfile's entries, at least one, with repeats not yet merged.
pub fn read_hostfile(path: &Path) -> Result<Vec<DeclaredNode>, ResourceError> {
    read("hostfile", path, |text| Ok(hostfile::parse(text)?.hosts(is_this_host)))
}

/// A rankfile's entries, at least one.
pub fn read_rankfile(path: &Path) -> Result<Vec<RankEntry>, ResourceError> {
    read("rankfile", path, rankfile::parse)
}

/// A file's fault groups, at least one.
pub fn read_fault_groups(path: &Path) -> Result<Vec<Vec<NodeName>>, ResourceError> {
    read("list of fault groups", path, hostfile::parse_fault_groups)
}

/// The hostfile for jobs that name no hosts; an empty one if there is none.
///
/// That file is `named`, or else the one in a variable, the user's or the machine's.
pub fn default_hostfile(named: Option<&Path>) -> Result<Hostfile, ResourceError> {
    let variable = |name: &str| env::var_os(name).filter(|set| !set.is_empty()).map(PathBuf::from);
    let variables = [
        "FORTE_HOSTFILE",
        "OMPI_MCA_orte_default_hostfile",
        "PRTE_MCA_prte_default_hostfile",
        "HYDRA_HOST_FILE",
    ];
    let standard = || {
        let own = variable("XDG_CONFIG_HOME").or_else(|| Some(variable("HOME")?.join(".config")));
        let paths = own.into_iter().chain(["/etc".into()]).map(|dir| dir.join("forte/hostfile"));
        paths.into_iter().find(|path| path.exists())
    };
    let named = named.map(PathBuf::from).or_else(|| variables.into_iter().find_map(variable));
    match named.or_else(standard).filter(|path| path != "none") {
        Some(path) => parse_file("hostfile", &path, hostfile::parse),
        None => Ok(Hostfile::default()),
    }
}
