//! Which names mean this host. No name server is asked: a slow one would stall every launch.

use std::{
    ffi::CStr,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::LazyLock,
};

/// This host's name, as the kernel has it.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Whether `name` is `localhost`, one of this host's own names or an address of its interfaces.
pub fn is_this_host(name: &str) -> bool {
    static ADDRESSES: LazyLock<Vec<IpAddr>> = LazyLock::new(|| {
        let loopback = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        interfaces().into_iter().map(|(_, address)| address).chain(loopback).collect()
    });
    static NAMES: LazyLock<Vec<String>> = LazyLock::new(|| {
        own_names(&host_name(), &std::fs::read_to_string("/etc/hosts").unwrap_or_default())
    });
    match name.parse() {
        Ok(address) => ADDRESSES.contains(&address),
        Err(_) => {
            name.eq_ignore_ascii_case("localhost")
                || NAMES.iter().any(|own| own.eq_ignore_ascii_case(name))
        }
    }
}

/// The host's name, its short form, and the names that the hosts file gives beside it.
fn own_names(host_name: &str, hosts_file: &str) -> Vec<String> {
    let short = host_name.split('.').next().unwrap_or(host_name);
    let lines = hosts_file
        .lines()
        .map(|line| line.split('#').next().unwrap_or(line).split_whitespace().skip(1));
    let is_own = |name: &str| name.eq_ignore_ascii_case(host_name);
    let beside = lines.filter(|names| names.clone().any(is_own)).flatten();
    [host_name, short].into_iter().chain(beside).map(String::from).collect()
}

/// The name and address of each network interface that is up, once for each address.
#[allow(unsafe_code, reason = "only libc lists interfaces")]
pub fn interfaces() -> Vec<(String, IpAddr)> {
    let mut found = Vec::new();
    let mut list = std::ptr::null_mut();
    // SAFETY: on success `list` is a linked list that is valid until it is freed, below. Each
    // entry has a C string as its name, and no address or one of the type that its family says.
    unsafe {
        if libc::getifaddrs(&mut list) != 0 {
            return found;
        }
        for entry in std::iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref()) {
            let address: IpAddr = match entry.ifa_addr.as_ref().map(|any| any.sa_family.into()) {
                Some(libc::AF_INET) => {
                    let socket = entry.ifa_addr.cast::<libc::sockaddr_in>().read_unaligned();
                    socket.sin_addr.s_addr.to_ne_bytes().into()
                }
                Some(libc::AF_INET6) => {
                    let socket = entry.ifa_addr.cast::<libc::sockaddr_in6>().read_unaligned();
                    socket.sin6_addr.s6_addr.into()
                }
                _ => continue,
            };
            if entry.ifa_flags & libc::IFF_UP as u32 != 0 {
                found.push((CStr::from_ptr(entry.ifa_name).to_string_lossy().into(), address));
            }
        }
        libc::freeifaddrs(list);
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_hosts_own_names_and_addresses_are_local() {
        for name in ["LocalHost", "127.0.0.1", "::1", &host_name()] {
            assert!(is_this_host(name), "{name}");
        }
        assert!(interfaces().iter().any(|(_, address)| address.is_loopback()));
        assert!(!is_this_host("127.0.0.2") && !is_this_host(&format!("{}.invalid", host_name())));
    }

    #[test]
    fn the_hosts_file_supplies_the_full_name() {
        let names = own_names("n1", "10.0.0.1 n1.east n1 # n2\n10.0.0.2 n1.west\n");
        assert_eq!(names, ["n1", "n1", "n1.east", "n1"]);
    }
}
