//! What Forte itself says about a job: why it waits, why it restarts, and how it ended.

use std::{cell::Cell, fmt::Display, time::Duration};

use forte_api::{Client, ClientError, EventQuery, JobView};
use forte_registry::Seq;
use forte_statemachine::{Change, Failure, JobId, JobSpec, Rank, RankSet};
use futures_util::FutureExt;

use super::Host;
use crate::{
    error::{Result, say},
    table::plural,
};

/// How many distinct failures a summary spells out.
const FAILURES_SHOWN: usize = 8;

/// How often to check that the cluster still answers.
const CHECK_EVERY: Duration = Duration::from_secs(5);

pub struct Account {
    quiet: bool,
    restarts_told: Cell<usize>,
    last_wait_told: Cell<Option<String>>,
}

impl Account {
    pub fn new(quiet: bool) -> Self {
        Self { quiet, restarts_told: Cell::new(0), last_wait_told: Cell::new(None) }
    }

    pub(super) fn tell(&self, message: impl Display) {
        if !self.quiet {
            say(message);
        }
    }

    /// Waits for the job's end, commenting on it meanwhile, and sums it up.
    pub async fn see_out(&self, host: &impl Host, job: JobId) -> Result<JobView> {
        let narration = self.narrate(host, job).then(|()| std::future::pending());
        let ended = tokio::select! {
            ended = host.wait(job) => ended?,
            never = narration => never,
        };
        self.conclude(&ended, false);
        Ok(ended)
    }

    /// Comments on the job as it goes.
    pub(super) async fn narrate(&self, host: &impl Host, job: JobId) {
        if !self.quiet && host.worth_narrating().await {
            let client = host.client();
            // The result does not depend on comments, so their failure is none of the job's.
            let _ = tokio::join!(self.relay_events(client, job), self.report_outages(client, job));
        }
    }

    async fn relay_events(&self, client: &Client, job: JobId) -> Result<(), ClientError> {
        let kinds = Some("job.waiting,job.allocated,job.restarting,rank.restarting".to_owned());
        let query = EventQuery { after: Some(Seq(0)), job: Some(job), kinds, ..Default::default() };
        let mut events = client.events(&query).await?;
        let mut last_size = None;
        loop {
            match events.next().await?.parse()? {
                Change::RankRestarting { node, exited, .. } => {
                    let (ranks, exit) = (exited.ranks, exited.exit);
                    let noun = plural("rank", ranks.len() as usize);
                    self.tell(format!("restarting: {noun} {ranks} on {node} {exit}"));
                }
                Change::Allocated { placement } => {
                    let size: u32 = placement.app_sizes.iter().sum();
                    if let Some(before) = last_size.replace(size).filter(|&before| before != size) {
                        self.tell(format!(
                            "job {job} changes its size from {before} to {size}; -n would keep it"
                        ));
                    }
                }
                _ => self.catch_up(&client.job(job).await?),
            }
        }
    }

    async fn report_outages(&self, client: &Client, job: JobId) {
        let client = client.clone().with_patience(CHECK_EVERY);
        let mut was_out = false;
        loop {
            tokio::time::sleep(CHECK_EVERY).await;
            let is_out = client.job(job).await.is_err_and(|error| error.is_transient());
            match (was_out, is_out) {
                (false, true) => self.tell(format!(
                    "the cluster's servers do not answer; waiting for them to tell of job {job}"
                )),
                (true, false) => self.tell("the cluster answers again"),
                _ => {}
            }
            was_out = is_out;
        }
    }

    /// Says whatever is new in `job`.
    fn catch_up(&self, job: &JobView) {
        let id = job.summary.id;
        let earlier = job.earlier_failures.iter().enumerate();
        for (attempt, failure) in earlier.skip(self.restarts_told.get()) {
            let why = failure.as_ref().map(|failure| format!(": {}", describe_in(job, failure)));
            self.tell(format!(
                "restarting job {id} after attempt {attempt}{}",
                why.unwrap_or_default()
            ));
            self.restarts_told.set(attempt + 1);
        }
        let waiting = job.waiting.as_ref().filter(|_| job.summary.ended.is_none());
        if self.last_wait_told.replace(waiting.cloned()).as_ref() != waiting
            && let Some(reason) = waiting
        {
            self.tell(format!("job {id} is waiting: {reason}"));
        }
    }

    /// Sums up an ended job. A user who `interrupted` it need not hear that it was cancelled.
    pub(super) fn conclude(&self, job: &JobView, interrupted: bool) {
        self.catch_up(job);
        let id = job.summary.id;
        let mut lines = Vec::new();
        match (job.cancelled, job.failures.split_first()) {
            (Some(_), _) if interrupted => {}
            (Some(signal), _) => lines.push(format!("job {id} was cancelled with {signal}")),
            (None, Some((first, others))) => {
                lines.push(format!("job {id} failed: {}", describe_in(job, first)));
                let shown = others.iter().take(FAILURES_SHOWN - 1);
                lines.extend(shown.map(|failure| format!("then {}", describe_in(job, failure))));
                if let more @ 1.. = job.failures.len().saturating_sub(FAILURES_SHOWN) {
                    lines.push(format!("and there were {more} other failures"));
                }
            }
            (None, None) => {}
        }
        if !job.killed.is_empty() {
            let (ranks, grace) = (global(job, &job.killed), job.spec.ending.grace);
            let noun = plural("rank", ranks.len() as usize);
            lines.push(format!("{noun} {ranks} got SIGKILL after the --grace of {grace}"));
        }
        if !lines.is_empty() {
            self.tell(lines.join("\n  "));
        }
    }
}

/// The numbers by which users know `ranks`. They differ if `job` is one node's part of a larger one.
fn global(job: &JobView, ranks: &RankSet) -> RankSet {
    ranks.iter().map(|rank| Rank(rank.0.saturating_add(rank_offset(&job.spec)))).collect()
}

/// What to add to a job's ranks to get their global numbers.
pub fn rank_offset(spec: &JobSpec) -> u32 {
    spec.torch.as_ref().and_then(|torch| torch.part).map_or(0, |part| part.rank_offset)
}

fn describe_in(job: &JobView, failure: &Failure) -> String {
    describe(&Failure { ranks: global(job, &failure.ranks), ..failure.clone() })
}

/// A failure's sentence, with its detail quoted beneath.
pub fn describe(failure: &Failure) -> String {
    // Of a line that redraws itself, only the last drawing counts.
    let lines = failure.detail.lines().filter_map(|line| line.trim_end().rsplit('\r').next());
    lines.fold(failure.to_string(), |text, line| format!("{text}\n  | {line}"))
}
