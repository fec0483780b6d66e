//! Forte's registry.
