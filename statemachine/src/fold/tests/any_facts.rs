//! Facts in any order, sensible or not, keep every promise that [`Story`] checks.

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};

use super::*;

/// Makes one fact out of a few small numbers. Most are plausible; many are stale or nonsense.
fn act(story: &mut Story, [kind, job, node, x, y]: [u8; 5]) {
    let pick = |n: u8, of: usize| usize::from(n) % of;
    let id = JobId(1 + u64::from(job % 3));
    let Some(run) = story.history.contains_key(&id).then(|| story.run(id)) else {
        let restart = [json!({}), json!({"max_local": 1, "max_global": 1})][pick(x, 2)].clone();
        let _ = story.submit(json!({
            "apps": [{"argv": ["app"], "procs": 1 + y % 3, "restart": restart}],
            "recovery": {"max_restarts": kind % 3},
            "ending": {"timeout": 20, "startup_timeout": 9, "keep_going": node % 4 == 0},
            "parent": (job % 2 == 1).then_some(1),
        }));
        return;
    };
    let node = ["a", "b", "c"][pick(node, 3)];
    let some = ranks(["0", "1", "0-1", "2", "0-2", "1-4294967294", ""][pick(x, 7)]);
    let exits = [Exit::SUCCESS, Exit::Code(1), Exit::NotFound, Exit::LeaseExpired, Exit::Lost];
    let (incarnation, none) = (u32::from(y % 2), Report::default());
    let reported = |report| Fact::Reported { run, node: node.into(), report };
    let fact = match kind % 17 {
        0..=2 => story.placing(id).unwrap_or(Fact::DeadlinePassed(id)),
        3 => reported(Report {
            started: vec![Started { ranks: some, pids: vec![7; pick(y, 4)], incarnation }],
            ..none
        }),
        4..=6 => {
            let exited = Exited { incarnation, ..Exited::new(some, exits[pick(y / 2, 5)]) };
            reported(Report { exited: vec![exited.clone(), exited], lost: y > 240, ..none })
        }
        7 => reported(Report { initialized: some.clone(), fences: vec![(y.into(), some)], ..none }),
        8 => Fact::NodeLost { node: node.into(), since: story.since(node) },
        9 => Fact::NodeJoined(agent(node, (y % 2).into())),
        10 => Fact::LeaseRanOut { run, node: node.into(), since: story.since(node) },
        11 => story.moving(id, (x % 3).into(), node),
        12 => Fact::Commanded(id, Command::CancelRanks(some)),
        13 if y < 64 => Fact::Commanded(id, Command::Cancel { signal: None }),
        14 => Fact::Unplaceable { run, code: "no-hosts".into(), reason: String::new() },
        15 => {
            let (gate, timeout) = (GateName::User("g".into()), Some(Span::from_secs(y.into())));
            let rank = Rank((x % 4).into());
            Fact::Arrived(
                id,
                Arrival {
                    gate,
                    rank,
                    timeout,
                    data: format!("[{y}e999]").parse().ok(),
                    request: Some(Uuid::from_u128(y.into())),
                },
            )
        }
        _ => return story.wait((x % 8).into()),
    };
    let _ = story.tell(fact);
}

proptest! {
    #![proptest_config(Config {
        cases: 96,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn every_job_can_still_be_ended_and_no_round_settles_twice(
        acts in prop::collection::vec(any::<[u8; 5]>(), 0..60),
    ) {
        let mut story = Story::new();
        acts.into_iter().for_each(|numbers| act(&mut story, numbers));

        let jobs: Vec<_> = story.history.keys().copied().collect();
        for job in &jobs {
            let _ = story.command(*job, Command::Cancel { signal: None });
        }
        for (job, node) in jobs.iter().flat_map(|job| ["a", "b", "c"].map(|node| (*job, node))) {
            let report = Report { lost: true, ..Report::default() };
            let _ = story.tell(Fact::Reported { run: story.run(job), node: node.into(), report });
        }
        prop_assert_eq!(story.state.jobs(None).count(), 0);
        prop_assert!(story.state.nodes().all(|node| node.usage == Usage::default() && node.jobs.is_empty()));

        for attempt in story.history.values().flat_map(|events| {
            events.split(|(_, change)| matches!(change, Change::Restarting { .. }))
        }) {
            let mut settled = std::collections::BTreeSet::new();
            for (_, change) in attempt {
                if let Change::Opened { gate, round } | Change::GateFailed { gate, round, .. } = change {
                    prop_assert!(settled.insert((gate, round)), "{gate} settled twice");
                }
            }
            prop_assert!(settled.contains(&(&GateName::Terminated, &0)));
        }
    }
}
