//! One connection: requests with deadlines, and Codex's own messages routed by thread.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow};
use futures_util::{SinkExt, Stream, StreamExt};
use parking_lot::Mutex;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json, value::RawValue};
use tokio::sync::{Semaphore, oneshot};
use tokio_util::sync::CancellationToken;

use super::{
    LinkOptions,
    home::CodexHome,
    message::{self, Message, Rejection},
    transport::{MESSAGE_BYTES, Transport},
};
use crate::plumbing::{last_warning::LastWarning, queue};

/// Codex handles a burst of 100 requests, but drops replies under a larger burst.
const REQUESTS_IN_FLIGHT: usize = 32;
const QUEUE_BYTES: usize = 2 * MESSAGE_BYTES;
/// How much other text a launcher may print before Codex's first message.
const PREAMBLE_BYTES: usize = 64 << 10;
const OVERLOADED: i64 = -32001;
const NOT_SERVED: i64 = -32601;
/// The same trouble is logged at most this often.
const WARNING_PERIOD: Duration = Duration::from_secs(10 * 60);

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

impl RpcError {
    /// Nearly all of Codex's refusals share one code, so only their text tells them apart.
    pub fn says(&self, words: &str) -> bool {
        matches!(self, Self::Rejected(rejection) if rejection.message.contains(words))
    }

    /// Another Codex with the same home has the thread loaded.
    pub fn is_locked(&self) -> bool {
        self.says("active writer")
    }
}

/// A notification or, with a responder, a request.
#[derive(Debug)]
pub struct Incoming {
    pub method: String,
    pub params: Box<RawValue>,
    pub responder: Option<Responder>,
}

pub struct Connection {
    /// Codex's home folder, once its greeting has named it.
    pub(super) home: OnceLock<CodexHome>,
    /// Whether this Codex runs its cells on this host, once that has been found out.
    pub runs_scripts_here: tokio::sync::OnceCell<bool>,
    outbox: Arc<Outbox>,
    tables: Mutex<Tables>,
    in_flight: Semaphore,
    config_warning: LastWarning,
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

    /// For a request that another connection has got too, and must answer.
    pub fn leave_to_others(mut self) {
        self.outbox = None;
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
        // If the answer cannot be sent, break the connection. Otherwise the turn would wait for ever.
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
    /// The returned future sends and receives the messages. When it can no longer do so, it resolves to the reason.
    pub(super) fn new(
        transport: Transport,
        settings: &LinkOptions,
    ) -> (Arc<Self>, impl Future<Output = anyhow::Error> + use<>) {
        let (lines, queued) = queue::bounded(QUEUE_BYTES);
        let tables =
            Tables { requests_made: 0, pending: HashMap::new(), threads: HashMap::new(), last_heard: Instant::now() };
        let connection = Arc::new(Self {
            home: OnceLock::new(),
            runs_scripts_here: Default::default(),
            outbox: Arc::new(Outbox { lines, broken: CancellationToken::new() }),
            tables: Mutex::new(tables),
            in_flight: Semaphore::new(REQUESTS_IN_FLIGHT),
            config_warning: LastWarning::default(),
            request_timeout: settings.request_timeout,
            notifications: settings.notifications,
        });
        (connection.clone(), connection.pump(transport, queued))
    }

    pub fn home(&self) -> Option<&CodexHome> {
        self.home.get()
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

    /// Does nothing if the thread has a newer follower.
    pub fn unfollow(&self, thread: &str, follower: &queue::Receiver<Incoming>) {
        let threads = &mut self.tables.lock().threads;
        if threads.get(thread).is_some_and(|sender| sender.feeds(follower)) {
            threads.remove(thread);
        }
    }

    pub(super) fn notify(&self, method: &str) {
        _ = self.outbox.send(json!({ "method": method }).to_string());
    }

    /// Codex's config, as it applies to a thread outside any project.
    pub async fn config(&self) -> Result<Value, RpcError> {
        let mut reply = self.request::<Value>("config/read", json!({})).await?;
        Ok(reply.get_mut("config").map(Value::take).unwrap_or_default())
    }

    /// A request about a thread whose reply says nothing that we need.
    pub async fn tell(&self, thread: &str, method: &str, mut params: Value) -> Result<(), RpcError> {
        params["threadId"] = thread.into();
        self.request::<IgnoredAny>(method, params).await.map(drop)
    }

    pub async fn request<T: DeserializeOwned>(&self, method: &str, params: Value) -> Result<T, RpcError> {
        self.request_in_trace(method, &params, None).await
    }

    pub async fn request_in_trace<T: DeserializeOwned>(
        &self,
        method: &str,
        params: &Value,
        traceparent: Option<&str>,
    ) -> Result<T, RpcError> {
        let trace = traceparent.map(|header| format!(r#""trace":{},"#, json!({ "traceparent": header })));
        let head = format!(r#""method":"{method}",{}"#, trace.unwrap_or_default());
        let deadline = tokio::time::Instant::now() + self.request_timeout;
        let mut backoff = Duration::from_millis(20);
        loop {
            match self.request_once(&head, params, deadline).await {
                Err(RpcError::Rejected(Rejection { code: OVERLOADED, .. }))
                    if tokio::time::Instant::now() + backoff < deadline =>
                {
                    tokio::time::sleep(backoff).await;
                    backoff *= 2;
                }
                reply => {
                    if let Err(RpcError::Rejected(rejection)) = &reply {
                        self.warn_of_config(rejection);
                    }
                    return serde_json::from_str(reply?.get())
                        .map_err(|_| RpcError::Unknown("its reply makes no sense"));
                }
            }
        }
    }

    /// Callers get only the refusal's code, so the operator must learn the cause here.
    fn warn_of_config(&self, rejection: &Rejection) {
        let Some(problem) = rejection.config_problem() else { return };
        if self.config_warning.is_due(&problem, WARNING_PERIOD) {
            tracing::warn!("{problem}; until that is mended, no conversation can be loaded");
        }
    }

    /// `head` is the members that stand between the id and the parameters.
    async fn request_once(
        &self,
        head: &str,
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
            self.outbox.send(format!(r#"{{"id":{id},{head}"params":{params}}}"#))?;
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
        let Transport { mut incoming, mut outgoing, process, .. } = transport;
        let read = async {
            let first = first_message(&mut incoming).await?;
            first.map(|line| self.dispatch(&line)).transpose()?;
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

/// Skips what a launcher, such as a version manager, prints before it starts Codex.
async fn first_message(
    lines: &mut (impl Stream<Item = anyhow::Result<String>> + Unpin),
) -> anyhow::Result<Option<String>> {
    let mut skipped = 0;
    while let Some(line) = lines.next().await.transpose().context("reading")? {
        // The launcher's last output may lack a newline, so the JSON may start in the middle of a line.
        let json = line.find("{\"").map_or("", |start| &line[start..]);
        if let Ok(Some(_)) = message::parse(json) {
            if skipped > 0 {
                tracing::info!(bytes = skipped, "skipped text that came before Codex's first message");
            }
            return Ok(Some(json.into()));
        }
        skipped += line.len() + 1;
        anyhow::ensure!(skipped <= PREAMBLE_BYTES, "it printed over 64 KiB of text and no message; is it Codex?");
    }
    Ok(None)
}

/// Forgets a request however its wait ends, so that a late reply is ignored.
struct Pending<'a>(&'a Connection, u64);

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        self.0.tables.lock().pending.remove(&self.1);
    }
}
