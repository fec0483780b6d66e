//! What host lists, hostfiles and rankfiles have in common: lines, settings and errors.

use super::{Lookalike, PolicyError, hostlist::MAX_HOSTS};
use crate::{NodeName, Rank};

/// Why a host list, or one line of a file, cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each message explains its variant and fields")]
pub enum InputError {
    #[error("this is not plain text; save the file as UTF-8")]
    NotText,
    #[error(transparent)]
    Lookalike(#[from] Lookalike),
    #[error("{0:?} is not a host name or address; a name has letters, digits, '.', '-' and '_'")]
    HostName(String),
    #[error("{0:?} is not a user name")]
    UserName(String),
    #[error("{0:?} is not a range of hosts; write node[01-64] or node[1,3-5]")]
    Range(String),
    #[error("more than {MAX_HOSTS} hosts are named")]
    TooManyHosts,
    #[error("expected KEY=VALUE, such as slots=4, but found {0:?}; give each host its own line")]
    NotASetting(String),
    #[error(
        "{0:?} is not a setting; choose from slots, max_slots, user, port, alias, cpuset, gpus \
         and resource.NAME"
    )]
    UnknownSetting(String),
    #[error("{value:?} is not a value for {key}; it takes {takes}")]
    Value { key: String, value: String, takes: &'static str },
    #[error("{key} is given twice for {host}; keep one")]
    Redefined { key: &'static str, host: NodeName },
    #[error("{host} has {slots} slots, more than its max_slots of {max_slots}")]
    MaxBelowSlots { host: NodeName, slots: u32, max_slots: u32 },
    #[error("expected a line such as \"rank 0=node1 slot=0-1\"")]
    RankLine,
    #[error("rank {rank} was already placed on line {first_line}")]
    DuplicateRank { rank: Rank, first_line: usize },
    #[error(transparent)]
    Cores(#[from] PolicyError),
}

/// An [`InputError`], and the line that it is on, from 1.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {cause}")]
pub struct LineError {
    /// The line.
    pub line: usize,
    /// What is wrong with it.
    pub cause: InputError,
}

/// The lines of `text` with their numbers, however they end and with no byte-order mark.
pub fn numbered_lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let lines = text.lines().flat_map(|line| line.trim_end_matches('\r').split('\r'));
    (1..).zip(lines.map(|line| line.trim_start_matches('\u{feff}')))
}

/// Hands `read` each line that has more than a comment, and the line's number.
pub(super) fn each_line(
    text: &str,
    mut read: impl FnMut(&str, usize) -> Result<(), InputError>,
) -> Result<(), LineError> {
    if text.contains('\0') {
        return Err(LineError { line: 1, cause: InputError::NotText });
    }
    for (line, content) in numbered_lines(text) {
        let end = [content.find('#'), content.find("//")].into_iter().flatten().min();
        let content = content[..end.unwrap_or(content.len())].trim();
        if content.contains(char::REPLACEMENT_CHARACTER) {
            return Err(LineError { line, cause: InputError::NotText });
        }
        // Any kind of space parts words here, since no name can hold one.
        if let Some(lookalike) = content.split_whitespace().find_map(Lookalike::first_in) {
            return Err(LineError { line, cause: lookalike.into() });
        }
        if !content.is_empty() {
            read(content, line).map_err(|cause| LineError { line, cause })?;
        }
    }
    Ok(())
}

/// Removes the spaces around each of `marks`, so that `slots = 4` is one word.
pub(super) fn tightened(line: &str, marks: &[char]) -> String {
    let mut tight = String::with_capacity(line.len());
    for word in line.split_whitespace() {
        if !(tight.is_empty() || tight.ends_with(marks) || word.starts_with(marks)) {
            tight.push(' ');
        }
        tight.push_str(word);
    }
    tight
}
