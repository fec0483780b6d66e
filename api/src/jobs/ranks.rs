//! A job's ranks: how each is doing, where each is placed, and both by node.

use std::{collections::BTreeMap, ops::Range};

use axum::extract::State;
use forte_registry::Seq;
use forte_statemachine::{
    Job, JobId, NodeName, Proc, ProcState, Rank, RankSet, placement::NodeShare,
};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::Moment;
use crate::{
    ApiError, Client, ClientError,
    auth::Caller,
    client::Call,
    extract::{Json, Path, Query},
    page,
    server::{Api, Routes},
};

/// How many ranks to spell out at a time while searching or grouping them.
const BATCH: u32 = 1 << 14;

/// Which of a job's ranks to list: those that pass every filter given.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct RankQuery {
    /// Show them as they were just after the event with this `seq`.
    pub at: Option<Seq>,
    /// Ranks on this node.
    pub node: Option<NodeName>,
    /// Ranks in this state.
    pub state: Option<ProcState>,
    /// The `next` of the page before.
    pub after: Option<Rank>,
    /// Rows in a page: 1,000 by default, and 10,000 at most.
    pub limit: Option<u32>,
}

/// A page of a job's ranks, in order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ProcPage {
    /// The ranks. There are none until the job is placed.
    pub procs: Vec<Proc>,
    /// The `after` of the next page, if there is one.
    pub next: Option<Rank>,
}

impl ProcPage {
    /// The page of `job` that `query` asks for.
    pub(crate) fn of(job: &Job, query: &RankQuery) -> Self {
        let from = query.after.map_or(0, |after| after.0.saturating_add(1));
        let filtered = query.node.is_some() || query.state.is_some();
        let batch = if filtered { BATCH } else { page::rows(query.limit) as u32 + 1 };
        let wanted = procs(job, from..job.size(), batch).filter(|proc| {
            query.node.as_ref().is_none_or(|node| *node == proc.node)
                && query.state.is_none_or(|state| state == proc.state)
        });
        let (procs, next) = page::first(wanted, query.limit, |proc| proc.rank);
        Self { procs, next }
    }
}

fn procs(job: &Job, ranks: Range<u32>, batch: u32) -> impl Iterator<Item = Proc> {
    let end = ranks.end;
    let starts = ranks.step_by(batch as usize);
    starts.flat_map(move |start| job.procs(start..start.saturating_add(batch).min(end)))
}

/// One rank's place.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct MappedRank {
    /// The rank.
    pub rank: Rank,
    /// The index of its program.
    pub app: usize,
    /// Its node.
    pub node: NodeName,
    /// Its number among the job's ranks that were placed there together.
    pub local_rank: u32,
    /// Its number among the ranks of all jobs there.
    pub node_rank: u32,
    /// The CPUs that it is bound to, if it is bound.
    pub cpus: Option<Vec<u32>>,
    /// Its devices, by resource.
    pub devices: BTreeMap<String, Vec<u32>>,
}

impl MappedRank {
    /// Where a rank on `node` sits, unless it has left and waits for a new place.
    pub(crate) fn of(job: &Job, rank: Rank, node: &NodeName) -> Option<Self> {
        let moved = job.run.restarted.get(&rank).and_then(|restarted| restarted.seat.as_ref());
        let share: &NodeShare = moved.or_else(|| job.first_share(node))?;
        let local_rank = share.ranks.position(rank).filter(|_| !job.run.homeless.contains(rank))?;
        let devices = share.devices(local_rank);
        Some(Self {
            rank,
            app: job.app_of(rank),
            node: node.clone(),
            local_rank,
            node_rank: share.node_rank(local_rank),
            cpus: share.cpus(local_rank).map(|cpus| cpus.iter().collect()),
            devices: devices.map(|(name, set)| (name.to_owned(), set.iter().collect())).collect(),
        })
    }
}

/// A page of a job's map, in rank order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct MapPage {
    /// The ranks. There are none until the job is placed.
    pub ranks: Vec<MappedRank>,
    /// The `after` of the next page, if there is one.
    pub next: Option<Rank>,
}

impl MapPage {
    /// The page of `job`'s map that `query` asks for.
    pub(crate) fn of(job: &Job, query: &RankQuery) -> Self {
        let ProcPage { procs, next } = ProcPage::of(job, query);
        let places = procs.iter().filter_map(|proc| MappedRank::of(job, proc.rank, &proc.node));
        Self { ranks: places.collect(), next }
    }
}

/// All of a job's ranks, as lists by node and state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct JobNodes {
    /// The job's nodes, by their lowest rank.
    pub nodes: Vec<JobNode>,
}

/// A job's ranks on one node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct JobNode {
    /// The node.
    pub node: NodeName,
    /// A rank list for each state that some rank there is in.
    pub ranks: BTreeMap<String, RankSet>,
}

impl JobNodes {
    /// Groups the ranks of `job`. This takes time in proportion to its size.
    pub(crate) fn of(job: &Job) -> Self {
        let mut positions = BTreeMap::new();
        let mut groups: Vec<(NodeName, Vec<(ProcState, RankSet)>)> = Vec::new();
        for Proc { rank, node, state, .. } in procs(job, 0..job.size(), BATCH) {
            let position = *positions.entry(node).or_insert_with_key(|node: &NodeName| {
                groups.push((node.clone(), Vec::new()));
                groups.len() - 1
            });
            let states = &mut groups[position].1;
            match states.iter_mut().find(|(known, _)| *known == state) {
                Some((_, ranks)) => drop(ranks.insert(rank)),
                None => states.push((state, RankSet::from_iter([rank]))),
            }
        }
        let nodes = groups.into_iter().map(|(node, states)| JobNode {
            node,
            ranks: states.into_iter().map(|(state, ranks)| (state.to_string(), ranks)).collect(),
        });
        Self { nodes: nodes.collect() }
    }
}

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(list_procs)).routes(routes!(get_map)).routes(routes!(group_ranks))
}

/// List a job's ranks
#[utoipa::path(get, path = "/v1/jobs/{id}/procs", tag = "jobs",
    params(("id" = JobId, Path), RankQuery),
    responses((status = 200, description = "A page of ranks", body = ProcPage)))]
async fn list_procs(
    State(api): State<Api>,
    Caller(principal): Caller,
    Path(id): Path<JobId>,
    Query(query): Query<RankQuery>,
) -> Result<Json<ProcPage>, ApiError> {
    let job = api.job(&principal, id, query.at, Job::clone).await?;
    Json::in_background(move || ProcPage::of(&job, &query)).await
}

/// Get a job's map
#[utoipa::path(get, path = "/v1/jobs/{id}/map", tag = "jobs",
    params(("id" = JobId, Path), RankQuery),
    responses((status = 200, description = "A page of the map", body = MapPage)))]
async fn get_map(
    State(api): State<Api>,
    Caller(principal): Caller,
    Path(id): Path<JobId>,
    Query(query): Query<RankQuery>,
) -> Result<Json<MapPage>, ApiError> {
    let job = api.job(&principal, id, query.at, Job::clone).await?;
    Json::in_background(move || MapPage::of(&job, &query)).await
}

/// Group a job's ranks by node and state
#[utoipa::path(get, path = "/v1/jobs/{id}/nodes", tag = "jobs", params(("id" = JobId, Path), Moment),
    responses((status = 200, description = "Rank lists", body = JobNodes)))]
async fn group_ranks(
    State(api): State<Api>,
    Caller(principal): Caller,
    Path(id): Path<JobId>,
    Query(Moment { at }): Query<Moment>,
) -> Result<Json<JobNodes>, ApiError> {
    let job = api.job(&principal, id, at, Job::clone).await?;
    Json::in_background(move || JobNodes::of(&job)).await
}

impl Client {
    /// One page of a job's ranks.
    pub async fn procs(&self, id: JobId, query: &RankQuery) -> Result<ProcPage, ClientError> {
        self.call(Call::get(format!("/v1/jobs/{id}/procs")).query(query)?).await
    }

    /// One page of a job's map.
    pub async fn map(&self, id: JobId, query: &RankQuery) -> Result<MapPage, ClientError> {
        self.call(Call::get(format!("/v1/jobs/{id}/map")).query(query)?).await
    }

    /// All of a job's ranks by node and state, now or just after the event `at`.
    pub async fn job_nodes(&self, id: JobId, at: Option<Seq>) -> Result<JobNodes, ClientError> {
        self.call(Call::get(format!("/v1/jobs/{id}/nodes")).query(&Moment { at })?).await
    }
}
