use super::*;

fn exit_with_output(story: &mut Story, job: JobId, node: &str, list: &str, code: u8, bytes: u64) {
    story.report(job, node, Report { output_bytes: Some(bytes), ..exited(list, Exit::Code(code)) });
}

/// Each attempt's and node's size, and whether the job survived that node's loss.
fn known(story: &Story, job: JobId) -> Vec<(Option<u64>, bool)> {
    story.job(job).output().map(|(.., output)| (output.bytes, output.survived_loss)).collect()
}

#[test]
fn the_size_of_a_nodes_output_is_known_once_its_last_rank_has_exited() {
    let (mut story, job) = Story::running(json!({}));
    exit_with_output(&mut story, job, "a", "0", 0, 10);
    exit_with_output(&mut story, job, "b", "2-3", 0, 0);
    assert_eq!(known(&story, job), [(None, false), (Some(0), false)]);
    exit_with_output(&mut story, job, "a", "1", 0, 30);
    assert_eq!(known(&story, job), [(Some(30), false), (Some(0), false)]);
}

#[test]
fn a_job_that_was_never_launched_printed_nothing() {
    let mut story = Story::new();
    let job = story.submit(json!({"hold": ["mapped"]})).unwrap();
    story.tell(story.placing(job).unwrap()).unwrap();
    story.command(job, Command::Cancel { signal: None }).unwrap();
    assert_eq!(known(&story, job), [(Some(0), false), (Some(0), false)]);
}

#[test]
fn a_lost_node_is_survived_only_by_a_job_that_goes_on() {
    let (mut story, job) = Story::running(json!({}));
    exit_with_output(&mut story, job, "a", "0-1", 0, 10);
    exit_with_output(&mut story, job, "b", "2", 0, 20);
    story.lose("a");
    story.lose("b");
    assert_eq!(known(&story, job), [(Some(10), true), (None, false)]);
}

#[test]
fn output_that_is_not_stored_fails_the_job_for_good_and_once() {
    let spec = json!({"recovery": {"max_restarts": 3}, "ending": {"keep_going": true}});
    let (mut story, job) = Story::running(spec);
    let report = Report { output_error: Some("the disk is full".into()), ..Report::default() };
    story.report(job, "a", report.clone());
    assert_eq!(story.job(job).news(&"a".into(), &report), Report::default());
    story.obey(job);
    assert_eq!(story.result(job), (JobState::Failed, Some(125)));
    assert_eq!(story.job(job).run.failures[0].detail, "the disk is full");
}
