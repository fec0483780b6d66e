//! Where hosts come from. All but this one appear only in dry runs, which contact nothing.

use super::{dry_run, nodes};
use crate::support::*;

fn mapped(site: &Site, options: &str, variables: &[(&str, &str)]) -> String {
    nodes(&dry_run(site, options).envs(variables.iter().copied()).finish().json())
}

#[test]
fn files_as_people_save_them_give_the_map_of_clean_ones() {
    let site = Site::standalone();
    let map = |hosts: &[u8], ranks: &str| {
        site.write("hosts", hosts);
        site.write("ranks", ranks);
        ["--hostfile hosts", "--hostfile hosts --rankfile ranks"]
            .map(|options| dry_run(&site, options).finish().ok().json())
    };
    assert_eq!(
        map(
            b"\xef\xbb\xbfA\tSLOTS = 1\r\n\r\n# caf\xe9\r\nb:2 # two",
            "\u{feff}Rank 0 = B\tSlot=1:*\r\n"
        ),
        map(b"a slots=1\nb slots=2\n", "rank 0=b slot=1:*\n"),
    );
}

#[test]
fn a_bad_line_is_named_with_its_file_and_cause() {
    let site = Site::standalone();
    site.write("hosts", "localhost\n\nlocalhost 4\n");
    site.run("--hostfile hosts", "true").finish().exits(2).says("hosts:3: expected KEY=VALUE");
    site.write("ranks", "rank 0=localhost slot=0\nrank 0=localhost slot=0\n");
    site.run("-rf ranks", "true")
        .finish()
        .exits(2)
        .says("ranks:2: rank 0 was already placed on line 1");
}

#[test]
fn absurd_sizes_are_refused_at_once() {
    let site = Site::standalone();
    site.write("hosts", "node[1-9999999999]\n");
    for (options, code) in [
        ("--hostfile hosts", "hostfile-bad-value"),
        ("--host node[1-9999999999]", "bad-usage"),
        ("-n 4000000000", "bad-usage"),
        ("--host a:4000000000", "bad-rank-count"),
        ("--map-by ppr:4000000000:core", "bad-rank-count"),
    ] {
        assert_eq!(mapped(&site, options, &[]), code, "{options}");
    }
}

#[test]
fn an_allocation_supplies_the_hosts_and_bounds_those_that_are_named() {
    let site = Site::standalone();
    let slurm = [("SLURM_JOB_NODELIST", "n[9-10],a"), ("SLURM_TASKS_PER_NODE", "2(x2),1")];
    site.write("hosts", "n10\n");
    for (options, expected) in [
        ("", "n9 n9 n10 n10 a"),
        ("--hostfile hosts", "n10 n10"),
        ("--host a -n 1 app : -n 3", "a n9 n9 n10"),
        ("--add-host z:2 --map-by node", "n9 n10 a z n9 n10 z"),
        ("-n 6", "not-enough-slots"),
        ("--host a:2 -n 2", "not-enough-slots"),
        ("--host z", "unknown-host"),
    ] {
        assert_eq!(mapped(&site, options, &slurm), expected, "{options}");
    }
    site.write("pbs", "b\nb\na\n");
    site.write("sge", "b 2 all.q@b UNDEFINED\na 1 all.q@a UNDEFINED\n");
    for variable in [("PBS_NODEFILE", "pbs"), ("PE_HOSTFILE", "sge"), ("LSB_MCPU_HOSTS", "b 2 a 1")]
    {
        assert_eq!(mapped(&site, "", &[variable]), "b b a", "{variable:?}");
    }
}

#[test]
fn a_job_really_runs_in_the_slots_of_its_allocation() {
    let site = Site::standalone();
    site.write("pbs", "localhost\n".repeat(3));
    let ran = site.run("", "echo $FORTE_SIZE").env("PBS_NODEFILE", "pbs").finish().ok();
    assert_eq!(ran.stdout, "3\n3\n3\n");
}

#[test]
fn the_default_hostfile_holds_until_hosts_are_named() {
    let site = Site::standalone();
    std::fs::create_dir(site.path("forte")).unwrap();
    site.write("forte/hostfile", "a slots=2\n");
    site.write("other", "b slots=1\n");
    let config = site.path("");
    let user = [("XDG_CONFIG_HOME", config.to_str().unwrap())];
    assert_eq!(mapped(&site, "", &user), "a a");
    assert_eq!(mapped(&site, "--add-hostfile other", &user), "a a b");
    assert_eq!(mapped(&site, "--host c", &user), "c");
    assert_eq!(mapped(&site, "--default-hostfile other", &user), "b");
    assert_eq!(mapped(&site, "", &[user[0], ("OMPI_MCA_orte_default_hostfile", "other")]), "b");
}

#[test]
fn this_host_is_one_node_by_any_name_and_domains_stay_distinct() {
    let site = Site::standalone();
    assert_eq!(mapped(&site, "--host n.east,n.west,n", &[]), "n.east n.west n");
    assert_eq!(mapped(&site, "--host 127.0.0.1,a,localhost --nolocal", &[]), "a");
    let mut run = site.run("--host localhost,127.0.0.1,::1", "echo $FORTE_NODE $FORTE_LOCAL_SIZE");
    assert_eq!(run.finish().ok().stdout, "localhost 3\n".repeat(3));
}

#[test]
fn hydras_options_deal_blocks_of_ranks_round_and_round() {
    let site = Site::standalone();
    site.write("hosts", "a:2\nb\n");
    for (options, expected) in [
        ("-f hosts -n 7", "a a b a a b a"),
        ("-f hosts", "a a b"),
        ("-hosts a,b -n 3", "a b a"),
        ("-hosts a,b -ppn 2 -n 3 app : -n 1", "a a b b"),
        ("-ppn 2 -n 3", "localhost localhost localhost"),
    ] {
        assert_eq!(mapped(&site, options, &[]), expected, "{options}");
    }
}

#[test]
fn each_mapper_is_chosen_by_its_input_or_by_name_and_is_recorded() {
    let site = Site::standalone();
    site.write("groups", "a,b\nc\n");
    for (options, mapper, expected) in [
        ("", "round_robin", "a a a b"),
        ("--loadbalance", "balanced", "a a b c"),
        ("--fault-groups groups", "resilient", "a c b c"),
        ("--fault-groups groups -N 2", "per_resource", "a a b b"),
        ("--fault-groups groups --mca rmaps round_robin", "round_robin", "a a a b"),
    ] {
        let map =
            dry_run(&site, &format!("--host a:3,b:3,c:3 -n 4 {options}")).finish().ok().json();
        assert_eq!((map["mapper"].as_str().unwrap(), &*nodes(&map)), (mapper, expected));
    }
}

#[test]
fn an_excluded_host_is_left_out_under_any_of_its_names() {
    let site = Site::standalone();
    for (hosts, left) in [
        ("localhost:1\na:1\n^127.0.0.1", "a"),
        ("127.0.0.1:1\na:1\n^localhost", "a"),
        ("a:1\nb:1 alias=gpu\nb\n^gpu", "a"),
        ("a:1\nb:1 alias=gpu\ngpu:1\n^b", "a"),
        ("b:1 alias=gpu\n^gpu", "no-hosts"),
    ] {
        site.write("hosts", hosts);
        assert_eq!(mapped(&site, "--hostfile hosts", &[]), left, "{hosts}");
    }
    site.write("nodes", "a\nb\n");
    site.write("hosts", "^b\n^localhost\n");
    assert_eq!(mapped(&site, "--default-hostfile hosts", &[("PBS_NODEFILE", "nodes")]), "a");
    site.run("--default-hostfile hosts", "true").finish().exits(2).says("leave no host");
}
