//! A response on its way out. It ends at the request's deadline, and is charged until the connection has sent it.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use cellhost_sandbox::Allowance;
use hyper::{HeaderMap, body::Frame};
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Code, Status, body::Body};

use super::status;

pub struct Outflow {
    body: Body,
    payer: Allowance,
}

impl Outflow {
    pub fn wrap(body: Body, deadline: Option<Instant>, payer: Allowance) -> Body {
        let body = if let Some(at) = deadline { Body::new(Expiring::new(body, at)) } else { body };
        Body::new(Self { body, payer })
    }
}

/// Drops its body at the deadline, which cancels the work behind it.
///
/// A separate task drops the body, because nothing polls the body while the client is not reading.
struct Expiring {
    body: Arc<Mutex<Option<Body>>>,
    /// `None` once the status has been sent.
    timer: Option<AbortOnDropHandle<()>>,
}

impl Expiring {
    fn new(body: Body, deadline: Instant) -> Self {
        let body = Arc::new(Mutex::new(Some(body)));
        let expiring = body.clone();
        let timer = tokio::spawn(async move {
            tokio::time::sleep_until(deadline).await;
            expiring.lock().take();
        });
        Self { body, timer: Some(AbortOnDropHandle::new(timer)) }
    }
}

impl hyper::body::Body for Expiring {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Some(timer) = &mut self.timer else { return Poll::Ready(None) };
        if Pin::new(timer).poll(context).is_pending()
            && let Some(body) = &mut *self.body.lock()
        {
            return Pin::new(body).poll_frame(context);
        }
        self.timer = None;
        Poll::Ready(Some(trailers(&deadline_exceeded())))
    }

    fn is_end_stream(&self) -> bool {
        self.body.lock().as_ref().is_some_and(Body::is_end_stream)
    }
}

impl hyper::body::Body for Outflow {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        let charged = |data: Bytes| {
            let bytes = data.len();
            if self.payer.id().is_some() { Bytes::from_owner(self.payer.hold(data, bytes)) } else { data }
        };
        Poll::Ready(frame.map(|frame| Ok(frame?.map_data(charged))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}

pub fn trailers(status: &Status) -> Result<Frame<Bytes>, Status> {
    let mut trailers = HeaderMap::new();
    status.add_header(&mut trailers).map(|()| Frame::trailers(trailers))
}

pub fn deadline_exceeded() -> Status {
    status(Code::DeadlineExceeded, "DEADLINE_EXCEEDED", "the request's deadline has passed, so its work was cancelled")
}

/// `grpc-timeout` is up to eight digits and a letter for their unit.
pub fn deadline(headers: &HeaderMap) -> Option<Instant> {
    let timeout = headers.get("grpc-timeout")?.to_str().ok()?;
    let (count, unit) = timeout.split_at_checked(timeout.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_hours(1),
        "M" => Duration::from_mins(1),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    Some(Instant::now() + unit.checked_mul(count.parse().ok()?)?.min(crate::plumbing::clock::FOREVER))
}
