//! Choosing keys by prefix, tokens and value.

mod bare_word;
mod version1;

use std::{cmp::Ordering, fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::names::check_tokens;
use crate::{Invalid, Json, Tokens, Version, limits};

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
        if self.tokens.is_empty() && (self.not || self.mode != TokenMode::All) {
            let advice = "`match` and `not` need at least one token, or they would pass every key";
            return Err(Invalid::malformed("list of tokens", "", advice));
        }
        check_tokens(&self.tokens)
    }

    /// Whether it may have to look at many more keys than it selects.
    pub(crate) fn is_filtered(&self) -> bool {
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
    operand: Json,
    /// The operand as it was typed, if the test follows the rules of version 1.
    operand_of_version_1: Option<String>,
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
    /// Refuses a new filter that is too long or probably mistyped. Parsing cannot do this, because
    /// old logs hold such filters.
    pub(super) fn check(&self) -> Result<(), Invalid> {
        Invalid::at_most(limits::FILTER_BYTES, "bytes in a value filter", self.text.len())?;
        let typed = split(&self.text).map(|(_, _, operand)| operand);
        match typed.filter(|typed| typed.parse::<Json>().is_err()).and_then(bare_word::doubt) {
            Some(advice) => Err(Invalid::malformed("value filter", &self.text, advice)),
            None => Ok(()),
        }
    }

    /// The same test under the rules of `version`.
    pub(super) fn under(self, version: Version) -> Self {
        let typed = || split(&self.text).map(|(_, _, operand)| operand.to_owned());
        Self { operand_of_version_1: (version == Version::V1).then(typed).flatten(), ..self }
    }

    pub(super) fn admits(&self, value: &Json) -> bool {
        let outcome = match &self.operand_of_version_1 {
            Some(operand) => version1::compare_part(value, &self.pointer, operand),
            None => value.compare_part(&self.pointer, &self.operand),
        };
        outcome.is_some_and(|outcome| self.operator.1.contains(&outcome))
    }
}

/// A filter's pointer, operator and operand.
fn split(text: &str) -> Option<(&str, Operator, &str)> {
    let (pointer, rest) = text.split_at(text.find(['=', '!', '<', '>'])?);
    let operator = OPERATORS.into_iter().find(|(sign, _)| rest.starts_with(sign))?;
    Some((pointer.trim(), operator, rest[operator.0.len()..].trim()))
}

impl FromStr for ValueFilter {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let malformed = || {
            let advice = "write it as in >=3 or /state=ready, with one of = != < <= > >=";
            Invalid::malformed("value filter", text, advice)
        };
        let (pointer, operator, operand) = split(text).ok_or_else(malformed)?;
        let is_pointer = pointer.is_empty() || pointer.starts_with('/');
        let operand = match operand.parse() {
            Err(_) if operand.starts_with(char::is_alphanumeric) => Json::of(&operand),
            // Version 1 took an operand with serde_json's reserved name. `check` refuses a new one.
            Err(_) if version1::is_json(operand) => Json::of(&operand),
            json => json,
        };
        let operand = operand.ok().filter(|_| is_pointer).ok_or_else(malformed)?;
        let (text, pointer) = (text.into(), pointer.into());
        Ok(Self { text, pointer, operator, operand, operand_of_version_1: None })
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
    fn comparisons_are_exact_except_in_logs_of_version_1() {
        let deep = format!(r#"{{"x":{}{},"a":1}}"#, "[".repeat(100_000), "]".repeat(100_000));
        for (filter, value, passes) in [
            ("=123456789012345678901234567890", "123456789012345678901234567891", false),
            (">0", "1e-999", true),
            ("=12e4567", "12e4567", true),
            ("=12e4567", r#""12e4567""#, false),
            ("=[1,{\"a\":2}]", r#"[1.0, {"\u0061":2e0}]"#, true),
            ("/state=ready", r#"{"state":"ready","x":1e999}"#, true),
            ("/state=ready", r#"{"\ud800":"\udc00","state":"r\u0065ady"}"#, true),
            ("/a=1", &deep, true),
        ] {
            let (parsed, json): (ValueFilter, _) =
                (filter.parse().unwrap(), value.parse().unwrap());
            assert_eq!(parsed.clone().under(Version::V2).admits(&json), passes, "{filter}");
            assert_eq!(parsed.under(Version::V1).admits(&json), !passes, "{filter} in version 1");
        }
    }

    #[test]
    fn a_bare_word_that_is_probably_a_mistake_is_refused_but_can_be_read_from_a_log() {
        let check = |word: &str| format!("!={word}").parse::<ValueFilter>().unwrap().check();
        let numbers = "5,0 010 5. 5..0 1_000 1.000.000 0x10 1e 10k 50% 1/2 3-5 inf ５";
        let several = ["1e 5", "3 && <10", "3 and <4", "a or b", "a|b", "a,/b=c"];
        for word in numbers.split(' ').chain(several) {
            assert!(check(word).is_err(), "{word}");
            assert_eq!(check(&format!("\"{word}\"")), Ok(()));
        }
        let names = "ready n01 10.0.0.1 192.168.100.200 1.2.3 2027-01-04 12:30 5f3a9c1 1e+5";
        for word in names.split(' ').chain(["two words"]) {
            assert_eq!(check(word), Ok(()));
        }
    }

    #[test]
    fn a_doubtful_value_filter_is_refused() {
        for filter in ["", "3", "state=ready", "/a=", "/a=>3", "/a!3", "/a={"] {
            assert!(filter.parse::<ValueFilter>().is_err(), "{filter}");
        }
    }
}
