//! One request, in a form that can be sent again.

use std::fmt::Display;

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Method, Request, header};
use http_body_util::Full;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;
use uuid::Uuid;

use super::{ClientError, IDEMPOTENCY_KEY, POSITION};
use crate::{ApiError, extract::MAX_BODY_BYTES};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// Escapes a name so that it is one segment of a path.
pub fn segment(name: &str) -> impl Display {
    utf8_percent_encode(name, RESERVED)
}

/// A request for [`Client`](super::Client) to make. Each write gets its own idempotency key.
#[derive(Clone, Debug)]
pub struct Call {
    method: Method,
    target: String,
    body: Bytes,
    key: Option<Uuid>,
    header: Option<(HeaderName, HeaderValue)>,
    pub(super) patient: bool,
    pub(super) dated: bool,
    /// How far the log had come before the first try.
    pub(super) began: Option<HeaderValue>,
}

impl Call {
    fn new(method: Method, path: impl Into<String>) -> Self {
        let key = (method != Method::GET).then(Uuid::new_v4);
        let (body, header, patient, dated, began) = Default::default();
        Self { method, target: path.into(), body, key, header, patient, dated, began }
    }

    /// A `GET` of `path`, whose names are escaped with [`segment`].
    pub fn get(path: impl Into<String>) -> Self {
        Self::new(Method::GET, path)
    }

    /// A `POST`.
    pub fn post(path: impl Into<String>) -> Self {
        Self::new(Method::POST, path)
    }

    /// A `PUT`.
    pub fn put(path: impl Into<String>) -> Self {
        Self::new(Method::PUT, path)
    }

    /// A `DELETE`.
    pub fn delete(path: impl Into<String>) -> Self {
        Self::new(Method::DELETE, path)
    }

    /// Adds the fields of a struct, or a list of pairs, to the query string.
    pub fn query(mut self, fields: &impl Serialize) -> Result<Self, ClientError> {
        let fields = serde_urlencoded::to_string(fields)?;
        if !fields.is_empty() {
            self.target.push(if self.target.contains('?') { '&' } else { '?' });
            self.target.push_str(&fields);
        }
        Ok(self)
    }

    /// Sends `value` as the body.
    pub fn json(self, value: &(impl Serialize + ?Sized)) -> Result<Self, ClientError> {
        Ok(self.bytes(serde_json::to_vec(value)?))
    }

    /// Sends these bytes as the body.
    pub fn bytes(self, body: impl Into<Bytes>) -> Self {
        Self { body: body.into(), ..self }
    }

    pub(crate) fn header(self, name: HeaderName, value: HeaderValue) -> Self {
        Self { header: Some((name, value)), ..self }
    }

    /// Never gives up, however long the servers are away.
    pub fn patient(self) -> Self {
        Self { patient: true, ..self }
    }

    /// Sends the log's position with the key. The servers then refuse a repeat that comes too late
    /// to be recognized, and need not keep the key for a fixed time. For writes that are logged.
    pub fn dated(self) -> Self {
        Self { dated: true, ..self }
    }

    pub(super) fn request(
        &self,
        host: &Bytes,
        authorization: &Bytes,
    ) -> Result<Request<Full<Bytes>>, ClientError> {
        // The server hangs up on such a body, which would look like a reason to try again.
        if self.body.len() > MAX_BODY_BYTES {
            return Err(ApiError::body_too_large().into());
        }
        let value =
            |text: &Bytes| HeaderValue::from_maybe_shared(text.clone()).map_err(http::Error::from);
        let mut request = Request::builder()
            .method(self.method.clone())
            .uri(&self.target)
            .header(header::HOST, value(host)?)
            .header(header::AUTHORIZATION, value(authorization)?);
        if let Some((name, value)) = &self.header {
            request = request.header(name, value);
        }
        if let Some(began) = &self.began {
            request = request.header(POSITION, began);
        }
        if let Some(key) = self.key {
            let mut text = Uuid::encode_buffer();
            request = request.header(IDEMPOTENCY_KEY, &*key.simple().encode_lower(&mut text));
        }
        Ok(request.body(Full::new(self.body.clone()))?)
    }
}
