//! HTTP with nothing clever in between: one request to one server, and its reply as it came.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
};

use serde_json::Value;

use super::{PATIENCE, Site};

/// Someone who calls one server.
#[derive(Clone)]
pub struct Http {
    address: String,
    headers: Vec<(String, String)>,
}

/// A reply.
#[derive(Debug)]
pub struct Reply {
    /// Its status.
    pub status: u16,
    /// Its status line and headers, in lower case.
    pub head: String,
    /// Its body.
    pub body: String,
}

/// A stream of server-sent events.
pub struct Subscriber(BufReader<TcpStream>);

impl Site {
    /// The owner, calling the first server.
    pub fn http(&self) -> Http {
        self.http_to(&self.endpoints()[0])
    }

    /// The owner, calling this server.
    pub fn http_to(&self, endpoint: &str) -> Http {
        Http::to(endpoint).bearing(&self.token())
    }
}

impl Http {
    /// A stranger.
    pub fn to(endpoint: &str) -> Self {
        Self { address: endpoint.trim_start_matches("http://").into(), headers: Vec::new() }
    }

    /// The same caller with another token.
    pub fn bearing(&self, token: &str) -> Self {
        self.with("Authorization", &format!("Bearer {token}"))
    }

    /// The same caller with this header.
    pub fn with(&self, name: &str, value: &str) -> Self {
        let mut changed = self.clone();
        changed.headers.retain(|(known, _)| known != name);
        changed.headers.push((name.into(), value.into()));
        changed
    }

    /// A `GET`.
    pub fn get(&self, target: &str) -> Reply {
        self.send("GET", target, "")
    }

    /// A `POST`.
    pub fn post(&self, target: &str, body: impl ToString) -> Reply {
        self.send("POST", target, &body.to_string())
    }

    /// Any request.
    pub fn send(&self, method: &str, target: &str, body: &str) -> Reply {
        let (mut reply, mut stream) = self.open(method, target, body);
        stream.read_to_string(&mut reply.body).unwrap();
        reply
    }

    /// Opens a stream of events.
    pub fn subscribe(&self, target: &str) -> Subscriber {
        let (reply, stream) = self.open("GET", target, "");
        assert!(reply.head.contains("content-type: text/event-stream"), "{reply:?}");
        Subscriber(stream)
    }

    /// HTTP/1.0, whose replies simply end with the connection.
    fn open(&self, method: &str, target: &str, body: &str) -> (Reply, BufReader<TcpStream>) {
        let mut request = format!("{method} {target} HTTP/1.0\r\n");
        if !body.is_empty() {
            request += &format!("Content-Length: {}\r\n", body.len());
        }
        request.extend(self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")));
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(format!("{request}\r\n{body}").as_bytes()).unwrap();

        let mut stream = BufReader::new(stream);
        let head = paragraph(&mut stream).expect("a reply").join("\n").to_lowercase();
        let status = head.split(' ').nth(1).unwrap().parse().unwrap();
        (Reply { status, head, body: String::new() }, stream)
    }
}

/// The lines up to a blank one, or `None` at the end of the stream.
fn paragraph(stream: &mut impl BufRead) -> Option<Vec<String>> {
    let lines = stream.lines().map(Result::unwrap).take_while(|line| !line.is_empty());
    Some(lines.collect::<Vec<_>>()).filter(|lines| !lines.is_empty())
}

impl Reply {
    /// Requires this status, and gives the body as JSON.
    #[track_caller]
    pub fn is(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{self:?}");
        assert!(self.head.contains("content-type: application/json"), "{self:?}");
        serde_json::from_str(&self.body).unwrap()
    }

    /// Requires 200, and gives the body as JSON.
    #[track_caller]
    pub fn ok(&self) -> Value {
        self.is(200)
    }

    /// Requires the error object with this status and code, and gives its message.
    #[track_caller]
    pub fn refuses(&self, status: u16, code: &str) -> String {
        let error = self.is(status)["error"].take();
        assert_eq!(error["code"], code, "{self:?}");
        error["message"].as_str().unwrap().into()
    }
}

impl Subscriber {
    /// The events up to and including the first of this type.
    pub fn until(&mut self, kind: &str) -> Vec<Value> {
        let mut events = Vec::new();
        for event in self.by_ref() {
            events.push(event);
            if events.last().unwrap()["type"] == kind {
                return events;
            }
        }
        panic!("the stream ended without {kind}: {events:?}");
    }
}

/// Yields each message's data, having checked it against the message's id and type.
impl Iterator for Subscriber {
    type Item = Value;

    fn next(&mut self) -> Option<Value> {
        let began = std::time::Instant::now();
        loop {
            assert!(began.elapsed() < PATIENCE, "gave up waiting for an event");
            let lines = paragraph(&mut self.0)?;
            let field = |name| lines.iter().find_map(|line| line.strip_prefix(name));
            let Some(data) = field("data: ") else { continue };
            let data: Value = serde_json::from_str(data).unwrap();
            assert_eq!(field("id: ").map(|id| id.parse().unwrap()), data["seq"].as_u64());
            assert_eq!(field("event: "), data["type"].as_str().or(Some("error")));
            return Some(data);
        }
    }
}

/// One field of each object in a list.
pub fn column<'a>(rows: impl IntoIterator<Item = &'a Value>, field: &str) -> Value {
    rows.into_iter().map(|row| row[field].clone()).collect()
}
