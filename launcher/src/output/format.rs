//! How output looks: plain, with a prefix on each line, as JSON Lines or as XML.

use std::{fmt::Write, time::SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use forte_statemachine::Rank;
use serde::Serialize;

use super::{Gap, Origin, Stream, Text};

/// How a [`Printer`](super::Printer) shows output. The default adds nothing to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Format {
    /// Plain text, JSON Lines or XML.
    pub style: Style,
    /// Start each line of text with `[JOB,RANK]<stdout>: `.
    pub tag: bool,
    /// Tag each line of text with its node too: `[JOB,RANK][NODE]<stdout>: `.
    pub host: bool,
    /// Start each line of text with the time at which its node read it.
    pub timestamp: bool,
    /// Send the ranks' standard error to standard output.
    pub merge_stderr: bool,
}

/// The kind of document that a [`Format`] makes. JSON and XML go to standard output whole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Style {
    /// The ranks' own bytes.
    #[default]
    Text,
    /// One JSON object for each line.
    JsonLines,
    /// One element for each line, inside `<mpirun>`.
    Xml,
}

impl Format {
    /// What starts each line of `text`, in [`Style::Text`].
    pub(super) fn prefix(self, origin: &Origin, text: &Text) -> String {
        let mut prefix = String::new();
        let tag = self.tag || self.host;
        if self.timestamp {
            let _ = write!(prefix, "[{}]{}", timestamp(text.time), if tag { "" } else { " " });
        }
        if tag {
            let _ = write!(prefix, "[{},{}]", origin.job, text.rank);
            if self.host {
                let _ = write!(prefix, "[{}]", origin.node);
            }
            let _ = write!(prefix, "<{}>: ", text.stream);
        }
        prefix
    }
}

fn timestamp(time: SystemTime) -> String {
    // RFC 3339 ends with the year 9999, and the formatter fails beyond it.
    let last = SystemTime::UNIX_EPOCH + std::time::Duration::from_secs(253_402_300_799);
    humantime::format_rfc3339_millis(time.clamp(SystemTime::UNIX_EPOCH, last)).to_string()
}

/// Output as a JSON object: `text` where it is UTF-8, `base64` otherwise.
#[derive(Debug, Serialize)]
pub struct JsonText<'a> {
    #[serde(flatten)]
    origin: &'a Origin,
    rank: Rank,
    stream: Stream,
    time: String,
    #[serde(flatten)]
    body: Body<'a>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "lowercase")]
enum Body<'a> {
    Text(&'a str),
    Base64(String),
}

impl<'a> JsonText<'a> {
    /// Describes `bytes`, which are all or part of `text`.
    pub fn new(origin: &'a Origin, text: &Text, bytes: &'a [u8]) -> Self {
        let body = str::from_utf8(bytes)
            .map_or_else(|_| Body::Base64(BASE64_STANDARD.encode(bytes)), Body::Text);
        Self { origin, rank: text.rank, stream: text.stream, time: timestamp(text.time), body }
    }
}

/// One line as an element. Bytes that XML cannot hold make it `encoding="base64"`.
pub(super) fn xml_text(origin: &Origin, text: &Text, line: &[u8]) -> String {
    let (encoding, body) = match str::from_utf8(line) {
        Ok(line) if line.chars().all(is_xml_char) => ("", xml_escape(line)),
        _ => (r#" encoding="base64""#, BASE64_STANDARD.encode(line)),
    };
    let Text { rank, stream, time, .. } = text;
    let (origin, time) = (xml_origin(origin), timestamp(*time));
    format!("<{stream} rank=\"{rank}\" {origin} time=\"{time}\"{encoding}>{body}</{stream}>\n")
}

pub(super) fn xml_gap(origin: &Origin, gap: &Gap) -> String {
    format!("<gap {}>{}</gap>\n", xml_origin(origin), xml_escape(&gap.to_string()))
}

fn xml_origin(Origin { job, attempt, node }: &Origin) -> String {
    format!(r#"job="{job}" attempt="{attempt}" node="{}""#, xml_escape(node.as_str()))
}

fn is_xml_char(c: char) -> bool {
    matches!(c, '\t' | '\n' | '\r' | ' '..='\u{fffd}' | '\u{10000}'..)
}

fn xml_escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '&' => escaped.push_str("&amp;"),
            '<' => escaped.push_str("&lt;"),
            '>' => escaped.push_str("&gt;"),
            '"' => escaped.push_str("&quot;"),
            '\n' => escaped.push_str("&#010;"),
            '\r' => escaped.push_str("&#013;"),
            c if is_xml_char(c) => escaped.push(c),
            _ => escaped.push(char::REPLACEMENT_CHARACTER),
        }
    }
    escaped
}
