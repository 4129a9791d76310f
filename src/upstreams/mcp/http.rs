//! The streamable HTTP transport.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use cellhost_frames::text::abridge;
use cellhost_sandbox::{Allowance, Charge};
use hyper::{
    HeaderMap,
    header::{ACCEPT, CONTENT_TYPE, HeaderValue},
};
use parking_lot::Mutex;
use reqwest::{Method, Response};
use tokio::sync::Semaphore;
use url::Url;

use super::{
    events::{Events, Position},
    exchange::Exchange,
    lines::admit_message,
    message::{self, Fault, Message, WITHOUT_HANDSHAKE},
};
use crate::{
    plumbing::{
        clock::FOREVER,
        heavy,
        http_client::{BodyError, is_event_stream, read_body, read_small_body},
    },
    upstreams::{
        call_timer::CallTimer,
        secrets::Secrets,
        upstream::Unavailable,
        web::{Web, WebError, WebReply},
    },
};

const SESSION: &str = "mcp-session-id";
const VERSION: &str = "mcp-protocol-version";
const EVENT_STREAM: &str = "text/event-stream";
const CONCURRENT_CALLS: usize = 64;
const REFUSAL_BYTES: usize = 64 << 10;
const QUOTED_BYTES: usize = 500;
/// How long to wait before an interrupted stream is taken up again, unless the server says.
const RECONNECT: Duration = Duration::from_millis(500);

pub struct Http {
    web: Arc<Web>,
    url: Url,
    /// The session's id and the protocol's version, once they are known.
    headers: Mutex<HeaderMap>,
    turns: Semaphore,
}

/// Who gets the messages of one response, and is charged for each while it arrives.
struct Recipient<'a> {
    exchange: &'a Exchange,
    request: Option<u64>,
    charge: Charge,
}

impl<'a> Recipient<'a> {
    fn new(exchange: &'a Exchange, request: Option<u64>, payer: &Allowance) -> Self {
        Self { exchange, request, charge: payer.charge(0) }
    }
}

impl Http {
    pub fn new(web: Arc<Web>, url: Url) -> Self {
        Self { web, url, headers: Mutex::default(), turns: Semaphore::new(CONCURRENT_CALLS) }
    }

    pub fn set_version(&self, version: &str) {
        if let Ok(version) = version.parse() {
            self.headers.lock().insert(VERSION, version);
        }
    }

    pub fn is_modern(&self) -> bool {
        self.headers.lock().get(VERSION).is_some_and(|version| version == WITHOUT_HANDSHAKE)
    }

    /// Sends a message that needs no reply.
    pub async fn tell(&self, body: String) -> Result<(), Fault> {
        self.send(Method::POST, body.into(), HeaderMap::new(), &CallTimer::new(FOREVER)).await.map(drop)
    }

    /// Sends a request, and hands all that comes back to the exchange. It fails unless that includes a reply.
    pub async fn ask(
        &self,
        id: u64,
        body: String,
        headers: HeaderMap,
        exchange: &Exchange,
        payer: &Allowance,
        timer: &CallTimer,
    ) -> Result<(), Fault> {
        let (_turn, to) = (self.turns.acquire().await, Recipient::new(exchange, Some(id), payer));
        let (mut response, mut secrets) = self.send(Method::POST, body.into(), headers, timer).await?;
        if let Some(session) = response.headers().get(SESSION) {
            self.headers.lock().entry(SESSION).or_insert(session.clone());
        }
        if !is_event_stream(response.headers()) {
            let body =
                read_body(response, |bytes| admit_message(&to.charge, bytes)).await.map_err(|error| match error {
                    BodyError::TooLarge(limit) => Fault::TooLarge(limit),
                    BodyError::Broken(cause) => Fault::Lost(cause),
                })?;
            let has_reply = self.deliver(&body, &secrets, &to).await;
            return if has_reply {
                Ok(())
            } else {
                Err(Fault::Damaged("its answer is empty, or is not a JSON-RPC reply"))
            };
        }
        let mut position = Position::default();
        loop {
            let read = self.read_events(response, &secrets, &to, &mut position).await;
            // A server that numbers its events may end the stream early, and expects to be asked for the rest.
            match read {
                Ok(true) | Err(Fault::TooLarge(_)) => return read.map(drop),
                _ if position.last_event.is_none() => {
                    return read.and(Err(Fault::Damaged("it ended its answer without a reply")));
                }
                _ => tokio::time::sleep(position.retry.unwrap_or(RECONNECT).max(RECONNECT / 10)).await,
            }
            // Whatever fails now, the request itself has been sent.
            (response, secrets) =
                self.open_stream(&position).await.map_err(|_| Fault::Lost("its answer broke off".into()))?;
        }
    }

    /// Reads the messages that belong to no request, until the server ends the stream. `opened` is called first.
    pub async fn listen(
        &self,
        exchange: &Exchange,
        position: &mut Position,
        opened: impl FnOnce(),
    ) -> Result<(), Fault> {
        let (response, secrets) = self.open_stream(position).await?;
        opened();
        self.read_events(response, &secrets, &Recipient::new(exchange, None, &Allowance::default()), position)
            .await
            .map(drop)
    }

    pub async fn end_session(&self) {
        if self.headers.lock().contains_key(SESSION) {
            // The server ends an idle session by itself in the end.
            _ = self.send(Method::DELETE, Bytes::new(), HeaderMap::new(), &CallTimer::new(FOREVER)).await;
        }
    }

    async fn open_stream(&self, position: &Position) -> Result<(Response, Secrets), Fault> {
        let mut headers = HeaderMap::from_iter([(ACCEPT, HeaderValue::from_static(EVENT_STREAM))]);
        position.last_event.clone().map(|event| headers.insert("last-event-id", event));
        let opened = self.send(Method::GET, Bytes::new(), headers, &CallTimer::new(FOREVER)).await?;
        if is_event_stream(opened.0.headers()) { Ok(opened) } else { Err(Fault::Status { status: 405, words: None }) }
    }

    async fn send(
        &self,
        method: Method,
        body: Bytes,
        own_headers: HeaderMap,
        timer: &CallTimer,
    ) -> Result<(Response, Secrets), Fault> {
        let mut headers = self.headers.lock().clone();
        let has_session = headers.contains_key(SESSION);
        headers.insert(ACCEPT, HeaderValue::from_static("application/json, text/event-stream"));
        headers
            .extend((method == Method::POST).then_some((CONTENT_TYPE, HeaderValue::from_static("application/json"))));
        headers.extend(own_headers);
        let sent =
            self.web.send(&method, &self.url, timer, |request| request.headers(headers.clone()).body(body.clone()));
        let WebReply { response, secrets, advice } = sent.await.map_err(|error| match error {
            WebError::NotSent(failure) => Fault::NotSent(failure),
            WebError::Broken(cause) => Fault::Lost(cause),
        })?;
        if let Some(advice) = advice {
            return Err(Fault::NotSent(Unavailable::with_advice(advice)));
        }
        let status = match response.status().as_u16() {
            200..300 => return Ok((response, secrets)),
            404 if has_session => return Err(Fault::SessionGone),
            status => status,
        };
        let is_stream = is_event_stream(response.headers());
        let body =
            if is_stream { Vec::new() } else { read_small_body(response, REFUSAL_BYTES).await.unwrap_or_default() };
        let words = match message::read(&body, &secrets).pop() {
            Some(Message::Reply { id: Some(_), outcome: Err(error @ Fault::Error { .. }) })
                if !has_session && status < 500 =>
            {
                return Err(error);
            }
            Some(Message::Reply { outcome: Err(Fault::Error { message, .. }), .. }) => message,
            _ => secrets.hide(String::from_utf8_lossy(&body).trim()).into(),
        };
        Err(Fault::Status {
            status, words: Some(abridge(words, QUOTED_BYTES, "…")).filter(|words| !words.is_empty())
        })
    }

    /// Reads until the recipient's request has its reply, or the stream ends. Says whether it has.
    async fn read_events(
        &self,
        response: Response,
        secrets: &Secrets,
        to: &Recipient<'_>,
        position: &mut Position,
    ) -> Result<bool, Fault> {
        let mut events = Events::new(response, position, &to.charge);
        while let Some(data) = events.next().await? {
            if self.deliver(&data, secrets, to).await && to.request.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Says whether there was a reply among the messages.
    async fn deliver(&self, bytes: &[u8], secrets: &Secrets, to: &Recipient<'_>) -> bool {
        let mut has_reply = false;
        for message in heavy::run(bytes.len(), || message::read(bytes, secrets)) {
            has_reply |= matches!(message, Message::Reply { .. });
            if let Some(answer) = to.exchange.receive(message, to.request) {
                // If this fails, so will the request that the server is working on.
                _ = self.tell(answer.to_string()).await;
            }
        }
        to.charge.set(0);
        has_reply
    }
}
