//! A node's hardware, discovered once by hwloc's own tool rather than by every rank of MPICH.

use std::{
    cell::OnceCell,
    fs::{self, File},
    io::{self, Read, Write},
    os::{
        fd::OwnedFd,
        unix::{fs::OpenOptionsExt, net::UnixStream},
    },
    path::{Path, PathBuf},
    process::{self, Stdio},
    time::Duration,
};

use super::Command;

const TOOL: &str = "bin/lstopo-no-graphics";
/// The objects that MPICH itself would keep.
const OPTIONS: [&str; 5] = ["--whole-io", "--no-icaches", "--of", "xml", "-"];
/// How long the tool may be silent. The shepherd does nothing else meanwhile.
const PATIENCE: Duration = Duration::from_secs(2);

/// The tool, and its output once a rank has asked for that.
pub(in crate::pmi) struct TopologyFile {
    tool: process::Command,
    /// Where to put the output. The server chooses that, and deletes the file.
    pub destination: PathBuf,
    is_written: OnceCell<bool>,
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
        Some(Self { tool, destination: PathBuf::new(), is_written: OnceCell::new() })
    }

    pub(super) fn tool(&self) -> &Path {
        self.tool.get_program().as_ref()
    }

    /// Where ranks can read it. The first call runs the tool; if that fails, they do without.
    pub fn path(&mut self) -> Option<String> {
        let mut write = || {
            let xml = output_of(&mut self.tool)?;
            let mut options = File::options();
            options
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(&self.destination)?
                .write_all(&xml)
        };
        let is_there =
            *self.is_written.get_or_init(|| write().is_ok()) && self.destination.exists();
        // A PMI-1 value cannot hold a space.
        let path = self.destination.to_str().filter(|path| is_there && !path.contains([' ', '\n']));
        path.map(Into::into)
    }
}

fn output_of(tool: &mut process::Command) -> io::Result<Vec<u8>> {
    let (mut ours, theirs) = UnixStream::pair()?;
    ours.set_read_timeout(Some(PATIENCE))?;
    let child = tool.stdout(OwnedFd::from(theirs)).spawn();
    // The command holds the other end too.
    tool.stdout(Stdio::null());
    let (mut child, mut output) = (child?, Vec::new());
    let read = ours.read_to_end(&mut output);
    if read.is_err() {
        child.kill()?;
    }
    match child.wait()? {
        status if status.success() => read.map(|_| output),
        status => Err(io::Error::other(status.to_string())),
    }
}
