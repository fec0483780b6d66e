//! Lists of hosts with ranges, such as `login,node[01-64]`, read and written.

use std::{fmt::Write, net::IpAddr};

use super::{DeclaredNode, Host, InputError};
use crate::NodeName;

/// The most entries in one list or file.
pub const MAX_HOSTS: usize = 1 << 20;
const MAX_NAME_BYTES: usize = 253;

/// A host's name in lower case. It can be neither an option nor shell syntax.
pub fn host_name(text: &str) -> Result<NodeName, InputError> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    let is_name = (1..=MAX_NAME_BYTES).contains(&text.len())
        && !text.starts_with(['-', '.'])
        && text.bytes().all(is_plain);
    match is_name || text.parse::<IpAddr>().is_ok() {
        true => Ok(text.to_ascii_lowercase().into()),
        false => Err(InputError::HostName(text.into())),
    }
}

pub(super) fn user_name(text: &str) -> Result<String, InputError> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-@".contains(&byte);
    match !text.is_empty() && !text.starts_with('-') && text.bytes().all(is_plain) {
        true => Ok(text.into()),
        false => Err(InputError::UserName(text.into())),
    }
}

/// The parts of `list` between commas or spaces that are outside brackets.
fn items(list: &str) -> impl Iterator<Item = &str> {
    let mut bracketed = false;
    let separates = move |letter: char| {
        bracketed = (bracketed || letter == '[') && letter != ']';
        !bracketed && (letter == ',' || letter.is_whitespace())
    };
    list.split(separates).filter(|item| !item.is_empty())
}

/// Every name in `list`, in order.
pub fn expand(list: &str) -> Result<Vec<NodeName>, InputError> {
    let mut names = Vec::new();
    for pattern in items(list) {
        names.extend(expand_pattern(pattern, MAX_HOSTS - names.len())?);
    }
    Ok(names)
}

fn expand_pattern(pattern: &str, limit: usize) -> Result<Vec<NodeName>, InputError> {
    let bad = || InputError::Range(pattern.into());
    if let Some(address) = pattern.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'))
        && address.contains(':')
    {
        return Ok(vec![host_name(address)?]);
    }
    // Each stretch of plain text, with the ranges that follow it. Counted before any is built.
    let mut parts = Vec::new();
    let (mut rest, mut count, mut longest) = (pattern, 1_u64, 0);
    while let Some((text, after)) = rest.split_once('[') {
        let (list, after) = after.split_once(']').ok_or_else(bad)?;
        let ranges: Vec<_> = list.split(',').map(numbers).collect::<Option<_>>().ok_or_else(bad)?;
        let sizes = ranges.iter().map(|&(first, last, _)| (last - first).saturating_add(1));
        count = count.saturating_mul(sizes.fold(0, u64::saturating_add));
        longest += text.len() + ranges.iter().map(|&(.., width)| width).max().unwrap_or(0);
        parts.push((text, ranges));
        rest = after;
    }
    if count > limit as u64 {
        return Err(InputError::TooManyHosts);
    } else if longest + rest.len() > MAX_NAME_BYTES {
        return Err(InputError::HostName(pattern.chars().take(MAX_NAME_BYTES).collect()));
    }
    let mut names = vec![String::new()];
    for (text, ranges) in parts {
        let endings = ranges.iter().flat_map(|&(first, last, width)| {
            (first..=last).map(move |number| format!("{text}{number:0width$}"))
        });
        let joined = |name: String| endings.clone().map(move |ending| format!("{name}{ending}"));
        names = names.into_iter().flat_map(joined).collect();
    }
    names.into_iter().map(|name| host_name(&(name + rest))).collect()
}

/// The first and last number of `01-64`, and the width that they are padded to.
fn numbers(range: &str) -> Option<(u64, u64, usize)> {
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let parsed = (first.trim().parse().ok()?, last.trim().parse().ok()?, first.trim().len());
    (parsed.0 <= parsed.1).then_some(parsed)
}

/// Reads a list of `[USER@]HOST[:SLOTS]`. A name alone has `bare_slots`; `:*` is all of them.
pub fn entries(list: &str, bare_slots: Option<u32>) -> Result<Vec<DeclaredNode>, InputError> {
    let mut entries = Vec::new();
    for item in items(list) {
        let (user, host) = match item.rsplit_once('@') {
            Some((user, host)) => (Some(user_name(user)?), host),
            None => (None, item),
        };
        let (pattern, slots) = match host.rsplit_once(':') {
            Some((pattern, slots)) if host.parse::<IpAddr>().is_err() && !host.ends_with(']') => {
                (pattern, slot_count("slots", slots)?)
            }
            _ => (host, bare_slots),
        };
        let names = expand_pattern(pattern, MAX_HOSTS - entries.len())?;
        let entry = |name| DeclaredNode { user: user.clone(), ..Host::new(name, slots).into() };
        entries.extend(names.into_iter().map(entry));
    }
    Ok(entries)
}

/// A number of slots, or `None` for as many as the node has.
pub(super) fn slot_count(key: &str, value: &str) -> Result<Option<u32>, InputError> {
    if value == "*" || value.eq_ignore_ascii_case("auto") {
        return Ok(None);
    }
    let bad =
        |_| InputError::Value { key: key.into(), value: value.into(), takes: "a whole number" };
    value.parse().map(Some).map_err(bad)
}

/// Writes `names` as a list that [`expand`] reads back in the same order.
pub fn compress<'a>(names: impl IntoIterator<Item = &'a NodeName>) -> String {
    let names: Vec<_> = names.into_iter().map(|name| Numbered::from(name.as_str())).collect();
    let mut list = String::new();
    for family in names.chunk_by(Numbered::is_like) {
        let Numbered { prefix, digits, suffix } = family[0];
        list += if list.is_empty() { "" } else { "," };
        if family.len() == 1 {
            list.extend([prefix, digits, suffix]);
            continue;
        }
        let runs = family.chunk_by(Numbered::precedes).map(|run| match run {
            [first, .., last] => format!("{}-{}", first.digits, last.digits),
            _ => run[0].digits.to_owned(),
        });
        let _ = write!(list, "{prefix}[{}]{suffix}", runs.collect::<Vec<_>>().join(","));
    }
    list
}

/// A name, split around its last number.
#[derive(Clone, Copy)]
struct Numbered<'a> {
    prefix: &'a str,
    digits: &'a str,
    suffix: &'a str,
}

impl<'a> From<&'a str> for Numbered<'a> {
    fn from(name: &'a str) -> Self {
        let through = name.trim_end_matches(|letter: char| !letter.is_ascii_digit());
        let prefix = through.trim_end_matches(|letter: char| letter.is_ascii_digit());
        Self { prefix, digits: &through[prefix.len()..], suffix: &name[through.len()..] }
    }
}

impl Numbered<'_> {
    fn number(&self) -> Option<u32> {
        self.digits
            .parse()
            .ok()
            .filter(|_| !self.prefix.contains(':') && !self.suffix.contains(':'))
    }

    fn is_like(&self, next: &Self) -> bool {
        (self.prefix, self.suffix) == (next.prefix, next.suffix)
            && self.number().and(next.number()).is_some()
    }

    fn precedes(&self, next: &Self) -> bool {
        let width = self.digits.len();
        self.number().is_some_and(|own| format!("{:0width$}", u64::from(own) + 1) == next.digits)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::placement::tests::seeded;

    fn expanded(list: &str) -> String {
        expand(list).unwrap().iter().map(NodeName::as_str).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn ranges_keep_their_padding_and_multiply() {
        assert_eq!(expanded("a,N[08-10,7]-ib"), "a n08-ib n09-ib n10-ib n7-ib");
        assert_eq!(expanded("r[1-2]n[9-10]"), "r1n9 r1n10 r2n9 r2n10");
        assert_eq!(compress(&expand("a,n[01-64,70].x,b7").unwrap()), "a,n[01-64,70].x,b7");
    }

    #[test]
    fn a_huge_range_is_refused_before_it_is_built() {
        for list in ["node[1-9999999999]", "a[1-9999]b[1-9999]", "n[0-18446744073709551615]"] {
            assert_eq!(expand(list), Err(InputError::TooManyHosts));
        }
    }

    #[test]
    fn a_name_can_be_neither_an_option_nor_shell_syntax() {
        for list in ["-oProxyCommand=x", "a;b", "$(a)", "-l@a", "n[2-1]", "n[1", "n]", "a:x", ":1"]
        {
            assert!(entries(list, None).is_err(), "{list}");
        }
    }

    #[test]
    fn an_ipv6_address_keeps_its_colons() {
        let hosts = entries("::1,[::1],me@[fd00::2]:4", Some(1)).unwrap();
        let hosts: Vec<_> = hosts.into_iter().map(|entry| entry.host).collect();
        let own = Host::new("::1", Some(1));
        assert_eq!(hosts, [own.clone(), own, Host::new("fd00::2", Some(4))]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_written_list_reads_back(names in prop::collection::vec("[ab]?[019]{1,3}x?", 0..20)) {
            let names: Vec<NodeName> = names.into_iter().map(NodeName::from).collect();
            prop_assert_eq!(expand(&compress(&names)).unwrap(), names);
        }
    }
}
