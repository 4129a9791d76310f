//! One connection to an MCP server, in whichever revision of the protocol it speaks.

use std::{sync::Arc, time::Duration};

use serde_json::{Value, json};
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};
use url::Url;

use super::{
    Lifetime,
    exchange::Exchange,
    headers::header,
    http::Http,
    link::{Backoff, Link, Request, SUBSCRIPTION, Transport},
    message::{Fault, WITH_HANDSHAKE, WITHOUT_HANDSHAKE},
    process::Process,
};
use crate::{
    plumbing::{clock::FOREVER, loose_json::Members},
    upstreams::{config::Program, upstream::Unavailable, web::Web},
};

const UNSUPPORTED_VERSION: i64 = -32022;
/// How long an HTTP server has to say that it needs no handshake, before it gets one.
const DISCOVERY_TIME: Duration = Duration::from_secs(5);
const FAREWELL_TIME: Duration = Duration::from_secs(1);
const INSTRUCTION_BYTES: usize = 64 << 10;

pub enum Target<'a> {
    Program(&'a Program),
    Web { web: Arc<Web>, url: &'a Url, prefers_handshake: bool },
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
        // On stdio the handshake comes first, because some servers that expect it hang or exit on any other message.
        if let Target::Web { prefers_handshake: false, .. } = target {
            let mut new = Self::start(server, target, lifetime, relays_questions)?;
            match new.discover(DISCOVERY_TIME).await {
                Ok(about) if lists_modern_revision(&about, "supportedVersions") => return Ok(new.adopt(&about)),
                // A server that wants a login for this may still shake hands without one.
                Err(Fault::NotSent(failure)) if failure.advice.is_none() => return Err(failure),
                _ => {}
            }
        }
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
        let about = new.discover(FOREVER).await.map_err(|fault| match fault {
            // A login that is missing tells more than a refused handshake.
            Fault::NotSent(_) => fault,
            _ => refusal,
        })?;
        Ok(new.adopt(&about))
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
                let (process, pipes) =
                    Process::spawn(program, lifetime).map_err(|error| Unavailable::because(format!("{error:#}")))?;
                (Link::over_pipes(server, pipes, &closed), Some(process))
            }
            Target::Web { web, url, .. } => {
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

    /// Whether a request is all that the server gets: it has no process here, and no session.
    pub fn is_stateless(&self) -> bool {
        self.is_modern && self.process.is_none()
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
        let params = json!({
            "protocolVersion": WITH_HANDSHAKE,
            "capabilities": self.capabilities,
            "clientInfo": client_info(),
        });
        let result = self.link.request(Request::new("initialize", &params)).await?;
        let version = self.learn(&result).get::<String>("protocolVersion");
        self.set_version(version.as_deref().unwrap_or(WITH_HANDSHAKE));
        // A server that turns this down may still work, and otherwise fails the next request.
        self.link.notify("notifications/initialized", json!({})).await;
        let (link, retired) = (self.link.clone(), self.retired.clone());
        tokio::spawn(self.closed.token().clone().run_until_cancelled_owned(async move {
            link.listen().await;
            retired.cancel();
        }));
        Ok(())
    }

    /// Returns what the server says of itself.
    async fn discover(&mut self, patience: Duration) -> Result<String, Fault> {
        self.is_modern = true;
        self.set_version(WITHOUT_HANDSHAKE);
        let request = Request { patience, ..self.request("server/discover", &json!({})) };
        match self.link.request(request.clone()).await {
            // Behind a load balancer, another replica may answer the second time.
            Err(Fault::Error { code: Some(UNSUPPORTED_VERSION), data: Some(data), .. })
                if lists_modern_revision(&data, "supported") =>
            {
                self.link.request(request).await
            }
            answer => answer,
        }
    }

    /// Goes on without a handshake, with the server that `discover` has found.
    fn adopt(mut self, about: &str) -> Self {
        let announces_changes = self
            .learn(about)
            .object("capabilities")
            .is_none_or(|offered| offered.object("tools").is_some_and(|tools| tools.get("listChanged") == Some(true)));
        if announces_changes {
            let wanted = json!({ "notifications": { "toolsListChanged": true } });
            let subscribing = subscribe(self.link.clone(), self.request(SUBSCRIPTION, &wanted));
            tokio::spawn(self.closed.token().clone().run_until_cancelled_owned(subscribing));
        }
        self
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

fn lists_modern_revision(json: &str, key: &str) -> bool {
    let listed = Members::parse(json).and_then(|members| members.get::<Vec<String>>(key));
    listed.is_some_and(|revisions| revisions.iter().any(|revision| revision == WITHOUT_HANDSHAKE))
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
