//! How unmodified MPI programs find each other: PMI-1 for MPICH, and PMIx for Open MPI.
//!
//! Each shepherd runs one `Server`, which offers both protocols to every rank. Whole-job fences
//! are gates: the server announces arrivals, and releases ranks only when told that the log has
//! opened the fence. The data that ranks exchange never enters the log. It stays with the shepherd
//! that received it, and is copied to the leader's hub, from which other nodes fetch it.
//!
//! Any message between server and hub may be lost or repeated, provided that
//! `Server::resend` follows each loss. A new hub starts empty and is rebuilt that way.

mod environment;
mod exchange;
mod hub;
mod message;
mod pmi1;
mod pmix;
mod server;
mod service;
mod world;

use std::path::PathBuf;

use forte_statemachine::Rank;

pub use self::{
    environment::has_fabric,
    message::{Downstream, Upstream},
    world::World,
};
pub(crate) use self::{
    environment::{Command, UsesOpenMpi, is_stale},
    hub::Hub,
    server::Server,
};

/// Something that a server needs its shepherd to know or do.
#[derive(Debug)]
pub(crate) enum Notice {
    /// A rank has connected. It may do so again after finalizing.
    Initialized(Rank),
    /// A rank has entered a whole-job fence.
    Fence {
        /// The fence, counted from 1.
        number: u32,
        /// The rank.
        rank: Rank,
    },
    /// A rank has finalized.
    Finalized(Rank),
    /// A rank wants the whole job ended.
    Abort {
        /// The rank.
        rank: Rank,
        /// The status that it gave.
        code: i32,
        /// Its message, which may be empty.
        message: String,
    },
    /// Something to say on a rank's stderr, for which its protocol has no room.
    Remark(Rank, String),
    /// A file or tree that the server deletes after its last rank, or when dropped. Someone else
    /// must, if the shepherd is killed.
    Cleanup(PathBuf),
    /// A message for the leader's hub.
    Hub(Upstream),
}

/// The same cases on every run. `PROPTEST_CASES` lengthens a run into a fuzzing session.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
