//! The log's position, by which a client dates its writes without trusting any clock.

use std::time::{Duration, Instant, SystemTime};

use axum::extract::State;
use http::{HeaderName, HeaderValue};
use parking_lot::Mutex;
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

use crate::{
    ApiError,
    auth::Caller,
    client::POSITION,
    extract::Json,
    server::{Api, Routes},
};

/// A position is used for this long. An older one would make a new request look old.
const USED_FOR: Duration = Duration::from_millis(250);

#[derive(Serialize, ToSchema)]
struct Position {
    /// What to send in `Forte-Position`.
    position: String,
}

pub(crate) fn routes() -> Routes {
    Routes::new().routes(routes!(get_position))
}

/// Get the log's position
///
/// Send it in `Forte-Position` with every try of a write, beside a fresh `Idempotency-Key`. The
/// write then takes effect once, or is refused as too old.
#[utoipa::path(get, path = "/v1/position", tag = "cluster",
    responses((status = 200, description = "The position", body = Position)))]
async fn get_position(
    State(api): State<Api>,
    _: Caller,
) -> Result<([(HeaderName, String); 1], Json<Position>), ApiError> {
    let position = api.runtime.registry().position().await?.to_string();
    Ok(([(POSITION, position.clone())], Json(Position { position })))
}

/// The position that a client was last told, and when.
#[derive(Default)]
pub(crate) struct KnownPosition(Mutex<Option<(HeaderValue, Instant, SystemTime)>>);

impl KnownPosition {
    pub fn set(&self, position: HeaderValue) {
        *self.0.lock() = Some((position, Instant::now(), SystemTime::now()));
    }

    /// The monotonic clock stands still during a suspend, so the wall clock is asked too. If that
    /// one is wrong, the client only asks for the position again.
    pub fn recent(&self) -> Option<HeaderValue> {
        let (position, monotonic, wall) = self.0.lock().clone()?;
        let age = wall.elapsed().ok()?.max(monotonic.elapsed());
        (age < USED_FOR).then_some(position)
    }
}
