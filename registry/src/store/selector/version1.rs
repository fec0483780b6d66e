//! How version 1 compared values. Its logs must replay as they were first folded.
//!
//! It rounded numbers to 64-bit floats, and passed no value that nested deeply or held a number
//! too large for one.

use std::cmp::Ordering;

use serde_json::{Number, Value};

use crate::Json;

/// Whether version 1 read this operand as JSON.
pub fn is_json(operand: &str) -> bool {
    serde_json::from_str::<Value>(operand).is_ok()
}

/// As [`Json::compare_part`], with the operand as it was typed.
pub fn compare_part(value: &Json, pointer: &str, operand: &str) -> Option<Option<Ordering>> {
    let operand = serde_json::from_str(operand).unwrap_or_else(|_| Value::from(operand));
    let tree: Value = serde_json::from_str(value.as_str()).ok()?;
    Some(match (tree.pointer(pointer)?, &operand) {
        (Value::Number(left), Value::Number(right)) => compare_numbers(left, right),
        (Value::String(left), Value::String(right)) => Some(left.cmp(right)),
        (left, right) => (left == right).then_some(Ordering::Equal),
    })
}

fn compare_numbers(left: &Number, right: &Number) -> Option<Ordering> {
    match (left.as_i128(), right.as_i128()) {
        (Some(left), Some(right)) => Some(left.cmp(&right)),
        _ => left.as_f64()?.partial_cmp(&right.as_f64()?),
    }
}
