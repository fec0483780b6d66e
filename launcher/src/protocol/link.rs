//! A two-way connection of typed messages, the same within a process and across a network.

use forte_registry::net::{Channel, ChannelError, Receiver, Sender};
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::mpsc;

/// Messages that may wait in each direction before their sender has to.
const CAPACITY: usize = 64;

/// One end of a connection. Dropping either half ends it.
#[derive(Debug)]
pub struct Link<Out, In> {
    /// To the other end.
    pub tx: mpsc::Sender<Out>,
    /// From the other end.
    pub rx: mpsc::Receiver<In>,
}

impl<Out, In> Link<Out, In> {
    /// Both ends, for one process. Messages are moved, never encoded.
    pub fn pair() -> (Self, Link<In, Out>) {
        let (out_tx, out_rx) = mpsc::channel(CAPACITY);
        let (in_tx, in_rx) = mpsc::channel(CAPACITY);
        (Self { tx: out_tx, rx: in_rx }, Link { tx: in_tx, rx: out_rx })
    }
}

impl<Out: DeserializeOwned, In: Serialize> Link<Out, In> {
    /// Carries messages between this end and a channel's halves, until either side ends.
    pub async fn carry(
        mut self,
        sender: &mut Sender<In>,
        receiver: &mut Receiver<Out>,
    ) -> Result<(), ChannelError> {
        let deliver = async {
            while let Some(message) = receiver.recv().await?
                && self.tx.send(message).await.is_ok()
            {}
            Ok(())
        };
        tokio::select! {
            outcome = sender.forward(&mut self.rx) => outcome,
            outcome = deliver => outcome,
        }
    }
}

/// Spawns the task that carries messages between the link and the channel.
impl<Out, In> From<Channel> for Link<Out, In>
where
    Out: Serialize + Send + Sync + 'static,
    In: DeserializeOwned + Send + 'static,
{
    fn from(channel: Channel) -> Self {
        let (near, far) = Self::pair();
        let (mut sender, mut receiver) = channel.split();
        tokio::spawn(async move {
            if let Err(error) = far.carry(&mut sender, &mut receiver).await {
                tracing::debug!(%error, "a link broke");
            }
        });
        near
    }
}
