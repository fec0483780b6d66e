//! What goes with the binary: shell completions, man pages, and links under other launchers' names.

use std::{fs, io, os::unix::fs::symlink, path::Path, process::ExitCode};

use clap::CommandFactory;
use clap_complete::Shell;

use crate::{
    command::Cli,
    context::print,
    error::{Error, Result},
};

/// The names under which the binary stands in for another launcher.
const LINKS: [&str; 3] = ["mpirun", "mpiexec", "torchrun"];

pub fn completions(shell: Shell) -> Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "forte", &mut script);
    print(String::from_utf8_lossy(&script))?;
    Ok(ExitCode::SUCCESS)
}

pub fn man_pages(dir: &Path) -> Result<ExitCode> {
    fs::create_dir_all(dir)
        .and_then(|()| clap_mangen::generate_to(Cli::command(), dir))
        .map_err(Error::io(format!("write man pages to {}", dir.display())))?;
    Ok(ExitCode::SUCCESS)
}

/// Makes all of the links or, if another program has one of the names, none.
pub fn links(dir: &Path) -> Result<ExitCode> {
    let binary = std::env::current_exe().map_err(Error::io("find this program"))?;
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
        missing.iter().try_for_each(|link| symlink(&binary, link))
    };
    make().map_err(Error::io(format!("make links in {}", dir.display())))?;
    Ok(ExitCode::SUCCESS)
}
