//! Listing the network's interfaces where netlink is refused, which `getifaddrs` needs.
#![allow(unsafe_code)]

use std::{io, mem, net::IpAddr, os::fd::AsRawFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

const MOST_ADDRESSES: usize = 1024;

/// Each IPv4 address, with its interface's name. See `SIOCGIFCONF` in netdevice(7).
pub fn ipv4_interfaces() -> io::Result<Vec<(String, IpAddr)>> {
    let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    // SAFETY: all zeroes is a valid entry, and the kernel writes no more than the length given.
    // It puts an IPv4 address in each entry that it counts.
    unsafe {
        let mut entries = vec![mem::zeroed::<libc::ifreq>(); MOST_ADDRESSES];
        let mut list: libc::ifconf = mem::zeroed();
        list.ifc_len = size_of_val(&entries[..]) as _;
        list.ifc_ifcu.ifcu_req = entries.as_mut_ptr();
        if libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFCONF as _, &raw mut list) != 0 {
            return Err(io::Error::last_os_error());
        }
        entries.truncate(list.ifc_len as usize / size_of::<libc::ifreq>());
        let describe = |entry: &libc::ifreq| {
            let name = entry.ifr_name.iter().map(|&byte| byte as u8).take_while(|&byte| byte != 0);
            let address = (&raw const entry.ifr_ifru).cast::<libc::sockaddr_in>().read_unaligned();
            (name.map(char::from).collect(), address.sin_addr.s_addr.to_ne_bytes().into())
        };
        Ok(entries.iter().map(describe).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_every_ipv4_address_that_the_c_library_does() {
        let (found, mut usual) = (ipv4_interfaces().unwrap(), crate::resources::interfaces());
        usual.retain(|(_, address)| address.is_ipv4());
        assert!(!usual.is_empty() && usual.iter().all(|it| found.contains(it)), "{found:?}");
    }
}
