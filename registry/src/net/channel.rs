//! Typed messages over any byte stream.
//!
//! A frame is a big-endian `u32` length and that many bytes of MessagePack with named fields, so
//! a later release can add fields.

use std::{fmt, io, marker::PhantomData};

use bytes::{BufMut, Bytes, BytesMut};
use futures_util::StreamExt;
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    sync::mpsc,
};
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};

/// The largest message that a [`Channel`] carries.
pub const MAX_FRAME_BYTES: usize = 128 << 20;

/// How much [`Sender::forward`] gathers before it writes.
const COALESCE_BYTES: usize = 256 << 10;

const LENGTH_BYTES: usize = size_of::<u32>();

/// Why a message could not be sent or received.
#[derive(Debug, thiserror::Error)]
pub enum ChannelError {
    /// The connection broke, or the other end announced an oversized frame.
    #[error("the connection failed: {0}")]
    Io(#[from] io::Error),
    /// Nothing was sent, and the channel is still usable.
    #[error("a message of {0} bytes is over the limit of {MAX_FRAME_BYTES}")]
    TooLarge(usize),
    /// Nothing was sent, and the channel is still usable.
    #[error("a message could not be encoded: {0}")]
    Encode(#[from] rmp_serde::encode::Error),
    /// The frame was not of the expected type.
    #[error("a message could not be understood: {0}")]
    Decode(#[from] rmp_serde::decode::Error),
}

/// A two-way connection that carries whole messages. [`split`](Self::split) gives it its types.
#[derive(Debug)]
pub struct Channel {
    sender: Sender<()>,
    receiver: Receiver<()>,
}

impl Channel {
    /// Frames `stream`: a [`Stream`](super::Stream), a Unix socket, or anything like them.
    pub fn new(stream: impl AsyncRead + AsyncWrite + Send + Sync + 'static) -> Self {
        let (reader, writer) = tokio::io::split(stream);
        Self::from_halves(reader, writer)
    }

    /// Frames a pair of one-way streams, such as a child's standard output and input.
    pub fn from_halves(
        reader: impl AsyncRead + Send + Sync + Unpin + 'static,
        writer: impl AsyncWrite + Send + Sync + Unpin + 'static,
    ) -> Self {
        let codec = LengthDelimitedCodec::builder().max_frame_length(MAX_FRAME_BYTES).new_codec();
        let frames = FramedRead::new(Box::new(reader) as Reader, codec);
        Self {
            sender: Sender { writer: Box::new(writer), queued: BytesMut::new(), of: PhantomData },
            receiver: Receiver { frames, of: PhantomData },
        }
    }

    /// The half that sends `Out` and the half that receives `In`. Dropping both closes the
    /// connection.
    pub fn split<Out, In>(self) -> (Sender<Out>, Receiver<In>) {
        let Self { sender: Sender { writer, queued, .. }, receiver } = self;
        (
            Sender { writer, queued, of: PhantomData },
            Receiver { frames: receiver.frames, of: PhantomData },
        )
    }

    /// Sends one message of any type, for an opening exchange before the split.
    pub async fn send<T: Serialize>(&mut self, message: &T) -> Result<(), ChannelError> {
        encode(message, &mut self.sender.queued)?;
        self.sender.flush().await
    }

    /// Receives one message of any type, or `None` once the other end has closed.
    pub async fn recv<T: DeserializeOwned>(&mut self) -> Result<Option<T>, ChannelError> {
        decode(self.receiver.frames.next().await)
    }

    pub(super) fn limit_incoming(&mut self, bytes: usize) {
        self.receiver.frames.decoder_mut().set_max_frame_length(bytes);
    }
}

type Reader = Box<dyn AsyncRead + Send + Sync + Unpin>;

/// The sending half of a [`Channel`].
pub struct Sender<T> {
    writer: Box<dyn AsyncWrite + Send + Sync + Unpin>,
    queued: BytesMut,
    of: PhantomData<fn(T)>,
}

impl<T: Serialize> Sender<T> {
    /// Adds `message` to the next write. The caller bounds what it queues between flushes.
    pub fn queue(&mut self, message: &T) -> Result<(), ChannelError> {
        encode(message, &mut self.queued)
    }

    /// Writes everything queued. If cancelled, the rest goes with the next flush.
    async fn flush(&mut self) -> Result<(), ChannelError> {
        self.writer.write_all_buf(&mut self.queued).await?;
        Ok(self.writer.flush().await?)
    }

    /// Sends what arrives on `outbox` until it closes, with one write for all that is waiting.
    pub async fn forward(&mut self, outbox: &mut mpsc::Receiver<T>) -> Result<(), ChannelError> {
        while let Some(first) = outbox.recv().await {
            self.queue(&first)?;
            while self.queued.len() < COALESCE_BYTES
                && let Ok(next) = outbox.try_recv()
            {
                self.queue(&next)?;
            }
            self.flush().await?;
        }
        Ok(())
    }

    /// Flushes, and tells the other end that nothing more will come.
    pub async fn close(&mut self) -> Result<(), ChannelError> {
        self.flush().await?;
        Ok(self.writer.shutdown().await?)
    }
}

/// The receiving half of a [`Channel`].
pub struct Receiver<T> {
    frames: FramedRead<Reader, LengthDelimitedCodec>,
    of: PhantomData<fn() -> T>,
}

impl<T: DeserializeOwned> Receiver<T> {
    /// The next message, or `None` once the other end has closed. Safe to cancel.
    pub async fn recv(&mut self) -> Result<Option<T>, ChannelError> {
        decode(self.frames.next().await)
    }

    /// Like [`recv`](Self::recv), with the bytes that follow the message in its frame. Bulk data
    /// travels there without being copied.
    pub async fn recv_with_rest(&mut self) -> Result<Option<(T, Bytes)>, ChannelError> {
        let Some(frame) = self.frames.next().await.transpose()? else { return Ok(None) };
        let mut rest = &frame[..];
        let message = rmp_serde::from_read(&mut rest)?;
        let length = frame.len() - rest.len();
        Ok(Some((message, frame.freeze().split_off(length))))
    }
}

fn encode(message: &impl Serialize, buffer: &mut BytesMut) -> Result<(), ChannelError> {
    let start = buffer.len();
    buffer.put_u32(0);
    let encoded = rmp_serde::encode::write_named(&mut buffer.writer(), message);
    let length = buffer.len() - start - LENGTH_BYTES;
    if encoded.is_err() || length > MAX_FRAME_BYTES {
        buffer.truncate(start);
        return Err(encoded.err().map_or(ChannelError::TooLarge(length), Into::into));
    }
    buffer[start..][..LENGTH_BYTES].copy_from_slice(&(length as u32).to_be_bytes());
    Ok(())
}

fn decode<T: DeserializeOwned>(
    frame: Option<io::Result<BytesMut>>,
) -> Result<Option<T>, ChannelError> {
    match frame {
        Some(Ok(frame)) => Ok(Some(rmp_serde::from_slice(&frame)?)),
        // TLS reports this when the other process exits. Frames carry their own lengths, so it
        // hides no truncation, and callers see the same close as on a plain connection.
        Some(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(None),
        Some(Err(error)) => Err(error.into()),
        None => Ok(None),
    }
}

impl<T> fmt::Debug for Sender<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sender").finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for Receiver<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receiver").finish_non_exhaustive()
    }
}
