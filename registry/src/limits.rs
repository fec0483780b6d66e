//! The registry's stated limits. Each is checked before a write reaches the log, so raising one
//! never changes what an old log means.

use std::time::Duration;

/// Bytes in a key or a trigger's name.
pub const NAME_BYTES: usize = 1024;
/// Bytes of JSON in a value.
pub const VALUE_BYTES: usize = 1 << 20;
/// Bytes in a value filter.
pub const FILTER_BYTES: usize = 4096;
/// Tokens on a key or in a query.
pub const TOKENS: usize = 32;
/// Bytes in a token.
pub const TOKEN_BYTES: usize = 128;
/// Conditions plus operations in a transaction, and counters in a trigger.
pub const STEPS: usize = 256;
/// Bytes of values in a transaction.
pub const TRANSACTION_BYTES: usize = 4 << 20;
/// Bytes of all keys and values together, with a fixed overhead for each.
pub const STORED_BYTES: usize = 2 << 30;
/// Triggers, fired ones included.
pub const TRIGGERS: usize = 100_000;
/// Live leases.
pub const LEASES: usize = 1_000_000;
/// A lease's time to live.
pub const LEASE_TTL: Duration = Duration::from_hours(365 * 24);
/// Subscribers on one server.
pub const SUBSCRIBERS: usize = 20_000;
/// The least time for which a keyed request is remembered. Unlike the others, the fold reads this
/// limit, so changing it needs a new [`Version`](crate::Version).
pub const KEYS_KEPT: Duration = Duration::from_mins(10);
