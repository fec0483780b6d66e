//! Points and lengths of time, as facts carry them.

use std::{
    fmt,
    ops::Add,
    str::FromStr,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use utoipa::ToSchema;

/// Milliseconds since the Unix epoch, written in RFC 3339.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, ToSchema)]
#[schema(value_type = String, format = DateTime)]
pub struct Time(pub u64);

impl Time {
    /// The end of year 9999, the last moment that RFC 3339 can write.
    const LAST: u64 = 253_402_300_799_999;

    /// How long after `earlier` this is; zero if it is not after.
    pub fn since(self, earlier: Self) -> Span {
        Span(self.0.saturating_sub(earlier.0))
    }
}

impl From<SystemTime> for Time {
    fn from(time: SystemTime) -> Self {
        let since_epoch = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Self(since_epoch.as_millis().min(Self::LAST.into()) as u64)
    }
}

impl Add<Span> for Time {
    type Output = Self;

    fn add(self, span: Span) -> Self {
        Self(self.0.saturating_add(span.0).min(Self::LAST))
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = SystemTime::UNIX_EPOCH + Duration::from_millis(self.0.min(Self::LAST));
        humantime::format_rfc3339_millis(time).fmt(f)
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        humantime::parse_rfc3339(&text).map(Self::from).map_err(de::Error::custom)
    }
}

/// A length of time: a number of seconds, or text such as `500ms` or `1h 30m`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, ToSchema)]
#[schema(value_type = f64)]
pub struct Span(u64);

/// Text or a number that is no length of time.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a duration; give seconds, or units as in 500ms, 90s or 1h30m")]
pub struct ParseSpanError(String);

impl Span {
    /// No time at all.
    pub const ZERO: Self = Self(0);

    /// A century. Anything longer means "never", and could overflow a timer.
    const LONGEST: u64 = 100 * 365 * 86_400 * 1000;

    /// A whole number of milliseconds.
    pub const fn from_millis(millis: u64) -> Self {
        Self(if millis < Self::LONGEST { millis } else { Self::LONGEST })
    }

    /// A whole number of seconds.
    pub const fn from_secs(secs: u64) -> Self {
        Self::from_millis(secs.saturating_mul(1000))
    }

    /// The length in milliseconds.
    pub const fn as_millis(self) -> u64 {
        self.0
    }

    fn from_secs_f64(secs: f64) -> Result<Self, ParseSpanError> {
        if secs.is_finite() && secs >= 0.0 {
            Ok(Self::from_millis((secs * 1000.0).round() as u64))
        } else {
            Err(ParseSpanError(secs.to_string()))
        }
    }
}

impl From<Duration> for Span {
    fn from(duration: Duration) -> Self {
        Self::from_millis(duration.as_millis().try_into().unwrap_or(u64::MAX))
    }
}

impl From<Span> for Duration {
    fn from(span: Span) -> Self {
        Self::from_millis(span.0)
    }
}

impl FromStr for Span {
    type Err = ParseSpanError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().parse() {
            Ok(secs) => Self::from_secs_f64(secs),
            Err(_) => humantime::parse_duration(text)
                .map(Self::from)
                .map_err(|_| ParseSpanError(text.to_owned())),
        }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration((*self).into()).fmt(f)
    }
}

impl Serialize for Span {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64(self.0 as f64 / 1000.0)
    }
}

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "expected seconds, or text such as \"1h30m\"")]
        enum Written {
            Seconds(f64),
            Text(String),
        }
        match Written::deserialize(deserializer)? {
            Written::Seconds(secs) => Self::from_secs_f64(secs),
            Written::Text(text) => text.parse(),
        }
        .map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bare_number_is_seconds() {
        assert_eq!("1.5".parse(), Ok(Span::from_millis(1500)));
        assert_eq!("1h30m".parse(), Ok(Span::from_secs(5400)));
        assert_eq!(serde_json::from_str::<Span>("2").unwrap(), Span::from_secs(2));
        assert_eq!(serde_json::from_str::<Span>("\"20ms\"").unwrap(), Span::from_millis(20));
    }

    #[test]
    fn nonsense_is_no_duration() {
        for text in ["-1", "NaN", "inf", "soon", ""] {
            assert!(text.parse::<Span>().is_err(), "{text}");
        }
    }

    #[test]
    fn the_farthest_deadline_survives_being_written() {
        let far = Time(u64::MAX) + Span::from_secs(u64::MAX);
        assert_eq!(serde_json::from_value::<Time>(serde_json::json!(far)).unwrap(), far);
    }
}
