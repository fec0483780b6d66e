//! Resource limits: the submitter's are for ranks, and Forte's own processes take the hard ones.

use std::{os::unix::process::CommandExt, process::Command, sync::LazyLock};

use forte_statemachine::{LimitKind, SoftLimits};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Stands for no limit wherever limits are compared.
const UNLIMITED: u64 = u64::MAX;

struct Entry {
    limit: LimitKind,
    resource: Resource,
    /// What it limits, and in which unit.
    words: &'static str,
    /// A node that allows this much has plenty. Some defaults follow a machine's memory or its
    /// distribution, so they differ between nodes in ways that no program notices.
    plenty: u64,
}

const fn entry(limit: LimitKind, resource: Resource, words: &'static str, plenty: u64) -> Entry {
    Entry { limit, resource, words, plenty }
}

#[rustfmt::skip]
const TABLE: [Entry; 16] = [
    entry(LimitKind::As, Resource::As, "bytes of virtual memory (ulimit -v)", UNLIMITED),
    entry(LimitKind::Core, Resource::Core, "bytes of a core file (ulimit -c)", UNLIMITED),
    entry(LimitKind::Cpu, Resource::Cpu, "seconds of CPU time (ulimit -t)", UNLIMITED),
    entry(LimitKind::Data, Resource::Data, "bytes of data (ulimit -d)", UNLIMITED),
    entry(LimitKind::Fsize, Resource::Fsize, "bytes of a file (ulimit -f)", UNLIMITED),
    // Linux enforces neither this one nor the one on resident memory.
    entry(LimitKind::Locks, Resource::Locks, "file locks (ulimit -x)", 0),
    entry(LimitKind::Memlock, Resource::Memlock, "bytes of locked memory (ulimit -l)", UNLIMITED),
    entry(LimitKind::Msgqueue, Resource::Msgqueue, "bytes of message queues (ulimit -q)", UNLIMITED),
    entry(LimitKind::Nice, Resource::Nice, "scheduling priority (ulimit -e)", UNLIMITED),
    entry(LimitKind::Nofile, Resource::Nofile, "open files (ulimit -n)", 1 << 16),
    entry(LimitKind::Nproc, Resource::Nproc, "processes (ulimit -u)", 1 << 12),
    entry(LimitKind::Rss, Resource::Rss, "bytes of resident memory (ulimit -m)", 0),
    entry(LimitKind::Rtprio, Resource::Rtprio, "real-time priority (ulimit -r)", UNLIMITED),
    entry(LimitKind::Rttime, Resource::Rttime, "microseconds of real time (ulimit -R)", UNLIMITED),
    entry(LimitKind::Sigpending, Resource::Sigpending, "pending signals (ulimit -i)", 1 << 12),
    entry(LimitKind::Stack, Resource::Stack, "bytes of stack (ulimit -s)", UNLIMITED),
];

/// Those that could end or starve one of Forte's own processes. Open files are not among them:
/// ssh and srun would inherit that limit, and some programs close every descriptor up to it.
const LIFTED: [Resource; 5] =
    [Resource::As, Resource::Cpu, Resource::Data, Resource::Fsize, Resource::Nproc];

/// The limits that this process was started with. A fork of it has the same record.
static ORIGINAL: LazyLock<[Rlimit; 16]> =
    LazyLock::new(|| TABLE.map(|entry| getrlimit(entry.resource)));

/// The soft limits that this process was started with.
pub fn soft_limits() -> SoftLimits {
    TABLE.iter().zip(&*ORIGINAL).map(|(entry, own)| (entry.limit, own.current)).collect()
}

/// Frees this process from soft limits that were meant for the user's programs.
pub fn lift_limits() {
    for (entry, own) in TABLE.iter().zip(&*ORIGINAL) {
        if LIFTED.contains(&entry.resource) && own.current != own.maximum {
            // If this is refused, the process goes on within the limit that it has.
            let _ = setrlimit(entry.resource, Rlimit { current: own.maximum, ..*own });
        }
    }
}

/// Has another process of Forte's start with the limits that this one started with. It would
/// otherwise take the lifted ones for the user's, and give those to ranks.
#[allow(unsafe_code, reason = "the standard library has no other way to set a child's limits")]
pub fn pass_on_limits(command: &mut Command) -> &mut Command {
    let changes = RankLimits::on_this_node(&SoftLimits::default()).changes;
    // SAFETY: between fork and exec the closure only makes system calls, and allocates nothing.
    unsafe {
        command.pre_exec(move || {
            Ok(changes.iter().try_for_each(|&(resource, limit)| setrlimit(resource, limit))?)
        })
    }
}

/// A job's limits on this node.
#[derive(Debug, Default, PartialEq)]
pub struct RankLimits {
    /// What a child of this process must set.
    pub changes: Vec<(Resource, Rlimit)>,
    /// A sentence for each limit that is noticeably lower than was asked.
    pub shortfalls: Vec<String>,
}

impl RankLimits {
    /// The `wanted` limits, and otherwise those that this process was started with.
    pub fn on_this_node(wanted: &SoftLimits) -> Self {
        Self::within(wanted, &ORIGINAL)
    }

    fn within(wanted: &SoftLimits, node: &[Rlimit; 16]) -> Self {
        let mut limits = Self::default();
        for (entry, own) in TABLE.iter().zip(node) {
            let (soft, hard) = (own.current.unwrap_or(UNLIMITED), own.maximum.unwrap_or(UNLIMITED));
            let mut asked = wanted.get(&entry.limit).map_or(soft, |it| it.unwrap_or(UNLIMITED));
            // Sites lift this limit on compute nodes because their fabric needs it. A login node's
            // low one would break every job.
            if entry.limit == LimitKind::Memlock && soft == UNLIMITED {
                asked = UNLIMITED;
            }
            let given = asked.min(hard);
            if given < asked.min(entry.plenty) {
                let asked = if asked == UNLIMITED { "unlimited".into() } else { asked.to_string() };
                let words = entry.words;
                limits.shortfalls.push(format!("the hard limit on {words} is {hard}, not {asked}"));
            }
            let was_raised = LIFTED.contains(&entry.resource) || entry.limit == LimitKind::Nofile;
            if given != soft || was_raised && soft != hard {
                let current = Some(given).filter(|&given| given != UNLIMITED);
                limits.changes.push((entry.resource, Rlimit { current, ..*own }));
            }
        }
        limits
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What ranks get of one limit, on a node that has no other, and whether that is said.
    fn given(limit: LimitKind, wanted: Option<u64>, node: [Option<u64>; 2]) -> (Option<u64>, bool) {
        let node_limits = TABLE.map(|entry| match entry.limit == limit {
            true => Rlimit { current: node[0], maximum: node[1] },
            false => Rlimit { current: None, maximum: None },
        });
        let limits = RankLimits::within(&[(limit, wanted)].into(), &node_limits);
        assert!(limits.changes.iter().all(|(_, set)| set.maximum == node[1]));
        let soft = limits.changes.first().map_or(node[0], |(_, set)| set.current);
        (soft, !limits.shortfalls.is_empty())
    }

    #[test]
    fn a_limit_is_cut_to_the_hard_one_and_that_is_said_where_it_matters() {
        assert_eq!(given(LimitKind::Stack, None, [Some(8), None]), (None, false));
        assert_eq!(given(LimitKind::Stack, Some(4), [Some(8), Some(16)]), (Some(4), false));
        assert_eq!(given(LimitKind::Stack, None, [Some(8), Some(16)]), (Some(16), true));
        assert_eq!(given(LimitKind::Nproc, None, [Some(8), Some(16)]), (Some(16), true));
        assert_eq!(given(LimitKind::Nproc, None, [Some(8), Some(63_000)]), (Some(63_000), false));
    }

    #[test]
    fn a_node_that_locks_any_amount_of_memory_keeps_that() {
        assert_eq!(given(LimitKind::Memlock, Some(64), [None, None]), (None, false));
        assert_eq!(given(LimitKind::Memlock, Some(64), [Some(128), None]), (Some(64), false));
    }
}
