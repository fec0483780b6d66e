//! The registry as a whole, over a toy projection.

mod history;
mod model;
mod promises;
mod version1;
mod versions;

use imbl::OrdSet;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{Apply, Caller, Header, Json, Key, Operation, Projection, Seq, Write};

/// Jobs that open, pass gates and close.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Jobs {
    open: OrdSet<u64>,
    passed: OrdSet<(u64, String)>,
}

#[derive(Serialize, Deserialize)]
enum Fact {
    Open(u64),
    Pass(u64, String),
    Close(u64),
    /// Can be written, but not read.
    #[serde(skip_deserializing)]
    Unreadable(u64),
}

impl Projection for Jobs {
    type Fact = Fact;
    type Reply = Seq;

    fn apply(&mut self, fact: Fact, cx: &mut Apply<'_>) -> Seq {
        let (kind, job, name) = match &fact {
            Fact::Open(job) => {
                self.open.insert(*job);
                ("job.opened", *job, None)
            }
            Fact::Pass(job, gate) => {
                self.passed.insert((*job, gate.clone()));
                ("gate.opened", *job, Some(gate.as_str()))
            }
            Fact::Close(job) | Fact::Unreadable(job) => {
                self.open.remove(job);
                cx.drop_segment(&format!("job.{job}"));
                ("job.closed", *job, None)
            }
        };
        let header =
            Header { kind, job: Some(job), node: None, name, closes: kind == "job.closed" };
        cx.emit(header, &json!({"type": kind, "job": job}))
    }

    fn admits(&self, caller: &Caller) -> bool {
        self.open.contains(&caller.job)
    }

    fn has_opened(&self, job: u64, gate: &str) -> bool {
        self.passed.contains(&(job, gate.to_owned()))
    }
}

fn key(path: &str) -> Key {
    path.parse().unwrap()
}

fn put(path: &str, value: &impl Serialize) -> Write {
    Write::Txn(Operation::put(key(path), Json::of(value).unwrap()).into())
}
