//! What the handle promises, shown on the in-memory registry.

use futures_util::FutureExt;
use uuid::Uuid;

use super::{Fact, Jobs, key, put};
use crate::{
    Caller, Error, Filter, Invalid, Json, LeaseId, Operation, Registry, Rejection, RequestId,
    Retention, Selector, Seq, ServerId, Subscription, TriggerSpec, Txn, When, Write, Written,
    limits,
    net::{Dialer, Token},
    raft,
};

async fn write(registry: &Registry<Jobs>, write: Write) -> Result<Written, Error> {
    registry.write(RequestId::once(), None, write).await
}

async fn propose(registry: &Registry<Jobs>, fact: Fact) -> Seq {
    registry.propose(RequestId::once(), fact).await.unwrap()
}

fn on_gate(name: &str, job: Option<u64>, repeat: bool) -> Write {
    let when = When::Gate { gate: "step".into(), job };
    Write::DefineTrigger(TriggerSpec { name: name.into(), when, repeat, attach: Some("a/".into()) })
}

/// The kind and name of each event that is ready.
fn ready(subscription: &mut Subscription) -> Vec<String> {
    let batches = std::iter::from_fn(|| subscription.next().now_or_never());
    let events: Vec<_> = batches.flat_map(Result::unwrap).collect();
    let headers = events.iter().map(|event| event.header());
    headers.map(|header| format!("{} {}", header.kind, header.name.unwrap_or("-"))).collect()
}

#[tokio::test]
async fn a_retry_gets_the_first_reply_and_a_reused_id_is_refused() {
    let (registry, request) = (Registry::<Jobs>::in_memory(), RequestId::keyed(Uuid::max()));
    let add = Write::Txn(Operation::Increment { key: key("a/n"), by: 1 }.into());
    for _ in 0..2 {
        assert_eq!(registry.propose(request, Fact::Open(1)).await.unwrap(), Seq(1));
        assert_eq!(registry.write(request, None, add.clone()).await.unwrap().counters, [1]);
    }
    let reused = registry.write(request, None, put("a/n", &7)).await;
    assert!(matches!(reused, Err(Error::Rejected(Rejection::RequestReused))));
    let reused = registry.propose(request, Fact::Open(2)).await;
    assert!(matches!(reused, Err(Error::Rejected(Rejection::RequestReused))));
    assert_eq!(registry.seq(), Seq(2));
}

#[tokio::test]
async fn a_segment_takes_its_keys_triggers_and_leases_along_and_late_writes_are_refused() {
    let registry = Registry::<Jobs>::in_memory();
    propose(&registry, Fact::Open(1)).await;
    let grant = Write::GrantLease { ttl_ms: 60_000, segment: Some("job.1".into()) };
    let lease = Some(LeaseId(write(&registry, grant).await.unwrap().revision.0));
    let lock = Operation::Put { key: key("a/lock"), value: 1.into(), tokens: [].into(), lease };
    let others = [put("job.10/k", &1), on_gate("job.10/t", None, false)];
    let own = [put("job.1/k", &1), on_gate("job.1/t", None, false), Write::Txn(lock.into())];
    for change in others.into_iter().chain(own) {
        write(&registry, change).await.unwrap();
    }
    let mut subscription = registry.subscribe(registry.seq(), Filter::default()).unwrap();

    propose(&registry, Fact::Close(1)).await;
    let caller = Some(Caller { job: 1, attempt: 0 });
    let late = registry.write(RequestId::once(), caller, put("job.1/k", &2)).await;

    assert!(matches!(late, Err(Error::Rejected(Rejection::StaleCaller { .. }))));
    let gone = ["trigger.deleted job.1/t", "lease.revoked job.1/2", "key.deleted a/lock"];
    assert_eq!(
        ready(&mut subscription),
        [&gone[..], &["key.deleted job.1/k", "job.closed -"]].concat()
    );
}

#[tokio::test]
async fn a_gate_fires_its_triggers_even_those_defined_late() {
    let registry = Registry::<Jobs>::in_memory();
    let filter = Filter { kinds: vec!["trigger.fired".into()], ..Filter::default() };
    let mut fired = registry.subscribe(Seq(0), filter).unwrap();
    for change in [
        on_gate("any", None, true),
        on_gate("once", None, false),
        on_gate("two", Some(2), true),
        put("a/k", &5),
    ] {
        write(&registry, change).await.unwrap();
    }

    propose(&registry, Fact::Pass(1, "other".into())).await;
    propose(&registry, Fact::Pass(1, "step".into())).await;
    assert_eq!(ready(&mut fired), ["trigger.fired any", "trigger.fired once"]);
    propose(&registry, Fact::Pass(2, "step".into())).await;
    assert_eq!(ready(&mut fired), ["trigger.fired any", "trigger.fired two"]);
    write(&registry, on_gate("late", Some(1), false)).await.unwrap();
    assert_eq!(ready(&mut fired), ["trigger.fired late"]);

    let firing = registry.store(|store| store.triggers().get("any")?.fired.clone()).unwrap();
    assert_eq!((firing.count, firing.job, firing.values[0].value.as_str()), (2, Some(2), "5"));
}

#[tokio::test]
async fn a_lease_expires_in_an_idle_registry() {
    let registry = Registry::<Jobs>::in_memory();
    let filter = Filter { kinds: vec!["lease.expired".into()], ..Filter::default() };
    let mut expired = registry.subscribe(Seq(0), filter).unwrap();
    for ttl_ms in [3_600_000, 20] {
        write(&registry, Write::GrantLease { ttl_ms, segment: None }).await.unwrap();
    }
    assert_eq!(expired.next().await.unwrap()[0].header().name, Some("2"));
}

#[tokio::test]
async fn a_subscriber_to_keys_filters_by_prefix_tokens_and_value() {
    let registry = Registry::<Jobs>::in_memory();
    let (tokens, value) = (["red".to_owned()].into(), Some(">1".parse().unwrap()));
    let keys = Some(Selector { tokens, value, ..Selector::prefix("a/") });
    let mut subscription =
        registry.subscribe(Seq(0), Filter { keys, ..Filter::default() }).unwrap();
    for (path, value, token) in
        [("a/1", 2, "red"), ("a/2", 1, "red"), ("a/3", 2, "blue"), ("b/1", 2, "red")]
    {
        let (value, tokens) = (value.into(), [token.to_owned()].into());
        let put = Operation::Put { key: key(path), value, tokens, lease: None };
        write(&registry, Write::Txn(put.into())).await.unwrap();
    }
    let clear = Operation::DeleteMatching(Selector::prefix("a/"));
    write(&registry, Write::Txn(clear.into())).await.unwrap();

    assert_eq!(ready(&mut subscription), ["key.put a/1", "key.deleted a/1", "key.deleted a/2"]);
    assert_eq!(subscription.cursor(), registry.seq());
}

#[tokio::test]
async fn a_key_that_stops_matching_is_told_even_if_its_last_put_has_left_history() {
    let registry = Registry::<Jobs>::in_memory();
    write(&registry, put("a/k", &"ready")).await.unwrap();
    let large = put("b/k", &"x".repeat(limits::VALUE_BYTES - 2));
    for _ in 0..33 {
        write(&registry, large.clone()).await.unwrap();
    }
    let keys = Some(Selector { value: "=ready".parse().ok(), ..Selector::prefix("a/") });
    let mut subscription =
        registry.subscribe(registry.seq(), Filter { keys, ..Filter::default() }).unwrap();
    for value in [None, Some("broken"), Some("ready"), None] {
        write(&registry, put("a/k", &value)).await.unwrap();
    }
    assert_eq!(ready(&mut subscription), ["key.unmatched a/k", "key.put a/k", "key.unmatched a/k"]);
}

#[tokio::test]
async fn history_in_memory_is_bounded_and_keeps_the_events_of_open_jobs() {
    let registry = Registry::<Jobs>::in_memory();
    for fact in [Fact::Open(1), Fact::Open(2), Fact::Close(2)] {
        propose(&registry, fact).await;
    }
    let mut slow = registry.subscribe(Seq(0), Filter::default()).unwrap();
    let large = put("a/k", &"x".repeat(limits::VALUE_BYTES - 2));
    for _ in 0..33 {
        write(&registry, large.clone()).await.unwrap();
    }
    let end = propose(&registry, Fact::Close(1)).await;

    assert!(matches!(slow.next().await, Err(Error::Compacted { .. })));
    assert!(matches!(registry.events_of(2, None).await, Err(Error::Compacted { .. })));
    let events = registry.events_of(1, None).await.unwrap();
    assert_eq!(events.iter().map(|event| event.seq).collect::<Vec<_>>(), [Seq(1), end]);
    assert_eq!(registry.closed_jobs(Some(2), 1).await.unwrap().first(), events.last());
}

#[tokio::test]
async fn input_past_a_limit_is_refused_before_it_is_logged() {
    let registry = Registry::<Jobs>::in_memory();
    let text = |bytes: usize| Json::of(&"x".repeat(bytes - 2)).unwrap();
    let txn = |value: Json, count| {
        let operations = vec![Operation::put(key("a/k"), value); count];
        Write::Txn(Txn { operations, ..Txn::default() })
    };
    let tokens = (0..=limits::TOKENS).map(|n| n.to_string()).collect();
    let labelled = Operation::Put { key: key("a/k"), value: 1.into(), tokens, lease: None };
    let scan = |test: &str| {
        let value = Some(test.parse().unwrap());
        Operation::DeleteMatching(Selector { value, ..Selector::prefix("a/") })
    };
    for large in [
        Write::Txn(Txn { operations: vec![scan("=1"); 2], ..Txn::default() }),
        Write::Txn(scan(&format!("={}", "x".repeat(limits::FILTER_BYTES))).into()),
        Write::DeleteTrigger("n".repeat(limits::NAME_BYTES + 1)),
        txn(text(limits::VALUE_BYTES + 1), 1),
        txn(text(limits::VALUE_BYTES), 5),
        txn(text(2), limits::STEPS + 1),
        Write::Txn(labelled.into()),
        on_gate(&"n".repeat(limits::NAME_BYTES + 1), None, false),
    ] {
        let refused = write(&registry, large).await;
        assert!(matches!(refused, Err(Error::Invalid(Invalid::TooLarge { .. }))), "{refused:?}");
    }
    assert_eq!(registry.seq(), Seq(0));

    let subscribe = || registry.subscribe(Seq(0), Filter::default());
    let mut subscribers: Vec<_> = (0..limits::SUBSCRIBERS).map(|_| subscribe().unwrap()).collect();
    assert!(subscribe().is_err());
    subscribers.pop();
    assert!(subscribe().is_ok());
}

#[tokio::test]
async fn a_trigger_says_when_its_values_did_not_all_fit() {
    let registry = Registry::<Jobs>::in_memory();
    for n in 0..5 {
        write(&registry, put(&format!("a/{n}"), &"x".repeat(1_000_000))).await.unwrap();
    }
    write(&registry, on_gate("large", None, false)).await.unwrap();
    propose(&registry, Fact::Pass(1, "step".into())).await;

    let firing = registry.store(|store| store.triggers().get("large")?.fired.clone()).unwrap();
    assert_eq!((firing.values.len(), firing.truncated), (4, true));
}

#[tokio::test]
async fn a_fact_that_could_not_be_read_back_never_reaches_the_log() {
    let dir = tempfile::tempdir().unwrap();
    // A lone member dials nobody.
    let alone = [(ServerId(1), "http://127.0.0.1:1".parse().unwrap())].into();
    let config = raft::Config::new(ServerId(1), dir.path(), Dialer::new(Token::generate()), alone);
    let registry = Registry::<Jobs>::open(config, Retention::default()).await.unwrap();

    let refused = registry.propose(RequestId::once(), Fact::Unreadable(1)).await;

    assert!(matches!(refused, Err(Error::Invalid(Invalid::Unreadable(_)))), "{refused:?}");
    assert_eq!(propose(&registry, Fact::Open(1)).await, Seq(1));
    registry.replica().unwrap().shutdown().await;
}
