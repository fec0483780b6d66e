//! The registry's keys, leases and triggers.
//!
//! A segment named `job.ID.ATTEMPT` belongs to that attempt: no other job's ranks can name it, and
//! nobody can write to it once the attempt is over. All other segments are shared.

mod batch;
mod keys;
mod leases;
mod listing;
mod paging;
mod triggers;

use forte_launcher::Principal;
use forte_registry::{Caller, Store, Write, Written};
use forte_statemachine::RunId;

pub(crate) use self::batch::OpenBatch;
use self::paging::take_page;
pub use self::{
    keys::{Counter, PutOptions},
    listing::{CurrentKeys, KeyPage, KeyQuery, SegmentPage, WatchStart},
    paging::NamePaging,
    triggers::TriggerPage,
};
use crate::{
    ApiError,
    auth::{Writer, may_name},
    server::{Api, Routes},
};

pub(crate) fn routes() -> Routes {
    let mut routes = keys::routes()
        .merge(batch::routes())
        .merge(listing::routes())
        .merge(leases::routes())
        .merge(triggers::routes());
    // OpenAPI has no notation for a parameter that spans slashes.
    let paths = &mut routes.get_openapi_mut().paths.paths;
    *paths = std::mem::take(paths)
        .into_iter()
        .map(|(path, item)| (path.replace("{*", "{"), item))
        .collect();
    routes
}

/// Refuses a name in another job's segment.
fn check_open(principal: &Principal, name: &str) -> Result<(), ApiError> {
    if may_name(principal, name) {
        return Ok(());
    }
    Err(ApiError::forbidden(format!(
        "{name:?} is in another job's segment; use $FORTE_SEGMENT or a shared one"
    )))
}

/// The attempt whose segment holds `name`, if that is not a shared one.
fn attempt_of(name: &str) -> Result<Option<RunId>, ApiError> {
    let segment = name.split('/').next().unwrap_or_default();
    let Some(run) = segment.strip_prefix("job.") else { return Ok(None) };
    RunId::parse(run).filter(|parsed| parsed.to_string() == run).map(Some).ok_or_else(|| {
        let message = format!("{segment:?} is reserved: only job.ID.ATTEMPT may start with `job.`");
        ApiError::invalid("reserved-segment", message)
    })
}

/// The attempt that must still be running for a write to these names to count.
fn caller<'a>(
    principal: &Principal,
    names: impl IntoIterator<Item = &'a str>,
) -> Result<Option<Caller>, ApiError> {
    let mut caller = match principal {
        Principal::Rank(run) => Some(*run),
        Principal::Owner | Principal::Reader => None,
    };
    for name in names {
        check_open(principal, name)?;
        if let Some(attempt) = attempt_of(name)?
            && *caller.get_or_insert(attempt) != attempt
        {
            let message = "one write may name only one job's segment; make one write for each";
            return Err(ApiError::invalid("several-jobs", message));
        }
    }
    Ok(caller.map(|run| Caller { job: run.job.0, attempt: run.attempt.0 }))
}

/// Makes a write, if every key, prefix and trigger that it names is open to the writer.
async fn commit(api: &Api, writer: &Writer, write: Write) -> Result<Written, ApiError> {
    let caller = match &write {
        Write::Txn(txn) => caller(&writer.principal, txn.names()),
        Write::DefineTrigger(spec) => {
            triggers::subjects(spec).try_for_each(|name| check_open(&writer.principal, name))?;
            caller(&writer.principal, [spec.name.as_str()])
        }
        Write::DeleteTrigger(name) => caller(&writer.principal, [name.as_str()]),
        Write::GrantLease { .. } | Write::RenewLease(_) | Write::RevokeLease(_) => {
            caller(&writer.principal, [])
        }
    }?;
    Ok(api.runtime.registry().write(writer.request, caller, write).await?)
}

/// A linearizable read. `look` holds up the fold, so it must be brief.
async fn read<R>(api: &Api, look: impl FnOnce(&Store) -> R) -> Result<R, ApiError> {
    let registry = api.runtime.registry();
    registry.barrier().await?;
    Ok(registry.store(look))
}

/// The segment of a rank's attempt.
fn own_segment(principal: &Principal) -> Option<String> {
    match principal {
        Principal::Rank(run) => Some(run.segment()),
        Principal::Owner | Principal::Reader => None,
    }
}
