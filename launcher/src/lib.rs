//! Forte's processes: the head that decides, and the agents and shepherds that carry it out.
//!
//! ```text
//! client ──▶ Runtime ──▶ log ──▶ head ══ protocol ══▶ agent ──▶ shepherd ──▶ ranks
//!                         ▲                             │           └── PMI, output
//!                         └────────── reports ──────────┘
//! ```
//!
//! A server is a [`Runtime`] on a replicated registry. A standalone run is the same on a registry
//! in memory, with a [`node`]'s agent in the same process.
//!
//! # Contract
//!
//! - Only the log decides. The head keeps nothing that a new leader needs, and orders and reports
//!   state a whole desired or observed state, so any of them may be repeated.
//! - A node starts each run at most once, and obeys only the newest leader.
//! - Output, input, heartbeats and MPI's exchange data never pass through the log.
//!
//! # A job's way through
//!
//! | Step | Where |
//! |---|---|
//! | It is checked and logged | [`Runtime::submit`] |
//! | The leader places it | `head::schedule` |
//! | Its nodes are told, in the [`protocol`] | `head::orders`, `head::serve` |
//! | Each agent hands it to a shepherd | `node::core`, `node::agent` |
//! | The shepherd starts its ranks, and serves them [`pmi`] or [`torch`] | `node::shepherd` |
//! | Reports come back, and are logged | `head::inbox` |
//! | A client reads what the ranks wrote | [`output`] |
//!
//! Before any of that, [`resources`] finds out what a node has, [`starters`] start agents on other
//! hosts, and [`preload`] carries files there. [`system`] knows what a machine may refuse.

mod error;
mod head;
pub mod node;
pub mod output;
pub mod pmi;
pub mod preload;
mod projection;
pub mod protocol;
pub mod resources;
mod runtime;
pub mod starters;
pub mod system;
pub mod torch;

pub use self::{
    error::Error,
    projection::Jobs,
    runtime::{Config, Passage, Principal, Request, Runtime, reader_token},
};
