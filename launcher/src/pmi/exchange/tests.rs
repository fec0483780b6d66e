//! Several nodes' exchanges and a hub, with messages that can be delayed and leaders that can die.

use std::{collections::VecDeque, sync::Arc};

use proptest::prelude::*;

use super::*;
use crate::pmi::{World, hub::Board, seeded};

type Result = std::result::Result<Outcome, Failure>;

/// Two ranks on each node. A rank's ticket is the rank itself.
struct Cluster {
    world: Arc<World>,
    nodes: Vec<Exchange<u32>>,
    board: Board,
    up: Vec<VecDeque<ToHub>>,
    down: Vec<VecDeque<FromHub>>,
    /// The log's view of each fence.
    arrived: BTreeMap<u32, RankSet>,
    results: HashMap<u32, Result>,
    messages_to_hub: usize,
}

impl Cluster {
    fn new(nodes: u32) -> Self {
        let shares: Vec<RankSet> = (0..nodes).map(|node| (2 * node..2 * node + 2).into()).collect();
        let world = Arc::new(World::on(&shares));
        let exchange = |local| Exchange::new(View { world: world.clone(), local });
        let mut cluster = Self {
            nodes: shares.into_iter().map(exchange).collect(),
            world,
            board: Board::default(),
            up: vec![VecDeque::new(); nodes as usize],
            down: vec![VecDeque::new(); nodes as usize],
            arrived: BTreeMap::new(),
            results: HashMap::new(),
            messages_to_hub: 0,
        };
        (0..2 * nodes).for_each(|rank| cluster.node(rank).initialize(Rank(rank)));
        cluster
    }

    fn node(&mut self, rank: u32) -> &mut Exchange<u32> {
        &mut self.nodes[rank as usize / 2]
    }

    fn put(&mut self, rank: u32, key: Key, value: &str) {
        let value = Bytes::from(value.to_owned());
        self.node(rank).put(key, value.clone(), value).unwrap();
    }

    fn start(&mut self, rank: u32, operation: Operation) {
        self.node(rank).start(rank, Rank(rank), operation);
    }

    fn get(&self, key: Key, patient: bool) -> Operation {
        Operation::Get { run: self.world.run, key, patient }
    }

    fn meet(&self, ranks: &str) -> Operation {
        Operation::Meet(Meeting::new(b"", [(self.world.run, ranks.parse().unwrap())].into()))
    }

    /// Moves at most one message each way between a node and the hub.
    fn step(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        let size = self.world.size();
        node.open_fences(self.arrived.values().filter(|ranks| ranks.len() == size).count() as u32);
        if let Some(message) = self.down[index].pop_front() {
            node.deliver(message);
        }
        self.results.extend(node.take_outcomes());
        for notice in node.take_notices() {
            match notice {
                Notice::Hub(Upstream(message)) => self.up[index].push_back(message),
                Notice::Fence { number, rank } => {
                    self.arrived.entry(number).or_default().insert(rank);
                }
                _ => {}
            }
        }
        if let Some(message) = self.up[index].pop_front() {
            self.messages_to_hub += 1;
            let from = (self.world.run, index.to_string().into());
            for ((_, to), message) in self.board.receive(from, message) {
                self.down[to.as_str().parse::<usize>().unwrap()].push_back(message);
            }
        }
    }

    fn settle(&mut self, nodes: &[usize]) {
        nodes.repeat(10).into_iter().for_each(|node| self.step(node));
    }

    fn fail_over(&mut self) {
        self.board = Board::default();
        self.up.iter_mut().for_each(VecDeque::clear);
        self.down.iter_mut().for_each(VecDeque::clear);
        self.nodes.iter_mut().for_each(Exchange::resend);
    }
}

fn named(name: &str) -> Key {
    Key::Named(name.to_owned().into())
}

fn value(text: &str) -> Result {
    Ok(Outcome::Value(text.to_owned().into()))
}

#[test]
fn a_job_on_one_node_never_troubles_the_hub() {
    let mut cluster = Cluster::new(1);
    cluster.put(0, named("key"), "value");
    (0..2).for_each(|rank| cluster.start(rank, Operation::Fence));
    cluster.settle(&[0]);
    cluster.start(0, cluster.get(named("absent"), false));
    cluster.start(1, cluster.get(named("key"), false));
    cluster.fail_over();
    cluster.settle(&[0]);
    assert_eq!(cluster.results, [(0, Err(Failure::NotFound)), (1, value("value"))].into());
    assert_eq!(cluster.messages_to_hub, 0);
}

#[test]
fn a_new_hub_says_absent_only_after_every_node_has_resent() {
    let mut cluster = Cluster::new(3);
    cluster.put(4, named("key"), "value");
    (0..6).for_each(|rank| cluster.start(rank, Operation::Fence));
    cluster.settle(&[0, 1, 2]);
    cluster.results.clear();

    cluster.fail_over();
    cluster.start(0, cluster.get(named("absent"), false));
    cluster.start(1, cluster.get(named("key"), false));
    cluster.settle(&[0, 1]);
    assert_eq!(cluster.results, [].into());
    cluster.settle(&[0, 1, 2]);
    assert_eq!(cluster.results, [(0, Err(Failure::NotFound)), (1, value("value"))].into());
}

#[test]
fn a_get_with_no_fence_waits_for_the_commit_or_the_exit() {
    let mut cluster = Cluster::new(2);
    cluster.start(0, cluster.get(Key::Rank(Rank(2)), true));
    cluster.start(1, cluster.get(Key::Rank(Rank(3)), true));
    cluster.start(2, cluster.get(Key::Rank(Rank(3)), true));
    cluster.settle(&[0, 1]);
    assert_eq!(cluster.results, [].into());

    cluster.put(2, Key::Rank(Rank(2)), "address");
    cluster.node(3).rank_exited(Rank(3));
    cluster.settle(&[0, 1]);
    let absent = Err(Failure::NotFound);
    assert_eq!(cluster.results, [(0, value("address")), (1, absent.clone()), (2, absent)].into());
}

#[test]
fn a_meeting_fails_when_a_member_exits_without_coming() {
    for deserter in [1, 2] {
        let mut cluster = Cluster::new(2);
        cluster.start(0, cluster.meet(&format!("0,{deserter}")));
        cluster.settle(&[0, 1]);
        assert_eq!(cluster.results, [].into());
        cluster.node(deserter).rank_exited(Rank(deserter));
        cluster.settle(&[0, 1]);
        assert_eq!(cluster.results, [(0, Err(Failure::Abandoned))].into());
    }
}

proptest! {
    #![proptest_config(seeded())]

    /// In each round every rank rewrites its key, waits for all, reads the next node's, and waits
    /// again.
    #[test]
    fn ranks_read_what_was_written_before_a_collective_whenever_leaders_die(
        schedule in prop::collection::vec(0..19_usize, 0..200),
        by_meeting in any::<[bool; 3]>(),
    ) {
        let mut cluster = Cluster::new(3);
        let mut next = [0; 6];
        let calm = (0..3).cycle().take(300);
        for choice in schedule.into_iter().chain(calm) {
            if choice == 18 {
                cluster.fail_over();
                continue;
            }
            let node = choice % 3;
            cluster.step(node);
            for rank in 2 * node as u32..2 * node as u32 + 2 {
                let at = &mut next[rank as usize];
                if *at > 0 {
                    let Some(result) = cluster.results.remove(&rank) else { continue };
                    let read = value(&format!("round {}", *at / 3));
                    prop_assert_eq!(result, if *at % 3 == 2 { read } else { Ok(Outcome::Met) });
                }
                let (round, stage) = (*at / 3, *at % 3);
                *at += 1;
                let Some(&by_meeting) = by_meeting.get(round) else { continue };
                if stage == 0 {
                    cluster.put(rank, Key::Rank(Rank(rank)), &format!("round {round}"));
                }
                let operation = match stage {
                    1 => cluster.get(Key::Rank(Rank((rank + 2) % 6)), false),
                    _ if by_meeting => cluster.meet("0-5"),
                    _ => Operation::Fence,
                };
                cluster.start(rank, operation);
            }
        }
        prop_assert_eq!(next, [10; 6]);
    }
}
