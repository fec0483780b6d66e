//! Forte's registry.

pub mod net;
