//! Who belongs to a cluster. Every other settings file in its directory is derived from this.

use std::{fs::File, path::Path};

use forte_registry::net::{ClusterId, Endpoint, ServerId, Token};
use forte_statemachine::placement::DeclaredNode;
use serde::{Deserialize, Serialize};

use super::ClusterError;
use crate::{
    access::{ACCESS_FILE, Access},
    agent,
    error::Result,
    home::Home,
    server,
};

pub(super) const ROSTER_FILE: &str = "roster.json";

#[derive(Serialize, Deserialize)]
pub struct Roster {
    pub id: ClusterId,
    pub token: Token,
    /// The first servers, as every one of them must be told.
    pub founders: Vec<Seat>,
    /// The present servers, by id.
    pub servers: Vec<Seat>,
    pub nodes: Vec<DeclaredNode>,
    #[serde(default)]
    pub tuning: server::Tuning,
}

/// A server's place in the cluster.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Seat {
    pub id: ServerId,
    pub endpoint: Endpoint,
}

/// A cluster's directory and its roster.
pub struct Cluster {
    pub home: Home,
    pub roster: Roster,
    /// Keeps other commands from starting or stopping members meanwhile.
    pub(super) _turn: Option<File>,
}

/// One server or agent, with all that it takes to start it.
pub struct Member {
    pub name: String,
    pub home: Home,
    pub role: Role,
}

pub enum Role {
    Server(server::Settings),
    Agent(agent::Settings),
}

impl Cluster {
    /// Opens a cluster to change it, once no other command is doing so.
    pub fn open(dir: &Path) -> Result<Self> {
        let turn = Self::read(dir)?.home.claim_in_turn()?;
        Ok(Self { _turn: Some(turn), ..Self::read(dir)? })
    }

    /// Opens a cluster to look at it.
    pub(super) fn read(dir: &Path) -> Result<Self> {
        let home = Home::at(dir)?;
        if !home.join(ROSTER_FILE).exists() {
            Access::read(dir)?;
            return Err(ClusterError::NoRoster(dir.to_owned()).into());
        }
        Ok(Self { roster: home.load(ROSTER_FILE)?, home, _turn: None })
    }

    /// Writes the roster, and `cluster.json` from it.
    pub fn save(&self) -> Result<()> {
        self.home.save(ROSTER_FILE, &self.roster)?;
        self.home.save(ACCESS_FILE, &self.access())
    }

    pub fn access(&self) -> Access {
        let endpoints = self.roster.servers.iter().map(|seat| seat.endpoint.clone()).collect();
        Access { endpoints, token: self.roster.token.clone(), ca: None }
    }

    pub fn server(&self, seat: &Seat) -> Member {
        let Roster { id, token, founders, tuning, .. } = &self.roster;
        let founders = if founders.contains(seat) { founders.clone() } else { Vec::new() };
        let settings = server::Settings {
            seat: seat.clone(),
            cluster: *id,
            token: token.clone(),
            founders,
            tuning: *tuning,
        };
        self.member(format!("server{}", seat.id), Role::Server(settings))
    }

    pub fn servers(&self) -> impl Iterator<Item = Member> {
        self.roster.servers.iter().map(|seat| self.server(seat))
    }

    pub fn agents(&self) -> impl Iterator<Item = Member> {
        self.roster.nodes.iter().map(|node| {
            let Access { endpoints, token, .. } = self.access();
            let settings = agent::Settings { node: node.clone(), cluster: self.roster.id, token, endpoints };
            self.member(node.host.name.to_string(), Role::Agent(settings))
        })
    }

    fn member(&self, name: String, role: Role) -> Member {
        Member { home: self.home.child(&name), name, role }
    }
}
