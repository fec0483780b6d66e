//! Keeps a server that lost its data from voting again under its old id.
//!
//! Each data directory gets a random mark. Servers remember the mark that they first saw for each
//! id, and never speak to that id under another.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Config, OpenError, stored};
use crate::{
    net::ServerId,
    segment::{
        self,
        disk::{self, At},
    },
};

/// The `identity` file. It is written last, so a directory that has it is complete.
#[derive(Clone, Serialize, Deserialize)]
pub struct Identity {
    pub id: ServerId,
    pub mark: Uuid,
    pub peers: BTreeMap<ServerId, Uuid>,
}

impl Identity {
    pub fn path(raft_dir: &Path) -> PathBuf {
        raft_dir.join("identity")
    }

    pub fn new(id: ServerId) -> Self {
        Self { id, mark: Uuid::new_v4(), peers: BTreeMap::new() }
    }

    /// `None` if the directory is new.
    pub fn load(config: &Config) -> Result<Option<Self>, OpenError> {
        let path = Self::path(&config.raft_dir());
        if !path.try_exists().at(&path)? {
            return Ok(None);
        }
        let identity: Self = stored::unseal(&path)?;
        if identity.id != config.id {
            let dir = config.dir.clone();
            return Err(OpenError::OtherServer { dir, found: identity.id, expected: config.id });
        }
        Ok(Some(identity))
    }

    pub fn save(&self, raft_dir: &Path) -> Result<(), segment::Error> {
        let path = Self::path(raft_dir);
        disk::replace(&path, &stored::seal(self, 0).at(&path)?)
    }
}
