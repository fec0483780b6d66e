//! What a user asks to run. Every field but `apps` and `argv` has a default.

mod check;
mod limits;
mod text;
mod torch;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use self::{
    check::SpecError,
    limits::{LimitKind, SoftLimits},
    text::{Env, InputText, OsText},
    torch::{Torch, TorchPart},
};
use crate::{
    GateName, JobId, NodeName, Rank, RankSet, Signal, Span,
    placement::{AppPlan, Plan, Request},
};

/// Defaults are left out when writing, which keeps log entries and events small.
pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A job as submitted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct JobSpec {
    /// A name for people.
    #[serde(skip_serializing_if = "is_default")]
    pub name: Option<String>,
    /// The programs. Ranks are numbered through them in order.
    pub apps: Vec<App>,
    /// Every rank's environment; without it, the node's `PATH`, `HOME`, `USER` and `LANG`.
    /// It is never shown again.
    #[serde(skip_serializing_if = "is_default")]
    pub env: Option<Env>,
    /// If `env` was inherited from a batch job: the variables that the user set or removed there.
    /// The others give way to what each node's scheduler sets. Without it, all are the user's.
    #[serde(skip_serializing_if = "is_default")]
    pub user_variables: Option<Vec<OsText>>,
    /// Where ranks start; without it, the home directory on each node.
    #[serde(skip_serializing_if = "is_default")]
    pub cwd: Option<OsText>,
    /// On a node that lacks `cwd`, start in the home directory, and say so.
    #[serde(skip_serializing_if = "is_default")]
    pub cwd_or_home: bool,
    /// The ranks' soft limits, within each node's hard ones; otherwise the agent's. `null` is none.
    #[serde(skip_serializing_if = "is_default")]
    #[schema(value_type = BTreeMap<LimitKind, Option<u64>>)]
    pub limits: SoftLimits,
    /// The ranks' umask, as a number; without it, the agent's.
    #[serde(skip_serializing_if = "is_default")]
    #[schema(maximum = 65535)]
    pub umask: Option<u16>,
    /// How to map, rank and bind.
    #[serde(skip_serializing_if = "is_default")]
    pub plan: Plan,
    /// When and how the job is stopped.
    #[serde(skip_serializing_if = "is_default")]
    pub ending: Ending,
    /// Standard input and output.
    #[serde(skip_serializing_if = "is_default")]
    pub io: Io,
    /// What to do about failures; nothing by default.
    #[serde(skip_serializing_if = "is_default")]
    pub recovery: Recovery,
    /// Help for debuggers.
    #[serde(skip_serializing_if = "is_default")]
    pub debug: Debugging,
    /// The last step to take until the job is advanced.
    #[serde(skip_serializing_if = "is_default")]
    pub stop_after: Option<Step>,
    /// Gates that stay shut until they are released from outside.
    #[serde(skip_serializing_if = "is_default")]
    pub hold: Vec<GateName>,
    /// The job that this one is a child of, or runs beside.
    #[serde(skip_serializing_if = "is_default")]
    pub parent: Option<JobId>,
    /// Run once on each of the parent's nodes, taking no slot and not affecting its result.
    #[serde(skip_serializing_if = "is_default")]
    pub beside: bool,
    /// Keys that a spawning MPI program hands to this job's PMI-1 clients.
    #[serde(skip_serializing_if = "is_default")]
    pub mpi_keys: BTreeMap<String, String>,
    /// Run it as torchrun would.
    #[serde(skip_serializing_if = "is_default")]
    pub torch: Option<Torch>,
    /// Leave MPI's start-up settings alone.
    #[serde(skip_serializing_if = "is_default")]
    pub no_mpi_tuning: bool,
    /// Say on the ranks' stderr what was set for them.
    #[serde(skip_serializing_if = "is_default")]
    pub verbose: bool,
}

/// One program of a job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct App {
    /// The program and its arguments.
    pub argv: Vec<OsText>,
    /// The number of ranks; without it, the plan decides.
    #[serde(skip_serializing_if = "is_default")]
    pub procs: Option<u32>,
    /// A name for people.
    #[serde(skip_serializing_if = "is_default")]
    pub name: Option<String>,
    /// Variables on top of the job's. They are never shown again.
    #[serde(skip_serializing_if = "is_default")]
    pub env: Option<Env>,
    /// Of the job's variables, it gets only these.
    #[serde(skip_serializing_if = "is_default")]
    pub env_only: Option<Vec<OsText>>,
    /// Where its ranks start, in place of the job's directory.
    #[serde(skip_serializing_if = "is_default")]
    pub cwd: Option<OsText>,
    /// An installation whose `bin` and `lib` go first in `PATH` and `LD_LIBRARY_PATH`.
    #[serde(skip_serializing_if = "is_default")]
    pub prefix: Option<OsText>,
    /// Its own hosts and mapping options.
    #[serde(skip_serializing_if = "is_default")]
    pub plan: AppPlan,
    /// Restarts of single ranks.
    #[serde(skip_serializing_if = "is_default")]
    pub restart: RankRecovery,
}

/// When and how a job is stopped.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Ending {
    /// Limit for the whole job, from its first launch.
    pub timeout: Option<Span>,
    /// Limit from launch until every rank runs and, in an MPI job, has passed `fence.1`.
    pub startup_timeout: Option<Span>,
    /// Cancel the job once it has been held at `mapped` for this long with no child at work.
    pub hold_timeout: Option<Span>,
    /// The signal that asks ranks to stop.
    pub signal: Signal,
    /// Time from that signal to SIGKILL.
    pub grace: Span,
    /// Let the other ranks finish after one fails.
    pub keep_going: bool,
    /// How long child jobs may outlive this job's ranks; without it, for as long as they run.
    pub child_timeout: Option<Span>,
    /// A failed child job does not fail this one.
    pub children_separately: bool,
}

impl Default for Ending {
    fn default() -> Self {
        Self {
            timeout: None,
            startup_timeout: None,
            hold_timeout: None,
            signal: Signal::TERM,
            grace: Span::from_secs(10),
            keep_going: false,
            child_timeout: None,
            children_separately: false,
        }
    }
}

/// A job's standard input and output.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Io {
    /// Who reads the input. The other ranks read `/dev/null`.
    pub stdin: Stdin,
    /// The whole input, of up to 1 MiB, which those ranks read at every start. Without it, they
    /// read what a client sends. It is never shown again.
    #[serde(skip_serializing_if = "is_default")]
    pub input: Option<InputText>,
    /// A reader is about to attach, so keep the output for it.
    pub attached: bool,
    /// Give each rank a pseudo-terminal as its stdout.
    pub pty: bool,
    /// Which programs get one even without `pty`.
    #[serde(skip_serializing_if = "is_default")]
    pub auto_pty: AutoPty,
    /// Send stderr to stdout.
    pub merge_stderr: bool,
    /// Also write each rank's output to files of its own, named after this, on its node.
    pub output_filename: Option<OsText>,
}

/// Which programs get a pseudo-terminal as their stdout unasked.
///
/// Open MPI's own launcher gives every rank one. Programs then write each line at once, so that
/// a crash loses none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum AutoPty {
    /// None.
    Never,
    /// Those that are seen to use Open MPI.
    #[default]
    OpenMpi,
    /// Also those that may come to use it, such as interpreters.
    PossiblyOpenMpi,
}

/// Who reads standard input.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Stdin {
    /// No rank.
    #[default]
    None,
    /// Every rank, each its own copy.
    All,
    /// One rank.
    Rank(Rank),
}

impl Stdin {
    /// Whether `rank` reads the input.
    pub fn includes(self, rank: Rank) -> bool {
        self == Self::All || self == Self::Rank(rank)
    }
}

/// Job-wide recovery.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Recovery {
    /// How often the whole job may restart.
    pub max_restarts: u32,
    /// The wait before a first restart. It doubles with each one, up to 64 times this.
    pub backoff: Span,
    /// How long ranks that may restart elsewhere run on without word from the servers.
    pub lease: Span,
    /// Restart only on the listed hosts.
    pub constrain: bool,
    /// Fail a rank that shows no progress for this long.
    pub progress_timeout: Option<Span>,
    /// Fail a rank whose processes hold more than this many bytes of memory.
    pub memory_limit: Option<u64>,
}

impl Default for Recovery {
    fn default() -> Self {
        Self {
            max_restarts: 0,
            backoff: Span::from_millis(100),
            lease: Span::from_secs(30),
            constrain: false,
            progress_timeout: None,
            memory_limit: None,
        }
    }
}

impl Recovery {
    /// The wait before a restart that follows `earlier` others.
    pub(crate) fn delay(&self, earlier: u32) -> Span {
        Span::from_millis(self.backoff.as_millis() << earlier.min(6))
    }
}

/// Restarts of one program's ranks, counted per rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RankRecovery {
    /// How often a failed rank may restart on each node that it runs on.
    pub max_local: u32,
    /// How often it may then move to another node.
    pub max_global: u32,
    /// Restart a rank even after a clean exit.
    pub continuous: bool,
}

/// Help for debuggers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Debugging {
    /// Stop each rank at its first instruction, until it gets SIGCONT.
    pub stop_at_start: bool,
    /// Ranks to run in a window each.
    pub xterm: RankSet,
    /// Keep those windows open after their ranks exit.
    pub xterm_hold: bool,
    /// On a timeout, write each rank's stack to its stderr before stopping it.
    pub stacks_on_timeout: bool,
}

/// The steps of a job, in order.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    /// The job has an id and waits for resources.
    #[default]
    Create,
    /// Slots, CPUs and devices are reserved for it.
    Allocate,
    /// Each rank has its place.
    Map,
    /// Its nodes have been told to start the ranks.
    Launch,
    /// Every rank has exited.
    Terminate,
    /// Its resources are returned, and it has ended.
    Deallocate,
}

impl JobSpec {
    /// What to ask of the mapper.
    pub fn request<'a>(&'a self, bookmark: Option<&'a NodeName>) -> Request<'a> {
        let apps = self.apps.iter().map(|app| (app.procs, &app.plan)).collect();
        Request { plan: &self.plan, apps, bookmark }
    }

    /// Whether the job, or any rank of it, may start again.
    pub fn may_restart(&self) -> bool {
        self.recovery.max_restarts > 0
            || self.apps.iter().any(|app| app.restart != RankRecovery::default())
    }

    /// How long ranks may run unrenewed, for a job that may restart elsewhere.
    pub fn lease(&self) -> Option<Span> {
        let moves = self.recovery.max_restarts > 0
            || self.apps.iter().any(|app| app.restart.max_global > 0);
        moves.then_some(self.recovery.lease)
    }

    /// This spec as nodes need it.
    pub(crate) fn without_plan(mut self) -> Self {
        self.plan = Plan::default();
        self.apps.iter_mut().for_each(|app| app.plan = AppPlan::default());
        self
    }

    /// This spec as events and replies may show it.
    pub(crate) fn without_secrets(&self) -> Self {
        let mut public = self.clone();
        public.env = None;
        public.user_variables = None;
        public.io.input = None;
        public.apps.iter_mut().for_each(|app| (app.env, app.env_only) = (None, None));
        public
    }
}
