//! This process's standard input, on its way to a job. However it stops, the ranks see it end.

use std::{cell::Cell, future::pending};

use bytes::Bytes;
use forte_launcher::{
    node::Input,
    output::{InputError, send_stdin},
};
use forte_statemachine::{JobId, Stdin};
use rustix::{
    fs::{FileType, fstat, makedev},
    stdio::stdin,
};
use tokio::sync::Notify;
use uuid::Uuid;

use crate::{error::say, follow::Host};

pub struct Feeder<'a, H> {
    host: &'a H,
    job: JobId,
    readers: Stdin,
    hung_up: Notify,
    cut_short: Cell<bool>,
}

impl<'a, H: Host> Feeder<'a, H> {
    pub fn new(host: &'a H, job: JobId, readers: Stdin) -> Self {
        Self { host, job, readers, hung_up: Notify::new(), cut_short: Cell::new(false) }
    }

    /// Returns once the ranks have been told that their input has ended, or no longer read it.
    pub async fn feed(&self) {
        if self.readers == Stdin::None {
            return;
        }
        // The end is held back, so that a failure is on record before the ranks can finish.
        let send = |piece: Input| async move {
            if piece.last { Ok(false) } else { self.host.write_input(self.job, piece).await }
        };
        let abandoned = async {
            self.hung_up.notified().await;
            // A pipe or a terminal goes with the session, but a file can still be sent whole.
            if kind().is_some_and(|(kind, _)| kind == FileType::RegularFile) {
                pending::<()>().await;
            }
        };
        let sent = tokio::select! {
            biased;
            sent = send_stdin(send) => sent,
            () = abandoned => Ok(()),
        };
        if let Err(error) = sent {
            self.cut_short.set(matches!(error, InputError::Read(_)));
            say(format!("the input is cut short: {error}"));
        }
        let end = Input { writer: Uuid::new_v4(), offset: 0, bytes: Bytes::new(), last: true };
        if let Err(error) = self.host.write_input(self.job, end).await {
            say(format!("cannot end the job's input: {error}"));
        }
    }

    /// Has [`Feeder::feed`] wait for no more input than is already there.
    pub fn hang_up(&self) {
        self.hung_up.notify_one();
    }

    /// Whether the ranks got only part of the input, because the rest could not be read.
    pub fn is_cut_short(&self) -> bool {
        self.cut_short.get()
    }
}

/// Whether standard input is `/dev/null`, which ranks can open for themselves.
pub fn is_null() -> bool {
    kind() == Some((FileType::CharacterDevice, makedev(1, 3)))
}

fn kind() -> Option<(FileType, u64)> {
    fstat(stdin()).ok().map(|it| (FileType::from_raw_mode(it.st_mode), it.st_rdev))
}
