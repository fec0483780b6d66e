//! Reading a job's events back from JSON, with a gate's data left as it was written.
//!
//! To find an enum's `type`, serde first reads the whole object into a tree of its own. That
//! rounds numbers and fails on large ones, so an event that holds a user's JSON goes another way.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};
use serde_json::value::RawValue;
use uuid::Uuid;

use super::{Change, JobEvent};
use crate::{Attempt, GateData, GateName, JobId, RankSet, Time};

impl Serialize for Change {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // The derived function, which `remote = "Self"` has made an inherent one.
        Change::serialize(self, serializer)
    }
}

impl<'de> Deserialize<'de> for Change {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Box::<RawValue>::deserialize(deserializer)?;
        change_in(&json).map_err(D::Error::custom)
    }
}

impl<'de> Deserialize<'de> for JobEvent {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Subject {
            job: JobId,
            attempt: Attempt,
        }

        let json = Box::<RawValue>::deserialize(deserializer)?;
        let Subject { job, attempt } = Subject::deserialize(&*json).map_err(D::Error::custom)?;
        Ok(Self { change: change_in(&json).map_err(D::Error::custom)?, job, attempt })
    }
}

fn change_in(json: &RawValue) -> serde_json::Result<Change> {
    #[derive(Deserialize)]
    struct Typed<'a> {
        r#type: &'a str,
    }
    #[derive(Deserialize)]
    struct Arrived {
        gate: GateName,
        round: u32,
        ranks: RankSet,
        deadline: Option<Time>,
        #[serde(default, deserialize_with = "even_null")]
        data: Option<GateData>,
        request: Option<Uuid>,
    }

    if Typed::deserialize(json)?.r#type != "gate.arrived" {
        return Change::deserialize(json);
    }
    let Arrived { gate, round, ranks, deadline, data, request } = Arrived::deserialize(json)?;
    Ok(Change::Arrived { gate, round, ranks, deadline, data, request })
}

/// A rank that brought `null` has brought something.
fn even_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<GateData>, D::Error> {
    GateData::deserialize(deserializer).map(Some)
}
