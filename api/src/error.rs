//! The one error object of the API, as the server sends it and the client receives it.

mod status;

use std::{borrow::Cow, fmt::Display};

use axum::response::{IntoResponse, Response};
use http::{HeaderValue, StatusCode, header};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::extract::{Json, MAX_BODY_BYTES};

/// The code of the one 503 that only a person can cure.
pub(crate) const DISK_FULL: &str = "disk-full";

/// The code for an idempotency key that has named a different request.
pub(crate) const KEY_REUSED: &str = "idempotency-key-reused";

/// A refused request.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    /// The HTTP status.
    #[serde(skip)]
    pub status: StatusCode,
    /// A stable name for programs to branch on, such as `not-enough-slots`.
    pub code: Cow<'static, str>,
    /// The cause and what to try, for people.
    pub message: String,
}

/// The body of every reply whose status is 400 or above.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct ErrorBody {
    pub error: ApiError,
}

impl ApiError {
    /// An error with any status.
    pub(crate) fn new(status: StatusCode, code: &'static str, message: impl Display) -> Self {
        Self { status, code: code.into(), message: message.to_string() }
    }

    /// 400: the request itself is wrong.
    pub(crate) fn invalid(code: &'static str, message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, code, message)
    }

    /// 403: the token is good, but not for this.
    pub(crate) fn forbidden(message: impl Display) -> Self {
        Self::new(StatusCode::FORBIDDEN, "forbidden", message)
    }

    /// 404: what the request names does not exist.
    pub(crate) fn not_found(code: &'static str, message: impl Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, code, message)
    }

    /// 409: the request does not fit the present state.
    pub(crate) fn conflict(code: &'static str, message: impl Display) -> Self {
        Self::new(StatusCode::CONFLICT, code, message)
    }

    /// 410: that part of history is no longer kept.
    pub(crate) fn compacted(message: impl Display) -> Self {
        Self::new(StatusCode::GONE, "compacted", message)
    }

    /// 413: the request passes a stated limit of size.
    pub(crate) fn too_large(message: impl Display) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "too-large", message)
    }

    pub(crate) fn body_too_large() -> Self {
        Self::too_large(format!("a request may hold {} MiB at most", MAX_BODY_BYTES >> 20))
    }

    /// 503: the same request may succeed later or on another server. [`Client`](crate::Client)
    /// retries these, and no others.
    pub(crate) fn unavailable(code: &'static str, message: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, code, message)
    }

    pub(crate) fn stopping() -> Self {
        Self::unavailable("stopping", "this server is stopping; try another")
    }

    /// 500: a fault of the server's own.
    pub(crate) fn internal(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal", message)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let status = self.status;
        let mut response = (status, Json(ErrorBody { error: self })).into_response();
        let (name, value) = match status {
            StatusCode::UNAUTHORIZED => (header::WWW_AUTHENTICATE, "Bearer"),
            StatusCode::SERVICE_UNAVAILABLE => (header::RETRY_AFTER, "1"),
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}
