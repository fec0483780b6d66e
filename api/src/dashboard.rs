//! The dashboard's files, and signing in to it.
//!
//! A link holds a ticket, never a token. The ticket is in the link's fragment, which browsers do
//! not send, and works once and briefly, so a copy in a history or a terminal's log is worthless.
//! The page trades it for the token that only reads.

use std::{collections::VecDeque, time::Duration};

use axum::{extract::State, routing::get};
use forte_registry::net::Token;
use http::{HeaderMap, header};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use utoipa::ToSchema;
use utoipa_axum::routes;

use crate::{
    ApiError, Client, ClientError,
    auth::{Lender, bearer_token, unauthorized},
    client::Call,
    error::ErrorBody,
    extract::Json,
    server::{Api, Routes},
};

const TICKET_LIFE: Duration = Duration::from_secs(600);

/// A ticket beyond this many ends the oldest.
const MAX_TICKETS: usize = 256;

/// Nothing runs or loads but the files below. Requests may go to the cluster's other servers.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src http: https:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

const SCRIPT: &str = "text/javascript; charset=utf-8";

macro_rules! assets {
    ($($name:literal: $kind:expr,)*) => {
        [$((concat!("/assets/", $name), $kind, include_str!(concat!("dashboard/", $name))),)*]
    };
}

const PAGE: (&str, &str, &str) =
    ("/", "text/html; charset=utf-8", include_str!("dashboard/index.html"));

const ASSETS: &[(&str, &str, &str)] = &assets! {
    "connection.js": SCRIPT,
    "dom.js": SCRIPT,
    "grid.js": SCRIPT,
    "icon.svg": "image/svg+xml",
    "job.js": SCRIPT,
    "main.js": SCRIPT,
    "output.js": SCRIPT,
    "overview.js": SCRIPT,
    "style.css": "text/css; charset=utf-8",
    "timeline.js": SCRIPT,
};

/// The tickets that this server has issued, oldest first. They are not replicated.
#[derive(Default)]
pub(crate) struct Tickets(Mutex<VecDeque<Issued>>);

struct Issued {
    ticket: Token,
    worth: Token,
    until: Instant,
}

impl Tickets {
    fn issue(&self, worth: Token, now: Instant) -> Token {
        let (ticket, mut issued) = (Token::generate(), self.0.lock());
        if issued.len() == MAX_TICKETS {
            issued.pop_front();
        }
        issued.push_back(Issued { ticket: ticket.clone(), worth, until: now + TICKET_LIFE });
        ticket
    }

    fn redeem(&self, ticket: &Token, now: Instant) -> Option<Token> {
        let mut issued = self.0.lock();
        issued.retain(|known| now < known.until);
        let position = issued.iter().position(|known| known.ticket == *ticket)?;
        Some(issued.remove(position)?.worth)
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
struct Ticket {
    /// Good for one sign-in, within ten minutes, at the server that issued it.
    #[schema(value_type = String)]
    ticket: Token,
}

#[derive(Serialize, Deserialize, ToSchema)]
struct ReaderToken {
    /// Reads everything and changes nothing.
    #[schema(value_type = String)]
    token: Token,
}

pub(crate) fn routes() -> Routes {
    let routes = Routes::new()
        .routes(routes!(issue_ticket))
        .routes(routes!(sign_in))
        .routes(routes!(get_reader_token));
    ASSETS.iter().chain([&PAGE]).fold(routes, |routes, &(path, kind, text)| {
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        routes.route(path, get(move || async move { (headers, text) }))
    })
}

/// Get a ticket for a dashboard link
#[utoipa::path(post, path = "/v1/tickets", tag = "dashboard",
    responses((status = 200, description = "For the link `/#ticket=TICKET`", body = Ticket)))]
async fn issue_ticket(State(api): State<Api>, Lender(token): Lender) -> Json<Ticket> {
    Json(Ticket { ticket: api.tickets.issue(token, Instant::now()) })
}

/// Trade a ticket for the token that only reads
///
/// The ticket goes where a token would: `Authorization: Bearer TICKET`.
#[utoipa::path(post, path = "/sign-in", tag = "dashboard", responses(
    (status = 200, description = "The token", body = ReaderToken),
    (status = 401, description = "The ticket is wrong, used or too old", body = ErrorBody)))]
async fn sign_in(
    State(api): State<Api>,
    headers: HeaderMap,
) -> Result<Json<ReaderToken>, ApiError> {
    let ticket = bearer_token(&headers).map(Token::from);
    let token = ticket.and_then(|ticket| api.tickets.redeem(&ticket, Instant::now()));
    token.map(|token| Json(ReaderToken { token })).ok_or_else(|| {
        unauthorized("this link has been used, or is too old; `forte dashboard` prints a new one")
    })
}

/// Get the token that only reads
#[utoipa::path(get, path = "/v1/reader-token", tag = "dashboard",
    responses((status = 200, description = "The token", body = ReaderToken)))]
async fn get_reader_token(Lender(token): Lender) -> Json<ReaderToken> {
    Json(ReaderToken { token })
}

impl Client {
    /// A link that signs in to the dashboard once, within ten minutes.
    pub async fn dashboard_link(&self) -> Result<String, ClientError> {
        let (endpoint, reply) = self.fetch_with_source(Call::post("/v1/tickets")).await?;
        let Ticket { ticket } = serde_json::from_slice(&reply)?;
        Ok(format!("{endpoint}/#ticket={}", ticket.expose()))
    }

    /// The token that reads everything and changes nothing, as Prometheus needs.
    pub async fn reader_token(&self) -> Result<Token, ClientError> {
        let ReaderToken { token } = self.call(Call::get("/v1/reader-token")).await?;
        Ok(token)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ticket_works_once_and_not_for_long() {
        let (tickets, now) = (Tickets::default(), Instant::now());
        let worth = Token::generate();
        let [first, second] = [(); 2].map(|()| tickets.issue(worth.clone(), now));
        assert_eq!(tickets.redeem(&Token::generate(), now), None);
        assert_eq!(tickets.redeem(&first, now), Some(worth));
        assert_eq!(tickets.redeem(&first, now), None);
        assert_eq!(tickets.redeem(&second, now + TICKET_LIFE), None);
    }
}
