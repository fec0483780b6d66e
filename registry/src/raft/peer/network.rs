//! openraft's messages, carried by [`Peers`].

use std::{io, sync::Arc, time::Duration};

use futures_util::{
    FutureExt, Stream, StreamExt,
    future::{self, BoxFuture},
    stream::{self, BoxStream},
};
use openraft::{
    RaftNetworkFactory, RaftNetworkV2,
    errors::{RPCError, ReplicationClosed, StreamingError, Unreachable},
    network::RPCOption,
    raft::{
        AppendEntriesRequest, AppendResult, SnapshotResponse, TransferLeaderRequest,
        TransferLeaderResponse, VoteRequest, VoteResponse,
    },
};
use tokio::time::timeout;

use super::{
    CallError, Peers, TOUCH, exchange,
    message::{Request, Response},
    pace::{Pace, Paced},
};
use crate::{
    net::{Endpoint, ServerId},
    raft::{
        machine::Applier,
        snapshot::{self, Body},
        types::{Snapshot, Types, Vote, entry_bytes},
    },
};

/// Far longer than openraft suggests. Giving up on a peer that is merely slow would add the cost
/// of a new connection, and pre-vote keeps one that misses its heartbeats from unseating the leader.
const DEADLINE: Duration = Duration::from_secs(1);

/// The time that each byte of entries adds to the deadline: 2 MB/s.
const PER_BYTE: Duration = Duration::from_nanos(500);

const PIECE_DEADLINE: Duration = Duration::from_secs(30);
const INSTALL_DEADLINE: Duration = Duration::from_secs(600);

type Appended = Result<AppendResult<Types>, RPCError<Types>>;

#[derive(Clone)]
pub struct Network {
    pub peers: Arc<Peers>,
    pub applier: Applier,
}

/// One peer, as openraft sends to it.
pub struct Recipient {
    network: Network,
    to: ServerId,
    endpoint: Endpoint,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Recipient;

    async fn new_client(&mut self, to: ServerId, endpoint: &Endpoint) -> Recipient {
        Recipient { network: self.clone(), to, endpoint: endpoint.clone() }
    }
}

impl From<CallError> for RPCError<Types> {
    fn from(error: CallError) -> Self {
        Unreachable::new(&error).into()
    }
}

impl Recipient {
    async fn call(&self, limit: Duration, request: Request) -> Result<Response, CallError> {
        self.network.peers.call_within(limit, self.to, &self.endpoint, &request).await
    }

    async fn ask_vote(&self, request: Request) -> Result<VoteResponse<Types>, RPCError<Types>> {
        match self.call(DEADLINE, request).await? {
            Response::Voted(response) => Ok(response),
            _ => Err(CallError::Mismatched.into()),
        }
    }

    /// A leader that lost its majority keeps renewing the lease of the followers that it still
    /// reaches, which stops them from electing another. So it holds its peace every other second.
    /// openraft's own form of this starts after one lease, when busy cores are the likelier cause.
    fn holds_its_peace(&self) -> bool {
        let cut_off =
            self.network.peers.touched.lock().and_then(|at| at.elapsed().checked_sub(TOUCH));
        cut_off.is_some_and(|time| time.as_secs() % 2 == 1)
    }

    async fn send_archive(
        &self,
        vote: Vote,
        body: Body,
    ) -> Result<SnapshotResponse<Types>, CallError> {
        let Body::Stored(mut file) = body else { return Err(CallError::Mismatched) };
        let mut channel = self.network.peers.connect(self.to, &self.endpoint).await?;
        let applier = self.network.applier.clone();
        let mut pieces = snapshot::stream(move |to| {
            io::copy(&mut file, to)?;
            applier.write_history(to)
        });
        let mut call = async |limit, request| {
            timeout(limit, exchange(&mut channel, &request))
                .await
                .map_err(|_| CallError::TimedOut)?
        };
        while let Some(piece) = pieces.recv().await {
            call(PIECE_DEADLINE, Request::ArchivePiece(piece?)).await?;
        }
        match call(INSTALL_DEADLINE, Request::InstallArchive(vote)).await? {
            Response::Installed(response) => Ok(response),
            _ => Err(CallError::Mismatched),
        }
    }
}

impl RaftNetworkV2<Types> for Recipient {
    type SnapshotData = Body;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Appended {
        let in_touch = self.network.peers.in_touch();
        if !in_touch && self.holds_its_peace() {
            return Err(CallError::TimedOut.into());
        }
        let bytes = request.entries.iter().map(entry_bytes).sum::<usize>() as u32;
        match self.call(DEADLINE + PER_BYTE * bytes, Request::Append { request, in_touch }).await? {
            Response::Appended { verdict, .. } => Ok(verdict.into()),
            _ => Err(CallError::Mismatched.into()),
        }
    }

    /// One request at a time, like the default, but paced.
    fn stream_append<'s, S>(
        &'s mut self,
        requests: S,
        option: RPCOption,
    ) -> BoxFuture<'s, Result<BoxStream<'s, Appended>, RPCError<Types>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        let replies = stream::unfold(Some((self, Pace::new(requests), option)), async |state| {
            let (link, mut pace, option) = state?;
            let is_awaited = || link.network.peers.has_clients(link.to);
            let Paced { request, absorbed } = pace.next(is_awaited).await?;
            let last = request.entries.last().map(|entry| entry.log_id).or(request.prev_log_id);
            let reply = link.append_entries(request, option.clone()).await;
            // A follower that accepts a request has the entry before it too.
            let is_whole = matches!(reply, Ok(Ok(matched)) if matched == last);
            let implied = absorbed.filter(|_| is_whole).map(|matched| Ok(Ok(matched)));
            let replies = stream::iter(implied.into_iter().chain([reply]));
            Some((replies, is_whole.then_some((link, pace, option))))
        });
        future::ok(replies.flatten().boxed()).boxed()
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.ask_vote(Request::Vote(request)).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.ask_vote(Request::PreVote(request)).await
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        match self.call(DEADLINE, Request::TransferLeader(request)).await? {
            Response::Transferred(response) => Ok(response),
            _ => Err(CallError::Mismatched.into()),
        }
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancelled: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        tokio::select! {
            closed = cancelled => Err(closed.into()),
            sent = self.send_archive(vote, snapshot.snapshot) => {
                sent.map_err(|error| Unreachable::new(&error).into())
            }
        }
    }
}
