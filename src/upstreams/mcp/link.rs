//! Sends requests on either transport, and waits for their replies.

use std::{future::pending, pin::pin, sync::Arc, time::Duration};

use cellhost_sandbox::Allowance;
use hyper::HeaderMap;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncWriteExt, BufReader},
    process::{ChildStdin, ChildStdout},
    sync::{mpsc, oneshot},
    time::Instant,
};
use tokio_util::sync::CancellationToken;

use super::{
    exchange::{Awaited, Exchange, User, refusal},
    http::Http,
    lines::{Line, MESSAGE_BYTES, MESSAGE_LIMIT, next_line},
    message::{self, Fault, Message},
};
use crate::{
    plumbing::{clock::FOREVER, heavy},
    upstreams::{secrets::Secrets, upstream::UpstreamEvent},
};

const QUEUED_LINES: usize = 64;
const NOTICE_TIME: Duration = Duration::from_secs(5);

pub enum Transport {
    Stdio(mpsc::Sender<String>),
    Http(Http),
}

pub struct Link {
    pub server: String,
    pub exchange: Exchange,
    pub transport: Transport,
}

#[derive(Clone)]
pub struct Request {
    pub method: &'static str,
    /// The members of `params` other than `_meta`, as JSON on one line and without braces.
    pub members: String,
    pub meta: serde_json::Map<String, Value>,
    pub headers: HeaderMap,
    pub user: Option<User>,
    /// Charged for a reply over HTTP while it arrives.
    pub payer: Allowance,
    /// The time that a user takes to answer the server's questions does not count.
    pub patience: Duration,
}

impl Request {
    pub fn new(method: &'static str, params: &Value) -> Self {
        let params = params.to_string();
        let members = params.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')).unwrap_or_default().into();
        let (meta, headers, user, payer) = Default::default();
        Self { method, members, meta, headers, user, payer, patience: FOREVER }
    }
}

/// Tells the server that nobody waits for a request any more.
struct Cancellation<'a>(&'a Arc<Link>, u64, bool);

impl Drop for Cancellation<'_> {
    fn drop(&mut self) {
        let (link, id) = (self.0.clone(), self.1);
        if link.exchange.forget(id) && self.2 {
            tokio::spawn(async move {
                tokio::time::timeout(NOTICE_TIME, link.notify("notifications/cancelled", json!({ "requestId": id })))
                    .await
            });
        }
    }
}

impl Link {
    /// The server's standard input is closed when `closed` is cancelled.
    pub fn over_pipes(
        server: &str,
        output: ChildStdout,
        mut input: ChildStdin,
        closed: &CancellationToken,
    ) -> Arc<Self> {
        let (lines, mut queued) = mpsc::channel::<String>(QUEUED_LINES);
        let link =
            Arc::new(Self { server: server.into(), exchange: Exchange::default(), transport: Transport::Stdio(lines) });
        tokio::spawn(closed.clone().run_until_cancelled_owned(async move {
            while let Some(line) = queued.recv().await
                && input.write_all((line + "\n").as_bytes()).await.is_ok()
            {}
        }));
        let (reader, closed) = (link.clone(), closed.clone());
        tokio::spawn(async move {
            closed.run_until_cancelled(reader.read_lines(output)).await;
            reader.exchange.close(Fault::Lost("it has exited".into()));
        });
        link
    }

    async fn read_lines(&self, output: ChildStdout) {
        let (mut reader, mut has_warned) = (BufReader::with_capacity(64 << 10, output), false);
        // A message that is indented over many lines, against the rules.
        let mut indented = Vec::new();
        while let Ok(Some(line)) = next_line(&mut reader).await {
            let messages = match line {
                Line::Whole(line) if line.trim_ascii_end() == b"{" => {
                    indented = line;
                    continue;
                }
                Line::Whole(line)
                    if !indented.is_empty()
                        && indented.len() < MESSAGE_BYTES
                        && line.first().is_some_and(|first| b" \t\"}".contains(first)) =>
                {
                    indented.extend(&line);
                    if !line.starts_with(b"}") {
                        continue;
                    }
                    // It may as well be an object that the server has logged, so only a sound reply counts.
                    let whole = std::mem::take(&mut indented);
                    let is_reply = |message: &Message| {
                        matches!(message, Message::Reply { id: Some(_), outcome: Ok(_) | Err(Fault::Error { .. }) })
                    };
                    heavy::run(whole.len(), || message::read(&whole, &Secrets::default()))
                        .into_iter()
                        .filter(is_reply)
                        .collect()
                }
                Line::Whole(line) if line.trim_ascii().is_empty() => continue,
                Line::Whole(line) => heavy::run(line.len(), || message::read(&line, &Secrets::default())),
                Line::TooLong(ends) => {
                    message::salvage(&String::from_utf8_lossy(&ends), Fault::TooLarge(MESSAGE_LIMIT))
                        .into_iter()
                        .collect()
                }
            };
            if messages.is_empty() && !std::mem::replace(&mut has_warned, true) {
                tracing::warn!(
                    server = self.server,
                    "an MCP server prints lines that are not JSON-RPC, which are skipped"
                );
            }
            for answer in messages.into_iter().filter_map(|message| self.exchange.receive(message, None)) {
                // Waiting here for a server that does not read would keep its replies from being read.
                if let Transport::Stdio(lines) = &self.transport {
                    _ = lines.try_send(answer.to_string());
                }
            }
        }
    }

    pub async fn notify(&self, method: &str, params: Value) -> Result<(), Fault> {
        self.exchange.note_notification_sent();
        self.tell(json!({ "jsonrpc": "2.0", "method": method, "params": params }).to_string()).await
    }

    /// Returns the result as JSON. Dropping the future cancels a call.
    pub async fn request(
        self: &Arc<Self>,
        Request { method, members, mut meta, headers, user, payer, patience }: Request,
    ) -> Result<String, Fault> {
        let Awaited { id, mut reply, mut questions } =
            self.exchange.open(user.clone(), method == "subscriptions/listen")?;
        let _cancellation = Cancellation(self, id, method == "tools/call");
        meta.extend(user.is_some().then(|| ("progressToken".into(), id.into())));
        let meta = (!meta.is_empty())
            .then(|| format!("{}\"_meta\":{}", if members.is_empty() { "" } else { "," }, Value::Object(meta)));
        let text = format!(
            r#"{{"jsonrpc":"2.0","id":{id},"method":"{method}","params":{{{members}{}}}}}"#,
            meta.unwrap_or_default()
        );
        drop(members);
        let mut replied = pin!(async {
            let sent = match &self.transport {
                Transport::Stdio(_) => self.tell(text).await,
                Transport::Http(http) => http.ask(id, text, headers, &self.exchange, &payer).await,
            };
            sent.inspect_err(|_| _ = self.exchange.forget(id))?;
            (&mut reply).await.unwrap_or(Err(Fault::Lost("the connection was closed".into())))
        });
        let mut deadline = Instant::now() + patience;
        loop {
            let (question, params) = tokio::select! {
                outcome = &mut replied => return outcome,
                () = tokio::time::sleep_until(deadline) => return Err(Fault::TimedOut),
                Some(question) = questions.recv() => question,
            };
            let asked = Instant::now();
            let answering = async {
                let answer = self
                    .ask_user(user.as_ref(), params)
                    .await
                    .map(|result| json!({ "jsonrpc": "2.0", "id": question, "result": result }));
                let answer = answer.unwrap_or_else(|| refusal(&question, "there is no user to ask"));
                _ = tokio::time::timeout(NOTICE_TIME, self.tell(answer.to_string())).await;
            };
            tokio::select! {
                outcome = &mut replied => return outcome,
                () = answering => deadline += asked.elapsed(),
            }
        }
    }

    /// `None` if there is nobody who can answer.
    pub async fn ask_user(&self, user: Option<&User>, request: Value) -> Option<Value> {
        let ((upstream_events, invocation), (answer, answered)) = (user?, oneshot::channel());
        upstream_events
            .send(UpstreamEvent::Question { invocation: *invocation, server: self.server.clone(), request, answer })
            .await
            .ok()?;
        answered.await.ok()
    }

    async fn tell(&self, text: String) -> Result<(), Fault> {
        match &self.transport {
            Transport::Stdio(lines) => {
                lines.send(text).await.map_err(|_| Fault::Lost("it has closed its input".into()))
            }
            Transport::Http(http) => http.tell(text).await,
        }
    }

    /// Keeps the stream open on which an HTTP server with a handshake announces changes. Returns if the server has
    /// forgotten the session.
    pub async fn listen(&self) {
        let Transport::Http(http) = &self.transport else { return pending().await };
        let (mut pauses, mut was_open) = (Backoff::default(), false);
        loop {
            let began = Instant::now();
            // A change may have been announced while no stream was open.
            let listened = http
                .listen(&self.exchange, || {
                    if std::mem::replace(&mut was_open, true) {
                        self.exchange.note_change()
                    }
                })
                .await;
            match listened {
                Err(Fault::SessionGone | Fault::Status { status: 400, .. }) if was_open => return,
                Err(Fault::SessionGone | Fault::Status { status: 400..409 | 501, .. }) => return pending().await,
                _ => pauses.wait(began).await,
            }
        }
    }
}

/// The pauses between attempts to keep a stream open.
#[derive(Default)]
pub struct Backoff(Duration);

impl Backoff {
    const LONGEST: Duration = Duration::from_secs(30);

    pub async fn wait(&mut self, attempt_began: Instant) {
        let earlier = if attempt_began.elapsed() > Self::LONGEST { Duration::ZERO } else { self.0 };
        self.0 = (2 * earlier).clamp(Duration::from_millis(100), Self::LONGEST);
        tokio::time::sleep(self.0).await;
    }
}
