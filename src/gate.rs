//! `forte gate`: where ranks wait for each other.

use std::process::ExitCode;

use forte_api::{Arrive, GatePage, GateQuery};
use forte_statemachine::{GateName, JobId, Rank, Span};

use crate::{
    context::{Context, all_pages},
    error::{Error, Result},
    jobs::gate_table,
    registry::parse_value,
};

const EXAMPLES: &str = "\
Examples, inside a rank:
  forte gate wait ready --timeout 5m
  forte gate wait addresses --data \"$(hostname)\"    prints what every rank brought";

#[derive(clap::Subcommand)]
pub enum GateCommand {
    /// Wait until every rank of the job has come to this gate
    ///
    /// Exits with 1 if a missing rank has exited, and with 124 at the timeout.
    #[command(after_help = EXAMPLES)]
    Wait {
        name: GateName,
        /// Fail the gate, for every rank, if it has not opened by then
        #[arg(long, value_name = "DURATION")]
        timeout: Option<Span>,
        /// JSON or text to hand every rank; all that was brought is printed, by rank
        #[arg(long, value_name = "VALUE", allow_hyphen_values = true)]
        data: Option<String>,
        /// Hand the data over as text, even if it looks like JSON
        #[arg(long, requires = "data")]
        string: bool,
        #[arg(long, env = "FORTE_JOB")]
        job: JobId,
        #[arg(long, env = "FORTE_RANK")]
        rank: Rank,
    },
    /// Let a gate open that the job was told to hold
    Release {
        name: GateName,
        #[arg(long, env = "FORTE_JOB")]
        job: JobId,
    },
    /// List a job's gates
    List {
        #[arg(long, env = "FORTE_JOB")]
        job: JobId,
    },
}

impl GateCommand {
    pub async fn execute(self, context: &Context) -> Result<ExitCode> {
        let client = context.client()?;
        match self {
            Self::Wait { name, timeout, data, string, job, rank } => {
                let data = data.map(|text| parse_value(&text, string)).transpose()?;
                let passage = client.arrive(job, &name, &Arrive { rank, timeout, data }).await?;
                let brought =
                    serde_json::to_string(&passage.data).map_err(Error::io("write JSON"))?;
                context.report(&passage, |passage| match passage.data.is_empty() {
                    true => String::new(),
                    false => brought + "\n",
                })?;
            }
            Self::Release { name, job } => {
                context.acknowledge(&client.release(job, &name).await?)?
            }
            Self::List { job } => {
                let gates = all_pages(async |after| {
                    let page =
                        client.gates(job, &GateQuery { after, ..Default::default() }).await?;
                    Ok((page.gates, page.next))
                });
                let page = GatePage { gates: gates.await?, next: None };
                context.report(&page, |page| gate_table(&page.gates))?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
