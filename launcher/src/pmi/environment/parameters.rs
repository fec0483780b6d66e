//! Open MPI's parameters, as its user and its site have set them in files.

use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
};

use super::Command;

const PARAMETER_FILE: &str = "openmpi-mca-params.conf";

/// Parameters that make Open MPI read files of which we know nothing.
const FILE_PARAMETERS: [&str; 5] = [
    "mca_base_param_files",
    "mca_param_files",
    "mca_base_param_file_prefix",
    "mca_base_envar_file_prefix",
    "mca_base_override_param_file",
];

type Parameters = HashMap<String, String>;

/// What Open MPI's own files say.
pub(super) struct Files {
    user: Parameters,
    site: Parameters,
}

impl Files {
    /// Gives nothing unless we are sure which files the library will read.
    pub fn of(library: &Path, command: &Command) -> Option<Self> {
        let moved = command.get("OPAL_PREFIX").map(|prefix| Path::new(&prefix).join("etc"));
        let site = match command.get("OPAL_SYSCONFDIR").map(PathBuf::from).or(moved) {
            Some(directory) => directory,
            None => match fs::canonicalize(library).ok()?.parent()? {
                debian if debian.parent() == Some(Path::new("/usr/lib")) => "/etc/openmpi".into(),
                lib => lib.parent()?.join("etc"),
            },
        };
        let user =
            command.get("HOME").map(|home| Path::new(&home).join(".openmpi/mca-params.conf"));
        let mut user = user.and_then(|path| parameters_in(&path)).unwrap_or_default();
        // What the site has fixed for good is no more ours to change than what the user chose.
        user.extend(
            parameters_in(&site.join("openmpi-mca-params-override.conf")).unwrap_or_default(),
        );
        let files = Self { user, site: parameters_in(&site.join(PARAMETER_FILE))? };
        let is_set =
            |name: &&str| files.get(name).is_some() || command.get(&variable(name)).is_some();
        (!FILE_PARAMETERS.iter().any(is_set)).then_some(files)
    }

    pub fn get(&self, parameter: &str) -> Option<&String> {
        self.user.get(parameter).or(self.site.get(parameter))
    }

    /// The value for `framework` that excludes `components` too, if that is ours to set.
    ///
    /// A variable replaces the site's list, so it must exclude all that the site does. A list of
    /// what to use is left alone.
    pub fn excluding(&self, framework: &str, components: &[&str]) -> Option<String> {
        let mut excluded: Vec<_> = match self.site.get(framework) {
            _ if self.user.contains_key(framework) => return None,
            Some(list) => list.strip_prefix('^')?.split(',').map(str::trim).collect(),
            None => Vec::new(),
        };
        let more: Vec<_> = components.iter().filter(|name| !excluded.contains(name)).collect();
        excluded.extend(more.iter().copied());
        (!more.is_empty()).then(|| format!("^{}", excluded.join(",")))
    }

    /// Every parameter that a file sets.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.user.keys().chain(self.site.keys()).map(String::as_str)
    }
}

/// Reads lines of `name = value` or `--mca name value`.
fn parameters_in(path: &Path) -> Option<Parameters> {
    let parameter = |line: &str| {
        let line = line.split('#').next()?.trim();
        let (name, value) = match line.trim_start_matches('-').strip_prefix("mca ") {
            Some(option) => option.trim_start().split_once(char::is_whitespace)?,
            None => line.split_once('=')?,
        };
        Some((name.trim().to_owned(), value.trim().to_owned()))
    };
    Some(String::from_utf8_lossy(&fs::read(path).ok()?).lines().filter_map(parameter).collect())
}

/// The variable that sets an Open MPI parameter.
pub(super) fn variable(parameter: &str) -> String {
    format!("OMPI_MCA_{parameter}")
}
