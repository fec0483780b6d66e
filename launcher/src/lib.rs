//! Forte's launcher.

pub mod node;
pub mod output;
