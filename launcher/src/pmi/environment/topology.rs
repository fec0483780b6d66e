//! A node's hardware, discovered once by hwloc's own tool rather than by every rank of MPICH.

use std::{
    cell::OnceCell,
    fs::{self, File},
    io,
    os::fd::AsRawFd,
    path::Path,
    process::{self, Stdio},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::{MemfdFlags, memfd_create},
    process::{Pid, PidfdFlags, pidfd_open},
};

use super::Command;

const TOOL: &str = "bin/lstopo-no-graphics";
/// The objects that MPICH itself would keep.
const OPTIONS: [&str; 5] = ["--whole-io", "--no-icaches", "--of", "xml", "-"];
/// The shepherd does nothing else meanwhile.
const PATIENCE: Timespec = Timespec { tv_sec: 2, tv_nsec: 0 };

/// The tool, and its output once a rank has asked for that.
pub(in crate::pmi) struct TopologyFile {
    tool: process::Command,
    file: OnceCell<Option<File>>,
}

impl TopologyFile {
    /// The tool must be of the same installation as `libhwloc`, so that the two agree on the format.
    pub(super) fn by_tool_of(
        libhwloc: &Path,
        command: &Command,
        settings: &[(String, String)],
    ) -> Option<Self> {
        let library = fs::canonicalize(libhwloc).ok()?;
        let mut places = library.ancestors().skip(2).take(2).map(|prefix| prefix.join(TOOL));
        let mut tool = process::Command::new(places.find(|tool| tool.is_file())?);
        tool.args(OPTIONS).env_clear().envs(command.variables).envs(settings.iter().cloned());
        tool.stdin(Stdio::null()).stderr(Stdio::null());
        Some(Self { tool, file: OnceCell::new() })
    }

    pub(super) fn tool(&self) -> &Path {
        self.tool.get_program().as_ref()
    }

    /// Where ranks can read it. The first call runs the tool; if that fails, they do without.
    pub fn path(&mut self) -> Option<String> {
        let file = self.file.get_or_init(|| output_of(&mut self.tool).ok().flatten()).as_ref()?;
        Some(format!("/proc/{}/fd/{}", process::id(), file.as_raw_fd()))
    }
}

fn output_of(tool: &mut process::Command) -> io::Result<Option<File>> {
    let file = File::from(memfd_create(c"topology.xml", MemfdFlags::CLOEXEC)?);
    let mut child = tool.stdout(file.try_clone()?).spawn()?;
    let ended = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())
        .and_then(|child| poll(&mut [PollFd::new(&child, PollFlags::IN)], Some(&PATIENCE)));
    if ended != Ok(1) {
        child.kill()?;
    }
    Ok(child.wait()?.success().then_some(file))
}
