//! Three members of the installed `etcd` on loopback, with its default, durable settings.

mod client;
mod messages;

use std::{
    net::{Ipv4Addr, SocketAddr, TcpListener},
    process::{Child, Stdio},
    time::Duration,
};

use tempfile::TempDir;
use tokio::time::{sleep, timeout};

pub use self::client::{EtcdClient, EtcdWatch};
use crate::harness::{Result, command};

const START_LIMIT: Duration = Duration::from_secs(20);

/// A running cluster, killed when dropped.
pub struct Etcd {
    /// Its members.
    pub members: Vec<Member>,
    _dir: TempDir,
}

/// One `etcd` process, killed when dropped.
pub struct Member {
    /// Where it serves clients.
    pub address: SocketAddr,
    /// The process.
    pub process: Child,
}

impl Etcd {
    /// Starts the members, with these further options. They elect a leader a moment later.
    pub fn start(options: &str) -> Result<Self> {
        let dir = tempfile::tempdir()?;
        let addresses = free_addresses(6)?;
        let (clients, peers) = addresses.split_at(3);
        let named = peers.iter().enumerate().map(|(name, peer)| format!("{name}=http://{peer}"));
        let all = named.collect::<Vec<_>>().join(",");
        let start = |(name, (&address, peer)): (usize, (&SocketAddr, &SocketAddr))| {
            let arguments = format!(
                "--name {name} --initial-cluster {all} {options} \
                 --listen-client-urls http://{address} --advertise-client-urls http://{address} \
                 --listen-peer-urls http://{peer} --initial-advertise-peer-urls http://{peer}"
            );
            // So that it cannot outlive a benchmark that is itself killed.
            let mut etcd = command("setpriv", &format!("--pdeathsig KILL etcd {arguments}"));
            etcd.arg("--data-dir").arg(dir.path().join(name.to_string())).stderr(Stdio::null());
            let process = etcd.spawn().map_err(|error| format!("cannot start etcd: {error}"))?;
            Ok(Member { address, process })
        };
        let members = clients.iter().zip(peers).enumerate().map(start).collect::<Result<_>>()?;
        Ok(Self { members, _dir: dir })
    }

    /// The leader's place in `members` and a connection to it, once there is a leader.
    pub async fn leader(&self) -> Result<(usize, EtcdClient)> {
        let search = async {
            loop {
                for (index, member) in self.members.iter().enumerate() {
                    if let Ok(client) = EtcdClient::connect(member.address).await
                        && client.leads().await.unwrap_or(false)
                    {
                        return (index, client);
                    }
                }
                sleep(Duration::from_millis(20)).await;
            }
        };
        Ok(timeout(START_LIMIT, search)
            .await
            .map_err(|_| "etcd has no leader; is it installed?")?)
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        // It may have been killed already.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn free_addresses(count: usize) -> Result<Vec<SocketAddr>> {
    let listeners = (0..count).map(|_| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)));
    let listeners = listeners.collect::<std::io::Result<Vec<_>>>()?;
    listeners.iter().map(|listener| Ok(listener.local_addr()?)).collect()
}
