//! `forte events`: the event stream as text, or handed to a command.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    process::{ExitCode, ExitStatus, Stdio},
};

use forte_api::{EventQuery, ReceivedEvent};
use forte_registry::Seq;
use forte_statemachine::JobId;
use serde_json::value::RawValue;
use tokio::io::AsyncWriteExt;

use crate::{
    context::{Context, print},
    error::{Error, Result},
    home::replace_file,
    table::plain,
};

const JOB_ENDED: &str = "job.ended";

/// An event's fields, each as it was written.
type Fields<'a> = BTreeMap<String, &'a RawValue>;

const EXAMPLES: &str = "\
Examples:
  forte events --job 7                    all that happens to job 7, until it ends
  forte events --type gate.opened,node    from now on, as it happens
  forte events --type job.ended --cursor seen --exec 'mail -s \"job $FORTE_EVENT_JOB\" me'";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Events {
    /// Start after this event; 0 is from the start [default: now, or with --job its start]
    #[arg(long, value_name = "SEQ")]
    after: Option<Seq>,
    /// Only this job's events; without --node or --name, until it ends
    #[arg(long)]
    job: Option<JobId>,
    /// Only these types, such as gate.opened, or families, such as gate
    #[arg(long = "type", value_name = "TYPE,...")]
    kinds: Option<String>,
    /// Only events about this node
    #[arg(long)]
    node: Option<String>,
    /// Only events about the gate, key or trigger of this name
    #[arg(long)]
    name: Option<String>,
    /// Stop after this many events
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Run this shell command for each event, in order, and stop if it fails
    ///
    /// The command reads the event's JSON on stdin, and finds FORTE_EVENT_SEQ, FORTE_EVENT_TYPE
    /// and FORTE_EVENT_JOB in its environment.
    #[arg(long, value_name = "COMMAND")]
    exec: Option<String>,
    /// Keep the last handled event's number in this file, and resume from it
    #[arg(long, value_name = "FILE")]
    cursor: Option<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
pub enum EventsError {
    #[error("{0} does not hold an event's number; remove it to start afresh")]
    Cursor(PathBuf),
    #[error("the command failed on event {0} ({1})")]
    Handler(Seq, ExitStatus),
}

impl Events {
    pub async fn execute(self, context: &Context) -> Result<ExitCode> {
        let Self { after, job, mut kinds, node, name, count, exec, cursor } = self;
        let saved = cursor.as_deref().map(read_cursor).transpose()?.flatten();
        let after = saved.or(after).or(job.map(|_| Seq(0)));
        let save = |seq| match &cursor {
            Some(file) => replace_file(file, format!("{seq}\n").as_bytes()),
            None => Ok(()),
        };

        let client = context.client()?;
        let shows_the_end = kinds
            .as_ref()
            .is_none_or(|kinds| kinds.split(',').any(|kind| kind == "job" || kind == JOB_ENDED));
        if let Some(job) = job {
            // An unknown job has no end to wait for.
            client.job(job).await?;
            kinds = kinds.map(|kinds| format!("{kinds},{JOB_ENDED}"));
        }
        let mut events = client.events(&EventQuery { after, job, kinds, node, name }).await?;
        events.cursor().map(save).transpose()?;
        for _ in 0..count.unwrap_or(u64::MAX) {
            let event = events.next().await?;
            let is_last = job.is_some() && event.kind() == JOB_ENDED;
            match &exec {
                _ if is_last && !shows_the_end => {}
                Some(command) => hand_over(command, &event).await?,
                None if context.json => print(String::from_utf8_lossy(event.json()) + "\n")?,
                None => print(describe(event.parse()?))?,
            }
            save(event.seq)?;
            if is_last {
                break;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn read_cursor(file: &Path) -> Result<Option<Seq>> {
    match fs::read_to_string(file) {
        Ok(text) => Ok(Some(text.trim().parse().map_err(|_| EventsError::Cursor(file.into()))?)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Error::io(format!("read {}", file.display()))(error)),
    }
}

/// Runs the user's command. Nothing from the event becomes part of its text.
async fn hand_over(command: &str, event: &ReceivedEvent) -> Result<()> {
    let job = event.parse::<Fields>()?.remove("job");
    let mut child = tokio::process::Command::new("/bin/sh")
        .args(["-c", command])
        .env("FORTE_EVENT_SEQ", event.seq.to_string())
        .env("FORTE_EVENT_TYPE", event.kind())
        .env("FORTE_EVENT_JOB", job.map_or("", RawValue::get))
        .stdin(Stdio::piped())
        .spawn()
        .map_err(Error::io("start the command"))?;
    if let Some(mut stdin) = child.stdin.take() {
        // A command need not read its input.
        let _ = stdin.write_all(&[event.json(), b"\n"].concat()).await;
    }
    match child.wait().await.map_err(Error::io("wait for the command"))? {
        status if status.success() => Ok(()),
        status => Err(EventsError::Handler(event.seq, status).into()),
    }
}

/// One line: number, time and type, then the other fields in brief.
fn describe(mut event: Fields) -> String {
    const WIDEST_VALUE: usize = 100;
    let text = |value: &RawValue| match serde_json::from_str::<String>(value.get()) {
        Ok(string) => plain(&string),
        Err(_) => plain(value.get()),
    };
    let mut take = |field| event.remove(field).map(text);
    let [seq, time, kind] = ["seq", "time", "type"].map(|field| take(field).unwrap_or_default());
    let job = take("job").map(|job| ("job".to_owned(), job));
    let mut line = format!("{seq:>6}  {time}  {kind:<16}");
    for (field, value) in job.into_iter().chain(event.into_iter().map(|(k, v)| (k, text(v)))) {
        let cut = if value.chars().count() > WIDEST_VALUE { "…" } else { "" };
        line += &format!(" {field}={value:.WIDEST_VALUE$}{cut}");
    }
    line + "\n"
}
