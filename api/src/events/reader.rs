//! The client's side of a subscription.
//!
//! This reads what Forte's servers write, which is narrower than server-sent events at large:
//! lines end in LF alone, and a message has one line of data.

use std::ops::Range;

use bytes::{Bytes, BytesMut};
use forte_registry::Seq;
use http::StatusCode;
use serde::Deserialize;

use super::{ERROR, LAST_EVENT_ID};
use crate::{
    ApiError, Client, ClientError,
    client::{Call, Download, pause},
};

/// A subscription that outlasts the server that it started on.
pub struct Events {
    client: Client,
    call: Call,
    download: Option<Download>,
    messages: Messages,
    cursor: Option<Seq>,
    /// Connections lost since the last event.
    hang_ups: usize,
}

/// One event, as the server wrote it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReceivedEvent {
    /// Its place in the sequence of all events.
    pub seq: Seq,
    kind: Bytes,
    json: Bytes,
}

impl ReceivedEvent {
    /// Its type, such as `gate.opened`.
    pub fn kind(&self) -> &str {
        str::from_utf8(&self.kind).unwrap_or_default()
    }

    /// All its fields, as one line of JSON.
    pub fn json(&self) -> &[u8] {
        &self.json
    }

    /// Its fields as any type that has them. Read a user's value as [`Json`](forte_registry::Json):
    /// a [`serde_json::Value`] rounds numbers, and fails on large ones.
    pub fn parse<'a, T: Deserialize<'a>>(&'a self) -> Result<T, ClientError> {
        Ok(serde_json::from_slice(&self.json)?)
    }
}

impl Client {
    /// Opens a stream of server-sent events, to be resumed by `Last-Event-ID`.
    pub(crate) async fn subscribe_to(&self, call: Call) -> Result<Events, ClientError> {
        let client = self.clone();
        let messages = Messages::default();
        let mut events =
            Events { client, call, download: None, messages, cursor: None, hang_ups: 0 };
        // The first bytes say where the stream starts.
        events.receive().await?;
        events.call = events.call.patient();
        Ok(events)
    }
}

impl Events {
    /// The next event. Waits out any outage; fails only if going on would leave a gap, or the
    /// token has ended. Cancel-safe.
    pub async fn next(&mut self) -> Result<ReceivedEvent, ClientError> {
        loop {
            if let Some(event) = self.ready()? {
                return Ok(event);
            }
            self.receive().await?;
        }
    }

    /// The next event, if it has already arrived.
    pub fn ready(&mut self) -> Result<Option<ReceivedEvent>, ClientError> {
        while let Some(Message { id, kind, data }) = self.messages.pop() {
            self.cursor = id.or(self.cursor);
            if kind == ERROR {
                self.hang_up(parse_farewell(&data)?.into())?;
            } else if !data.is_empty() {
                self.hang_ups = 0;
                let seq = self.cursor.unwrap_or_default();
                return Ok(Some(ReceivedEvent { seq, kind, json: data }));
            }
        }
        Ok(None)
    }

    /// Where to resume so as to miss nothing, once the server has said.
    pub fn cursor(&self) -> Option<Seq> {
        self.cursor
    }

    async fn receive(&mut self) -> Result<(), ClientError> {
        loop {
            let download = match &mut self.download {
                Some(download) => download,
                None => {
                    if self.hang_ups > 1 {
                        pause(self.hang_ups).await;
                    }
                    let mut call = self.call.clone();
                    if let Some(cursor) = self.cursor {
                        call = call.header(LAST_EVENT_ID, cursor.0.into());
                    }
                    self.download.insert(self.client.open(call).await?)
                }
            };
            match download.chunk().await {
                Ok(Some(chunk)) => {
                    self.messages.push(&chunk);
                    return Ok(());
                }
                Ok(None) => self.hang_up(ApiError::stopping().into())?,
                Err(error) => self.hang_up(error)?,
            }
        }
    }

    /// Drops the connection and any half of a message. Passes on `cause` if it is final.
    fn hang_up(&mut self, cause: ClientError) -> Result<(), ClientError> {
        self.messages = Messages::default();
        self.hang_ups += 1;
        let download = self.download.take();
        if !cause.is_transient() {
            return Err(cause);
        }
        download.inspect(Download::abandon);
        Ok(())
    }
}

fn parse_farewell(data: &[u8]) -> Result<ApiError, ClientError> {
    #[derive(Deserialize)]
    struct Farewell {
        status: u16,
        error: ApiError,
    }
    let Farewell { status, error } = serde_json::from_slice(data)?;
    Ok(ApiError { status: StatusCode::from_u16(status).map_err(http::Error::from)?, ..error })
}

#[derive(Debug, Default, PartialEq)]
struct Message {
    id: Option<Seq>,
    kind: Bytes,
    data: Bytes,
}

/// Cuts a stream of bytes into messages.
#[derive(Default)]
struct Messages {
    buffer: BytesMut,
    /// No message ends within this many bytes, so a large one is searched only once.
    searched: usize,
}

impl Messages {
    fn push(&mut self, chunk: &[u8]) {
        self.buffer.extend_from_slice(chunk);
    }

    fn pop(&mut self) -> Option<Message> {
        let is_blank_line = |at: &usize| *at > 0 && self.buffer[at - 1] == b'\n';
        let mut line_ends = memchr::memchr_iter(b'\n', &self.buffer[self.searched..]);
        let end = line_ends.by_ref().map(|at| self.searched + at).find(is_blank_line);
        self.searched = if end.is_some() { 0 } else { self.buffer.len() };
        let text = self.buffer.split_to(end? + 1).freeze();
        let mut message = Message::default();
        for line in lines(&text).map(|line| &text[line]) {
            if let Some(data) = line.strip_prefix(b"data: ") {
                message.data = text.slice_ref(data);
            } else if let Some(kind) = line.strip_prefix(b"event: ") {
                message.kind = text.slice_ref(kind);
            } else if let Some(id) = line.strip_prefix(b"id: ") {
                message.id = str::from_utf8(id).ok().and_then(|id| id.parse().ok());
            }
        }
        Some(message)
    }
}

fn lines(text: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let mut start = 0;
    memchr::memchr_iter(b'\n', text).map(move |end| std::mem::replace(&mut start, end + 1)..end)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_are_the_same_wherever_the_stream_is_cut() {
        let text = b":\n\nid: 4\n\nid: 5\nevent: key.put\ndata: {\"a\":\"id: 9\"}\n\nid: 6\neve";
        let put = br#"{"a":"id: 9"}"#;
        for size in 1..=text.len() {
            let mut messages = Messages::default();
            let mut found = Vec::new();
            for chunk in text.chunks(size) {
                messages.push(chunk);
                found.extend(std::iter::from_fn(|| messages.pop()));
            }
            let expected = [
                Message::default(),
                Message { id: Some(Seq(4)), ..Message::default() },
                Message { id: Some(Seq(5)), kind: "key.put".into(), data: put[..].into() },
            ];
            assert_eq!(found, expected, "chunks of {size}");
        }
    }
}
