//! The launcher's side of `bootstrap.sh`: from remote shells to running outposts.
//!
//! The talk goes in rounds, and nothing is sent until every shell has reported on the last round.
//! So no program there can read ahead into what is meant for the next, and one input can be
//! broadcast to many shells.

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, Write},
    os::unix::ffi::OsStrExt,
    time::Duration,
};

use forte_registry::net::Channel;
use tokio::{io::AsyncWriteExt, sync::OnceCell, time::timeout};

use super::{
    Cause, Notice, OUTPOST_COMMAND, Observer,
    outpost::Ticket,
    process::{Pipes, next_line},
};
use crate::{
    preload::Digest,
    system::{own_program, own_program_path},
};

/// The command that every host is asked to run. Any login shell can, and it takes the script.
pub(super) const SHELL: [&str; 2] = ["/bin/sh", "-s"];
/// Starts a line that is meant for the launcher, unlike whatever a login prints.
pub(super) const REPORT: &str = "forte-report:";

/// What `forte --version` prints.
const VERSION: &str = concat!("forte ", env!("CARGO_PKG_VERSION"));

const COPY_PATIENCE: Duration = Duration::from_secs(15 * 60);
const COPY_BUFFER_BYTES: usize = 256 << 10;

/// How far a shell has got.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Report {
    Lacking,
    /// It has Forte, and waits for the order to run it.
    Ready,
    Serving,
}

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
        let mut state = self.round(&script(self.count), None).await?;
        if state == Report::Lacking {
            let Digest { hash, size } = own_digest().await?;
            state = self.round(format!("look {hash}\n").as_bytes(), None).await?;
            if state == Report::Lacking {
                (self.observer)(Notice::Copying(self.host));
                let binary = File::open(own_program()).map_err(Cause::OwnBinary)?;
                self.round(format!("take {hash} {size}\n").as_bytes(), Some(binary)).await?;
            }
        }
        if state != Report::Serving {
            self.pipes.input.write_all(b"run\n").await.map_err(|_| Cause::HungUp)?;
        }
        Ok(())
    }

    /// Gives the outposts a ticket that has them call back, and waits until all have.
    pub async fn have_call_back(self, ticket: &Ticket) -> Result<(), Cause> {
        let Self { pipes: Pipes { input, mut output }, count, host, observer, patience } = self;
        Channel::from_halves(tokio::io::empty(), input).send(ticket).await?;
        within(patience, reports(&mut output, count, host, observer)).await.map(drop)
    }

    /// Gives an order, and says how far every shell then is.
    async fn round(&mut self, order: &[u8], payload: Option<File>) -> Result<Report, Cause> {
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
            least = hearing => least,
        }
    }
}

/// Reads `count` reports, and gives the least.
async fn reports(
    output: &mut (impl tokio::io::AsyncBufRead + Unpin),
    mut count: usize,
    host: &str,
    observer: &Observer,
) -> Result<Report, Cause> {
    let mut least = Report::Serving;
    while count > 0 {
        let line = next_line(output).await.ok_or(Cause::HungUp)?;
        match line.strip_prefix(REPORT) {
            Some(report) => {
                if let Some(reason) = report.strip_prefix("cannot ") {
                    return Err(Cause::Declined(reason.to_owned()));
                }
                least = least.min(match report {
                    "serving" => Report::Serving,
                    "ready" => Report::Ready,
                    _ => Report::Lacking,
                });
                count -= 1;
            }
            None if line.is_empty() => {}
            None => observer(Notice::Said(host, &line)),
        }
    }
    Ok(least)
}

pub(super) async fn within<T>(
    patience: Duration,
    work: impl Future<Output = Result<T, Cause>>,
) -> Result<T, Cause> {
    timeout(patience, work).await.unwrap_or(Err(Cause::Silent(patience, String::new())))
}

/// Answers `serves` in the script, which passes the version that it wants as an argument.
pub fn answer_shell(wanted: &OsStr) -> bool {
    wanted == VERSION && writeln!(io::stdout(), "\n{REPORT}serving").is_ok()
}

fn script(shells: usize) -> Vec<u8> {
    let (path, shells) = (own_program_path().unwrap_or_default(), shells.to_string());
    let [version, platform, outpost, shells] =
        [VERSION, std::env::consts::ARCH, OUTPOST_COMMAND, &shells].map(str::as_bytes);
    let call = [b"main", version, platform, path.as_os_str().as_bytes(), outpost, shells];
    // Quoting fails only on a NUL, which no path holds.
    let call = shlex::bytes::try_join(call).unwrap_or_default();
    [include_bytes!("bootstrap.sh"), &call[..], b"; exit\n"].concat()
}

/// Worked out once, and only when some host has no Forte of its own.
async fn own_digest() -> Result<&'static Digest, Cause> {
    static DIGEST: OnceCell<Digest> = OnceCell::const_new();
    let compute = async || tokio::task::spawn_blocking(|| Digest::of(&own_program())).await?;
    DIGEST.get_or_try_init(compute).await.map_err(Cause::OwnBinary)
}
