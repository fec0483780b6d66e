//! What goes with the binary: shell completions, man pages, and links under other launchers' names.

use std::{fs, io, os::unix::fs::symlink, path::Path, process::ExitCode};

use clap::{Arg, ArgAction, Command, CommandFactory, ValueHint};
use clap_complete::Shell;

use crate::{
    command::Cli,
    context::print,
    error::{Error, Result},
    mpirun,
};

/// The names under which the binary stands in for another launcher.
const LINKS: [&str; 3] = ["mpirun", "mpiexec", "torchrun"];

/// The options that clap already gives every command.
const COMMON: [&str; 4] = ["cluster", "json", "h", "help"];

/// Every command, with the options that `run` parses for itself.
fn whole_tree() -> Command {
    let options = || {
        mpirun::described().filter_map(|(section, names, values, help)| {
            let name = names.split(' ').next().filter(|name| !COMMON.contains(name))?;
            let option = Arg::new(name).help(help).help_heading(section);
            let option = match name.parse::<char>() {
                Ok(letter) => option.short(letter),
                Err(_) => option.long(name),
            };
            Some(match values {
                "" => option.action(ArgAction::SetTrue),
                _ => option.value_names(values.split(' ')).action(ArgAction::Append),
            })
        })
    };
    let program = Arg::new("PROGRAM").num_args(1..).required(true).trailing_var_arg(true);
    let program = program.value_hint(ValueHint::CommandWithArguments);
    ["run", "mpirun"].into_iter().fold(Cli::command(), |tree, name| {
        tree.mut_subcommand(name, |command| command.args(options()).arg(&program))
    })
}

pub fn completions(shell: Shell) -> Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut whole_tree(), "forte", &mut script);
    print(String::from_utf8_lossy(&script))?;
    Ok(ExitCode::SUCCESS)
}

pub fn man_pages(dir: &Path) -> Result<ExitCode> {
    fs::create_dir_all(dir)
        .and_then(|()| clap_mangen::generate_to(whole_tree(), dir))
        .map_err(Error::io(format!("write man pages to {}", dir.display())))?;
    Ok(ExitCode::SUCCESS)
}

/// A file system without links gives the same errors as a filter, so this only names the call.
fn name_symlink(error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("symlink: {error}"))
}

/// Makes all of the links or, if another program has one of the names, none.
pub fn links(dir: &Path) -> Result<ExitCode> {
    let binary =
        forte_launcher::system::own_program_path().map_err(Error::io("find this program"))?;
    let mut missing = Vec::new();
    for link in LINKS.map(|name| dir.join(name)) {
        if !link.is_symlink() && !link.exists() {
            missing.push(link);
        } else if fs::canonicalize(&link).ok().as_ref() != Some(&binary) {
            return Err(Error::NameTaken(link));
        }
    }
    let make = || -> io::Result<()> {
        fs::create_dir_all(dir)?;
        missing.iter().try_for_each(|link| symlink(&binary, link).map_err(name_symlink))
    };
    make().map_err(Error::io(format!("make links in {}", dir.display())))?;
    Ok(ExitCode::SUCCESS)
}
