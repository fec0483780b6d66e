//! Finds a program, and explains why one would not start.

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, Read},
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use forte_statemachine::{App, Exit, JobSpec};
use rustix::{
    fs::{Access, access},
    io::Errno,
};

use super::spawn::Step;
use crate::system::{OWN_PROGRAM, limit_hint, own_program, refused};

/// What `execvp` searches when there is no `PATH`.
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// Why a rank did not start.
#[derive(Clone, Debug)]
pub(super) struct Refusal(pub Exit, pub String);

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        Self(Exit::StartFailed, format!("{error}{}", limit_hint(&error)))
    }
}

impl From<rustix::io::Errno> for Refusal {
    fn from(errno: rustix::io::Errno) -> Self {
        io::Error::from(errno).into()
    }
}

/// Where a program's ranks start, and a sentence if that is not where the job was submitted.
pub(super) fn directory(spec: &JobSpec, app: &App) -> Result<(PathBuf, Option<String>), Refusal> {
    let home = home();
    let wanted =
        spec.cwd.iter().chain(&app.cwd).fold(home.clone(), |base, path| base.join(&**path));
    // Looking at `.` in it fails in all the ways in which entering it would.
    match wanted.join(".").metadata() {
        Ok(_) => Ok((wanted, None)),
        Err(error) if spec.cwd_or_home && app.cwd.is_none() && home.is_dir() => {
            let (from, to) = (wanted.display(), home.display());
            let notice = format!("ranks start in {to}, since they cannot enter {from}: {error}");
            Ok((home, Some(notice)))
        }
        Err(error) => Err(bad_directory(&wanted, &error)),
    }
}

/// Where a program's output files go, if it has any, and a sentence if that is not where they were
/// asked for. Making them must not create the job's directory, or later jobs would start in it.
pub(super) fn output_directory(spec: &JobSpec, start: &Path) -> (Option<PathBuf>, Option<String>) {
    let Some(name) = &spec.io.output_filename else { return (None, None) };
    let cwd = spec.cwd.as_deref().map_or(start, Path::new);
    let wanted = cwd.join(&**name);
    match wanted.strip_prefix(cwd) {
        Ok(below) if spec.cwd_or_home && !cwd.join(".").is_dir() => {
            let moved = home().join(below);
            let notice = format!("output files go to {}", moved.display());
            (Some(moved), Some(notice))
        }
        _ => (Some(wanted), None),
    }
}

fn home() -> PathBuf {
    std::env::home_dir().unwrap_or_else(|| "/".into())
}

/// Looks for `name` as a shell in `directory` would, and then, as `mpirun` does, in `directory`.
pub(super) fn find(
    name: &OsStr,
    path: Option<&OsStr>,
    directory: &Path,
) -> Result<PathBuf, Refusal> {
    if name == OWN_PROGRAM {
        return Ok(own_program());
    }
    if name.as_bytes().contains(&b'/') {
        return Ok(name.into());
    }
    let path = std::env::split_paths(path.unwrap_or(DEFAULT_PATH.as_ref()));
    let candidates = path.chain([PathBuf::new()]).map(|entry| directory.join(entry).join(name));
    let mut unusable = None;
    for file in candidates.filter(|candidate| candidate.is_file()) {
        if is_executable(&file) {
            return Ok(file);
        }
        unusable.get_or_insert(file);
    }
    unusable.ok_or_else(|| {
        let (name, directory) = (name.display(), directory.display());
        Refusal(Exit::NotFound, format!("{name}: not in PATH, nor in {directory}"))
    })
}

/// Whether `file` is a script with no `#!` line, which the kernel refuses and a shell runs itself.
pub(super) fn is_bare_script(file: &Path) -> bool {
    is_executable(file)
        && start_of(file).is_some_and(|start| !start.starts_with(b"#!") && !start.contains(&0))
}

fn is_executable(file: &Path) -> bool {
    match access(file, Access::EXEC_OK) {
        // A filter refuses the call itself.
        Err(Errno::NOSYS | Errno::PERM) => file.metadata().is_ok_and(|it| it.mode() & 0o111 != 0),
        answer => answer.is_ok(),
    }
}

fn start_of(file: &Path) -> Option<Vec<u8>> {
    let mut start = Vec::with_capacity(256);
    File::open(file.is_file().then_some(file)?)
        .ok()?
        .take(256)
        .read_to_end(&mut start)
        .ok()
        .map(|_| start)
}

/// Says why `program`, which is relative to `directory`, failed at `step`.
pub(super) fn explain(step: Step, error: &io::Error, program: &Path, directory: &Path) -> Refusal {
    let (name, file) = (program.display(), directory.join(program));
    let (exit, message) = match (step, error.raw_os_error().unwrap_or_default()) {
        (Step::Process, _) | (Step::Execute, libc::ENOMEM | libc::EAGAIN) => {
            (Exit::StartFailed, format!("cannot create a process: {error}{}", limit_hint(error)))
        }
        (Step::Call(call), errno @ (libc::ENOSYS | libc::EPERM)) => {
            (Exit::StartFailed, refused(call)(io::Error::from_raw_os_error(errno)).to_string())
        }
        (Step::Call(call), _) => {
            (Exit::StartFailed, format!("cannot start a process: {call}: {error}"))
        }
        (Step::Binding, _) => (
            Exit::Refused,
            format!(
                "cannot bind to the assigned CPUs: sched_setaffinity: {error}; try --bind-to none"
            ),
        ),
        (Step::Directory, _) => return bad_directory(directory, error),
        (Step::Execute, libc::ENOENT) if file.is_file() => {
            let start = start_of(&file).unwrap_or_default();
            let line =
                start.strip_prefix(b"#!").and_then(|it| it.split(|&byte| byte == b'\n').next());
            (
                Exit::NotFound,
                match line {
                    Some([.., b'\r']) => {
                        format!("{name}: its #! line ends in CR LF; convert it with dos2unix")
                    }
                    Some(line) => format!(
                        "{name}: its interpreter {} is missing",
                        line.trim_ascii().escape_ascii()
                    ),
                    None => format!(
                        "{name}: its dynamic loader is missing; was it built for this system?"
                    ),
                },
            )
        }
        (Step::Execute, libc::ENOENT | libc::ENOTDIR) => {
            (Exit::NotFound, format!("{name}: {error}"))
        }
        (Step::Execute, _) if file.is_dir() => {
            (Exit::NotExecutable, format!("{name}: is a directory"))
        }
        (Step::Execute, _) => (Exit::NotExecutable, format!("{name}: {error}")),
    };
    Refusal(exit, message)
}

fn bad_directory(directory: &Path, error: &io::Error) -> Refusal {
    let directory = directory.display();
    Refusal(Exit::Refused, format!("cannot enter {directory}: {error}; choose another with --wdir"))
}
