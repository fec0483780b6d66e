//! The launcher's side of `bootstrap.sh`: from remote shells to running outposts.
//!
//! The talk goes in rounds, and nothing is sent until every shell has reported on the last round.
//! So no program there can read ahead into what is meant for the next, and one input can be
//! broadcast to many shells.

use std::{fs::File, io, os::unix::ffi::OsStrExt, time::Duration};

use forte_registry::net::Channel;
use tokio::{io::AsyncWriteExt, sync::OnceCell, time::timeout};

use super::{
    Cause, Notice, OUTPOST_COMMAND, Observer,
    outpost::Ticket,
    process::{Pipes, next_line},
};
use crate::preload::Digest;

/// The command that every host is asked to run. Any login shell can, and it takes the script.
pub(super) const SHELL: [&str; 2] = ["/bin/sh", "-s"];
/// Starts a line that is meant for the launcher, unlike whatever a login prints.
pub(super) const REPORT: &str = "forte-report:";
/// This program, even if its file has been replaced since it started.
pub(super) const OWN_BINARY: &str = "/proc/self/exe";

const COPY_PATIENCE: Duration = Duration::from_secs(15 * 60);
const COPY_BUFFER_BYTES: usize = 256 << 10;

/// One or more shells behind one pair of pipes.
pub(super) struct Shells<'a> {
    pub pipes: Pipes,
    pub count: usize,
    /// What to call them.
    pub host: &'a str,
    pub observer: &'a Observer,
    /// The time allowed for each round.
    pub patience: Duration,
}

impl Shells<'_> {
    /// Has every shell become an outpost that reads its ticket next.
    pub async fn bootstrap(&mut self) -> Result<(), Cause> {
        if !self.round(&script(), None).await? {
            let Digest { hash, size } = own_digest().await?;
            if !self.round(format!("look {hash}\n").as_bytes(), None).await? {
                (self.observer)(Notice::Copying(self.host));
                let binary = File::open(OWN_BINARY).map_err(Cause::OwnBinary)?;
                self.round(format!("take {hash} {size}\n").as_bytes(), Some(binary)).await?;
            }
        }
        self.pipes.input.write_all(b"run\n").await.map_err(|_| Cause::HungUp)
    }

    /// Gives the outposts a ticket that has them call back, and waits until all have.
    pub async fn have_call_back(self, ticket: &Ticket) -> Result<(), Cause> {
        let Self { pipes: Pipes { input, mut output }, count, host, observer, patience } = self;
        Channel::from_halves(tokio::io::empty(), input).send(ticket).await?;
        within(patience, reports(&mut output, count, host, observer)).await.map(drop)
    }

    /// Gives an order, and says whether every shell then has Forte.
    async fn round(&mut self, order: &[u8], payload: Option<File>) -> Result<bool, Cause> {
        let patience = if payload.is_some() { COPY_PATIENCE } else { self.patience };
        let Pipes { input, output } = &mut self.pipes;
        let sending = async {
            input.write_all(order).await?;
            if let Some(file) = payload {
                let file = tokio::fs::File::from_std(file);
                let mut file = tokio::io::BufReader::with_capacity(COPY_BUFFER_BYTES, file);
                tokio::io::copy_buf(&mut file, input).await?;
            }
            // A shell that has stopped reading explains itself in its report, or by ending.
            std::future::pending::<io::Result<()>>().await
        };
        let hearing = within(patience, reports(output, self.count, self.host, self.observer));
        tokio::select! {
            biased;
            Ok(()) = sending => Err(Cause::HungUp),
            all_ready = hearing => all_ready,
        }
    }
}

/// Reads `count` reports, and says whether all are `ready`.
async fn reports(
    output: &mut (impl tokio::io::AsyncBufRead + Unpin),
    mut count: usize,
    host: &str,
    observer: &Observer,
) -> Result<bool, Cause> {
    let mut all_ready = true;
    while count > 0 {
        let line = next_line(output).await.ok_or(Cause::HungUp)?;
        match line.strip_prefix(REPORT) {
            Some(report) => {
                if let Some(reason) = report.strip_prefix("cannot ") {
                    return Err(Cause::Declined(reason.to_owned()));
                }
                all_ready &= report == "ready";
                count -= 1;
            }
            None if line.is_empty() => {}
            None => observer(Notice::Said(host, &line)),
        }
    }
    Ok(all_ready)
}

pub(super) async fn within<T>(
    patience: Duration,
    work: impl Future<Output = Result<T, Cause>>,
) -> Result<T, Cause> {
    timeout(patience, work).await.unwrap_or(Err(Cause::Silent(patience, String::new())))
}

fn script() -> Vec<u8> {
    let path = std::env::current_exe().unwrap_or_default();
    let version = concat!("forte ", env!("CARGO_PKG_VERSION"));
    let (platform, path) = (std::env::consts::ARCH, path.as_os_str().as_bytes());
    let call = [b"main", version.as_bytes(), platform.as_bytes(), path, OUTPOST_COMMAND.as_bytes()];
    // Quoting fails only on a NUL, which no path holds.
    let call = shlex::bytes::try_join(call).unwrap_or_default();
    [include_bytes!("bootstrap.sh"), &call[..], b"; exit\n"].concat()
}

/// Worked out once, and only when some host has no Forte of its own.
async fn own_digest() -> Result<&'static Digest, Cause> {
    static DIGEST: OnceCell<Digest> = OnceCell::const_new();
    let compute = async || tokio::task::spawn_blocking(|| Digest::of(OWN_BINARY.as_ref())).await?;
    DIGEST.get_or_try_init(compute).await.map_err(Cause::OwnBinary)
}
