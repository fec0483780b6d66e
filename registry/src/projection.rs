//! The one seam between the registry and whatever else folds its log.

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Header, Seq, Version, store::Store};

/// State that is folded from the log beside the registry's keys, in the same sequence.
///
/// The fold must be deterministic and must not panic. `Clone` must be cheap: a snapshot clones
/// the state, and serializes the clone off the apply path.
pub trait Projection:
    Clone + Default + Serialize + DeserializeOwned + Send + Sync + 'static
{
    /// What is proposed. It is logged as MessagePack with named fields.
    type Fact: Serialize + DeserializeOwned + Send + 'static;
    /// What the proposer learns. It is remembered to answer retries, so keep it small.
    type Reply: Clone + Serialize + DeserializeOwned + Send + Sync + 'static;

    /// Folds one fact.
    fn apply(&mut self, fact: Self::Fact, cx: &mut Apply<'_>) -> Self::Reply;

    /// Whether this caller may still write keys, triggers and leases.
    fn admits(&self, caller: &Caller) -> bool;

    /// Whether a job's gate has opened already, so that a trigger defined late still fires.
    fn has_opened(&self, _job: u64, _gate: &str) -> bool {
        false
    }
}

/// The attempt of a job in whose name a write is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Caller {
    /// The job.
    pub job: u64,
    /// Its attempt.
    pub attempt: u32,
}

/// What a projection may do while it folds a fact.
pub struct Apply<'a>(pub(crate) &'a mut Store);

impl Apply<'_> {
    /// Milliseconds since the epoch, as stamped by the proposer. It never goes backwards.
    pub fn time(&self) -> u64 {
        self.0.journal.position.time
    }

    /// The cluster version in force. The fact must be folded by the rules of that version.
    pub fn version(&self) -> Version {
        self.0.version()
    }

    /// Emits an event, whose JSON is `seq`, `time` and then the fields of `body`.
    ///
    /// A `gate.opened` event fires the triggers that wait for it, whose events follow at once.
    pub fn emit(&mut self, header: Header<'_>, body: &impl Serialize) -> Seq {
        let seq = self.0.journal.emit(header, body);
        if let Header { kind: "gate.opened", name: Some(gate), job, .. } = header {
            self.0.gate_opened(job, gate);
        }
        seq
    }

    /// Removes a segment's keys, triggers and leases.
    pub fn drop_segment(&mut self, segment: &str) {
        self.0.drop_segment(segment);
    }
}
