//! Why a command line is refused.

use std::{io, path::PathBuf};

use forte_launcher::resources::ResourceError;
use forte_statemachine::{
    NodeName, SpecError,
    placement::{InputError, Lookalike, PlacementError, PolicyError},
};

#[derive(Debug, thiserror::Error)]
pub enum UsageError {
    #[error("the option {given} is not supported; the nearest is {nearest} (--help lists all)")]
    UnknownOption { given: String, nearest: String },
    #[error("{option} must be followed by {values}")]
    MissingValue { option: String, values: &'static str },
    #[error("{option}: {cause}")]
    Value { option: String, cause: BadValue },
    #[error(
        "no program is named{0}; write [OPTIONS] PROGRAM [ARGS], and '\\:' for an argument that \
         is only a colon"
    )]
    NoProgram(&'static str),
    #[error("{0}")]
    Conflict(&'static str),
    #[error("{}:{line}: {cause}", path.display())]
    AppFile { path: PathBuf, line: usize, cause: Box<Self> },
    #[error(
        "a quotation is not closed, or the line ends in a backslash; give each program one line"
    )]
    AppLine,
    #[error("this is not plain text; save the file as UTF-8")]
    NotText,
    #[error("{word:?}: {found}")]
    Lookalike { word: String, found: Lookalike },
    #[error("{word:?}: {found}, or put it within plain quotes if it is meant")]
    UnquotedLookalike { word: String, found: Lookalike },
    #[error("{host} is not in this job's allocation, which has {allocated}")]
    NotAllocated { host: NodeName, allocated: String },
    #[error("cannot tell the current directory: {0}")]
    NoDirectory(io::Error),
    #[error(transparent)]
    Resources(#[from] ResourceError),
    #[error(transparent)]
    Spec(#[from] SpecError),
    #[error(transparent)]
    Placement(#[from] PlacementError),
}

/// Why an option's value is refused.
#[derive(Debug, thiserror::Error)]
pub enum BadValue {
    #[error("{value:?} is not {expected}")]
    Expected { value: String, expected: &'static str },
    #[error(transparent)]
    Policy(#[from] PolicyError),
    #[error(transparent)]
    Hosts(#[from] InputError),
    #[error(transparent)]
    Resources(#[from] ResourceError),
    /// The error of the value's own parser.
    #[error(transparent)]
    Unparsed(Box<dyn std::error::Error + Send + Sync>),
}

impl UsageError {
    /// The code in the JSON error object.
    pub fn code(&self) -> &'static str {
        match self {
            Self::UnknownOption { .. } => "unknown-option",
            Self::Value { cause: BadValue::Policy(PolicyError::Unknown { .. }), .. } => {
                "unknown-policy"
            }
            Self::Value { cause: BadValue::Resources(error), .. } | Self::Resources(error) => {
                error.code()
            }
            Self::AppFile { cause, .. } => cause.code(),
            Self::NotAllocated { .. } => "unknown-host",
            Self::Placement(error) => error.code(),
            _ => "bad-usage",
        }
    }
}
