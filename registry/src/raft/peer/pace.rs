//! When to send a follower its next message.
//!
//! With small writes, a message costs far more than what it carries. So while writes follow each
//! other closely, two kinds that no writer waits for are held for a moment:
//!
//! - Bare news of a commit, which can ride on the next entries.
//! - Entries for a follower that the majority is committing without, which then go as one batch.
//!
//! Nothing is held on a quiet cluster, or from a follower whose own clients are waiting.

use std::time::Duration;

use futures_util::{Stream, StreamExt, stream::Fuse};
use openraft::raft::AppendEntriesRequest;
use tokio::time::{Instant, sleep, timeout};

use crate::raft::types::{LogId, Types};

/// How long news of a commit is held.
const LINGER: Duration = Duration::from_millis(1);

/// How long entries gather for a follower that trails.
const GATHER: Duration = Duration::from_millis(4);

/// After this many entries in close succession, another is expected. Each wrong guess costs one
/// [`LINGER`] and starts the count again, so few commits can be delayed.
const STREAK: u32 = 8;

type Append = AppendEntriesRequest<Types>;

pub struct Pace<S> {
    /// Its end may be met while a request is held, and then again.
    requests: Fuse<S>,
    streak: u32,
    is_trailing: bool,
}

/// A request to send.
pub struct Paced {
    pub request: Append,
    /// What a request that this one made redundant would have been answered with.
    pub absorbed: Option<Option<LogId>>,
}

impl<S: Stream<Item = Append> + Unpin> Pace<S> {
    pub fn new(requests: S) -> Self {
        Self { requests: requests.fuse(), streak: 0, is_trailing: false }
    }

    pub async fn next(&mut self, is_awaited: impl Fn() -> bool) -> Option<Paced> {
        if self.is_trailing && !is_awaited() {
            sleep(GATHER).await;
        }
        let idle_since = Instant::now();
        let (mut request, mut absorbed) = (self.requests.next().await?, None);
        if request.entries.is_empty() && self.streak >= STREAK && !is_awaited() {
            match timeout(LINGER, self.requests.next()).await {
                Ok(Some(next)) => {
                    absorbed = Some(std::mem::replace(&mut request, next).prev_log_id)
                }
                Ok(None) | Err(_) => self.streak = 0,
            }
        }
        let first = request.entries.first().map(|entry| entry.log_id);
        if first.is_some() {
            let is_close = idle_since.elapsed() < LINGER;
            self.streak = if is_close { self.streak.saturating_add(1) } else { 0 };
        }
        self.is_trailing = first.is_some() && first <= request.leader_commit;
        Some(Paced { request, absorbed })
    }
}

#[cfg(test)]
mod tests {
    use futures_util::{FutureExt, stream};
    use openraft::EntryPayload;

    use super::*;
    use crate::raft::{
        stored::{Ballot, Position},
        types::Entry,
    };

    fn at(index: u64) -> Option<LogId> {
        Some(Position { index, ..Position::default() }.into())
    }

    fn append(indexes: std::ops::Range<u64>, committed: u64) -> Append {
        let entry = |log_id| Entry { log_id, payload: EntryPayload::Blank };
        Append {
            vote: Ballot { term: 0, candidate: 0.into(), won: true }.into(),
            prev_log_id: at(indexes.start - 1),
            entries: indexes.filter_map(at).map(entry).collect(),
            leader_commit: at(committed),
        }
    }

    #[tokio::test]
    async fn news_of_a_commit_is_held_only_in_a_streak_and_if_the_follower_is_not_waiting() {
        for (streak, is_awaited, is_held) in
            [(STREAK, false, true), (STREAK, true, false), (STREAK - 1, false, false)]
        {
            let requests = stream::iter([append(5..5, 4), append(5..6, 4)]);
            let paced = Pace { streak, ..Pace::new(requests) }.next(|| is_awaited).await.unwrap();
            assert_eq!(paced.request.entries.len(), usize::from(is_held));
            assert_eq!(paced.absorbed, is_held.then_some(at(4)));
        }
    }

    #[tokio::test]
    async fn held_news_goes_out_when_no_entries_follow_and_ends_the_streak() {
        let requests = stream::iter([append(5..5, 4)]).chain(stream::pending());
        let mut pace = Pace { streak: STREAK, ..Pace::new(requests) };
        assert_eq!(pace.next(|| false).await.unwrap().request.leader_commit, at(4));
        assert_eq!(pace.streak, 0);
    }

    #[tokio::test]
    async fn a_stream_that_ends_while_news_is_held_is_not_polled_again() {
        // Like openraft's, this kind panics if it is.
        let requests = stream::unfold(Some(append(5..5, 4)), async |last| Some((last?, None)));
        let mut pace = Pace { streak: STREAK, ..Pace::new(Box::pin(requests)) };
        assert!(pace.next(|| false).await.is_some());
        assert!(pace.next(|| false).await.is_none());
    }

    #[tokio::test]
    async fn entries_that_a_commit_needs_are_never_held() {
        let mut pace =
            Pace::new(stream::iter((1..20).map(|next| append(next..next + 1, next - 1))));
        assert!((1..20).all(|_| pace.next(|| false).now_or_never().is_some()));
    }
}
