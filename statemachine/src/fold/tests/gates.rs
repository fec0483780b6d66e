use super::*;

fn arrive(story: &mut Story, job: JobId, rank: u32, timeout: Option<u64>) -> u32 {
    let (gate, timeout) = ("step".parse().unwrap(), timeout.map(Span::from_secs));
    let arrival = Arrival {
        gate,
        rank: Rank(rank),
        timeout,
        data: format!("{rank}.10").parse().ok(),
        request: None,
    };
    match story.tell(Fact::Arrived(job, arrival)).unwrap() {
        Accepted::Round(_, round) => round,
        other => panic!("{other:?}"),
    }
}

fn round(story: &Story, job: JobId, number: u32) -> Option<Round> {
    story.job(job).run.gates.get(&"step".parse().unwrap())?.round(number).cloned()
}

fn fence(number: u32, list: &str) -> Report {
    Report { fences: vec![(number, ranks(list))], ..Report::default() }
}

#[test]
fn a_fence_opens_once_when_the_last_node_arrives() {
    let (mut story, job) = Story::running(json!({}));
    story.report(job, "a", fence(1, "0-3"));
    assert_eq!(story.events(), ["gate.arrived fence.1"]);
    story.report(job, "b", fence(1, "2-3"));
    story.report(job, "b", fence(1, "2-3"));
    assert_eq!(story.events(), ["gate.arrived fence.1", "gate.opened fence.1"]);
    assert_eq!(story.job(job).directive(&"a".into()).fences_open, 1);
}

#[test]
fn a_rank_that_leaves_the_others_in_a_fence_fails_the_job() {
    let (mut story, job) = Story::running(json!({"ending": {"keep_going": true}}));
    story.report(job, "b", exited("3", Exit::SUCCESS));
    assert_eq!(story.job(job).run.stop, None);
    story.report(job, "a", fence(1, "0-1"));
    story.obey(job);
    assert_eq!(story.job(job).run.failures[0].ranks, ranks("3"));
    assert_eq!(story.result(job), (JobState::Failed, Some(1)));
}

#[test]
fn a_gate_in_a_loop_hands_over_data_and_keeps_few_rounds() {
    let (mut story, job) = Story::running(json!({}));
    for number in 0..5 {
        for rank in [3, 1, 0, 2] {
            assert_eq!(arrive(&mut story, job, rank, None), number);
        }
    }
    let last = round(&story, job, 4).unwrap();
    assert_eq!((last.state, last.data.len()), (GateState::Open, 4));
    assert_eq!(last.data[0], (Rank(3), "3.10".parse().unwrap()));
    assert_eq!(round(&story, job, 3), None);
}

#[test]
fn a_gate_fails_at_its_deadline_and_tells_latecomers() {
    let (mut story, job) = Story::running(json!({}));
    arrive(&mut story, job, 0, Some(10));
    arrive(&mut story, job, 2, Some(3));
    story.wait(3);
    assert_eq!(arrive(&mut story, job, 1, None), 0);
    assert_eq!(arrive(&mut story, job, 0, None), 1);
    let failure = GateFailure { missing: ranks("1,3"), timed_out: true };
    assert_eq!(round(&story, job, 0).unwrap().failure, Some(failure));
    assert_eq!(story.result(job), (JobState::Running, None));
}

#[test]
fn a_held_gate_opens_only_when_released() {
    let (mut story, job) = Story::running(json!({"hold": ["step"]}));
    (0..4).for_each(|rank| _ = arrive(&mut story, job, rank, None));
    assert_eq!(round(&story, job, 0).unwrap().state, GateState::Waiting);
    story.command(job, Command::Release("step".parse().unwrap())).unwrap();
    assert_eq!(round(&story, job, 0).unwrap().state, GateState::Open);
}

#[test]
fn a_repeated_request_finds_its_round_and_emits_nothing() {
    let (mut story, job) = Story::running(json!({}));
    let mut arrive = |request| {
        let (gate, request) = ("step".parse().unwrap(), Some(Uuid::from_u128(request)));
        let arrival = Arrival { gate, rank: Rank(0), timeout: None, data: None, request };
        story.tell(Fact::Arrived(job, arrival)).unwrap()
    };
    let rounds = [0, 0, 1, 0].map(|round| Accepted::Round(0.into(), round));
    assert_eq!([7, 7, 8, 7].map(&mut arrive), rounds);
    assert_eq!(story.events(), ["gate.arrived step"; 2]);
}
