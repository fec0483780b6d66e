use std::time::Duration;

use bytes::Bytes;
use futures_util::future::try_join_all;

use super::cluster::{Cluster, command, metric, until};
use crate::raft::{Error, MAX_COMMAND_BYTES, Stop};

#[tokio::test]
async fn a_write_through_any_member_is_read_at_every_member() {
    for tls in [false, true] {
        let cluster = Cluster::planned(3, tls).started().await;
        for number in 0..9 {
            let via = number as u64 % 3 + 1;
            cluster.write(via, number..number + 1).await;
            assert_eq!(cluster.running[&via].list.commands().len(), number + 1);
            cluster.assert_all_hold(number + 1).await;
        }
    }
}

#[tokio::test]
async fn concurrent_proposals_share_log_entries() {
    let cluster = Cluster::of(3).await;
    let follower = cluster.follower().await;
    let replica = cluster.replica(follower);
    try_join_all((0..500).map(|number| replica.propose(command(number)))).await.unwrap();
    assert!(metric(&replica, "raft_commit_seconds_count") < 250.0);
    assert_eq!(cluster.read(follower).await.len(), 500);
}

#[tokio::test]
async fn acknowledged_writes_survive_each_killed_leader() {
    let mut cluster = Cluster::of(3).await;
    for round in 0..5 {
        let (leader, follower) = (cluster.leader().await, cluster.follower().await);
        cluster.write(leader, round * 10..round * 10 + 5).await;
        cluster.kill(leader);
        cluster.write(follower, round * 10 + 5..round * 10 + 10).await;
        cluster.start(leader).await;
    }
    cluster.assert_all_hold(50).await;
}

#[tokio::test]
async fn acknowledged_writes_survive_the_loss_of_every_server() {
    for servers in [1, 3] {
        let mut cluster = Cluster::of(servers).await;
        cluster.write(1, 0..20).await;
        (1..=servers).for_each(|id| cluster.kill(id));
        cluster.started().await.assert_all_hold(20).await;
    }
}

#[tokio::test]
async fn a_silent_leader_is_replaced_and_serves_no_stale_read_when_it_wakes() {
    let cluster = Cluster::of(3).await;
    let (leader, follower) = (cluster.leader().await, cluster.follower().await);
    cluster.write(leader, 0..1).await;
    let frozen = cluster.freeze(leader).await;
    cluster.write(follower, 1..3).await;
    let (read, ()) = tokio::join!(cluster.read(leader), async { drop(frozen) });
    assert_eq!(read.len(), 3);
}

#[tokio::test]
async fn a_minority_refuses_reads_and_writes_and_knows_that_it_is_cut_off() {
    let mut cluster = Cluster::planned(3, false);
    cluster.patience = Duration::from_millis(300);
    let mut cluster = cluster.started().await;
    let leader = cluster.leader().await;
    let others: Vec<_> = (1..=3).filter(|&id| id != leader).collect();
    others.iter().for_each(|&id| cluster.kill(id));

    let replica = cluster.replica(leader);
    assert_eq!(replica.propose(command(0)).await, Err(Error::NoLeader));
    assert_eq!(replica.read_barrier().await, Err(Error::NoLeader));
    let cut_off = *replica.leadership().wait_for(|now| !now.in_touch).await.unwrap();
    assert_eq!((cut_off.leader, cut_off.leading), (None, false));

    cluster.start(others[0]).await;
    until("it is in touch again", || replica.leadership().borrow().in_touch.then_some(())).await;
}

#[tokio::test]
async fn a_follower_that_missed_much_catches_up_from_the_leaders_disk() {
    let mut cluster = Cluster::of(3).await;
    let (leader, follower) = (cluster.leader().await, cluster.follower().await);
    cluster.kill(follower);
    for fill in 0..8 {
        cluster.replica(leader).propose(vec![fill; 700_000].into()).await.unwrap();
    }
    cluster.start(follower).await;
    assert!(cluster.read(follower).await == cluster.read(leader).await);
}

#[tokio::test]
async fn an_oversized_command_is_refused() {
    let (cluster, bytes) = (Cluster::of(1).await, MAX_COMMAND_BYTES + 1);
    let refusal = cluster.replica(1).propose(vec![0; bytes].into()).await;
    assert_eq!(refusal, Err(Error::TooLarge { bytes }));
}

#[tokio::test]
async fn a_machine_that_fails_stops_its_replica_with_the_cause() {
    let cluster = Cluster::of(1).await;
    let replica = cluster.replica(1);
    assert_eq!(replica.propose(Bytes::from_static(b"poison")).await, Err(Error::Stopped));
    let stop = replica.stopped().await;
    assert!(matches!(stop, Stop::Failed(_)) && stop.to_string().contains("poisoned"), "{stop}");
}

#[tokio::test]
async fn a_dead_leader_is_replaced_without_waiting_for_a_timer() {
    let mut cluster = Cluster::of(3).await;
    cluster.write(1, 0..1).await;
    cluster.assert_all_hold(1).await;
    cluster.running.values().for_each(|server| server.replica.stop_election_timer());
    let (leader, follower) = (cluster.leader().await, cluster.follower().await);
    cluster.kill(leader);
    cluster.write(follower, 1..2).await;
    cluster.assert_all_hold(2).await;
}

#[tokio::test]
async fn a_follower_of_a_leader_without_a_majority_knows_that_it_is_cut_off() {
    let mut cluster = Cluster::of(5).await;
    let (leader, follower) = (cluster.leader().await, cluster.follower().await);
    let mut leadership = cluster.replica(follower).leadership();
    leadership.wait_for(|now| now.in_touch).await.unwrap();
    (1..=5).filter(|id| ![leader, follower].contains(id)).for_each(|id| cluster.kill(id));
    until("it is cut off", || (!leadership.borrow().in_touch).then_some(())).await;
}

#[tokio::test]
async fn a_write_that_only_a_deposed_leader_holds_is_dropped_from_its_log() {
    let mut cluster = Cluster::of(3).await;
    cluster.write(1, 0..1).await;
    let leader = cluster.leader().await;
    let others: Vec<_> = (1..=3).filter(|&id| id != leader).collect();
    others.iter().for_each(|&id| cluster.kill(id));
    let replica = cluster.replica(leader);
    let doomed = replica.propose(Bytes::from_static(b"doomed"));
    assert!(tokio::time::timeout(Duration::from_millis(100), doomed).await.is_err());
    cluster.kill(leader);

    for &id in &others {
        cluster.start(id).await;
    }
    cluster.write(others[0], 1..3).await;
    for _truncate_then_reopen in 0..2 {
        cluster.start(leader).await;
        cluster.assert_all_hold(3).await;
        cluster.kill(leader);
    }
}
