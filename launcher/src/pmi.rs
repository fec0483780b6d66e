//! How MPI programs find each other.

use forte_statemachine::{Job, NodeName, RunId, State};
use serde::{Deserialize, Serialize};

/// A whole job, as MPI sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct World;

impl World {
    /// The world of a job's current attempt.
    pub fn of(_: &Job, _: &State) -> Self {
        Self
    }
}

/// A message to the hub.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Upstream {}

/// A message from the hub.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Downstream {}

pub(crate) struct Hub;

impl Hub {
    pub fn new(_: crate::Runtime) -> Self {
        Self
    }

    pub fn receive(&self, _: RunId, _: &NodeName, message: Upstream) {
        match message {}
    }

    pub fn forget(&self, _: RunId) {}
}
