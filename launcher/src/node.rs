//! What runs on every node: the agent, and a shepherd for each run.

mod call;

pub use call::{Answer, CALL_WAIT, Call, Hold, Input, Request};
