//! Jobs, ranks, nodes and gates as a pure fold of facts.

mod ids;
mod range_set;

pub use ids::{Attempt, JobId, NodeName, Rank};
pub use range_set::{CpuSet, ParseRangeSetError, RangeSet, RankSet};
