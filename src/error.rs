//! Why a command failed, and the exit status that says so.

use std::{fmt::Display, io, path::PathBuf, process::ExitCode};

use forte_api::ClientError;
use forte_launcher::{output::PrintError, starters, system::limit_hint};
use forte_statemachine::{JobId, Signal};
use serde_json::json;

use crate::{
    access::AccessError, cluster::ClusterError, events::EventsError, home::HomeError,
    table::plain_lines,
};

/// What was asked for did not come about, through no fault of the asking.
pub const FAILURE: u8 = 1;
/// Bad usage or input.
pub const USAGE: u8 = 2;
/// A time limit passed.
pub const TIMED_OUT: u8 = 124;
/// Forte's own failure.
pub const OWN_FAILURE: u8 = 125;
/// What a shell reports for a process that SIGPIPE ended.
const READER_GONE: u8 = 141;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A command's failure. Each message names the cause and, where it can, what to try.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "no cluster is selected; give --cluster DIR or set FORTE_CLUSTER \
         (`forte cluster up DIR` starts one)"
    )]
    NoCluster,
    #[error(
        "the cluster was taken down; after `forte cluster up`, `forte attach` gives the job's \
         output and status"
    )]
    TakenDown,
    #[error(
        "the cluster has been taken down; `forte cluster up {0}` starts it again, and without \
         FORTE_CLUSTER or --cluster a job runs standalone"
    )]
    Down(PathBuf),
    #[error(transparent)]
    Access(#[from] AccessError),
    #[error(transparent)]
    Client(#[from] ClientError),
    #[error(transparent)]
    Usage(#[from] crate::mpirun::UsageError),
    #[error(transparent)]
    Torchrun(#[from] crate::torchrun::TorchrunError),
    #[error("{0}{hint}", hint = hint_from_text(.0))]
    Agent(#[from] forte_launcher::node::Error),
    #[error("{0}{hint}", hint = hint_from_text(.0))]
    Open(#[from] forte_registry::OpenError),
    #[error("{0}{hint}", hint = hint_from_text(.0))]
    Stopped(#[from] forte_registry::raft::Stop),
    #[error(transparent)]
    Cluster(#[from] ClusterError),
    #[error(transparent)]
    Admin(#[from] crate::cluster::AdminError),
    #[error(transparent)]
    Home(#[from] HomeError),
    #[error(transparent)]
    Events(#[from] EventsError),
    #[error(transparent)]
    Registry(#[from] crate::registry::RegistryError),
    #[error(transparent)]
    Starter(#[from] starters::ChoiceError),
    #[error(transparent)]
    Host(#[from] starters::Failure),
    #[error(transparent)]
    Outpost(#[from] starters::Cause),
    #[error(transparent)]
    Network(#[from] starters::NetworkError),
    #[error(transparent)]
    Preload(#[from] forte_launcher::preload::Error),
    #[error("the files could not be preloaded: {0}")]
    NotPreloaded(String),
    #[error("{0} is another program; remove it, or make the links in another directory")]
    NameTaken(PathBuf),
    #[error("job {0} may still be running; try `forte cancel {0}`: {1}")]
    NotCancelled(JobId, Box<Self>),
    #[error("the cluster has not answered; `forte jobs` will show whether it took the job")]
    Unanswered(Signal),
    #[error("FORTE_LOG: {0}")]
    LogFilter(tracing_subscriber::filter::ParseError),
    #[error(transparent)]
    Machine(#[from] crate::machine::MachineError),
    #[error("some of the job's output is missing")]
    OutputMissing,
    #[error("cannot write the output: {0}{hint}", hint = limit_hint(.0))]
    Output(io::Error),
    #[error("cannot {action}: {source}{}", limit_hint(source))]
    Io { action: String, source: io::Error },
}

/// The limits that may be behind a server's or an agent's own error, however deep its cause lies.
fn hint_from_text(error: &impl Display) -> String {
    let text = error.to_string();
    let number = text.rsplit_once("(os error ").and_then(|(_, rest)| rest.split_once(')'));
    let cause = number.and_then(|(it, _)| it.parse().ok()).map(io::Error::from_raw_os_error);
    cause.as_ref().map(limit_hint).unwrap_or_default()
}

/// A standalone job's errors read as a cluster's do.
impl From<forte_launcher::Error> for Error {
    fn from(error: forte_launcher::Error) -> Self {
        ClientError::Refused(error.into()).into()
    }
}

impl From<PrintError<Self>> for Error {
    fn from(error: PrintError<Self>) -> Self {
        match error {
            PrintError::Read(error) => error,
            PrintError::Write(error) => Self::Output(error),
            PrintError::Incomplete => Self::OutputMissing,
        }
    }
}

impl Error {
    /// For `map_err`: the failure of an action such as `"read hosts.txt"`.
    pub fn io<E: Into<io::Error>>(action: impl Display) -> impl FnOnce(E) -> Self {
        move |source| Self::Io { action: action.to_string(), source: source.into() }
    }

    /// The code in the JSON error object, and the exit status.
    fn class(&self) -> (&str, u8) {
        match self {
            Self::NoCluster | Self::Access(_) => ("no-cluster", USAGE),
            Self::Usage(error) => (error.code(), USAGE),
            Self::Client(ClientError::Refused(error)) => match &*error.code {
                code @ "gate-failed" => (code, FAILURE),
                code @ "gate-timeout" => (code, TIMED_OUT),
                code if error.status.is_client_error() => (code, USAGE),
                code => (code, OWN_FAILURE),
            },
            Self::Cluster(error) => error.class(),
            Self::Torchrun(error) => error.class(),
            Self::Admin(error) => error.class(),
            Self::Registry(error) => error.class(),
            Self::Events(EventsError::Handler(..)) => ("command-failed", FAILURE),
            Self::Events(_)
            | Self::Home(_)
            | Self::NameTaken(_)
            | Self::LogFilter(_)
            | Self::Starter(_)
            | Self::Preload(_) => ("invalid-input", USAGE),
            Self::Machine(_)
            | Self::Host(_)
            | Self::Outpost(_)
            | Self::Network(_)
            | Self::NotPreloaded(_) => ("not-started", OWN_FAILURE),
            Self::Agent(_) | Self::Open(_) | Self::Stopped(_) => ("internal", OWN_FAILURE),
            Self::Client(_) | Self::NotCancelled(..) | Self::TakenDown | Self::Down(_) => {
                ("unavailable", OWN_FAILURE)
            }
            Self::Unanswered(signal) => ("unavailable", signal.exit_code()),
            Self::OutputMissing => ("output-missing", OWN_FAILURE),
            Self::Output(_) | Self::Io { .. } => ("io", OWN_FAILURE),
        }
    }

    pub fn code(&self) -> &str {
        self.class().0
    }

    /// Whether stdout is a pipe that nobody reads any more, as after `| head`.
    pub fn is_reader_gone(&self) -> bool {
        matches!(self, Self::Output(cause) if cause.kind() == io::ErrorKind::BrokenPipe)
    }

    /// Tells the user, as the API's error object on stdout if `json`, and gives the exit status.
    pub fn report(&self, json: bool) -> ExitCode {
        if self.is_reader_gone() {
            return READER_GONE.into();
        }
        let (code, status) = self.class();
        let object = || json!({"error": {"code": code, "message": self.to_string()}});
        if !json || crate::context::print(format_args!("{}\n", object())).is_err() {
            say(self);
        }
        status.into()
    }
}

/// Writes one of Forte's own messages to stderr, in one piece and free of terminal escapes.
pub fn say(message: impl Display) {
    crate::context::print_to_stderr(format_args!("forte: {}\n", plain_lines(&message.to_string())));
}
