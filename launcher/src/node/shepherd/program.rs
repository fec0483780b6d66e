//! Finds a program, and explains why one would not start.

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, Read},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use forte_statemachine::{App, Exit, JobSpec};
use rustix::fs::{Access, access};

use super::spawn::Step;

/// What `execvp` searches when there is no `PATH`.
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// Why a rank did not start.
#[derive(Clone, Debug)]
pub(super) struct Refusal(pub Exit, pub String);

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        Self(Exit::StartFailed, error.to_string())
    }
}

impl From<rustix::io::Errno> for Refusal {
    fn from(errno: rustix::io::Errno) -> Self {
        io::Error::from(errno).into()
    }
}

/// Where a program's ranks start, and a sentence if that is not where the job was submitted.
pub(super) fn directory(spec: &JobSpec, app: &App) -> Result<(PathBuf, Option<String>), Refusal> {
    let home = std::env::home_dir().unwrap_or_else(|| "/".into());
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

/// Looks for `name` as a shell in `directory` would, and then, as `mpirun` does, in `directory`.
pub(super) fn find(
    name: &OsStr,
    path: Option<&OsStr>,
    directory: &Path,
) -> Result<PathBuf, Refusal> {
    if name.as_bytes().contains(&b'/') {
        return Ok(name.into());
    }
    let path = std::env::split_paths(path.unwrap_or(DEFAULT_PATH.as_ref()));
    let candidates = path.chain([PathBuf::new()]).map(|entry| directory.join(entry).join(name));
    let mut unusable = None;
    for file in candidates.filter(|candidate| candidate.is_file()) {
        if access(&file, Access::EXEC_OK).is_ok() {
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
    access(file, Access::EXEC_OK).is_ok()
        && start_of(file).is_some_and(|start| !start.starts_with(b"#!") && !start.contains(&0))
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
        (Step::Process, _) | (Step::Execute, libc::ENOMEM | libc::EAGAIN) => (
            Exit::StartFailed,
            format!("cannot create a process: {error}; see `ulimit -u` and free memory"),
        ),
        (Step::Binding, _) => (
            Exit::Refused,
            format!("cannot bind to the assigned CPUs: {error}; try --bind-to none"),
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
