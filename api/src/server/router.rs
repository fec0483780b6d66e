//! Every route, and the description of them all that is served at `/openapi.json`.

use std::sync::{Arc, LazyLock};

use axum::{Router, routing::get};
use http::{Method, StatusCode, Uri};
use utoipa::{
    OpenApi, PartialSchema,
    openapi::{
        self, Components, ContentBuilder, Ref, RefOr, Required, ResponseBuilder, Schema,
        path::{Operation, ParameterBuilder, ParameterIn},
        security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme},
    },
};
use utoipa_axum::router::OpenApiRouter;

use super::Api;
use crate::{ApiError, error::ErrorBody, extract::Json};

/// Some routes, with their description.
pub(crate) type Routes = OpenApiRouter<Api>;

#[derive(OpenApi)]
#[openapi(
    info(title = "Forte", description = "Launch and watch parallel jobs. Any server answers."),
    components(schemas(ErrorBody))
)]
struct Frame;

const TOKEN_SCHEME: &str = "token";

/// What any request with a token may be refused with.
const REFUSALS: [(StatusCode, &str); 8] = [
    (StatusCode::BAD_REQUEST, "The request is malformed, or can never succeed"),
    (StatusCode::UNAUTHORIZED, "The token is missing, wrong or has ended"),
    (StatusCode::FORBIDDEN, "The token does not allow this"),
    (StatusCode::NOT_FOUND, "What the request names does not exist"),
    (StatusCode::CONFLICT, "The request does not fit the present state"),
    (StatusCode::GONE, "That part of history has been discarded"),
    (StatusCode::PAYLOAD_TOO_LARGE, "The request passes a limit"),
    (StatusCode::SERVICE_UNAVAILABLE, "Try again, here or on another server"),
];

pub(super) fn build(api: Api) -> Router {
    let (router, description) = Routes::with_openapi(Frame::openapi())
        .merge(crate::jobs::routes())
        .merge(crate::gates::routes())
        .merge(crate::output::routes())
        .merge(crate::nodes::routes())
        .merge(crate::cluster::routes())
        .merge(crate::position::routes())
        .merge(crate::admin::routes())
        .merge(crate::events::routes())
        .merge(crate::registry::routes())
        .merge(crate::metrics::routes())
        .merge(crate::dashboard::routes())
        .split_for_parts();
    let description = Arc::new(LazyLock::new(move || complete(description)));
    router
        .route("/openapi.json", get(move || async move { Json((**description).clone()) }))
        .fallback(unknown_path)
        .method_not_allowed_fallback(unknown_method)
        .with_state(api)
}

async fn unknown_path(uri: Uri) -> ApiError {
    let path = uri.path();
    ApiError::not_found(
        "unknown-path",
        format!("there is no {path}; /openapi.json lists the paths"),
    )
}

async fn unknown_method(method: Method, uri: Uri) -> ApiError {
    let message = format!("{} does not take {method}; see the Allow header", uri.path());
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method-not-allowed", message)
}

/// Adds what all operations that take a token have in common.
fn complete(mut description: openapi::OpenApi) -> openapi::OpenApi {
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    let components = description.components.get_or_insert_default();
    components.add_security_scheme(TOKEN_SCHEME, bearer);
    open_extended_schemas(components);
    let paths = description.paths.paths.iter_mut();
    for (_, item) in paths.filter(|(path, _)| path.starts_with("/v1/") || *path == "/metrics") {
        item.get.iter_mut().for_each(needs_token);
        for write in [&mut item.post, &mut item.put, &mut item.delete].into_iter().flatten() {
            needs_token(write);
            takes_idempotency_key(write);
        }
    }
    description
}

/// A flattened struct is described by `allOf`, which nothing could match if one part forbade the
/// other's fields, as a request's type does.
fn open_extended_schemas(components: &mut Components) {
    let mut extended = Vec::new();
    for schema in components.schemas.values() {
        if let RefOr::T(Schema::AllOf(all)) = schema {
            extended.extend(all.items.iter().filter_map(|part| match part {
                RefOr::Ref(part) => part.ref_location.rsplit('/').next().map(String::from),
                RefOr::T(_) => None,
            }));
        }
    }
    for name in extended {
        if let Some(RefOr::T(Schema::Object(object))) = components.schemas.get_mut(&name) {
            object.additional_properties = None;
        }
    }
}

fn needs_token(operation: &mut Operation) {
    operation.security = Some(vec![SecurityRequirement::new(TOKEN_SCHEME, [""; 0])]);
    for (status, meaning) in REFUSALS {
        let body = ContentBuilder::new().schema(Some(Ref::from_schema_name("ErrorBody"))).build();
        let refusal = ResponseBuilder::new().description(meaning).content("application/json", body);
        operation.responses.responses.entry(status.as_str().into()).or_insert(refusal.into());
    }
}

fn takes_idempotency_key(operation: &mut Operation) {
    let key = ParameterBuilder::new()
        .name("Idempotency-Key")
        .parameter_in(ParameterIn::Header)
        .required(Required::False)
        .description(Some(
            "Any text. For 10 minutes at least, a repeat gets the first one's result.",
        ))
        .schema(Some(String::schema()));
    operation.parameters.get_or_insert_default().push(key.build());
}
