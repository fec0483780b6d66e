//! What the nodes of a job that is typed on each of them agree on, with no clock or I/O.
//!
//! Each node has a [`Member`] record, which goes when its lease does, and all share one [`Round`].
//! Any node may work out the next round from what it sees. Only the first to write it succeeds, so
//! no node is special, and all have the same ranks and the same count of restarts.

use std::collections::BTreeMap;

use forte_registry::LeaseId;
use forte_statemachine::TorchPart;
use serde::{Deserialize, Serialize};

use crate::torchrun::options::Nodes;

/// What every node's command must say alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    pub nodes: Nodes,
    pub max_restarts: u32,
    /// Whether each node names its own rank.
    pub numbered: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Member {
    pub id: LeaseId,
    pub host: String,
    pub terms: Terms,
    pub node_rank: u32,
    pub workers: u32,
    /// Where rank 0 would listen, if this node had it in the next round.
    pub address: String,
    pub port: u16,
    /// The last round in which its workers have ended, and whether they succeeded.
    pub finished: Option<(u64, bool)>,
}

/// One attempt of the job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Round {
    pub number: u64,
    pub restarts: u32,
    /// In the order of their node ranks.
    pub seats: Vec<Seat>,
    pub master_addr: String,
    pub master_port: u16,
    pub end: Option<End>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Seat {
    pub id: LeaseId,
    pub host: String,
    pub workers: u32,
}

/// Why a round is over.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum End {
    Succeeded,
    Failed(String),
    /// Another round follows, and counts against the limit.
    Restarts(String),
    /// Another round follows, to take in this host.
    Grows(String),
}

impl Round {
    /// A member's place, if it has one.
    pub fn part_of(&self, member: &Member) -> Option<TorchPart> {
        let index = self.seats.iter().position(|seat| seat.id == member.id)?;
        let workers =
            |seats: &[Seat]| seats.iter().map(|seat| seat.workers).fold(0, u32::saturating_add);
        Some(TorchPart {
            rank_offset: workers(&self.seats[..index]),
            world_size: workers(&self.seats),
            node_rank: index as u32,
            nodes: self.seats.len() as u32,
            restarts: self.restarts,
            max_restarts: member.terms.max_restarts,
        })
    }
}

/// The records, as one node last saw them.
#[derive(Default)]
pub struct Meeting {
    /// In the order in which they came.
    pub members: BTreeMap<LeaseId, Member>,
    pub round: Option<Round>,
}

impl Meeting {
    /// The round, unless an earlier job of the same name left it behind.
    pub fn current(&self) -> Option<&Round> {
        let is_attended = |round: &&Round| round.seats.iter().any(|it| self.member(it).is_some());
        self.round.as_ref().filter(is_attended)
    }

    /// The round as it should now be written, if it should change.
    pub fn next(&self, terms: Terms, last_call_is_over: bool) -> Option<Round> {
        let Some(round) = self.current() else {
            let enough = if last_call_is_over { terms.nodes.min } else { terms.nodes.max };
            return self.form(terms, &[], enough, 0);
        };
        let all_have_stopped = (round.seats.iter())
            .all(|seat| self.member(seat).is_none() || self.outcome(round, seat).is_some());
        let restarts = match round.end {
            None => return Some(Round { end: Some(self.judge(round, terms)?), ..round.clone() }),
            Some(End::Restarts(_)) if all_have_stopped => round.restarts + 1,
            Some(End::Grows(_)) if all_have_stopped => round.restarts,
            Some(_) => return None,
        };
        self.form(terms, &round.seats, terms.nodes.min, restarts)
    }

    /// Who would be in the next round. Nodes keep their ranks, and newcomers fill the gaps.
    pub fn line_up(&self, terms: Terms, seats: &[Seat]) -> Vec<&Member> {
        let willing = self.members.values().filter(|member| member.terms == terms);
        if terms.numbered {
            // Of two that claim one rank, the later is a spare.
            let by_rank: BTreeMap<_, _> = willing.rev().map(|it| (it.node_rank, it)).collect();
            return by_rank.into_values().collect();
        }
        let mut newcomers = willing.filter(|it| seats.iter().all(|seat| seat.id != it.id));
        let mut line: Vec<_> = seats
            .iter()
            .filter_map(|seat| self.member(seat).or_else(|| newcomers.next()))
            .collect();
        line.extend(newcomers);
        line.truncate(terms.nodes.max as usize);
        line
    }

    fn member(&self, seat: &Seat) -> Option<&Member> {
        self.members.get(&seat.id)
    }

    /// Whether a seat's workers succeeded, once they have ended.
    fn outcome(&self, round: &Round, seat: &Seat) -> Option<bool> {
        let (number, succeeded) = self.member(seat)?.finished?;
        (number == round.number).then_some(succeeded)
    }

    fn judge(&self, round: &Round, terms: Terms) -> Option<End> {
        let trouble = round.seats.iter().enumerate().find_map(|(rank, seat)| {
            let what = match (self.member(seat), self.outcome(round, seat)) {
                (None, _) => "is gone",
                (_, Some(false)) => "had a worker fail",
                _ => return None,
            };
            Some(format!("node {rank} ({}) {what}", seat.host))
        });
        let done = round.seats.iter().filter(|seat| self.outcome(round, seat).is_some()).count();
        match trouble {
            Some(why) if round.restarts < terms.max_restarts => Some(End::Restarts(why)),
            Some(why) => Some(End::Failed(why)),
            None if done == round.seats.len() => Some(End::Succeeded),
            None if done > 0 => None,
            None => {
                let line = self.line_up(terms, &round.seats);
                line.get(round.seats.len()).map(|newcomer| End::Grows(newcomer.host.clone()))
            }
        }
    }

    fn form(&self, terms: Terms, seats: &[Seat], enough: u32, restarts: u32) -> Option<Round> {
        let line = self.line_up(terms, seats);
        let master = line.first().filter(|_| line.len() >= enough as usize)?;
        let seat = |it: &&Member| Seat { id: it.id, host: it.host.clone(), workers: it.workers };
        Some(Round {
            number: self.round.as_ref().map_or(0, |round| round.number + 1),
            restarts,
            seats: line.iter().map(seat).collect(),
            master_addr: master.address.clone(),
            master_port: master.port,
            end: None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TERMS: Terms =
        Terms { nodes: Nodes { min: 2, max: 3 }, max_restarts: 1, numbered: false };

    fn id(number: u64) -> LeaseId {
        number.to_string().parse().unwrap()
    }

    impl Meeting {
        fn of(numbers: &[u64]) -> Self {
            let mut meeting = Self::default();
            numbers.iter().for_each(|&number| meeting.join(number));
            meeting
        }

        fn join(&mut self, number: u64) {
            let member = Member {
                id: id(number),
                host: number.to_string(),
                terms: TERMS,
                node_rank: 0,
                workers: 2,
                address: "::1".into(),
                port: 1,
                finished: None,
            };
            self.members.insert(member.id, member);
        }

        fn stop_all(&mut self) {
            let number = self.round.as_ref().unwrap().number;
            self.members.values_mut().for_each(|member| member.finished = Some((number, false)));
        }

        /// Takes the next step, and gives the hosts, the restarts and the end.
        fn step(&mut self) -> (String, u32, Option<End>) {
            let round = self.next(TERMS, true).unwrap();
            let Round { seats, restarts, end, .. } = self.round.insert(round).clone();
            (seats.into_iter().map(|seat| seat.host).collect(), restarts, end)
        }
    }

    #[test]
    fn a_spare_takes_a_lost_nodes_rank_once_all_have_stopped() {
        let mut meeting = Meeting::of(&[1, 2, 3, 4]);
        assert_eq!(meeting.step(), ("123".into(), 0, None));
        assert_eq!(meeting.next(TERMS, true), None);
        meeting.members.remove(&id(1));
        assert_eq!(meeting.step().2, Some(End::Restarts("node 0 (1) is gone".into())));
        assert_eq!(meeting.next(TERMS, true), None);
        meeting.stop_all();
        assert_eq!(meeting.step(), ("423".into(), 1, None));
        meeting.stop_all();
        assert!(matches!(meeting.step().2, Some(End::Failed(_))));
    }

    #[test]
    fn a_latecomer_is_taken_in_at_no_cost() {
        let mut meeting = Meeting::of(&[1, 2]);
        assert_eq!(meeting.next(TERMS, false), None);
        meeting.step();
        meeting.join(3);
        assert_eq!(meeting.step().2, Some(End::Grows("3".into())));
        meeting.stop_all();
        assert_eq!(meeting.step(), ("123".into(), 0, None));
    }

    #[test]
    fn a_round_that_an_earlier_job_left_behind_counts_for_nothing() {
        let mut earlier = Meeting::of(&[1, 2]);
        earlier.step();
        let round = earlier.round.map(|round| Round { restarts: 1, ..round });
        let mut meeting = Meeting { round, ..Meeting::of(&[5, 6]) };
        assert_eq!(meeting.step(), ("56".into(), 0, None));
    }
}
