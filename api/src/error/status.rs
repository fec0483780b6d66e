//! The status and code that each failure of the lower layers gets.
//!
//! Only what another try can cure is 503, because clients retry that and nothing else.

use forte_registry::{Invalid, raft};
use forte_statemachine::{Limit, Rejection, SpecError};

use super::{ApiError, DISK_FULL, KEY_REUSED};

impl From<forte_launcher::Error> for ApiError {
    fn from(error: forte_launcher::Error) -> Self {
        use forte_launcher::Error;
        match error {
            Error::Registry(error) => error.into(),
            Error::Rejected(rejection) => rejection.into(),
            Error::Unplaceable(error) => Self::invalid(error.code(), error),
            Error::Unreachable(_) => Self::unavailable("node-unreachable", error),
            Error::JobForgotten(_) | Error::RoundForgotten(_) => Self::compacted(error),
            Error::History(..) => Self::internal(error),
        }
    }
}

impl From<Rejection> for ApiError {
    fn from(rejection: Rejection) -> Self {
        match rejection {
            Rejection::Spec(SpecError::TooLarge)
            | Rejection::Limit(Limit::GateData | Limit::Checkpoint) => Self::too_large(rejection),
            Rejection::Spec(_) => Self::invalid("invalid-job", rejection),
            Rejection::UnknownRanks { .. } => Self::invalid("unknown-rank", rejection),
            Rejection::BuiltInGate(_) => Self::invalid("built-in-gate", rejection),
            Rejection::UnknownJob(_) => Self::not_found("unknown-job", rejection),
            Rejection::UnknownNode(_) => Self::not_found("unknown-node", rejection),
            Rejection::Ended(_) => Self::conflict("job-ended", rejection),
            Rejection::NotRunning(_) => Self::conflict("not-running", rejection),
            Rejection::StaleAttempt { .. } => Self::conflict("attempt-ended", rejection),
            Rejection::NotHeld(_) => Self::conflict("not-held", rejection),
            Rejection::NodeInUse(_) => Self::conflict("node-in-use", rejection),
            Rejection::Limit(_) => Self::conflict("limit-reached", rejection),
            Rejection::Outdated => Self::conflict("outdated", rejection),
        }
    }
}

impl From<forte_registry::Error> for ApiError {
    fn from(error: forte_registry::Error) -> Self {
        use forte_registry::Error;
        match error {
            Error::Invalid(invalid) => invalid.into(),
            Error::Rejected(rejection) => rejection.into(),
            Error::Raft(error) => error.into(),
            Error::Compacted { .. } => Self::compacted(error),
            Error::ReplyForgotten => Self::compacted(error),
            Error::TooOld => Self::conflict("request-too-old", error),
            Error::TooManyKeys => Self::unavailable("too-many-idempotency-keys", error),
            Error::CutOff => Self::unavailable("no-leader", error),
            Error::History(_) => Self::unavailable("history-unreadable", error),
            Error::Encode(_) => Self::internal(error),
        }
    }
}

impl From<Invalid> for ApiError {
    fn from(invalid: Invalid) -> Self {
        match invalid {
            Invalid::Malformed { .. } | Invalid::Unreadable(_) => {
                Self::invalid("malformed", invalid)
            }
            Invalid::TooLarge { .. } => Self::too_large(invalid),
        }
    }
}

impl From<forte_registry::Rejection> for ApiError {
    fn from(rejection: forte_registry::Rejection) -> Self {
        use forte_registry::Rejection;
        match rejection {
            Rejection::UnknownLease(_) => Self::not_found("unknown-lease", rejection),
            Rejection::UnknownTrigger(_) => Self::not_found("unknown-trigger", rejection),
            Rejection::ConditionFailed { .. } => Self::conflict("condition-failed", rejection),
            Rejection::NotACounter(_) => Self::conflict("not-a-counter", rejection),
            Rejection::Overflow(_) => Self::conflict("overflow", rejection),
            Rejection::TriggerExists(_) => Self::conflict("trigger-exists", rejection),
            Rejection::StaleCaller { .. } => Self::conflict("attempt-ended", rejection),
            Rejection::RequestReused => Self::conflict(KEY_REUSED, rejection),
        }
    }
}

impl From<raft::Error> for ApiError {
    fn from(error: raft::Error) -> Self {
        match error {
            raft::Error::NoLeader => Self::unavailable("no-leader", error),
            raft::Error::DiskFull => Self::unavailable(DISK_FULL, error),
            raft::Error::TooLarge { .. } => Self::too_large(error),
            raft::Error::Stopped => Self::stopping(),
        }
    }
}
