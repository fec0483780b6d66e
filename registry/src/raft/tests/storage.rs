use std::fs;

use openraft::{
    StorageError,
    testing::log::{StoreBuilder, Suite},
};
use tempfile::TempDir;

use super::cluster::{Cluster, List, metric, until};
use crate::{
    net::{Endpoint, ServerId},
    raft::{
        OpenError, Replica,
        log::{Log, LogFiles},
        machine::Applier,
        metrics::Metrics,
        types::Types,
    },
};

/// The suite makes up its members.
impl Default for Endpoint {
    fn default() -> Self {
        Self::new("127.0.0.1", 0, false)
    }
}

struct OnDisk;

impl StoreBuilder<Types, Log, Applier, TempDir> for OnDisk {
    async fn build(&self) -> Result<(TempDir, Log, Applier), StorageError<Types>> {
        let dir = TempDir::new().unwrap();
        let (log, _) = Log::start(LogFiles::create(dir.path()).unwrap(), Metrics::new()).unwrap();
        let applier = Applier::open(List::new(dir.path()), dir.path(), Metrics::new()).unwrap();
        Ok((dir, log, applier))
    }
}

#[tokio::test]
async fn the_log_and_machine_pass_openrafts_storage_suite() {
    Suite::test_all(OnDisk).await.unwrap();
}

/// Writes through `via` until every running server has purged its log, and returns the count.
pub async fn write_until_purged(cluster: &Cluster, via: u64, mut written: usize) -> usize {
    let snapshots = |id: &u64| metric(&cluster.replica(*id), "raft_snapshots_total");
    let goals: Vec<_> = cluster.running.keys().map(|id| (id, snapshots(id) + 3.0)).collect();
    while goals.iter().any(|(id, goal)| snapshots(id) < *goal) {
        cluster.write(via, written..written + 10).await;
        written += 10;
    }
    written
}

pub async fn snapshotting(servers: u64) -> Cluster {
    let mut cluster = Cluster::planned(servers, false);
    cluster.snapshot_after_bytes = 1000;
    cluster.started().await
}

#[tokio::test]
async fn a_restart_resumes_from_the_snapshot_and_the_log_after_it() {
    let mut cluster = snapshotting(1).await;
    let written = write_until_purged(&cluster, 1, 0).await;
    cluster.write(1, written..written + 1).await;
    cluster.kill(1);
    cluster.started().await.assert_all_hold(written + 1).await;
}

#[tokio::test]
async fn a_follower_behind_the_purged_log_gets_a_snapshot_with_the_history() {
    let mut cluster = snapshotting(3).await;
    let (leader, follower) = (cluster.leader().await, cluster.follower().await);
    cluster.write(follower, 0..5).await;
    cluster.kill(follower);
    let history = vec![7; 3 << 20];
    cluster.running.values().for_each(|server| fs::write(&server.list.history, &history).unwrap());
    let written = write_until_purged(&cluster, leader, 5).await;

    for _install_then_restart in 0..2 {
        cluster.start(follower).await;
        cluster.assert_all_hold(written).await;
        assert!(fs::read(&cluster.running[&follower].list.history).unwrap() == history);
        cluster.kill(follower);
    }
    let snapshot = cluster.config(follower).raft_dir().join("snapshot");
    assert!(snapshot.metadata().unwrap().len() < 1 << 20, "the snapshot still holds the history");
}

#[tokio::test]
async fn damage_to_any_file_or_its_loss_is_refused_by_name() {
    let mut cluster = snapshotting(1).await;
    write_until_purged(&cluster, 1, 0).await;
    cluster.replica(1).shutdown().await;
    cluster.kill(1);
    for name in ["vote", "snapshot", "log/00000000000000000000.seg", "identity"] {
        let path = cluster.config(1).raft_dir().join(name);
        let whole = fs::read(&path).unwrap();
        let mut refused = async |named: &str| {
            let error = cluster.try_start(1).await.unwrap_err();
            assert!(matches!(error, OpenError::Damaged(_)), "{name}: {error}");
            assert!(error.to_string().contains(&format!("raft/{named}")), "{error}");
        };
        fs::write(&path, [&whole[..40], &[!whole[40]], &whole[41..]].concat()).unwrap();
        refused(name).await;
        fs::remove_file(&path).unwrap();
        refused(&name[..3]).await;
        fs::write(&path, whole).unwrap();
    }
    cluster.start(1).await;
}

#[tokio::test]
async fn a_directory_serves_one_server_at_a_time_and_only_its_own() {
    let cluster = Cluster::of(1).await;
    let open = |id| {
        let mut config = cluster.config(1);
        config.id = ServerId(id);
        Replica::open(config, List::new(cluster.dir.path()))
    };
    assert!(matches!(open(1).await, Err(OpenError::Locked(_))));
    cluster.replica(1).shutdown().await;
    assert!(matches!(open(2).await, Err(OpenError::OtherServer { .. })));
    let reopened = open(1).await.unwrap();
    until("it leads", || reopened.leadership().borrow().leading.then_some(())).await;
}
