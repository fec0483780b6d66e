//! Finding this process's open descriptors, so that a long-lived child can be kept from them.

use std::{fs, os::fd::RawFd};

use rustix::process::{Resource, getrlimit};

/// Linux's default for the highest limit on open files. A container's may be a billion.
const MOST_DESCRIPTORS: u64 = 1 << 20;

/// Numbers among which are all open descriptors but the standard streams. Some are not open.
pub fn open_descriptors() -> Vec<RawFd> {
    let Ok(entries) = fs::read_dir("/proc/self/fd") else {
        let limit = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
        return (3..limit.min(MOST_DESCRIPTORS) as RawFd).collect();
    };
    let numbers = entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    numbers.filter(|&number| number > 2).collect()
}
