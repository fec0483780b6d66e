//! Members that support different versions, over real sockets and files.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::{net::TcpListener, task::JoinHandle};

use crate::{
    Apply, Caller, Filter, Header, Projection, Registry, RequestId, Retention, Seq, Version,
    raft::{
        Stop,
        tests::cluster::{Cluster, serve, until},
    },
};

const OLD: Version = Version::NEWEST;
const NEW: Version = Version(OLD.0 + 1);

/// Emits one event for each fact, which names the version that it was folded under.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Witness {
    /// Set on one member only, as a bug might.
    #[serde(skip)]
    is_faulty: bool,
}

impl Projection for Witness {
    type Fact = ();
    type Reply = Version;

    fn apply(&mut self, (): (), cx: &mut Apply<'_>) -> Version {
        let body = json!({"version": cx.version(), "faulty": self.is_faulty});
        cx.emit(Header { kind: "seen", ..Header::default() }, &body);
        cx.version()
    }

    fn admits(&self, _: &Caller) -> bool {
        true
    }
}

struct Members {
    plan: Cluster,
    running: BTreeMap<u64, (Registry<Witness>, JoinHandle<()>)>,
}

impl Members {
    async fn supporting(newest: Version) -> Self {
        let mut members = Self { plan: Cluster::planned(3, false), running: BTreeMap::new() };
        for id in 1..=3 {
            members.start(id, newest).await;
        }
        members
    }

    async fn start(&mut self, id: u64, newest: Version) {
        let listener = TcpListener::bind(self.plan.endpoint(id).authority()).await.unwrap();
        let mut config = self.plan.config(id);
        config.newest_version = newest;
        let registry = Registry::open(config, Retention::default()).await.unwrap();
        let replica = registry.replica().unwrap().clone();
        let serving = tokio::spawn(serve(listener, self.plan.acceptor.clone(), replica));
        self.running.insert(id, (registry, serving));
    }

    async fn stop(&mut self, id: u64) {
        let (registry, serving) = self.running.remove(&id).unwrap();
        registry.replica().unwrap().shutdown().await;
        serving.abort();
        serving.await.unwrap_err();
    }

    fn get(&self, id: u64) -> &Registry<Witness> {
        &self.running[&id].0
    }

    /// The version that a new fact is folded under.
    async fn propose(&self, via: u64) -> Version {
        self.get(via).propose(RequestId::once(), ()).await.unwrap()
    }

    /// The version in each of a member's events.
    async fn history(&self, id: u64) -> Vec<Value> {
        let registry = self.get(id);
        registry.barrier().await.unwrap();
        until("it is in touch", || registry.subscribe(Seq(0), Filter::default()).ok()).await;
        let mut subscription = registry.subscribe(Seq(0), Filter::default()).unwrap();
        let events = subscription.next().await.unwrap();
        let bodies = events.iter().map(|event| serde_json::from_slice(event.json()).unwrap());
        bodies.map(|mut body: Value| body["version"].take()).collect()
    }
}

#[tokio::test]
async fn a_fresh_log_is_at_the_newest_version_from_its_first_entry() {
    assert_eq!(Members::supporting(NEW).await.propose(2).await, NEW);
    let alone = Registry::<Witness>::in_memory();
    assert_eq!(alone.propose(RequestId::once(), ()).await.unwrap(), Version::NEWEST);
}

#[tokio::test]
async fn servers_upgrade_one_at_a_time_and_the_version_rises_after_the_last() {
    let mut members = Members::supporting(OLD).await;
    assert_eq!(members.propose(1).await, OLD);
    for id in 1..=2 {
        members.stop(id).await;
        members.start(id, NEW).await;
        assert_eq!(members.propose(id).await, OLD);
    }
    // Neither a member that is behind nor one that is away lets a newer leader raise it.
    members.get(1).replica().unwrap().transfer_leadership(crate::ServerId(1)).await.unwrap();
    let replica = members.get(1).replica().unwrap().clone();
    members.get(1).raise_version(&replica).await.unwrap();
    members.stop(3).await;
    members.get(1).raise_version(&replica).await.unwrap();
    assert_eq!(members.propose(1).await, OLD);

    members.start(3, NEW).await;
    until("the version rises", || (members.get(3).version() == NEW).then_some(())).await;
    assert_eq!(members.propose(2).await, NEW);

    // A replay folds each entry as it was folded at first.
    members.stop(2).await;
    members.start(2, NEW).await;
    for id in 1..=3 {
        assert_eq!(members.history(id).await, [OLD, OLD, OLD, OLD, NEW].map(|it| json!(it)));
    }
}

#[tokio::test]
async fn a_server_that_meets_a_version_beyond_its_own_stops_and_says_why() {
    let mut members = Members::supporting(NEW).await;
    members.stop(3).await;
    members.propose(1).await;
    members.start(3, OLD).await;

    let reason = members.get(3).replica().unwrap().stopped().await.to_string();

    assert!(reason.contains(&format!("at version {NEW}")), "{reason}");
    assert!(reason.contains("a newer Forte"), "{reason}");
    assert_eq!(members.get(3).seq(), Seq(0));
}

#[tokio::test]
async fn a_leader_whose_events_differ_stops_and_the_others_go_on() {
    let members = Members::supporting(OLD).await;
    let faulty = members.get(1).replica().unwrap();
    faulty.transfer_leadership(faulty.id()).await.unwrap();
    members.get(1).member.state.write().projection.is_faulty = true;
    members.propose(1).await;

    assert!(matches!(faulty.stopped().await, Stop::Diverged { .. }));
    members.propose(2).await;
    assert_eq!(members.history(3).await.len(), 2);
}
