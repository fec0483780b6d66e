//! Commands that Forte 0.1 logged are folded as it folded them.

use uuid::Uuid;

use super::{Fact, Jobs, key};
use crate::{
    Filter, Operation, Registry, Selector, Seq, TriggerSpec, Version, When, Write, encoding,
    fold::{Action, Command, State},
    replies::Guard,
};

const CHECKSUM: u32 = 7;

fn apply(state: &mut State<Jobs>, version: Version, id: u128, action: Action<Fact>) {
    let guard = (version > Version::V1).then_some(Guard::keyed(CHECKSUM));
    state.apply(version, Command { request: Uuid::from_u128(id), guard, time: 0, action });
}

fn operate(operation: Operation) -> Action<Fact> {
    Action::Write(Write::Txn(operation.into()), None, CHECKSUM)
}

/// The events of a few writes whose outcome version 2 has changed.
fn events_under(version: Version) -> Vec<String> {
    let when = When::AtLeast { key: key("a/k"), at_least: 3 };
    let trigger = TriggerSpec { name: "t".into(), when, repeat: false, attach: None };
    let value = "=100000000000000000000".parse().ok();
    let actions = [
        Action::Write(Write::DefineTrigger(trigger), None, CHECKSUM),
        put("a/k", "3.0"),
        put("a/k", "100000000000000000001"),
        operate(Operation::DeleteMatching(Selector { value, ..Selector::prefix("a/") })),
    ];
    let mut state = State::default();
    (0..).zip(actions).for_each(|(id, action)| apply(&mut state, version, id, action));
    let events = state.store.journal.pending.iter().skip(1);
    let texts = events.map(|event| str::from_utf8(event.json()).unwrap());
    texts.map(|json| json.split_once("\"type\":").unwrap().1.into()).collect()
}

#[test]
fn filters_triggers_and_events_follow_the_version_of_their_command() {
    let first = r#""key.put","key":"a/k","value":3.0,"revision":2}"#;
    let old = [
        first,
        r#""key.put","key":"a/k","value":100000000000000000001,"revision":3}"#,
        r#""key.deleted","key":"a/k"}"#,
    ];
    let new = [
        first,
        r#""trigger.fired","trigger":"t","revision":3,"count":1,"counters":{},"values":[],"truncated":false}"#,
        r#""key.put","key":"a/k","value":100000000000000000001,"revision":4,"previous":2}"#,
    ];
    assert_eq!(events_under(Version::V1), old);
    assert_eq!(events_under(Version::V2), new);
}

#[test]
fn version_1_forgets_a_request_after_131072_others_and_the_rest_outlast_the_upgrade() {
    let mut state = State::default();
    let pass = || Action::Fact(Fact::Pass(1, String::new()));
    let add = || operate(Operation::Increment { key: key("a/n"), by: 1 });
    for id in (0..=1 << 17).chain([1, 0]) {
        apply(&mut state, Version::V1, id, pass());
    }
    apply(&mut state, Version::V1, 0, add());
    let end = Seq((1 << 17) + 3);
    assert_eq!(state.store.seq(), end);

    apply(&mut state, Version::V2, 0, pass());
    apply(&mut state, Version::V2, 0, add());
    assert_eq!(state.store.seq(), end);
    assert_eq!(state.written(Uuid::nil(), Guard::keyed(CHECKSUM)).unwrap().counters, [1]);
}

#[test]
fn replicas_agree_on_the_checksum_whichever_had_a_snapshot_from_version_1() {
    let mut whole = State::default();
    apply(&mut whole, Version::V1, 0, Action::Fact(Fact::Open(1)));
    let mut restored: State<Jobs> = encoding::read(&*encoding::to_vec(&whole).unwrap()).unwrap();
    restored.store.journal.position.checksum = 0;
    assert_eq!(whole.store.journal.checksum(), None);

    for state in [&mut whole, &mut restored] {
        apply(state, Version::V2, 1, Action::Fact(Fact::Open(2)));
    }
    assert!(whole.store.journal.checksum().is_some_and(|checksum| checksum != 0));
    assert_eq!(whole.store.journal.checksum(), restored.store.journal.checksum());
}

fn put(name: &str, value: &str) -> Action<Fact> {
    operate(Operation::put(key(name), value.parse().unwrap()))
}

#[test]
fn a_trigger_that_only_the_new_rules_meet_fires_at_the_upgrade_and_no_other_does() {
    let define = |name: &str, at_least| {
        let when = When::AtLeast { key: key("a/k"), at_least };
        let trigger = TriggerSpec { name: name.into(), when, repeat: true, attach: None };
        Action::Write(Write::DefineTrigger(trigger), None, CHECKSUM)
    };
    let mut state = State::default();
    for (id, action) in (0..).zip([define("met", 3), define("unmet", 4), put("a/k", "3.0")]) {
        apply(&mut state, Version::V1, id, action);
    }
    assert_eq!(state.store.seq(), Seq(3));

    apply(&mut state, Version::V2, 3, Action::Tick);
    apply(&mut state, Version::V2, 4, Action::Tick);
    assert!(state.store.triggers().get("met").unwrap().fired.is_some());
    assert_eq!(state.store.seq(), Seq(4));
}

#[test]
fn a_filter_of_version_1_replays_even_if_it_would_now_be_refused_or_read_otherwise() {
    for filter in ["!=5,0", r#"={"$serde_json::private::RawValue":"1"}"#] {
        let selector = Selector { value: Some(filter.parse().unwrap()), ..Selector::prefix("a/") };
        let action = operate(Operation::DeleteMatching(selector));
        let command = Command { request: Uuid::max(), guard: None, time: 0, action };
        let logged = command.encode(Version::V1).unwrap();

        let mut state = State::default();
        apply(&mut state, Version::V1, 0, put("a/k", "1"));
        state.apply(Version::V1, Command::decode(&logged, Version::NEWEST).unwrap().1);
        assert!(state.store.keys().get("a/k").is_none(), "{filter}");
    }
}

#[tokio::test]
async fn a_watch_of_events_of_version_1_is_told_when_a_key_no_longer_matches() {
    let registry = Registry::<Jobs>::in_memory();
    let old = [("a/k", "1"), ("a/j", "0"), ("a/k", "0"), ("a/k", "2"), ("a/j", "2"), ("a/k", "1")];
    let old = old.map(|(name, value)| (Version::V1, put(name, value)));
    let new = [put("a/new", "0"), put("a/k", "0")].map(|action| (Version::V2, action));
    for (id, (version, action)) in (0..).zip(old.into_iter().chain(new)) {
        let command = Command { request: Uuid::from_u128(id), guard: None, time: 0, action };
        registry.member.fold([(version, command)]);
    }

    let all = [(1, "key.put"), (3, "key.unmatched"), (6, "key.put"), (8, "key.unmatched")];
    for after in 0..8 {
        let keys = Some(Selector { value: "=1".parse().ok(), ..Selector::prefix("a/") });
        let filter = Filter { keys, ..Filter::default() };
        let events = registry.subscribe(Seq(after), filter).unwrap().next().await.unwrap();
        let told: Vec<_> = events.iter().map(|it| (it.seq.0, it.header().kind)).collect();
        assert_eq!(told, Vec::from_iter(all.into_iter().filter(|(seq, _)| *seq > after)));
    }
}
