//! Values: JSON kept as the text that the user wrote, so that no number loses a digit.

mod number;
mod outline;

use std::{cmp::Ordering, fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use self::outline::Outline;
use super::names::shared_text;

/// Any JSON value, on one line. Cheap to clone; `==` compares the text.
#[derive(Clone, Debug, PartialEq, Eq, ToSchema)]
#[schema(value_type = Value)]
pub struct Json(Arc<str>);

impl Json {
    /// The JSON form of `value`.
    pub fn of(value: &impl Serialize) -> serde_json::Result<Self> {
        serde_json::value::to_raw_value(value).map(|raw| Self::on_one_line(&raw))
    }

    /// For `deserialize_with`, beside `default`: an optional field in which `null` is a value too.
    pub fn deserialize_some<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Self>, D::Error> {
        Self::deserialize(from).map(Some)
    }

    /// The JSON text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The value as a counter, if it is a whole number.
    pub fn as_i64(&self) -> Option<i64> {
        self.0.parse().ok()
    }

    /// Compares the part that a JSON pointer names with `other`, exactly. The result is `None` if
    /// there is no such part, and `Some(None)` if the two are unequal and have no order.
    pub(crate) fn compare_part(&self, pointer: &str, other: &Self) -> Option<Option<Ordering>> {
        let (own, other) = (Outline::of(self), Outline::of(other));
        Some(own.find(pointer)?.compare(other.find("")?))
    }

    /// Compares two numbers exactly, or gives `None` if either is no number.
    pub(crate) fn compare_numbers(&self, other: &Self) -> Option<Ordering> {
        if let Some((own, other)) = self.as_i64().zip(other.as_i64()) {
            return Some(own.cmp(&other));
        }
        let both = number::is_number(&self.0) && number::is_number(&other.0);
        both.then(|| number::compare(&self.0, &other.0))
    }

    /// An event is one line. JSON can hold a raw line break only as white space.
    fn on_one_line(raw: &RawValue) -> Self {
        let text = raw.get();
        Self(match memchr::memchr2(b'\n', b'\r', text.as_bytes()) {
            Some(_) => text.split(['\n', '\r']).map(str::trim).collect::<String>().into(),
            None => text.into(),
        })
    }
}

impl From<i64> for Json {
    fn from(number: i64) -> Self {
        Self(number.to_string().into())
    }
}

impl FromStr for Json {
    type Err = serde_json::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        serde_json::from_str(text).map(Self::on_one_line).map_err(explain)
    }
}

impl fmt::Display for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// In JSON a value stands as itself; in the log and in snapshots it is a string.
impl Serialize for Json {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if !serializer.is_human_readable() {
            return serializer.serialize_str(&self.0);
        }
        let raw: &RawValue = serde_json::from_str(&self.0).map_err(ser::Error::custom)?;
        raw.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if !deserializer.is_human_readable() {
            return shared_text(deserializer).map(Self);
        }
        Box::<RawValue>::deserialize(deserializer)
            .map(|raw| Self::on_one_line(&raw))
            .map_err(explain)
    }
}

/// serde_json keeps one name for itself, and refuses it in words that mean nothing to a user.
fn explain<E: de::Error>(error: E) -> E {
    if !error.to_string().contains("nesting of RawValue") {
        return error;
    }
    E::custom(
        "an object's first field cannot have the reserved name $serde_json::private::RawValue",
    )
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
