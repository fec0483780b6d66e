//! Where to listen, and how another host finds an address that works.

use std::{
    fmt, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    ops::RangeInclusive,
    str::FromStr,
};

use forte_registry::net::{DialError, Dialer, Endpoint, Token};
use futures_util::future::select_ok;
use serde::{Deserialize, Serialize};
use tokio::net::{TcpListener, TcpSocket};

use super::NetworkError;
use crate::resources::interfaces;

/// Room for every agent of a large cluster to call at once. The kernel caps it.
const BACKLOG: u32 = 4096;

/// An interface, by its name or by a subnet that it has an address in.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Interface {
    /// Such as `ib0`.
    Name(String),
    /// Such as `10.1.0.0/16`, for hosts whose interfaces have different names.
    Subnet(IpAddr, u8),
}

/// Text that is not an [`Interface`].
#[derive(Debug, thiserror::Error)]
#[error("give an interface's name such as eth0, or a subnet such as 10.1.0.0/16")]
pub struct InvalidInterface;

impl FromStr for Interface {
    type Err = InvalidInterface;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let Some((address, length)) = text.split_once('/') else {
            let is_name = !text.is_empty() && text.parse::<IpAddr>().is_err();
            return is_name.then(|| Self::Name(text.to_owned())).ok_or(InvalidInterface);
        };
        match (address.parse(), length.parse()) {
            (Ok(address @ IpAddr::V4(_)), Ok(length @ ..=32))
            | (Ok(address @ IpAddr::V6(_)), Ok(length @ ..=128)) => {
                Ok(Self::Subnet(address, length))
            }
            _ => Err(InvalidInterface),
        }
    }
}

impl fmt::Display for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Subnet(address, length) => write!(f, "{address}/{length}"),
        }
    }
}

impl Interface {
    fn matches(&self, name: &str, address: IpAddr) -> bool {
        match (self, address) {
            (Self::Name(wanted), _) => wanted == name,
            (Self::Subnet(IpAddr::V4(subnet), length), IpAddr::V4(address)) => {
                (subnet.to_bits() ^ address.to_bits()).leading_zeros() >= u32::from(*length)
            }
            (Self::Subnet(IpAddr::V6(subnet), length), IpAddr::V6(address)) => {
                (subnet.to_bits() ^ address.to_bits()).leading_zeros() >= u32::from(*length)
            }
            (Self::Subnet(..), _) => false,
        }
    }
}

/// The user's limits on where Forte listens. By default: every interface, any free port.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Network {
    /// The one interface to use, on every host.
    pub interface: Option<Interface>,
    /// The ports to choose from.
    pub ports: Option<RangeInclusive<u16>>,
}

impl Network {
    /// The addresses at which other hosts may reach this one, the likeliest first.
    pub fn addresses(&self) -> Result<Vec<IpAddr>, NetworkError> {
        let mut found = interfaces();
        // A link-local address means nothing without the caller's own interface.
        found.retain(
            |(_, address)| !matches!(address, IpAddr::V6(it) if it.is_unicast_link_local()),
        );
        let by_ssh = ssh_connection().map(|(_, server)| server);
        found.sort_by_key(|&(_, address)| (Some(address) != by_ssh, address.is_ipv6()));
        let Some(wanted) = &self.interface else {
            return Ok(found.into_iter().map(|it| it.1).filter(|it| !it.is_loopback()).collect());
        };
        let chosen = found.iter().find(|(name, address)| wanted.matches(name, *address));
        chosen.map(|&(_, address)| vec![address]).ok_or_else(|| {
            let all: Vec<_> = found.iter().map(|(name, at)| format!("{name} {at}")).collect();
            NetworkError::NoInterface(wanted.clone(), all.join(", "))
        })
    }

    /// Listens on the first port that is free, and says where. `ca` signs the listener's certificate.
    pub fn listen(&self, ca: String) -> Result<(TcpListener, Beacon), NetworkError> {
        let addresses = self.addresses()?;
        let only = addresses.first().filter(|_| self.interface.is_some());
        let ports = self.ports.clone().unwrap_or(0..=0);
        let mut tries = ports.clone().map(|port| match only {
            Some(&address) => listen_at((address, port).into()),
            None => listen_everywhere(port),
        });
        let is_taken = |error: &io::Error| error.kind() == io::ErrorKind::AddrInUse;
        let listener = tries.find(|tried| !tried.as_ref().is_err_and(is_taken));
        let listener = listener.ok_or(NetworkError::NoPort(ports))??;
        let (machine, port) = (only.is_none().then(machine), listener.local_addr()?.port());
        Ok((listener, Beacon { machine, addresses, port, ca }))
    }
}

/// Listens on every interface, for IPv4 and, where the kernel has it, for IPv6.
pub fn listen_everywhere(port: u16) -> io::Result<TcpListener> {
    let has_ipv6 = TcpSocket::new_v6().is_ok();
    let any =
        if has_ipv6 { IpAddr::V6(Ipv6Addr::UNSPECIFIED) } else { Ipv4Addr::UNSPECIFIED.into() };
    listen_at((any, port).into())
}

fn listen_at(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv6() { TcpSocket::new_v6()? } else { TcpSocket::new_v4()? };
    if address.is_ipv6() {
        rustix::net::sockopt::set_ipv6_v6only(&socket, false)?;
    }
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// This host's own address on its route to `peer`. No packet is sent.
pub fn address_towards(peer: &Endpoint) -> Option<IpAddr> {
    let any = if peer.host().contains(':') { "[::]:0" } else { "0.0.0.0:0" };
    let socket = UdpSocket::bind(any).ok()?;
    socket.connect((peer.host(), peer.port())).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

/// The same for all processes that share a loopback interface, and for no others.
pub(super) fn machine() -> String {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
    let namespace = std::fs::read_link("/proc/self/ns/net").unwrap_or_default();
    let boot = boot.unwrap_or_else(|_| crate::resources::host_name());
    format!("{} {}", boot.trim(), namespace.display())
}

/// The client's and the server's address, if this process was started by sshd.
fn ssh_connection() -> Option<(IpAddr, IpAddr)> {
    let connection = std::env::var("SSH_CONNECTION").ok()?;
    let mut addresses = connection.split(' ').step_by(2).map(|address| address.parse().ok());
    addresses.next()?.zip(addresses.next()?)
}

/// How to find a TLS listener on a host that may have several addresses.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Beacon {
    /// The listener's machine, if it listens on loopback too.
    machine: Option<String>,
    /// The addresses to try, the likeliest first.
    pub addresses: Vec<IpAddr>,
    /// The port.
    pub port: u16,
    /// The CA certificate that tells the listener from a stranger at one of those addresses.
    pub ca: String,
}

impl Beacon {
    /// The endpoint at one address.
    pub fn at(&self, address: IpAddr) -> Endpoint {
        Endpoint::of((address, self.port).into(), true)
    }

    /// The endpoints that may work from this host.
    pub fn candidates(&self) -> Vec<Endpoint> {
        if self.machine == Some(machine()) {
            return vec![self.at(Ipv4Addr::LOCALHOST.into())];
        }
        self.addresses.iter().map(|&address| self.at(address)).collect()
    }

    /// An endpoint that works from this host. A sole candidate is taken on trust, and so is the
    /// address that ssh has just come from.
    pub async fn locate(&self) -> Result<Endpoint, NetworkError> {
        let candidates = self.candidates();
        let by_ssh = ssh_connection().map(|(client, _)| self.at(client));
        let is_sure = |it: &&Endpoint| candidates.len() == 1 || by_ssh.as_ref() == Some(it);
        match candidates.iter().find(is_sure) {
            Some(endpoint) => Ok(endpoint.clone()),
            None => self.probe(candidates).await,
        }
    }

    /// The first of `endpoints` at which the listener proves itself.
    pub async fn probe(&self, endpoints: Vec<Endpoint>) -> Result<Endpoint, NetworkError> {
        let dialer = &Dialer::new(Token::from("")).trusting(&self.ca)?;
        race(endpoints, |at| async move { dialer.connect(&at).await.map(|_| at) }).await
    }
}

/// Dials all `endpoints` at once, and gives the first success.
pub(super) async fn race<T, F: Future<Output = Result<T, DialError>>>(
    endpoints: Vec<Endpoint>,
    dial: impl Fn(Endpoint) -> F,
) -> Result<T, NetworkError> {
    if endpoints.is_empty() {
        return Err(NetworkError::NoAddress);
    }
    Ok(select_ok(endpoints.into_iter().map(dial).map(Box::pin)).await?.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interface_is_a_name_or_a_subnet() {
        let matches = |wanted: &str, address: &str| {
            wanted.parse::<Interface>().unwrap().matches("ib0", address.parse().unwrap())
        };
        assert!(matches("ib0", "10.0.0.1") && !matches("ib", "10.0.0.1"));
        assert!(matches("10.1.0.0/17", "10.1.127.9") && !matches("10.1.0.0/17", "10.1.128.9"));
        assert!(matches("fd00::/8", "fdab::1") && !matches("0.0.0.0/0", "::1"));
        for text in ["", "10.0.0.1", "10.0.0.0/33", "::/129", "eth0/8"] {
            assert!(text.parse::<Interface>().is_err(), "{text}");
        }
    }

    #[tokio::test]
    async fn a_listener_keeps_to_its_interface_and_ports() {
        let mut network = Network { interface: "127.0.0.0/8".parse().ok(), ports: None };
        let (taken, beacon) = network.listen(String::new()).unwrap();
        assert_eq!(beacon.candidates(), [Endpoint::of(taken.local_addr().unwrap(), true)]);

        network.ports = Some(beacon.port..=beacon.port);
        assert!(matches!(network.listen(String::new()), Err(NetworkError::NoPort(_))));
        network.interface = "no-such0".parse().ok();
        assert!(network.addresses().unwrap_err().to_string().contains("lo 127.0.0.1"));
    }
}
