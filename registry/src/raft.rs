//! Consensus: a [`Replica`] orders opaque commands and applies them to a `Machine`.
//!
//! A command is acknowledged only once a majority has synced it. Any member takes proposals and
//! serves linearizable reads. A proposal is retried across failovers, so it may be applied more
//! than once, and one that ends in an error may still be applied: the machine must deduplicate.
//!
//! openraft is instantiated once, in here, and none of its types is stored or exported.

mod backup;
mod batch;
mod checksums;
mod config;
mod error;
mod failover;
mod identity;
mod log;
mod machine;
mod membership;
mod metrics;
mod monitor;
mod peer;
mod replica;
mod server;
mod snapshot;
mod status;
mod stored;
#[cfg(test)]
pub(crate) mod tests;
mod types;

pub use backup::{Backup, RestoreError, restore};
use batch::MAX_COMMAND_BYTES;
pub use config::Config;
pub use error::{ChangeError, Error, OpenError, Stop};
pub(crate) use machine::Machine;
pub use replica::Replica;
pub use status::{Health, Leadership, Member, Status};
