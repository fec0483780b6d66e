//! `forte agent`: one node of a cluster.

use forte_registry::net::{ClusterId, Dialer, Endpoint, Token};
use forte_statemachine::placement::DeclaredNode;
use serde::{Deserialize, Serialize};

/// The file in an agent's directory that holds its [`Settings`].
pub const SETTINGS_FILE: &str = "agent.json";
/// The directory there in which it keeps track of its jobs and their output.
pub const STATE_DIR: &str = "state";

#[derive(Serialize, Deserialize)]
pub struct Settings {
    pub node: DeclaredNode,
    pub cluster: ClusterId,
    pub token: Token,
    pub endpoints: Vec<Endpoint>,
}
