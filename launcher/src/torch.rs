//! What a PyTorch job's ranks are told: torchrun's variables, and where rank 0 will listen.
//!
//! Rank 0's shepherd reserves a port for each attempt. If the job has other nodes it reports the
//! port, and they start no rank until their directive has it.

use std::{
    ffi::{OsStr, OsString},
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    os::unix::ffi::{OsStrExt, OsStringExt},
};

use forte_statemachine::{
    Directive, Job, JobSpec, NodeName, Rank, State, TorchPart, placement::NodeShare,
};
use serde::{Deserialize, Serialize};
use tokio::net::TcpSocket;

use crate::{protocol::Assignment, resources::variables::Variables};

/// A free port. The system gives it to nobody else, but PyTorch's store can listen on it.
#[derive(Debug)]
pub struct Reservation {
    _socket: TcpSocket,
    port: u16,
}

impl Reservation {
    /// Reserves a port on all of this host's addresses.
    pub fn new() -> io::Result<Self> {
        let bound = |socket: TcpSocket, any: IpAddr| socket.bind((any, 0).into()).map(|()| socket);
        let socket = TcpSocket::new_v6()
            .and_then(|socket| bound(socket, Ipv6Addr::UNSPECIFIED.into()))
            .or_else(|_| bound(TcpSocket::new_v4()?, Ipv4Addr::UNSPECIFIED.into()))?;
        // Sockets that all have this option may share a port, so long as only one listens.
        socket.set_reuseaddr(true)?;
        Ok(Self { port: socket.local_addr()?.port(), _socket: socket })
    }

    /// The port's number.
    pub fn port(&self) -> u16 {
        self.port
    }
}

/// What the head tells a node of a PyTorch job.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Briefing {
    part: TorchPart,
    master_addr: String,
    run_id: String,
}

impl Briefing {
    pub(crate) fn of(job: &Job, node: &NodeName, state: &State) -> Option<Self> {
        let (torch, shares) = (job.spec.torch.as_ref()?, &job.run.placement.as_ref()?.shares);
        let own = job.first_share(node).and_then(|share| share.ranks.first());
        let part = torch.part.unwrap_or_else(|| TorchPart {
            rank_offset: 0,
            world_size: job.size(),
            node_rank: shares.iter().filter(|share| share.ranks.first() < own).count() as u32,
            nodes: shares.len() as u32,
            restarts: job.restarts,
            max_restarts: job.spec.recovery.max_restarts,
        });
        let master = shares.iter().find(|share| shares.len() > 1 && share.ranks.contains(Rank(0)));
        let master = master.and_then(|share| state.node(share.node.as_str()));
        let address = master.map_or(Ipv4Addr::LOCALHOST.into(), |node| node.agent.address);
        Some(Self {
            part,
            master_addr: torch.master_addr.clone().unwrap_or_else(|| address.to_string()),
            run_id: torch.run_id.clone().unwrap_or_else(|| job.uuid.to_string()),
        })
    }
}

/// What one shepherd knows of `MASTER_PORT`.
pub(crate) enum MasterPort {
    /// The job is not PyTorch's.
    Unused,
    Known(u16),
    Reserved {
        reservation: Reservation,
        others_wait: bool,
    },
    Awaited,
}

impl MasterPort {
    pub fn new(assignment: &Assignment) -> io::Result<Self> {
        let Assignment { spec, share, app_sizes, .. } = assignment;
        Ok(match spec.torch.as_ref().map(|torch| torch.master_port) {
            None => Self::Unused,
            Some(Some(port)) => Self::Known(port),
            Some(None) if share.ranks.contains(Rank(0)) => Self::Reserved {
                reservation: Reservation::new()?,
                others_wait: share.ranks.len() < app_sizes.iter().sum(),
            },
            Some(None) => Self::Awaited,
        })
    }

    pub fn follow(&mut self, directive: &Directive) {
        if let (Self::Awaited, Some(port)) = (&*self, directive.master_port) {
            *self = Self::Known(port);
        }
    }

    pub fn is_awaited(&self) -> bool {
        matches!(self, Self::Awaited)
    }

    pub fn number(&self) -> Option<u16> {
        match self {
            Self::Known(port) => Some(*port),
            Self::Reserved { reservation, .. } => Some(reservation.port),
            Self::Unused | Self::Awaited => None,
        }
    }

    /// The port, if other nodes must learn it from this one.
    pub fn to_report(&self) -> Option<u16> {
        self.number().filter(|_| matches!(self, Self::Reserved { others_wait: true, .. }))
    }
}

/// Says so if the job wants a GPU for each of this node's `workers`, and too few are listed.
pub(crate) fn check_gpus(
    spec: &JobSpec,
    workers: u32,
    submitted: &Variables,
) -> Result<(), String> {
    let wants_one_each = spec.torch.as_ref().is_some_and(|torch| torch.virtual_local_rank);
    match submitted.get(OsStr::new("CUDA_VISIBLE_DEVICES")).filter(|_| wants_one_each) {
        Some(list) if list.to_string_lossy().split(',').count() < workers as usize => Err(format!(
            "--virtual-local-rank needs a GPU for each of {workers} workers, and \
             CUDA_VISIBLE_DEVICES is {}; lower --nproc-per-node",
            list.display()
        )),
        _ => Ok(()),
    }
}

/// torchrun's variables for one rank, or `None` if the job is not PyTorch's.
pub(crate) fn environment(
    assignment: &Assignment,
    port: &MasterPort,
    rank: Rank,
    seat: &NodeShare,
    submitted: &Variables,
) -> Option<Vec<(&'static str, OsString)>> {
    let spec = &assignment.spec;
    let (torch, Briefing { part, master_addr, run_id }) =
        (spec.torch.as_ref()?, assignment.torch.as_ref()?);
    let (global, local) = (rank.0.saturating_add(part.rank_offset), seat.ranks.position(rank)?);
    let numbers = [
        ("RANK", global),
        ("ROLE_RANK", global),
        ("LOCAL_RANK", if torch.virtual_local_rank { 0 } else { local }),
        ("GROUP_RANK", part.node_rank),
        ("WORLD_SIZE", part.world_size),
        ("ROLE_WORLD_SIZE", part.world_size),
        ("LOCAL_WORLD_SIZE", seat.ranks.len()),
        ("GROUP_WORLD_SIZE", part.nodes),
        ("MASTER_PORT", port.number()?.into()),
        ("TORCHELASTIC_RESTART_COUNT", part.restarts),
        ("TORCHELASTIC_MAX_RESTARTS", part.max_restarts),
    ];
    let mut all = Vec::from(numbers.map(|(name, number)| (name, number.to_string().into())));
    all.extend([
        ("MASTER_ADDR", OsString::from(master_addr)),
        ("ROLE_NAME", torch.role.as_deref().unwrap_or("default").into()),
        ("TORCHELASTIC_RUN_ID", run_id.into()),
        // Rank 0 hosts the store, so that training depends on no launcher.
        ("TORCHELASTIC_USE_AGENT_STORE", "False".into()),
    ]);

    let submitted = |name: &str| submitted.get(OsStr::new(name));
    let threads = (seat.ranks.len() > 1).then_some("OMP_NUM_THREADS");
    let defaults = threads.into_iter().chain(["TORCH_NCCL_ASYNC_ERROR_HANDLING"]);
    all.extend(defaults.filter(|name| submitted(name).is_none()).map(|name| (name, "1".into())));
    if torch.virtual_local_rank {
        let device = match submitted("CUDA_VISIBLE_DEVICES") {
            Some(list) => {
                let own = list.as_bytes().split(|&byte| byte == b',').nth(local as usize);
                OsString::from_vec(own.unwrap_or_default().trim_ascii().into())
            }
            None => local.to_string().into(),
        };
        all.push(("CUDA_VISIBLE_DEVICES", device));
    }
    Some(all)
}
