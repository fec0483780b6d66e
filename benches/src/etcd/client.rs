//! etcd's gRPC interface, straight on HTTP/2, so that the client takes as little of the shared
//! processors from etcd as it can.

use std::net::SocketAddr;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use h2::{RecvStream, SendStream, client::SendRequest};
use prost::Message;
use tokio::net::TcpStream;

use super::messages::{Operation, Put, Range, RangeReply, StatusReply, Txn, Watch, WatchReply};
use crate::harness::Result;

/// Large enough that flow control never holds etcd back.
const WINDOW_BYTES: u32 = 64 << 20;
/// A flag for compression, and a length.
const FRAME_HEADER_BYTES: usize = 5;

/// One connection to one member. Clones share it, which is etcd's fastest way.
#[derive(Clone)]
pub struct EtcdClient {
    requests: SendRequest<Bytes>,
    address: SocketAddr,
}

/// Changes to the keys under a prefix.
pub struct EtcdWatch(Replies);

struct Replies {
    body: RecvStream,
    buffer: BytesMut,
    /// Dropping this would end a stream.
    _request: SendStream<Bytes>,
}

impl EtcdClient {
    /// Connects to a member.
    pub async fn connect(address: SocketAddr) -> Result<Self> {
        let tcp = TcpStream::connect(address).await?;
        tcp.set_nodelay(true)?;
        let mut settings = h2::client::Builder::new();
        settings.initial_window_size(WINDOW_BYTES).initial_connection_window_size(WINDOW_BYTES);
        let (requests, connection) = settings.handshake(tcp).await?;
        tokio::spawn(connection);
        Ok(Self { requests, address })
    }

    /// Writes a key.
    pub async fn put(&self, key: &str, value: &Bytes) -> Result<()> {
        self.call("KV/Put", &put(key, value)).await
    }

    /// Writes up to 128 keys in one transaction.
    pub async fn put_all(&self, keys: &[String], value: &Bytes) -> Result<()> {
        let success = keys.iter().map(|key| Operation { put: Some(put(key, value)) }).collect();
        self.call("KV/Txn", &Txn { success }).await
    }

    /// Reads a key, linearizably.
    pub async fn get(&self, key: &str) -> Result<Bytes> {
        let range = Range { key: key.to_owned().into(), range_end: Bytes::new() };
        let mut reply: RangeReply = self.call("KV/Range", &range).await?;
        Ok(reply.kvs.pop().ok_or("etcd lacks the key")?.value)
    }

    /// Follows the keys in a directory from now on.
    pub async fn watch(&self, directory: &str) -> Result<EtcdWatch> {
        // `0` is the character after `/`.
        let [key, range_end] = ['/', '0'].map(|end| format!("{directory}{end}").into());
        let create = Some(Range { key, range_end });
        let mut replies = self.open("Watch/Watch", &Watch { create }, false).await?;
        replies.next::<WatchReply>().await?;
        Ok(EtcdWatch(replies))
    }

    pub(super) async fn leads(&self) -> Result<bool> {
        let status: StatusReply = self.call("Maintenance/Status", &()).await?;
        Ok(status.header.is_some_and(|header| header.member_id == status.leader))
    }

    async fn call<R: Message + Default>(&self, method: &str, request: &impl Message) -> Result<R> {
        let mut replies = self.open(method, request, true).await?;
        let reply = replies.next().await?;
        // Leaving before the trailers would cost etcd a reset.
        replies.body.trailers().await?;
        Ok(reply)
    }

    async fn open(&self, method: &str, request: &impl Message, last: bool) -> Result<Replies> {
        let head = http::Request::post(format!("http://{}/etcdserverpb.{method}", self.address));
        let head = head.header("content-type", "application/grpc").header("te", "trailers");
        let mut frame = BytesMut::with_capacity(FRAME_HEADER_BYTES + request.encoded_len());
        frame.put_u8(0);
        frame.put_u32(request.encoded_len().try_into()?);
        request.encode(&mut frame)?;
        let mut requests = self.requests.clone().ready().await?;
        let (response, mut stream) = requests.send_request(head.body(())?, false)?;
        stream.send_data(frame.freeze(), last)?;
        let (head, body) = response.await?.into_parts();
        if let Some(refusal) = head.headers.get("grpc-message") {
            return Err(format!("etcd refused {method}: {refusal:?}").into());
        }
        Ok(Replies { body, buffer: BytesMut::new(), _request: stream })
    }
}

impl EtcdWatch {
    /// Waits for changes, and says how many came together.
    pub async fn next(&mut self) -> Result<usize> {
        Ok(self.0.next::<WatchReply>().await?.events.len())
    }
}

impl Replies {
    async fn next<R: Message + Default>(&mut self) -> Result<R> {
        loop {
            if let Some(mut length) = self.buffer.get(1..FRAME_HEADER_BYTES)
                && let end = FRAME_HEADER_BYTES + length.get_u32() as usize
                && end <= self.buffer.len()
            {
                return Ok(R::decode(
                    self.buffer.split_to(end).freeze().split_off(FRAME_HEADER_BYTES),
                )?);
            }
            let data = self.body.data().await.ok_or("etcd sent no reply")??;
            self.body.flow_control().release_capacity(data.len())?;
            self.buffer.extend_from_slice(&data);
        }
    }
}

fn put(key: &str, value: &Bytes) -> Put {
    Put { key: key.to_owned().into(), value: value.clone() }
}
