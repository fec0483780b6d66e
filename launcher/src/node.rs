//! What runs on every node.
//!
//! ```text
//! servers ══▶ agent ──▶ nursery ──▶ shepherd ──▶ ranks
//!               ╚═══════════════════════╝
//! ```
//!
//! The [`Agent`] talks to the servers, and decides in its pure `core`. The [`Nursery`] forks a
//! shepherd for each run, which owns that run's ranks. Whichever of them is killed, the rest clean
//! up or carry on:
//!
//! | Killed | Then |
//! |---|---|
//! | A standalone agent | Its shepherds end their runs and exit, and then the nursery does |
//! | An agent with a state directory | Its shepherds carry on, and the next agent adopts them |
//! | A shepherd | The kernel kills its ranks, the nursery removes the rest, and the run is lost |
//! | The nursery | Nothing is disturbed, and the agent forks another |

mod agent;
mod call;
mod core;
mod litter;
mod nursery;
mod room;
mod shared_buffer;
mod shepherd;
mod socket;
mod tree;
mod wire;

pub use self::{
    agent::{Agent, Config, Error, OnStop, end_jobs},
    call::{Answer, Call, Hold, Input, Request},
    nursery::Nursery,
    room::{InvalidShare, OutputShare},
};
pub(crate) use self::{
    call::CALL_WAIT,
    core::{Core, Effect, LinkId},
    wire::Order,
};
