//! Whether a command runs an Open MPI program, directly or behind scripts and wrappers.
//!
//! The answer only chooses between a terminal and a pipe for its output. So scripts are read
//! loosely here, and whatever cannot be followed counts as [`UsesOpenMpi::Maybe`].

use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

use super::{Command, MAX_SCRIPT_BYTES, PREFIXES, SHELLS, start_of};
use crate::{
    pmi::environment::library::{Linkage, mpi4py_of},
    preload::locate,
};

/// The most programs that are looked at for one command.
const MAX_PROGRAMS: usize = 32;

/// Words that stand before a command.
const LEADING_WORDS: [&str; 11] =
    ["!", "{", "command", "do", "elif", "else", "exec", "if", "then", "until", "while"];

/// Words of the shell's own that run no program.
const BUILTINS: [&str; 21] = [
    ":", "[", "[[", "}", "done", "echo", "esac", "exit", "export", "false", "fi", "for", "kill",
    "printf", "read", "set", "test", "trap", "true", "ulimit", "wait",
];

/// How sure it is that a command comes to run Open MPI.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum UsesOpenMpi {
    No,
    Maybe,
    Yes,
}

impl Command<'_> {
    pub fn uses_open_mpi(&self) -> UsesOpenMpi {
        let mut search = Search {
            command: self,
            directory: self.directory.into(),
            script_directory: None,
            programs: 0,
        };
        search.program(self.file, &self.arguments)
    }
}

struct Search<'a> {
    command: &'a Command<'a>,
    /// Where the script has changed to.
    directory: PathBuf,
    script_directory: Option<PathBuf>,
    programs: usize,
}

impl Search<'_> {
    fn program(&mut self, file: &Path, arguments: &[String]) -> UsesOpenMpi {
        self.programs += 1;
        if self.programs > MAX_PROGRAMS {
            return UsesOpenMpi::Maybe;
        }
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        if SHELLS.contains(&&*name) {
            return self.shell(arguments);
        }
        if name == "env" || PREFIXES.contains(&&*name) {
            return self.programs_among(arguments).unwrap_or(UsesOpenMpi::Maybe);
        }
        if name.starts_with("python") {
            return self.python(file, arguments);
        }
        match Linkage::of(file, self.command) {
            Some(Linkage::OpenMpi) => UsesOpenMpi::Yes,
            Some(Linkage::OtherMpi) => UsesOpenMpi::No,
            // The dynamic loader runs a program too, though it imports nothing.
            Some(Linkage::Plain) if !name.starts_with("ld") => UsesOpenMpi::No,
            Some(Linkage::Plain | Linkage::RunsOtherCode) => self.at_least_maybe(arguments),
            None => self.script_file(file, arguments),
        }
    }

    fn script_file(&mut self, file: &Path, arguments: &[String]) -> UsesOpenMpi {
        let start = start_of(file).unwrap_or_default();
        let first_line = start.lines().next().unwrap_or_default();
        let interpreter = first_line.strip_prefix("#!").unwrap_or("/bin/sh");
        let mut words = Vec::from_iter(interpreter.split_whitespace().map(String::from));
        words.push(file.to_string_lossy().into());
        words.extend_from_slice(arguments);
        self.simple_command(&words)
    }

    fn shell(&mut self, arguments: &[String]) -> UsesOpenMpi {
        let mut operands = arguments;
        let mut is_inline = false;
        while let [option, rest @ ..] = operands
            && option.starts_with(['-', '+'])
        {
            let is_short = !option.starts_with("--");
            is_inline |= is_short && option.contains('c');
            let takes_value = is_short && option.ends_with(['o', 'O']);
            operands = rest.get(usize::from(takes_value)..).unwrap_or_default();
        }
        let Some((first, rest)) = operands.split_first() else { return UsesOpenMpi::Maybe };
        if is_inline {
            return self.script(first, rest.get(1..).unwrap_or_default());
        }
        let file = self.directory.join(first);
        let Some(text) = start_of(&file) else { return UsesOpenMpi::Maybe };
        self.script_directory = file.parent().map(Into::into);
        let rest_of_it =
            if text.len() < MAX_SCRIPT_BYTES { UsesOpenMpi::No } else { UsesOpenMpi::Maybe };
        self.script(&text, rest).max(rest_of_it)
    }

    fn script(&mut self, text: &str, arguments: &[String]) -> UsesOpenMpi {
        let text = text.replace("\\\n", " ").replace(">&", ">");
        let lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
        let (mut found, mut mentioned) = (UsesOpenMpi::No, Vec::new());
        for command in lines.flat_map(|line| line.split([';', '&', '|', '(', ')', '`'])) {
            let mut words = Vec::new();
            for word in command.split_whitespace() {
                let before_redirection = word.split(['<', '>']).next().unwrap_or_default();
                match &*before_redirection.replace(['"', '\''], "") {
                    "$@" | "$*" | "${@}" | "${*}" => words.extend_from_slice(arguments),
                    "" => {}
                    word => words.push(word.to_owned()),
                }
            }
            found = found.max(self.simple_command(&words));
            mentioned.extend(words);
        }
        if found != UsesOpenMpi::Maybe {
            return found;
        }
        // What cannot be followed often still names its program, as in `APP=$HERE/app`.
        mentioned.extend_from_slice(arguments);
        let paths = mentioned.iter().filter_map(|word| word.rsplit('=').next());
        let paths = Vec::from_iter(paths.filter(|word| word.contains('/')).map(String::from));
        self.at_least_maybe(&paths)
    }

    fn simple_command(&mut self, words: &[String]) -> UsesOpenMpi {
        let leads = |word: &&String| LEADING_WORDS.contains(&word.as_str()) || is_assignment(word);
        match &words[words.iter().take_while(leads).count()..] {
            [] => UsesOpenMpi::No,
            [name, ..] if BUILTINS.contains(&name.as_str()) => UsesOpenMpi::No,
            [name, target] if name == "cd" => {
                self.directory.push(target);
                UsesOpenMpi::No
            }
            [name, arguments @ ..] => match self.find(name) {
                Some(file) => self.program(&file, arguments),
                None => UsesOpenMpi::Maybe,
            },
        }
    }

    /// For a wrapper, whose options are not known: any of the words may be its program.
    fn programs_among(&mut self, words: &[String]) -> Option<UsesOpenMpi> {
        let mut found = None;
        for (at, word) in words.iter().enumerate().take(MAX_PROGRAMS) {
            if let Some(file) = self.find(word).filter(|_| found != Some(UsesOpenMpi::Yes)) {
                found = found.max(Some(self.program(&file, &words[at + 1..])));
            }
        }
        found
    }

    fn at_least_maybe(&mut self, words: &[String]) -> UsesOpenMpi {
        self.programs_among(words).unwrap_or(UsesOpenMpi::Maybe).max(UsesOpenMpi::Maybe)
    }

    fn python(&self, interpreter: &Path, arguments: &[String]) -> UsesOpenMpi {
        let script = arguments.iter().find(|word| word.ends_with(".py"));
        let script = script.or_else(|| arguments.iter().find(|word| !word.starts_with('-')));
        let text = script.and_then(|script| start_of(&self.directory.join(script)));
        let names_mpi4py = arguments.iter().chain(&text).any(|text| text.contains("mpi4py"));
        let module = names_mpi4py.then(|| mpi4py_of(interpreter, self.command)).flatten();
        match module.and_then(|module| Linkage::of(&module, self.command)) {
            Some(Linkage::OpenMpi) => UsesOpenMpi::Yes,
            Some(Linkage::OtherMpi) => UsesOpenMpi::No,
            _ => UsesOpenMpi::Maybe,
        }
    }

    fn find(&self, name: &str) -> Option<PathBuf> {
        // A path that starts with a variable mostly starts at the script's own directory.
        let beside_script = || {
            let (_, rest) = name.split_once('/').filter(|_| name.starts_with(['$', '/']))?;
            Some(self.script_directory.as_ref()?.join(rest)).filter(|file| file.is_file())
        };
        locate(name.as_ref(), self.command.get("PATH"), &self.directory)
            .or_else(|| beside_script().filter(|file| self.is_open_mpi(file)))
            .filter(|file| access(file, Access::EXEC_OK).is_ok())
    }

    fn is_open_mpi(&self, file: &Path) -> bool {
        Linkage::of(file, self.command) == Some(Linkage::OpenMpi)
    }
}

fn is_assignment(word: &str) -> bool {
    let is_name =
        |name: &str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    word.split_once('=').is_some_and(|(name, _)| is_name(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn uses_open_mpi(script: &str) -> UsesOpenMpi {
        let variables = &[("PATH".into(), "/usr/bin:/bin".into())].into();
        let arguments = vec!["-ec".into(), script.into()];
        Command { file: "/bin/sh".as_ref(), arguments, directory: "/".as_ref(), variables }
            .uses_open_mpi()
    }

    #[test]
    fn a_script_of_plain_programs_uses_no_mpi() {
        for script in ["yes | head -n 5 2>&1", "A=1 nice -n 5 cat; cd usr && bin/cat\n# $x"] {
            assert_eq!(uses_open_mpi(script), UsesOpenMpi::No, "{script}");
        }
    }

    #[test]
    fn a_program_that_cannot_be_seen_may_use_it() {
        for script in ["$APP", "cd $BUILD; ./app", ". ./profile", "env", "xargs cat"] {
            assert_eq!(uses_open_mpi(script), UsesOpenMpi::Maybe, "{script}");
        }
    }
}
