//! What `/proc` says of a process that a rank left running: whose it is, whether the ranks' output
//! goes through it, and what to call it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
    fs::{self, File},
    io::Read,
    os::{
        fd::BorrowedFd,
        unix::fs::{FileTypeExt, MetadataExt},
    },
};

use forte_statemachine::Rank;
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::{Pid, test_kill_process},
};

use crate::node::tree::{Process, file_of};

/// How many different commands a description names, and how many process ids for each.
const COMMANDS_NAMED: usize = 10;
const IDS_NAMED: usize = 5;

/// How much of a command line is shown.
const COMMAND_BYTES: usize = 120;

/// A pipe, a socket or a terminal: its device and its inode.
type Channel = (u64, u64);

/// The rank and incarnation that a process descends from, if it has kept its environment.
pub(super) fn origin(pid: Pid) -> Option<(Rank, u32)> {
    let environment = fs::read(file_of(pid, "environ")?).ok()?;
    let number = |prefix: &[u8]| {
        let value = environment.split(|&byte| byte == 0).find_map(|it| it.strip_prefix(prefix))?;
        str::from_utf8(value).ok()?.parse().ok()
    };
    Some((Rank(number(b"FORTE_RANK=")?), number(b"FORTE_RESTARTS=")?))
}

/// The channels that one process has open.
#[derive(Debug, Default)]
pub(super) struct Channels {
    all: Vec<Channel>,
    /// Those that it reads as a filter would.
    inputs: Vec<Channel>,
    /// It holds the output and has closed its standard input, as a filter may once it has read all.
    has_closed_input: bool,
}

impl Channels {
    /// `own_input` holds the inodes of the pipes that bring the job's standard input.
    pub fn of(process: &Process, own_input: &[u64], output: &BTreeSet<Channel>) -> Self {
        let mut channels = Self::default();
        let (mut has_stdin, mut is_worker, mut side_inputs) = (false, false, Vec::new());
        let entries = file_of(process.pid, "fd").and_then(|directory| fs::read_dir(directory).ok());
        for entry in entries.into_iter().flatten().flatten() {
            let is_stdin = entry.file_name() == "0";
            has_stdin |= is_stdin;
            let Ok(file) = fs::metadata(entry.path()) else { continue };
            let (kind, channel) = (file.file_type(), (file.dev(), file.ino()));
            if kind.is_fifo() || kind.is_char_device() {
                channels.all.push(channel);
            }
            let is_pipe = kind.is_fifo() && !own_input.contains(&file.ino());
            if is_stdin && (is_pipe || kind.is_socket()) {
                channels.inputs.push(channel);
            } else if is_pipe && !output.contains(&channel) {
                // The link's own mode says how the file was opened.
                let is_read = entry.metadata().is_ok_and(|link| link.mode() & 0o400 != 0);
                let is_named = fs::read_link(entry.path()).is_ok_and(|to| to.is_absolute());
                match (is_read, is_named) {
                    (true, true) => channels.inputs.push(channel),
                    (true, false) => side_inputs.push(channel),
                    (false, _) => is_worker |= entry.file_name() != "1" && entry.file_name() != "2",
                }
            }
        }
        // A worker of a pool reads pipes too, but it also has one on which to answer its parent.
        if !is_worker {
            channels.inputs.extend(side_inputs);
        }
        // A shell has its background commands ignore SIGQUIT, and `sleep 9 <&- &` has read nothing.
        channels.has_closed_input =
            !has_stdin && channels.holds(output) && !process.ignores(libc::SIGQUIT);
        channels
    }

    /// Whether it may have data inside it that a rank wrote.
    pub fn is_filter(&self) -> bool {
        !self.inputs.is_empty() || self.has_closed_input
    }

    fn holds(&self, output: &BTreeSet<Channel>) -> bool {
        self.all.iter().any(|channel| output.contains(channel))
    }
}

/// Whether any process can still write to one of the shepherd's `source`s.
pub(super) fn has_writer(source: BorrowedFd<'_>) -> bool {
    let mut watched = [PollFd::from_borrowed_fd(source, PollFlags::IN)];
    poll(&mut watched, Some(&Timespec::default())).is_err()
        || !watched[0].revents().contains(PollFlags::HUP)
}

/// The channel by which ranks write to one of the shepherd's `source`s.
pub(super) fn writing_end(source: BorrowedFd<'_>) -> Option<Channel> {
    // A pipe's two ends share an inode, and a terminal's do not.
    let file = match rustix::pty::ptsname(source, Vec::new()) {
        Ok(terminal) => rustix::fs::stat(terminal),
        Err(_) => rustix::fs::fstat(source),
    };
    file.ok().map(|file| (file.st_dev, file.st_ino))
}

/// Which of `processes` could write to `output`, directly or through a filter.
pub(super) fn holders(processes: &[Channels], mut output: BTreeSet<Channel>) -> Vec<bool> {
    loop {
        let found: Vec<_> = processes.iter().map(|it| it.holds(&output)).collect();
        let known = output.len();
        let holders = processes.iter().zip(&found).filter(|(_, holds)| **holds);
        output.extend(holders.flat_map(|(it, _)| &it.inputs));
        if output.len() == known {
            return found;
        }
    }
}

/// Names `processes` on one line of bounded length. Call it before they are signalled.
pub(super) fn describe<'a>(processes: impl IntoIterator<Item = &'a Process>) -> Option<String> {
    // One with no memory has exited already.
    let alive = processes.into_iter().filter(|process| process.resident_pages > 0);
    list(alive.filter_map(|process| Some((command_of(process.pid)?, process.pid.as_raw_pid()))))
}

fn command_of(pid: Pid) -> Option<Vec<u8>> {
    let read = |name| {
        let mut bytes = Vec::new();
        let file = File::open(file_of(pid, name)?).ok()?;
        file.take(COMMAND_BYTES as u64 + 1).read_to_end(&mut bytes).ok()?;
        Some(bytes).filter(|bytes| !bytes.is_empty())
    };
    let is_hidden = || {
        !file_of(pid, "stat").is_some_and(|file| file.exists()) && test_kill_process(pid).is_ok()
    };
    read("cmdline").or_else(|| read("comm")).or_else(|| is_hidden().then(|| b"?".into()))
}

fn list(processes: impl Iterator<Item = (Vec<u8>, i32)>) -> Option<String> {
    let mut by_command = BTreeMap::<_, Vec<_>>::new();
    processes.for_each(|(command, pid)| by_command.entry(command).or_default().push(pid));
    let mut groups = Vec::from_iter(by_command);
    groups.iter_mut().for_each(|(_, pids)| pids.sort_unstable());
    groups.sort_by_key(|(_, pids)| pids[0]);

    let mut parts = Vec::new();
    for (command, pids) in groups.iter().take(COMMANDS_NAMED) {
        let mut ids = Vec::from_iter(pids.iter().take(IDS_NAMED).map(i32::to_string)).join(", ");
        if pids.len() > IDS_NAMED {
            let _ = write!(ids, " and {} more", pids.len() - IDS_NAMED);
        }
        let noun = if pids.len() == 1 { "pid" } else { "pids" };
        parts.push(format!("`{}` ({noun} {ids})", printable(command)));
    }
    let unnamed: usize = groups.iter().skip(COMMANDS_NAMED).map(|(_, pids)| pids.len()).sum();
    parts.extend((unnamed > 0).then(|| format!("and {unnamed} more")));
    (!parts.is_empty()).then(|| parts.join(", "))
}

/// A command line on one line, with nothing in it that a terminal would act on.
fn printable(command: &[u8]) -> String {
    let start = String::from_utf8_lossy(&command[..command.len().min(COMMAND_BYTES)]);
    let mut shown = String::new();
    for character in start.trim_end_matches(['\0', '\n']).chars() {
        match character {
            '\0' => shown.push(' '),
            '"' | '\'' | '\\' => shown.push(character),
            _ => shown.extend(character.escape_debug()),
        }
    }
    shown + if command.len() > COMMAND_BYTES { "..." } else { "" }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_cannot_act_on_the_terminal_or_start_a_line() {
        let command = "é\0\x1b[2J\nforte: 'x'\u{202e}\0".as_bytes();
        assert_eq!(printable(command), r"é \u{1b}[2J\nforte: 'x'\u{202e}");
    }

    #[test]
    fn thousands_of_processes_fit_on_one_line_and_all_are_counted() {
        let same = (1..=3000).map(|pid| (b"sleep\0".to_vec(), pid));
        let different = (4000..5000).map(|pid| (format!("{pid:0>500}").into_bytes(), pid));
        let line = list(same.chain(different.map(|(name, pid)| (name[380..].repeat(2), pid))));
        let line = line.unwrap();
        assert!(line.starts_with("`sleep` (pids 1, 2, 3, 4, 5 and 2995 more), `000"), "{line}");
        assert!(line.ends_with("4008...` (pid 4008), and 991 more") && line.len() < 1500, "{line}");
    }

    #[test]
    fn a_process_that_writes_to_a_filter_holds_the_output_too() {
        let open = |all: &[u64], inputs: &[u64]| Channels {
            all: all.iter().map(|&inode| (0, inode)).collect(),
            inputs: inputs.iter().map(|&inode| (0, inode)).collect(),
            has_closed_input: false,
        };
        let processes =
            [open(&[3], &[]), open(&[3, 2], &[3]), open(&[2, 1], &[2]), open(&[9], &[9])];
        assert_eq!(holders(&processes, [(0, 1)].into()), [true, true, true, false]);
    }
}
