//! Forte's HTTP interface: the server, the objects that it sends, and a typed client.
//!
//! Each subject (jobs, gates, nodes, keys, output, events) is one module that holds its objects,
//! its routes and its methods of [`Client`]. They share a small core: every failure is an
//! [`ApiError`], every handler learns who calls from an extractor, and every client method is
//! one request, retried on other servers under one idempotency key.

pub mod client;
mod error;
pub mod extract;

pub use client::{Client, ClientError};
pub use error::ApiError;
