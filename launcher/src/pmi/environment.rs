//! The variables through which an MPI library finds its server.

mod command;
mod library;
mod locality;
mod machine;
mod parameters;
#[cfg(test)]
mod tests;
mod topology;
mod tuning;
mod ucx;

use std::{
    ffi::{OsStr, OsString},
    net::SocketAddrV4,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use forte_statemachine::placement::NodeShare;

pub(crate) use self::command::{Command, UsesOpenMpi};
pub use self::machine::has_fabric;
pub(super) use self::{
    locality::{Locality, localities},
    machine::Machine,
    topology::TopologyFile,
};
use self::{parameters::variable, tuning::Settings};
use super::world::View;

pub(crate) type Variables = Vec<(OsString, OsString)>;

/// The PMI-1 key under which MPICH 5 looks for a [`TopologyFile`].
pub(super) const TOPOLOGY_KEY: &str = "PMI_hwloc_xmlfile";
/// Fewer ranks discover the hardware side by side sooner than a tool can do it for them.
const RANKS_WORTH_A_TOPOLOGY: u32 = 8;

const MAX_ARGUMENT_BYTES: usize = 4096;

/// Open MPI's parameters for where it puts shared-memory files.
const SHARED_MEMORY_PARAMETERS: [&str; 3] =
    ["btl_vader_backing_directory", "osc_sm_backing_directory", "osc_rdma_backing_directory"];

/// Whether a variable ties a process to some other launcher, and so must not reach a rank.
pub(crate) fn is_stale(name: &OsStr) -> bool {
    const PREFIXES: [&str; 19] = [
        "PMI_HOSTNAME",
        "PMI_ID",
        "PMI_PORT",
        "PMI_SPAWNED",
        "PMI_TOTALVIEW",
        "PMIX_DSTORE_",
        "PMIX_SERVER_",
        "PMIX_VERSION",
        "OMPI_ARGV",
        "OMPI_COMMAND",
        "OMPI_MCA_ess",
        "OMPI_MCA_initial_wdir",
        "OMPI_MCA_orte_ess_",
        "OMPI_MCA_orte_hnp_uri",
        "OMPI_MCA_orte_jobfam_session_dir",
        "OMPI_MCA_orte_local_daemon_uri",
        "OMPI_MCA_orte_precondition_transports",
        "OMPI_MCA_orte_top_session_dir",
        "OMPI_APP_CTX_NUM_PROCS",
    ];
    name == "OMPI_MCA_orte_launch"
        || PREFIXES.iter().any(|prefix| name.as_bytes().starts_with(prefix.as_bytes()))
}

pub(super) struct Environment {
    view: View,
    machine: Machine,
    address: SocketAddrV4,
    shared_memory: Option<PathBuf>,
    tuned: Vec<(String, String)>,
    /// For the server to take.
    pub topology: Option<TopologyFile>,
}

impl Environment {
    pub fn new(view: View, machine: Machine, share: &NodeShare, address: SocketAddrV4) -> Self {
        // A node that is not named after its machine may share it with another of the job's nodes,
        // and Open MPI would give the files of both the same names.
        let may_share = view.world.layout.nodes > 1 && share.node.as_str() != machine.hostname;
        let first = share.ranks.first().unwrap_or_default();
        let shared_memory =
            may_share.then(|| format!("/dev/shm/{}.{first}", view.world.namespace()).into());
        Self { view, machine, address, shared_memory, tuned: Vec::new(), topology: None }
    }

    /// A directory that Open MPI is told to use, and that must be made before it does.
    pub fn shared_memory(&self) -> Option<&Path> {
        self.shared_memory.as_deref()
    }

    pub fn tuned(&self) -> &[(String, String)] {
        &self.tuned
    }

    pub fn for_program(&mut self, command: &Command) -> Variables {
        let world = &self.view.world;
        let uri = format!("forte.0;tcp4://{}", self.address);
        let (high, low) = world.family.as_u64_pair();
        let mut variables: Variables = [
            ("PMIX_NAMESPACE", &*world.namespace()),
            ("PMIX_SERVER_URI41", &uri),
            ("PMIX_SERVER_URI3", &uri),
            ("PMIX_HOSTNAME", &self.machine.hostname),
            ("PMIX_GDS_MODULE", "hash"),
            ("PMIX_SECURITY_MODE", "native"),
            ("PMIX_BFROP_BUFFER_TYPE", "PMIX_BFROP_BUFFER_NON_DESC"),
            ("OMPI_UNIVERSE_SIZE", &world.universe.to_string()),
            // Without these, Open MPI 4 takes itself for a singleton, or prefers a batch system.
            ("OMPI_MCA_schizo", "ompi"),
            ("PMIX_ID", "forte"),
            // Binding is ours to do, so it need not study the hardware to see if it should.
            ("OMPI_MCA_orte_bound_at_launch", "1"),
            // Omni-Path connects only processes with one key, and Open MPI 5 makes none itself.
            ("OMPI_MCA_orte_precondition_transports", &format!("{high:016x}-{low:016x}")),
        ]
        .map(|(name, value)| (name.into(), value.into()))
        .into();
        if !world.inherited.is_empty() {
            variables.push(("PMI_SPAWNED".into(), "1".into()));
        }

        let mut settings = Settings::new(command);
        if settings.is_open_mpi() {
            variables.extend(describing(command));
        }
        // MPICH 5 refuses to choose between two protocols.
        settings.offer("MPIR_CVAR_PMI_VERSION", "1");
        if self.machine.crowded {
            settings.offer_parameter("mpi_oversubscribe", "1");
        }
        if world.one_address {
            // Open MPI 5 otherwise asks for a route, and finds none to its own machine.
            settings.offer_parameter("reachable", "weighted");
        }
        let directory = self.shared_memory.as_deref().and_then(Path::to_str);
        for parameter in SHARED_MEMORY_PARAMETERS {
            // An enclosing job's directory may not exist.
            let name = variable(parameter);
            if command.get(&name).is_some_and(|it| it.as_bytes().starts_with(b"/dev/shm/forte-")) {
                variables.push((name.into(), directory.unwrap_or("/dev/shm").into()));
            } else if let Some(directory) = directory {
                settings.offer_parameter(parameter, directory);
            }
        }
        let needed = settings.take();
        if world.tune {
            settings.remedy_delays(world, self.machine.crowded);
        }
        let tuned = settings.take();
        // All ranks ask under one key, and another program may have another hwloc or other settings.
        let is_worthwhile =
            world.tune && world.apps.len() == 1 && self.view.local.len() >= RANKS_WORTH_A_TOPOLOGY;
        self.topology = is_worthwhile.then(|| settings.topology(&tuned)).flatten();
        let source = |file: &TopologyFile| format!("<the output of {}>", file.tool().display());
        let offered = self.topology.as_ref().map(|file| (TOPOLOGY_KEY.to_owned(), source(file)));
        for remedy in tuned.iter().chain(&offered) {
            if !self.tuned.contains(remedy) {
                self.tuned.push(remedy.clone());
            }
        }
        let chosen = needed.into_iter().chain(tuned);
        variables.extend(chosen.map(|(name, value)| (name.into(), value.into())));
        variables
    }
}

/// What Open MPI puts in `MPI_INFO_ENV`.
fn describing(command: &Command) -> Variables {
    let mut variables = vec![
        ("OMPI_COMMAND".into(), command.file.file_name().unwrap_or_default().into()),
        ("OMPI_MCA_initial_wdir".into(), command.directory.into()),
    ];
    // Arguments that the kernel accepts one by one may be too long for one variable.
    let arguments = Some(command.arguments.join(" ")).filter(|it| it.len() <= MAX_ARGUMENT_BYTES);
    variables.extend(arguments.map(|arguments| ("OMPI_ARGV".into(), arguments.into())));
    variables
}
