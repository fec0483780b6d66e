//! The built binary, driven as users drive it.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "tests fail by panic")]

mod mpi;
mod registry;
mod cluster;
mod commands;
mod endings;
mod examples;
mod failover;
mod install;
mod signals;
mod operations;
pub mod support;

mod dashboard;
mod gates;
mod http;
