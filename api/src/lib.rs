//! Forte's HTTP interface: the server, the objects that it sends, and a typed client.
//!
//! Each subject (jobs, gates, nodes, keys, output, events) is one module that holds its objects,
//! its routes and its methods of [`Client`]. They share a small core: every failure is an
//! [`ApiError`], every handler learns who calls from an extractor, and every client method is
//! one request, retried on other servers under one idempotency key.
//!
//! # Contract
//!
//! - [`serve`] keeps no job, node or key of its own, so any server answers any request.
//! - Every route under `/v1` needs a token, which is checked before the request is parsed.
//! - Status 503 alone means that the same request may succeed later or elsewhere. Programs branch
//!   on an error's `code`, and never on its message.
//! - `/openapi.json` is built from the handlers themselves, so it lists every operation.

mod admin;
mod auth;
pub mod client;
mod cluster;
mod dashboard;
mod error;
mod events;
mod extract;
mod gates;
mod jobs;
mod metrics;
mod nodes;
mod output;
mod page;
mod position;
mod registry;
mod server;

pub use admin::ServersView;
pub use client::{Client, ClientError};
pub use cluster::{ClusterView, ServerView};
pub use error::ApiError;
pub use events::{EventQuery, Events, ReceivedEvent};
pub use extract::MAX_BODY_BYTES;
pub use gates::{Arrive, GatePage, GateQuery, GateView, Passage};
pub use jobs::{
    Cancel, JobNode, JobNodes, JobPage, JobQuery, JobView, MapPage, MappedRank, ProcPage,
    RankQuery, StoredPlan,
};
pub use nodes::{NodeMap, NodePage, NodeQuery, NodeView, Tenant};
pub use registry::{
    Counter, CurrentKeys, KeyPage, KeyQuery, NamePaging, PutOptions, SegmentPage, TriggerPage,
    WatchStart,
};
pub use server::serve;
