//! The built binary, driven as users drive it.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "tests fail by panic")]

mod registry;
pub mod support;
