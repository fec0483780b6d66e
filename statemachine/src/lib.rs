//! Jobs, ranks, nodes and gates as a pure fold of facts.

mod ids;
pub mod placement;
mod range_set;

pub use ids::{Attempt, JobId, NodeName, Rank};
pub use range_set::{CpuSet, ParseRangeSetError, RangeSet, RankSet};
