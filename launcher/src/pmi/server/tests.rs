use std::{
    io::{BufRead, BufReader, Read, Write},
    os::unix::net::UnixStream,
};

use super::*;

/// A server for one rank, and that rank's `PMI_FD`.
fn serving(directory: &Path) -> (Server, UnixStream) {
    let share = NodeShare::new("node", (0..1).into());
    let world = World::on(std::slice::from_ref(&share.ranks));
    let mut server = Server::new(world.into(), &share, directory).unwrap();
    let (ours, theirs) = UnixStream::pair().unwrap();
    server.attach(Rank(0), ours.into()).unwrap();
    (server, theirs)
}

#[test]
fn what_a_rank_wrote_last_is_noticed_before_its_exit() {
    let (mut server, mut rank) = serving(Path::new("/nonexistent"));
    rank.write_all(b"cmd=init pmi_version=1\ncmd=abort exitcode=7 message=no more\n").unwrap();
    drop(rank);
    let notices = server.rank_exited(Rank(0));
    assert!(
        matches!(&*notices, [Notice::Initialized(_), .., Notice::Abort { code: 7, message, .. }] if message == "no more"),
        "{notices:?}"
    );
}

#[test]
fn a_fence_holds_its_ranks_until_the_log_opens_it() {
    let (mut server, mut rank) = serving(Path::new("/nonexistent"));
    rank.set_nonblocking(true).unwrap();
    rank.write_all(b"cmd=barrier_in\n").unwrap();
    assert!(matches!(*server.poll(), [Notice::Fence { number: 1, rank: Rank(0) }]));
    assert_eq!(rank.read(&mut [0]).unwrap_err().kind(), io::ErrorKind::WouldBlock);

    server.open_fences(1);
    assert!(server.poll().is_empty());
    assert_eq!(BufReader::new(rank).lines().next().unwrap().unwrap(), "cmd=barrier_out rc=0");
}

#[test]
fn a_rank_that_reads_no_replies_is_held_back() {
    let (mut server, mut rank) = serving(Path::new("/nonexistent"));
    rank.set_nonblocking(true).unwrap();
    let requests = b"cmd=get_maxes\n".repeat(100);
    let taken =
        (0..10_000).take_while(|_| server.poll().is_empty() && rank.write(&requests).is_ok());
    assert!(taken.count() < 10_000);
}

#[test]
fn the_directory_lasts_from_the_first_pmix_connection_to_the_end() {
    let parent = tempfile::tempdir().unwrap();
    let directory = parent.path().join("job");
    let (mut server, _rank) = serving(&directory);
    assert!(server.poll().is_empty() && !directory.exists());

    let _client = TcpStream::connect(server.address).unwrap();
    assert!(matches!(&*server.poll(), [Notice::Cleanup(path)] if *path == directory));
    fs::write(directory.join("segment"), "").unwrap();
    drop(server);
    assert!(!directory.exists());
}
