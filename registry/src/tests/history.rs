//! History on real files, with the test in the place of Raft.

use std::{fs, path::Path, sync::Arc, time::Duration};

use bytes::Bytes;
use uuid::Uuid;

use super::{Fact, Jobs, put};
use crate::{
    Error, Event, Filter, Retention, Seq, Subscription, TriggerSpec, Version, When, Write,
    fold::{Action, Command},
    history::{Archive, History},
    member::{Durable, Member},
    raft::Machine,
    replies::Guard,
};

const RETENTION: Retention = Retention { age: Duration::from_secs(100), bytes: 100_000 };

fn open(dir: &Path) -> Durable<Jobs> {
    let archive = Arc::new(Archive::open(dir, RETENTION).unwrap());
    let member = Member::new(History::archived_in(archive.clone()), Version::NEWEST);
    Durable { member: Arc::new(member), archive }
}

fn command(time: u64, action: Action<Fact>) -> Bytes {
    let guard = Some(Guard::dated(0));
    Command { request: Uuid::new_v4(), guard, time, action }.encode(Version::NEWEST).unwrap().into()
}

fn fact(fact: Fact) -> Bytes {
    command(0, Action::Fact(fact))
}

/// A write whose event takes a little over a kilobyte.
fn filler(time: u64) -> Bytes {
    command(time, Action::Write(put("a/k", &"x".repeat(1000)), None, 0))
}

/// Job 1 stays open, while each later one passes a gate and closes: four events a job.
fn busy_log(jobs: u64) -> Vec<Bytes> {
    let short = |job| {
        [
            fact(Fact::Open(job)),
            fact(Fact::Pass(job, "g".into())),
            filler(0),
            fact(Fact::Close(job)),
        ]
    };
    [fact(Fact::Open(1))].into_iter().chain((2..=jobs).flat_map(short)).collect()
}

fn snapshot(server: &Durable<Jobs>) -> Vec<u8> {
    let mut snapshot = Vec::new();
    server.snapshot()(&mut snapshot).unwrap();
    snapshot
}

fn discard(server: &Durable<Jobs>, through: Seq) {
    server.apply(&[command(0, Action::Discard(through))]).unwrap();
    server.archive.compact().unwrap();
}

async fn replay(server: &Durable<Jobs>, after: u64) -> Result<Vec<Event>, Error> {
    let history = server.member.history.clone();
    let mut subscription =
        Subscription::new(history.clone(), Seq(after), Filter::default(), Seq(0))?;
    let mut events = Vec::new();
    while subscription.cursor() < history.events.seq() {
        events.extend(subscription.next().await?);
    }
    Ok(events)
}

fn seqs(events: Result<Vec<Event>, Error>) -> Vec<u64> {
    events.unwrap().iter().map(|event| event.seq.0).collect()
}

fn size(dir: &Path) -> u64 {
    fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().metadata().unwrap().len()).sum()
}

#[tokio::test]
async fn resuming_at_any_position_around_a_snapshot_gives_each_event_once_or_says_too_old() {
    let dir = tempfile::tempdir().unwrap();
    let (server, log) = (open(dir.path()), busy_log(20));
    server.apply(&log[..50]).unwrap();
    let snapshot = snapshot(&server);
    server.apply(&log[50..60]).unwrap();
    server.archive.flush().unwrap();
    server.apply(&log[60..]).unwrap();
    let all = replay(&server, 0).await.unwrap();
    drop(server);

    // The files now run past the snapshot, and stop short of the log.
    let server = open(dir.path());
    server.restore(&mut &snapshot[..]).unwrap();
    server.apply(&log[50..]).unwrap();
    discard(&server, Seq(30));
    for after in 0..=all.len() {
        match replay(&server, after as u64).await {
            Err(Error::Compacted { through: Seq(30) }) => assert!(after < 30),
            events => assert!(after >= 30 && events.unwrap() == all[after..], "after {after}"),
        }
    }
}

#[tokio::test]
async fn a_job_that_outlasts_retention_keeps_its_events_while_the_files_shrink() {
    let dir = tempfile::tempdir().unwrap();
    let server = open(dir.path());
    for batch in busy_log(400).chunks(20) {
        server.apply(batch).unwrap();
        server.archive.flush().unwrap();
        server.archive.index().unwrap();
        if let Some(through) = RETENTION.due(server.archive.events(), 0).unwrap() {
            discard(&server, through);
        }
        assert!(size(&dir.path().join("events")) < 2 * RETENTION.bytes);
    }
    server.apply(&[fact(Fact::Close(1))]).unwrap();
    // This cuts through job 400, whose events are 1594, 1595 and 1597.
    discard(&server, Seq(1594));
    let snapshot = snapshot(&server);
    let restarted = open(dir.path());
    restarted.restore(&mut &snapshot[..]).unwrap();

    for archive in [server.archive, restarted.archive] {
        assert_eq!(seqs(archive.events_of(1)), [1, 1598]);
        assert_eq!(seqs(archive.events_of(400)), [1594, 1595, 1597]);
        assert!(matches!(archive.events_of(399), Err(Error::Compacted { .. })));
        assert!(archive.events_of(401).unwrap().is_empty());
        assert_eq!(seqs(archive.closed_jobs(u64::MAX, 10)), [1597, 1598]);
    }
}

#[test]
fn retention_by_age_discards_exactly_what_is_too_old() {
    let dir = tempfile::tempdir().unwrap();
    let server = open(dir.path());
    server.apply(&(1..=50).map(|second| filler(second * 1000)).collect::<Vec<_>>()).unwrap();
    let due = |now| RETENTION.due(server.archive.events(), now).unwrap();
    assert_eq!([due(105_000), due(120_500), due(999_000)], [None, Some(Seq(20)), Some(Seq(50))]);
}

#[tokio::test]
async fn a_server_that_is_new_or_behind_gets_all_history_with_a_snapshot() {
    let (dir, log) = (tempfile::tempdir().unwrap(), busy_log(100));
    let leader = open(&dir.path().join("leader"));
    leader.apply(&log).unwrap();
    discard(&leader, Seq(101));
    let (snapshot, mut history) = (snapshot(&leader), Vec::new());
    leader.export_history(&mut history).unwrap();

    for applied in [0, 50, 200] {
        let follower = open(&dir.path().join(applied.to_string()));
        follower.apply(&log[..applied]).unwrap();
        follower.archive.flush().unwrap();
        follower.archive.index().unwrap();
        assert!(follower.import_history(&mut &history[..history.len() / 2]).is_err());
        follower.import_history(&mut &history[..]).unwrap();
        follower.restore(&mut &snapshot[..]).unwrap();
        follower.archive.compact().unwrap();

        assert_eq!(replay(&follower, 101).await.unwrap(), replay(&leader, 101).await.unwrap());
        assert_eq!(seqs(follower.archive.events_of(1)), [1]);
        let closed = |server: &Durable<Jobs>| seqs(server.archive.closed_jobs(90, 1000));
        assert_eq!((closed(&follower).len(), closed(&follower)), (63, closed(&leader)));
    }
}

#[test]
fn a_snapshot_is_refused_if_the_history_before_it_is_missing() {
    let dir = tempfile::tempdir().unwrap();
    let server = open(&dir.path().join("whole"));
    server.apply(&busy_log(2)).unwrap();
    let refusal = open(&dir.path().join("empty")).restore(&mut &snapshot(&server)[..]).unwrap_err();
    assert!(refusal.to_string().contains("the snapshot needs it up to 5"), "{refusal}");
}

#[tokio::test]
async fn a_backup_taken_under_load_brings_no_event_from_after_its_state() {
    let dir = tempfile::tempdir().unwrap();
    let (old, log) = (open(&dir.path().join("old")), busy_log(3));
    old.apply(&log[..5]).unwrap();
    let (write_state, mut snapshot, mut history) = (old.snapshot(), Vec::new(), Vec::new());
    old.apply(&log[5..]).unwrap();
    discard(&old, Seq(8));
    write_state(&mut snapshot).unwrap();
    old.export_history(&mut history).unwrap();

    let new = open(&dir.path().join("new"));
    new.import_history(&mut &history[..]).unwrap();
    new.restore(&mut &snapshot[..]).unwrap();
    new.apply(&[fact(Fact::Open(9))]).unwrap();
    let snapshot = self::snapshot(&new);

    let restarted = open(&dir.path().join("new"));
    restarted.restore(&mut &snapshot[..]).unwrap();
    assert_eq!(seqs(restarted.archive.events_of(9)), [6]);
    assert!(restarted.archive.events_of(3).unwrap().is_empty());
}

#[test]
fn a_storm_of_firings_is_cut_short_and_does_not_pile_up_in_memory() {
    let dir = tempfile::tempdir().unwrap();
    let server = open(dir.path());
    let write = |write| command(0, Action::Write(write, None, 0));
    let when = When::Gate { gate: "g".into(), job: None };
    let spec = TriggerSpec { name: "t".into(), when, repeat: true, attach: Some("a/".into()) };
    server
        .apply(&[write(put("a/k", &"x".repeat(1_000_000))), write(Write::DefineTrigger(spec))])
        .unwrap();
    let pass = |time| command(time, Action::Fact(Fact::Pass(1, "g".into())));
    let is_truncated = || {
        let state = server.member.state.read();
        state.store.triggers().get("t").unwrap().fired.as_ref().unwrap().truncated
    };

    server.apply(&(0..1000).map(|_| pass(0)).collect::<Vec<_>>()).unwrap();
    let events = server.archive.events();
    assert!(is_truncated() && events.end().offset < 260 << 20 && events.backlog_bytes() < 66 << 20);
    server.apply(&[pass(1000)]).unwrap();
    assert!(!is_truncated());
}
