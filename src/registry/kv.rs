//! `forte kv`.

use std::{
    io::{self, IsTerminal, Read},
    process::ExitCode,
    sync::Arc,
};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use forte_api::{
    Client, CurrentKeys, KeyPage, KeyQuery, MAX_BODY_BYTES, NamePaging, PutOptions, ReceivedEvent,
    WatchStart,
};
use forte_registry::{Entry, Json, Key, LeaseId, Operation, Seq, TokenMode, ValueFilter};
use serde::Deserialize;

use super::{RegistryError, lease::LeaseCommand, parse_value};
use crate::{
    context::{Context, print, print_to_stderr},
    error::Result,
    table::{Table, or_dash, plain, plain_lines},
};

#[derive(clap::Subcommand)]
pub enum Kv {
    /// Print a key's value; a string is printed without quotes
    Get { key: Key },
    /// Write a key
    Put(Put),
    /// Add to a counter, which starts from 0, and print it
    #[command(visible_alias = "incr")]
    Increment(Step),
    /// Subtract from a counter, which starts from 0, and print it
    #[command(visible_alias = "decr")]
    Decrement(Step),
    /// Delete a key, or all that match
    #[command(visible_alias = "del")]
    Delete {
        #[arg(required_unless_present = "prefix", conflicts_with_all = ["prefix", "Tests"])]
        key: Option<Key>,
        /// Only if the key has this revision
        #[arg(long, value_name = "SEQ", conflicts_with = "prefix")]
        if_revision: Option<Seq>,
        /// Delete the keys that start with this, which must lie within one segment
        #[arg(long)]
        prefix: Option<String>,
        #[command(flatten)]
        tests: Tests,
    },
    /// List keys
    #[command(visible_alias = "ls")]
    List {
        /// What the keys start with
        prefix: Option<String>,
        #[command(flatten)]
        tests: Tests,
    },
    /// List the segments that hold keys
    Segments,
    /// Print changes to keys as they happen
    Watch(Watch),
    /// Run the transaction on stdin, which is the JSON of POST /v1/txn
    Txn,
    /// Keep keys only while someone renews them
    #[command(subcommand)]
    Lease(LeaseCommand),
}

#[derive(clap::Args)]
pub struct Put {
    /// SEGMENT/KEY
    key: Key,
    /// JSON, or else text; - reads it from stdin
    #[arg(allow_hyphen_values = true, value_parser = no_option)]
    value: String,
    /// Store the value as text, even if it looks like JSON
    #[arg(long)]
    string: bool,
    /// Only if the key has this revision; 0 for only if it is absent
    #[arg(long, value_name = "SEQ")]
    if_revision: Option<Seq>,
    /// Label the key; may be repeated
    #[arg(long = "token", visible_alias = "tokens", value_name = "TOKEN")]
    tokens: Vec<String>,
    /// Delete the key when this lease ends
    #[arg(long, value_name = "ID")]
    lease: Option<LeaseId>,
}

#[derive(clap::Args)]
pub struct Step {
    /// SEGMENT/KEY
    key: Key,
    /// By how much
    #[arg(default_value_t = 1, allow_negative_numbers = true,
        value_parser = clap::value_parser!(i64).range(-i64::MAX..))]
    by: i64,
}

#[derive(clap::Args)]
pub struct Tests {
    /// Only keys with this token; may be repeated
    #[arg(long = "token", visible_alias = "tokens", value_name = "TOKEN", value_parser = some_token)]
    tokens: Vec<String>,
    /// Whether a key needs all of the tokens, any, exactly these, or only some of these
    #[arg(long = "match", requires = "tokens", value_parser =
        PossibleValuesParser::new(["all", "any", "exactly", "only"])
            .try_map(|mode| serde_json::from_value::<TokenMode>(mode.into())))]
    mode: Option<TokenMode>,
    /// Take the keys whose tokens do not match instead
    #[arg(long, requires = "tokens")]
    not: bool,
    /// Only values that pass this test, such as '>=3' or /state=ready
    #[arg(long = "where", value_name = "TEST")]
    value: Option<ValueFilter>,
}

#[derive(clap::Args)]
pub struct Watch {
    /// What the keys start with
    prefix: Option<String>,
    #[command(flatten)]
    tests: Tests,
    /// Start with the keys that match now
    #[arg(long)]
    current: bool,
    /// Start after this event; 0 is from the start
    #[arg(long, value_name = "SEQ", conflicts_with = "current")]
    after: Option<Seq>,
}

impl Kv {
    pub async fn execute(self, context: &Context) -> Result<ExitCode> {
        let client = context.client()?;
        let count = |counter: &forte_api::Counter| format!("{}\n", counter.value);
        match self {
            Self::Get { key } => {
                context.report(&client.get(&key).await?, |entry| bare(&entry.value))
            }
            Self::Put(put) => put.execute(context, &client).await,
            Self::Increment(Step { key, by }) => {
                context.report(&client.increment(&key, by).await?, count)
            }
            Self::Decrement(Step { key, by }) => {
                context.report(&client.increment(&key, -by).await?, count)
            }
            Self::Delete { key: Some(key), if_revision, .. } => {
                context.report(&client.delete(&key, if_revision).await?, |_| "")
            }
            Self::Delete { prefix, tests, .. } => {
                let delete = Operation::DeleteMatching(tests.under(prefix).into());
                let written = client.transact(&delete.into()).await?;
                context.report(&written, |written| format!("{} deleted\n", written.deleted))
            }
            Self::List { prefix, tests } => context
                .report(&list(&client, &tests.under(prefix)).await?, |page| table(&page.entries)),
            Self::Segments => segments(context, &client).await,
            Self::Watch(watch) => watch.execute(context, &client).await,
            Self::Txn => {
                let txn = serde_json::from_str(&stdin()?).map_err(RegistryError::Transaction)?;
                context.report(&client.transact(&txn).await?, |written| {
                    written.counters.iter().map(|count| format!("{count}\n")).collect::<String>()
                })
            }
            Self::Lease(lease) => lease.execute(context).await,
        }
        .map(|()| ExitCode::SUCCESS)
    }
}

impl Put {
    async fn execute(self, context: &Context, client: &Client) -> Result<()> {
        let Self { key, value, string, if_revision, tokens, lease } = self;
        let text = if value == "-" { stdin()? } else { value };
        let value = parse_value(&text, string)?;
        let options = PutOptions { if_revision, tokens: joined(&tokens), lease };
        context.report(&client.put_with(&key, &value, &options).await?, |_| "")
    }
}

impl Tests {
    fn under(self, prefix: Option<String>) -> KeyQuery {
        let Self { tokens, mode, not, value } = self;
        let (prefix, mode) = (prefix.unwrap_or_default(), mode.unwrap_or_default());
        KeyQuery { prefix, tokens: joined(&tokens), mode, not, value }
    }
}

impl Watch {
    async fn execute(self, context: &Context, client: &Client) -> Result<()> {
        let Self { prefix, tests, current, after } = self;
        let mut events = client.watch(&tests.under(prefix), WatchStart { after, current }).await?;
        loop {
            let event = events.next().await?;
            match context.json {
                true => print(format_args!("{}\n", String::from_utf8_lossy(event.json())))?,
                false => print(changes(&event)?)?,
            }
        }
    }
}

/// One line for each key that an event tells of.
fn changes(event: &ReceivedEvent) -> Result<String> {
    #[derive(Deserialize)]
    struct Deleted {
        key: Key,
    }

    let line = |text: String| plain(&text) + "\n";
    let put = |entry: &Entry| line(format!("{} put {} {}", entry.revision, entry.key, entry.value));
    Ok(match event.kind() {
        "key.current" => {
            event.parse::<CurrentKeys>()?.entries.iter().map(|entry| put(entry)).collect()
        }
        "key.put" => put(&event.parse()?),
        "key.unmatched" => {
            let Entry { key, value, revision, .. } = event.parse()?;
            line(format!("{revision} unmatched {key} {value}"))
        }
        _ => line(format!("{} deleted {}", event.seq, event.parse::<Deleted>()?.key)),
    })
}

/// Every key that matches, as of one revision unless they are too large to travel together.
async fn list(client: &Client, query: &KeyQuery) -> Result<KeyPage> {
    let mut all = client.keys(query, &NamePaging::largest(None)).await?;
    if all.next.is_none() {
        return Ok(all);
    }
    // Pages are of different revisions, so together they could show half of a transaction.
    match client.watch(query, WatchStart { after: None, current: true }).await {
        Ok(mut events) => {
            let CurrentKeys { seq, entries } = events.next().await?.parse()?;
            return Ok(KeyPage { entries, revision: seq, next: None });
        }
        Err(error) if error.code() == Some("too-large") => {}
        Err(error) => return Err(error.into()),
    }
    let mut latest = all.revision;
    while let Some(after) = all.next.take() {
        let page = client.keys(query, &NamePaging::largest(Some(after.to_string()))).await?;
        all.entries.extend(page.entries);
        all.next = page.next;
        latest = page.revision;
    }
    if latest != all.revision {
        let first = all.revision;
        print_to_stderr(format_args!(
            "forte: these keys are too large to read at once; they are from revisions {first} to {latest}\n"
        ));
    }
    Ok(all)
}

async fn segments(context: &Context, client: &Client) -> Result<()> {
    let mut all = client.segments(&NamePaging::largest(None)).await?;
    while all.next.is_some() {
        let page = client.segments(&NamePaging::largest(all.next)).await?;
        all.segments.extend(page.segments);
        all.next = page.next;
    }
    context
        .report(&all, |all| all.segments.iter().map(|name| plain(name) + "\n").collect::<String>())
}

pub(super) fn table(entries: &[Arc<Entry>]) -> Table<5> {
    let mut table = Table::new(["KEY", "REVISION", "TOKENS", "LEASE", "VALUE"]);
    for entry in entries {
        let tokens = or_dash(joined(&Vec::from_iter(entry.tokens.iter().cloned())));
        table.row([&entry.key, &entry.revision, &tokens, &or_dash(entry.lease), &entry.value]);
    }
    table
}

/// Refuses a mistyped option in place of a value. Clap's own test for a negative number would
/// refuse `-1e-5` too.
fn no_option(text: &str) -> Result<String, &'static str> {
    let is_option = text.starts_with('-') && text != "-" && text.parse::<f64>().is_err();
    match is_option && !std::env::args_os().any(|word| word == "--") {
        true => Err("there is no such option; to store this as text, put -- before it"),
        false => Ok(text.into()),
    }
}

/// An unset shell variable would otherwise test nothing, and so select or delete every key.
fn some_token(text: &str) -> Result<String, &'static str> {
    match text.split(',').all(|token| token.trim().is_empty()) {
        true => Err("a token cannot be empty"),
        false => Ok(text.into()),
    }
}

fn joined(tokens: &[String]) -> Option<String> {
    (!tokens.is_empty()).then(|| tokens.join(","))
}

/// A value as a script wants it. Only a terminal needs its control characters spelled out.
fn bare(value: &Json) -> String {
    let text = serde_json::from_str(value.as_str()).unwrap_or_else(|_| value.to_string());
    if io::stdout().is_terminal() { plain_lines(&text) + "\n" } else { text + "\n" }
}

/// Standard input, without the byte order mark and final line break that editors add.
fn stdin() -> Result<String, RegistryError> {
    let limited = io::stdin().take(MAX_BODY_BYTES as u64 + 1);
    let text = io::read_to_string(limited).map_err(RegistryError::Input)?;
    let text = text.strip_prefix('\u{feff}').unwrap_or(&text);
    Ok(text.strip_suffix("\r\n").or(text.strip_suffix('\n')).unwrap_or(text).to_owned())
}
