//! Forte timed side by side with its peers.

fn main() {}
