//! One server's copy of the state, and the history that folding it has produced.

use std::{
    io::{self, Read, Write},
    sync::Arc,
};

use bytes::Bytes;
use parking_lot::RwLock;
use tokio::sync::watch;

use crate::{
    Projection, Version, encoding,
    fold::{Command, State},
    history::{Archive, History},
    raft::Machine,
};

/// A few small commands can emit a great deal. Past this, the fold waits for the disk.
const BURST_BYTES: u64 = 64 << 20;

pub(crate) struct Member<P: Projection> {
    pub state: RwLock<State<P>>,
    pub history: Arc<History>,
    /// When the next lease ends.
    pub deadline: watch::Sender<Option<u64>>,
    /// The newest cluster version that this server supports.
    pub newest_version: Version,
}

impl<P: Projection> Member<P> {
    pub fn new(history: History, newest_version: Version) -> Self {
        let (state, deadline) = Default::default();
        Self { state, history: history.into(), deadline, newest_version }
    }

    /// Folds at least one of `commands`, and stops early once they have emitted much.
    pub fn fold(&self, commands: impl IntoIterator<Item = (Version, Command<P::Fact>)>) {
        self.change(|state| {
            let start = state.store.journal.position.offset;
            for (version, command) in commands {
                state.apply(version, command);
                if state.store.journal.position.offset - start > BURST_BYTES {
                    break;
                }
            }
        });
    }

    /// Events are published before anyone can see the state that they led to.
    fn change(&self, change: impl FnOnce(&mut State<P>)) {
        let mut state = self.state.write();
        change(&mut state);
        let discarded = state.discarded;
        self.history.publish(&mut state.store.journal, discarded);
        let next = state.store.leases().next_deadline();
        self.deadline.send_if_modified(|deadline| std::mem::replace(deadline, next) != next);
        drop(state);
        self.history.announce();
    }
}

/// A member as Raft drives it.
pub(crate) struct Durable<P: Projection> {
    pub member: Arc<Member<P>>,
    pub archive: Arc<Archive>,
}

impl<P: Projection> Machine for Durable<P> {
    fn apply(&self, commands: &[Bytes]) -> io::Result<u64> {
        let before = self.member.history.events.end().offset;
        // A command that cannot be read stops this server. Skipping it would fork the state.
        let newest = self.member.newest_version;
        let decoded = commands.iter().map(|command| Command::decode(command, newest));
        let mut decoded = decoded.collect::<io::Result<Vec<_>>>()?.into_iter();
        while decoded.len() > 0 {
            self.member.fold(&mut decoded);
            if decoded.len() > 0 {
                // The flush that is due anyway reports any failure.
                self.archive.flush().ok();
            }
        }
        self.archive.note_backlog();
        Ok(self.member.history.events.end().offset - before)
    }

    fn checksum(&self) -> Option<u32> {
        self.member.state.read().store.journal.checksum()
    }

    fn newest_version(&self) -> Version {
        self.member.newest_version
    }

    fn snapshot(&self) -> Box<dyn FnOnce(&mut dyn Write) -> io::Result<()> + Send> {
        let under_way = self.archive.snapshots.clone();
        let (state, archive) = (self.member.state.read().frozen(), self.archive.clone());
        Box::new(move |to| {
            let _until_written = under_way;
            // The log that could produce these events again will go once the snapshot stands.
            archive.flush()?;
            // Forte 0.1 would misread even a state that is still at its own version.
            encoding::write_versioned(to, state.store.version().max(Version::V2), &state)
        })
    }

    fn restore(&self, from: &mut dyn Read) -> io::Result<()> {
        let mut state: State<P> = encoding::read_versioned(from, self.member.newest_version)?;
        state.thaw();
        self.archive.end_at(state.store.seq())?;
        self.member.change(|current| std::mem::swap(current, &mut state));
        Ok(())
    }

    fn export_history(&self, to: &mut dyn Write) -> io::Result<()> {
        self.archive.export(to)
    }

    fn import_history(&self, from: &mut dyn Read) -> io::Result<()> {
        self.archive.import(from)
    }
}
