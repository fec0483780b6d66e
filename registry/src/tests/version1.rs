//! Commands that Forte 0.1 logged are folded as it folded them.

use uuid::Uuid;

use super::{Fact, Jobs, key};
use crate::{
    Operation, Selector, Seq, TriggerSpec, Version, When, Write, encoding,
    fold::{Action, Command, State},
    replies::Guard,
};

const CHECKSUM: u32 = 7;

fn apply(state: &mut State<Jobs>, version: Version, id: u128, action: Action<Fact>) {
    let guard = (version > Version::V1).then_some(Guard::Key(CHECKSUM));
    state.apply(version, Command { request: Uuid::from_u128(id), guard, time: 0, action });
}

fn operate(operation: Operation) -> Action<Fact> {
    Action::Write(Write::Txn(operation.into()), None, CHECKSUM)
}

/// The events of a few writes whose outcome version 2 has changed.
fn events_under(version: Version) -> Vec<String> {
    let put = |value: &str| operate(Operation::put(key("a/k"), value.parse().unwrap()));
    let when = When::AtLeast { key: key("a/k"), at_least: 3 };
    let trigger = TriggerSpec { name: "t".into(), when, repeat: false, attach: None };
    let value = "=100000000000000000000".parse().ok();
    let actions = [
        Action::Write(Write::DefineTrigger(trigger), None, CHECKSUM),
        put("3.0"),
        put("100000000000000000001"),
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
    assert_eq!(state.written(Uuid::nil(), Guard::Key(CHECKSUM)).unwrap().counters, [1]);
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
