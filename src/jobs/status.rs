//! `forte status`: one job, now, as it was, or live.

use std::{
    io::{IsTerminal, stdout},
    time::Duration,
};

use forte_api::{Client, EventQuery, GateQuery, GateView, JobView};
use forte_registry::Seq;
use forte_statemachine::{GateState, JobId};
use tokio::time::{sleep, timeout};

use crate::{
    context::{Context, print, word},
    error::Result,
    follow::describe,
    table::{Table, or_dash, plain, plain_lines, plural},
};

/// A live view is redrawn no more often than this,
const FASTEST: Duration = Duration::from_millis(100);
/// and on a terminal no less often than this, since it shows lengths of time.
const SLOWEST: Duration = Duration::from_secs(1);

const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";
const GATES_SHOWN: u32 = 100;

const EXAMPLES: &str = "\
Examples:
  forte status 7 --watch
  forte status 7 --at 120              as it was just after event 120
  forte status 7 --trace > job.json    its timeline, for Perfetto";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Status {
    job: JobId,
    /// Show it as it was just after this event
    #[arg(long, value_name = "SEQ")]
    at: Option<Seq>,
    /// Keep it up to date until the job has ended
    #[arg(short, long, conflicts_with = "at")]
    watch: bool,
    /// Print its timeline in Chrome's trace format
    #[arg(long, conflicts_with_all = ["at", "watch"])]
    trace: bool,
}

impl Status {
    pub async fn show(self, client: &Client, context: &Context) -> Result<()> {
        if self.trace {
            return print(format_args!("{}\n", client.trace(self.job).await?));
        }
        if !self.watch {
            return self.draw(client, context, "").await.map(drop);
        }
        let screen = stdout().is_terminal() && !context.json;
        let query = EventQuery { job: Some(self.job), ..Default::default() };
        let mut events = client.events(&query).await?;
        while !self.draw(client, context, if screen { CLEAR_SCREEN } else { "\n" }).await? {
            let longest = if screen { SLOWEST } else { Duration::MAX };
            timeout(longest, events.next()).await.ok().transpose()?;
            sleep(FASTEST).await;
            while events.ready()?.is_some() {}
        }
        Ok(())
    }

    /// Shows the job once, after `before`, and says whether it has ended.
    async fn draw(&self, client: &Client, context: &Context, before: &str) -> Result<bool> {
        let job = match self.at {
            Some(seq) => client.job_at(self.job, seq).await?,
            None => client.job(self.job).await?,
        };
        if context.json {
            context.acknowledge(&job)?;
        } else {
            let query = GateQuery { at: self.at, limit: Some(GATES_SHOWN), ..Default::default() };
            let page = client.gates(self.job, &query).await?;
            let more = page.next.map_or("", |_| "… and more: see `forte gate list`\n");
            let gates = if page.gates.is_empty() {
                String::new()
            } else {
                format!("\n{}", gate_table(&page.gates))
            };
            print(format_args!("{before}{}{gates}{more}", heading(&job)))?;
        }
        Ok(job.summary.ended.is_some())
    }
}

fn heading(job: &JobView) -> String {
    let summary = &job.summary;
    let mut facts = vec![summary.state.to_string()];
    facts.extend(summary.exit_code.map(|code| format!("status {code}")));
    facts.extend((job.node_count > 0).then(|| {
        let (ranks, nodes) = (summary.size as usize, job.node_count);
        format!("{ranks} {} on {nodes} {}", plural("rank", ranks), plural("node", nodes))
    }));
    facts.extend((summary.attempt.0 > 0).then(|| format!("attempt {}", summary.attempt)));
    facts.extend(summary.parent.map(|parent| format!("child of job {parent}")));

    let mut lines = vec![
        format!("job {} ({}): {}", summary.id, plain(&summary.name), facts.join(", ")),
        plain(&job.explanation),
    ];
    lines.extend(job.checkpoint.iter().map(|at| format!("checkpoint: {}", plain(at))));
    for (attempt, failure) in job.earlier_failures.iter().enumerate() {
        lines.extend(failure.iter().map(|failure| format!("attempt {attempt}: {failure}")));
    }
    lines.extend(job.failures.iter().map(|failure| format!("failure: {}", describe(failure))));
    lines.extend(job.missing_output.iter().map(|gap| format!("missing {gap}")));
    plain_lines(&lines.join("\n")) + "\n"
}

pub fn gate_table(gates: &[GateView]) -> Table<5> {
    let mut table = Table::new(["GATE", "STATE", "ROUND", "ARRIVED", "MISSING"]);
    for gate in gates {
        let held = gate.held && gate.state == GateState::Waiting;
        let state = if held { "held".to_owned() } else { word(&gate.state) };
        let arrived = format!("{}/{}", gate.arrived, gate.expected);
        let missing = or_dash(Some(&gate.missing).filter(|missing| !missing.is_empty()));
        table.row([&gate.name, &state, &gate.round, &arrived, &missing]);
    }
    table
}
