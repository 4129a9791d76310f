//! One caller's instance of an MCP server. It is started when it is needed, and again if it has died or its
//! connection has been closed for want of use.

use std::{
    collections::HashSet,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use cellhost_frames::{CallError, CallResult, Delivery, Limit};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::{sync::watch, time::timeout};
use tracing::{info, warn};

use super::{
    Lifetime,
    call::call_tool,
    connection::{Connection, Target},
    message::Fault,
    result,
    tool_list::ToolList,
};
use crate::{
    plumbing::{clock::sleep_until, heavy, loose_json::Members},
    upstreams::{
        config::{Kind, UpstreamsConfig},
        connections::{Connections, Pooled},
        oauth::{Login, Site},
        upstream::{ConnectionId, Listed, Unavailable, Upstream, UpstreamCall},
        view::View,
        web::Web,
    },
};

/// The least time between a failed start and the next.
const RETRY_AFTER: Duration = Duration::from_secs(1);
const RETRY_WAIT: Duration = Duration::from_millis(200);
const MOST_WARNINGS: usize = 32;
const INVALID_REQUEST: i64 = -32600;

pub struct Peer {
    view: View,
    config: Arc<UpstreamsConfig>,
    connections: Arc<Connections>,
    lifetime: Lifetime,
    /// For a server on the web. It outlasts connections, so that they share a token.
    login: Option<Arc<Login>>,
    prefers_handshake: AtomicBool,
    tools: ToolList,
    state: watch::Sender<State>,
    warned: Mutex<HashSet<String>>,
    /// Whether the latest connection could hold state. The loss of any other costs a script nothing, and is not counted.
    was_stateful: AtomicBool,
    latest_connection: Mutex<ConnectionId>,
    this: Weak<Self>,
}

enum State {
    Down,
    /// After a failure, with the time until which even a request that does not need the server waits for it.
    Starting {
        retry: Option<Instant>,
    },
    Up(Pooled<Connection>),
    Failed(Instant, Unavailable),
}

impl Peer {
    pub(in crate::upstreams) fn new(
        view: View,
        config: Arc<UpstreamsConfig>,
        connections: Arc<Connections>,
        lifetime: Lifetime,
    ) -> Arc<Self> {
        let login = match &view.spec.kind {
            Kind::Http(url, access) => {
                let site = Site::of_mcp_server(url, access.oauth.clone());
                Some(Login::new(&view.server, site, &config.login_folder, &view.caller))
            }
            _ => None,
        };
        Arc::new_cyclic(|this| Self {
            tools: ToolList::new(&view),
            prefers_handshake: view.spec.prefers_handshake.into(),
            view,
            config,
            connections,
            lifetime,
            login,
            state: watch::Sender::new(State::Down),
            warned: Mutex::default(),
            was_stateful: false.into(),
            latest_connection: Mutex::new(ConnectionId { upstream: uuid::Uuid::new_v4(), number: 0 }),
            this: this.clone(),
        })
    }

    /// After a failed start, it waits for the new attempt only if `is_needed`, because the server may hang at every start.
    async fn connection(&self, is_needed: bool) -> Result<Arc<Connection>, Unavailable> {
        if let Some(name) = self.view.missing_credential() {
            return Err(Unavailable::for_want_of(name));
        }
        loop {
            self.start_unless_up();
            let mut state = self.state.subscribe();
            let patience =
                if let State::Starting { retry } = *state.borrow() { retry.filter(|_| !is_needed) } else { None };
            let settled = tokio::select! {
                biased;
                settled = state.wait_for(|state| !matches!(state, State::Starting { .. })) => settled,
                () = sleep_until(patience) => return Err(Unavailable::default()),
            };
            match settled.as_deref() {
                // Another's new connection may have taken its place this very moment.
                Ok(State::Up(pooled)) => {
                    if let Some(connection) = pooled.get() {
                        return Ok(connection);
                    }
                }
                Ok(State::Failed(_, failure)) => return Err(failure.clone()),
                _ => return Err(Unavailable::default()),
            }
        }
    }

    /// The start runs in its own task, so that a slow start continues after the request that triggered it has ended.
    fn start_unless_up(&self) {
        let must_start = self.state.send_if_modified(|state| {
            let is_retry = match state {
                State::Up(pooled) if pooled.get().is_some_and(|connection| connection.is_usable()) => return false,
                State::Failed(at, _) if at.elapsed() < RETRY_AFTER => return false,
                State::Starting { .. } => return false,
                State::Failed(..) => true,
                State::Up(_) | State::Down => false,
            };
            *state = State::Starting { retry: is_retry.then(|| Instant::now() + RETRY_WAIT) };
            true
        });
        if let Some(peer) = self.this.upgrade().filter(|_| must_start) {
            tokio::spawn(async move { drop(peer.state.send_replace(peer.start().await)) });
        }
    }

    async fn start(&self) -> State {
        let server = &self.view.server;
        let started = self.in_time(async {
            let reservation = self.connections.reserve(&self.view, Instant::now()).await?;
            let connection =
                Connection::open(server, &self.target()?, &self.lifetime, self.config.relays_questions).await?;
            self.list_tools(&connection).await.map(|()| (Arc::new(connection), reservation))
        });
        match self.lifetime.stopping.run_until_cancelled(started).await {
            Some(Ok((connection, reservation))) => {
                info!(server, "connected to an MCP server");
                let keeping = keep_list_fresh(
                    self.this.clone(),
                    Arc::downgrade(&connection),
                    connection.link.exchange.changes.subscribe(),
                );
                tokio::spawn(connection.retired.clone().run_until_cancelled_owned(keeping));
                if self.was_stateful.swap(!connection.is_stateless(), Relaxed) {
                    self.latest_connection.lock().number += 1;
                }
                State::Up(reservation.fill(&connection))
            }
            Some(Err(failure)) => {
                warn!(server, "cannot connect to an MCP server: {}", failure.cause);
                self.tools.note_failure(server, &failure);
                State::Failed(Instant::now(), failure)
            }
            None => State::Failed(Instant::now(), Unavailable::with_advice("the host is shutting down".into())),
        }
    }

    fn target(&self) -> Result<Target<'_>, Unavailable> {
        match &self.view.spec.kind {
            Kind::Stdio(program) => Ok(Target::Program(program)),
            Kind::Http(url, _) => {
                let web = Arc::new(Web::new(url, self.view.filled()?, self.login.clone()));
                Ok(Target::Web { web, url, prefers_handshake: self.prefers_handshake.load(Relaxed) })
            }
            Kind::Api(..) => Err(Unavailable::because("it is not an MCP server")),
        }
    }

    async fn in_time<T>(&self, work: impl Future<Output = Result<T, Unavailable>>) -> Result<T, Unavailable> {
        let time = self.config.start_time(&self.view.spec);
        timeout(time, work)
            .await
            .map_err(|_| Unavailable::because(format!("it did not answer within {}", Limit::McpStart(time))))?
    }

    async fn list_tools(&self, connection: &Connection) -> Result<(), Unavailable> {
        self.tools.fetch(connection, &self.view, |oddity| self.warn_once(oddity)).await
    }

    /// Whether the connection has been closed for want of use, and has left a list that still holds.
    fn rests(&self) -> bool {
        let is_closed = matches!(&*self.state.borrow(), State::Up(pooled) if pooled.get().is_none());
        is_closed && self.tools.freshness().holds_without_connection()
    }

    async fn send(&self, call: UpstreamCall<'_>) -> Result<String, Fault> {
        let (server, mut is_first) = (&self.view.server, true);
        loop {
            let connection = self.connection(true).await.map_err(Fault::NotSent)?;
            if let State::Up(pooled) = &*self.state.borrow() {
                pooled.note_call(!connection.is_stateless());
            }
            let tools = self.tools.listed.borrow().all.clone();
            let schemas = tools
                .iter()
                .find(|listed| connection.is_modern && listed.tool.name == call.tool)
                .and_then(|listed| listed.schemas.as_ref());
            let mut result = call_tool(
                &connection,
                call,
                schemas.map_or("", |schemas| &schemas.input),
                self.config.call_time(&self.view.spec),
            )
            .await;
            // Python's SDK answers so when a tool asks its question in the older way. The tool has begun, so the call
            // is not sent again.
            if let Err(Fault::Error { code: Some(INVALID_REQUEST), message, .. }) = &mut result
                && connection.is_stateless()
                && call.user.is_some()
                && !self.prefers_handshake.swap(true, Relaxed)
            {
                *message += " The next call tries MCP's older revision, in which this may work.";
                self.warn_once("a tool needs MCP's older revision; give the server's entry handshake = true".into());
                connection.retired.cancel();
            }
            match &result {
                // If the call changed the server's tools, the cell that follows this one should find them.
                Ok(_) => self.tools.catch_up(&connection).await,
                Err(Fault::Error { .. } | Fault::TimedOut) => {}
                Err(fault) => self.warn_once(format!("a call failed: {}", Unavailable::from(fault.clone()).cause)),
            }
            let was_turned_away = matches!(result, Err(Fault::SessionGone | Fault::ConnectionGone));
            let needs_new_connection = match &result {
                // A stdio server that is too busy to read, or a login that is missing, is no reason to start anew.
                Err(Fault::NotSent(failure)) => failure.advice.is_none(),
                Err(Fault::Lost(_) | Fault::Status { status: 400 | 404, .. }) => true,
                _ => was_turned_away,
            };
            if needs_new_connection {
                info!(server, "the next call opens a new connection to an MCP server");
                connection.retired.cancel();
            }
            if !(was_turned_away && std::mem::take(&mut is_first)) {
                return result;
            }
        }
    }

    fn warn_once(&self, oddity: String) {
        let mut warned = self.warned.lock();
        if warned.len() < MOST_WARNINGS && !warned.contains(&oddity) {
            warn!(server = self.view.server, "{oddity}");
            warned.insert(oddity);
        }
    }
}

/// However many changes are announced during a listing, only one more listing follows.
async fn keep_list_fresh(
    peer: Weak<Peer>,
    connection: Weak<Connection>,
    mut changes: watch::Receiver<u64>,
) -> Option<()> {
    loop {
        let freshness = peer.upgrade()?.tools.freshness();
        freshness.end(&mut changes).await?;
        let (peer, connection) =
            peer.upgrade().zip(connection.upgrade().filter(|connection| connection.is_usable()))?;
        if let Err(failure) = peer.in_time(peer.list_tools(&connection)).await {
            peer.warn_once(format!("cannot list its tools again: {}", failure.cause));
        }
        drop((peer, connection));
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

impl Upstream for Peer {
    fn view(&self) -> &View {
        &self.view
    }

    fn connect(&self, is_needed: bool) -> BoxFuture<'_, Result<(), Unavailable>> {
        Box::pin(async move {
            if !is_needed && self.rests() {
                return Ok(());
            }
            let connection = self.connection(is_needed).await?;
            self.refresh();
            self.tools.catch_up(&connection).await;
            Ok(())
        })
    }

    fn refresh(&self) {
        if self.rests() {
            return;
        }
        let connection = match &*self.state.borrow() {
            State::Up(pooled) => pooled.get().filter(|connection| !connection.retired.is_cancelled()),
            State::Failed(..) => None,
            State::Down | State::Starting { .. } => return,
        };
        match connection {
            Some(connection) => self.tools.note_use(&connection),
            None => self.start_unless_up(),
        }
    }

    fn listed(&self) -> watch::Receiver<Arc<Listed>> {
        self.tools.listed.subscribe()
    }

    fn connection_id(&self) -> Option<ConnectionId> {
        Some(*self.latest_connection.lock())
    }

    fn call<'a>(&'a self, call: UpstreamCall<'a>) -> BoxFuture<'a, CallResult> {
        Box::pin(async move {
            if call.input.is_some_and(|json| !json.trim_start().starts_with(['{', 'n'])) {
                return CallError::new(Delivery::NotSent, "an MCP tool takes one object as its input").into();
            }
            let mended = self.send(call).await.and_then(|json| {
                let mended = heavy::run(json.len(), || Members::parse(&json).as_ref().map(result::mend));
                mended.ok_or(Fault::Damaged("its result is not an object"))
            });
            match mended {
                Ok((json, oddity)) => {
                    oddity.into_iter().for_each(|oddity| self.warn_once(oddity.into()));
                    CallResult::McpJson(json)
                }
                Err(fault) => {
                    result::of_fault(self.name(), fault, Limit::McpCall(self.config.call_time(&self.view.spec))).into()
                }
            }
        })
    }
}
