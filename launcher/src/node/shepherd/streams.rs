//! A starting rank's standard streams: pipes, a terminal where its program needs one, and files.

use std::{
    io,
    os::fd::{OwnedFd, RawFd},
    path::Path,
    rc::Rc,
};

use forte_statemachine::{AutoPty, Exit, JobSpec, Rank};
use rustix::{
    fs::{Mode, open},
    pipe::{PipeFlags, pipe_with},
    pty::{OpenptFlags, openpt, ptsname, unlockpt},
    termios::{OptionalActions, OutputModes, Winsize, tcgetattr, tcsetattr, tcsetwinsize},
};

use super::{
    capture::Capture,
    feed::Feed,
    output_files::{OutputDirectory, OutputFile},
    program::Refusal,
};
use crate::{
    output::Stream,
    pmi::{self, UsesOpenMpi},
    protocol::Assignment,
};

/// What the streams of all ranks of one program have in common.
pub(super) struct Streams {
    terminal: Terminal,
    files: Option<OutputDirectory>,
}

/// Whether standard output is a pseudo-terminal.
#[derive(Clone, Copy)]
enum Terminal {
    No,
    IfPossible,
    Required,
}

/// What keeps the shepherd's end of each stream.
pub(super) struct Ends<'a> {
    pub capture: &'a mut Capture,
    pub feed: &'a mut Feed,
    /// Moves a descriptor out of the way of starting processes.
    pub set_aside: &'a dyn Fn(OwnedFd) -> OwnedFd,
}

impl Streams {
    /// `files` is the directory for every job's output files, if this job has any.
    pub fn new(
        assignment: &Assignment,
        command: &pmi::Command,
        files: Option<&Path>,
    ) -> Result<Self, Refusal> {
        let spec = &assignment.spec;
        let files = files.map(|parent| {
            OutputDirectory::claim(parent, assignment.run.job, assignment.world.family)
        });
        let files = files.transpose().map_err(|error| no_files(spec, &error))?;
        Ok(Self { terminal: Terminal::choose(spec, command), files })
    }

    /// Makes one rank's streams, and returns its ends with their numbers.
    pub fn open(
        &self,
        spec: &JobSpec,
        rank: Rank,
        is_sent_input: bool,
        ends: Ends<'_>,
    ) -> Result<Vec<(Rc<OwnedFd>, RawFd)>, Refusal> {
        let io = &spec.io;
        let mut descriptors = Vec::new();
        if io.stdin.includes(rank) && (is_sent_input || io.input.is_some()) {
            let (theirs, ours) = pipe_with(PipeFlags::CLOEXEC)?;
            ends.feed.add(rank, (ends.set_aside)(ours))?;
            descriptors.push((theirs.into(), 0));
        }
        let mut output = |stream, terminal: Terminal| -> Result<Rc<OwnedFd>, Refusal> {
            let copy = self.files.as_ref().map(|files| files.open(rank, stream));
            let copy = copy.transpose().map_err(|error| no_files(spec, &error))?;
            let copy = copy.map(|(file, path)| OutputFile {
                file: (ends.set_aside)(file.into()).into(),
                path,
            });
            let (ours, theirs) = terminal.open()?;
            let keeps_tail = stream == Stream::Stderr || io.merge_stderr;
            ends.capture.tap(rank, stream, (ends.set_aside)(ours), copy, keeps_tail)?;
            Ok(theirs.into())
        };
        let stdout = output(Stream::Stdout, self.terminal)?;
        let stderr =
            if io.merge_stderr { stdout.clone() } else { output(Stream::Stderr, Terminal::No)? };
        descriptors.extend([(stdout, 1), (stderr, 2)]);
        Ok(descriptors)
    }
}

fn no_files(spec: &JobSpec, error: &io::Error) -> Refusal {
    let name = spec.io.output_filename.clone().unwrap_or_default();
    Refusal(Exit::Refused, format!("cannot create output files under {name}: {error}"))
}

impl Terminal {
    fn choose(spec: &JobSpec, command: &pmi::Command) -> Self {
        let enough = match spec.io.auto_pty {
            _ if spec.io.pty => return Self::Required,
            _ if spec.torch.is_some() => return Self::No,
            AutoPty::Never => return Self::No,
            AutoPty::OpenMpi => UsesOpenMpi::Yes,
            AutoPty::PossiblyOpenMpi => UsesOpenMpi::Maybe,
        };
        if command.uses_open_mpi() >= enough { Self::IfPossible } else { Self::No }
    }

    /// Our end, and the rank's.
    fn open(self) -> rustix::io::Result<(OwnedFd, OwnedFd)> {
        match self {
            Self::No => pipe_with(PipeFlags::CLOEXEC),
            // Open MPI's launcher also uses a pipe on a machine that has no terminal to give.
            Self::IfPossible => pseudo_terminal().or_else(|_| pipe_with(PipeFlags::CLOEXEC)),
            Self::Required => pseudo_terminal(),
        }
    }
}

/// A terminal that passes bytes through unchanged.
fn pseudo_terminal() -> rustix::io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = openpt(flags)?;
    unlockpt(&ours)?;
    // By name, since gVisor has no TIOCGPTPEER.
    let theirs = open(ptsname(&ours, Vec::new())?, flags.into(), Mode::empty())?;
    let mut modes = tcgetattr(&theirs)?;
    modes.output_modes.remove(OutputModes::OPOST);
    tcsetattr(&theirs, OptionalActions::Now, &modes)?;
    tcsetwinsize(&theirs, Winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 })?;
    Ok((ours, theirs))
}
