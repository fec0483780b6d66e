//! What keys, tokens and triggers may be called.

use std::{
    borrow::{Borrow, Cow},
    collections::BTreeSet,
    fmt,
    str::FromStr,
    sync::Arc,
};

use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

use crate::{Invalid, limits};

/// A key's labels.
pub type Tokens = BTreeSet<String>;

/// A path of two parts or more, the first of which is its segment. Cheap to clone.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
#[serde(transparent)]
#[schema(value_type = String, example = "app/workers/count")]
pub struct Key(#[serde(deserialize_with = "shared_text")] Arc<str>);

impl Key {
    /// The path as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// A bound for scans, which need not be a valid key.
    pub(crate) fn unchecked(path: &str) -> Self {
        Self(path.into())
    }

    /// Deserializing checks nothing, so that what was once stored can always be read.
    pub(crate) fn check(&self) -> Result<(), Invalid> {
        check_path("key", &self.0)?;
        if !self.0.contains('/') {
            return Err(Invalid::malformed(
                "key",
                &self.0,
                "start with a segment, as in app/count",
            ));
        }
        Ok(())
    }
}

impl FromStr for Key {
    type Err = Invalid;

    fn from_str(path: &str) -> Result<Self, Invalid> {
        let key = Self::unchecked(path);
        key.check().map(|()| key)
    }
}

impl Borrow<str> for Key {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Reads text with one allocation where the input can lend it; serde's own way takes two.
pub(super) fn shared_text<'de, D: Deserializer<'de>>(from: D) -> Result<Arc<str>, D::Error> {
    #[derive(Deserialize)]
    #[serde(transparent)]
    struct Lent<'a>(#[serde(borrow)] Cow<'a, str>);

    Lent::deserialize(from).map(|text| text.0.into())
}

/// A path must survive a URL, where clients and proxies fold `//`, `.` and `..` away.
pub(super) fn check_path(what: &'static str, path: &str) -> Result<(), Invalid> {
    Invalid::at_most(limits::NAME_BYTES, "bytes in a name", path.len())?;
    if path.contains(char::is_control) {
        return Err(Invalid::malformed(what, path, "leave out control characters"));
    }
    if path.split('/').any(|part| matches!(part, "" | "." | "..")) {
        return Err(Invalid::malformed(what, path, "no part of it may be empty, `.` or `..`"));
    }
    Ok(())
}

/// What deletes or copies keys by prefix stays within one segment, so that a slip such as an
/// empty variable cannot reach everyone's.
pub(super) fn check_confined(prefix: &str) -> Result<(), Invalid> {
    Invalid::at_most(limits::NAME_BYTES, "bytes in a prefix", prefix.len())?;
    if !prefix.contains('/') {
        return Err(Invalid::malformed("prefix", prefix, "start with a whole segment, as in app/"));
    }
    Ok(())
}

pub(super) fn check_tokens(tokens: &Tokens) -> Result<(), Invalid> {
    Invalid::at_most(limits::TOKENS, "tokens", tokens.len())?;
    for token in tokens {
        Invalid::at_most(limits::TOKEN_BYTES, "bytes in a token", token.len())?;
        if token.is_empty() || token.contains(|c: char| c == ',' || c.is_control()) {
            let advice = "it needs at least one character, and no comma or control character";
            return Err(Invalid::malformed("token", token, advice));
        }
    }
    Ok(())
}
