//! `forte nodes` and `forte node`.

use std::process::ExitCode;

use forte_api::{Client, NodePage, NodeQuery, NodeView};
use forte_statemachine::{CpuSet, NodeState};

use crate::{
    context::{Context, all_pages, variant, word},
    error::Result,
    table::{Table, or_dash},
};

#[derive(clap::Args)]
pub struct Nodes {
    /// Only nodes in this state: up, drained or lost
    #[arg(long, value_parser = variant::<NodeState>)]
    state: Option<NodeState>,
}

impl Nodes {
    pub async fn execute(self, context: &Context) -> Result<ExitCode> {
        let nodes = all_nodes(&context.client()?, self.state).await?;
        context.report(&NodePage { nodes, next: None }, |page| node_table(&page.nodes))?;
        Ok(ExitCode::SUCCESS)
    }
}

/// The nodes in `state`, or all of them, without their hardware.
pub async fn all_nodes(client: &Client, state: Option<NodeState>) -> Result<Vec<NodeView>> {
    all_pages(async |after| {
        let page = client.nodes(&NodeQuery { state, after, limit: None }).await?;
        Ok((page.nodes, page.next))
    })
    .await
}

pub fn node_table(nodes: &[NodeView]) -> Table<7> {
    let mut table = Table::new(["NODE", "STATE", "SLOTS", "USED", "JOBS", "ADDRESS", "PID"]);
    for node in nodes {
        let NodeView { spec, used_slots, address, pid, .. } = node;
        let jobs = node.jobs.iter().map(ToString::to_string).reduce(|list, job| list + "," + &job);
        let (state, jobs) = (word(&node.state), or_dash(jobs));
        table.row([&spec.name, &state, &spec.slots, used_slots, &jobs, address, pid]);
    }
    table
}

#[derive(clap::Subcommand)]
pub enum NodeCommand {
    /// Place no new jobs on a node; those that it runs go on
    Drain { name: String },
    /// Let a drained node take jobs again
    Resume { name: String },
    /// Forget a lost node
    Remove { name: String },
    /// List the ranks on a node, with their CPUs
    Map { name: String },
}

impl NodeCommand {
    pub async fn execute(self, context: &Context) -> Result<ExitCode> {
        let client = context.client()?;
        match self {
            Self::Drain { name } => context.acknowledge(&client.drain_node(&name).await?)?,
            Self::Resume { name } => context.acknowledge(&client.resume_node(&name).await?)?,
            Self::Remove { name } => client.remove_node(&name).await?,
            Self::Map { name } => context.report(&client.node_map(&name).await?, |map| {
                let mut table = Table::new(["JOB", "RANK", "LOCAL", "CPUS"]);
                for tenant in &map.jobs {
                    for rank in &tenant.ranks {
                        let cpus =
                            rank.cpus.as_ref().map(|cpus| cpus.iter().copied().collect::<CpuSet>());
                        table.row([&tenant.job, &rank.rank, &rank.local_rank, &or_dash(cpus)]);
                    }
                }
                table
            })?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
