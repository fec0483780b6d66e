//! Telling a mistake from a bare word in a filter.
//!
//! A mistyped number would be compared as text, so `!=` would pass every number and `<` none.

/// The longest ending that is taken for a unit, as in `10MiB`.
const UNIT_BYTES: usize = 3;

/// What to tell the user, if this operand, which is not JSON, was probably not meant as text.
pub fn doubt(word: &str) -> Option<&'static str> {
    if word.starts_with(['{', '[']) {
        return Some("no value has $serde_json::private::RawValue as an object's first field");
    }
    if joins_tests(word) {
        return Some("a filter makes one comparison; if this is text, put it in double quotes");
    }
    resembles_number(word).then_some(
        "write a number as JSON does, as in 10, 2.5 or 1e5 (in a URL, + is %2B); \
         if this is text, put it in double quotes",
    )
}

fn joins_tests(word: &str) -> bool {
    let is_conjunction = |part: &str| ["and", "or"].iter().any(|it| part.eq_ignore_ascii_case(it));
    word.contains(['=', '<', '>', '&', '|']) || word.split_whitespace().skip(1).any(is_conjunction)
}

fn resembles_number(word: &str) -> bool {
    if !word.starts_with(char::is_numeric) {
        // Such as `inf` and `NaN`.
        return word.parse::<f64>().is_ok();
    }
    let number = word.trim_end_matches(char::is_alphabetic);
    let has_only_signs_of_numbers = word.len() - number.len() <= UNIT_BYTES
        && number.chars().all(|sign| sign.is_numeric() || ".,;_'+-*/^%)eE".contains(sign));
    word.starts_with("0x")
        || word.contains(char::is_whitespace)
        || (has_only_signs_of_numbers && !is_address_version_or_date(number))
}

/// Three groups of digits or more, unless they are millions, as in `1.000.000`.
fn is_address_version_or_date(word: &str) -> bool {
    let groups: Vec<_> = word.split(['.', '-', '/']).collect();
    let is_digits = |group: &&str| !group.is_empty() && group.chars().all(char::is_numeric);
    let is_millions =
        matches!(groups[..], [_, middle, last] if middle.len() == 3 && last.len() == 3);
    groups.len() >= 3 && groups.iter().all(is_digits) && !is_millions
}
