//! The PMIx server itself: its encodings, whom it admits, and what it refuses.

use crate::support::*;

/// A client chooses the newest encoding for which it finds an address.
pub fn the_older_encoding_works_across_nodes(mpi: Mpi) {
    let site = Site::cluster(2, 2);
    let mut run = site.run_mpi("-n 3 env -u PMIX_SERVER_URI41");
    assert_eq!(run.arg(mpi.check()).finish().ok().stdout, "ok size=3 sum=6 nodes=2\n");
}

#[test]
#[ignore = "needs Open MPI"]
fn some_ranks_fence_and_form_a_group_and_other_requests_get_errors() {
    everywhere(|site| {
        let hosts = if site.is_cluster() { "--host node1:2,node2:1" } else { "" };
        let mut run = site.run_mpi(&format!("-n 3 {hosts}"));
        let done = run.arg(Mpi::OpenMpi.build("tests/data/pmix_client.c")).finish().ok();
        let expected = [
            "0: absent key -46",
            "0: partner's id 202",
            "0: read 102",
            "1: allocation -47",
            "2: absent key -46",
            "2: partner's id 200",
            "2: read 100",
        ];
        assert_eq!(done.sorted_lines(), expected);
    });
}

#[test]
#[ignore = "needs root, to be another user"]
fn only_the_jobs_own_user_is_answered() {
    // An empty hello, which is refused with four bytes if it is read at all.
    let greet = "exec 3<>/dev/tcp/127.0.0.1/${PMIX_SERVER_URI41##*:} || exit 9
                 head -c 16 /dev/zero >&3; cat <&3 | wc -c";
    let answer = |user: &str| {
        let site = Site::standalone();
        site.forte(&format!("run -n 1 {user} bash -c")).arg(greet).finish().ok().stdout
    };
    assert_eq!(answer(""), "4\n");
    assert_eq!(answer("setpriv --reuid 65534 --regid 65534 --clear-groups"), "0\n");
}
