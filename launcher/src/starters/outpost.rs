//! The two ends of an outpost's channel, and their opening exchange.
//!
//! ```text
//! launcher                 outpost
//!   Ticket        ──▶      on standard input; the rest is there too, or on a call back
//!                 ◀──      Greeting
//!   Some(Relay)   ──▶      starts other hosts, and answers how each went
//!   None          ──▶      from here on the channel is the caller's
//! ```

use std::{
    io::{self, Write},
    net::IpAddr,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use forte_registry::net::{Channel, ChannelError, PROTOCOL_VERSION};
use forte_statemachine::NodeName;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::net::unix::pipe;

use super::{
    Cause, Failure, Launch, Network, Notice, Observer, Outcome, PATIENCE,
    bootstrap::{REPORT, within},
    network::machine,
    process::{Pipes, Process},
    ssh::Relay,
    switchboard::Number,
};
use crate::resources::host_name;

/// The first thing that an outpost reads.
#[derive(Serialize, Deserialize)]
pub(super) struct Ticket {
    version: u32,
    network: Network,
    call: Option<(Number, Caller)>,
}

/// Who an outpost says that it is when it calls back.
#[derive(Serialize, Deserialize)]
pub(super) enum Caller {
    Host(NodeName),
    /// The node of the Slurm task that it is.
    SlurmTask,
}

impl Ticket {
    pub fn new(network: &Network, call: Option<(Number, Caller)>) -> Self {
        Self { version: PROTOCOL_VERSION, network: network.clone(), call }
    }
}

/// An outpost's account of its host.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Greeting {
    machine: String,
    /// What the host calls itself.
    pub host_name: String,
    /// Where other hosts may reach it, the likeliest first.
    pub addresses: Vec<IpAddr>,
}

impl Greeting {
    /// Whether the outpost shares this process's loopback interface.
    pub fn is_from_this_machine(&self) -> bool {
        self.machine == machine()
    }
}

/// The launcher's end. Dropping it tells the outpost to finish.
pub struct Outpost {
    /// The host, as it was listed.
    pub host: NodeName,
    /// What it said of itself.
    pub greeting: Greeting,
    channel: Channel,
    process: Option<Process>,
}

impl Outpost {
    /// Meets an outpost that speaks on the standard streams of `process`.
    pub(super) async fn behind(
        mut process: Process,
        pipes: Pipes,
        host: &NodeName,
        launch: &Launch,
    ) -> Outcome {
        let mut channel = Channel::from_halves(pipes.output, pipes.input);
        // If this fails, so does the wait for the greeting.
        let _ = channel.send(&Ticket::new(&launch.options.network, None)).await;
        process.release(true);
        Self::meet(channel, Some(process), host, launch).await
    }

    pub(super) async fn meet(
        channel: Channel,
        process: Option<Process>,
        host: &NodeName,
        launch: &Launch,
    ) -> Outcome {
        let mut outpost =
            Self { host: host.clone(), greeting: Greeting::default(), channel, process };
        outpost.greeting = outpost.hear().await?;
        (launch.observer)(Notice::Arrived(host));
        Ok(outpost)
    }

    /// Ends the opening exchange.
    pub(super) async fn hand_over(mut self) -> Outcome {
        self.tell(&None::<Relay>).await.map(|()| self)
    }

    /// Sends a message.
    pub async fn tell(&mut self, message: &impl Serialize) -> Result<(), Failure> {
        match self.channel.send(message).await {
            Ok(()) => Ok(()),
            Err(error) => Err(explain(&self.host, &mut self.process, error.into()).await),
        }
    }

    /// Sends a message, and waits for what the outpost gives to [`Post::answer`].
    pub async fn ask<T: DeserializeOwned>(
        &mut self,
        message: &impl Serialize,
    ) -> Result<T, Failure> {
        self.tell(message).await?;
        self.hear().await
    }

    /// Waits for what the outpost gives to [`Post::answer`].
    pub async fn hear<T: DeserializeOwned>(&mut self) -> Result<T, Failure> {
        let hearing = async {
            let answer: Result<T, String> = self.channel.recv().await?.ok_or(Cause::HungUp)?;
            answer.map_err(Cause::Declined)
        };
        match within(PATIENCE, hearing).await {
            Ok(answer) => Ok(answer),
            Err(cause) => Err(explain(&self.host, &mut self.process, cause).await),
        }
    }

    /// Gives the channel to `talk` for good. If that fails, says what became of the host.
    pub async fn converse(
        mut self,
        talk: impl AsyncFnOnce(Channel) -> Result<(), Cause>,
    ) -> Result<(), Failure> {
        // If the talk is abandoned, ssh could wait for a vanished host for many minutes.
        self.process.iter_mut().for_each(|process| process.release(false));
        match talk(self.channel).await {
            Ok(()) => {
                self.process.iter_mut().for_each(|process| process.release(true));
                Ok(())
            }
            Err(cause) => Err(explain(&self.host, &mut self.process, cause).await),
        }
    }
}

async fn explain(host: &NodeName, process: &mut Option<Process>, cause: Cause) -> Failure {
    match process {
        Some(process) => Failure::of(host, process.explain(cause).await),
        None => Failure::of(host, cause),
    }
}

/// The outpost's own end.
pub struct Post {
    /// To the launcher.
    pub channel: Channel,
    /// Where this host may listen.
    pub network: Network,
    /// Whether a scheduler ends everything that this process started once it exits.
    pub is_scheduled: bool,
}

impl Post {
    /// Greets the launcher, and starts the other hosts that it asks for.
    pub async fn open(observer: &Observer) -> Result<Self, Cause> {
        let mut channel = standard_streams().map_err(ChannelError::from)?;
        let Ticket { version, network, call } = channel.recv().await?.ok_or(Cause::HungUp)?;
        let is_scheduled = matches!(call, Some((_, Caller::SlurmTask)));
        if let Some((number, caller)) = call {
            let called = call_back(&number, caller).await;
            let report = called.as_ref().map_or_else(
                |error| format!("cannot {} cannot call back: {error}", host_name()),
                |_| "ready".to_owned(),
            );
            writeln!(io::stdout(), "{REPORT}{report}").map_err(ChannelError::from)?;
            channel = called?;
        }
        let mut post = Self { channel, network, is_scheduled };
        post.answer(greeting(version, &post.network)).await?;
        while let Some(relay) = post.next::<Option<Relay>>().await? {
            post.answer(Ok::<_, Cause>(relay.carry_out(&post.network, observer).await)).await?;
        }
        Ok(post)
    }

    /// The launcher's next message.
    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<T, Cause> {
        self.channel.recv().await?.ok_or(Cause::HungUp)
    }

    /// Answers the launcher. An error is shown to its user, under this host's name.
    pub async fn answer<T: Serialize>(
        &mut self,
        answer: Result<T, impl ToString>,
    ) -> Result<(), Cause> {
        Ok(self.channel.send(&answer.map_err(|error| error.to_string())).await?)
    }
}

fn greeting(version: u32, network: &Network) -> Result<Greeting, Cause> {
    if version != PROTOCOL_VERSION {
        return Err(Cause::Declined(format!(
            "its Forte speaks protocol version {PROTOCOL_VERSION}, not {version}; \
             remove it, or install this release there"
        )));
    }
    Ok(Greeting { machine: machine(), host_name: host_name(), addresses: network.addresses()? })
}

async fn call_back(number: &Number, caller: Caller) -> Result<Channel, Cause> {
    let host = match caller {
        Caller::Host(host) => host,
        Caller::SlurmTask => {
            std::env::var("SLURMD_NODENAME").unwrap_or_default().to_ascii_lowercase().into()
        }
    };
    let mut channel = number.call().await?;
    channel.send(&host).await?;
    Ok(channel)
}

/// They may be pipes or sockets. Either can be polled, which spares two threads.
fn standard_streams() -> io::Result<Channel> {
    let polled = |stream: BorrowedFd| -> io::Result<OwnedFd> {
        rustix::io::ioctl_fionbio(stream, true)?;
        stream.try_clone_to_owned()
    };
    Ok(Channel::from_halves(
        pipe::Receiver::from_owned_fd_unchecked(polled(io::stdin().as_fd())?)?,
        pipe::Sender::from_owned_fd_unchecked(polled(io::stdout().as_fd())?)?,
    ))
}
