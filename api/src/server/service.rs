//! What is done to every request, whatever its route. This is on the hot path: keep it small.

use std::convert::Infallible;

use axum::{
    Router,
    response::{IntoResponse, Response},
};
use http::{HeaderValue, Method, Request, StatusCode, header};
use hyper::{body::Incoming, service::Service};
use hyper_util::service::TowerToHyperService;

use super::Api;
use crate::client::{LEADER, POSITION};

pub(super) async fn respond(
    api: &Api,
    router: &Router,
    request: Request<Incoming>,
) -> Result<Response, Infallible> {
    let cross_origin = request.headers().contains_key(header::ORIGIN);
    let is_dated = request.headers().contains_key(POSITION);
    let mut response = if cross_origin && request.method() == Method::OPTIONS {
        preflight()
    } else {
        TowerToHyperService::new(router.clone()).call(request).await?
    };
    // A dashboard whose server has died asks the others. Any origin may, because a browser never
    // sends a bearer token unasked, and there is no other credential.
    if cross_origin {
        let any = HeaderValue::from_static("*");
        response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, any);
    }
    if response.status().is_success()
        && let Some(leader) = other_leader(api)
    {
        response.headers_mut().insert(LEADER, leader);
    }
    if is_dated && let Some(position) = recent_position(api) {
        response.headers_mut().insert(POSITION, position);
    }
    Ok(response)
}

fn recent_position(api: &Api) -> Option<HeaderValue> {
    api.runtime.registry().recent_position()?.to_string().try_into().ok()
}

fn preflight() -> Response {
    let headers = [
        (header::ACCESS_CONTROL_ALLOW_HEADERS, "authorization, last-event-id"),
        (header::ACCESS_CONTROL_MAX_AGE, "7200"),
    ];
    (StatusCode::NO_CONTENT, headers).into_response()
}

fn other_leader(api: &Api) -> Option<HeaderValue> {
    let endpoint = api.runtime.registry().replica()?.other_leader()?;
    endpoint.to_string().try_into().ok()
}
