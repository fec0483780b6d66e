//! Values: JSON kept as the text that the user wrote, so that no number loses a digit.

use std::{fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};
use serde_json::{Value, value::RawValue};
use utoipa::ToSchema;

/// Any JSON value, on one line. Cheap to clone; `==` compares the text.
#[derive(Clone, Debug, ToSchema)]
#[schema(value_type = Value)]
pub struct Json(Arc<RawValue>);

impl Json {
    /// The JSON form of `value`.
    pub fn of(value: &impl Serialize) -> serde_json::Result<Self> {
        Self::on_one_line(&serde_json::value::to_raw_value(value)?)
    }

    /// Checks that `text` is JSON.
    pub fn from_slice(text: &[u8]) -> serde_json::Result<Self> {
        Self::on_one_line(serde_json::from_slice(text)?)
    }

    /// The JSON text.
    pub fn as_str(&self) -> &str {
        self.0.get()
    }

    /// The value as a counter, if it is a whole number.
    pub fn as_i64(&self) -> Option<i64> {
        self.as_str().parse().ok()
    }

    /// The value as a tree, unless it nests too deeply to compare.
    pub(crate) fn tree(&self) -> Option<Value> {
        serde_json::from_str(self.as_str()).ok()
    }

    /// An event is one line. JSON can hold a raw line break only as white space.
    fn on_one_line(raw: &RawValue) -> serde_json::Result<Self> {
        let text = raw.get();
        let line = match memchr::memchr2(b'\n', b'\r', text.as_bytes()) {
            Some(_) => RawValue::from_string(text.split(['\n', '\r']).map(str::trim).collect())?,
            None => raw.to_owned(),
        };
        Ok(Self(line.into()))
    }
}

impl From<i64> for Json {
    fn from(number: i64) -> Self {
        Self(RawValue::from_string(number.to_string()).unwrap_or_default().into())
    }
}

impl FromStr for Json {
    type Err = serde_json::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::on_one_line(serde_json::from_str(text)?)
    }
}

impl PartialEq for Json {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

impl Eq for Json {}

impl fmt::Display for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}

/// In JSON a value stands as itself; in the log and in snapshots it is a string.
impl Serialize for Json {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            self.0.serialize(serializer)
        } else {
            serializer.serialize_str(self.as_str())
        }
    }
}

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            Self::on_one_line(&Box::<RawValue>::deserialize(deserializer)?)
        } else {
            RawValue::from_string(String::deserialize(deserializer)?).map(|raw| Self(raw.into()))
        }
        .map_err(D::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_keeps_its_digits_and_loses_its_line_breaks() {
        let value: Json = "{\r\n  \"a\": 123456789012345678901234567890,\n  \"b\": \" \\n \"\n}\n"
            .parse()
            .unwrap();
        assert_eq!(value.as_str(), r#"{"a": 123456789012345678901234567890,"b": " \n "}"#);
        let logged = rmp_serde::to_vec_named(&value).unwrap();
        assert_eq!(rmp_serde::from_slice::<Json>(&logged).unwrap(), value);
    }
}
