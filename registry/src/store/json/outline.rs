//! Finding and comparing the parts of a JSON text, with no rounding and no limit on depth.
//!
//! JSON libraries build a tree by recursion, and turn numbers into floats on the way. This makes
//! one pass over a text that is known to be valid, and notes where each part lies.

use std::{borrow::Cow, cmp::Ordering, collections::BTreeMap, iter};

use serde::Deserialize;

use super::{Json, number};

/// The parts of a value in the order in which they begin. An object's names count as parts.
pub struct Outline<'a> {
    text: &'a str,
    spans: Vec<Span>,
}

struct Span {
    start: usize,
    /// Where its first token ends. For a list or an object, that is the opening bracket.
    end: usize,
    /// The index of the first span that is not within this one.
    next: usize,
}

/// A value, or a value within it.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    outline: &'a Outline<'a>,
    index: usize,
}

impl<'a> Outline<'a> {
    pub fn of(json: &'a Json) -> Self {
        let bytes = json.as_str().as_bytes();
        let (mut spans, mut open) = (Vec::<Span>::new(), Vec::<usize>::new());
        let mut start = 0;
        while let Some(byte) = bytes.get(start) {
            let end = start + token_length(&bytes[start..]);
            match byte {
                b',' | b':' | b' ' | b'\t' => {}
                b']' | b'}' => {
                    if let Some(closed) = open.pop() {
                        spans[closed].next = spans.len();
                    }
                }
                _ => {
                    open.extend(matches!(byte, b'[' | b'{').then_some(spans.len()));
                    spans.push(Span { start, end, next: spans.len() + 1 });
                }
            }
            start = end;
        }
        Self { text: json.as_str(), spans }
    }

    /// The part that a JSON pointer (RFC 6901) names. The empty one names the whole.
    pub fn find(&self, pointer: &str) -> Option<Part<'_>> {
        let whole = self.spans.first().map(|_| Part { outline: self, index: 0 })?;
        pointer.split('/').skip(1).try_fold(whole, Part::child)
    }
}

fn token_length(text: &[u8]) -> usize {
    let is_of_a_word = |byte: &&u8| byte.is_ascii_alphanumeric() || b"+-.".contains(byte);
    if text.first() != Some(&b'"') {
        return text.iter().take_while(is_of_a_word).count().max(1);
    }
    let mut length = 1;
    while let Some(found) = text.get(length..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest)) {
        length += found + 1;
        if text[length - 1] == b'"' {
            return length;
        }
        // The escaped character.
        length += 1;
    }
    text.len()
}

impl<'a> Part<'a> {
    /// Numbers and strings have an order. Anything else is equal, or `None`.
    pub fn compare(self, other: Part<'_>) -> Option<Ordering> {
        if self.is_number() && other.is_number() {
            return Some(number::compare(self.token(), other.token()));
        }
        if let Some((left, right)) = self.string().zip(other.string()) {
            return Some(left.cmp(&right));
        }
        self.equals(other).then_some(Ordering::Equal)
    }

    fn equals(self, other: Part<'_>) -> bool {
        let mut pairs = vec![(self, other)];
        while let Some((left, right)) = pairs.pop() {
            let is_alike = match (left.token(), right.token()) {
                ("[", "[") if left.children().count() == right.children().count() => {
                    pairs.extend(left.children().zip(right.children()));
                    true
                }
                ("{", "{") => {
                    let (left, right) = (left.fields(), right.fields());
                    pairs.extend(left.values().copied().zip(right.values().copied()));
                    left.keys().eq(right.keys())
                }
                ("[", _) => false,
                (one, other) if one == other => true,
                (one, other) if left.is_number() && right.is_number() => {
                    number::compare(one, other).is_eq()
                }
                _ => left.string().is_some_and(|left| Some(left) == right.string()),
            };
            if !is_alike {
                return false;
            }
        }
        true
    }

    fn child(self, step: &str) -> Option<Self> {
        match self.token() {
            "{" => self.fields().remove(step.replace("~1", "/").replace("~0", "~").as_bytes()),
            "[" => {
                let index = step.parse().ok().filter(|index: &usize| index.to_string() == step)?;
                self.children().nth(index)
            }
            _ => None,
        }
    }

    fn children(self) -> impl Iterator<Item = Self> {
        let spans = &self.outline.spans;
        let within = move |index: usize| (index < spans[self.index].next).then_some(index);
        let indexes =
            iter::successors(within(self.index + 1), move |index| within(spans[*index].next));
        indexes.map(move |index| Self { index, ..self })
    }

    /// An object's values by name. Of two with one name, the last counts.
    fn fields(self) -> BTreeMap<Cow<'a, [u8]>, Self> {
        let mut children = self.children();
        let mut fields = BTreeMap::new();
        while let Some((name, value)) = children.next().zip(children.next()) {
            fields.insert(name.string().unwrap_or_default(), value);
        }
        fields
    }

    fn token(self) -> &'a str {
        let Span { start, end, .. } = self.outline.spans[self.index];
        self.outline.text.get(start..end).unwrap_or_default()
    }

    fn is_number(self) -> bool {
        number::is_number(self.token())
    }

    /// A string's contents. They are bytes, because JSON allows half of a surrogate pair.
    fn string(self) -> Option<Cow<'a, [u8]>> {
        let inner = self.token().strip_prefix('"')?.strip_suffix('"')?;
        if !inner.contains('\\') {
            return Some(inner.as_bytes().into());
        }
        let mut reader = serde_json::Deserializer::from_str(self.token());
        bytes::Bytes::deserialize(&mut reader).ok().map(|bytes| Vec::from(bytes).into())
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection, prelude::*, sample::select, test_runner::RngSeed};
    use serde_json::{Value, json};

    use super::*;

    fn trees() -> impl Strategy<Value = Value> {
        let names = || select(&["a", "/~", "\"]\\", "é\n"]).prop_map(String::from);
        let leaves = prop_oneof![
            select(vec![json!(null), json!(true), json!(-1), json!(2)]),
            names().prop_map(Value::from),
        ];
        leaves.prop_recursive(3, 8, 2, move |inner| {
            prop_oneof![
                collection::vec(inner.clone(), 0..3).prop_map(Value::from),
                collection::vec((names(), inner), 0..3).prop_map(Value::from_iter),
            ]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 1000, rng_seed: RngSeed::Fixed(13), failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn where_nothing_is_rounded_it_agrees_with_serde_json(
            tree in trees(),
            other in trees(),
            steps in collection::vec(select(&["/a", "/~1~0", "/0", "/1", "/01", "/é\n"]), 0..3),
        ) {
            let (pointer, spaced) = (steps.concat(), format!("{tree:#}").parse().unwrap());
            let outline = Outline::of(&spaced);
            let (found, expected) = (outline.find(&pointer), tree.pointer(&pointer));
            prop_assert_eq!(found.is_some(), expected.is_some());
            if let Some((found, expected)) = found.zip(expected) {
                for candidate in [expected, &other] {
                    let text = Json::of(candidate).unwrap();
                    let order = found.compare(Outline::of(&text).find("").unwrap());
                    prop_assert_eq!(order == Some(Ordering::Equal), candidate == expected);
                }
            }
        }
    }
}
