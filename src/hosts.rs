//! Reaching other hosts, as `run` and `cluster` both do: the options, and what the user sees.

mod progress;

use std::{
    collections::BTreeSet, num::NonZeroUsize, ops::RangeInclusive, path::Path, sync::Arc,
    time::Duration,
};

use forte_launcher::starters::{
    Cause, Expedition, Failure, Interface, Network, Notice, Observer, Options, Outpost,
};
use forte_statemachine::placement::DeclaredNode;
use futures_util::StreamExt;
use tokio::time::{Instant, interval_at};

use self::progress::Progress;
use crate::{
    error::{Result, say},
    mpirun::port_range,
};

const TICK: Duration = Duration::from_millis(250);

/// How to start other hosts.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Reaching other hosts")]
pub struct StartOptions {
    /// Use COMMAND in place of ssh
    #[arg(long, value_name = "COMMAND")]
    pub ssh_command: Option<String>,
    /// Start other hosts by local, ssh or slurm [default: the first of these that can]
    #[arg(long, value_name = "NAME")]
    pub starter: Option<String>,
    /// The network interface that other hosts connect to [default: one that all of them reach]
    #[arg(long, value_name = "NAME|SUBNET")]
    pub interface: Option<Interface>,
    /// The ports to listen on
    #[arg(long, value_name = "FIRST-LAST", value_parser = port_range)]
    pub ports: Option<RangeInclusive<u16>>,
    /// How many hosts each host starts over ssh [default: 64]
    #[arg(long, value_name = "N")]
    pub fan_out: Option<NonZeroUsize>,
    /// Start every host from this one
    #[arg(long = "no-tree-spawn")]
    pub no_tree: bool,
    /// Show what ssh, srun and the other hosts print
    #[arg(long = "debug-daemons")]
    pub debug: bool,
    /// Show a slow launch's progress even off a terminal
    #[arg(long = "show-progress")]
    pub progress: bool,
}

impl StartOptions {
    /// These options, with `earlier` ones where none is given.
    pub fn or(&self, earlier: Options) -> Options {
        let Self { ssh_command, starter, interface, ports, fan_out, no_tree, .. } = self.clone();
        Options {
            starter: starter.or(earlier.starter),
            ssh_command: ssh_command.map(anchored).or(earlier.ssh_command),
            fan_out: no_tree.then_some(NonZeroUsize::MAX).or(fan_out).or(earlier.fan_out),
            network: Network {
                interface: interface.or(earlier.network.interface),
                ports: ports.or(earlier.network.ports),
            },
        }
    }

    /// Starts an outpost on each host. `each` gets the outcomes as they come, and may give up.
    ///
    /// Once no host has answered for `patience`, those that are left count as failed.
    pub async fn reach(
        &self,
        hosts: &[&DeclaredNode],
        options: &Options,
        patience: Duration,
        mut each: impl FnMut(Result<Outpost, Failure>) -> Result<()>,
    ) -> Result<()> {
        let progress =
            Progress::new(hosts.iter().map(|node| node.host.name.clone()), self.progress);
        let (tally, debug) = (progress.tally(), self.debug);
        let observer: Observer = Arc::new(move |notice| {
            tally.note(notice);
            if debug {
                narrate(notice);
            }
        });
        let expedition = Expedition::plan(hosts.iter().copied(), options, observer)?;
        if debug {
            say(format!("using the {} starter", expedition.starter()));
        }
        let mut outcomes = expedition.start();
        let mut ticks = interval_at(Instant::now() + TICK, TICK);
        let mut pending: BTreeSet<_> = hosts.iter().map(|it| &it.host.name).collect();
        while progress.idle() < patience {
            tokio::select! {
                outcome = outcomes.next() => {
                    let Some(outcome) = outcome else { break };
                    pending.remove(outcome.as_ref().map_or_else(|it| &it.host, |it| &it.host));
                    each(outcome)?;
                }
                _ = ticks.tick() => progress.show(),
            }
        }
        let silent = |host| Failure::of(host, Cause::Silent(patience, String::new()));
        pending.into_iter().try_for_each(|host| each(Err(silent(host))))
    }
}

/// Shows a notice, for `--debug-daemons`.
pub fn narrate(notice: Notice) {
    match notice {
        Notice::Arrived(host) => say(format!("[{host}] has started")),
        Notice::Copying(host) => say(format!("[{host}] lacks this version; copying it")),
        Notice::Said(host, line) => say(format!("[{host}] {line}")),
    }
}

/// A command that also works from another directory, as it must for a later `cluster down`.
fn anchored(command: String) -> String {
    let anchor = || {
        let mut words = shlex::split(&command)?;
        let program = words.first_mut().filter(|program| program.contains('/'))?;
        *program = std::path::absolute(Path::new(program)).ok()?.to_str()?.to_owned();
        shlex::try_join(words.iter().map(String::as_str)).ok()
    };
    anchor().unwrap_or(command)
}
