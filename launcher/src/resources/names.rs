//! Which names mean this host.
//!
//! A slow name server would stall every launch, so one is asked only about a name that is this
//! host's own with a domain added.

use std::{
    collections::BTreeMap,
    ffi::CStr,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, ToSocketAddrs},
    sync::LazyLock,
};

use parking_lot::Mutex;

static ADDRESSES: LazyLock<Vec<IpAddr>> = LazyLock::new(|| {
    let loopback = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
    interfaces().into_iter().map(|(_, address)| address).chain(loopback).collect()
});

use crate::system;

/// This host's name, as the kernel has it.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Whether `name` is `localhost`, one of this host's own names or an address of its interfaces.
pub fn is_this_host(name: &str) -> bool {
    static KERNELS: LazyLock<String> = LazyLock::new(host_name);
    static OTHERS: LazyLock<Vec<String>> = LazyLock::new(|| {
        let hosts_file = std::fs::read_to_string("/etc/hosts").unwrap_or_default();
        let mut names = own_names(&KERNELS, &hosts_file, &ADDRESSES);
        names.extend(std::env::var("SLURMD_NODENAME"));
        names
    });
    if let Ok(address) = name.parse() {
        return ADDRESSES.contains(&address);
    }
    let is = |own: &str| own.eq_ignore_ascii_case(name);
    let has_own_start = || name.contains('.') && short(name).eq_ignore_ascii_case(short(&KERNELS));
    is("localhost")
        || is(&KERNELS)
        || OTHERS.iter().any(|own| is(own))
        || has_own_start() && resolves_to_this_host(name)
}

fn short(name: &str) -> &str {
    name.split('.').next().unwrap_or(name)
}

/// Asks once for each name, so that every part of a launch gets the same answer.
fn resolves_to_this_host(name: &str) -> bool {
    static ANSWERS: Mutex<BTreeMap<String, bool>> = Mutex::new(BTreeMap::new());
    *ANSWERS.lock().entry(name.to_owned()).or_insert_with(|| {
        let mut found = (name, 0).to_socket_addrs().into_iter().flatten();
        found.any(|it| ADDRESSES.contains(&it.ip()))
    })
}

/// The host's short name, and those that the hosts file gives beside its name or for one of its
/// `addresses`. Loopback's names do not count: people send unwanted hosts there.
fn own_names(host_name: &str, hosts_file: &str, addresses: &[IpAddr]) -> Vec<String> {
    let is_own_address = |text: &str| {
        text.parse()
            .is_ok_and(|address: IpAddr| !address.is_loopback() && addresses.contains(&address))
    };
    let mut names = vec![short(host_name).to_owned()];
    for line in hosts_file.lines() {
        let mut words = line.split('#').next().unwrap_or(line).split_whitespace();
        let has_own_address = words.next().is_some_and(is_own_address);
        if has_own_address || words.clone().any(|name| name.eq_ignore_ascii_case(host_name)) {
            names.extend(words.map(String::from));
        }
    }
    names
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
            return system::ipv4_interfaces().unwrap_or_default();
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
        assert!(!is_this_host("127.0.0.2") && !is_this_host("another"));
    }

    #[test]
    fn the_hosts_file_supplies_the_full_name() {
        let file = "10.0.0.1 n1.east n1 # n2\n10.0.0.2 n1.west\n10.1.0.1 n1-ib\n127.0.0.1 ads\n";
        let addresses = ["10.1.0.1", "127.0.0.1"].map(|text| text.parse().unwrap());
        assert_eq!(own_names("n1", file, &addresses), ["n1", "n1.east", "n1", "n1-ib"]);
    }
}
