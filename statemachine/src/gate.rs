//! Gates: sets of ranks that have arrived, per name and round.

mod data;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    fmt,
    str::FromStr,
};

use imbl::OrdSet;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;

pub use self::data::GateData;
use crate::{Rank, RankSet, Time};

const MAX_NAME_BYTES: usize = 256;

/// A gate's name. The built-in ones sort in the order in which a job meets them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum GateName {
    /// The rank is placed.
    Mapped,
    /// It is executing.
    Launched,
    /// It has connected to PMI or PMIx.
    Initialized,
    /// It has entered this barrier of its MPI library, counted from 1.
    Fence(u32),
    /// It waits at a gate of the user's own.
    User(String),
    /// It has finalized.
    Finalized,
    /// It has exited for good, and its output is drained.
    Terminated,
}

/// Text that cannot name a gate.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a gate's name is 1 to {MAX_NAME_BYTES} bytes of text without control characters")]
pub struct ParseGateError;

impl GateName {
    /// Whether anything waits for this gate to open.
    pub(crate) fn can_be_held(&self) -> bool {
        matches!(self, Self::Mapped | Self::Fence(_) | Self::User(_))
    }
}

impl FromStr for GateName {
    type Err = ParseGateError;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains(char::is_control) {
            return Err(ParseGateError);
        }
        let fence = name.strip_prefix("fence.").and_then(|number| number.parse().ok());
        let built_in =
            [Self::Mapped, Self::Launched, Self::Initialized, Self::Finalized, Self::Terminated];
        let mut known = fence.map(Self::Fence).into_iter().chain(built_in);
        Ok(known.find(|gate| gate.to_string() == name).unwrap_or_else(|| Self::User(name.into())))
    }
}

impl fmt::Display for GateName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mapped => f.pad("mapped"),
            Self::Launched => f.pad("launched"),
            Self::Initialized => f.pad("initialized"),
            Self::Fence(number) => write!(f, "fence.{number}"),
            Self::User(name) => f.pad(name),
            Self::Finalized => f.pad("finalized"),
            Self::Terminated => f.pad("terminated"),
        }
    }
}

impl From<GateName> for String {
    fn from(name: GateName) -> Self {
        name.to_string()
    }
}

impl TryFrom<String> for GateName {
    type Error = ParseGateError;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        name.parse()
    }
}

impl utoipa::PartialSchema for GateName {
    fn schema() -> utoipa::openapi::RefOr<utoipa::openapi::Schema> {
        String::schema()
    }
}

impl ToSchema for GateName {}

/// Where a round stands. It leaves `waiting` once, for good.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum GateState {
    /// Ranks are missing, or the gate is held.
    Waiting,
    /// Every rank has arrived.
    Open,
    /// It can no longer open.
    Failed,
}

/// Why a round failed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct GateFailure {
    /// The ranks that had not arrived.
    pub missing: RankSet,
    /// Its deadline passed. Otherwise a missing rank has exited, or the attempt is over.
    pub timed_out: bool,
}

/// One passage of all ranks through a gate.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Round {
    /// Counts from 0.
    pub number: u32,
    /// Where it stands.
    pub state: GateState,
    /// The ranks that have entered it, even after it failed.
    pub arrived: RankSet,
    /// When it began.
    pub since: Time,
    /// When it opened or failed.
    pub settled: Option<Time>,
    /// The earliest deadline that an arriving rank gave.
    pub deadline: Option<Time>,
    /// What ranks brought, in order of arrival.
    pub data: Vec<(Rank, GateData)>,
    /// The requests by which ranks arrived, so that a repeat of one finds this round.
    #[serde(default, skip_serializing_if = "OrdSet::is_empty")]
    pub requests: OrdSet<Uuid>,
    /// Why it failed.
    pub failure: Option<GateFailure>,
}

impl Round {
    /// The ranks of a job of this size that it waits for, or failed without.
    pub fn missing(&self, size: u32) -> RankSet {
        match &self.failure {
            Some(failure) => failure.missing.clone(),
            None => RankSet::from(0..size).difference(&self.arrived),
        }
    }
}

/// A gate's recent rounds. Built-in gates have one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Gate {
    rounds: VecDeque<Round>,
}

impl Gate {
    /// The round worth showing: the oldest that waits, or else the newest.
    pub fn current(&self) -> Option<&Round> {
        self.rounds.iter().find(|round| round.state == GateState::Waiting).or(self.rounds.back())
    }

    /// A round, until every rank has entered the one after it.
    pub fn round(&self, number: u32) -> Option<&Round> {
        self.rounds.iter().find(|round| round.number == number)
    }

    /// The round that a request has entered, for as long as that round is kept.
    pub fn round_entered_by(&self, request: Uuid) -> Option<&Round> {
        self.rounds.iter().find(|round| round.requests.contains(&request))
    }

    /// The round that this rank enters if it arrives now.
    pub(crate) fn next_round_of(&self, rank: Rank) -> u32 {
        match self.rounds.iter().find(|round| !round.arrived.contains(rank)) {
            Some(round) => round.number,
            None => self.rounds.back().map_or(0, |round| round.number.saturating_add(1)),
        }
    }

    /// The rounds that are still kept, oldest first.
    pub fn rounds(&self) -> impl ExactSizeIterator<Item = &Round> {
        self.rounds.iter()
    }
}

/// All gates of one attempt.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Gates {
    gates: BTreeMap<GateName, Gate>,
    /// So that work per fact does not grow with the gates that a job has already passed.
    waiting: BTreeSet<(GateName, u32)>,
}

impl Gates {
    /// Every gate that exists, in the order of [`GateName`].
    pub fn iter(&self) -> impl Iterator<Item = (&GateName, &Gate)> {
        self.gates.iter()
    }

    /// One gate.
    pub fn get(&self, name: &GateName) -> Option<&Gate> {
        self.gates.get(name)
    }

    /// The rounds that have neither opened nor failed.
    pub fn waiting(&self) -> impl Iterator<Item = (&GateName, &Round)> {
        self.waiting.iter().filter_map(|(name, round)| Some((name, self.get(name)?.round(*round)?)))
    }

    /// The state of a gate's current round.
    pub fn state(&self, name: &GateName) -> Option<GateState> {
        Some(self.get(name)?.current()?.state)
    }

    /// The ranks that have arrived at a gate's current round.
    pub fn arrived(&self, name: &GateName) -> Option<&RankSet> {
        Some(&self.get(name)?.current()?.arrived)
    }

    /// Those of `ranks` that have not arrived at a gate's current round.
    pub(crate) fn yet_to_arrive(&self, name: &GateName, ranks: &RankSet) -> RankSet {
        self.arrived(name).map_or_else(|| ranks.clone(), |arrived| ranks.difference(arrived))
    }

    /// The number of the last fence that has opened.
    pub fn fences_open(&self) -> u32 {
        let fences = self.gates.range(GateName::Fence(0)..=GateName::Fence(u32::MAX));
        let open = fences.rev().find_map(|(name, gate)| match (name, gate.current()?.state) {
            (GateName::Fence(number), GateState::Open) => Some(*number),
            _ => None,
        });
        open.unwrap_or(0)
    }

    pub(crate) fn len(&self) -> usize {
        self.gates.len()
    }

    /// A round, which begins now if it has not yet.
    pub(crate) fn enter(&mut self, name: &GateName, number: u32, now: Time) -> Option<&mut Round> {
        let rounds = &mut self.gates.entry(name.clone()).or_default().rounds;
        if rounds.back().is_none_or(|last| last.number < number) {
            self.waiting.insert((name.clone(), number));
            rounds.push_back(Round {
                number,
                state: GateState::Waiting,
                arrived: RankSet::default(),
                since: now,
                settled: None,
                deadline: None,
                data: Vec::new(),
                requests: OrdSet::new(),
                failure: None,
            });
        }
        rounds.iter_mut().find(|round| round.number == number)
    }

    /// Opens a round, or fails it.
    pub(crate) fn settle(
        &mut self,
        name: &GateName,
        number: u32,
        now: Time,
        failure: Option<GateFailure>,
    ) {
        if let Some(round) = self.enter(name, number, now) {
            round.state = if failure.is_some() { GateState::Failed } else { GateState::Open };
            round.settled = Some(now);
            round.failure = failure;
        }
        self.waiting.remove(&(name.clone(), number));
    }

    /// Forgets the rounds that all `size` ranks have left behind.
    pub(crate) fn prune(&mut self, name: &GateName, size: u32) {
        let Some(Gate { rounds }) = self.gates.get_mut(name) else { return };
        while rounds.front().is_some_and(|first| first.settled.is_some())
            && rounds.get(1).is_some_and(|next| next.arrived.len() == size)
        {
            rounds.pop_front();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_means_one_gate_and_is_written_back_unchanged() {
        for name in ["mapped", "fence.2", "fence.02", "fence.+2", "fence.x", "step 1/é"] {
            assert_eq!(name.parse::<GateName>().unwrap().to_string(), name);
        }
        assert_eq!("fence.2".parse(), Ok(GateName::Fence(2)));
        assert_eq!("a\nb".parse::<GateName>(), Err(ParseGateError));
    }
}
