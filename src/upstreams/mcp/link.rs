//! Sends requests on either transport, and waits for their replies.

use std::{future::pending, pin::pin, sync::Arc, time::Duration};

use cellhost_sandbox::Allowance;
use hyper::HeaderMap;
use serde_json::{Value, json};
use tokio::{sync::oneshot, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{
    events::Position,
    exchange::{Awaited, Exchange, User, refusal},
    http::Http,
    message::Fault,
    process::Pipes,
    stdio::{Input, read_output},
};
use crate::{
    plumbing::clock::FOREVER,
    upstreams::{call_timer::CallTimer, upstream::UpstreamEvent},
};

const NOTICE_TIME: Duration = Duration::from_secs(5);
/// How long the replies that a server wrote before it exited have to be read.
const LAST_REPLIES_TIME: Duration = Duration::from_millis(100);
pub const SUBSCRIPTION: &str = "subscriptions/listen";

pub enum Transport {
    Stdio(Input),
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
    /// Charged for the reply while it arrives.
    pub payer: Allowance,
    /// The time in the host's own queues does not count, nor the time that a user takes to answer a question.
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

/// Forgets a request, and tells the server if nobody waits for a call that it has been sent.
struct Cancellation<'a> {
    link: &'a Arc<Link>,
    id: u64,
    /// `None` if the request is no call.
    timer: Option<&'a CallTimer>,
}

impl Drop for Cancellation<'_> {
    fn drop(&mut self) {
        if !self.link.exchange.forget(self.id) || !self.timer.is_some_and(CallTimer::has_started) {
            return;
        }
        let notice = self.link.notification("notifications/cancelled", json!({ "requestId": self.id }));
        match &self.link.transport {
            Transport::Stdio(input) => input.post(notice),
            // Without a handshake, to close the response is to cancel.
            Transport::Http(http) if http.is_modern() => {}
            Transport::Http(_) => {
                let link = self.link.clone();
                tokio::spawn(async move { link.tell(notice).await });
            }
        }
    }
}

impl Link {
    /// The server's standard input is closed when `closed` is cancelled.
    pub fn over_pipes(server: &str, Pipes { input, output, exit }: Pipes, closed: &CancellationToken) -> Arc<Self> {
        let input = Input::new(input, closed);
        let transport = Transport::Stdio(input.clone());
        let link = Arc::new(Self { server: server.into(), exchange: Exchange::default(), transport });
        let (reader, closed) = (link.clone(), closed.clone());
        tokio::spawn(async move {
            let death = async {
                // A launcher such as setsid exits at once, and leaves its pipes to the server.
                if exit.wait().await && !reader.exchange.has_received() {
                    pending::<()>().await;
                }
                tokio::time::sleep(LAST_REPLIES_TIME).await;
            };
            tokio::select! {
                biased;
                () = closed.cancelled() => {}
                () = read_output(&reader.server, output, &reader.exchange, &input) => {}
                () = death => {}
            }
            reader.exchange.close(Fault::Lost("it has exited".into()));
        });
        link
    }

    pub async fn notify(&self, method: &str, params: Value) {
        self.tell(self.notification(method, params)).await;
    }

    fn notification(&self, method: &str, params: Value) -> String {
        self.exchange.note_notification_sent();
        json!({ "jsonrpc": "2.0", "method": method, "params": params }).to_string()
    }

    /// Returns the result as JSON. Dropping the future cancels a call.
    pub async fn request(
        self: &Arc<Self>,
        Request { method, members, mut meta, headers, user, payer, patience }: Request,
    ) -> Result<String, Fault> {
        let Awaited { id, reply, mut questions } = self.exchange.open(user.clone(), payer.clone())?;
        let timer = CallTimer::new(patience);
        let _cancellation = Cancellation { link: self, id, timer: (method == "tools/call").then_some(&timer) };
        meta.extend(user.is_some().then(|| ("progressToken".into(), id.into())));
        let meta = (!meta.is_empty())
            .then(|| format!("{}\"_meta\":{}", if members.is_empty() { "" } else { "," }, Value::Object(meta)));
        let text = format!(
            r#"{{"jsonrpc":"2.0","id":{id},"method":"{method}","params":{{{members}{}}}}}"#,
            meta.unwrap_or_default()
        );
        drop(members);
        let sending = async {
            match &self.transport {
                Transport::Stdio(input) => {
                    input.write(text, patience).await?;
                    timer.start();
                    if method != SUBSCRIPTION {
                        self.exchange.note_written(id);
                    }
                    Ok(())
                }
                Transport::Http(http) => http.ask(id, text, headers, &self.exchange, &payer, &timer).await,
            }
        };
        let mut replied = pin!(async {
            tokio::select! {
                biased;
                outcome = reply => match outcome {
                    Ok(outcome) if timer.has_started() => outcome,
                    _ => Err(Fault::ConnectionGone),
                },
                Err(fault) = sending => {
                    self.exchange.forget(id);
                    Err(fault)
                }
            }
        });
        loop {
            let (question, params) = tokio::select! {
                biased;
                outcome = &mut replied => return outcome,
                () = timer.run_out() => return Err(Fault::TimedOut),
                Some(question) = questions.recv() => question,
            };
            let asked = Instant::now();
            let answering = async {
                let answer = self
                    .ask_user(user.as_ref(), params)
                    .await
                    .map(|result| json!({ "jsonrpc": "2.0", "id": question, "result": result }));
                self.tell(answer.unwrap_or_else(|| refusal(&question, "there is no user to ask")).to_string()).await;
            };
            tokio::select! {
                outcome = &mut replied => return outcome,
                () = answering => timer.extend(asked.elapsed()),
            }
        }
    }

    /// `None` if there is nobody who can answer.
    pub async fn ask_user(&self, user: Option<&User>, request: Value) -> Option<Value> {
        let ((upstream_events, invocation), (answer, answered)) = (user?, oneshot::channel());
        let fields = request["requestedSchema"]["properties"].clone();
        upstream_events
            .send(UpstreamEvent::Question { invocation: *invocation, server: self.server.clone(), request, answer })
            .await
            .ok()?;
        answered.await.ok().map(|answer| with_defaults(answer, &fields))
    }

    /// Sends a message that needs no reply. If that fails, so will a request.
    async fn tell(&self, text: String) {
        match &self.transport {
            Transport::Stdio(input) => _ = input.write(text, NOTICE_TIME).await,
            Transport::Http(http) => _ = tokio::time::timeout(NOTICE_TIME, http.tell(text)).await,
        }
    }

    /// Keeps the stream open on which an HTTP server with a handshake announces changes. Returns if the server has
    /// forgotten the session.
    pub async fn listen(&self) {
        let Transport::Http(http) = &self.transport else { return pending().await };
        let (mut pauses, mut was_open) = (Backoff::default(), false);
        let mut position = Position::default();
        loop {
            let began = Instant::now();
            // A change may have been announced while no stream was open.
            let listened = http
                .listen(&self.exchange, &mut position, || {
                    if std::mem::replace(&mut was_open, true) {
                        self.exchange.note_change()
                    }
                })
                .await;
            match listened {
                // A server may have forgotten the event, and still know the session.
                Err(Fault::Status { status: 400..=499, .. }) if position.last_event.take().is_some() => {}
                Err(Fault::SessionGone | Fault::Status { status: 400, .. }) if was_open => return,
                Err(Fault::SessionGone | Fault::Status { status: 400..409 | 501, .. }) => return pending().await,
                _ => _ = tokio::join!(pauses.wait(began), tokio::time::sleep(position.retry.unwrap_or_default())),
            }
        }
    }
}

/// A field of an accepted form that the user has left out gets its default.
fn with_defaults(mut answer: Value, fields: &Value) -> Value {
    if answer["action"] == "accept" && (answer["content"].is_object() || answer["content"].is_null()) {
        for (name, field) in fields.as_object().into_iter().flatten() {
            if answer["content"][name].is_null() && !field["default"].is_null() {
                answer["content"][name] = field["default"].clone();
            }
        }
    }
    answer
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
