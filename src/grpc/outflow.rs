//! A response on its way out. It ends when its request must, and is charged until the connection has sent it.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use cellhost_sandbox::Allowance;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyStream, StreamBody};
use hyper::{HeaderMap, Response, body::Frame, header};
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Code, Status, body::Body};

use super::status;
use crate::admission::{Announcer, Refusal};

pub struct Outflow {
    body: Body,
    payer: Allowance,
}

impl Outflow {
    /// When `end` resolves, the response ends with its status.
    pub fn wrap(body: Body, end: Option<impl Future<Output = Status> + Send + 'static>, payer: Allowance) -> Body {
        let body = if let Some(end) = end { Body::new(Expiring::new(body, end)) } else { body };
        Body::new(Self { body, payer })
    }
}

/// Drops its body when its time is up, which cancels the work behind it.
///
/// A separate task drops the body, because nothing polls the body while the client is not reading.
struct Expiring {
    body: Arc<Mutex<Option<Body>>>,
    /// `None` once the status has been sent.
    timer: Option<AbortOnDropHandle<Status>>,
}

impl Expiring {
    fn new(body: Body, end: impl Future<Output = Status> + Send + 'static) -> Self {
        let body = Arc::new(Mutex::new(Some(body)));
        let expiring = body.clone();
        let timer = tokio::spawn(async move {
            let status = end.await;
            expiring.lock().take();
            status
        });
        Self { body, timer: Some(AbortOnDropHandle::new(timer)) }
    }
}

impl hyper::body::Body for Expiring {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Some(timer) = &mut self.timer else { return Poll::Ready(None) };
        let Poll::Ready(status) = Pin::new(timer).poll(context) else {
            // Without a body, the timer is about to finish.
            return self.body.lock().as_mut().map_or(Poll::Pending, |body| Pin::new(body).poll_frame(context));
        };
        self.timer = None;
        Poll::Ready(Some(trailers(&status.unwrap_or_else(|_| Refusal::Draining.into()))))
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

pub fn response(body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    response.headers_mut().insert(header::CONTENT_TYPE, tonic::metadata::GRPC_CONTENT_TYPE);
    response
}

/// Sends headers at once, and lets the work go on when they have left. The body follows when `served` has it.
pub fn early_response(
    served: impl Future<Output = Response<Body>> + Send + 'static,
    announcer: Announcer,
) -> Response<Body> {
    // It has a task, because nothing polls a body while the client is not reading.
    let served = AbortOnDropHandle::new(tokio::spawn(async move {
        // The connection's task writes the headers meanwhile.
        tokio::task::yield_now().await;
        drop(announcer);
        served.await
    }));
    let frames = stream::once(served).flat_map(|served| {
        let (mut head, body) = served.unwrap_or_else(|_| Status::internal("").into_http()).into_parts();
        head.headers.remove(header::CONTENT_TYPE);
        // A response that is only a status has it among its headers.
        let status = head.headers.contains_key(Status::GRPC_STATUS).then(|| Ok(Frame::trailers(head.headers)));
        BodyStream::new(body).chain(stream::iter(status))
    });
    response(Body::new(StreamBody::new(frames)))
}

pub fn trailers(status: &Status) -> Result<Frame<Bytes>, Status> {
    let mut trailers = HeaderMap::new();
    status.add_header(&mut trailers).map(|()| Frame::trailers(trailers))
}

pub fn deadline_exceeded(work_goes_on: bool) -> Status {
    let message = match work_goes_on {
        true => "the request's deadline has passed, but its run goes on; send the same request again for its outcome",
        false => "the request's deadline has passed, so its work was cancelled",
    };
    status(Code::DeadlineExceeded, "DEADLINE_EXCEEDED", message)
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
