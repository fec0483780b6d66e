//! Triggers.
//!
//! A rank's trigger on its own segment or gates is named within that segment, so that jobs can
//! choose the same names without meeting. The rank may go on using the short name.

use axum::extract::State;
use forte_launcher::Principal;
use forte_registry::{Error, Rejection, Trigger, TriggerSpec, When, Write, Written};
use forte_statemachine::JobId;
use http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::{NamePaging, check_open, commit, own_segment, read, take_page};
use crate::{
    ApiError, Client, ClientError,
    auth::{Caller, Writer, may_name},
    client::{Call, segment},
    extract::{Json, Path, Query},
    server::{Api, Routes},
};

/// Some triggers, in the order of their names.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct TriggerPage {
    /// The triggers.
    pub triggers: Vec<Trigger>,
    /// What to pass as `after` for more, if there are more.
    pub next: Option<String>,
}

#[derive(Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Wait {
    /// Answer only once it has fired.
    #[serde(default)]
    wait: bool,
    /// Answer only once it has fired this many times.
    count: Option<u64>,
}

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(define_trigger, list_triggers))
        .routes(routes!(get_trigger, delete_trigger))
}

/// The keys and the prefix that a trigger reads.
pub(super) fn subjects(spec: &TriggerSpec) -> impl Iterator<Item = &str> {
    spec.when.counters().iter().map(|key| key.as_str()).chain(spec.attach.as_deref())
}

/// Puts a rank's trigger in the rank's segment, if it concerns the rank's own job.
async fn confine(api: &Api, principal: &Principal, spec: &mut TriggerSpec) -> Result<(), ApiError> {
    let Principal::Rank(run) = principal else { return Ok(()) };
    if let When::Gate { job, .. } = &mut spec.when {
        api.authorize(principal, JobId(*job.get_or_insert(run.job.0))).await?;
    }
    let own = format!("{}/", run.segment());
    let is_private =
        matches!(spec.when, When::Gate { .. }) || subjects(spec).any(|name| name.starts_with(&own));
    if is_private && !spec.name.starts_with("job.") {
        spec.name.insert_str(0, &own);
    }
    Ok(())
}

/// A new trigger on a gate of a job that has ended would wait for ever.
async fn refuse_ended_job(api: &Api, spec: &TriggerSpec) -> Result<(), ApiError> {
    let When::Gate { job: Some(job), .. } = spec.when else { return Ok(()) };
    let refusal = api.runtime.state(|state| state.live(JobId(job)).err()).await?;
    match refusal {
        Some(ended @ forte_statemachine::Rejection::Ended(_))
            if current(api, &spec.name).is_err() =>
        {
            let message = format!("{ended}; `forte gate list --job {job}` shows its gates");
            Err(ApiError::conflict("job-ended", message))
        }
        _ => Ok(()),
    }
}

/// The full name of the trigger that `principal` means: a rank's own comes before a shared one.
async fn resolve(api: &Api, principal: &Principal, name: String) -> Result<String, ApiError> {
    check_open(principal, &name)?;
    let own = own_segment(principal).map(|segment| format!("{segment}/{name}"));
    read(api, |store| own.filter(|own| store.triggers().get(own).is_some()).unwrap_or(name)).await
}

/// A trigger as this server has it now.
fn current(api: &Api, name: &str) -> Result<Trigger, Error> {
    let trigger = api.runtime.registry().store(|store| store.triggers().get(name).cloned());
    trigger.ok_or_else(|| Rejection::UnknownTrigger(name.into()).into())
}

/// Define a trigger
///
/// It fires at once if its condition already holds. Defining it again in the same way changes
/// nothing; in another way, it is a conflict.
#[utoipa::path(post, path = "/v1/triggers", tag = "triggers", request_body = TriggerSpec,
    responses((status = 201, description = "The trigger", body = Trigger)))]
async fn define_trigger(
    State(api): State<Api>,
    writer: Writer,
    Json(mut spec): Json<TriggerSpec>,
) -> Result<(StatusCode, Json<Trigger>), ApiError> {
    confine(&api, &writer.principal, &mut spec).await?;
    refuse_ended_job(&api, &spec).await?;
    let name = spec.name.clone();
    commit(&api, &writer, Write::DefineTrigger(spec)).await?;
    Ok((StatusCode::CREATED, Json(current(&api, &name)?)))
}

/// List triggers
#[utoipa::path(get, path = "/v1/triggers", tag = "triggers", params(NamePaging),
    responses((status = 200, description = "A page of triggers", body = TriggerPage)))]
async fn list_triggers(
    State(api): State<Api>,
    Caller(principal): Caller,
    Query(paging): Query<NamePaging>,
) -> Result<Json<TriggerPage>, ApiError> {
    let all = read(&api, |store| store.triggers().clone()).await?;
    let later = all.after(paging.after.as_deref().unwrap_or_default());
    let open = later.filter(|trigger| may_name(&principal, &trigger.spec.name)).cloned();
    let (triggers, next) =
        take_page(open, paging.limit, Trigger::carried_bytes, |trigger| trigger.spec.name.clone());
    Ok(Json(TriggerPage { triggers, next }))
}

/// Read a trigger, or wait for it to fire
#[utoipa::path(get, path = "/v1/triggers/{*name}", tag = "triggers",
    params(("name" = String, Path), Wait),
    responses((status = 200, description = "The trigger", body = Trigger)))]
async fn get_trigger(
    State(api): State<Api>,
    Caller(principal): Caller,
    Path(name): Path<String>,
    Query(Wait { wait, count }): Query<Wait>,
) -> Result<Json<Trigger>, ApiError> {
    let name = resolve(&api, &principal, name).await?;
    let wanted = count.unwrap_or(wait.into());
    let mut changes = api.runtime.registry().changes();
    let fired = async {
        loop {
            let trigger = current(&api, &name)?;
            if trigger.fired.as_ref().map_or(0, |firing| firing.count) >= wanted {
                return Ok::<_, Error>(trigger);
            }
            changes.changed().await.map_err(|_| Error::CutOff)?;
        }
    };
    api.long_wait(fired).await.map(Json)
}

/// Delete a trigger
#[utoipa::path(delete, path = "/v1/triggers/{*name}", tag = "triggers",
    params(("name" = String, Path)),
    responses((status = 200, description = "The revision of its deletion", body = Written)))]
async fn delete_trigger(
    State(api): State<Api>,
    writer: Writer,
    Path(name): Path<String>,
) -> Result<Json<Written>, ApiError> {
    let name = resolve(&api, &writer.principal, name).await?;
    commit(&api, &writer, Write::DeleteTrigger(name)).await.map(Json)
}

fn path(name: &str) -> String {
    format!("/v1/triggers/{}", segment(name))
}

impl Client {
    /// Defines a trigger, or joins one that is defined alike.
    pub async fn define_trigger(&self, spec: &TriggerSpec) -> Result<Trigger, ClientError> {
        self.call(Call::post("/v1/triggers").json(spec)?.dated()).await
    }

    /// One page of triggers.
    pub async fn triggers(&self, paging: &NamePaging) -> Result<TriggerPage, ClientError> {
        self.call(Call::get("/v1/triggers").query(paging)?).await
    }

    /// A trigger, with its latest firing if it has fired.
    pub async fn trigger(&self, name: &str) -> Result<Trigger, ClientError> {
        self.call(Call::get(path(name))).await
    }

    /// Waits, through any outage, until a trigger has fired `count` times.
    pub async fn wait_for_trigger(&self, name: &str, count: u64) -> Result<Trigger, ClientError> {
        let wait = Wait { wait: true, count: Some(count) };
        self.call(Call::get(path(name)).query(&wait)?.patient()).await
    }

    /// Deletes a trigger.
    pub async fn delete_trigger(&self, name: &str) -> Result<Written, ClientError> {
        self.call(Call::delete(path(name)).dated()).await
    }
}
