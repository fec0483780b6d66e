//! Promises that hold across mappers. The cases recorded from Open MPI run against the binary.

use std::sync::Arc;

use proptest::{prelude::*, sample::select, test_runner::RngSeed};
use serde_json::{Value, from_value, json};

use super::*;
use crate::{CpuSet, Rank, RankSet};

pub(super) fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Default::default() }
}

/// Nodes `a`, `b`, ... of two packages with two cores each, and what jobs hold there.
#[derive(Clone, Debug)]
struct Cluster(Vec<(NodeSpec, Usage)>);

impl Cluster {
    fn with_slots(slots: &[u32]) -> Self {
        let topology = Arc::new("package:2 core:2 pu:1".parse::<Topology>().unwrap());
        let node = |(&slots, name): (&u32, char)| NodeSpec {
            topology: Some(topology.clone()),
            resources: [(GPU.into(), 3)].into(),
            ..NodeSpec::new(name.to_string(), slots)
        };
        Self(slots.iter().zip('a'..).map(|pair| (node(pair), Usage::default())).collect())
    }

    fn candidates(&self) -> Vec<Candidate<'_>> {
        self.0.iter().map(|(spec, usage)| Candidate { spec, usage }).collect()
    }

    fn node(&mut self, name: &str) -> &mut (NodeSpec, Usage) {
        self.0.iter_mut().find(|(spec, _)| spec.name.as_str() == name).unwrap()
    }

    fn place(&self, plan: &Plan, sizes: &[u32]) -> Result<Placement, PlacementError> {
        let app = AppPlan::default();
        let apps = sizes.iter().map(|&size| (Some(size), &app)).collect();
        place(&Request { plan, apps, bookmark: None }, &self.candidates())
    }

    /// Places a job and holds its resources. Gives its map, or its error's code.
    fn run(&mut self, size: u32, plan: Value) -> String {
        match self.place(&from_value(plan).unwrap(), &[size]) {
            Ok(placed) => {
                placed.shares.iter().for_each(|share| self.node(share.node.as_str()).1.take(share));
                map(&placed.shares)
            }
            Err(error) => error.code().into(),
        }
    }
}

/// Each rank in order as `NODE[:CPUS][/DEVICES]`.
fn map(shares: &[NodeShare]) -> String {
    let mut ranks = Vec::new();
    for share in shares {
        for (rank, local) in share.ranks.iter().zip(0..) {
            let cpus = share.cpus(local).map(|cpus| format!(":{cpus}")).unwrap_or_default();
            let devices: String = share.devices(local).map(|(_, ids)| format!("/{ids}")).collect();
            ranks.push((rank, format!("{}{cpus}{devices}", share.node)));
        }
    }
    ranks.sort();
    ranks.into_iter().map(|(_, place)| place).collect::<Vec<_>>().join(" ")
}

#[test]
fn jobs_share_nodes_but_not_slots_cores_or_devices() {
    let mut cluster = Cluster::with_slots(&[5, 2]);
    let bound = json!({"policy": {"bind_to": "core", "resources": {"gpu": 1}}});
    assert_eq!(cluster.run(1, bound.clone()), "a:0/0");
    assert_eq!(cluster.run(1, json!({"policy": {"bind_to": "package"}})), "a:1");
    assert_eq!(cluster.run(3, bound.clone()), "a:2/1 a:3/2 b:0/0");
    assert_eq!(cluster.run(2, json!({"policy": {"bind_to": "core"}})), "not-enough-cpus");
    assert_eq!(cluster.run(2, bound), "not-enough-resources");
    assert_eq!(cluster.run(2, json!({"bind_by_default": true})), "a b");
    assert_eq!(cluster.run(1, json!({})), "not-enough-slots");
    assert_eq!(cluster.run(2, json!({"oversubscribe": true})), "a b");
}

#[test]
fn a_child_goes_on_from_its_parents_bookmark() {
    let cluster = Cluster::with_slots(&[2, 2, 2]);
    let (plan, app) = (Plan::default(), AppPlan::default());
    let parent = cluster.place(&plan, &[3]).unwrap();
    let bookmark = parent.bookmark.as_ref();
    let child = place(
        &Request { plan: &plan, apps: vec![(Some(5), &app)], bookmark },
        &cluster.candidates(),
    );
    assert_eq!(map(&child.unwrap().shares), "b b c c a");
}

#[test]
fn each_mapper_has_its_own_order() {
    for (size, plan, expected) in [
        (5, json!({"policy": {"mapper": "balanced"}}), "a a b b c"),
        (7, json!({"policy": {"map_by": "block", "per_resource": 2}}), "a a b b c c a"),
        (4, json!({"fault_groups": [["a", "b"], ["c"]]}), "a c b c"),
        (3, json!({"sequence": ["c", "A", "c"]}), "c a c"),
        (2, json!({"policy": {"cpus_per_rank": 2, "stride": 2}}), "a:0,2 a:1,3"),
        (2, json!({"policy": {"map_by": "board"}}), "a:0-3 a:0-3"),
        (4, json!({"policy": {"map_by": "core", "rank_by": "socket"}}), "a:0 a:2 a:1 a:3"),
        (
            2,
            json!({"rankfile": [{"rank": 1, "host": "c", "slots": "1:*"}], "policy": {"cpu_list": "1"}}),
            "a:1 c:2-3",
        ),
        (1, json!({"policy": {"bind_to": "l3cache"}}), "no-such-object"),
        (1, json!({"policy": {"bind_to": "l3cache", "if_supported": true}}), "a"),
        (1, json!({"policy": {"mapper": "rankfile"}}), "bad-policy"),
        (1, json!({"hosts": [{"name": "a"}, {"name": "z"}]}), "unknown-host"),
    ] {
        assert_eq!(Cluster::with_slots(&[4, 4, 4]).run(size, plan.clone()), expected, "{plan}");
    }
}

#[test]
fn an_unavailable_node_may_be_named_but_gets_nothing() {
    let mut cluster = Cluster::with_slots(&[2, 2]);
    cluster.node("a").1 = Usage::unavailable();
    let plan = json!({"hosts": [{"name": "a"}, {"name": "b"}], "oversubscribe": true});
    assert_eq!(cluster.run(3, plan), "b b b");
}

#[test]
fn a_node_with_a_rank_on_each_core_is_logged_in_a_few_bytes() {
    let topology = Arc::new("package:2 core:128 pu:2".parse().unwrap());
    let cluster =
        Cluster(vec![(NodeSpec::with_hardware("a".into(), topology, None), Usage::default())]);
    let placed = cluster.place(&Plan { bind_by_default: true, ..Plan::default() }, &[256]).unwrap();
    assert_eq!(placed.shares[0].cpus(255), Some((510..512).into()));
    assert!(rmp_serde::to_vec_named(&placed.shares[0]).unwrap().len() < 128);
}

#[test]
fn a_moved_rank_leaves_its_fault_group_and_keeps_to_its_hosts_if_constrained() {
    let mut cluster = Cluster::with_slots(&[2, 2, 2, 2]);
    cluster.run(1, json!({"hosts": [{"name": "c"}], "policy": {"bind_to": "core"}}));
    let moved = |plan: Value, constrain, previous: Option<&str>| {
        let (plan, previous) = (&from_value(plan).unwrap(), previous.map(NodeName::from));
        let (app, from, previous) = (&AppPlan::default(), &"a".into(), previous.as_ref());
        let peers = &["c".into()];
        let moved =
            Relocation { plan, app, rank: Rank(1), job_size: 2, from, previous, peers, constrain };
        relocate(&moved, &cluster.candidates())
            .map_or_else(|error| error.code().into(), |to| map(&[to]))
    };
    assert_eq!(moved(json!({}), false, None), "b");
    assert_eq!(moved(json!({}), false, Some("b")), "d");
    assert_eq!(moved(json!({"fault_groups": [["a", "b"], ["c", "d"]]}), false, None), "d");
    assert_eq!(
        moved(json!({"fault_groups": [["a", "b", "c", "d"]]}), false, None),
        "no-spare-node"
    );
    let listed =
        json!({"hosts": [{"name": "a"}, {"name": "c", "slots": 1}], "bind_by_default": true});
    assert_eq!(moved(listed, true, None), "c:1");
    assert_eq!(moved(json!({"hosts": [{"name": "a"}]}), true, None), "a");
}

#[test]
fn a_restart_moves_only_the_lost_nodes_ranks() {
    let mut cluster = Cluster::with_slots(&[2, 2, 2, 1, 3]);
    let hosts = json!([{"name": "a"}, {"name": "b"}, {"name": "c"}]);
    let plan = from_value(json!({"hosts": hosts, "policy": {"map_by": "node", "bind_to": "core"}}))
        .unwrap();
    let before = cluster.place(&plan, &[5]).unwrap();
    cluster.0.remove(1);
    cluster.run(1, json!({"hosts": [{"name": "e"}], "policy": {"bind_to": "core"}}));
    let app = AppPlan::default();
    let request = Request { plan: &plan, apps: vec![(Some(5), &app)], bookmark: None };
    let after = replace(&request, &before, false, &cluster.candidates()).unwrap();
    assert_eq!(map(&before.shares), "a:0 b:0 c:0 a:1 b:1");
    assert_eq!(map(&after.shares), "a:0 e:1 c:0 a:1 e:2");
    let constrained = replace(&request, &before, true, &cluster.candidates());
    assert_eq!(constrained, Err(PlacementError::NoSpareNode("b".into())));
}

/// Any mix of options, sensible or not.
fn any_plan() -> impl Strategy<Value = Plan> {
    let option = |key: &'static str, values: Value| {
        let values = select(values.as_array().unwrap().clone());
        prop::option::weighted(0.25, values.prop_map(move |value| (key.to_owned(), value)))
    };
    let policy = vec![
        option("mapper", json!(["round_robin", "balanced", "sequential", "resilient"])),
        option("map_by", json!(["slot", "node", "block", "package", "numa", "core", "hwthread"])),
        option("per_resource", json!([1, 2, 3])),
        option("span", json!([true])),
        option("rank_by", json!(["slot", "node", "fill", "span", "package", "core:span"])),
        option("bind_to", json!(["none", "core", "package", "board", "hwthread"])),
        option("overload", json!([true])),
        option("if_supported", json!([true])),
        option("cpus_per_rank", json!([1, 2, 3])),
        option("stride", json!([1, 2])),
        option("cpu_list", json!([null, "0,1", "1:*", "3,0-1"])),
        option("ordered", json!([true])),
        option("resources", json!([{"gpu": 1}, {"gpu": 2}])),
    ];
    let job = vec![
        option("hosts", json!([[{"name": "b", "slots": 2, "max_slots": 3}, {"name": "a"}]])),
        option("oversubscribe", json!([true, true, false])),
        option("bind_by_default", json!([true])),
        option("exclude", json!([["a"]])),
        option("fault_groups", json!([[], [["a", "b"]]])),
        option(
            "rankfile",
            json!([[], [{"rank": 0, "host": "b", "slots": "1"}, {"rank": 1, "host": "+n0"}]]),
        ),
    ];
    (policy, job).prop_map(|(policy, job)| Plan {
        policy: from_value(policy.into_iter().flatten().collect()).unwrap(),
        ..from_value(job.into_iter().flatten().collect()).unwrap()
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1500, ..seeded() })]

    #[test]
    fn each_rank_is_placed_once_and_no_hard_limit_is_passed(
        nodes in prop::collection::vec((0..7_u32, prop::option::of(0..3_u32)), 2..5),
        jobs in prop::collection::vec((any_plan(), prop::collection::vec(1..5_u32, 1..3)), 1..5),
    ) {
        let mut cluster = Cluster::with_slots(&nodes.iter().map(|node| node.0).collect::<Vec<_>>());
        for ((spec, _), (slots, spare)) in cluster.0.iter_mut().zip(nodes) {
            spec.max_slots = spare.map(|spare| slots + spare);
        }
        let mut held = Vec::new();
        for (plan, sizes) in jobs {
            let Ok(placed) = cluster.place(&plan, &sizes) else { continue };
            let mut ranks: Vec<Rank> = placed.shares.iter().flat_map(|s| s.ranks.iter()).collect();
            ranks.sort();
            prop_assert_eq!(ranks, (0..sizes.iter().sum()).map(Rank).collect::<Vec<_>>());
            prop_assert_eq!(&from_value::<Placement>(json!(placed)).unwrap(), &placed);
            for share in placed.shares {
                let (spec, usage) = cluster.node(share.node.as_str());
                let before = usage.clone();
                usage.take(&share);
                let count = share.ranks.len();
                prop_assert!(!plan.exclude.contains(&share.node));
                prop_assert!(usage.slots <= spec.max_slots.unwrap_or(u32::MAX));
                prop_assert!(usage.slots <= spec.slots || plan.oversubscribe == Some(true));
                prop_assert_eq!(share.oversubscribed, usage.slots > spec.slots);
                let listed = plan.hosts.iter().find(|host| host.name == share.node);
                prop_assert!(count <= listed.and_then(|host| host.max_slots).unwrap_or(count));
                prop_assert_eq!(usage.node_ranks.len(), usage.slots);
                let may_share = plan.policy.overload || plan.oversubscribe == Some(true);
prop_assert!(may_share || share.bindings.union().is_disjoint(&before.cpus));
                let gpus = |usage: &Usage| usage.devices.get(GPU).cloned().unwrap_or_default();
                let wanted = plan.policy.resources.get(GPU).map_or(0, |each| each * count);
                prop_assert_eq!(gpus(usage).len(), gpus(&before).len() + wanted);
                prop_assert!(gpus(usage).is_subset(&CpuSet::from(0..3)));
                held.push(share);
            }
        }
        let even: RankSet = (0..10).step_by(2).map(Rank).collect();
        for share in held {
            let usage = &mut cluster.node(share.node.as_str()).1;
            usage.release(&share.only(&even));
            usage.release(&share.only(&share.ranks.difference(&even)));
        }
        prop_assert!(cluster.0.iter().all(|(_, usage)| *usage == Usage::default()));
    }
}
