//! Jobs, ranks, nodes and gates as a pure fold of facts.
//!
//! ```text
//! Fact ──▶ State::apply ──▶ events ──▶ Job::replay gives the same job again
//!                     └───▶ Job::directive: what each node should be doing
//! ```
//!
//! The fold reads no clock, does no I/O and cannot be made to panic, so every replica reaches the
//! same state. A fact that is stale, repeated or invalid is rejected as a value, or changes
//! nothing. [`placement`] is just as pure, but runs before a fact is proposed; its result is the
//! fact. `docs/states.md` specifies every state and transition.

mod directive;
mod event;
mod fact;
mod failure;
mod fold;
mod gate;
mod ids;
mod job;
mod node;
pub mod placement;
mod range_set;
mod report;
mod signal;
mod spec;
mod state;
mod time;

pub use self::{
    directive::{Directive, Incarnation, Signalled, Stop},
    event::{Change, JobEvent, NodeChange, NodeEvent},
    fact::{Accepted, Arrival, Command, Fact, Limit, NodeCommand, Rejection},
    failure::{Cause, Failure},
    gate::{Gate, GateData, GateFailure, GateName, GateState, Gates, ParseGateError, Round},
    ids::{Attempt, JobId, NodeName, Rank},
    job::{EarlierRun, Job, JobState, NodeOutput, Proc, ProcState, Restarted, Run, Share, Summary},
    node::{Node, NodeState, Registration},
    range_set::{CpuSet, ParseRangeSetError, RangeSet, RankSet},
    report::{Abort, Exit, Exited, Leftovers, Report, RunId, Started},
    signal::{ParseSignalError, Signal},
    spec::{
        App, AutoPty, Debugging, Ending, Env, InputText, Io, JobSpec, LimitKind, OsText,
        RankRecovery, Recovery, SoftLimits, SpecError, Stdin, Step, Torch, TorchPart,
    },
    state::{Effect, State},
    time::{ParseSpanError, Span, Time},
};
