//! One server's copy of the state, and the history that folding it has produced.

use std::sync::Arc;

use parking_lot::RwLock;
use tokio::sync::watch;

use crate::{
    Projection,
    fold::{Command, State},
    history::History,
};

pub(crate) struct Member<P: Projection> {
    pub state: RwLock<State<P>>,
    pub history: Arc<History>,
    /// When the next lease ends.
    pub deadline: watch::Sender<Option<u64>>,
}

impl<P: Projection> Member<P> {
    pub fn new(history: History) -> Self {
        Self { state: RwLock::default(), history: history.into(), deadline: Default::default() }
    }

    /// Folds a batch. Its events are published before anyone can see the state that they led to.
    pub fn fold(&self, commands: impl IntoIterator<Item = Command<P::Fact>>) {
        let mut state = self.state.write();
        commands.into_iter().for_each(|command| state.apply(command));
        let discarded = state.discarded;
        self.history.publish(&mut state.store.journal, discarded);
        let next = state.store.leases().next_deadline();
        self.deadline.send_if_modified(|deadline| std::mem::replace(deadline, next) != next);
        drop(state);
        self.history.announce();
    }
}
