//! Settings that remove waiting from MPI's start-up, chosen so as to override nobody.

use std::mem;

use super::{
    Command, TopologyFile,
    library::Libraries,
    machine::has_accelerator,
    parameters::{Files, variable},
    ucx::Ucx,
};
use crate::pmi::World;

/// Open MPI's frameworks, each with the transports that sleep or probe even with no hardware.
const FABRIC_TRANSPORTS: [(&str, &[&str]); 3] =
    [("btl", &["ofi", "uct", "usnic"]), ("mtl", &["ofi", "psm", "psm2"]), ("pml", &["ucx"])];

/// UCX waits this long after patching each libc function, in case another thread is inside it.
const UCX_GRACE: &str = "UCX_MEM_BISTRO_GRACE_DURATION";
/// How the names begin of the settings that choose UCX's transports, or that need its TCP.
const UCX_TRANSPORT_SETTINGS: [&str; 4] =
    ["UCX_TLS", "UCX_NET_DEVICES", "UCX_SHM_DEVICES", "UCX_TCP_"];

/// `x86` visits every CPU in turn, and on Linux adds only labels to what sysfs has said.
const WITHOUT_DEVICES: [(&str, &str); 2] = [
    ("HWLOC_COMPONENTS", "-linuxio,-pci,-x86"),
    ("HWLOC_PLUGINS_BLACKLIST", "hwloc_gl,hwloc_opencl,hwloc_pci,hwloc_xml_libxml"),
];

/// Variables that choose where hwloc looks, which `HWLOC_COMPONENTS` would overrule.
const HWLOC_SOURCES: [&str; 4] =
    ["HWLOC_XMLFILE", "HWLOC_SYNTHETIC", "HWLOC_FSROOT", "HWLOC_CPUID_PATH"];

/// The variables chosen for one program.
pub(super) struct Settings<'a> {
    command: &'a Command<'a>,
    libraries: Libraries,
    files: Option<Files>,
    chosen: Vec<(String, String)>,
}

impl<'a> Settings<'a> {
    pub fn new(command: &'a Command) -> Self {
        let libraries = Libraries::of(command);
        let files = libraries.named("libopen-pal").and_then(|it| Files::of(it, command));
        Self { command, libraries, files, chosen: Vec::new() }
    }

    pub fn is_open_mpi(&self) -> bool {
        self.libraries.named("libopen-pal").is_some()
    }

    /// What has been chosen since the last call.
    pub fn take(&mut self) -> Vec<(String, String)> {
        mem::take(&mut self.chosen)
    }

    /// Sets a variable, unless the user has.
    pub fn offer(&mut self, name: &str, value: &str) {
        if self.command.get(name).is_none() {
            self.chosen.push((name.into(), value.into()));
        }
    }

    /// Sets an Open MPI parameter, unless the user or the site has.
    pub fn offer_parameter(&mut self, parameter: &str, value: &str) {
        if self.files.as_ref().is_none_or(|files| files.get(parameter).is_none()) {
            self.offer(&variable(parameter), value);
        }
    }

    pub fn remedy_delays(&mut self, world: &World, crowded: bool) {
        if !world.fabric {
            for (name, list) in self.fabric_exclusions().unwrap_or_default() {
                self.offer(&name, &list);
            }
        }
        if self.libraries.named("libmpi").is_none() {
            return;
        }
        if crowded {
            self.offer("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1");
        }
        // An interpreter may have threads by the time it loads MPI, and may load anything else.
        if self.libraries.interpreted {
            return;
        }
        if !world.fabric && !self.libraries.uses_hwloc && !has_accelerator() {
            self.skip_device_discovery();
        }
        let ucx = self.libraries.named("libucs.").and_then(|it| Ucx::of(it, self.command));
        let Some(ucx) = ucx else { return };
        // A UCX without the setting would warn about it.
        if ucx.knows("BISTRO_GRACE_DURATION") && !ucx.is_given(UCX_GRACE) {
            self.offer(UCX_GRACE, "0");
        }
        // MPICH has UCX study each network interface anew for every peer, even within a node.
        if !world.fabric
            && world.is_on_its_own()
            && !self.is_open_mpi()
            && ucx.is_recent()
            && !UCX_TRANSPORT_SETTINGS.iter().any(|name| ucx.is_given(name))
            && !self.libraries.may_reach_other_jobs(self.command)
        {
            self.offer("UCX_TLS", "^tcp");
        }
    }

    /// What would spare MPICH's ranks their own discovery, given the variables already `chosen`.
    pub fn topology(&self, chosen: &[(String, String)]) -> Option<TopologyFile> {
        self.libraries.named("libmpi.").filter(|_| !self.is_open_mpi())?;
        // Each rank may see other GPUs.
        if has_accelerator() || HWLOC_SOURCES.iter().any(|name| self.command.get(name).is_some()) {
            return None;
        }
        TopologyFile::by_tool_of(self.libraries.named("libhwloc.")?, self.command, chosen)
    }

    /// MPI has hwloc list I/O devices only to find the nearest fabric adapter or GPU.
    fn skip_device_discovery(&mut self) {
        let mut names = WITHOUT_DEVICES.iter().map(|(name, _)| name).chain(&HWLOC_SOURCES);
        if names.all(|name| self.command.get(name).is_none()) {
            WITHOUT_DEVICES.iter().for_each(|(name, value)| self.offer(name, value));
        }
    }

    /// Open MPI's variables that leave out the fabric transports, if we are sure that they may.
    fn fabric_exclusions(&self) -> Option<Vec<(String, String)>> {
        let files = self.files.as_ref()?;
        let pml = self.command.get(&variable("pml")).map(|it| it.to_string_lossy());
        // Whoever asks for `cm`, or refuses `ob1`, needs one of them, if only over TCP.
        let needs_them = |pml: &str| pml.contains(if pml.starts_with('^') { "ob1" } else { "cm" });
        if pml.as_deref().or(files.get("pml").map(String::as_str)).is_some_and(needs_them) {
            return None;
        }
        // So may whoever sets a transport's own parameter, such as `pml_ucx_tls`.
        let is_configured = |framework: &str, transport: &str| {
            let variables = self.command.names().filter_map(|name| name.strip_prefix("OMPI_MCA_"));
            let own = [format!("{framework}_{transport}_"), format!("opal_common_{transport}_")];
            files.names().chain(variables).any(|name| own.iter().any(|it| name.starts_with(it)))
        };
        let exclusion = |(framework, transports): (&str, &[&str])| {
            let mut unwanted = transports.to_vec();
            unwanted.retain(|transport| !is_configured(framework, transport));
            Some((variable(framework), files.excluding(framework, &unwanted)?))
        };
        Some(FABRIC_TRANSPORTS.into_iter().filter_map(exclusion).collect())
    }
}
