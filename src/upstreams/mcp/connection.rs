//! One connection to an MCP server, in whichever revision of the protocol it speaks.

use std::{sync::Arc, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use hyper::header::{HeaderName, HeaderValue};
use serde_json::{Value, json};
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};
use url::Url;

use super::{
    Lifetime,
    exchange::Exchange,
    http::Http,
    link::{Backoff, Link, Request, Transport},
    message::Fault,
    process::Process,
};
use crate::{
    plumbing::loose_json::Members,
    upstreams::{config::Program, upstream::Unavailable, web::Web},
};

const WITH_HANDSHAKE: &str = "2025-11-25";
const WITHOUT_HANDSHAKE: &str = "2026-07-28";
const FAREWELL_TIME: Duration = Duration::from_secs(1);
const INSTRUCTION_BYTES: usize = 64 << 10;

pub enum Target<'a> {
    Program(&'a Program),
    Web(Arc<Web>, &'a Url),
}

/// Dropping it ends the server's process or session.
pub struct Connection {
    pub link: Arc<Link>,
    pub is_modern: bool,
    pub instructions: String,
    pub declares_tools: bool,
    /// Cancelled when new requests need a new connection. Those that are open may still get their replies.
    pub retired: CancellationToken,
    capabilities: Value,
    closed: DropGuard,
    process: Option<Process>,
}

impl Connection {
    pub async fn open(
        server: &str,
        target: &Target<'_>,
        lifetime: &Lifetime,
        relays_questions: bool,
    ) -> Result<Self, Unavailable> {
        // The handshake comes first, because some servers that expect it hang or exit on any other first message.
        let mut old = Self::start(server, target, lifetime, relays_questions)?;
        let refusal = match old.shake_hands().await {
            Ok(()) => return Ok(old),
            Err(refusal @ (Fault::Error { .. } | Fault::Status { .. })) => refusal,
            Err(fault) => {
                let mut failure = Unavailable::from(fault);
                if let Some(process) = &old.process {
                    failure.cause += &format!("; its standard error ends {:?}", process.last_words().await);
                }
                return Err(failure);
            }
        };
        drop(old);
        let mut new = Self::start(server, target, lifetime, relays_questions)?;
        new.discover().await.map_err(|_| refusal)?;
        Ok(new)
    }

    fn start(
        server: &str,
        target: &Target<'_>,
        lifetime: &Lifetime,
        relays_questions: bool,
    ) -> Result<Self, Unavailable> {
        let closed = lifetime.stopping.child_token();
        let (link, process) = match target {
            Target::Program(program) => {
                let (process, output, input) =
                    Process::spawn(program, lifetime).map_err(|error| Unavailable::because(format!("{error:#}")))?;
                (Link::over_pipes(server, output, input, &closed), Some(process))
            }
            Target::Web(web, url) => {
                let transport = Transport::Http(Http::new(web.clone(), Url::clone(url)));
                let link = Arc::new(Link { server: server.into(), exchange: Exchange::default(), transport });
                lifetime.farewells.spawn(end_session(link.clone(), closed.clone()));
                (link, None)
            }
        };
        let capabilities = if relays_questions { json!({ "elicitation": { "form": {} } }) } else { json!({}) };
        let (retired, instructions) = (closed.child_token(), String::new());
        Ok(Self {
            link,
            is_modern: false,
            instructions,
            declares_tools: false,
            retired,
            capabilities,
            closed: closed.drop_guard(),
            process,
        })
    }

    pub fn is_usable(&self) -> bool {
        !self.retired.is_cancelled() && !self.link.exchange.is_closed()
    }

    /// A request with what the server's revision asks of each one.
    pub fn request(&self, method: &'static str, params: &Value) -> Request {
        let mut request = Request::new(method, params);
        if self.is_modern {
            let about = [
                ("protocolVersion", WITHOUT_HANDSHAKE.into()),
                ("clientInfo", client_info()),
                ("clientCapabilities", self.capabilities.clone()),
            ];
            request.meta.extend(about.map(|(key, value)| (format!("io.modelcontextprotocol/{key}"), value)));
            request.headers.extend(
                header("mcp-method", method)
                    .into_iter()
                    .chain(params["name"].as_str().and_then(|name| header("mcp-name", name))),
            );
        }
        request
    }

    async fn shake_hands(&mut self) -> Result<(), Fault> {
        let params = json!({ "protocolVersion": WITH_HANDSHAKE, "capabilities": self.capabilities, "clientInfo": client_info() });
        let result = self.link.request(Request::new("initialize", &params)).await?;
        let version = self.learn(&result).get::<String>("protocolVersion");
        self.set_version(version.as_deref().unwrap_or(WITH_HANDSHAKE));
        // A server that turns this down may still work, and otherwise fails the next request.
        _ = self.link.notify("notifications/initialized", json!({})).await;
        let (link, retired) = (self.link.clone(), self.retired.clone());
        tokio::spawn(self.closed.token().clone().run_until_cancelled_owned(async move {
            link.listen().await;
            retired.cancel();
        }));
        Ok(())
    }

    async fn discover(&mut self) -> Result<(), Fault> {
        self.is_modern = true;
        self.set_version(WITHOUT_HANDSHAKE);
        let result = self.link.request(self.request("server/discover", &json!({}))).await?;
        self.learn(&result);
        let subscription =
            self.request("subscriptions/listen", &json!({ "notifications": { "toolsListChanged": true } }));
        tokio::spawn(self.closed.token().clone().run_until_cancelled_owned(subscribe(self.link.clone(), subscription)));
        Ok(())
    }

    fn learn<'a>(&mut self, result: &'a str) -> Members<'a> {
        let about = Members::parse(result).unwrap_or_default();
        self.instructions =
            cellhost_frames::text::abridge(about.get("instructions").unwrap_or_default(), INSTRUCTION_BYTES, "…");
        self.declares_tools = about.object("capabilities").is_none_or(|offered| offered.raw("tools").is_some());
        about
    }

    fn set_version(&self, version: &str) {
        if let Transport::Http(http) = &self.link.transport {
            http.set_version(version);
        }
    }
}

fn client_info() -> Value {
    json!({ "name": "cellhost", "version": env!("CARGO_PKG_VERSION") })
}

/// MCP sends a value in base64 if a header could not hold it as it is.
pub fn header(name: &str, value: &str) -> Option<(HeaderName, HeaderValue)> {
    let is_plain = value.bytes().all(|byte| (b' '..=b'~').contains(&byte))
        && value.trim() == value
        && !value.starts_with("=?base64?");
    let value = if is_plain { value.into() } else { format!("=?base64?{}?=", STANDARD.encode(value)) };
    name.parse().ok().zip(value.parse().ok())
}

/// A server without a handshake announces changes only to a subscriber.
async fn subscribe(link: Arc<Link>, request: Request) {
    let mut pauses = Backoff::default();
    while !link.exchange.is_closed() {
        let began = Instant::now();
        if let Err(Fault::Error { code: Some(-32601), .. }) = link.request(request.clone()).await {
            return;
        }
        pauses.wait(began).await;
        // A change may have been announced while there was no subscription.
        link.exchange.note_change();
    }
}

async fn end_session(link: Arc<Link>, closed: CancellationToken) {
    closed.cancelled().await;
    link.exchange.close(Fault::Lost("the connection was closed".into()));
    if let Transport::Http(http) = &link.transport {
        _ = tokio::time::timeout(FAREWELL_TIME, http.end_session()).await;
    }
}
