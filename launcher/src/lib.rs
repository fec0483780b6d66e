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
pub mod torch;

pub use self::{
    error::Error,
    projection::Jobs,
    runtime::{Config, Passage, Principal, Request, Runtime, reader_token},
};
