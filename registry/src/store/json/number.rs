//! JSON numbers of any size and precision, compared exactly.

use std::{cmp::Ordering, iter};

/// A number as `0.DIGITS` times ten to the power of `exponent + shift`.
struct Decimal<'a> {
    /// -1, 0 or 1.
    sign: i8,
    /// With no zero at either end.
    digits: Vec<u8>,
    /// As written, since it too may have any number of digits.
    exponent: &'a str,
    shift: i128,
}

impl<'a> Decimal<'a> {
    fn of(text: &'a str) -> Self {
        let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, ""));
        let unsigned = mantissa.trim_start_matches('-');
        let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
        let all = whole.bytes().chain(fraction.bytes());
        let mut digits: Vec<u8> = all.skip_while(|digit| *digit == b'0').collect();
        let shift = digits.len() as i128 - fraction.len() as i128;
        while digits.pop_if(|digit| *digit == b'0').is_some() {}
        let sign = match mantissa.starts_with('-') {
            _ if digits.is_empty() => 0,
            true => -1,
            false => 1,
        };
        Self { sign, digits, exponent, shift }
    }
}

/// Whether a valid JSON text is a number.
pub fn is_number(json: &str) -> bool {
    json.starts_with(|first: char| first == '-' || first.is_ascii_digit())
}

/// Compares two valid JSON numbers.
pub fn compare(left: &str, right: &str) -> Ordering {
    let (left, right) = (Decimal::of(left), Decimal::of(right));
    if left.sign != right.sign || left.sign == 0 {
        return left.sign.cmp(&right.sign);
    }
    let powers = difference(left.exponent, right.exponent) + left.shift - right.shift;
    let by_size = powers.cmp(&0).then_with(|| left.digits.cmp(&right.digits));
    if left.sign < 0 { by_size.reverse() } else { by_size }
}

/// `left - right` for whole numbers of any length, cut off far beyond what a shift can make up.
fn difference(left: &str, right: &str) -> i128 {
    const FAR: i128 = 1 << 100;
    let width = left.len().max(right.len());
    let columns = signed_digits(left, width).zip(signed_digits(right, width));
    columns.fold(0, |sum, (left, right)| (sum * 10 + left - right).clamp(-FAR, FAR))
}

/// `width` digits, most significant first, each with the number's sign.
fn signed_digits(number: &str, width: usize) -> impl Iterator<Item = i128> {
    let sign = if number.starts_with('-') { -1 } else { 1 };
    let digits = number.trim_start_matches(['-', '+']).bytes();
    let padded = iter::repeat_n(b'0', width - digits.len()).chain(digits);
    padded.map(move |digit| sign * (i128::from(digit) - i128::from(b'0')))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_ordered_by_their_exact_value_however_they_are_spelt() {
        let huge = "9".repeat(50);
        let beyond = format!("1{}", "0".repeat(50));
        let ascending = [
            format!("-1e{huge}"),
            "-1e999".into(),
            "-1.10 -1.1 -11e-1".into(),
            "-1e-999".into(),
            "0 -0 0.000 0e77 -0.0E-5".into(),
            format!("1e-{beyond} 0.1e-{huge}"),
            "1e-999".into(),
            "0.1 1e-1 0.0010e+2".into(),
            "0.10000000000000000001".into(),
            "100 1e2 1E+02 100.0 0.1e3".into(),
            "9007199254740992.0".into(),
            "9007199254740993".into(),
            "123456789012345678901234567890".into(),
            "123456789012345678901234567891".into(),
            "12e4567 1.2e4568".into(),
            format!("9e{huge}"),
            format!("10e{huge} 1e{beyond}"),
        ];
        let ranked = || {
            let groups = ascending.iter().enumerate();
            groups.flat_map(|(rank, equals)| equals.split(' ').map(move |number| (rank, number)))
        };
        for (left_rank, left) in ranked() {
            for (right_rank, right) in ranked() {
                assert_eq!(compare(left, right), left_rank.cmp(&right_rank), "{left} and {right}");
            }
        }
    }
}
