//! What a reader needs to know of a job: where its spools are, and what the log says of each.

use forte_statemachine::{Attempt, Job, JobId, RankSet, Step, Time};

use crate::output::{Gap, Origin};

/// Changes whenever the outline does, and is cheap enough to check after every entry.
pub(super) type Version = (Attempt, bool, usize, usize, bool);

#[derive(Clone, Debug, PartialEq)]
pub(in crate::output) struct Outline {
    pub spools: Vec<(Origin, Expected)>,
    pub children: Vec<JobId>,
    pub has_ended: bool,
}

/// What the log says of one spool.
#[derive(Clone, Debug, Default, PartialEq)]
pub(in crate::output) struct Expected {
    /// Its attempt has ended.
    pub over: bool,
    /// Its final size, if that is known.
    pub bytes: Option<u64>,
    /// The only ranks that wrote to it, if that is known.
    pub ranks: Option<RankSet>,
    /// The job went on after its attempt gave the node up.
    survived_loss: bool,
    /// The job ran until then with no need of the node, in later attempts.
    outlived_until: Option<Time>,
}

impl Outline {
    pub fn of(job: &Job) -> Self {
        let spools = job.output().map(|(attempt, node, output)| {
            let is_earlier = attempt < job.attempt;
            let ranks_stayed = !is_earlier && job.run.restarted.is_empty();
            let share = job.run.shares.get(node).filter(|_| ranks_stayed);
            let expected = Expected {
                over: is_earlier || job.ended.is_some(),
                bytes: output.bytes,
                ranks: share.map(|share| share.ranks.clone()),
                survived_loss: output.survived_loss,
                outlived_until: is_earlier.then(|| job.ended.unwrap_or(Time(u64::MAX))),
            };
            (Origin { job: job.id, attempt, node: node.clone() }, expected)
        });
        Self {
            spools: spools.collect(),
            children: job.children.clone(),
            has_ended: job.ended.is_some(),
        }
    }

    pub(super) fn version(job: &Job) -> Version {
        let launched = job.run.step >= Step::Launch;
        (job.attempt, launched, job.run.shares.len(), job.children.len(), job.ended.is_some())
    }
}

impl Expected {
    /// Whether a reader at `offset` has all that the spool will ever hold.
    pub fn is_reached(&self, offset: u64) -> bool {
        self.bytes.is_some_and(|bytes| offset >= bytes)
    }

    /// What a reader lacks who can get no further than `offset`. `told` is the node's reason for
    /// that, if it gave one, and `lost_since` says when the node was lost, if it is.
    pub fn gap(&self, offset: u64, told: Option<Gap>, lost_since: Option<Time>) -> Option<Gap> {
        let gap = match told {
            Some(Gap::Unreadable) => Gap::Unreadable,
            _ if self.is_reached(offset) => return None,
            Some(gap) => gap,
            // The node knows of no more, but the log does.
            None => self.bytes.map(|_| Gap::Expired)?,
        };
        let outlived = lost_since.is_some() && lost_since <= self.outlived_until;
        Some(if self.survived_loss || outlived { Gap::NodeLost } else { gap })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of_size(bytes: u64) -> Expected {
        Expected { over: true, bytes: Some(bytes), ..Expected::default() }
    }

    #[test]
    fn the_log_tells_output_that_is_gone_from_output_that_never_was() {
        assert_eq!(of_size(0).gap(0, Some(Gap::Unreachable), None), None);
        assert_eq!(of_size(9).gap(9, Some(Gap::CutShort), None), None);
        assert_eq!(of_size(9).gap(0, None, None), Some(Gap::Expired));
        assert_eq!(of_size(9).gap(5, Some(Gap::CutShort), None), Some(Gap::CutShort));
    }

    #[test]
    fn only_a_loss_that_came_before_the_jobs_end_was_survived() {
        let earlier = Expected { outlived_until: Some(Time(10)), ..of_size(9) };
        let gap = |lost: u64| earlier.gap(0, Some(Gap::Unreachable), Some(Time(lost)));
        assert_eq!((gap(10), gap(11)), (Some(Gap::NodeLost), Some(Gap::Unreachable)));
    }
}
