//! How much memory a rank's processes hold, with each shared page counted once.
//!
//! The kernel walks a process's page tables to give that figure, which takes long for a large one.
//! So it is asked only when cheap counters show that the limit may have been passed.

use std::{collections::BTreeMap, fs};

use crate::node::tree::Process;

/// The last exact figure for one rank, and its processes' counters at that time.
#[derive(Debug, Default)]
pub(super) struct Gauge {
    bytes: u64,
    /// Resident pages and page faults, by process id.
    counters: BTreeMap<i32, (u64, u64)>,
}

impl Gauge {
    /// The bytes that `processes` hold, if that is more than `limit`.
    pub fn over(&mut self, limit: u64, processes: &[Process]) -> Option<u64> {
        if self.most_bytes(processes) <= limit {
            return None;
        }
        let measure = || processes.iter().map(proportional_bytes).sum::<u64>();
        self.bytes = measure();
        if self.bytes > limit {
            // A process that exits between two readings has its share counted twice.
            self.bytes = self.bytes.min(measure());
        }
        let counters = |it: &Process| (it.pid.as_raw_pid(), (it.resident_pages, it.faults));
        self.counters = processes.iter().map(counters).collect();
        Some(self.bytes).filter(|&bytes| bytes > limit)
    }

    /// An upper bound. Writing to a shared page copies it, which shows only as a fault.
    fn most_bytes(&self, processes: &[Process]) -> u64 {
        let new_pages = |it: &Process| {
            let (pages, faults) = self.counters.get(&it.pid.as_raw_pid()).unwrap_or(&(0, 0));
            it.resident_pages.saturating_sub(*pages) + it.faults.saturating_sub(*faults)
        };
        let grown = self.bytes + processes.iter().map(new_pages).sum::<u64>() * page_bytes();
        grown.min(processes.iter().map(resident_bytes).sum())
    }
}

fn page_bytes() -> u64 {
    rustix::param::page_size() as u64
}

fn resident_bytes(process: &Process) -> u64 {
    process.resident_pages * page_bytes()
}

/// Its private pages, and its share of each shared one. If that is hidden, every page counts.
fn proportional_bytes(process: &Process) -> u64 {
    let read = |name| fs::read(format!("/proc/{}/{name}", process.pid));
    // Some sandboxes have only the long form.
    match read("smaps_rollup").or_else(|_| read("smaps")) {
        Ok(text) => sum_of_pss(&String::from_utf8_lossy(&text)),
        Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
            resident_bytes(process)
        }
        Err(_) if rustix::process::test_kill_process(process.pid).is_err() => 0,
        Err(_) => resident_bytes(process),
    }
}

fn sum_of_pss(smaps: &str) -> u64 {
    let kibibytes = |line: &str| line.strip_prefix("Pss:")?.split_whitespace().next()?.parse().ok();
    smaps.lines().filter_map(kibibytes).map(|size: u64| size << 10).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_proportional_size_of_each_mapping_counts() {
        let smaps = "Rss: 900 kB\nPss:   3 kB\nPss_Anon: 2 kB\nSwapPss: 7 kB\nPss: 4 kB\n";
        assert_eq!(sum_of_pss(smaps), 7 << 10);
    }
}
