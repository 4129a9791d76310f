//! One connection: requests with deadlines, and Codex's own messages routed by thread.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow};
use futures_util::{SinkExt, StreamExt};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::{Value, json, value::RawValue};
use tokio::sync::{Semaphore, oneshot};
use tokio_util::sync::CancellationToken;

use super::{
    Settings,
    message::{self, Message, Rejection},
    transport::{MESSAGE_BYTES, Transport},
};
use crate::queue;

/// Codex takes a burst of 100, but under a larger one it drops replies.
const REQUESTS_IN_FLIGHT: usize = 32;
const QUEUE_BYTES: usize = 2 * MESSAGE_BYTES;
const OVERLOADED: i64 = -32001;
const NOT_SERVED: i64 = -32601;

#[derive(Debug, thiserror::Error)]
pub enum RpcError {
    #[error("Codex refused the request with code {}", .0.code)]
    Rejected(Rejection),
    #[error("the request was not sent: {0}")]
    NotSent(&'static str),
    /// The request may have had its effect.
    #[error("Codex did not answer: {0}")]
    Unknown(&'static str),
}

/// A notification or, with a responder, a request.
#[derive(Debug)]
pub struct Incoming {
    pub method: String,
    pub params: Box<RawValue>,
    pub responder: Option<Responder>,
}

pub struct Connection {
    outbox: Arc<Outbox>,
    tables: Mutex<Tables>,
    in_flight: Semaphore,
    request_timeout: Duration,
    notifications: &'static [&'static str],
}

struct Tables {
    requests_made: u64,
    pending: HashMap<u64, oneshot::Sender<Result<Box<RawValue>, Rejection>>>,
    threads: HashMap<String, queue::Sender<Incoming>>,
    last_heard: Instant,
}

struct Outbox {
    lines: queue::Sender<String>,
    broken: CancellationToken,
}

impl Outbox {
    fn send(&self, line: String) -> Result<(), RpcError> {
        let bytes = line.len();
        if bytes > MESSAGE_BYTES {
            Err(RpcError::NotSent("it is larger than the limit of 64 MiB"))
        } else if self.broken.is_cancelled() {
            Err(RpcError::NotSent("the link to Codex is down"))
        } else {
            self.lines.send(line, bytes).map_err(|_| RpcError::NotSent("Codex is not reading"))
        }
    }
}

/// The duty to answer one of Codex's requests. If it is dropped, the answer is an error.
pub struct Responder {
    id: Box<RawValue>,
    outbox: Option<Arc<Outbox>>,
}

impl Responder {
    pub fn id(&self) -> &str {
        self.id.get()
    }

    pub fn reply(mut self, result: &impl std::fmt::Display) {
        let line = format!(r#"{{"id":{},"result":{result}}}"#, self.id);
        self.outbox.take_if(|outbox| outbox.send(line).is_ok());
    }

    /// A responder whose answers a test can read.
    #[cfg(test)]
    pub fn detached(id: &str) -> (Self, queue::Receiver<String>) {
        let (lines, written) = queue::bounded(QUEUE_BYTES);
        let outbox = Some(Arc::new(Outbox { lines, broken: CancellationToken::new() }));
        (Self { id: RawValue::from_string(id.into()).unwrap(), outbox }, written)
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        let error = json!({ "code": NOT_SERVED, "message": "cellhost does not serve this request" });
        // A turn would wait for ever for an answer that cannot be sent, so that breaks the link.
        if let Some(outbox) = &self.outbox
            && outbox.send(format!(r#"{{"id":{},"error":{error}}}"#, self.id)).is_err()
        {
            outbox.broken.cancel();
        }
    }
}

impl std::fmt::Debug for Responder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Responder({})", self.id)
    }
}

impl Connection {
    /// The future moves the messages, and resolves to the reason why it no longer can.
    pub(super) fn new(
        transport: Transport,
        settings: &Settings,
    ) -> (Arc<Self>, impl Future<Output = anyhow::Error> + use<>) {
        let (lines, queued) = queue::bounded(QUEUE_BYTES);
        let tables =
            Tables { requests_made: 0, pending: HashMap::new(), threads: HashMap::new(), last_heard: Instant::now() };
        let connection = Arc::new(Self {
            outbox: Arc::new(Outbox { lines, broken: CancellationToken::new() }),
            tables: Mutex::new(tables),
            in_flight: Semaphore::new(REQUESTS_IN_FLIGHT),
            request_timeout: settings.request_timeout,
            notifications: settings.notifications,
        });
        (connection.clone(), connection.pump(transport, queued))
    }

    pub fn is_broken(&self) -> bool {
        self.outbox.broken.is_cancelled()
    }

    /// Fails everything that is pending, at once.
    pub(super) fn sever(&self) {
        self.outbox.broken.cancel();
        let mut tables = self.tables.lock();
        tables.pending.clear();
        tables.threads.clear();
    }

    /// A thread's notifications and requests, from now until the connection breaks.
    pub fn follow(&self, thread: &str) -> queue::Receiver<Incoming> {
        let (sender, receiver) = queue::bounded(QUEUE_BYTES);
        let mut tables = self.tables.lock();
        if !self.is_broken() {
            tables.threads.insert(thread.into(), sender);
        }
        receiver
    }

    pub fn unfollow(&self, thread: &str) {
        self.tables.lock().threads.remove(thread);
    }

    pub(super) fn notify(&self, method: &str) {
        _ = self.outbox.send(json!({ "method": method }).to_string());
    }

    pub async fn request<T: DeserializeOwned>(&self, method: &str, params: Value) -> Result<T, RpcError> {
        let deadline = tokio::time::Instant::now() + self.request_timeout;
        let mut backoff = Duration::from_millis(20);
        loop {
            match self.request_once(method, &params, deadline).await {
                Err(RpcError::Rejected(Rejection { code: OVERLOADED, .. }))
                    if tokio::time::Instant::now() + backoff < deadline =>
                {
                    tokio::time::sleep(backoff).await;
                    backoff *= 2;
                }
                reply => {
                    return serde_json::from_str(reply?.get())
                        .map_err(|_| RpcError::Unknown("its reply makes no sense"));
                }
            }
        }
    }

    async fn request_once(
        &self,
        method: &str,
        params: &Value,
        deadline: tokio::time::Instant,
    ) -> Result<Box<RawValue>, RpcError> {
        let turn = tokio::time::timeout_at(deadline, self.in_flight.acquire()).await;
        let _turn = turn.map_err(|_| RpcError::NotSent("Codex is too slow to answer earlier requests"))?;
        let ((replier, reply), sent) = (oneshot::channel(), Instant::now());
        let _pending = {
            let mut tables = self.tables.lock();
            tables.requests_made += 1;
            let id = tables.requests_made;
            self.outbox.send(format!(r#"{{"id":{id},"method":"{method}","params":{params}}}"#))?;
            tables.pending.insert(id, replier);
            Pending(self, id)
        };
        match tokio::time::timeout_at(deadline, reply).await {
            Ok(Ok(reply)) => reply.map_err(RpcError::Rejected),
            Ok(Err(_)) => Err(RpcError::Unknown("the link broke")),
            Err(_) => {
                // A Codex that has said nothing at all for so long is frozen, or its machine is gone.
                if self.tables.lock().last_heard < sent && sent.elapsed() >= self.request_timeout / 2 {
                    self.sever();
                }
                Err(RpcError::Unknown("the request timed out"))
            }
        }
    }

    async fn pump(self: Arc<Self>, transport: Transport, queued: queue::Receiver<String>) -> anyhow::Error {
        let Transport { mut incoming, mut outgoing, process } = transport;
        let read = async {
            while let Some(line) = incoming.next().await {
                self.dispatch(&line.context("reading")?)?;
            }
            anyhow::Ok(())
        };
        let mut queued = queued.map(Ok);
        let ended = tokio::select! {
            read = read => read,
            written = outgoing.send_all(&mut queued) => written.context("writing"),
            () = self.outbox.broken.cancelled() => Err(anyhow!("Codex stopped responding")),
        };
        self.sever();
        if let Some(process) = process {
            process.end().await;
        }
        ended.err().unwrap_or_else(|| anyhow!("Codex closed the connection"))
    }

    /// Never waits, so no slow caller can hold up the reader.
    fn dispatch(&self, line: &str) -> anyhow::Result<()> {
        if line.trim().is_empty() {
            return Ok(());
        }
        // The parser's own message could quote the line.
        let message =
            message::parse(line).map_err(|error| anyhow!("a line is malformed at column {}", error.column()))?;
        self.tables.lock().last_heard = Instant::now();
        let (method, params, responder) = match message {
            Some(Message::Reply { id, result }) => {
                let waiting = id.get().parse().ok().and_then(|id| self.tables.lock().pending.remove(&id));
                waiting.map(|replier| replier.send(result.map(ToOwned::to_owned)));
                return Ok(());
            }
            Some(Message::Request { id, method, params }) => {
                (method, params, Some(Responder { id: id.to_owned(), outbox: Some(self.outbox.clone()) }))
            }
            Some(Message::Notification { method, params }) if self.notifications.contains(&&*method) => {
                (method, params, None)
            }
            Some(Message::Notification { .. }) | None => return Ok(()),
        };
        let Some((thread, params)) = params.and_then(|params| Some((message::thread_of(params)?, params))) else {
            return Ok(());
        };
        let tables = self.tables.lock();
        let Some(follower) = tables.threads.get(&thread) else { return Ok(()) };
        let is_dispensable = responder.is_none() && method.to_lowercase().ends_with("delta");
        let queued = follower.send(Incoming { method, params: params.to_owned(), responder }, line.len());
        anyhow::ensure!(queued.is_ok() || is_dispensable, "a thread's events are piling up");
        Ok(())
    }
}

/// Forgets a request however its wait ends, so that a late reply is ignored.
struct Pending<'a>(&'a Connection, u64);

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        self.0.tables.lock().pending.remove(&self.1);
    }
}
