//! Splitting a command line into programs, each with its options and arguments.

mod app_file;

use std::{
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::Path,
};

use forte_statemachine::placement::Lookalike;

pub use self::app_file::read_app_file;
use super::{
    UsageError,
    options::{self, Opt},
};

/// The words between two colons.
#[derive(Clone, Default)]
pub struct Segment {
    pub options: Vec<Given>,
    pub argv: Vec<OsString>,
}

/// One use of an option.
#[derive(Clone)]
pub struct Given {
    pub option: &'static Opt,
    /// How it was spelt, for messages.
    pub spelling: String,
    pub values: Vec<OsString>,
}

impl Segment {
    pub fn has(&self, name: &str) -> bool {
        self.options.iter().any(|given| given.option.is_named(name))
    }
}

pub fn split(args: &[OsString]) -> Result<Vec<Segment>, UsageError> {
    let (mut segments, mut segment) = (Vec::new(), Segment::default());
    let mut in_options = true;
    let mut args = args.iter();
    while let Some(arg) = args.next() {
        match arg.as_bytes() {
            b":" => {
                segments.push(std::mem::take(&mut segment));
                in_options = true;
            }
            b"--" if in_options => in_options = false,
            [b'-', _, ..] if in_options => segment.options.push(read_option(arg, &mut args)?),
            word => {
                let text = arg.to_str().filter(|_| in_options).unwrap_or_default();
                if text.chars().next().and_then(Lookalike::of).is_some() && !Path::new(arg).exists()
                {
                    refuse_lookalike(text)?;
                }
                in_options = false;
                segment.argv.push(OsStr::from_bytes(unescaped(word)).into());
            }
        }
    }
    segments.push(segment);
    Ok(segments)
}

/// Backslashes and then a colon lose one backslash, so that any argument can be written.
fn unescaped(word: &[u8]) -> &[u8] {
    match word {
        [b'\\', more @ .., b':'] if more.iter().all(|&byte| byte == b'\\') => &word[1..],
        _ => word,
    }
}

fn read_option(arg: &OsStr, rest: &mut std::slice::Iter<OsString>) -> Result<Given, UsageError> {
    let bytes = arg.as_bytes();
    let end = bytes.iter().position(|&byte| byte == b'=').unwrap_or(bytes.len());
    let mut spelling = String::from_utf8_lossy(&bytes[..end]).into_owned();
    let mut values =
        Vec::from_iter(bytes.get(end + 1..).map(|value| OsStr::from_bytes(value).into()));
    // As in -n4.
    let letters = spelling.trim_end_matches(|letter: char| letter.is_ascii_digit()).len();
    if letters < spelling.len() && ["-n", "-np", "-c", "-N"].contains(&&spelling[..letters]) {
        values.insert(0, spelling.split_off(letters).into());
    }
    let name = spelling.strip_prefix("--").unwrap_or(&spelling[1..]).replace('_', "-");
    let Some(option) = options::find(&name) else {
        refuse_lookalike(&spelling)?;
        return Err(UsageError::UnknownOption {
            nearest: options::nearest(&name),
            given: spelling,
        });
    };
    let wanted = option.values.split_whitespace().count();
    // Hydra also takes `-genv NAME=VALUE`.
    let is_assignment = |word: &OsString| word.as_bytes().contains(&b'=');
    while values.len() < wanted
        && !(option.values == options::NAME_AND_VALUE && values.iter().any(is_assignment))
    {
        let missing =
            || UsageError::MissingValue { option: spelling.clone(), values: option.values };
        values.push(rest.next().ok_or_else(missing)?.clone());
    }
    match values.get(wanted) {
        Some(extra) => {
            Err(UsageError::Value { option: spelling, cause: options::expected(extra, "expected") })
        }
        None => Ok(Given { option, spelling, values }),
    }
}

/// Refuses a word that was meant as an option, but was pasted from typeset text.
fn refuse_lookalike(word: &str) -> Result<(), UsageError> {
    let found = Lookalike::first_in(word);
    found.map_or(Ok(()), |found| Err(UsageError::Lookalike { word: word.into(), found }))
}
