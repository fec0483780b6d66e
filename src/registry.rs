//! `forte kv` and `forte trigger`.

mod kv;
mod lease;
mod trigger;

use forte_registry::Json;

pub use self::{kv::Kv, trigger::TriggerCommand};
use crate::error::{OWN_FAILURE, TIMED_OUT, USAGE};

/// A failure that is found before, or instead of, a server's answer.
#[derive(Debug, thiserror::Error)]
pub enum RegistryError {
    #[error(
        "the value looks like JSON but cannot be read ({0}); correct it, or give --string to store text"
    )]
    Value(serde_json::Error),
    #[error("the transaction is not valid: {0}")]
    Transaction(serde_json::Error),
    #[error("the input is not text: {0}")]
    Input(std::io::Error),
    #[error("the trigger {0} has not fired in time")]
    TimedOut(String),
    #[error("more keys matched than the trigger {0} could carry; read them with `forte kv list`")]
    Truncated(String),
}

impl RegistryError {
    /// The code in the JSON error object, and the exit status.
    pub fn class(&self) -> (&'static str, u8) {
        match self {
            Self::Value(_) | Self::Transaction(_) | Self::Input(_) => ("invalid-input", USAGE),
            Self::TimedOut(_) => ("timeout", TIMED_OUT),
            Self::Truncated(_) => ("truncated", OWN_FAILURE),
        }
    }
}

/// A value as typed in a shell: JSON if it is that, and otherwise text, unless it is broken JSON.
pub fn parse_value(text: &str, as_string: bool) -> Result<Json, RegistryError> {
    let parsed = match text.parse() {
        Ok(json) if !as_string => Ok(json),
        Err(error) if !as_string && was_meant_as_json(text.trim(), &error) => Err(error),
        _ => Json::of(&text),
    };
    parsed.map_err(RegistryError::Value)
}

/// Text often starts with a bracket too, as in `[INFO] started` and `[::1]:8080`.
fn was_meant_as_json(text: &str, error: &serde_json::Error) -> bool {
    let inside = text.trim_start_matches(|sign: char| sign == '[' || sign.is_whitespace());
    inside.starts_with(['{', '"'])
        || (text.starts_with('[') && (text.ends_with([']', ',']) || error.is_eof()))
}
