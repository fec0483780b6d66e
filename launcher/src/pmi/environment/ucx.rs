//! The UCX that a program will load: which settings it has, and which it has been given.

use std::{fs, path::Path};

use memchr::memmem;

use super::{Command, library::constants_of};

const FILE: &str = "ucx.conf";

pub(super) struct Ucx {
    /// The constants of `libucs`, among which are the names of the general settings.
    library: Vec<u8>,
    /// The variables' names, and the lines of every file that it reads.
    given: Vec<String>,
}

impl Ucx {
    /// The places are those of `ucs_config_parse_config_files`.
    pub fn of(libucs: &Path, command: &Command) -> Option<Self> {
        let [beside, older] = ["../etc/ucx", "../etc"].map(|it| libucs.with_file_name(it));
        let installed = [Path::new("/etc/ucx"), &beside, &older];
        let named = ["HOME", "UCX_CONFIG_DIR"].into_iter().filter_map(|name| command.get(name));
        let places = installed.into_iter().chain(named.map(Path::new)).chain([Path::new("")]);
        let mut given: Vec<_> = command.names().map(String::from).collect();
        for file in places.filter_map(|it| fs::read(command.directory.join(it).join(FILE)).ok()) {
            given.extend(String::from_utf8_lossy(&file).lines().map(|line| line.trim().into()));
        }
        Some(Self { library: constants_of(libucs)?, given })
    }

    pub fn knows(&self, setting: &str) -> bool {
        memmem::find(&self.library, setting.as_bytes()).is_some()
    }

    /// Whether it reads files, which came later than lists of transports to leave out.
    pub fn is_recent(&self) -> bool {
        self.knows(FILE)
    }

    /// Whether the user or the site has set anything whose name begins with `prefix`.
    pub fn is_given(&self, prefix: &str) -> bool {
        self.given.iter().any(|line| line.starts_with(prefix))
    }
}
