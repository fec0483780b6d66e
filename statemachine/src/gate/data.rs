//! What a rank brings to a gate: JSON, kept as the text that the user wrote.

use std::{fmt, str::FromStr, sync::Arc};

use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{self, Visitor},
};
use serde_json::{Value, value::RawValue};

use crate::Limit;

/// Any JSON value, on one line. Cheap to clone; `==` compares the text.
#[derive(Clone, Debug)]
pub struct GateData(Arc<RawValue>);

impl GateData {
    /// The JSON text.
    pub fn as_str(&self) -> &str {
        self.0.get()
    }

    /// Events and replies wrap the data further, and must stay within what JSON parsers accept.
    pub(crate) fn is_within_limits(&self) -> bool {
        self.as_str().len() <= Limit::GATE_DATA_BYTES && self.depth() <= Limit::GATE_DATA_DEPTH
    }

    /// The most lists and objects that any one value lies within.
    fn depth(&self) -> usize {
        let (mut depth, mut deepest, mut in_string) = (0, 0, false);
        let mut bytes = self.as_str().bytes().filter(|byte| !byte.is_ascii_whitespace());
        while let Some(byte) = bytes.next() {
            match byte {
                b'\\' => _ = bytes.next(),
                b'"' => in_string = !in_string,
                b']' | b'}' if !in_string => depth -= 1,
                _ => {}
            }
            deepest = deepest.max(depth);
            if !in_string && matches!(byte, b'[' | b'{') {
                depth += 1;
            }
        }
        deepest
    }
}

impl PartialEq for GateData {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

impl FromStr for GateData {
    type Err = serde_json::Error;

    /// The text must be on one line, as an event is.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.contains(['\n', '\r']) {
            return Err(de::Error::custom("the data of a gate must be on one line"));
        }
        RawValue::from_string(text.into()).map(|raw| Self(raw.into()))
    }
}

/// In JSON it stands as itself. In the log and in snapshots it is bytes, which tells it from what
/// version 1 stored: the value as a tree.
impl Serialize for GateData {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match serializer.is_human_readable() {
            true => self.0.serialize(serializer),
            false => serializer.serialize_bytes(self.as_str().as_bytes()),
        }
    }
}

impl<'de> Deserialize<'de> for GateData {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Stored {
            Text(#[serde(deserialize_with = "text_in_bytes")] String),
            Tree(Value),
        }

        if deserializer.is_human_readable() {
            return Box::<RawValue>::deserialize(deserializer).map(|raw| Self(raw.into()));
        }
        let text = match Stored::deserialize(deserializer)? {
            Stored::Text(text) => text,
            Stored::Tree(tree) => tree.to_string(),
        };
        text.parse().map_err(de::Error::custom)
    }
}

/// Takes bytes and nothing else. The usual types also take a string or a list.
fn text_in_bytes<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    struct OnlyBytes;

    impl Visitor<'_> for OnlyBytes {
        type Value = String;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("bytes")
        }

        fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<String, E> {
            str::from_utf8(bytes).map(String::from).map_err(E::custom)
        }
    }

    deserializer.deserialize_any(OnlyBytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_keeps_the_text_and_reads_a_tree_of_version_1_as_that_version_showed_it() {
        let text = r#"{"b": 1.10, "a": [12345678901234567890123, "\u00e9"]}"#;
        let through_log = |stored: Vec<u8>| rmp_serde::from_slice::<GateData>(&stored).unwrap();

        let data: GateData = text.parse().unwrap();
        assert_eq!(through_log(rmp_serde::to_vec(&data).unwrap()).as_str(), text);
        for old in [text, "\"[1]\"", "[49]"] {
            let tree: Value = serde_json::from_str(old).unwrap();
            assert_eq!(through_log(rmp_serde::to_vec(&tree).unwrap()).as_str(), tree.to_string());
        }
    }

    #[test]
    fn depth_counts_what_lies_around_a_value_and_nothing_in_strings() {
        for (text, depth) in [("1", 0), ("[ ]", 0), ("[[],1]", 1), (r#"{"]\"[[":[2]}"#, 2)] {
            assert_eq!(text.parse::<GateData>().unwrap().depth(), depth, "{text}");
        }
    }
}
