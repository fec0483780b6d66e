//! Naming the user's limit that is behind an error.

use std::io;

use rustix::{
    io::Errno,
    process::{Resource, getrlimit},
};

/// The limits that can be behind an error: the error, the resource, bash's flag and its unit.
const LIMITS: [(Errno, Resource, char, u64); 6] = [
    (Errno::MFILE, Resource::Nofile, 'n', 1),
    (Errno::FBIG, Resource::Fsize, 'f', 1024),
    (Errno::AGAIN, Resource::Nproc, 'u', 1),
    // A thread that gets no memory for its stack fails like one too many.
    (Errno::AGAIN, Resource::As, 'v', 1024),
    (Errno::NOMEM, Resource::As, 'v', 1024),
    (Errno::NOMEM, Resource::Data, 'd', 1024),
];

/// This process's soft limit on `resource`, as in "`ulimit -n` is 20", if it has one.
pub fn limit_text(resource: Resource) -> Option<String> {
    let (_, _, flag, unit) = LIMITS.iter().find(|limit| limit.1 == resource)?;
    Some(format!("`ulimit -{flag}` is {}", getrlimit(resource).current? / unit))
}

/// What to add to the text of `error`: each limit that may have caused it, or nothing.
pub fn limit_hint(error: &io::Error) -> String {
    let causes = LIMITS.iter().filter(|limit| Errno::from_io_error(error) == Some(limit.0));
    causes.filter_map(|limit| limit_text(limit.1)).map(|text| format!("; {text}")).collect()
}
