//! An agent's end of a link, to a server or to a shepherd.

use tokio::sync::mpsc;

use super::worker::Event;
use crate::protocol::Link;

/// A peer that falls this many messages behind loses its connection.
const CAPACITY: usize = 65_536;

/// The way out to a peer. It never waits, so that one stuck peer cannot stall the agent.
#[derive(Debug)]
pub(super) struct Outbox<T>(Option<mpsc::Sender<T>>);

impl<Out> Outbox<Out> {
    /// An outbox for `link`, and the future that carries messages both ways until either ends.
    pub fn pump<In>(
        Link { tx, mut rx }: Link<Out, In>,
        inbox: mpsc::Sender<Event>,
        event: impl Fn(Option<In>) -> Event,
    ) -> (Self, impl Future<Output = ()>) {
        let (outbox, mut queued) = mpsc::channel(CAPACITY);
        let pump = async move {
            let send = async {
                while let Some(message) = queued.recv().await {
                    // A broken link is noticed by receiving, after the peer's last words.
                    let _ = tx.send(message).await;
                }
            };
            let receive = async {
                while let Some(message) = rx.recv().await {
                    let _ = inbox.send(event(Some(message))).await;
                }
            };
            tokio::select! {
                () = send => {}
                () = receive => {}
            }
            let _ = inbox.send(event(None)).await;
        };
        (Self(Some(outbox)), pump)
    }

    pub fn send(&mut self, message: Out) {
        self.0.take_if(|outbox| outbox.try_send(message).is_err());
    }
}
