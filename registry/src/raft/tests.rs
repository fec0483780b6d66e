//! Replicas on real sockets and disks, each with a runtime of its own to kill or freeze.

pub mod cluster;
mod operations;
mod replication;
mod storage;
