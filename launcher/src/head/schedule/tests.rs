use std::net::Ipv4Addr;

use forte_statemachine::{Registration, Report, placement::NodeSpec};
use serde::Serialize;
use serde_json::{Value, json};
use uuid::Uuid;

use super::{pass::CHILD_PATIENCE, *};

#[derive(Default)]
struct Queue(State, Schedule);

impl Queue {
    fn tell(&mut self, now: Time, fact: Fact) {
        self.0.apply(now, fact, &mut Vec::new()).unwrap();
    }

    fn join(&mut self, name: &str) {
        let (spec, address) = (NodeSpec::new(name, 4), Ipv4Addr::LOCALHOST.into());
        let agent = Registration { spec, epoch: Uuid::nil(), pid: 1, address, fabric: false };
        self.tell(Time(0), Fact::NodeJoined(agent.into()));
    }

    fn submit(&mut self, procs: impl Serialize, mut spec: Value) {
        spec["apps"] = json!([{"argv": ["app"], "procs": procs, "restart": {"max_global": 1}}]);
        let spec = serde_json::from_value(spec).unwrap();
        self.tell(Time(0), Fact::Submitted { spec, uuid: Uuid::nil() });
    }

    /// Schedules until nothing more happens, and lists the jobs that then have a place.
    fn placed_at(&mut self, now: Time) -> Vec<u64> {
        while self.1.is_stale(&self.0, now) {
            for fact in self.1.plan(&self.0, now, true) {
                // An earlier fact of the same pass may have ended its job.
                let _ = self.0.apply(now, fact, &mut Vec::new());
            }
        }
        self.0.jobs(None).filter(|job| !job.is_queued()).map(|job| job.id.0).collect()
    }
}

#[test]
fn any_number_of_jobs_that_await_a_node_hold_up_nobody() {
    let mut queue = Queue::default();
    queue.join("a");
    let spec = json!({"plan": {"hosts": [{"name": "b"}]}});
    (0..600).for_each(|_| queue.submit(4, spec.clone()));
    queue.submit(1, json!({}));
    assert_eq!(queue.placed_at(Time(0)), [601]);
    queue.join("b");
    assert_eq!(queue.placed_at(Time(0)), [1, 601]);
}

#[test]
fn a_node_that_never_joins_is_not_awaited_for_ever() {
    let mut queue = Queue::default();
    queue.join("a");
    queue.submit(1, json!({"plan": {"hosts": [{"name": "mistyped"}]}}));
    for (now, waits) in [(Time(0), true), (Time(0) + JOIN_PATIENCE, false)] {
        assert!(queue.placed_at(now).is_empty());
        assert_eq!(queue.0.job(JobId(1)).is_some(), waits);
    }
}

#[test]
fn of_two_jobs_that_need_each_others_slots_the_younger_gives_way() {
    let mut queue = Queue::default();
    ["a", "b"].into_iter().for_each(|node| queue.join(node));
    (0..2).for_each(|_| queue.submit(4, json!({})));
    assert_eq!(queue.placed_at(Time(0)), [1, 2]);
    for (job, node) in [(1, "a"), (2, "b")] {
        let run = queue.0.job(JobId(job)).unwrap().run_id();
        let report = Report { lost: true, ..Report::default() };
        queue.tell(Time(0), Fact::Reported { run, node: node.into(), report });
    }
    assert_eq!(queue.placed_at(Time(0)), [1]);
    assert!(queue.0.job(JobId(1)).unwrap().run.homeless.is_empty());
}

#[test]
fn a_child_that_finds_no_room_is_refused_rather_than_left_to_block_its_parent() {
    let mut queue = Queue::default();
    queue.join("a");
    queue.submit(1, json!({}));
    queue.placed_at(Time(0));
    (0..2).for_each(|_| queue.submit(2, json!({"parent": 1})));
    assert_eq!(queue.placed_at(Time(0)), [1, 2]);
    assert!(queue.0.job(JobId(3)).is_some());
    assert_eq!(queue.placed_at(Time(0) + CHILD_PATIENCE), [1, 2]);
    assert!(queue.0.job(JobId(3)).is_none());
}

#[test]
fn a_job_without_a_size_waits_for_a_restarting_agent_rather_than_shrink() {
    let mut queue = Queue::default();
    ["a", "b"].into_iter().for_each(|node| queue.join(node));
    queue.1.avoid(Arc::new(["b".into()].into()));
    queue.submit(Value::Null, json!({}));
    assert!(queue.placed_at(Time(0)).is_empty());
    let waiting = queue.0.job(JobId(1)).unwrap().run.waiting.as_deref();
    assert_eq!(waiting, Some("waiting for nodes: b (not connected)"));

    queue.1.avoid(Unlinked::default());
    assert_eq!(queue.placed_at(Time(0)), [1]);
    assert_eq!(queue.0.job(JobId(1)).unwrap().size(), 8);
}
