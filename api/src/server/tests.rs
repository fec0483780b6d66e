//! Promises that hold for every route, checked against the server's own description of them.

use forte_launcher::{Config, reader_token};
use forte_registry::{
    Registry,
    net::{ClusterId, Dialer, Endpoint, Token},
};
use serde_json::Value;
use tokio::sync::oneshot;

use super::*;
use crate::{Client, ClientError, EventQuery, client::Call};

struct Server {
    endpoint: Endpoint,
    owner: Token,
    stop: oneshot::Sender<()>,
}

impl Server {
    async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = Endpoint::of(listener.local_addr().unwrap(), false);
        let (owner, (stop, stopped)) = (Token::generate(), oneshot::channel());
        let runtime = Runtime::start(Registry::in_memory(), Config::new(owner.clone()));
        let acceptor = Acceptor::new(ClusterId::generate(), owner.clone());
        tokio::spawn(serve(listener, acceptor, runtime, async { stopped.await.unwrap_or(()) }));
        Self { endpoint, owner, stop }
    }

    fn client(&self, token: &Token) -> Client {
        Client::new([self.endpoint.clone()], Dialer::new(token.clone()))
    }

    async fn description(&self) -> Value {
        self.client(&"none".into()).call(Call::get("/openapi.json")).await.unwrap()
    }

    /// A request for each operation under `/v1`, with its method.
    async fn operations(&self) -> Vec<(String, Call)> {
        let mut calls = Vec::new();
        for (path, item) in self.description().await["paths"].as_object().unwrap() {
            let parts = path.split('/').map(|part| if part.starts_with('{') { "1" } else { part });
            let path = parts.collect::<Vec<_>>().join("/");
            for method in item.as_object().unwrap().keys().filter(|_| path.starts_with("/v1/")) {
                let call = match method.as_str() {
                    "get" => Call::get(&path),
                    "put" => Call::put(&path),
                    "post" => Call::post(&path),
                    "delete" => Call::delete(&path),
                    other => panic!("{other} {path}"),
                };
                calls.push((method.clone(), call));
            }
        }
        assert!(calls.len() > 20);
        calls
    }
}

async fn refusal(client: &Client, call: Call) -> (u16, String) {
    match client.fetch(call.clone()).await {
        Err(ClientError::Refused(error)) => (error.status.as_u16(), error.code.into()),
        other => panic!("{call:?} gave {other:?}"),
    }
}

#[tokio::test]
async fn every_operation_refuses_a_wrong_token() {
    let server = Server::start().await;
    let stranger = server.client(&Token::generate());
    for (_, call) in server.operations().await {
        assert_eq!(refusal(&stranger, call.clone()).await.0, 401, "{call:?}");
    }
}

#[tokio::test]
async fn the_reader_token_is_refused_every_write() {
    let server = Server::start().await;
    let reader = server.client(&reader_token(&server.owner));
    for (_, call) in server.operations().await.into_iter().filter(|(method, _)| method != "get") {
        assert_eq!(refusal(&reader, call.clone()).await.0, 403, "{call:?}");
    }
    assert!(reader.cluster().await.unwrap().nodes.is_empty());
}

#[tokio::test]
async fn the_frameworks_own_refusals_are_error_objects_too() {
    let server = Server::start().await;
    let client = server.client(&server.owner);
    for (call, status, code) in [
        (Call::get("/v1/nothing"), 404, "unknown-path"),
        (Call::put("/v1/jobs"), 405, "method-not-allowed"),
        (Call::get("/v1/jobs/seven"), 400, "invalid-path"),
        (Call::get("/v1/jobs?limit=some"), 400, "invalid-query"),
        (Call::get("/v1/jobs?sate=running"), 400, "invalid-query"),
        (Call::post("/v1/jobs").bytes("{"), 400, "malformed-json"),
        (Call::post("/v1/jobs").bytes(r#"{"apps":7}"#), 400, "invalid-body"),
        (Call::post("/v1/jobs").bytes("\u{feff}{}"), 400, "invalid-job"),
    ] {
        assert_eq!(refusal(&client, call).await, (status, code.into()));
    }
}

#[tokio::test]
async fn every_reference_in_the_description_resolves() {
    let description = Server::start().await.description().await;
    let text = description.to_string();
    let targets = text.split(r##""$ref":"#"##).skip(1).filter_map(|rest| rest.split('"').next());
    let dangling: Vec<_> = targets.filter(|target| description.pointer(target).is_none()).collect();
    assert_eq!(dangling, [""; 0]);
}

#[tokio::test]
async fn a_stopping_server_ends_its_streams_with_an_error() {
    let server = Server::start().await;
    let call = Call::get("/v1/events").query(&EventQuery::default()).unwrap();
    let mut stream = server.client(&server.owner).open(call).await.unwrap();
    server.stop.send(()).unwrap();
    let mut text = String::new();
    while let Some(chunk) = stream.chunk().await.unwrap() {
        text += str::from_utf8(&chunk).unwrap();
    }
    assert!(
        text.starts_with("id: 0\n\nevent: error\ndata: {\"error\":{\"code\":\"stopping\""),
        "{text}"
    );
}
