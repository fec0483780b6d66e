//! Many independent transactions in one request.
//!
//! A request costs several times what a small write does. So the client sends the transactions that
//! its callers begin in the same turn of the runtime together, and a lone one waits for nothing.

use std::sync::Arc;

use axum::extract::State;
use forte_registry::{Txn, Write, Written};
use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared, WeakShared, join_all},
};
use http::StatusCode;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::commit;
use crate::{
    ApiError, Client, ClientError,
    auth::Writer,
    client::Call,
    error::KEY_REUSED,
    extract::Json,
    server::{Api, Routes},
};

/// The most transactions in one request.
const MAX_TXNS: usize = 256;
/// What the client puts in one. With several under way, it works on one while servers do another.
const BATCH_TXNS: usize = 64;
const BATCH_BYTES: usize = 256 << 10;

/// What became of one transaction.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = TxnOutcome)]
enum Outcome {
    /// It took effect.
    Written(Written),
    /// It changed nothing, and would have had this reply alone.
    Refused { status: u16, error: ApiError },
}

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(transact_each))
}

/// Run independent transactions
///
/// Each stands or falls alone, in no promised order. After a 503, any of them may have taken effect.
#[utoipa::path(post, path = "/v1/txns", tag = "keys", request_body = Vec<Txn>,
    responses((status = 200, description = "Each one's outcome", body = Vec<Outcome>)))]
async fn transact_each(
    State(api): State<Api>,
    Writer { principal, request }: Writer,
    Json(txns): Json<Vec<Txn>>,
) -> Result<Json<Vec<Outcome>>, ApiError> {
    if txns.len() > MAX_TXNS {
        return Err(ApiError::too_large(format!("send at most {MAX_TXNS} transactions at once")));
    }
    let requests = request.for_each_in(&txns)?;
    let transact =
        async |(txn, request)| match commit(&api, &Writer { principal, request }, Write::Txn(txn))
            .await
        {
            Ok(written) => Ok(Outcome::Written(written)),
            Err(error) if error.status.is_server_error() || error.code == KEY_REUSED => Err(error),
            Err(error) => Ok(Outcome::Refused { status: error.status.as_u16(), error }),
        };
    let outcomes = join_all(txns.into_iter().zip(requests).map(transact)).await;
    outcomes.into_iter().collect::<Result<_, _>>().map(Json)
}

/// A request that whichever of its callers is polled drives, so that any of them may be dropped.
type Sending = BoxFuture<'static, Result<Arc<[Outcome]>, Arc<ClientError>>>;

/// The batch that a client's next transaction may join.
#[derive(Default)]
pub(crate) struct OpenBatch(Mutex<Option<Batch>>);

struct Batch {
    /// A JSON array without its closing bracket; empty once the request has left.
    body: Arc<Mutex<Vec<u8>>>,
    txns: usize,
    sending: WeakShared<Sending>,
}

impl Batch {
    fn join(&mut self, txn: &[u8]) -> Option<(Shared<Sending>, usize)> {
        let (mut body, sending) = (self.body.lock(), self.sending.upgrade()?);
        if body.is_empty() || body.len() + txn.len() > BATCH_BYTES || self.txns == BATCH_TXNS {
            return None;
        }
        body.push(b',');
        body.extend_from_slice(txn);
        self.txns += 1;
        Some((sending, self.txns - 1))
    }
}

impl OpenBatch {
    /// Adds a transaction to this batch or a new one, and gives the request and its place there.
    fn add(&self, client: &Client, txn: &[u8]) -> (Shared<Sending>, usize) {
        let mut open = self.0.lock();
        if let Some(joined) = open.as_mut().and_then(|batch| batch.join(txn)) {
            return joined;
        }
        let body = Arc::new(Mutex::new([b"[", txn].concat()));
        let (client, gathered) = (client.clone(), body.clone());
        let sending = async move {
            let mut body = std::mem::take(&mut *gathered.lock());
            body.push(b']');
            client.call(Call::post("/v1/txns").bytes(body).dated()).await.map_err(Arc::new)
        };
        let sending = sending.boxed().shared();
        *open = sending.downgrade().map(|sending| Batch { body, txns: 1, sending });
        (sending, 0)
    }
}

impl Client {
    /// Runs a transaction. A condition that fails is an error with the code `condition-failed`.
    pub async fn transact(&self, txn: &Txn) -> Result<Written, ClientError> {
        let (sending, index) = self.batch.add(self, &serde_json::to_vec(txn)?);
        // Whoever else is ready to write joins meanwhile.
        tokio::task::yield_now().await;
        match sending.await.map_err(ClientError::shared)?.get(index).cloned() {
            Some(Outcome::Written(written)) => Ok(written),
            Some(Outcome::Refused { status, error }) => {
                let status = StatusCode::from_u16(status).map_err(http::Error::from)?;
                Err(ApiError { status, ..error }.into())
            }
            None => Err(ClientError::Json(serde::de::Error::invalid_length(index, &"more"))),
        }
    }
}
