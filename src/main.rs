//! The `forte` command.

fn main() {}
