//! The words of `--map-by`, `--rank-by` and `--bind-to`, in any letter case.

use std::{fmt, str::FromStr};

use super::{Level, Mapper, text::stored_as_text};

/// A placement option that cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PolicyError {
    /// A word that names no policy.
    #[error("{word:?} is not a {kind}; choose from {choices}")]
    Unknown {
        /// What was written.
        word: String,
        /// What was expected.
        kind: &'static str,
        /// What may be written.
        choices: &'static str,
    },
    /// A count that is missing or zero.
    #[error("{0:?} is not a number from 1 up, as in ppr:2:node or slot:PE=4")]
    Count(String),
    /// A malformed list of cores.
    #[error("{0:?} is not a list of cores; write 0,2-3, or PACKAGE:CORES as in 1:0-2 or 0:*")]
    SlotList(String),
    /// A malformed synthetic topology.
    #[error("{0:?} is not a topology of at most 8192 CPUs; write \"package:2 core:4 pu:1\"")]
    Topology(String),
}

pub(super) fn unknown(word: &str, kind: &'static str, choices: &'static str) -> PolicyError {
    PolicyError::Unknown { word: word.into(), kind, choices }
}

/// What ranks are dealt to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MapBy {
    /// Each host's slots, one host after another.
    Slot,
    /// Hosts, in turn.
    Node,
    /// Host entries in turn, as many ranks each time as the entry has slots, as Hydra does.
    Block,
    /// A host's objects in turn, until its slots run out.
    Object(Level),
}

impl FromStr for MapBy {
    type Err = PolicyError;

    fn from_str(word: &str) -> Result<Self, Self::Err> {
        let choices = "slot, node, block, board, package, numa, l3cache, l2cache, l1cache, core, \
                       hwthread";
        match word.to_ascii_lowercase().as_str() {
            "slot" => Ok(Self::Slot),
            "node" => Ok(Self::Node),
            "block" => Ok(Self::Block),
            level => Level::named(level)
                .map(Self::Object)
                .ok_or_else(|| unknown(word, "mapping policy", choices)),
        }
    }
}

impl fmt::Display for MapBy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Slot => f.write_str("slot"),
            Self::Node => f.write_str("node"),
            Self::Block => f.write_str("block"),
            Self::Object(level) => level.fmt(f),
        }
    }
}

/// The order in which mapped ranks are numbered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RankBy {
    /// Host by host, as they were mapped.
    Slot,
    /// One from each host in turn.
    Node,
    /// Host by host, and object by object. Without a level, the objects are those mapped to.
    Fill(Option<Level>),
    /// One from each object of every host in turn.
    Span(Option<Level>),
    /// Host by host, one from each object in turn.
    Object(Level),
}

impl FromStr for RankBy {
    type Err = PolicyError;

    fn from_str(word: &str) -> Result<Self, Self::Err> {
        let lower = word.to_ascii_lowercase();
        let (first, order) = lower.split_once(':').unwrap_or((&lower, ""));
        match (first, Level::named(first), order) {
            ("slot", _, "" | "fill" | "span") => Ok(Self::Slot),
            ("node", _, "" | "fill" | "span") => Ok(Self::Node),
            ("fill", _, "") | (_, Some(_), "fill") => Ok(Self::Fill(Level::named(first))),
            ("span", _, "") | (_, Some(_), "span") => Ok(Self::Span(Level::named(first))),
            (_, Some(level), "") => Ok(Self::Object(level)),
            _ => Err(unknown(
                word,
                "ranking policy",
                "slot, node, fill, span, or an object such as core, package:fill or numa:span",
            )),
        }
    }
}

impl fmt::Display for RankBy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Slot => f.write_str("slot"),
            Self::Node => f.write_str("node"),
            Self::Fill(None) => f.write_str("fill"),
            Self::Span(None) => f.write_str("span"),
            Self::Fill(Some(level)) => write!(f, "{level}:fill"),
            Self::Span(Some(level)) => write!(f, "{level}:span"),
            Self::Object(level) => level.fmt(f),
        }
    }
}

/// What each rank is bound to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BindTo {
    /// Nothing.
    None,
    /// One object.
    Object(Level),
}

impl FromStr for BindTo {
    type Err = PolicyError;

    fn from_str(word: &str) -> Result<Self, Self::Err> {
        let choices = "none, hwthread, core, l1cache, l2cache, l3cache, numa, package, board";
        match Level::named(word) {
            Some(level) => Ok(Self::Object(level)),
            None if word.eq_ignore_ascii_case("none") => Ok(Self::None),
            None => Err(unknown(word, "binding policy", choices)),
        }
    }
}

impl fmt::Display for BindTo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => f.write_str("none"),
            Self::Object(level) => level.fmt(f),
        }
    }
}

/// Takes Open MPI's names for its mappers too.
impl FromStr for Mapper {
    type Err = PolicyError;

    fn from_str(word: &str) -> Result<Self, Self::Err> {
        let choices = "round_robin, per_resource, balanced, sequential, rankfile, resilient";
        match word.to_ascii_lowercase().replace('-', "_").as_str() {
            "round_robin" => Ok(Self::RoundRobin),
            "per_resource" | "ppr" => Ok(Self::PerResource),
            "balanced" | "load_balance" => Ok(Self::Balanced),
            "sequential" | "seq" => Ok(Self::Sequential),
            "rankfile" | "rank_file" => Ok(Self::Rankfile),
            "resilient" => Ok(Self::Resilient),
            _ => Err(unknown(word, "mapper", choices)),
        }
    }
}

impl fmt::Display for Mapper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::RoundRobin => "round_robin",
            Self::PerResource => "per_resource",
            Self::Balanced => "balanced",
            Self::Sequential => "sequential",
            Self::Rankfile => "rankfile",
            Self::Resilient => "resilient",
        })
    }
}

stored_as_text!(MapBy, "package");
stored_as_text!(RankBy, "node");
stored_as_text!(BindTo, "core");
