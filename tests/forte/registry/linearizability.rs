//! Concurrent histories, taken while leaders are killed, under an independent checker.

use std::{
    cell::RefCell,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
};

use forte_api::{Client, ClientError};
use forte_registry::{Condition, Key, Operation, Txn};
use futures_util::future::join_all;
use todc_utils::{Action, History, Specification, WGLChecker};

use super::{client, client_of, key, servers_only};
use crate::support::*;

const CLIENTS: usize = 6;
const KILLS: usize = 4;
/// The checker's time grows quickly with a history's length, so clients move on to a fresh key.
const STEPS_PER_KEY: usize = 100;

/// An operation on one number, with its result.
#[derive(Clone, Copy, Debug)]
enum Step {
    Get(i64),
    Put(i64),
    Increment(i64),
    Swap { from: i64, to: i64, swapped: bool },
}

/// A number that is 0 until it is written, and is never written as 0.
struct Register;

impl Specification for Register {
    type State = i64;
    type Operation = Step;

    fn init() -> i64 {
        0
    }

    fn apply(step: &Step, &held: &i64) -> (bool, i64) {
        match *step {
            Step::Get(seen) => (seen == held, held),
            Step::Put(value) => (true, value),
            Step::Increment(sum) => (sum == held + 1, sum),
            Step::Swap { from, to, swapped } => {
                (swapped == (held == from && held != 0), if swapped { to } else { held })
            }
        }
    }
}

/// Takes the `number`th step. The client retries until it is answered, so no result is unknown.
async fn take(client: &Client, key: &Key, number: usize, last_seen: i64) -> Step {
    let fresh = 1000 * (number as i64 + 1);
    let refused_as = |error: ClientError, code| assert_eq!(error.code(), Some(code), "{error}");
    match number % 5 {
        0 => client.put(key, &fresh.into()).await.map(|_| Step::Put(fresh)).unwrap(),
        1 => Step::Increment(client.increment(key, 1).await.unwrap().value),
        2 => {
            let value = Some(format!("={last_seen}").parse().unwrap());
            let conditions = vec![Condition { key: key.clone(), revision: None, value }];
            let operations = vec![Operation::put(key.clone(), fresh.into())];
            let outcome = client.transact(&Txn { conditions, operations }).await;
            let swapped = outcome.map_err(|error| refused_as(error, "condition-failed")).is_ok();
            Step::Swap { from: last_seen, to: fresh, swapped }
        }
        _ => {
            let entry = client.get(key).await.map_err(|error| refused_as(error, "unknown-key"));
            Step::Get(entry.map_or(0, |entry| entry.value.as_i64().unwrap()))
        }
    }
}

/// For each key, who called and was answered what, in the order in which it happened.
type Histories = Vec<Vec<(usize, Action<Step>)>>;

async fn record(site: &Site, started: &AtomicUsize, done: impl Fn() -> bool) -> Histories {
    let histories = RefCell::new(Histories::new());
    let (endpoints, anywhere) = (site.endpoints(), client(site));
    let run = async |process: usize| {
        // Half of the clients stay with one server, whether it leads, follows or has just restarted.
        let own = endpoints.get(process..=process).map(|own| client_of(site, own));
        let (client, mut last_seen) = (own.as_ref().unwrap_or(&anywhere), 0);
        while !done() {
            let number = started.fetch_add(1, Relaxed);
            let index = number / STEPS_PER_KEY;
            histories.borrow_mut().resize_with(index + 1, Vec::new);
            // The checker reads an operation from its response alone.
            histories.borrow_mut()[index].push((process, Action::Call(Step::Get(0))));
            let step = take(client, &key(&format!("check/{index}")), number, last_seen).await;
            histories.borrow_mut()[index].push((process, Action::Response(step)));
            if let Step::Get(value) | Step::Put(value) | Step::Increment(value) = step {
                last_seen = value;
            }
        }
    };
    join_all((0..CLIENTS).map(&run)).await;
    histories.take()
}

fn is_linearizable(history: &[(usize, Action<Step>)]) -> bool {
    WGLChecker::<Register>::is_linearizable(History::from_actions(history.to_vec()))
}

#[test]
fn histories_taken_while_leaders_are_killed_are_linearizable() {
    let (site, started) = (servers_only(), AtomicUsize::new(0));
    let progress = || {
        let goal = started.load(Relaxed) + STEPS_PER_KEY;
        wait_until("the clients to go on", || started.load(Relaxed) >= goal);
    };
    let mut histories = thread::scope(|scope| {
        let killer = scope.spawn(|| {
            for _ in 0..KILLS {
                progress();
                site.kill_leader();
                progress();
                site.revive();
            }
            progress();
        });
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(record(&site, &started, || killer.is_finished()))
    });

    assert!(histories.len() > 2 * KILLS);
    for history in &histories {
        assert!(is_linearizable(history), "{history:?}");
    }
    // The checker does notice a stale read.
    histories[0].extend([(0, Action::Call(Step::Get(0))), (0, Action::Response(Step::Get(0)))]);
    assert!(!is_linearizable(&histories[0]));
}
