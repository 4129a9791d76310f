//! The MCP methods, for one client on either transport.

use std::{sync::Arc, time::Duration};

use cellhost_frames::{ScriptRules, text::quote};
use rmcp::{
    ErrorData, RoleServer, ServerHandler,
    model::{
        CallToolRequestParams, CallToolResponse, Implementation, ListToolsResult, PaginatedRequestParams,
        ServerCapabilities, ServerConfig, SubscriptionFilter,
    },
    service::{NotificationContext, RequestContext, SubscriptionContext},
};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    call::{Call, NOT_ASKED, QUESTION_KEY, can_ask},
    command::{self, Exec, Wait, WaitOptions},
    results,
    session::{Command, Handle, Idle, Script},
};
use crate::{
    admission::{Caller, Refusal, Slot},
    host::Host,
    ledger::SessionKey,
    telemetry::Parent,
    upstreams::{Credentials, SessionCatalog, Toolbox, config::ALL_SERVERS},
};

/// How long a new session waits for its servers. Clients give up on a server that takes much longer.
const STARTING_TIME: Duration = Duration::from_secs(4);

#[derive(Clone, Copy)]
pub struct FrontOptions {
    pub rules: ScriptRules,
    pub description_tokens: Option<u64>,
}

/// One client's store and scripts. Dropping it ends them.
pub struct McpClientSession {
    host: Arc<Host>,
    caller: Caller,
    options: FrontOptions,
    session: Handle,
    /// Until then, requests wait for servers that are starting.
    patient_until: Instant,
    /// Keeps the connections of the latest request from being closed as idle.
    toolbox: parking_lot::Mutex<Option<Toolbox>>,
    closed: DropGuard,
}

/// What an HTTP request brings besides its message.
#[derive(Clone, Default)]
pub struct RequestMeta {
    pub credentials: Credentials,
    pub parent: Parent,
    pub named_session: Option<Arc<SessionKey>>,
    /// The client has no session of MCP's, so its model names one in `exec`.
    pub takes_session: bool,
    /// The id of a session that the model does not know yet.
    pub new_session: Option<String>,
    /// Why the session that the model has named cannot be used.
    pub problem: Option<&'static str>,
}

pub struct Handler(pub Arc<McpClientSession>);

impl McpClientSession {
    pub fn open(host: Arc<Host>, caller: Caller, options: FrontOptions, slot: Slot) -> Arc<Self> {
        let (session, patient_until) =
            (Handle::spawn(host.clone(), caller.clone(), options.rules, slot), Instant::now() + STARTING_TIME);
        Arc::new(Self {
            host,
            caller,
            options,
            session,
            patient_until,
            toolbox: None.into(),
            closed: CancellationToken::new().drop_guard(),
        })
    }

    /// `None` while a script runs or a request waits for one.
    pub fn idle(&self) -> Option<Idle> {
        *self.session.idle.lock()
    }

    /// Whether a cell's id or a question's token may be one of this session's.
    pub fn has_issued(&self, id: &str) -> bool {
        id.starts_with(&self.session.prefix)
    }

    /// Cancelled once the session has ended and freed its slot.
    pub fn closed(&self) -> CancellationToken {
        self.closed.token().clone()
    }

    /// Each call retries the servers that are down.
    async fn toolbox(&self, credentials: &Credentials, until: Instant) -> Result<Option<Toolbox>, Refusal> {
        let toolbox = self.host.toolbox(&self.caller, credentials, &[ALL_SERVERS.into()])?;
        self.toolbox.lock().clone_from(&toolbox);
        if let Some(toolbox) = &toolbox {
            // A short wait is left for a list that is being renewed.
            _ = timeout_at(until.max(Instant::now() + STARTING_TIME / 16), toolbox.connect()).await;
        }
        Ok(toolbox)
    }

    /// The changes that come after the first list. It begins a little before that list is made, so that none is missed.
    async fn later_changes(&self, credentials: &Credentials) -> SessionCatalog {
        let toolbox = self.toolbox(credentials, self.patient_until - STARTING_TIME / 8).await;
        SessionCatalog::new(Arc::default(), toolbox.ok().flatten().as_ref())
    }

    async fn list(&self, meta: &RequestMeta) -> Result<ListToolsResult, Refusal> {
        let toolbox = self.toolbox(&meta.credentials, self.patient_until).await?;
        let catalog = SessionCatalog::new(Arc::default(), toolbox.as_ref()).catalog(&self.caller)?;
        let only_reads = !catalog.is_empty()
            && catalog.absent_servers().is_empty()
            && catalog.own_schemas().all(|schemas| schemas.marks.read_only);
        let remarks = Vec::from_iter(self.host.modules.remark().filter(|_| self.options.rules.catch_slips()));
        let description = self
            .host
            .describe(&self.caller, catalog, self.options.rules, self.options.description_tokens, remarks)
            .await?;
        Ok(ListToolsResult::with_all_items(command::tools(description.text, only_reads, meta.takes_session)))
    }

    async fn exec(&self, source: String, meta: RequestMeta, can_ask: bool) -> Result<Command, Refusal> {
        let RequestMeta { credentials, parent, named_session, .. } = meta;
        let give_up_at = Instant::now() + STARTING_TIME;
        let toolbox = self.toolbox(&credentials, self.patient_until).await?;
        if let Some(toolbox) = &toolbox {
            // After that the script is told that the server is still starting.
            _ = timeout_at(give_up_at, toolbox.connect_those_named_in(&source)).await;
        }
        let catalog = SessionCatalog::new(Arc::default(), toolbox.as_ref()).catalog(&self.caller)?;
        Ok(Command::Exec(Box::new(Script { source, toolbox, catalog, parent, named_session, can_ask })))
    }

    async fn call(
        &self,
        request: CallToolRequestParams,
        context: &RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, String> {
        let (arguments, ends_cell) = (Value::Object(request.arguments.unwrap_or_default()), request.name == "exec");
        let mut meta = request_meta(&context.extensions);
        if let Some(problem) = meta.problem {
            return Err(problem.into());
        }
        let new_session = meta.new_session.take();
        let wrong = |error: serde_json::Error| format!("the arguments are wrong: {error}");
        let wait_options = WaitOptions::deserialize(&arguments).map_err(wrong)?;
        let command = match request.request_state {
            // The script is waiting. It must not be started again.
            Some(token) => Command::Answer(
                token,
                request.input_responses.and_then(|mut answers| answers.remove(QUESTION_KEY)).ok_or(NOT_ASKED),
            ),
            None if ends_cell => {
                let Exec { source } = serde_json::from_value(arguments).map_err(wrong)?;
                self.exec(source, meta, can_ask(context)).await.map_err(|refusal| refusal.to_string())?
            }
            None => {
                let Wait { cell_id, terminate } = serde_json::from_value(arguments).map_err(wrong)?;
                let cell = cell_id.as_str().map_or_else(|| cell_id.to_string(), Into::into);
                if terminate == Some(true) { Command::Terminate(cell) } else { Command::Wait(cell) }
            }
        };
        let call = Call { session: &self.session, context, wait_options, ends_cell, progress_sent: 0 };
        let mut response = call.carry_out(command).await?;
        if let (CallToolResponse::Complete(result), Some(session)) = (&mut response, new_session) {
            results::add_session(result, &session);
        }
        Ok(response)
    }
}

fn request_meta(extensions: &rmcp::model::Extensions) -> RequestMeta {
    extensions
        .get::<hyper::http::request::Parts>()
        .and_then(|request| request.extensions.get())
        .cloned()
        .unwrap_or_default()
}

impl ServerHandler for Handler {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().enable_tool_list_changed().build())
            .with_server_info(Implementation::new("cellhost", env!("CARGO_PKG_VERSION")))
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        context: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        self.0
            .list(&request_meta(&context.extensions))
            .await
            .map_err(|refusal| ErrorData::internal_error(refusal.to_string(), None))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        if !matches!(&*request.name, "exec" | "wait") {
            return Err(ErrorData::invalid_params(
                format!("there is no tool {}, only exec and wait", quote(&request.name)),
                None,
            ));
        }
        Ok(self.0.call(request, &context).await.unwrap_or_else(|problem| results::of_problem(problem).into()))
    }

    async fn on_initialized(&self, context: NotificationContext<RoleServer>) {
        let mut offer = self.0.later_changes(&request_meta(&context.extensions).credentials).await;
        let announce =
            async move { while offer.changed().await && context.peer.notify_tool_list_changed().await.is_ok() {} };
        tokio::spawn(self.0.closed.token().clone().run_until_cancelled_owned(announce));
    }

    fn accepted_subscription_filter(&self, requested: &SubscriptionFilter) -> Option<SubscriptionFilter> {
        let mut accepted = SubscriptionFilter::default();
        accepted.tools_list_changed = requested.tools_list_changed;
        Some(accepted)
    }

    /// For clients without a handshake, who hear of changes only by subscribing.
    async fn listen(&self, context: SubscriptionContext) -> Result<(), ErrorData> {
        let mut offer = self.0.later_changes(&request_meta(&context.request_context().extensions).credentials).await;
        let announce =
            async { while offer.changed().await && context.sink().notify_tool_list_changed().await.is_ok() {} };
        tokio::select! {
            () = announce => context.cancelled().await,
            () = context.cancelled() => {}
        }
        Ok(())
    }
}
