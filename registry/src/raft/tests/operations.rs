use std::{fs, time::Duration};

use futures_util::TryStreamExt;

use super::{
    cluster::{Cluster, metric, until},
    storage::{snapshotting, write_until_purged},
};
use crate::{
    net::ServerId,
    raft::{ChangeError, RestoreError, Stop, restore},
};

fn voters(cluster: &Cluster, via: u64) -> Vec<u64> {
    let members = cluster.replica(via).status().members;
    assert!(members.iter().all(|member| member.voter), "{members:?}");
    members.iter().map(|member| member.id.0).collect()
}

async fn add(cluster: &mut Cluster, via: u64, id: u64) -> Result<(), ChangeError> {
    let endpoint = cluster.endpoint(id);
    cluster.replica(via).add_server(ServerId(id), endpoint).await
}

#[tokio::test]
async fn a_cluster_grows_by_snapshot_and_outlives_its_founder() {
    let mut cluster = snapshotting(1).await;
    let written = write_until_purged(&cluster, 1, 0).await;
    for id in [2, 3] {
        assert_eq!(cluster.replica(id - 1).status().next_id, ServerId(id));
        cluster.start(id).await;
        add(&mut cluster, id - 1, id).await.unwrap();
        cluster.read(id).await;
    }
    add(&mut cluster, 1, 3).await.unwrap();
    assert_eq!(voters(&cluster, 1), [1, 2, 3]);
    let members = cluster.replica(2).members();
    until("a follower announces all three", || (members.borrow().len() == 3).then_some(())).await;
    cluster.kill(1);
    cluster.write(3, written..written + 1).await;
    cluster.assert_all_hold(written + 1).await;
}

#[tokio::test]
async fn a_removed_leader_hands_over_and_stops_and_its_id_is_never_reused() {
    let mut cluster = Cluster::of(3).await;
    cluster.replica(1).transfer_leadership(ServerId(3)).await.unwrap();
    cluster.replica(3).remove_server(ServerId(3)).await.unwrap();
    cluster.write(1, 0..1).await;
    assert_eq!(voters(&cluster, 1), [1, 2]);
    assert!(matches!(cluster.replica(3).stopped().await, Stop::Removed));
    let used = ChangeError::IdUsed { id: ServerId(3), next: ServerId(4) };
    assert_eq!(add(&mut cluster, 2, 3).await, Err(used));
}

#[tokio::test]
async fn changes_that_would_stop_the_cluster_or_name_nobody_are_refused() {
    let mut cluster = Cluster::of(3).await;
    cluster.kill(3);
    let (replica, [two, three, nine]) = (cluster.replica(1), [2, 3, 9].map(ServerId));
    assert_eq!(replica.remove_server(two).await, Err(ChangeError::WouldLoseMajority(two)));
    assert_eq!(replica.remove_server(nine).await, Err(ChangeError::NotAMember(nine)));
    assert_eq!(replica.transfer_leadership(nine).await, Err(ChangeError::NotAMember(nine)));
    assert_eq!(replica.transfer_leadership(three).await, Err(ChangeError::CannotLead(three)));
    let taken = replica.add_server(nine, cluster.endpoint(3)).await;
    assert!(matches!(taken, Err(ChangeError::EndpointUsed { by: ServerId(3), .. })));
    let up: Vec<_> = replica.survey().await.iter().map(|(_, health)| health.is_some()).collect();
    assert_eq!(up, [true, true, false]);
}

#[tokio::test]
async fn a_server_that_does_not_answer_is_not_added() {
    let mut cluster = Cluster::planned(1, false);
    cluster.patience = Duration::from_secs(1);
    let mut cluster = cluster.started().await;
    cluster.leader().await;
    assert!(matches!(add(&mut cluster, 1, 2).await, Err(ChangeError::Unreachable { .. })));
    assert_eq!(voters(&cluster, 1), [1]);
}

#[tokio::test]
async fn a_wiped_server_stops_rather_than_vote_and_a_new_one_takes_its_place() {
    let mut cluster = Cluster::of(3).await;
    cluster.write(3, 0..5).await;
    cluster.replica(3).survey().await;
    cluster.kill(3);
    fs::remove_dir_all(cluster.config(3).dir).unwrap();
    cluster.start(3).await;
    assert!(matches!(cluster.replica(3).stopped().await, Stop::Wiped));
    cluster.kill(3);

    cluster.replica(1).remove_server(ServerId(3)).await.unwrap();
    cluster.start(4).await;
    add(&mut cluster, 1, 4).await.unwrap();
    cluster.kill(1);
    cluster.assert_all_hold(5).await;
}

#[tokio::test]
async fn a_planned_stop_leaves_a_successor_in_office() {
    let mut cluster = Cluster::of(3).await;
    for round in 0..3 {
        let (leader, follower) = (cluster.leader().await, cluster.follower().await);
        let (stopping, watching) = (cluster.replica(leader), cluster.replica(follower));
        let elections = metric(&stopping, "raft_elections_total");
        tokio::join!(cluster.write(follower, round * 20..round * 20 + 20), stopping.shutdown());
        assert!(metric(&stopping, "raft_elections_total") > elections, "it saw no successor");
        until("another leads", || watching.status().leadership.leader.filter(|id| id.0 != leader))
            .await;
        cluster.kill(leader);
        cluster.start(leader).await;
    }
    cluster.assert_all_hold(60).await;
}

#[tokio::test]
async fn a_backup_founds_a_new_cluster_unless_it_is_damaged() {
    let old = Cluster::of(3).await;
    old.write(1, 0..10).await;
    fs::write(&old.running[&2].list.history, "history").unwrap();
    let pieces: Vec<_> = old.replica(2).backup().await.unwrap().try_collect().await.unwrap();
    let (backup, path) = (pieces.concat(), old.dir.path().join("backup"));

    let new = Cluster::planned(2, false);
    let restore = |id| restore(&path, &new.config(id).dir, ServerId(id), &new.founders);
    for byte in 0..backup.len() {
        let flipped = [&backup[..byte], &[backup[byte] ^ 1], &backup[byte + 1..]].concat();
        for bad in [&flipped, &backup[..byte]] {
            fs::write(&path, bad).unwrap();
            assert!(matches!(restore(1), Err(RestoreError::Io(_))), "{byte}");
        }
    }
    fs::write(&path, backup).unwrap();
    [1, 2].iter().for_each(|&id| restore(id).unwrap());
    assert!(matches!(restore(1), Err(RestoreError::NotEmpty(_))));

    let new = new.started().await;
    new.write(2, 10..12).await;
    new.assert_all_hold(12).await;
    assert_eq!(fs::read(&new.running[&1].list.history).unwrap(), b"history");
}
