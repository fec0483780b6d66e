//! `forte trigger`.

use std::{fmt::Write, process::ExitCode, time::Duration};

use clap::ArgGroup;
use forte_api::NamePaging;
use forte_registry::{Key, Trigger, TriggerSpec, When};
use forte_statemachine::Span;
use tokio::time::timeout;

use super::{RegistryError, kv};
use crate::{
    context::{Context, print_to_stderr},
    error::Result,
    table::{Table, or_dash, plain},
};

#[derive(clap::Subcommand)]
pub enum TriggerCommand {
    /// Define a trigger, or join one that is defined alike
    #[command(visible_alias = "add")]
    Create(Create),
    /// Wait until a trigger has fired, and show what it carried
    Wait {
        name: String,
        /// Until it has fired this many times
        #[arg(long, default_value_t = 1, value_name = "N")]
        count: u64,
        /// Give up after this long, with status 124
        #[arg(long, value_name = "DURATION")]
        timeout: Option<Span>,
    },
    /// Show whether a trigger has fired, and what it carried
    #[command(visible_alias = "get")]
    Status { name: String },
    /// List triggers
    #[command(visible_alias = "ls")]
    List,
    /// Delete a trigger
    #[command(visible_alias = "del")]
    Delete { name: String },
}

#[derive(clap::Args)]
#[command(group = ArgGroup::new("when").required(true).args(["key", "equal", "gate"]))]
#[command(group = ArgGroup::new("level").args(["at_least", "at_most", "equals"]).conflicts_with_all(["equal", "gate"]))]
#[command(allow_negative_numbers = true)]
pub struct Create {
    name: String,
    /// Fire when this counter reaches a level
    #[arg(long, requires = "level")]
    key: Option<Key>,
    /// The level: this or more
    #[arg(long, value_name = "N")]
    at_least: Option<i64>,
    /// The level: this or less
    #[arg(long, value_name = "N")]
    at_most: Option<i64>,
    /// The level: exactly this
    #[arg(long, value_name = "N")]
    equals: Option<i64>,
    /// Fire when these counters are equal
    #[arg(long, value_name = "KEY", num_args = 2..)]
    equal: Vec<Key>,
    /// Fire when a gate of this name opens
    #[arg(long)]
    gate: Option<String>,
    /// The gate's job [default: a rank's own, or else any]
    #[arg(long, conflicts_with_all = ["key", "equal"])]
    job: Option<u64>,
    /// Fire each time the condition becomes true, not only the first
    #[arg(long)]
    repeat: bool,
    /// Carry the keys that start with this
    #[arg(long, value_name = "PREFIX")]
    attach: Option<String>,
}

impl From<Create> for TriggerSpec {
    fn from(create: Create) -> Self {
        let Create { name, key, at_least, at_most, equals, equal, gate, job, repeat, attach } =
            create;
        let when = match (key, at_least, at_most, equals, gate) {
            (Some(key), Some(at_least), ..) => When::AtLeast { key, at_least },
            (Some(key), _, Some(at_most), ..) => When::AtMost { key, at_most },
            (Some(key), _, _, Some(equals), _) => When::Equals { key, equals },
            (.., Some(gate)) => When::Gate { gate, job },
            _ => When::Equal { equal },
        };
        Self { name, when, repeat, attach }
    }
}

impl TriggerCommand {
    pub async fn execute(self, context: &Context) -> Result<ExitCode> {
        let client = context.client()?;
        match self {
            Self::Create(create) => {
                context.report(&client.define_trigger(&create.into()).await?, |_| "")
            }
            Self::Wait { name, count, timeout: limit } => {
                let limit = limit.map_or(Duration::MAX, Duration::from);
                let fired = timeout(limit, client.wait_for_trigger(&name, count)).await;
                let trigger = fired.map_err(|_| RegistryError::TimedOut(name))??;
                context.report(&trigger, status)?;
                if trigger.fired.is_some_and(|firing| firing.truncated) {
                    // Not returned as the error, which under --json would be a second object.
                    let error = RegistryError::Truncated(trigger.spec.name);
                    print_to_stderr(format_args!("forte: {error}\n"));
                    return Ok(error.class().1.into());
                }
                Ok(())
            }
            Self::Status { name } => context.report(&client.trigger(&name).await?, status),
            Self::List => {
                let mut all = client.triggers(&NamePaging::largest(None)).await?;
                while all.next.is_some() {
                    let page = client.triggers(&NamePaging::largest(all.next)).await?;
                    all.triggers.extend(page.triggers);
                    all.next = page.next;
                }
                context.report(&all, |all| table(&all.triggers))
            }
            Self::Delete { name } => context.report(&client.delete_trigger(&name).await?, |_| ""),
        }
        .map(|()| ExitCode::SUCCESS)
    }
}

fn table<'a>(triggers: impl IntoIterator<Item = &'a Trigger>) -> Table<5> {
    let mut table = Table::new(["TRIGGER", "STATE", "FIRINGS", "LAST SEQ", "WHEN"]);
    for Trigger { spec, armed, fired } in triggers {
        let state = if *armed { "armed" } else { "fired" };
        let count = fired.as_ref().map_or(0, |firing| firing.count);
        let last = or_dash(fired.as_ref().map(|firing| firing.revision));
        table.row([&spec.name, &state, &count, &last, &condition(&spec.when)]);
    }
    table
}

fn status(trigger: &Trigger) -> String {
    let mut text = table([trigger]).to_string();
    let Some(firing) = &trigger.fired else { return text };
    // Writing to a string cannot fail.
    for (key, count) in &firing.counters {
        let _ = writeln!(text, "{} was {count}", plain(key.as_str()));
    }
    if !firing.values.is_empty() {
        let _ = write!(text, "\n{}", kv::table(&firing.values));
    }
    if firing.truncated {
        text += "(more keys matched than a trigger can carry)\n";
    }
    text
}

fn condition(when: &When) -> String {
    match when {
        When::AtLeast { key, at_least } => format!("{key} >= {at_least}"),
        When::AtMost { key, at_most } => format!("{key} <= {at_most}"),
        When::Equals { key, equals } => format!("{key} = {equals}"),
        When::Equal { equal } => equal.iter().map(Key::as_str).collect::<Vec<_>>().join(" = "),
        When::Gate { gate, job: Some(job) } => format!("gate {gate} of job {job} opens"),
        When::Gate { gate, job: None } => format!("gate {gate} opens"),
    }
}
