//! What handlers take from a request. Unlike axum's own, these refuse with an [`ApiError`].

use axum::{
    body::HttpBody,
    extract::{FromRequest, FromRequestParts, Request},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use http::{HeaderValue, StatusCode, header, request::Parts};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde::{Serialize, de::DeserializeOwned};

use crate::ApiError;

/// The largest request body.
pub const MAX_BODY_BYTES: usize = 16 << 20;

/// Some editors put this at the start of a file, and `curl -d @FILE` passes it on.
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// A whole request body, of at most [`MAX_BODY_BYTES`].
pub struct Body(pub Bytes);

/// A JSON request or reply. A request's `Content-Type` is ignored, so that `curl -d` works.
pub struct Json<T>(pub T);

/// A JSON request that may be left out.
pub struct JsonOrDefault<T>(pub T);

/// The query string.
pub struct Query<T>(pub T);

/// The variable parts of the path, percent-decoded.
pub struct Path<T>(pub T);

impl<S: Sync> FromRequest<S> for Body {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        let body = request.into_body();
        if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
            return Err(ApiError::body_too_large());
        }
        match Limited::new(body, MAX_BODY_BYTES).collect().await {
            Ok(collected) => Ok(Self(collected.to_bytes())),
            Err(error) if error.is::<LengthLimitError>() => Err(ApiError::body_too_large()),
            Err(error) => Err(ApiError::invalid("incomplete-body", error)),
        }
    }
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, ApiError> {
    serde_json::from_slice(body.strip_prefix(BYTE_ORDER_MARK).unwrap_or(body)).map_err(|error| {
        if error.is_data() {
            ApiError::invalid("invalid-body", format!("{error}; /openapi.json describes the body"))
        } else {
            ApiError::invalid("malformed-json", format!("the body is not JSON: {error}"))
        }
    })
}

impl<S: Sync, T: DeserializeOwned> FromRequest<S> for Json<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Result<Self, ApiError> {
        parse(&Body::from_request(request, state).await?.0).map(Self)
    }
}

impl<S: Sync, T: DeserializeOwned + Default> FromRequest<S> for JsonOrDefault<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Result<Self, ApiError> {
        let Body(body) = Body::from_request(request, state).await?;
        if body.is_empty() { Ok(Self(T::default())) } else { parse(&body).map(Self) }
    }
}

impl<T: Send + 'static> Json<T> {
    /// Builds a reply that may take long on a thread of its own, so that heartbeats do not wait.
    pub async fn in_background(
        build: impl FnOnce() -> T + Send + 'static,
    ) -> Result<Self, ApiError> {
        tokio::task::spawn_blocking(build).await.map(Self).map_err(ApiError::internal)
    }
}

impl<T: Serialize> IntoResponse for Json<T> {
    fn into_response(self) -> Response {
        let Ok(mut body) = serde_json::to_vec(&self.0) else {
            return StatusCode::INTERNAL_SERVER_ERROR.into_response();
        };
        body.push(b'\n');
        let mut response = Response::new(body.into());
        let json = HeaderValue::from_static("application/json");
        response.headers_mut().insert(header::CONTENT_TYPE, json);
        response
    }
}

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        axum::extract::Query::try_from_uri(&parts.uri)
            .map(|query| Self(query.0))
            .map_err(|rejection| ApiError::invalid("invalid-query", rejection.body_text()))
    }
}

impl<S: Send + Sync, T: DeserializeOwned + Send> FromRequestParts<S> for Path<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
        axum::extract::Path::from_request_parts(parts, state)
            .await
            .map(|path| Self(path.0))
            .map_err(|rejection| ApiError::invalid("invalid-path", rejection.body_text()))
    }
}
