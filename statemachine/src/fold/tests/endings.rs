use super::*;

#[test]
fn a_plain_job_passes_its_gates_in_order_and_repeats_add_nothing() {
    let mut story = Story::new();
    let job = story.submit(json!({})).unwrap();
    story.start(job);
    story.report(job, "a", exited("0-1", Exit::SUCCESS));
    story.report(job, "a", exited("0-3", Exit::Code(9)));
    story.report(job, "b", exited("2-3", Exit::SUCCESS));
    assert_eq!(
        story.events().join(", "),
        "job.submitted, job.allocated, job.mapped, gate.opened mapped, job.launching, \
         rank.started, rank.started, gate.opened launched, \
         rank.exited, rank.exited, gate.opened terminated, job.ended"
    );
    assert_eq!(story.result(job), (JobState::Succeeded, Some(0)));
    assert_eq!(story.state.secret_spec(job), None);
}

#[test]
fn a_placement_falls_with_the_one_before_it_in_its_entry() {
    let mut story = Story::new();
    let jobs = [(); 2].map(|()| story.submit(json!({})).unwrap());
    let [first, mut second] = jobs.map(|job| story.placing(job).unwrap());
    if let Fact::Placed { basis, .. } = &mut second {
        *basis += 1;
    }
    // Another head was quicker, so the count is what the second expects.
    story.tell(first.clone()).unwrap();
    let answer = story.state.apply_entry(story.now, vec![first, second], &mut Vec::new());
    assert_eq!(answer, Err(Rejection::Outdated));
}

#[test]
fn the_first_failure_decides_and_the_rest_are_listed() {
    let (mut story, job) = Story::running(json!({}));
    story.report(job, "b", exited("3", Exit::Code(2)));
    story.report(job, "a", exited("0", Exit::Code(1)));
    story.report(job, "a", exited("1", Exit::Code(2)));
    story.obey(job);
    assert_eq!(story.result(job), (JobState::Failed, Some(2)));
    let said: Vec<_> = story.job(job).run.failures.iter().map(Failure::to_string).collect();
    assert_eq!(
        said,
        ["ranks 1,3 on a, b exited with status 2", "rank 0 on a exited with status 1"]
    );
}

#[test]
fn a_job_that_keeps_going_stops_no_one() {
    let (mut story, job) = Story::running(json!({"ending": {"keep_going": true}}));
    story.report(job, "a", exited("0-1", Exit::Code(3)));
    assert_eq!(story.job(job).run.stop, None);
    story.report(job, "b", exited("2-3", Exit::SUCCESS));
    assert_eq!(story.result(job), (JobState::Failed, Some(3)));
}

#[test]
fn a_second_cancel_can_force_but_keeps_the_status() {
    let (mut story, job) = Story::running(json!({}));
    story.command(job, Command::Cancel { signal: Some(Signal::INT) }).unwrap();
    story.command(job, Command::Cancel { signal: None }).unwrap();
    assert_eq!(story.job(job).run.stop.unwrap().signal, Signal::INT);
    story.command(job, Command::Cancel { signal: Some(Signal::KILL) }).unwrap();
    assert_eq!(story.job(job).run.stop.unwrap().signal, Signal::KILL);
    story.obey(job);
    assert_eq!(story.result(job), (JobState::Cancelled, Some(130)));
    assert_eq!(story.command(job, Command::Suspend), Err(Rejection::Ended(job)));
}

#[test]
fn a_timeout_counts_from_the_launch() {
    let mut story = Story::new();
    let job = story.submit(json!({"ending": {"timeout": 5}})).unwrap();
    story.wait(60);
    story.start(job);
    story.wait(4);
    assert_eq!(story.job(job).run.stop, None);
    story.wait(1);
    story.obey(job);
    assert_eq!(story.result(job), (JobState::Failed, Some(124)));
}

#[test]
fn a_startup_timeout_names_the_late_ranks() {
    let (mut story, job) = Story::running(json!({"ending": {"startup_timeout": 5}}));
    story.report(job, "a", Report { initialized: ranks("0-1"), ..Report::default() });
    story.wait(5);
    assert_eq!(
        story.job(job).run.failures[0].to_string(),
        "start-up timeout: ranks 2-3 on b had not reached gate initialized"
    );
}

#[test]
fn an_mpi_rank_must_finalize() {
    let (mut story, job) = Story::running(json!({}));
    let (initialized, finalized) = (ranks("0-1"), ranks("0"));
    story.report(job, "a", Report { initialized, finalized, ..exited("0-1", Exit::SUCCESS) });
    let failure = &story.job(job).run.failures[0];
    assert_eq!((&failure.cause, &failure.ranks), (&Cause::Unfinalized, &ranks("1")));
}

#[test]
fn a_job_stops_after_each_step_until_it_is_advanced() {
    let mut story = Story::new();
    let job = story.submit(json!({"stop_after": "create"})).unwrap();
    assert_eq!(story.tell(story.placing(job).unwrap()), Err(Rejection::Outdated));
    story.command(job, Command::Advance(Step::Allocate)).unwrap();
    story.tell(story.placing(job).unwrap()).unwrap();
    for step in [Step::Allocate, Step::Map, Step::Launch] {
        story.command(job, Command::Advance(step)).unwrap();
        assert_eq!(story.job(job).run.step, step);
    }
    story.report(job, "a", exited("0-1", Exit::SUCCESS));
    story.report(job, "b", exited("2-3", Exit::SUCCESS));
    assert_eq!(story.state.node("a").unwrap().usage.slots, 2);
    story.command(job, Command::Advance(Step::Deallocate)).unwrap();
    assert_eq!(story.result(job), (JobState::Succeeded, Some(0)));
}

#[test]
fn a_job_cancelled_before_its_launch_ends_at_once() {
    for spec in [json!({"stop_after": "create"}), json!({"hold": ["mapped"]})] {
        let mut story = Story::new();
        let job = story.submit(spec).unwrap();
        let _ = story.tell(story.placing(job).unwrap());
        story.command(job, Command::Cancel { signal: None }).unwrap();
        assert_eq!(story.result(job), (JobState::Cancelled, Some(143)));
        assert!(story.events().contains(&"gate.opened terminated".into()));
    }
}

#[test]
fn a_deposed_head_cannot_hand_out_the_same_slots() {
    let mut story = Story::new();
    let jobs = [(); 2].map(|()| story.submit(json!({})).unwrap());
    let [first, second] = jobs.map(|job| story.placing(job).unwrap());
    story.tell(first).unwrap();
    assert_eq!(story.tell(second), Err(Rejection::Outdated));
}

#[test]
fn a_rank_that_aborts_and_then_exits_has_failed_once() {
    let (mut story, job) = Story::running(json!({}));
    let abort = Some(Abort { rank: Rank(1), code: 7, message: String::new() });
    story.report(job, "a", Report { abort, ..exited("1", Exit::Code(7)) });
    let causes: Vec<_> = story.job(job).run.failures.into_iter().map(|it| it.cause).collect();
    assert_eq!(causes, [Cause::Aborted { code: 7 }]);
}

fn leaving(leftovers: Leftovers, list: &str) -> Report {
    Report { leftovers: Some(leftovers), ..exited(list, Exit::SUCCESS) }
}

#[test]
fn a_job_waits_for_what_its_ranks_left_running_but_not_for_a_stale_report_of_it() {
    let (mut story, job) = Story::running(json!({}));
    let has_ranks_ended = |story: &Story| story.job(job).directive(&"a".into()).ranks_ended;
    story.report(job, "a", leaving(Leftovers::Running, "0-1"));
    assert!(!has_ranks_ended(&story));
    story.report(job, "b", leaving(Leftovers::Running, "2-3"));
    assert!(has_ranks_ended(&story));

    story.report(job, "a", leaving(Leftovers::Settled, "0-1"));
    story.report(job, "a", leaving(Leftovers::Running, "0-1"));
    assert_eq!(story.result(job), (JobState::Running, None));
    story.lose("b");
    assert_eq!(story.result(job), (JobState::Succeeded, Some(0)));
}

#[test]
fn output_that_was_lost_in_a_filter_fails_the_job_for_good() {
    let (mut story, job) = Story::running(json!({"recovery": {"max_restarts": 1}}));
    story.report(job, "a", leaving(Leftovers::Running, "0-1"));
    story.report(job, "b", exited("2-3", Exit::SUCCESS));
    story.report(job, "a", leaving(Leftovers::OutputLost, "0-1"));
    assert_eq!(story.result(job), (JobState::Failed, Some(125)));
}

#[test]
fn a_timeout_does_not_pass_once_every_rank_has_exited() {
    let (mut story, job) = Story::running(json!({"ending": {"timeout": 5}}));
    story.report(job, "a", leaving(Leftovers::Running, "0-1"));
    story.report(job, "b", exited("2-3", Exit::SUCCESS));
    story.wait(6);
    story.report(job, "a", leaving(Leftovers::Settled, "0-1"));
    assert_eq!(story.result(job), (JobState::Succeeded, Some(0)));
}
