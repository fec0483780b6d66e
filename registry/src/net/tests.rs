use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
    sync::mpsc,
    task::JoinHandle,
};

use super::{handshake::Hello, *};

type Accepted = JoinHandle<Result<Incoming, AcceptError>>;

/// A server with token `secret` that takes one connection.
async fn listen(cluster: ClusterId, authority: Option<&Authority>) -> (Endpoint, Accepted) {
    let mut acceptor = Acceptor::new(cluster, "secret".into());
    if let Some(authority) = authority {
        acceptor = acceptor.presenting(&authority.issue(["127.0.0.2"]).unwrap()).unwrap();
    }
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = Endpoint::of(listener.local_addr().unwrap(), authority.is_some());
    let accepting = async move { acceptor.accept(listener.accept().await.unwrap().0).await };
    (endpoint, tokio::spawn(accepting))
}

async fn failure_of(dialer: Dialer, endpoint: &Endpoint) -> DialFailure {
    let error = dialer.open(endpoint, Purpose::Peer).await.unwrap_err();
    assert!(!error.is_transient(), "{error}");
    error.failure
}

#[tokio::test]
async fn one_port_serves_http_and_channels_with_and_without_tls() {
    let authority = Authority::generate().unwrap();
    let dialer = Dialer::new("secret".into()).trusting(&authority.certificate).unwrap();
    for tls in [None, Some(&authority)] {
        let (endpoint, accepted) = listen(ClusterId::generate(), tls).await;
        let mut client = dialer.connect(&endpoint).await.unwrap();
        client.write_all(b"GET /").await.unwrap();
        client.shutdown().await.unwrap();
        let Ok(Incoming::Http(mut stream)) = accepted.await.unwrap() else { panic!("not HTTP") };
        let mut request = String::new();
        stream.read_to_string(&mut request).await.unwrap();
        assert_eq!(request, "GET /");

        let (endpoint, accepted) = listen(ClusterId::generate(), tls).await;
        let mut agent = dialer.open(&endpoint, Purpose::Agent).await.unwrap();
        let Ok(Incoming::Agent(mut server)) = accepted.await.unwrap() else { panic!("no agent") };
        let long = "x".repeat(10_000);
        agent.send(&long).await.unwrap();
        assert_eq!(server.recv().await.unwrap(), Some(long));
        drop(server);
        assert_eq!(agent.recv::<String>().await.unwrap(), None);
    }
}

#[tokio::test]
async fn a_wrong_token_is_refused() {
    let (endpoint, accepted) = listen(ClusterId::generate(), None).await;
    let failure = failure_of(Dialer::new("guess".into()), &endpoint).await;
    assert!(matches!(failure, DialFailure::Refused(Refusal::Token)));
    assert!(matches!(accepted.await.unwrap(), Err(AcceptError::Refused(Refusal::Token))));
}

#[tokio::test]
async fn a_wrong_cluster_is_refused() {
    let (endpoint, _) = listen(ClusterId::generate(), None).await;
    let dialer = Dialer::new("secret".into()).in_cluster(ClusterId::generate());
    let failure = failure_of(dialer, &endpoint).await;
    assert!(matches!(failure, DialFailure::Refused(Refusal::Cluster { .. })));
}

#[tokio::test]
async fn a_certificate_from_another_authority_is_refused() {
    let (endpoint, _) = listen(ClusterId::generate(), Some(&Authority::generate().unwrap())).await;
    let other = Authority::generate().unwrap();
    let dialer = Dialer::new("secret".into()).trusting(&other.certificate).unwrap();
    assert!(matches!(failure_of(dialer, &endpoint).await, DialFailure::Certificate(_)));
}

#[tokio::test]
async fn a_wrong_version_is_refused() {
    let (endpoint, _) = listen(ClusterId::generate(), None).await;
    let token = Token::from("secret");
    let mut channel = Channel::new(Dialer::new(token.clone()).connect(&endpoint).await.unwrap());
    let hello = Hello { version: 999, cluster: None, token, purpose: Purpose::Agent };
    channel.send(&hello).await.unwrap();
    let verdict: Option<Result<(), Refusal>> = channel.recv().await.unwrap();
    assert_eq!(verdict, Some(Err(Refusal::Version { server: PROTOCOL_VERSION, caller: 999 })));
}

#[tokio::test]
async fn a_stranger_cannot_announce_a_large_frame() {
    let (endpoint, accepted) = listen(ClusterId::generate(), None).await;
    let mut stream = Dialer::new("guess".into()).connect(&endpoint).await.unwrap();
    stream.write_all(&[0, 0xff, 0, 0]).await.unwrap();
    assert!(matches!(accepted.await.unwrap(), Err(AcceptError::Channel(_))));
}

#[tokio::test]
async fn forwarded_messages_arrive_whole_and_in_order() {
    let (left, right) = tokio::io::duplex(256 << 10);
    let (left, right) = (Channel::new(left), Channel::new(right));
    let (mut sender, _) = left.split::<String, ()>();
    let (_, mut receiver) = right.split::<(), String>();
    let (outbox, mut queued) = mpsc::channel(1000);
    (0..1000).for_each(|length| outbox.try_send("x".repeat(length)).unwrap());
    drop(outbox);
    tokio::spawn(async move { sender.forward(&mut queued).await.unwrap() });
    for length in 0..1000 {
        assert_eq!(receiver.recv().await.unwrap(), Some("x".repeat(length)));
    }
    assert_eq!(receiver.recv().await.unwrap(), None);
}

#[test]
fn tokens_stay_out_of_debug_output() {
    let token = Token::generate();
    assert!(!format!("{:?} {token:?}", Dialer::new(token.clone())).contains(token.expose()));
}

#[tokio::test]
#[ignore = "needs curl"]
async fn curl_trusts_a_server_given_only_the_authoritys_certificate() {
    let (authority, ca) = (Authority::generate().unwrap(), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&ca, &authority.certificate).unwrap();
    let (endpoint, accepted) = listen(ClusterId::generate(), Some(&authority)).await;
    tokio::spawn(async {
        let Ok(Ok(Incoming::Http(mut stream))) = accepted.await else { return };
        stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok").await.unwrap();
        stream.read_to_end(&mut Vec::new()).await.ok();
    });
    let mut curl = tokio::process::Command::new("curl");
    curl.args(["-sS", "--noproxy", "*", &endpoint.to_string(), "--cacert"]).arg(ca.path());
    let output = curl.output().await.unwrap();
    assert_eq!(output.stdout, b"ok", "{}", String::from_utf8_lossy(&output.stderr));
}
