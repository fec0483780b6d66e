//! Why a request failed, and whether asking again can help.

use std::sync::Arc;

use forte_registry::net::{DialError, Endpoint};
use http::StatusCode;

use crate::ApiError;

/// A request that did not succeed.
#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    /// A server answered with an error.
    #[error(transparent)]
    Refused(#[from] ApiError),
    /// Every server failed for as long as the client's patience lasted. A write may have happened.
    #[error("no server can answer ({0}); check that most of the cluster's servers are up")]
    Unavailable(Box<ClientError>),
    /// A server of Forte 0.1 did not understand the request.
    #[error(
        "the cluster still runs Forte 0.1, which does not understand this request; restart it with \
         `forte cluster down`, which ends its jobs, and then `forte cluster up`"
    )]
    OldServer(#[source] ApiError),
    /// A server could not be dialled.
    #[error(transparent)]
    Dial(#[from] DialError),
    /// A connection ended before its reply did.
    #[error("the connection was lost: {0}")]
    Lost(#[from] hyper::Error),
    /// A server is frozen or out of reach.
    #[error("{0} does not answer")]
    Silent(Endpoint),
    /// The client was given no endpoint.
    #[error("no server's endpoint was given")]
    NoEndpoints,
    /// The token or a name cannot be put in a request.
    #[error("the request cannot be written in HTTP: {0}")]
    Http(#[from] http::Error),
    /// A filter cannot be put in a query string.
    #[error("the query cannot be written: {0}")]
    Query(#[from] serde_urlencoded::ser::Error),
    /// A body is not the JSON that this version expects.
    #[error("unexpected JSON ({0}); check that the endpoint is a Forte server of this version")]
    Json(#[from] serde_json::Error),
    /// The failure of a request that carried other callers' writes too.
    #[error(transparent)]
    Shared(Arc<ClientError>),
}

impl ClientError {
    /// One caller's part in the failure of a request. A refusal always looks the same.
    pub(crate) fn shared(error: Arc<Self>) -> Self {
        match &*error {
            Self::Refused(refusal) => refusal.clone().into(),
            _ => Self::Shared(error),
        }
    }

    /// The server's error code, if a server refused.
    pub fn code(&self) -> Option<&str> {
        match self {
            Self::Refused(error) => Some(&error.code),
            _ => None,
        }
    }

    /// Whether another server, or the same one later, may do better.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Refused(error) => error.status == StatusCode::SERVICE_UNAVAILABLE,
            Self::Dial(error) => error.is_transient(),
            Self::Shared(error) => error.is_transient(),
            Self::Unavailable(_) | Self::Lost(_) | Self::Silent(_) => true,
            Self::OldServer(_)
            | Self::NoEndpoints
            | Self::Http(_)
            | Self::Query(_)
            | Self::Json(_) => false,
        }
    }
}
