//! Who is calling, and what they may do.
//!
//! Every handler under `/v1` takes one of these extractors before any other,
//! so that nothing is parsed for a stranger.

use axum::extract::FromRequestParts;
use forte_launcher::{Principal, reader_token};
use forte_registry::{RequestId, net::Token};
use forte_statemachine::JobId;
use http::{HeaderMap, StatusCode, header, request::Parts};
use uuid::Uuid;

use crate::{
    ApiError,
    client::{IDEMPOTENCY_KEY, POSITION},
    server::Api,
};

/// The holder of any good token.
pub(crate) struct Caller(pub Principal);

/// A caller who may see the whole cluster: the owner, or the reader.
pub(crate) struct Observer;

/// A caller who may change things: the owner, or a rank.
pub(crate) struct Writer {
    pub principal: Principal,
    /// The same for every repeat of this write, if the caller gave an idempotency key.
    pub request: RequestId,
}

/// The cluster's owner.
pub(crate) struct Owner {
    /// As in [`Writer::request`].
    pub request: RequestId,
}

/// The owner, asking for the token that only reads.
pub(crate) struct Lender(pub Token);

pub(crate) fn unauthorized(message: &str) -> ApiError {
    ApiError::new(StatusCode::UNAUTHORIZED, "unauthorized", message)
}

fn bad_token() -> ApiError {
    unauthorized("the token is not this cluster's, or its job's attempt has ended")
}

impl Api {
    /// Refuses a rank any job but its own and that job's descendants, whether or not it exists.
    pub async fn authorize(&self, principal: &Principal, job: JobId) -> Result<(), ApiError> {
        let allowed = || self.runtime.may_touch(*principal, job);
        if allowed() {
            return Ok(());
        }
        // The job may be a child that this server has yet to hear of.
        self.runtime.registry().barrier().await?;
        allowed().then_some(()).ok_or_else(|| {
            ApiError::forbidden(format!("job {job} is not this rank's own, or a child of it"))
        })
    }

    /// Ends a long reply along with the token that asked for it.
    pub fn check_still_valid(&self, principal: &Principal) -> Result<(), ApiError> {
        match *principal {
            Principal::Rank(run) if self.runtime.view(|state| state.run(run).is_none()) => {
                Err(bad_token())
            }
            _ => Ok(()),
        }
    }
}

pub(crate) fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

impl FromRequestParts<Api> for Caller {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self, ApiError> {
        let token = bearer_token(&parts.headers).ok_or_else(|| {
            unauthorized("send `Authorization: Bearer TOKEN`, with the token in cluster.json")
        })?;
        let principal = api.runtime.authenticate(token).await?;
        principal.map(Self).ok_or_else(bad_token)
    }
}

impl FromRequestParts<Api> for Observer {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self, ApiError> {
        match Caller::from_request_parts(parts, api).await?.0 {
            Principal::Owner | Principal::Reader => Ok(Self),
            Principal::Rank(_) => Err(ApiError::forbidden("a rank's token is for its own job")),
        }
    }
}

impl FromRequestParts<Api> for Writer {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self, ApiError> {
        match Caller::from_request_parts(parts, api).await?.0 {
            Principal::Reader => Err(ApiError::forbidden("this token only reads")),
            principal => Ok(Self { request: request_id(&principal, parts)?, principal }),
        }
    }
}

impl FromRequestParts<Api> for Owner {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self, ApiError> {
        match Caller::from_request_parts(parts, api).await?.0 {
            Principal::Owner => Ok(Self { request: request_id(&Principal::Owner, parts)? }),
            _ => Err(ApiError::forbidden("this takes the owner's token, from cluster.json")),
        }
    }
}

impl FromRequestParts<Api> for Lender {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self, ApiError> {
        Owner::from_request_parts(parts, api).await?;
        Ok(Self(reader_token(&bearer_token(&parts.headers).ok_or_else(bad_token)?.into())))
    }
}

/// A key counts within one caller, method and target, so that no caller can be handed another's
/// reply, or one that was meant for a different request.
fn request_id(principal: &Principal, parts: &Parts) -> Result<RequestId, ApiError> {
    let key = parts.headers.get(IDEMPOTENCY_KEY);
    let position = parts.headers.get(POSITION);
    let key = match (key, position) {
        (Some(key), _) if key.is_empty() => {
            let message = "Idempotency-Key is empty; give it some text, or leave it out";
            return Err(ApiError::invalid("invalid-header", message));
        }
        (Some(key), _) => key,
        (None, None) => return Ok(RequestId::once()),
        (None, Some(_)) => {
            let message = "Forte-Position needs an Idempotency-Key beside it";
            return Err(ApiError::invalid("invalid-header", message));
        }
    };
    let caller = match principal {
        Principal::Rank(run) => Uuid::from_u64_pair(run.job.0, run.attempt.0.into()),
        Principal::Owner | Principal::Reader => Uuid::max(),
    };
    let target = parts.uri.path_and_query().map_or("", |target| target.as_str());
    let name = [parts.method.as_str().as_bytes(), target.as_bytes(), key.as_bytes()].join(&b' ');
    let uuid = Uuid::new_v5(&caller, &name);
    let Some(position) = position else { return Ok(RequestId::keyed(uuid)) };
    let began = position.to_str().ok().and_then(|position| position.parse().ok());
    began.map(|began| RequestId::dated(uuid, began)).ok_or_else(|| {
        ApiError::invalid("invalid-header", "Forte-Position must be as GET /v1/position gave it")
    })
}

/// Whether a key, trigger or lease of this name lies in a segment that is open to `principal`.
pub(crate) fn may_name(principal: &Principal, name: &str) -> bool {
    let Principal::Rank(run) = principal else { return true };
    !name.starts_with("job.") || name.split('/').next() == Some(&run.segment())
}
