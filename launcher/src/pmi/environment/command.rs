//! What a rank will execute, and the program behind the wrappers that we can see through.
//!
//! A wrapper that might choose another MPI, or settings for it, hides the program: what we set
//! could then override a site's files that we never read.

mod open_mpi;

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use rustix::fs::{Access, access};

pub(crate) use self::open_mpi::UsesOpenMpi;
use crate::preload::locate;

/// Programs that take options and then run a command, with the variables that they were given.
const PREFIXES: [&str; 9] =
    ["chrt", "ionice", "nice", "nohup", "numactl", "stdbuf", "taskset", "time", "timeout"];
const SHELLS: [&str; 3] = ["sh", "bash", "dash"];
/// How the names begin of the variables that decide what MPI loads and reads.
const TELLING: [&str; 10] =
    ["LD_", "OPAL_", "OMPI_", "UCX_", "HWLOC_", "MPIR_", "PYTHON", "PATH", "HOME", "BASH_ENV"];
const MAX_WRAPPERS: usize = 8;
const MAX_SCRIPT_BYTES: usize = 4096;

/// One of a job's programs, as its ranks will start it.
pub(crate) struct Command<'a> {
    pub file: &'a Path,
    pub arguments: Vec<String>,
    pub directory: &'a Path,
    /// The variables that its ranks inherit.
    pub variables: &'a BTreeMap<OsString, OsString>,
}

impl Command<'_> {
    pub(super) fn get(&self, name: &str) -> Option<&OsStr> {
        self.variables.get(OsStr::new(name)).map(OsString::as_os_str)
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.variables.keys().filter_map(|name| name.to_str())
    }

    /// The binary that the rank ends up in, if we can be sure of it.
    pub(super) fn program(&self) -> Option<PathBuf> {
        let (mut file, mut arguments) = (self.file.to_owned(), self.arguments.clone());
        for _ in 0..MAX_WRAPPERS {
            let mut words = match file.file_name()?.to_str().unwrap_or_default() {
                "env" => without_assignments(arguments)?,
                name if PREFIXES.contains(&name) => {
                    arguments.into_iter().skip_while(|word| self.find(word).is_none()).collect()
                }
                name if SHELLS.contains(&name) => self.run_by_shell(&arguments)?,
                _ => match start_of(&file)?.lines().next()?.strip_prefix("#!") {
                    Some(line) => {
                        let interpreter = line.trim().splitn(2, [' ', '\t']).map(str::trim);
                        let words = interpreter.chain([file.to_str()?]).map(String::from);
                        words.chain(arguments).collect()
                    }
                    None => return Some(file),
                },
            };
            file = self.find(words.first()?)?;
            arguments = words.split_off(1);
        }
        None
    }

    fn find(&self, name: &str) -> Option<PathBuf> {
        locate(name.as_ref(), self.get("PATH"), self.directory)
            .filter(|file| access(file, Access::EXEC_OK).is_ok())
    }

    fn run_by_shell(&self, arguments: &[String]) -> Option<Vec<String>> {
        if self.get("BASH_ENV").is_some() {
            return None;
        }
        match &arguments[arguments.iter().take_while(|word| is_strictness(word)).count()..] {
            [option, script, rest @ ..] if option == "-c" => {
                last_command(script, rest.get(1..).unwrap_or_default())
            }
            [file, rest @ ..] => {
                let script = start_of(&self.directory.join(file))?;
                last_command(&script, rest).filter(|_| script.len() < MAX_SCRIPT_BYTES)
            }
            [] => None,
        }
    }
}

/// Nothing for a pipe or a device, which reading would empty.
fn start_of(file: &Path) -> Option<String> {
    let mut start = Vec::with_capacity(MAX_SCRIPT_BYTES);
    let file = File::open(file.is_file().then_some(file)?).ok()?;
    file.take(MAX_SCRIPT_BYTES as u64).read_to_end(&mut start).ok()?;
    Some(String::from_utf8_lossy(&start).into())
}

/// Such as `-eu`.
fn is_strictness(word: &str) -> bool {
    word.strip_prefix('-').is_some_and(|flags| flags.chars().all(|flag| "eux".contains(flag)))
}

/// What follows the leading assignments, unless one of those matters to MPI.
fn without_assignments(mut words: Vec<String>) -> Option<Vec<String>> {
    let rest = words.split_off(words.iter().take_while(|word| word.contains('=')).count());
    (!words.iter().any(|word| matters(word))).then_some(rest)
}

/// Anything but a plain name, such as `$SETTINGS`, may stand for any variables.
fn matters(assignment: &str) -> bool {
    let name = assignment.split('=').next().unwrap_or_default();
    !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        || TELLING.iter().any(|telling| name.starts_with(telling))
}

/// The command on a script's last line, if the others only set limits and unrelated variables.
fn last_command(script: &str, arguments: &[String]) -> Option<Vec<String>> {
    let mut commands = Vec::new();
    for line in script.lines() {
        let words = shlex::split(line).filter(|words| !words.concat().contains([';', '&', '|']))?;
        let words = without_assignments(words)?;
        match words.split_first() {
            None => {}
            Some((first, _)) if first == "ulimit" => {}
            Some((first, flags)) if first == "set" && flags.iter().all(|it| is_strictness(it)) => {}
            Some((first, rest)) if first == "export" && !rest.iter().any(|it| matters(it)) => {}
            Some((first, rest)) if first == "exec" => commands.push(rest.to_vec()),
            Some(_) => commands.push(words),
        }
    }
    let [command] = commands.as_slice() else { return None };
    let expand = |word: &String| match word.as_str() {
        "$@" | "$*" => arguments.to_vec(),
        _ => vec![word.clone()],
    };
    Some(command.iter().flat_map(expand).collect())
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::PermissionsExt};

    use super::*;

    /// Whether `line` is seen to run `./app`, where `./wrap` holds `script`.
    fn sees_through(line: &str, script: &str) -> bool {
        let directory = tempfile::tempdir().unwrap();
        let directory = directory.path();
        for (name, text) in [("app", "\x7fELF"), ("wrap", script)] {
            fs::write(directory.join(name), text).unwrap();
            fs::set_permissions(directory.join(name), fs::Permissions::from_mode(0o700)).unwrap();
        }
        let variables = &[("PATH".into(), "/usr/bin:/bin".into())].into();
        let arguments = shlex::split(line).unwrap();
        let command = Command { file: "/usr/bin/env".as_ref(), arguments, directory, variables };
        command.program().is_some_and(|program| program == directory.join("app"))
    }

    #[test]
    fn a_program_is_found_behind_wrappers_that_cannot_change_its_mpi() {
        for line in ["A=1 nice -n 5 timeout 1m ./app x", "sh -e -c 'exec ./app'"] {
            assert!(sees_through(line, ""), "{line}");
        }
        let script = "#!/usr/bin/env sh\n# It's a wrapper\nset -eu\nulimit -s unlimited\n\
                      export GPU=$OMPI_COMM_WORLD_LOCAL_RANK\nexec \"$@\"\n";
        assert!(sees_through("./wrap ./app input", script));
        assert!(sees_through("sh wrap", "N=1 ./app"));
    }

    #[test]
    fn a_wrapper_that_might_hides_it() {
        for line in ["LD_LIBRARY_PATH=x ./app", "-i ./app", "sh -c 'cd x; ./app'", "sh -l wrap"] {
            assert!(!sees_through(line, "./app"), "{line}");
        }
        for line in [
            "module load mpi",
            ". ./profile",
            "export A OPAL_PREFIX=x",
            "UCX_TLS=tcp",
            "export $(cat site.env)",
            "export $SETTINGS",
        ] {
            assert!(!sees_through("./wrap ./app", &format!("#!/bin/sh\n{line}\n$@")), "{line}");
        }
        assert!(!sees_through("./wrap", "#!/bin/sh\nexec ./wrap"));
    }
}
