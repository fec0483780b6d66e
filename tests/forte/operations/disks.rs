//! Real filesystems that fill up or lose power.

use std::{
    fs::{self, File},
    time::Duration,
};

use forte_api::ClientError;
use forte_registry::{Json, Key};

use super::{block_on, client, server, servers};
use crate::support::*;

fn entry(number: usize, bytes: usize) -> (Key, Json) {
    let value = format!("\"{number:0bytes$}\"");
    (format!("test/{number}").parse().unwrap(), value.parse().unwrap())
}

/// Writes numbered entries until one is refused.
fn put_all(
    site: &Site,
    numbers: std::ops::Range<usize>,
    bytes: usize,
) -> Result<(), (usize, ClientError)> {
    let client = client(site).with_patience(Duration::from_secs(2));
    block_on(async {
        for number in numbers {
            let (key, value) = entry(number, bytes);
            client.put(&key, &value).await.map_err(|error| (number, error))?;
        }
        Ok(())
    })
}

fn assert_holds(site: &Site, numbers: std::ops::Range<usize>, bytes: usize) {
    let client = client(site);
    block_on(async {
        for (key, value) in numbers.map(|number| entry(number, bytes)) {
            assert!(client.get(&key).await.unwrap().value == value, "{key} differs");
        }
    });
}

#[test]
#[ignore = "needs root, to mount"]
fn a_full_disk_refuses_writes_loses_none_and_recovers() {
    let mut site = Site::standalone();
    let disk = Mount::new(&site, "-t tmpfs -o size=64m tmpfs", "cluster");
    site = site.with_cluster("--nodes 0 --snapshot-after-bytes 200000");
    let filler = disk.fill();
    let (written, refusal) = put_all(&site, 0..1000, 16_000).unwrap_err();
    assert!(refusal.to_string().contains("disks are full"), "{refusal}");
    assert!(servers(&site).iter().any(|server| server["disk_full"] == true));
    assert_holds(&site, 0..written, 16_000);

    // Even an election needs no space.
    site.kill_leader();
    assert_holds(&site, 0..written, 16_000);

    drop(filler);
    site.revive();
    wait_until("space", || servers(&site).iter().all(|server| server["disk_full"] == false));
    put_all(&site, written..written + 20, 16_000).unwrap();
    servers(&site).iter().for_each(Site::kill);
    site.revive();
    assert_holds(&site, 0..written + 20, 16_000);
}

#[test]
#[ignore = "needs root, to mount"]
fn one_full_disk_stops_nothing_and_its_server_catches_up() {
    let site = Site::cluster_with("--nodes 0");
    Site::kill(&server(&site, 1));
    fs::rename(site.path("cluster/server1/data"), site.path("moved")).unwrap();
    let disk = Mount::new(&site, "-t tmpfs -o size=32m tmpfs", "cluster/server1/data");
    site.command("cp").args(["-a", "moved/.", "cluster/server1/data"]).finish().ok();
    site.revive();
    site.json("cluster transfer 1");

    let filler = disk.fill();
    put_all(&site, 0..200, 16_000).unwrap();
    assert_eq!(server(&site, 1)["disk_full"], true);
    let leader = block_on(client(&site).servers()).unwrap().leader.unwrap();
    assert_ne!(leader.0, 1);
    // Its clients are sent on to the others, and never given what is stale.
    assert_holds(&site, 190..200, 16_000);

    drop(filler);
    wait_until("it to catch up", || server(&site, 1)["lag"] == 0);
    Site::kill(&server(&site, 2));
    put_all(&site, 200..210, 16_000).unwrap();
    assert_holds(&site, 0..210, 16_000);
}

/// A copy of a mounted image holds only what the filesystem has sent to its device.
#[test]
#[ignore = "needs root, to mount"]
fn a_power_cut_straight_after_the_acknowledgements_loses_none() {
    for (count, bytes, options) in [(300, 200, ""), (60, 16_000, "--snapshot-after-bytes 300000")] {
        let mut site = Site::standalone();
        File::create(site.path("disk")).unwrap().set_len(128 << 20).unwrap();
        site.command("mkfs.ext4").args(["-q", "-E", "lazy_itable_init=0", "disk"]).finish().ok();
        let disk = Mount::new(&site, "-o loop,commit=600 disk", "cluster");
        site = site.with_cluster(&format!("--nodes 0 {options}"));
        let running = servers(&site);

        put_all(&site, 0..count, bytes).unwrap();
        running.iter().for_each(Site::kill);
        site.command("cp").args(["--sparse=always", "disk", "cut"]).finish().ok();
        drop(disk);

        let _disk = Mount::new(&site, "-o loop cut", "cluster");
        site.revive();
        assert_holds(&site, 0..count, bytes);
    }
}
