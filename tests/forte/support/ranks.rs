//! Starting ranks across a site, and finding the processes around them.

use std::{fs, process::Command};

use serde_json::Value;

use super::{Running, Site};

impl Site {
    /// `forte run -n RANKS OPTIONS sh -c SCRIPT`, over every node, however few slots there are.
    pub fn spread(&self, ranks: u32, options: &str, script: &str) -> Command {
        self.run(&format!("-n {ranks} --oversubscribe --map-by node {options}"), script)
    }

    /// A line of `sh`, in which `forte` uses this site.
    pub fn shell(&self, line: &str) -> Command {
        let mut command = self.command("sh");
        command.args(["-c", line]);
        command
    }

    /// A node's entry in `forte cluster status`.
    pub fn agent(&self, name: &str) -> Value {
        let status = self.json("cluster status");
        status["nodes"].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap().clone()
    }
}

impl Running {
    /// Waits for `count` lines on stdout, and returns the process ids on them.
    #[track_caller]
    pub fn wait_for_pids(&self, count: usize) -> Vec<u32> {
        let stdout = self.wait_for_stdout("\n", count);
        stdout.split_whitespace().filter_map(|word| word.parse().ok()).collect()
    }
}

/// A number from `/proc/PID/status`, such as `PPid` or `VmHWM` (in KiB).
pub fn process_status(pid: u32, field: &str) -> u32 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

/// Script that waits until the test creates the file `go`.
pub const AWAIT_GO: &str = "until [ -e go ]; do sleep 0.02; done";

/// Idles, but runs traps at once. Each sleep is short, since one that is being forked misses a signal.
pub const IDLE: &str = "while :; do sleep 0.1 & wait; done";

/// Bytes of every value, in no short cycle.
pub fn noise(length: usize) -> Vec<u8> {
    let words =
        (0u64..).map(|n| n.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29).to_le_bytes());
    words.take(length.div_ceil(8)).collect::<Vec<_>>().as_flattened()[..length].to_vec()
}
