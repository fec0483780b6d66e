//! The commands that show jobs and act on them.

mod list;
mod status;

use std::process::ExitCode;

use forte_api::{Cancel, JobView};
use forte_launcher::output::{Format, Printer, Query, Style};
use forte_statemachine::{JobId, RankSet, Signal, Step};

pub use self::{
    list::{all_jobs, all_procs, proc_table},
    status::gate_table,
};
use crate::{
    cluster::collected,
    context::{Context, variant},
    error::{OWN_FAILURE, Result},
    follow::{Account, Follower, Host, Signals, rank_offset},
};

#[derive(clap::Subcommand)]
pub enum JobCommand {
    /// List jobs
    Jobs(list::Jobs),
    /// Show a job: what it waits for or how it ended, and its gates
    Status(status::Status),
    /// List a job's processes: rank, node, process id and state
    #[command(visible_alias = "ps")]
    Procs(list::Procs),
    /// Wait until a job has ended, and exit with its status
    Wait {
        job: JobId,
        /// Say nothing about waits, restarts or a failure
        #[arg(short, long)]
        quiet: bool,
    },
    /// Replay and follow a job's output, and exit with its status
    Attach {
        job: JobId,
        #[command(flatten)]
        view: OutputView,
        /// Pass signals to the job as `run` does; otherwise Ctrl-C only detaches
        #[arg(long)]
        signals: bool,
        /// Say nothing about waits, restarts or a failure
        #[arg(short, long)]
        quiet: bool,
    },
    /// Print a job's output so far
    #[command(after_help = "Example:\n  forte logs 7 --rank 0,4-7 --follow --tag-output")]
    Logs {
        job: JobId,
        #[command(flatten)]
        view: OutputView,
        /// Go on until the job has ended
        #[arg(short, long)]
        follow: bool,
    },
    /// End a job, or some of its ranks
    Cancel {
        job: JobId,
        /// End only these ranks, such as 2,5-7, and let the others go on
        #[arg(long = "rank", alias = "ranks", conflicts_with = "signal")]
        ranks: Option<RankSet>,
        /// The signal to end it with; KILL skips the grace [default: the job's own]
        #[arg(long)]
        signal: Option<Signal>,
    },
    /// Send a signal to a job's ranks
    #[command(after_help = "Example:\n  forte signal 7 USR1 --rank 0")]
    Signal {
        job: JobId,
        /// A name such as USR1, or a number
        signal: Signal,
        /// Only these ranks, such as 2,5-7
        #[arg(long = "rank", alias = "ranks")]
        ranks: Option<RankSet>,
    },
    /// Keep a job's ranks from executing; it keeps its slots
    Suspend { job: JobId },
    /// Let a suspended job go on
    Resume { job: JobId },
    /// Let a job that was submitted with --stop-after go on
    Advance {
        job: JobId,
        /// How far: allocate, map, launch, terminate or deallocate
        #[arg(value_parser = variant::<Step>, default_value = "deallocate")]
        step: Step,
    },
    /// Record where the job's next attempt should resume; it finds that in FORTE_CHECKPOINT
    Checkpoint {
        /// A path, or any text that the program understands
        reference: String,
        #[arg(long, env = "FORTE_JOB")]
        job: JobId,
    },
}

/// Which output to show, and how.
#[derive(clap::Args)]
pub struct OutputView {
    /// Only these ranks, such as 2,5-7
    #[arg(long = "rank", alias = "ranks")]
    ranks: Option<RankSet>,
    /// Start each line with `[JOB,RANK]<stdout>: `
    #[arg(long)]
    tag_output: bool,
    /// Put the node in that tag too
    #[arg(long)]
    tag_host: bool,
    /// Start each line with the time at which it was written
    #[arg(long)]
    timestamp_output: bool,
    /// Send the ranks' stderr to stdout
    #[arg(long)]
    merge_stderr_to_stdout: bool,
    /// Write an XML document
    #[arg(long)]
    xml: bool,
}

impl OutputView {
    fn format(&self, context: &Context) -> Format {
        Format {
            style: match (context.json, self.xml) {
                (true, _) => Style::JsonLines,
                (false, true) => Style::Xml,
                (false, false) => Style::Text,
            },
            tag: self.tag_output,
            host: self.tag_host,
            timestamp: self.timestamp_output,
            merge_stderr: self.merge_stderr_to_stdout,
        }
    }
}

impl JobCommand {
    pub async fn execute(self, context: &Context) -> Result<ExitCode> {
        let client = context.client()?;
        let acknowledge = |job: JobView| context.acknowledge(&job);
        match self {
            Self::Jobs(jobs) => jobs.show(&client, context).await?,
            Self::Status(status) => status.show(&client, context).await?,
            Self::Procs(procs) => procs.show(&client, context).await?,
            Self::Wait { job, quiet } => {
                let account = Account::new(quiet || context.json);
                let ended = context.unless_taken_down(account.see_out(&client, job)).await?;
                context.acknowledge(&ended)?;
                collected(context.cluster_dir().as_deref(), false).await;
                return Ok(ended.summary.exit_code.unwrap_or(OWN_FAILURE).into());
            }
            Self::Attach { job, view, signals: in_control, quiet } => {
                // Asked first, since following would wait for ever on a cluster that is down.
                let rank_offset = rank_offset(&client.job(job).await?.spec);
                let printer = Printer::stdio(view.format(context));
                let (ranks, account) = (view.ranks, Account::new(quiet));
                let everything = ranks.is_none();
                let follower =
                    Follower { host: &client, job, ranks, rank_offset, account, in_control };
                let mut signals = Signals::catch()?;
                let following = follower.follow(printer, &mut signals, Box::pin(async { Ok(()) }));
                let parting = context.unless_taken_down(following).await?;
                collected(context.cluster_dir().as_deref(), everything).await;
                return Ok(parting.status().into());
            }
            Self::Logs { job, view, follow } => {
                let printer = Printer::stdio(view.format(context));
                let query = Query { ranks: view.ranks, follow, ..Query::default() };
                printer.print_all(Host::output(&client, job, query)).await?;
            }
            Self::Cancel { job, ranks, signal } => {
                acknowledge(client.cancel(job, &Cancel { ranks, signal }).await?)?;
            }
            Self::Signal { job, signal, ranks } => {
                acknowledge(client.signal(job, signal, ranks).await?)?;
            }
            Self::Suspend { job } => acknowledge(client.suspend(job).await?)?,
            Self::Resume { job } => acknowledge(client.resume(job).await?)?,
            Self::Advance { job, step } => acknowledge(client.advance(job, step).await?)?,
            Self::Checkpoint { reference, job } => {
                acknowledge(client.checkpoint(job, &reference).await?)?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
