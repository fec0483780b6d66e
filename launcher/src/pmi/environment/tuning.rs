//! Settings that remove waiting from MPI's start-up, chosen so as to override nobody.

use std::{
    collections::HashMap,
    fs, mem,
    path::{Path, PathBuf},
};

use super::{Inherited, has_accelerator, library::Libraries};

const PARAMETER_FILE: &str = "openmpi-mca-params.conf";

/// Parameters that make Open MPI read files of which we know nothing.
const FILE_PARAMETERS: [&str; 5] = [
    "mca_base_param_files",
    "mca_param_files",
    "mca_base_param_file_prefix",
    "mca_base_envar_file_prefix",
    "mca_base_override_param_file",
];

/// Open MPI's frameworks, each with the transports that sleep or probe even with no hardware.
const FABRIC_TRANSPORTS: [(&str, &[&str]); 2] =
    [("btl", &["ofi"]), ("mtl", &["ofi", "psm", "psm2"])];

/// UCX waits this long after patching each libc function, in case another thread is inside it.
const UCX_GRACE: &str = "BISTRO_GRACE_DURATION";

const WITHOUT_DEVICES: [(&str, &str); 2] = [
    ("HWLOC_COMPONENTS", "-linuxio,-pci"),
    ("HWLOC_PLUGINS_BLACKLIST", "hwloc_gl,hwloc_opencl,hwloc_pci,hwloc_xml_libxml"),
];

/// Variables that choose where hwloc looks, which `HWLOC_COMPONENTS` would overrule.
const HWLOC_SOURCES: [&str; 4] =
    ["HWLOC_XMLFILE", "HWLOC_SYNTHETIC", "HWLOC_FSROOT", "HWLOC_CPUID_PATH"];

type Parameters = HashMap<String, String>;

/// What Open MPI's own files say.
struct Files {
    user: Parameters,
    site: Parameters,
}

impl Files {
    /// Gives nothing unless we are sure which files the library will read.
    fn of(library: &Path, inherited: Inherited) -> Option<Self> {
        let moved = inherited("OPAL_PREFIX").map(|prefix| Path::new(&prefix).join("etc"));
        let site = match inherited("OPAL_SYSCONFDIR").map(PathBuf::from).or(moved) {
            Some(directory) => directory,
            None => match fs::canonicalize(library).ok()?.parent()? {
                debian if debian.parent() == Some(Path::new("/usr/lib")) => "/etc/openmpi".into(),
                lib => lib.parent()?.join("etc"),
            },
        };
        let user = inherited("HOME").map(|home| Path::new(&home).join(".openmpi/mca-params.conf"));
        let mut user = user.and_then(|path| parameters_in(&path)).unwrap_or_default();
        // What the site has fixed for good is no more ours to change than what the user chose.
        user.extend(
            parameters_in(&site.join("openmpi-mca-params-override.conf")).unwrap_or_default(),
        );
        let files = Self { user, site: parameters_in(&site.join(PARAMETER_FILE))? };
        let is_set =
            |name: &&str| files.get(name).is_some() || inherited(&variable(name)).is_some();
        (!FILE_PARAMETERS.iter().any(is_set)).then_some(files)
    }

    fn get(&self, parameter: &str) -> Option<&String> {
        self.user.get(parameter).or(self.site.get(parameter))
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

/// The variables chosen for one program.
pub(super) struct Settings<'a> {
    inherited: Inherited<'a>,
    libraries: Libraries,
    files: Option<Files>,
    chosen: Vec<(String, String)>,
}

impl<'a> Settings<'a> {
    pub fn new(program: &Path, inherited: Inherited<'a>) -> Self {
        let libraries = Libraries::of(program, inherited);
        let files = libraries.named("libopen-pal").and_then(|it| Files::of(it, inherited));
        Self { inherited, libraries, files, chosen: Vec::new() }
    }

    /// What has been chosen since the last call.
    pub fn take(&mut self) -> Vec<(String, String)> {
        mem::take(&mut self.chosen)
    }

    /// Sets a variable, unless the user has.
    pub fn offer(&mut self, name: &str, value: &str) {
        if (self.inherited)(name).is_none() {
            self.chosen.push((name.into(), value.into()));
        }
    }

    /// Sets an Open MPI parameter, unless the user or the site has.
    pub fn offer_parameter(&mut self, parameter: &str, value: &str) {
        if self.files.as_ref().is_none_or(|files| files.get(parameter).is_none()) {
            self.offer(&variable(parameter), value);
        }
    }

    pub fn remedy_delays(&mut self, fabric: bool, crowded: bool) {
        if !fabric {
            self.skip_fabric_transports();
        }
        if crowded && self.libraries.named("libmpi").is_some() {
            self.offer("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1");
        }
        // An interpreter may have threads by the time it loads MPI, and may load anything else.
        if self.libraries.interpreted || self.libraries.named("libmpi").is_none() {
            return;
        }
        if !fabric && !self.libraries.uses_hwloc && !has_accelerator() {
            self.skip_device_discovery();
        }
        // A UCX without the setting would warn about it.
        let ucs = self.libraries.named("libucs.").and_then(|path| fs::read(path).ok());
        if ucs.is_some_and(|ucs| memchr::memmem::find(&ucs, UCX_GRACE.as_bytes()).is_some()) {
            self.offer(&format!("UCX_MEM_{UCX_GRACE}"), "0");
        }
    }

    /// MPI has hwloc list I/O devices only to find the nearest fabric adapter or GPU.
    fn skip_device_discovery(&mut self) {
        let mut names = WITHOUT_DEVICES.iter().map(|(name, _)| name).chain(&HWLOC_SOURCES);
        if names.all(|name| (self.inherited)(name).is_none()) {
            WITHOUT_DEVICES.iter().for_each(|(name, value)| self.offer(name, value));
        }
    }

    fn skip_fabric_transports(&mut self) {
        let Some(files) = self.files.take() else { return };
        let pml = (self.inherited)(&variable("pml")).map(|it| it.to_string_lossy().into_owned());
        // Whoever asks for `cm` needs one of those transports, if only over TCP.
        let needs_them = |pml: &String| !pml.starts_with('^') && pml.contains("cm");
        if !pml.as_ref().or(files.get("pml")).is_some_and(needs_them) {
            for (framework, transports) in FABRIC_TRANSPORTS {
                if !files.user.contains_key(framework)
                    && let Some(list) = excluding(files.site.get(framework), transports)
                {
                    self.offer(&variable(framework), &list);
                }
            }
        }
        self.files = Some(files);
    }
}

/// A variable replaces the site's list, so it must exclude all that the site does. A list of what
/// to use is left alone.
fn excluding(site: Option<&String>, transports: &[&str]) -> Option<String> {
    let mut excluded: Vec<_> = match site {
        Some(list) => list.strip_prefix('^')?.split(',').map(str::trim).collect(),
        None => Vec::new(),
    };
    let more: Vec<_> = transports.iter().filter(|name| !excluded.contains(name)).collect();
    excluded.extend(more.iter().copied());
    (!more.is_empty()).then(|| format!("^{}", excluded.join(",")))
}
