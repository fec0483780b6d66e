//! Asks the kernel who owns the other end of a loopback TCP connection.
//!
//! sock_diag(7) is quick, but gVisor lacks it and containers may forbid it. `/proc/net/tcp` lists
//! every socket of the machine.

use std::{fs, io, net::SocketAddrV4};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const TCP_ESTABLISHED: u8 = 1;
const HEADER_BYTES: usize = 16;
/// Where `idiag_state` and `idiag_uid` are in an `inet_diag_msg`.
const STATE_OFFSET: usize = 1;
const UID_OFFSET: usize = 64;
/// The table is read a page at a time, and may skip a socket when others close meanwhile.
const TABLE_READS: usize = 3;

/// The user whose open socket at `peer` is connected to `server`, if there is one.
pub(super) fn owner(peer: SocketAddrV4, server: SocketAddrV4) -> io::Result<Option<u32>> {
    let refusal = match by_netlink(peer, server) {
        Ok(Some(user)) => return Ok(Some(user)),
        // A kernel without its `tcp_diag` module finds no socket at all, not even our own end.
        Ok(None) if matches!(by_netlink(server, peer), Ok(Some(_))) => return Ok(None),
        Ok(None) => io::ErrorKind::Unsupported.into(),
        Err(error) => error,
    };
    let failed = |error| {
        io::Error::other(format!(
            "to see whose it is, Forte needs socket(AF_NETLINK) with sock_diag ({refusal}) \
             or /proc/net/tcp ({error})"
        ))
    };
    for _ in 0..TABLE_READS {
        let table = fs::read_to_string("/proc/net/tcp").map_err(failed)?;
        if let Some(user) = in_table(&table, peer, server) {
            return Ok(Some(user));
        }
    }
    Ok(None)
}

fn in_table(table: &str, peer: SocketAddrV4, server: SocketAddrV4) -> Option<u32> {
    let text = |end: SocketAddrV4| {
        format!("{:08X}:{:04X}", u32::from_ne_bytes(end.ip().octets()), end.port())
    };
    let wanted = format!(" {} {} {TCP_ESTABLISHED:02X} ", text(peer), text(server));
    let (_, rest) = table.split_once(&wanted)?;
    // The queues, the timer and the retransmissions come first.
    rest.split_whitespace().nth(3)?.parse().ok()
}

fn by_netlink(peer: SocketAddrV4, server: SocketAddrV4) -> io::Result<Option<u32>> {
    let address = |end: SocketAddrV4| [end.ip().octets(), [0; 4], [0; 4], [0; 4]].concat();
    let request = [
        &[libc::AF_INET as u8, libc::IPPROTO_TCP as u8, 0, 0][..],
        &u32::MAX.to_ne_bytes(), // in any state
        &peer.port().to_be_bytes(),
        &server.port().to_be_bytes(),
        &address(peer),
        &address(server),
        &[0; 4],    // on any interface
        &[0xff; 8], // with any cookie
    ]
    .concat();
    let message = [
        &((HEADER_BYTES + request.len()) as u32).to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8], // sequence number and port
        &request,
    ]
    .concat();

    let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::SOCK_DIAG));
    let socket =
        rustix::net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, protocol)?;
    rustix::net::send(&socket, &message, SendFlags::empty())?;
    // The kernel answers within the send.
    let mut reply = [0; HEADER_BYTES + UID_OFFSET + 4];
    rustix::net::recv(&socket, &mut reply, RecvFlags::DONTWAIT)?;

    // An error has another type. A closed socket has no owner, but would read as root's.
    let found = reply[4..6] == SOCK_DIAG_BY_FAMILY.to_ne_bytes()
        && reply[HEADER_BYTES + STATE_OFFSET] == TCP_ESTABLISHED;
    Ok(reply.last_chunk().filter(|_| found).map(|&uid| u32::from_ne_bytes(uid)))
}

#[cfg(test)]
mod tests {
    use std::net::{SocketAddr, TcpListener, TcpStream};

    use super::*;

    #[test]
    fn an_open_connection_has_an_owner_and_a_closed_one_has_none() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (SocketAddr::V4(peer), SocketAddr::V4(server)) =
            (client.local_addr().unwrap(), client.peer_addr().unwrap())
        else {
            panic!("not IPv4")
        };
        let both_ways = || {
            let table = fs::read_to_string("/proc/net/tcp").unwrap();
            [owner(peer, server).unwrap(), in_table(&table, peer, server)]
        };
        assert_eq!(both_ways(), [Some(rustix::process::geteuid().as_raw()); 2]);
        drop(client);
        assert_eq!(both_ways(), [None; 2]);
    }
}
