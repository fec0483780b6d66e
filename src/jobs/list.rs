//! `forte jobs` and `forte procs`.

use std::time::SystemTime;

use forte_api::{Client, JobPage, JobQuery, ProcPage, RankQuery};
use forte_registry::Seq;
use forte_statemachine::{JobId, JobSpec, JobState, NodeName, Proc, ProcState, Summary, Time};

use crate::{
    context::{Context, all_pages, variant},
    error::Result,
    table::{Table, brief, or_dash},
};

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  forte jobs --active\n  forte jobs --state failed --name train"
)]
pub struct Jobs {
    /// Only jobs that have not ended
    #[arg(long)]
    active: bool,
    /// Only jobs in this state, such as pending, running or failed
    #[arg(long, value_parser = variant::<JobState>)]
    state: Option<JobState>,
    /// Only jobs of this name
    #[arg(long)]
    name: Option<String>,
    /// Only the children of this job
    #[arg(long, value_name = "JOB")]
    parent: Option<JobId>,
}

impl Jobs {
    pub async fn show(self, client: &Client, context: &Context) -> Result<()> {
        let Self { active, state, name, parent } = self;
        let query =
            JobQuery { active: active.then_some(true), state, name, parent, ..Default::default() };
        context.report(&JobPage { jobs: all_jobs(client, &query).await?, next: None }, |page| {
            let now = Time::from(SystemTime::now());
            let mut table = Table::new([
                "JOB",
                "STATE",
                "EXIT",
                "RANKS",
                "ATTEMPT",
                "SUBMITTED",
                "RAN",
                "NAME",
            ]);
            for job in &page.jobs {
                let Summary { id, state, attempt, name, size, .. } = job;
                let age = format!("{} ago", brief(now.since(job.submitted)));
                let ran = job.started.map(|start| brief(job.ended.unwrap_or(now).since(start)));
                let (exit, ran) = (or_dash(job.exit_code), or_dash(ran));
                table.row([id, state, &exit, size, attempt, &age, &ran, name]);
            }
            table
        })
    }
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  forte procs 7 --state running --node node3")]
pub struct Procs {
    job: JobId,
    /// Only ranks on this node
    #[arg(long)]
    node: Option<NodeName>,
    /// Only ranks in this state, such as running, failed or killed
    #[arg(long, value_parser = variant::<ProcState>)]
    state: Option<ProcState>,
    /// Show them as they were just after this event
    #[arg(long, value_name = "SEQ")]
    at: Option<Seq>,
}

impl Procs {
    pub async fn show(self, client: &Client, context: &Context) -> Result<()> {
        let Self { job, node, state, at } = self;
        let query = RankQuery { at, node, state, ..RankQuery::default() };
        let page = ProcPage { procs: all_procs(client, job, &query).await?, next: None };
        let spec = client.job(job).await?.spec;
        context.report(&page, |page| proc_table(&page.procs, &spec))
    }
}

pub async fn all_jobs(client: &Client, query: &JobQuery) -> Result<Vec<Summary>> {
    all_pages(async |after| {
        let page = client.jobs(&JobQuery { after, ..query.clone() }).await?;
        Ok((page.jobs, page.next))
    })
    .await
}

pub async fn all_procs(client: &Client, job: JobId, query: &RankQuery) -> Result<Vec<Proc>> {
    all_pages(async |after| {
        let page = client.procs(job, &RankQuery { after, ..query.clone() }).await?;
        Ok((page.procs, page.next))
    })
    .await
}

pub fn proc_table(procs: &[Proc], spec: &JobSpec) -> Table<7> {
    let mut table = Table::new(["RANK", "NODE", "PID", "STATE", "EXIT", "RESTARTS", "PROGRAM"]);
    for proc in procs {
        let program = or_dash(spec.apps.get(proc.app).and_then(|app| app.argv.first()));
        let (pid, exit) = (or_dash(proc.pid), or_dash(proc.exit_code));
        table.row([&proc.rank, &proc.node, &pid, &proc.state, &exit, &proc.restarts, &program]);
    }
    table
}
