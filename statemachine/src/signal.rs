//! Signals, by Linux's numbers.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A signal: its number, or a name such as `TERM` or `SIGUSR1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(try_from = "Written")]
pub struct Signal(u8);

/// Text or a number that names no signal.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a signal; give a name such as TERM or USR1, or a number from 1 to 64")]
pub struct ParseSignalError(String);

const NAMES: [&str; 31] = [
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2",
    "PIPE", "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG",
    "XCPU", "XFSZ", "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS",
];

impl Signal {
    /// SIGINT.
    pub const INT: Self = Self(2);
    /// SIGKILL.
    pub const KILL: Self = Self(9);
    /// SIGTERM.
    pub const TERM: Self = Self(15);

    /// The number that `kill` takes.
    pub fn number(self) -> i32 {
        self.0.into()
    }

    /// The status that a shell reports for a process that this signal ended.
    pub fn exit_code(self) -> u8 {
        128 + self.0
    }
}

impl TryFrom<i32> for Signal {
    type Error = ParseSignalError;

    fn try_from(number: i32) -> Result<Self, Self::Error> {
        match u8::try_from(number) {
            Ok(number @ 1..=64) => Ok(Self(number)),
            _ => Err(ParseSignalError(number.to_string())),
        }
    }
}

impl FromStr for Signal {
    type Err = ParseSignalError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let upper = text.to_ascii_uppercase();
        let name = upper.strip_prefix("SIG").unwrap_or(&upper);
        let named = (1..).zip(NAMES).find_map(|(number, known)| (known == name).then_some(number));
        named
            .or_else(|| text.parse::<i32>().ok())
            .ok_or_else(|| ParseSignalError(text.to_owned()))?
            .try_into()
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match NAMES.get(usize::from(self.0) - 1) {
            Some(name) => write!(f, "SIG{name}"),
            None => write!(f, "signal {}", self.0),
        }
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a signal's name or number")]
enum Written {
    Number(i32),
    Name(String),
}

impl TryFrom<Written> for Signal {
    type Error = ParseSignalError;

    fn try_from(written: Written) -> Result<Self, Self::Error> {
        match written {
            Written::Number(number) => number.try_into(),
            Written::Name(name) => name.parse(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signals_are_read_as_kill_reads_them() {
        for text in ["TERM", "sigterm", "SIGTERM", "15"] {
            assert_eq!(text.parse(), Ok(Signal::TERM));
        }
        for text in ["0", "65", "-9", "SIG", "TERMINATE"] {
            assert!(text.parse::<Signal>().is_err(), "{text}");
        }
    }
}
