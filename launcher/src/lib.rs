//! Forte's launcher.
