//! Arguments, paths and environments: bytes that are usually, but not always, text.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    fmt,
    os::unix::ffi::OsStringExt,
    sync::Arc,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use utoipa::ToSchema;

/// Bytes for the operating system: a string, or `{"base64":"…"}` where they are not UTF-8.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "WrittenText")]
pub struct OsText(OsString);

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string, or {\"base64\":\"…\"}")]
enum WrittenText {
    Text(String),
    Bytes { base64: String },
}

impl std::ops::Deref for OsText {
    type Target = OsStr;

    fn deref(&self) -> &OsStr {
        &self.0
    }
}

impl<T: Into<OsString>> From<T> for OsText {
    fn from(text: T) -> Self {
        Self(text.into())
    }
}

impl fmt::Display for OsText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.display().fmt(f)
    }
}

impl Serialize for OsText {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.to_str() {
            Some(text) => serializer.serialize_str(text),
            None => WrittenText::Bytes { base64: BASE64_STANDARD.encode(self.as_encoded_bytes()) }
                .serialize(serializer),
        }
    }
}

impl TryFrom<WrittenText> for OsText {
    type Error = base64::DecodeError;

    fn try_from(written: WrittenText) -> Result<Self, Self::Error> {
        Ok(match written {
            WrittenText::Text(text) => text.into(),
            WrittenText::Bytes { base64 } => {
                OsString::from_vec(BASE64_STANDARD.decode(base64)?).into()
            }
        })
    }
}

/// Environment variables: an object, or a list of `[name, value]` pairs. A later pair wins.
///
/// They hold secrets, so `Debug` shows only their number.
#[derive(Clone, Default, PartialEq, Eq, Serialize)]
pub struct Env(Arc<[(OsText, OsText)]>);

#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
enum WrittenEnv {
    Pairs(Vec<(OsText, OsText)>),
    Object(BTreeMap<String, OsText>),
}

impl Env {
    /// Each name with its value, in order.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&OsStr, &OsStr)> {
        self.0.iter().map(|(name, value)| (&**name, &**value))
    }

    /// The value of one variable.
    pub fn get(&self, name: &str) -> Option<&OsStr> {
        self.iter().rev().find_map(|(known, value)| (known == name).then_some(value))
    }
}

impl<N: Into<OsText>, V: Into<OsText>> FromIterator<(N, V)> for Env {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}

impl fmt::Debug for Env {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Env({} variables)", self.0.len())
    }
}

impl<'de> Deserialize<'de> for Env {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // The cause is dropped, because it might quote a value.
        match WrittenEnv::deserialize(deserializer) {
            Ok(WrittenEnv::Pairs(pairs)) => Ok(Self(pairs.into())),
            Ok(WrittenEnv::Object(object)) => Ok(object.into_iter().collect()),
            Err(_) => Err(de::Error::custom("expected an object of strings, or a list of pairs")),
        }
    }
}

/// A job's whole standard input. It may hold secrets, so `Debug` shows only its size.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct InputText(OsText);

impl InputText {
    /// The most that a job can carry.
    pub const MAX_BYTES: usize = 1 << 20;

    /// The input.
    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_encoded_bytes()
    }
}

impl From<Vec<u8>> for InputText {
    fn from(bytes: Vec<u8>) -> Self {
        Self(OsString::from_vec(bytes).into())
    }
}

impl fmt::Debug for InputText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "InputText({} bytes)", self.0.len())
    }
}

macro_rules! described_as {
    ($name:ty, $written:ty) => {
        impl ToSchema for $name {}

        impl utoipa::PartialSchema for $name {
            fn schema() -> utoipa::openapi::RefOr<utoipa::openapi::Schema> {
                <$written>::schema()
            }
        }
    };
}

described_as!(OsText, WrittenText);
described_as!(InputText, WrittenText);
described_as!(Env, WrittenEnv);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_survive_json_and_the_log() {
        let bytes = OsString::from_vec(vec![b'a', 0xff]);
        let env: Env = [(bytes.clone(), bytes), ("A".into(), "é".into())].into_iter().collect();
        assert_eq!(serde_json::from_value::<Env>(serde_json::json!(env)).unwrap(), env);
        let logged = rmp_serde::to_vec_named(&env).unwrap();
        assert_eq!(rmp_serde::from_slice::<Env>(&logged).unwrap(), env);
    }

    #[test]
    fn an_environment_never_shows_its_values() {
        let env: Env = serde_json::from_str(r#"{"KEY":"hunter2"}"#).unwrap();
        assert_eq!(env.get("KEY").unwrap(), "hunter2");
        assert!(!format!("{env:?}").contains("hunter2"));
        let error = serde_json::from_str::<Env>(r#""KEY=hunter2""#).unwrap_err();
        assert!(!error.to_string().contains("hunter2"));
    }
}
