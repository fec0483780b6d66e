//! Jobs, ranks, nodes and gates as a pure fold of facts.

mod ids;

pub use ids::{Attempt, JobId, NodeName, Rank};
