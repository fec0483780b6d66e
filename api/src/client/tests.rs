//! The client against small servers on loopback that misbehave in one way each.

use axum::{
    Router,
    response::IntoResponse,
    routing::{get, post},
};
use forte_registry::net::Token;
use parking_lot::Mutex;
use tokio::net::TcpListener;

use super::*;
use crate::ApiError;
use crate::extract::{Json, MAX_BODY_BYTES};

async fn listen() -> (TcpListener, Endpoint) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = Endpoint::of(listener.local_addr().unwrap(), false);
    (listener, endpoint)
}

async fn serve(router: Router) -> Endpoint {
    let (listener, endpoint) = listen().await;
    tokio::spawn(axum::serve(listener, router).into_future());
    endpoint
}

async fn answering(name: &'static str) -> Endpoint {
    serve(Router::new().route("/", get(move || async move { Json(name) }))).await
}

fn client<const N: usize>(endpoints: [Endpoint; N]) -> Client {
    Client::new(endpoints, Dialer::new(Token::generate()))
}

async fn ask(client: &Client) -> Result<String, ClientError> {
    client.call(Call::get("/")).await
}

#[tokio::test]
async fn a_server_that_hangs_up_and_a_silent_one_are_passed_over() {
    let (hanging_up, first) = listen().await;
    tokio::spawn(async move { while hanging_up.accept().await.is_ok() {} });
    let (_never_accepts, second) = listen().await;
    assert_eq!(ask(&client([first, second, answering("third").await])).await.unwrap(), "third");
}

#[tokio::test]
async fn a_slow_reply_from_a_live_server_is_waited_for() {
    let slow = async || {
        sleep(Duration::from_millis(600)).await;
        Json("slow")
    };
    let endpoint = serve(Router::new().route("/", get(slow))).await;
    assert_eq!(ask(&client([endpoint])).await.unwrap(), "slow");
}

#[tokio::test]
async fn a_write_keeps_its_key_across_retries_and_the_next_has_another() {
    let keys = Arc::new(Mutex::new(Vec::new()));
    let seen = keys.clone();
    let third_time_lucky = move |headers: HeaderMap| async move {
        let mut seen = seen.lock();
        seen.push(headers[IDEMPOTENCY_KEY].clone());
        if seen.len() < 3 { Err(ApiError::unavailable("no-leader", "wait")) } else { Ok(()) }
    };
    let client = client([serve(Router::new().route("/", post(third_time_lucky))).await]);
    client.fetch(Call::post("/")).await.unwrap();
    client.fetch(Call::post("/")).await.unwrap();
    let mut keys = keys.lock();
    assert!(keys.len() >= 4);
    keys.dedup();
    assert_eq!(keys.len(), 2);
}

#[tokio::test]
async fn a_leader_is_preferred_only_if_its_endpoint_was_given() {
    let leader = answering("leader").await;
    let hint = leader.to_string();
    let hinting = move || async move { ([(LEADER, hint)], Json("follower")).into_response() };
    let follower = serve(Router::new().route("/", get(hinting))).await;

    let knows_both = client([follower.clone(), leader]);
    ask(&knows_both).await.unwrap();
    assert_eq!(ask(&knows_both).await.unwrap(), "leader");

    let knows_one = client([follower]);
    ask(&knows_one).await.unwrap();
    assert_eq!(ask(&knows_one).await.unwrap(), "follower");
}

#[tokio::test]
async fn a_refusal_comes_back_whole() {
    let refusal = ApiError::conflict("taken", "it is taken");
    let sent = refusal.clone();
    let endpoint = serve(Router::new().route("/", get(move || async move { sent }))).await;
    let error = ask(&client([endpoint])).await.unwrap_err();
    assert!(matches!(error, ClientError::Refused(error) if error == refusal));
}

#[tokio::test]
async fn patience_runs_out() {
    let (_never_accepts, endpoint) = listen().await;
    let error = ask(&client([endpoint]).with_patience(Duration::ZERO)).await.unwrap_err();
    assert!(matches!(error, ClientError::Unavailable(_)), "{error}");
}

#[tokio::test]
async fn a_full_disk_is_reported_once_every_server_has_been_tried() {
    let full =
        serve(Router::new().route("/", get(async || ApiError::unavailable(DISK_FULL, "full"))))
            .await;
    assert_eq!(ask(&client([full.clone(), answering("roomy").await])).await.unwrap(), "roomy");
    assert_eq!(ask(&client([full])).await.unwrap_err().code(), Some(DISK_FULL));
}

#[tokio::test]
async fn an_oversized_body_is_refused_and_not_retried() {
    let call = Call::post("/").bytes(vec![0; MAX_BODY_BYTES + 1]);
    let error = client([answering("unused").await]).fetch(call).await.unwrap_err();
    assert_eq!(error.code(), Some("too-large"));
}

#[tokio::test]
async fn a_server_of_the_first_release_is_named_only_when_it_does_not_understand() {
    let old = Router::new()
        .route("/new", post(async || ApiError::invalid("invalid-body", "unknown field")))
        .route("/same", post(async || ()))
        .fallback(async || ApiError::not_found("unknown-path", "no such path"));
    let current = old.clone().route(POSITION_PATH, get(async || ()));
    let (old, current) = (client([serve(old).await]), client([serve(current).await]));

    old.fetch(Call::post("/same").dated()).await.unwrap();
    let error = old.fetch(Call::post("/new").dated()).await.unwrap_err();
    assert!(error.to_string().contains("forte cluster down"), "{error}");
    let error = current.fetch(Call::post("/new").dated()).await.unwrap_err();
    assert_eq!(error.code(), Some("invalid-body"));
}
