//! The built binary, driven as users drive it.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "tests fail by panic")]

mod chaos;
mod cleanup;
mod cluster;
mod commands;
mod confined;
mod dashboard;
mod endings;
mod environment;
mod examples;
mod failover;
mod formats;
mod gates;
mod hosts;
mod http;
mod input;
mod install;
mod mpi;
mod operations;
mod output;
mod placement;
mod recovery;
mod registry;
mod signals;
mod supervision;
pub mod support;
mod torchrun;
