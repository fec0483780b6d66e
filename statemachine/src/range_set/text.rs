//! A set as people type it, which is also how it is stored and shown in the API.

use std::{borrow::Cow, fmt, ops::Range, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use utoipa::openapi::{ObjectBuilder, RefOr, Schema, Type};

use super::RangeSet;

/// Text that is not a list of numbers and ranges.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a number or an ascending range; write a list such as 2,5-7")]
pub struct ParseRangeSetError(String);

impl<T> fmt::Display for RangeSet<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, range) in self.ranges().enumerate() {
            write!(f, "{}{}", if index == 0 { "" } else { "," }, range.start)?;
            if range.end - range.start > 1 {
                write!(f, "-{}", range.end - 1)?;
            }
        }
        Ok(())
    }
}

impl<T> fmt::Debug for RangeSet<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{{{self}}}")
    }
}

impl<T> FromStr for RangeSet<T> {
    type Err = ParseRangeSetError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        fn parse_range(part: &str) -> Option<Range<u32>> {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let range =
                first.trim().parse().ok()?..last.trim().parse::<u32>().ok()?.checked_add(1)?;
            (!range.is_empty()).then_some(range)
        }
        if text.trim().is_empty() {
            return Ok(Self::new());
        }
        text.split(',')
            .map(|part| parse_range(part).ok_or_else(|| ParseRangeSetError(part.into())))
            .collect::<Result<_, _>>()
            .map(Self::from_ranges)
    }
}

impl<T> Serialize for RangeSet<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de, T> Deserialize<'de> for RangeSet<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

impl<T> utoipa::PartialSchema for RangeSet<T> {
    fn schema() -> RefOr<Schema> {
        ObjectBuilder::new()
            .schema_type(Type::String)
            .description(Some("Numbers and ranges of them, separated by commas."))
            .examples(["2,5-7"])
            .into()
    }
}

impl<T> utoipa::ToSchema for RangeSet<T> {
    fn name() -> Cow<'static, str> {
        "RangeSet".into()
    }
}

#[cfg(test)]
mod tests {
    use crate::CpuSet;

    #[test]
    fn text_is_read_in_any_order_and_written_in_one() {
        assert_eq!(" 7, 2,5 - 6,6".parse::<CpuSet>().unwrap().to_string(), "2,5-7");
        for bad in ["1,", "3-2", "x", "-1", "0-4294967295"] {
            assert!(bad.parse::<CpuSet>().is_err(), "{bad}");
        }
    }
}
