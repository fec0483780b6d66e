//! Choosing keys by prefix, tokens and value.

use std::{cmp::Ordering, fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use serde_json::{Number, Value};
use utoipa::ToSchema;

use super::names::check_tokens;
use crate::{Invalid, Json, Tokens, limits};

/// The keys that pass every test given. The default selects all.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Selector {
    /// What the key starts with.
    pub prefix: String,
    /// The tokens to compare with the key's own. With none, every key passes.
    #[serde(default, skip_serializing_if = "Tokens::is_empty")]
    #[schema(value_type = Vec<String>)]
    pub tokens: Tokens,
    /// How to compare them.
    #[serde(default, rename = "match")]
    pub mode: TokenMode,
    /// Whether to take the keys whose tokens do not match instead.
    #[serde(default)]
    pub not: bool,
    /// A test of the value.
    #[serde(default, rename = "where", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>, example = "/state=ready")]
    pub value: Option<ValueFilter>,
}

/// How a key's tokens must relate to a query's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum TokenMode {
    /// The key has all of them.
    #[default]
    All,
    /// The key has at least one of them.
    Any,
    /// The key has all of them, and no other.
    Exactly,
    /// The key has at least one of them, and no other.
    Only,
}

impl Selector {
    /// Every key that starts with `prefix`.
    pub fn prefix(prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), ..Self::default() }
    }

    /// Refuses a selector that is malformed or past a limit.
    pub fn check(&self) -> Result<(), Invalid> {
        Invalid::at_most(limits::NAME_BYTES, "bytes in a prefix", self.prefix.len())?;
        self.value.as_ref().map_or(Ok(()), ValueFilter::check)?;
        check_tokens(&self.tokens)
    }

    /// Whether it may have to look at many more keys than it selects.
    pub(super) fn is_filtered(&self) -> bool {
        !self.tokens.is_empty() || self.value.is_some()
    }

    pub(crate) fn admits_tokens(&self, held: &Tokens) -> bool {
        let matched = match self.mode {
            TokenMode::All => held.is_superset(&self.tokens),
            TokenMode::Any => !held.is_disjoint(&self.tokens),
            TokenMode::Exactly => *held == self.tokens,
            TokenMode::Only => !held.is_empty() && held.is_subset(&self.tokens),
        };
        self.tokens.is_empty() || matched != self.not
    }

    pub(crate) fn admits_value(&self, value: &Json) -> bool {
        self.value.as_ref().is_none_or(|filter| filter.admits(value))
    }
}

/// A comparison with the value or a part of it: an optional JSON pointer, one of
/// `= != < <= > >=`, and JSON or a bare word, as in `>=3` or `/state=ready`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ValueFilter {
    /// What is logged, so that every server parses just what the proposer did.
    text: String,
    pointer: String,
    operator: Operator,
    operand: Value,
}

/// An operator's sign, and the outcomes that it accepts. `None` is unequal and unordered.
type Operator = (&'static str, &'static [Option<Ordering>]);

const OPERATORS: [Operator; 7] = {
    use Ordering::{Equal, Greater, Less};
    [
        ("==", &[Some(Equal)]),
        ("!=", &[Some(Less), Some(Greater), None]),
        ("<=", &[Some(Less), Some(Equal)]),
        (">=", &[Some(Greater), Some(Equal)]),
        ("=", &[Some(Equal)]),
        ("<", &[Some(Less)]),
        (">", &[Some(Greater)]),
    ]
};

impl ValueFilter {
    pub(super) fn check(&self) -> Result<(), Invalid> {
        Invalid::at_most(limits::FILTER_BYTES, "bytes in a value filter", self.text.len())
    }

    pub(super) fn admits(&self, value: &Json) -> bool {
        let tree = value.tree();
        let part = tree.as_ref().and_then(|tree| tree.pointer(&self.pointer));
        part.is_some_and(|part| self.operator.1.contains(&compare(part, &self.operand)))
    }
}

fn compare(left: &Value, right: &Value) -> Option<Ordering> {
    match (left, right) {
        (Value::Number(left), Value::Number(right)) => compare_numbers(left, right),
        (Value::String(left), Value::String(right)) => Some(left.cmp(right)),
        _ => (left == right).then_some(Ordering::Equal),
    }
}

fn compare_numbers(left: &Number, right: &Number) -> Option<Ordering> {
    match (left.as_i128(), right.as_i128()) {
        (Some(left), Some(right)) => Some(left.cmp(&right)),
        _ => left.as_f64()?.partial_cmp(&right.as_f64()?),
    }
}

impl FromStr for ValueFilter {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let malformed = || {
            let advice = "write it as in >=3 or /state=ready, with one of = != < <= > >=";
            Invalid::malformed("value filter", text, advice)
        };
        let (pointer, rest) = text.split_at(text.find(['=', '!', '<', '>']).ok_or_else(malformed)?);
        let (operator, operand) = OPERATORS
            .into_iter()
            .find_map(|operator| Some((operator, rest.strip_prefix(operator.0)?.trim())))
            .ok_or_else(malformed)?;
        let pointer = pointer.trim();
        let is_pointer = pointer.is_empty() || pointer.starts_with('/');
        let operand = match serde_json::from_str(operand) {
            Ok(json) if is_pointer => json,
            Err(_) if is_pointer && operand.starts_with(char::is_alphanumeric) => operand.into(),
            _ => return Err(malformed()),
        };
        Ok(Self { text: text.into(), pointer: pointer.into(), operator, operand })
    }
}

impl TryFrom<String> for ValueFilter {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        text.parse()
    }
}

impl fmt::Display for ValueFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

impl From<ValueFilter> for String {
    fn from(filter: ValueFilter) -> Self {
        filter.text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn value_filters_compare_numbers_as_numbers_and_skip_missing_parts() {
        for (filter, value, passes) in [
            (">=3", "10", true),
            ("=3", "3.0", true),
            ("<9007199254740993", "9007199254740992", true),
            (">3", r#""4""#, false),
            ("/state = ready", r#"{"state":"ready"}"#, true),
            ("/state!=ready", r#"{"state":7}"#, true),
            ("/state!=ready", "{}", false),
            (r#"!={"a":1,"$serde_json::private::RawValue":2}"#, "1", true),
            ("/a/1==[1, 2]", r#"{"a":[0,[1,2]]}"#, true),
        ] {
            let parsed: ValueFilter = filter.parse().unwrap();
            assert_eq!(parsed.admits(&value.parse().unwrap()), passes, "{filter} on {value}");
            assert_eq!(parsed.to_string().parse(), Ok(parsed));
        }
    }

    #[test]
    fn a_doubtful_value_filter_is_refused() {
        for filter in ["", "3", "state=ready", "/a=", "/a=>3", "/a!3", "/a={"] {
            assert!(filter.parse::<ValueFilter>().is_err(), "{filter}");
        }
    }
}
