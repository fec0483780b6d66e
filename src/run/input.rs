//! This process's standard input, on its way to a job. However it stops, the ranks see it end.

mod origin;
mod source;
mod whole;

use std::{
    cell::Cell,
    future::pending,
    io::{self, IsTerminal},
    time::Duration,
};

use bytes::Bytes;
use forte_api::RankQuery;
use forte_launcher::node::Input;
use forte_statemachine::{Attempt, JobId, JobSpec, RankRecovery, RunId, Stdin};
use rustix::stdio::stdin;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use self::{origin::Origin, source::Source};
pub use self::{source::is_null, whole::add_whole_input};
use crate::{
    error::{Error, say},
    follow::Host,
    jobs::all_procs,
};

/// After a hang-up, input that has had nothing to give for this long counts as ended.
const IDLE_AFTER_HANG_UP: Duration = Duration::from_secs(1);

/// Why input stopped before its end.
#[derive(Debug, thiserror::Error)]
enum InputError {
    #[error("cannot read standard input: {0}")]
    Read(#[from] io::Error),
    #[error(transparent)]
    Send(#[from] Error),
}

pub struct Feeder<'a, H> {
    host: &'a H,
    job: JobId,
    readers: Stdin,
    job_may_restart: bool,
    ranks_may_restart: bool,
    hung_up: CancellationToken,
    has_read: Cell<bool>,
    cut_short: Cell<bool>,
}

impl<'a, H: Host> Feeder<'a, H> {
    pub fn new(host: &'a H, job: JobId, spec: &JobSpec) -> Self {
        Self {
            host,
            job,
            readers: if spec.io.input.is_some() { Stdin::None } else { spec.io.stdin },
            job_may_restart: spec.recovery.max_restarts > 0,
            ranks_may_restart: spec.apps.iter().any(|app| app.restart != RankRecovery::default()),
            hung_up: CancellationToken::new(),
            has_read: Cell::new(false),
            cut_short: Cell::new(false),
        }
    }

    /// Gives each attempt the input from its start. Returns once no attempt will read any more.
    pub async fn feed(&self) {
        if self.readers == Stdin::None {
            return;
        }
        let mut source =
            Source::open(self.job_may_restart).map_err(|error| self.note(error.into())).ok();
        let mut run = RunId { job: self.job, attempt: Attempt(0) };
        if !self.job_may_restart {
            return self.feed_attempt(run, source.as_mut()).await;
        }
        let attempts = async {
            loop {
                let next = RunId { attempt: Attempt(run.attempt.0.saturating_add(1)), ..run };
                let feeding = async {
                    self.feed_attempt(run, source.as_mut()).await;
                    self.hung_up.cancelled().await;
                };
                // A piece of nothing is answered once that attempt has started.
                tokio::select! {
                    biased;
                    () = feeding => return,
                    Ok(_) = self.host.write_input(next, empty_piece(false)) => run = next,
                }
            }
        };
        tokio::select! {
            biased;
            _ = self.host.wait(self.job) => {}
            () = attempts => {}
        }
    }

    async fn feed_attempt(&self, run: RunId, source: Option<&mut Source>) {
        if let Some(source) = source {
            self.send_all(run, source).await.unwrap_or_else(|error| self.note(error));
        }
        // Only now, so that a failure is on record before the ranks can finish.
        if let Err(error) = self.host.write_input(run, empty_piece(true)).await {
            say(format!("cannot end the job's input: {error}"));
        }
    }

    fn note(&self, error: InputError) {
        if matches!(error, InputError::Read(_)) {
            self.cut_short.set(true);
        }
        say(format!("the input is cut short: {error}"));
    }

    /// Sends everything but the end, for as long as any rank reads it.
    async fn send_all(&self, run: RunId, source: &mut Source) -> Result<(), InputError> {
        let (writer, mut offset) = (Uuid::new_v4(), 0);
        while let Some(bytes) = self.next_piece(source, offset).await? {
            self.has_read.set(true);
            let length = bytes.len() as u64;
            let piece = Input { writer, offset, bytes, last: false };
            if !self.host.write_input(run, piece).await? {
                break;
            }
            offset += length;
        }
        Ok(())
    }

    async fn next_piece(&self, source: &mut Source, offset: u64) -> io::Result<Option<Bytes>> {
        let idle = async {
            self.hung_up.cancelled().await;
            // A file is never idle, however slow its disk.
            if source::is_file() {
                pending::<()>().await;
            }
            sleep(IDLE_AFTER_HANG_UP).await;
        };
        tokio::select! {
            biased;
            piece = source.piece_at(offset) => return piece,
            () = idle => {}
        }
        if source.has_given_any() {
            say("after the hang-up, the job's input ends with what it has had so far");
        }
        Ok(None)
    }

    /// Has [`Feeder::feed`] go on only for as long as input keeps coming.
    pub fn hang_up(&self) {
        self.hung_up.cancel();
    }

    /// Whether the ranks of the ended job finished without all of the input. The user is told why.
    pub async fn missed_input(&self) -> Result<bool, Error> {
        if self.ranks_may_restart && self.had_input() && self.has_restarted_reader().await? {
            say(
                "a rank restarted without its standard input, which a single rank gets again only \
                 if it is 1 MiB at most and has ended at the start; have the rank read a file, as \
                 in sh -c 'PROGRAM < FILE', or give --stdin none",
            );
            return Ok(true);
        }
        Ok(self.cut_short.get())
    }

    fn had_input(&self) -> bool {
        self.readers != Stdin::None
            && !stdin().is_terminal()
            && (self.has_read.get() || Origin::of_stdin() == Origin::Pipeline)
    }

    async fn has_restarted_reader(&self) -> Result<bool, Error> {
        let procs = all_procs(self.host.client(), self.job, &RankQuery::default()).await?;
        Ok(procs.iter().any(|proc| proc.restarts > 0 && self.readers.includes(proc.rank)))
    }
}

fn empty_piece(last: bool) -> Input {
    Input { writer: Uuid::new_v4(), offset: 0, bytes: Bytes::new(), last }
}
