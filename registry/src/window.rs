//! A queue of replies that can be searched by request id.

use std::collections::HashMap;

use imbl::Vector;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// The latest replies, up to a total weight. The oldest leave first, alike on every server.
#[derive(Serialize, Deserialize)]
pub(crate) struct Window<T: Clone> {
    replies: Vector<(Uuid, u32, T)>,
    /// How many replies have left.
    evicted: u64,
    weight: u64,
    /// Each reply's number among all that ever entered. Never iterated.
    #[serde(skip)]
    numbers: HashMap<Uuid, u64>,
}

impl<T: Clone> Default for Window<T> {
    fn default() -> Self {
        Self { replies: Vector::new(), evicted: 0, weight: 0, numbers: HashMap::new() }
    }
}

impl<T: Clone> Window<T> {
    pub fn get(&self, request: Uuid) -> Option<&T> {
        let index = self.numbers.get(&request)? - self.evicted;
        self.replies.get(index as usize).map(|(_, _, reply)| reply)
    }

    /// Adds a reply, and evicts the oldest until the weight is within `capacity`.
    pub fn insert(&mut self, request: Uuid, reply: T, weight: usize, capacity: u64) {
        self.push(request, reply, weight);
        while self.weight > capacity && self.evict_oldest().is_some() {}
    }

    pub fn push(&mut self, request: Uuid, reply: T, weight: usize) {
        self.numbers.insert(request, self.entered());
        self.replies.push_back((request, weight as u32, reply));
        self.weight += weight as u64;
    }

    pub fn oldest(&self) -> Option<&T> {
        self.replies.front().map(|(_, _, reply)| reply)
    }

    pub fn evict_oldest(&mut self) -> Option<(Uuid, T)> {
        let (request, weight, reply) = self.replies.pop_front()?;
        self.numbers.remove(&request);
        self.weight -= u64::from(weight);
        self.evicted += 1;
        Some((request, reply))
    }

    pub fn weight(&self) -> u64 {
        self.weight
    }

    /// How many replies have left.
    pub fn evicted(&self) -> u64 {
        self.evicted
    }

    /// How many replies have ever entered.
    pub fn entered(&self) -> u64 {
        self.evicted + self.replies.len() as u64
    }

    /// A cheap copy that is good only for serializing.
    pub fn frozen(&self) -> Self {
        Self { replies: self.replies.clone(), numbers: HashMap::new(), ..*self }
    }

    /// Makes a deserialized window usable.
    pub fn thaw(&mut self) {
        self.numbers =
            self.replies.iter().map(|(request, ..)| *request).zip(self.evicted..).collect();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_replies_leave_first_and_the_rest_survive_a_snapshot() {
        let mut window = Window::default();
        for n in 0..10 {
            window.insert(Uuid::from_u128(n), n as u8, 2, 7);
        }
        let stored = rmp_serde::to_vec_named(&window.frozen()).unwrap();
        let mut restored: Window<u8> = rmp_serde::from_slice(&stored).unwrap();
        restored.thaw();

        for window in [window, restored] {
            let kept: Vec<_> = (0..10).filter_map(|n| window.get(Uuid::from_u128(n))).collect();
            assert_eq!(kept, [&7, &8, &9]);
        }
    }
}
