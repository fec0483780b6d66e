//! The replies to requests, so that a repeat is answered and never applied again.
//!
//! A dated request says how many had come before it was first sent. If none since then has been
//! forgotten, it is surely new; otherwise it is refused. A keyed request has no date, so its reply
//! is kept for a fixed time, and when there is no room, new ones are refused. A repeat is recognized
//! whichever kind its first try was.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Error, Rejection, limits, window::Window};

/// How a logged command is told from its repeats.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Guard {
    /// If it is dated: this many dated requests had been applied before it was first sent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub after: Option<u64>,
    /// Of what it asks, if its caller may repeat it.
    #[serde(default, rename = "sum", skip_serializing_if = "Option::is_none")]
    pub checksum: Option<u32>,
    /// The id and the checksum of the list of writes that it came in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub list: Option<(Uuid, u32)>,
}

impl Guard {
    /// Its list, which is remembered like a request of its own.
    pub fn of_list(self) -> Option<(Uuid, Self)> {
        let (list, checksum) = self.list?;
        Some((list, Self { after: self.after, checksum: Some(checksum), list: None }))
    }

    #[cfg(test)]
    pub fn dated(after: u64) -> Self {
        Self { after: Some(after), ..Self::default() }
    }

    #[cfg(test)]
    pub fn keyed(checksum: u32) -> Self {
        Self { checksum: Some(checksum), ..Self::default() }
    }
}

/// The total weight of the replies that are kept. It is part of what a log means.
#[derive(Clone, Copy)]
pub(crate) struct Capacity {
    pub dated: u64,
    pub keyed: u64,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Replies<T: Clone> {
    dated: Window<Checked<T>>,
    /// With the log's time when each was applied.
    keyed: Window<(u64, Checked<T>)>,
}

/// A request's checksum if it has one, and the reply.
type Checked<T> = (Option<u32>, T);

impl<T: Clone> Default for Replies<T> {
    fn default() -> Self {
        Self { dated: Window::default(), keyed: Window::default() }
    }
}

impl<T: Clone> Replies<T> {
    /// The date of a request that begins now.
    pub fn position(&self) -> u64 {
        self.dated.entered()
    }

    /// Calls `apply` for the reply and its weight, unless the request is a repeat or is refused.
    pub fn apply_once(
        &mut self,
        (request, guard): (Uuid, Guard),
        now: u64,
        capacity: Capacity,
        apply: impl FnOnce() -> (T, usize),
    ) {
        if self.find(request).is_some() {
            return;
        }
        if let Some(began) = guard.after {
            // A date in the future is of another log, such as the one that a backup replaced.
            if (self.dated.evicted()..=self.dated.entered()).contains(&began) {
                let (reply, weight) = apply();
                self.dated.insert(request, (guard.checksum, reply), weight, capacity.dated);
            }
        } else if self.make_room(now, capacity.keyed) {
            let (reply, weight) = apply();
            self.keyed.push(request, (now, (guard.checksum, reply)), weight);
        }
    }

    fn find(&self, request: Uuid) -> Option<&Checked<T>> {
        self.dated.get(request).or_else(|| self.keyed.get(request).map(|(_, checked)| checked))
    }

    fn make_room(&mut self, now: u64, capacity: u64) -> bool {
        let has_expired = |(at, ..): &(u64, Checked<T>)| {
            u128::from(now.saturating_sub(*at)) >= limits::KEYS_KEPT.as_millis()
        };
        while self.keyed.weight() >= capacity && self.keyed.oldest().is_some_and(has_expired) {
            self.keyed.evict_oldest();
        }
        self.keyed.weight() < capacity
    }

    /// The reply to a request that has been folded, or why it was refused.
    pub fn get(&self, request: Uuid, guard: Guard) -> Result<&T, Error> {
        match self.find(request) {
            Some((Some(first), _)) if Some(*first) != guard.checksum => {
                Err(Rejection::RequestReused.into())
            }
            Some((_, reply)) => Ok(reply),
            None if guard.after.is_some() => Err(Error::TooOld),
            None => Err(Error::TooManyKeys),
        }
    }

    /// Takes over a reply from version 1, where every request counted as keyed.
    pub fn adopt(&mut self, request: Uuid, now: u64, checksum: Option<u32>, reply: T) {
        self.keyed.push(request, (now, (checksum, reply)), 1);
    }

    /// A cheap copy that is good only for serializing.
    pub fn frozen(&self) -> Self {
        Self { dated: self.dated.frozen(), keyed: self.keyed.frozen() }
    }

    /// Makes deserialized replies usable.
    pub fn thaw(&mut self) {
        self.dated.thaw();
        self.keyed.thaw();
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    const SMALL: Capacity = Capacity { dated: 4, keyed: 4 };

    /// Whether the request was applied.
    fn send(replies: &mut Replies<u128>, id: u128, guard: Guard, now: u64) -> bool {
        let mut applied = false;
        replies.apply_once((Uuid::from_u128(id), guard), now, SMALL, || {
            applied = true;
            (id, 1)
        });
        applied
    }

    #[test]
    fn a_key_is_kept_for_its_time_whatever_the_load_and_new_keys_wait_for_room() {
        let (mut replies, kept) = (Replies::default(), limits::KEYS_KEPT.as_millis() as u64);
        for id in 0..4 {
            assert!(send(&mut replies, id, Guard::keyed(7), id as u64));
        }
        for id in 100..200 {
            let guard = Guard::dated(replies.position());
            assert!(send(&mut replies, id + 100, guard, kept - 1));
            assert!(!send(&mut replies, id, Guard::keyed(7), kept - 1));
        }
        let get = |id, checksum| replies.get(Uuid::from_u128(id), Guard::keyed(checksum));
        assert!(matches!(get(0, 7), Ok(0)));
        assert!(matches!(get(0, 8), Err(Error::Rejected(Rejection::RequestReused))));
        assert!(matches!(get(100, 7), Err(Error::TooManyKeys)));

        assert!(send(&mut replies, 100, Guard::keyed(7), kept));
        assert!(!send(&mut replies, 101, Guard::keyed(7), kept));
        // A key outlasts its time while its room is not needed.
        assert!(!send(&mut replies, 1, Guard::keyed(7), 1000 * kept));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(13), failure_persistence: None, ..Default::default()
        })]

        /// Each request is dated when it is first named, and then sent each time that it is named.
        #[test]
        fn a_dated_request_is_applied_at_most_once_and_refused_only_when_old(
            steps in vec(0..20_usize, 0..100),
        ) {
            let mut replies = Replies::default();
            let (mut dates, mut applied) = ([None; 20], [false; 20]);
            for id in steps {
                let Some(began) = dates[id] else {
                    dates[id] = Some(replies.position());
                    continue;
                };
                let is_young = replies.position() - began <= SMALL.dated;
                let applies = send(&mut replies, id as u128, Guard::dated(began), 0);
                prop_assert_eq!(applies, is_young && !applied[id]);
                applied[id] |= applies;
            }
        }
    }
}
