//! Forte's api.
