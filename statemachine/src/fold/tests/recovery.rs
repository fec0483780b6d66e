use super::*;

fn restarting_ranks(restart: Value) -> (Story, JobId) {
    Story::running(json!({"apps": [{"argv": ["app"], "procs": 4, "restart": restart}]}))
}

fn crash(story: &mut Story, job: JobId, node: &str, rank: u32, exit: Exit) {
    let incarnation = story.job(job).incarnation(Rank(rank));
    let exited = vec![Exited { incarnation, ..Exited::new(ranks(&rank.to_string()), exit) }];
    story.report(job, node, Report { exited, ..Report::default() });
}

fn lease_runs_out(story: &Story, job: JobId, node: &str) -> Fact {
    Fact::LeaseRanOut { run: story.run(job), node: node.into(), since: story.since(node) }
}

#[test]
fn a_job_restarts_up_to_its_limit_and_old_attempts_are_not_heard() {
    let (mut story, job) = Story::running(json!({"recovery": {"max_restarts": 2}}));
    for attempt in 0..2 {
        let run = story.run(job);
        crash(&mut story, job, "a", attempt, Exit::Code(1));
        story.obey(job);
        assert_eq!(story.result(job), (JobState::Restarting, None));
        story.start(job);
        let late = Fact::Reported { run, node: "a".into(), report: exited("0", Exit::Code(5)) };
        let cancel = Fact::Commanded(job, Command::Cancel { signal: None });
        for late in [late, Fact::ByRank(run, cancel.into())] {
            assert!(matches!(story.tell(late), Err(Rejection::StaleAttempt { .. })));
        }
    }
    crash(&mut story, job, "b", 2, Exit::Code(7));
    story.obey(job);
    assert_eq!(
        (story.result(job), story.job(job).attempt),
        ((JobState::Failed, Some(7)), Attempt(2))
    );
}

#[test]
fn an_outage_of_the_servers_costs_no_restart() {
    let (mut story, job) = Story::running(json!({"recovery": {"max_restarts": 1}}));
    for _ in 0..3 {
        crash(&mut story, job, "b", 2, Exit::Code(1));
        crash(&mut story, job, "a", 0, Exit::LeaseExpired);
        story.obey(job);
        story.start(job);
    }
    assert_eq!((story.job(job).attempt, story.job(job).restarts), (Attempt(3), 0));
}

#[test]
fn a_timeout_ends_the_restarts_and_sets_the_status() {
    let spec = json!({"recovery": {"max_restarts": 5}, "ending": {"timeout": 5}});
    let (mut story, job) = Story::running(spec);
    crash(&mut story, job, "a", 0, Exit::Code(1));
    story.wait(5);
    story.obey(job);
    assert_eq!(story.result(job), (JobState::Failed, Some(124)));
}

#[test]
fn without_recovery_a_lost_node_fails_the_job_by_name() {
    let (mut story, job) = Story::running(json!({}));
    story.lose("b");
    story.obey(job);
    assert_eq!(story.result(job), (JobState::Failed, Some(125)));
    assert_eq!(story.job(job).run.failures[0].nodes, ["b".into()].into());
}

#[test]
fn a_leased_job_leaves_a_lost_node_only_when_the_lease_has_run_out() {
    let (mut story, job) = Story::running(json!({"recovery": {"max_restarts": 1}}));
    story.lose("b");
    story.obey(job);
    assert_eq!(story.job(job).attempt, Attempt(0));
    assert_eq!(story.tell(Fact::NodeJoined(agent("b", 2))), Err(Rejection::NodeInUse("b".into())));
    story.tell(lease_runs_out(&story, job, "b")).unwrap();
    story.start(job);
    assert_eq!(story.job(job).procs(3..4)[0].node.as_str(), "c");
}

#[test]
fn a_node_that_returns_in_time_keeps_its_ranks() {
    let (mut story, job) = restarting_ranks(json!({"max_global": 1}));
    story.lose("b");
    let too_late = lease_runs_out(&story, job, "b");
    story.wait(1);
    story.tell(Fact::NodeJoined(agent("b", 1))).unwrap();
    assert_eq!(story.tell(too_late), Err(Rejection::Outdated));
    assert_eq!(story.events(), ["node.lost", "node.joined"]);
}

#[test]
fn a_rank_restarts_in_place_then_moves_then_fails_the_job() {
    let (mut story, job) = restarting_ranks(json!({"max_local": 1, "max_global": 1}));
    crash(&mut story, job, "a", 1, Exit::Code(1));
    story.report(job, "a", exited("1", Exit::Code(1)));
    assert_eq!(story.job(job).directive(&"a".into()).restarts[0].incarnation, 1);
    crash(&mut story, job, "a", 1, Exit::Code(1));
    story.tell(story.moving(job, 1, "c")).unwrap();
    assert_eq!(story.job(job).directive(&"a".into()).restarts, []);
    assert_eq!(story.state.nodes().map(|node| node.usage.slots).collect::<Vec<_>>(), [1, 2, 1]);
    crash(&mut story, job, "c", 1, Exit::Code(1));
    assert_eq!(story.job(job).run.stop, None);
    crash(&mut story, job, "c", 1, Exit::Code(4));
    story.obey(job);
    assert_eq!(story.result(job), (JobState::Failed, Some(4)));
}

#[test]
fn ranks_of_a_lost_node_move_for_free_and_can_be_cancelled_meanwhile() {
    let (mut story, job) = restarting_ranks(json!({"max_global": 1}));
    story.lose("b");
    story.tell(lease_runs_out(&story, job, "b")).unwrap();
    story.tell(story.moving(job, 2, "c")).unwrap();
    assert_eq!(story.job(job).run.restarted[&Rank(2)].global, 0);
    story.command(job, Command::Cancel { signal: None }).unwrap();
    story.obey(job);
    assert_eq!(story.result(job), (JobState::Cancelled, Some(143)));
}

#[test]
fn a_continuous_rank_restarts_after_a_clean_exit() {
    let (mut story, job) = restarting_ranks(json!({"continuous": true}));
    (0..3).for_each(|_| crash(&mut story, job, "a", 0, Exit::SUCCESS));
    assert_eq!(story.events(), ["rank.restarting"; 3]);
}

#[test]
fn single_ranks_of_an_mpi_job_are_not_restarted() {
    let (mut story, job) = restarting_ranks(json!({"max_local": 3}));
    story.report(job, "a", Report { initialized: ranks("0"), ..Report::default() });
    story.obey(job);
    assert_eq!(story.result(job), (JobState::Failed, Some(2)));
    assert!(story.job(job).run.failures[0].to_string().contains("--max-restarts"));
}

#[test]
fn a_restart_waits_out_the_lease_of_a_lost_node_where_ranks_left_processes_running() {
    let (mut story, job) = Story::running(json!({"recovery": {"max_restarts": 1}}));
    let leftovers = Some(Leftovers::Running);
    story.report(job, "a", Report { leftovers, ..exited("0-1", Exit::Code(1)) });
    story.obey(job);
    story.lose("a");
    assert_eq!(story.job(job).attempt, Attempt(0));
    let (run, since) = (story.run(job), story.since("a"));
    story.tell(Fact::LeaseRanOut { run, node: "a".into(), since }).unwrap();
    assert_eq!(story.job(job).attempt, Attempt(1));
}
