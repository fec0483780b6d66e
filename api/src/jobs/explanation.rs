//! The answer to "why is my job stuck?", in one sentence of bounded length.

use std::fmt::Display;

use forte_statemachine::{GateName, Job, JobState, RankSet, Round, Span, Step, Time};

/// How many ranges of ranks, nodes or jobs a sentence names.
const NAMED: usize = 4;

pub(super) fn of(job: &Job, now: Time) -> String {
    let run = &job.run;
    if let Some(ended) = job.ended {
        return outcome(job, ended);
    }
    if run.stop.is_some() && run.step == Step::Launch {
        return stopping(job);
    }
    if run.step == job.limit {
        let step = format!("{:?}", job.limit).to_lowercase();
        return format!("stopped after the step {step}, until it is advanced");
    }
    if run.step == Step::Create {
        return queued(job, now);
    }
    if run.suspended {
        return "suspended, until it is resumed".into();
    }
    if !run.homeless.is_empty() {
        return format!("looking for a new node for {}", ranks(&run.homeless).0);
    }
    if run.ranks_ended && !run.leftovers.is_empty() {
        return format!("every rank has exited; waiting for {}", leftovers(job));
    }
    if let Some((name, round)) = blocking_gate(job) {
        return waiting_at(job, name, round, now);
    }
    if run.step == Step::Terminate {
        let children = some_of(job.live_children.iter(), job.live_children.len());
        let noun = plural("job", job.live_children.len());
        return format!("every rank has exited; waiting for child {noun} {children}");
    }
    running(job, now)
}

fn outcome(job: &Job, ended: Time) -> String {
    let took = duration(ended.since(job.started.unwrap_or(job.submitted)));
    match (job.state(), job.run.failures.first()) {
        (JobState::Failed, Some(failure))
            if failure.ranks.is_empty() && !failure.detail.is_empty() =>
        {
            format!("failed after {took}: {failure}: {}", failure.detail)
        }
        (JobState::Failed, Some(failure)) => format!("failed after {took}: {failure}"),
        (state, _) => format!("{state} after {took}"),
    }
}

fn stopping(job: &Job) -> String {
    let why = match (job.cancelled, job.run.failures.first()) {
        (None, Some(failure)) => failure.to_string(),
        _ => "it was cancelled".into(),
    };
    let verb = if job.will_restart() { "restarting" } else { "stopping" };
    let awaited =
        if job.run.ranks_ended { leftovers(job) } else { located(job, &still_alive(job)) };
    format!("{verb} because {why}; waiting for {awaited} to exit")
}

fn leftovers(job: &Job) -> String {
    let nodes = &job.run.leftovers;
    format!("the processes left running on {}", some_of(nodes.iter(), nodes.len()))
}

fn queued(job: &Job, now: Time) -> String {
    let reason = job.run.waiting.as_deref().unwrap_or("its turn has not come");
    match job.earlier.last().and_then(|run| run.failure.as_ref()) {
        Some(failure) if now < job.run.not_before => {
            format!("restarting in {} because {failure}", duration(job.run.not_before.since(now)))
        }
        Some(failure) => format!("waiting to restart after {failure}: {reason}"),
        None => format!("queued for {}: {reason}", duration(now.since(job.submitted))),
    }
}

/// The gate that has kept ranks waiting the longest. Nobody waits at the last two.
pub(crate) fn blocking_gate(job: &Job) -> Option<(&GateName, &Round)> {
    let waiting = job.run.gates.waiting();
    waiting
        .filter(|(name, _)| !matches!(name, GateName::Finalized | GateName::Terminated))
        .min_by_key(|(_, round)| round.since)
}

fn waiting_at(job: &Job, name: &GateName, round: &Round, now: Time) -> String {
    let missing = round.missing(job.size());
    let obstacle = match missing.is_empty() {
        true => "held until it is released".into(),
        false => missing_ranks(job, &missing),
    };
    let (arrived, size, waited) = (round.arrived.len(), job.size(), now.since(round.since));
    let round = if round.number > 0 { format!(", round {}", round.number) } else { String::new() };
    format!("gate {name}{round}: {arrived} of {size}; {obstacle}, for {}", duration(waited))
}

fn running(job: &Job, now: Time) -> String {
    let (alive, size) = (still_alive(job), job.size());
    let took = duration(now.since(job.started.unwrap_or(now)));
    if alive.len() < size {
        let exited = size - alive.len();
        return format!(
            "{exited} of {size} ranks have exited; waiting for {}",
            located(job, &alive)
        );
    }
    let nodes = job.run.shares.len();
    let (rank, node) = (plural("rank", size as usize), plural("node", nodes));
    format!("{size} {rank} running on {nodes} {node}, for {took}")
}

fn still_alive(job: &Job) -> RankSet {
    let all = RankSet::from(0..job.size());
    match job.run.gates.arrived(&GateName::Terminated) {
        Some(gone) => all.difference(gone),
        None => all,
    }
}

/// "missing ranks 17 and 40 on node3".
pub(crate) fn missing_ranks(job: &Job, missing: &RankSet) -> String {
    format!("missing {}", located(job, missing))
}

fn located(job: &Job, all: &RankSet) -> String {
    let (text, named) = ranks(all);
    let nodes: Vec<_> = job.nodes_of(&named).map(|(node, _)| node).collect();
    match (nodes.len(), named.len() < all.len()) {
        (0, _) => text,
        (count, false) => format!("{text} on {}", some_of(nodes, count)),
        (count, true) => format!("{text}, the first on {}", some_of(nodes, count)),
    }
}

/// Names the first few ranges, and returns those too.
fn ranks(all: &RankSet) -> (String, RankSet) {
    let mut named = RankSet::default();
    let mut parts = Vec::new();
    for range in all.ranges().take(NAMED) {
        match range.len() {
            ..=2 => parts.extend(range.clone().map(|rank| rank.to_string())),
            _ => parts.push(format!("{}-{}", range.start, range.end - 1)),
        }
        named.insert_range(range);
    }
    let list = series(parts, (all.len() - named.len()) as usize);
    (format!("{} {list}", plural("rank", all.len() as usize)), named)
}

fn some_of(items: impl IntoIterator<Item = impl Display>, count: usize) -> String {
    let named = items.into_iter().take(NAMED).map(|item| item.to_string());
    series(named.collect(), count.saturating_sub(NAMED))
}

/// "a, b and c", or "a, b and 7 more".
fn series(mut parts: Vec<String>, more: usize) -> String {
    parts.extend((more > 0).then(|| format!("{more} more")));
    match parts.split_last() {
        Some((last, rest)) if !rest.is_empty() => format!("{} and {last}", rest.join(", ")),
        _ => parts.concat(),
    }
}

fn plural(noun: &str, count: usize) -> String {
    if count == 1 { noun.into() } else { format!("{noun}s") }
}

fn duration(span: Span) -> String {
    match span.as_millis() / 1000 {
        0 => format!("{} ms", span.as_millis()),
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds => format!("{} h {} min", seconds / 3600, seconds / 60 % 60),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use forte_statemachine::{
        Change, JobId, Started,
        placement::{NodeShare, Placement},
    };

    use super::*;

    /// 64 ranks that run from time 0, the odd ones from 17 and those from 40 on node3.
    fn job(later: impl IntoIterator<Item = Change>) -> Job {
        let third: RankSet = "17,19,40-63".parse().unwrap();
        let all = RankSet::from(0..64);
        let shares =
            vec![NodeShare::new("node1", all.difference(&third)), NodeShare::new("node3", third)];
        let placement = Arc::new(Placement { app_sizes: vec![64], shares, ..Placement::default() });
        let started = Started { ranks: all, pids: vec![1; 64], incarnation: 0 };
        let launch = [
            Change::Submitted { spec: Arc::default(), uuid: uuid::Uuid::nil() },
            Change::Allocated { placement },
            Change::Mapped,
            Change::Opened { gate: GateName::Mapped, round: 0 },
            Change::Launching,
            Change::Started { node: "node1".into(), started },
            Change::Opened { gate: GateName::Launched, round: 0 },
        ];
        Job::replay(JobId(1), launch.into_iter().chain(later).map(|change| (Time(0), change)))
            .unwrap()
    }

    fn at_fence_without(missing: &str) -> String {
        let ranks = RankSet::from(0..64).difference(&missing.parse().unwrap());
        let (gate, data, request) = (GateName::Fence(1), None, None);
        of(
            &job([Change::Arrived { gate, round: 0, ranks, deadline: None, data, request }]),
            Time(41_500),
        )
    }

    #[test]
    fn a_waiting_gate_names_who_is_missing_and_where() {
        let expected = "gate fence.1: 62 of 64; missing ranks 17 and 40 on node3, for 41 s";
        assert_eq!(at_fence_without("17,40"), expected);
    }

    #[test]
    fn a_long_list_is_cut_short() {
        let expected = "gate fence.1: 49 of 64; missing ranks 0-9, 11, 13, 17 and 2 more, \
            the first on node1 and node3, for 41 s";
        assert_eq!(at_fence_without("0-9,11,13,17,19,21"), expected);
    }

    #[test]
    fn a_job_that_waits_for_nothing_says_so() {
        assert_eq!(of(&job([]), Time(7_260_000)), "64 ranks running on 2 nodes, for 2 h 1 min");
    }
}
