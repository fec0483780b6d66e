use super::*;

/// A parent on `a` and `b`, and its child on `c`.
fn family(parent: Value) -> (Story, JobId, JobId) {
    let (mut story, parent) = Story::running(parent);
    let spec = json!({"parent": parent, "apps": [{"argv": ["child"], "procs": 2}]});
    let child = story.submit(spec).unwrap();
    story.start(child);
    (story, parent, child)
}

fn finish_parent(story: &mut Story, parent: JobId) {
    story.report(parent, "a", exited("0-1", Exit::SUCCESS));
    story.report(parent, "b", exited("2-3", Exit::SUCCESS));
}

#[test]
fn a_child_may_outlive_its_parents_ranks_for_a_while() {
    let (mut story, parent, child) = family(json!({"ending": {"child_timeout": 5}}));
    assert_eq!(story.job(parent).bookmark, Some("c".into()));
    finish_parent(&mut story, parent);
    story.wait(4);
    assert_eq!((story.job(child).run.stop, story.job(parent).ended), (None, None));
    story.wait(1);
    story.obey(child);
    assert_eq!(story.result(child).0, JobState::Cancelled);
    assert_eq!(story.result(parent), (JobState::Failed, Some(124)));
}

#[test]
fn without_a_limit_a_parent_waits_for_its_child_however_long_it_takes() {
    let (mut story, parent, child) = family(json!({}));
    finish_parent(&mut story, parent);
    story.wait(1_000_000);
    story.tell(Fact::DeadlinePassed(parent)).unwrap();
    story.report(child, "c", exited("0-1", Exit::SUCCESS));
    assert_eq!([parent, child].map(|job| story.result(job)), [(JobState::Succeeded, Some(0)); 2]);
}

#[test]
fn a_failed_child_fails_its_parent_unless_reported_separately() {
    for (separately, status) in [(false, 6), (true, 0)] {
        let (mut story, parent, child) =
            family(json!({"ending": {"children_separately": separately}}));
        finish_parent(&mut story, parent);
        story.report(child, "c", exited("0-1", Exit::Code(6)));
        assert_eq!(story.result(parent).1, Some(status));
    }
}

#[test]
fn stopping_a_parent_stops_its_children_and_takes_no_more() {
    let (mut story, parent, child) = family(json!({}));
    assert!(story.state.descends_from(child, parent) && !story.state.descends_from(parent, child));
    story.command(parent, Command::Cancel { signal: Some(Signal::INT) }).unwrap();
    assert_eq!(story.submit(json!({"parent": parent})), Err(Rejection::NotRunning(parent)));
    story.obey(parent);
    story.obey(child);
    assert_eq!([parent, child].map(|job| story.result(job)), [(JobState::Cancelled, Some(130)); 2]);
}

#[test]
fn a_hold_times_out_only_while_no_child_is_at_work() {
    let mut story = Story::new();
    let job = story.submit(json!({"hold": ["mapped"], "ending": {"hold_timeout": 5}})).unwrap();
    story.tell(story.placing(job).unwrap()).unwrap();
    story.wait(4);
    let child = story.submit(json!({"parent": job, "beside": true})).unwrap();
    story.wait(60);
    story.command(child, Command::Cancel { signal: None }).unwrap();
    story.wait(4);
    assert_eq!(story.job(job).ended, None);
    story.wait(1);
    assert_eq!(story.result(job).0, JobState::Cancelled);
}

#[test]
fn in_a_log_of_version_1_a_child_still_expires_after_a_minute_with_no_failure() {
    let (mut story, parent, child) = family(json!({}));
    finish_parent(&mut story, parent);
    story.wait(60);
    // Applied directly, since a story's checks expect the newest version.
    let Story { mut state, now, .. } = story;
    state.set_version(1);
    state.apply(now, Fact::DeadlinePassed(parent), &mut Vec::new()).unwrap();
    assert_eq!(state.job(child).unwrap().cancelled, Some(Signal::TERM));
    assert_eq!(state.job(parent).unwrap().run.failures, []);
}
