//! One MCP server as one caller has it: started when it is needed, and again when it has died.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use anyhow::anyhow;
use rmcp::{
    ServiceError,
    model::{CallToolRequestParams, JsonObject, MetaObject, RequestMetaObject},
};
use tokio::{
    sync::{Mutex, watch},
    time::timeout,
};
use tracing::{info, warn};
use uuid::Uuid;

use super::{
    Grant, Lifetime, Spec, Timeouts,
    connection::{Connection, refusal_of_one_request},
};
use crate::{
    limits::{Limit, MAX_ID_BYTES},
    quota::Slot,
    sandbox::frame::Schemas,
    tools::{Definition, Tool, ToolKind},
};

/// How long a failure to start stands before the next attempt.
const RETRY_AFTER: Duration = Duration::from_secs(1);
const RELISTING_WAIT: Duration = Duration::from_millis(500);
/// In a call's `_meta`, for a server that can tell a repeated call by it.
const INVOCATION_KEY: &str = "cellhost/invocationId";

pub struct Peer {
    pub name: String,
    /// Those that the caller may use, as they were last listed.
    pub tools: watch::Sender<Arc<[Definition]>>,
    spec: Arc<Spec>,
    grants: Vec<Grant>,
    timeouts: Timeouts,
    lifetime: Lifetime,
    link: watch::Sender<Link>,
    is_stale: AtomicBool,
    /// Held while the tools are listed again.
    relisting: Mutex<()>,
    last_used: parking_lot::Mutex<Instant>,
    this: Weak<Self>,
    _slot: Slot,
}

enum Link {
    Down,
    Starting { is_retry: bool },
    Up(Arc<Connection>),
    Failed(Instant),
}

/// The cause is in the log. It may name the operator's paths, URLs and keys, so callers do not get it.
pub struct Unavailable;

impl Peer {
    pub(super) fn new(
        name: &str,
        spec: Arc<Spec>,
        grants: Vec<Grant>,
        timeouts: Timeouts,
        lifetime: Lifetime,
        slot: Slot,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            name: name.into(),
            tools: watch::Sender::new(Arc::new([])),
            spec,
            grants,
            timeouts,
            lifetime,
            link: watch::Sender::new(Link::Down),
            is_stale: false.into(),
            relisting: Mutex::new(()),
            last_used: Instant::now().into(),
            this: this.clone(),
            _slot: slot,
        })
    }

    pub fn touch(&self) {
        *self.last_used.lock() = Instant::now();
    }

    pub fn last_used(&self) -> Instant {
        *self.last_used.lock()
    }

    pub fn allows(&self, tool: &str) -> bool {
        self.grants.iter().any(|grant| grant.covers(&self.name, tool))
    }

    /// Unless the server is needed, a new attempt after a failure is not waited for: it may hang each time.
    pub async fn connect(&self, is_needed: bool) -> Result<Arc<Connection>, Unavailable> {
        self.start_unless_up();
        let is_settled = |link: &Link| !matches!(link, Link::Starting { is_retry } if is_needed || !is_retry);
        match self.link.subscribe().wait_for(is_settled).await.as_deref() {
            Ok(Link::Up(connection)) => Ok(connection.clone()),
            _ => Err(Unavailable),
        }
    }

    pub fn retry_if_failed(&self) {
        if matches!(*self.link.borrow(), Link::Failed(_)) {
            self.start_unless_up();
        }
    }

    /// In a task of its own, a slow start outlasts the request that asked for it.
    fn start_unless_up(&self) {
        let must_start = self.link.send_if_modified(|link| {
            let is_retry = match link {
                Link::Up(connection) if !connection.service.is_transport_closed() => return false,
                Link::Failed(at) if at.elapsed() < RETRY_AFTER => return false,
                Link::Starting { .. } => return false,
                Link::Failed(_) => true,
                Link::Up(_) | Link::Down => false,
            };
            *link = Link::Starting { is_retry };
            true
        });
        if let Some(peer) = self.this.upgrade().filter(|_| must_start) {
            tokio::spawn(async move { drop(peer.link.send_replace(peer.start().await)) });
        }
    }

    async fn start(&self) -> Link {
        let started = self.in_time(async {
            let connection = Connection::open(&self.spec, &self.lifetime, self.this.clone()).await?;
            self.list_tools(&connection).await.map(|()| Arc::new(connection))
        });
        match self.lifetime.stopping.run_until_cancelled(started).await {
            Some(Ok(connection)) => {
                info!(server = self.name, "connected to an MCP server");
                return Link::Up(connection);
            }
            Some(Err(error)) => {
                warn!(server = self.name, "cannot connect to an MCP server: {}", self.without_url(&error))
            }
            None => {}
        }
        Link::Failed(Instant::now())
    }

    /// Returns the result as JSON. Dropping the future tells the server to cancel the call.
    pub async fn call(&self, tool: &str, input: Option<&str>, invocation: Uuid) -> Result<String, String> {
        let server = &self.name;
        let mut request = CallToolRequestParams::new(tool.to_owned());
        let arguments = input.map(serde_json::from_str::<Option<JsonObject>>).transpose();
        request.arguments =
            Some(arguments.map_err(|_| "an MCP tool takes one object as its input")?.flatten().unwrap_or_default());
        let meta = JsonObject::from_iter([(INVOCATION_KEY.into(), invocation.to_string().into())]);
        request.meta = Some(RequestMetaObject(MetaObject(meta)));

        let connection =
            self.connect(true).await.map_err(|Unavailable| format!("the MCP server {server} is not available"))?;
        let limit = Limit::Time("MCP call", self.timeouts.call);
        let answer = timeout(self.timeouts.call, connection.service.call_tool(request)).await;
        let answer = answer.map_err(|_| format!("the call was cancelled: {server} did not answer within {limit}"))?;
        let mut result = answer.map_err(|error| self.explain(error, &connection))?;
        // If the call changed the server's tools, the cell that follows this one should find them.
        tokio::task::yield_now().await;
        drop(timeout(RELISTING_WAIT, self.relisting.lock()).await);
        result.result_type = None;
        serde_json::to_string(&result).map_err(|error| error.to_string())
    }

    /// However many notices come meanwhile, one listing runs and at most one waits.
    pub async fn tools_changed(&self) {
        if self.is_stale.swap(true, SeqCst) {
            return;
        }
        let _turn = self.relisting.lock().await;
        self.is_stale.store(false, SeqCst);
        let Ok(connection) = self.connect(true).await else { return };
        if let Err(error) = self.in_time(self.list_tools(&connection)).await {
            warn!(server = self.name, "cannot list an MCP server's tools again: {}", self.without_url(&error));
        }
    }

    /// What the script is told of a call that got no answer. It is not sent again: it may have been carried out.
    fn explain(&self, error: ServiceError, connection: &Arc<Connection>) -> String {
        let server = &self.name;
        match error {
            ServiceError::McpError(error) => format!("MCP error {}: {}", error.code.0, error.message),
            ServiceError::TransportSend(error) if let Some(refusal) = refusal_of_one_request(&error) => {
                warn!(server, "an MCP server refused a call: {refusal}");
                format!("the MCP server {server} refused the call: {refusal}")
            }
            ServiceError::TransportClosed | ServiceError::TransportSend(_) => {
                let is_current = |link: &Link| matches!(link, Link::Up(current) if Arc::ptr_eq(current, connection));
                if self.link.send_if_modified(|link| is_current(link).then(|| *link = Link::Down).is_some()) {
                    warn!(server, "lost the connection to an MCP server: {}", self.without_url(&error.into()));
                }
                format!("the connection to the MCP server {server} was lost; the call may have had its effect")
            }
            ServiceError::ResponseTooLarge { max_line_length } => {
                format!("the result is larger than {}", Limit::Bytes("MCP message", max_line_length))
            }
            error => format!("the MCP server {server} gave no usable result: {error}"),
        }
    }

    async fn in_time<T>(&self, work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
        let limit = Limit::Time("MCP start", self.timeouts.start);
        timeout(self.timeouts.start, work).await.map_err(|_| anyhow!("it did not answer within {limit}"))?
    }

    async fn list_tools(&self, connection: &Connection) -> anyhow::Result<()> {
        let listed = connection.list_tools().await?.into_iter();
        let usable = listed.filter(|tool| (1..=MAX_ID_BYTES).contains(&tool.name.len()) && self.allows(&tool.name));
        let json = |schema: &JsonObject| serde_json::to_string(schema).unwrap_or_default();
        let definitions = usable.map(|listed| {
            let (input, output) =
                (json(&listed.input_schema), listed.output_schema.as_deref().map(json).unwrap_or_default());
            let tool = Tool {
                name: listed.name.into(),
                namespace: Some(self.name.clone()),
                kind: ToolKind::Function,
                is_mcp: true,
            };
            let description = listed.description.map(Into::into).or(listed.title).unwrap_or_default();
            Definition::new(tool, description, Schemas { input, output, takes_text: false, gives_mcp_result: true })
        });
        let tools: Arc<[_]> = definitions.collect();
        self.tools.send_if_modified(|known| std::mem::replace(known, tools.clone()) != tools);
        Ok(())
    }

    /// A URL can hold a key.
    fn without_url(&self, error: &anyhow::Error) -> String {
        let text = format!("{error:#}");
        if let Spec::Http { url, .. } = &*self.spec { text.replace(url.as_str(), "its URL") } else { text }
    }
}
