//! One HTTP connection, driven by whichever task is using it.
//!
//! hyper expects a task of its own for each connection. Polling it in place saves two hand-overs
//! per request, and leaves nothing running when a client is dropped.

use bytes::Bytes;
use forte_registry::net::Stream;
use futures_util::{
    FutureExt,
    future::{Fuse, FusedFuture},
};
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, client::conn::http1};
use hyper_util::rt::TokioIo;

use super::ClientError;

type Driver = Fuse<http1::Connection<TokioIo<Stream>, Full<Bytes>>>;

pub(super) struct Connection {
    sender: http1::SendRequest<Full<Bytes>>,
    driver: Box<Driver>,
}

impl Connection {
    pub async fn over(stream: Stream) -> Result<Self, ClientError> {
        let (sender, driver) = http1::handshake(TokioIo::new(stream)).await?;
        Ok(Self { sender, driver: Box::new(driver.fuse()) })
    }

    /// Whether another request can follow on this connection.
    pub fn is_reusable(&self) -> bool {
        !self.driver.is_terminated()
    }

    pub async fn send(
        &mut self,
        request: Request<Full<Bytes>>,
    ) -> Result<Response<Incoming>, ClientError> {
        let Self { sender, driver } = self;
        if !sender.is_ready() {
            drive(driver, sender.ready()).await?;
        }
        Ok(drive(driver, sender.send_request(request)).await?)
    }

    pub async fn collect(&mut self, body: Incoming) -> Result<Bytes, ClientError> {
        Ok(drive(&mut self.driver, body.collect()).await?.to_bytes())
    }

    pub async fn chunk(&mut self, body: &mut Incoming) -> Result<Option<Bytes>, ClientError> {
        let frame = drive(&mut self.driver, body.frame()).await.transpose()?;
        Ok(frame.and_then(|frame| frame.into_data().ok()))
    }
}

/// A driver that ends is dropped by its fuse, and that fails whatever waits on the connection.
async fn drive<T>(driver: &mut Driver, work: impl Future<Output = T>) -> T {
    let mut work = std::pin::pin!(work);
    std::future::poll_fn(|context| {
        let _ = driver.poll_unpin(context);
        work.as_mut().poll(context)
    })
    .await
}
