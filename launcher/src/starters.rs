//! Getting a Forte process onto other hosts: directly, over ssh, or through Slurm.
//!
//! Every starter has the same result: an [`Outpost`] on each host, which is this program at the far
//! end of a private channel. What the outpost then does, such as being a standalone run's agent or
//! starting a cluster's daemons, is up to the caller. It ends when its channel does.
//!
//! ```text
//! local     forte outpost                       stdin and stdout are the channel
//! ssh       ssh HOST sh ─▶ bootstrap.sh ─▶ …    the same
//! ssh tree  an outpost runs ssh for others      they call back over TLS
//! Slurm     one srun sh ─▶ bootstrap.sh ─▶ …    they call back over TLS
//! ```
//!
//! Nothing but a host's name, user and port is ever on a command line. The script, the binary and
//! every secret travel on standard input.

mod bootstrap;
mod error;
mod local;
mod network;
mod outpost;
mod process;
mod slurm;
mod ssh;
mod switchboard;

use std::{num::NonZeroUsize, sync::Arc, time::Duration};

use forte_statemachine::{NodeName, placement::DeclaredNode};
use futures_util::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

pub use self::{
    bootstrap::answer_shell,
    error::{Cause, ChoiceError, Failure, NetworkError},
    network::{Beacon, Interface, Network, address_towards, listen_everywhere},
    outpost::{Greeting, Outpost, Post},
    switchboard::Switchboard,
};
use crate::resources::is_this_host;

/// The subcommand by which the binary becomes an outpost. It must give its argument, if it has
/// one, to [`answer_shell`], and then call [`Post::open`].
pub const OUTPOST_COMMAND: &str = "outpost";

/// How long a host may take to answer. A queue at a bastion or a cold home directory is slow.
const PATIENCE: Duration = Duration::from_secs(120);

/// How to reach other hosts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Options {
    /// The starter to use, whatever its priority.
    pub starter: Option<String>,
    /// A command to use in place of `ssh`, split as a shell would. It implies that starter.
    pub ssh_command: Option<String>,
    /// How many ssh connections one host makes before the rest are left to a tree.
    pub fan_out: Option<NonZeroUsize>,
    /// Where to listen.
    pub network: Network,
}

/// What happens during a launch, for showing to people.
#[derive(Clone, Copy, Debug)]
pub enum Notice<'a> {
    /// The host's outpost has answered.
    Arrived(&'a NodeName),
    /// The host lacks this version of Forte, which is on its way there.
    Copying(&'a str),
    /// A line of diagnostics from or about the named host.
    Said(&'a str, &'a str),
}

/// Hears every [`Notice`], also those that come after the launch.
pub type Observer = Arc<dyn Fn(Notice) + Send + Sync>;

type Outcome = Result<Outpost, Failure>;

/// One way to start outposts.
trait Starter: Sync {
    fn name(&self) -> &'static str;

    /// Of the starters that are usable, the one with the highest priority is used.
    fn priority(&self) -> u8;

    /// Whether it can start these hosts from here, and if not, why.
    fn usable(&self, hosts: &[&DeclaredNode], options: &Options) -> Result<(), String>;

    /// Gives one outcome for each host, as it comes.
    fn start<'a>(
        &self,
        hosts: &'a [&'a DeclaredNode],
        launch: &'a Launch,
    ) -> BoxStream<'a, Outcome>;
}

const STARTERS: [&dyn Starter; 3] = [&local::Local, &slurm::Slurm, &ssh::Ssh];

fn choose(hosts: &[&DeclaredNode], options: &Options) -> Result<&'static dyn Starter, ChoiceError> {
    let named =
        options.starter.as_deref().or(options.ssh_command.as_ref().map(|_| ssh::Ssh.name()));
    let mut starters = STARTERS.to_vec();
    starters.retain(|starter| named.is_none_or(|name| name.eq_ignore_ascii_case(starter.name())));
    starters.sort_by_key(|starter| std::cmp::Reverse(starter.priority()));
    let mut reasons = Vec::new();
    for starter in starters {
        match starter.usable(hosts, options) {
            Ok(()) => return Ok(starter),
            Err(reason) => reasons.push(format!("{}: {reason}", starter.name())),
        }
    }
    Err(match named {
        Some(name) if reasons.is_empty() => ChoiceError::Unknown(name.to_owned()),
        _ => ChoiceError::Unusable(reasons),
    })
}

/// Parts `hosts` into those that need no starter, and the rest.
///
/// The first are this host, unless it is to run in one Slurm step with the others.
pub fn here_and_away<'a>(
    hosts: impl IntoIterator<Item = &'a DeclaredNode>,
    options: &Options,
) -> (Vec<&'a DeclaredNode>, Vec<&'a DeclaredNode>) {
    let all = Vec::from_iter(hosts);
    let (here, away): (Vec<_>, Vec<_>) =
        all.iter().partition(|node| is_this_host(node.host.name.as_str()));
    let slurm = slurm::Slurm;
    let is_asked_for = match &options.starter {
        Some(name) => name.eq_ignore_ascii_case(slurm.name()),
        None => options.ssh_command.is_none(),
    };
    let joins_step = !here.is_empty()
        && is_asked_for
        && slurm.usable(&all, options).is_ok()
        && (options.starter.is_some() || slurm::wants_this_host(&all));
    if joins_step { (Vec::new(), all) } else { (here, away) }
}

/// What the starts of one launch share.
struct Launch {
    options: Options,
    observer: Observer,
    switchboard: OnceCell<Switchboard>,
}

impl Launch {
    /// Opened on first use, so that a launch in which nobody calls back listens on no port.
    async fn switchboard(&self) -> Result<&Switchboard, Cause> {
        let open = async || Switchboard::open(&self.options.network);
        Ok(self.switchboard.get_or_try_init(open).await?)
    }
}

/// Hosts to start, and the starter chosen for them.
pub struct Expedition<'a> {
    here: Vec<&'a DeclaredNode>,
    away: Vec<&'a DeclaredNode>,
    starter: &'static dyn Starter,
    launch: Launch,
}

impl<'a> Expedition<'a> {
    /// Chooses a starter for those of `hosts` that are not this one. Each must be listed once.
    pub fn plan(
        hosts: impl IntoIterator<Item = &'a DeclaredNode>,
        options: &Options,
        observer: Observer,
    ) -> Result<Self, ChoiceError> {
        let (here, away) = here_and_away(hosts, options);
        let starter: &dyn Starter = match away.iter().any(|it| is_this_host(it.host.name.as_str()))
        {
            true => &slurm::Slurm,
            false if away.is_empty() => &local::Local,
            false => choose(&away, options)?,
        };
        let launch = Launch { options: options.clone(), observer, switchboard: OnceCell::new() };
        Ok(Self { here, away, starter, launch })
    }

    /// The chosen starter's name.
    pub fn starter(&self) -> &'static str {
        self.starter.name()
    }

    /// Starts every host at once, and gives one outcome for each as it comes. Dropping the stream
    /// abandons the hosts that have not arrived.
    pub fn start(&self) -> impl Stream<Item = Result<Outpost, Failure>> + Unpin {
        let (here, away) = (&self.here, &self.away);
        process::make_room_for(here.len() + away.len());
        stream::select(
            local::Local.start(here, &self.launch),
            self.starter.start(away, &self.launch),
        )
        .boxed()
    }
}
