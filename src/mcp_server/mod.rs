//! Code mode as an MCP server on standard input and output: the tools `exec` and `wait`, over one session.

mod results;
mod session;

use std::sync::Arc;

use rmcp::{
    ErrorData, RoleServer, ServerHandler, ServiceExt,
    model::{
        CallToolRequestParams, CallToolResponse, Implementation, JsonObject, ListToolsResult, PaginatedRequestParams,
        ServerCapabilities, ServerConfig, SubscriptionFilter, Tool,
    },
    service::{NotificationContext, RequestContext, SubscriptionContext},
    transport::async_rw::AsyncRwTransport,
};
use serde_json::{Value, json};

use self::session::{Command, Handle};
use crate::{
    caller::Caller,
    refusal::Refusal,
    session::Host,
    tools::{
        Catalog, Description, exec_input_schema,
        mcp::{ALL_SERVERS, Offer, Toolbox, well_formed},
    },
};

const WAIT: &str = "Returns the new output of a script that exec left running, and its result once it has ended.";

struct CodeMode {
    session: Handle,
    toolbox: Option<Toolbox>,
    description_tokens: Option<u64>,
}

/// Serves until the client closes its side.
pub async fn serve(host: Arc<Host>, description_tokens: Option<u64>) -> anyhow::Result<()> {
    Description::of(&Catalog::default(), description_tokens)?;
    let toolbox = host.mcp.toolbox(&Caller::default(), &[ALL_SERVERS.into()])?;
    let transport = AsyncRwTransport::new_server(well_formed(tokio::io::stdin()), tokio::io::stdout());
    let transport = transport.with_max_line_length(host.limits.session.message_bytes);
    let server = CodeMode { session: Handle::spawn(host, toolbox.clone()), toolbox, description_tokens };
    server.serve(transport).await?.waiting().await?;
    Ok(())
}

impl CodeMode {
    /// Each call gives the servers that are down another chance.
    async fn started(&self) -> Offer {
        Offer::of_started(self.toolbox.as_ref()).await
    }

    async fn describe_exec(&self) -> Result<String, Refusal> {
        Ok(Description::of(&*self.started().await.catalog(&Caller::default())?, self.description_tokens)?.text)
    }
}

impl ServerHandler for CodeMode {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().enable_tool_list_changed().build())
            .with_server_info(Implementation::new("cellhost", env!("CARGO_PKG_VERSION")))
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let description =
            self.describe_exec().await.map_err(|refusal| ErrorData::internal_error(refusal.to_string(), None))?;
        let wait = json!({
            "type": "object",
            "properties": {
                "cell_id": { "type": "string" },
                "terminate": { "type": "boolean", "description": "Stop the script instead" },
            },
            "required": ["cell_id"],
        });
        let tools = vec![
            Tool::new("exec", description, observed(exec_input_schema())),
            Tool::new("wait", WAIT, observed(wait)),
        ];
        Ok(ListToolsResult::with_all_items(tools))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let arguments = Value::Object(request.arguments.unwrap_or_default());
        let command = match &*request.name {
            "exec" => serde_json::from_value(arguments).map(Command::Exec),
            "wait" => serde_json::from_value(arguments).map(Command::Wait),
            other => {
                return Err(ErrorData::invalid_params(
                    format!("there is no tool {other:.100?}, only exec and wait"),
                    None,
                ));
            }
        };
        let result = match command {
            Ok(command) => self.session.carry_out(command, context.ct).await.map(results::of_outcome),
            Err(error) => Err(format!("the arguments are wrong: {error}")),
        };
        Ok(result.unwrap_or_else(results::of_problem).into())
    }

    async fn on_initialized(&self, context: NotificationContext<RoleServer>) {
        let mut offer = self.started().await;
        tokio::spawn(
            async move { while offer.changed().await && context.peer.notify_tool_list_changed().await.is_ok() {} },
        );
    }

    fn accepted_subscription_filter(&self, requested: &SubscriptionFilter) -> Option<SubscriptionFilter> {
        let mut accepted = SubscriptionFilter::default();
        accepted.tools_list_changed = requested.tools_list_changed;
        Some(accepted)
    }

    /// For clients without a handshake, who hear of changes only by subscribing.
    async fn listen(&self, context: SubscriptionContext) -> Result<(), ErrorData> {
        let mut offer = self.started().await;
        let announce =
            async { while offer.changed().await && context.sink().notify_tool_list_changed().await.is_ok() {} };
        tokio::select! {
            () = announce => context.cancelled().await,
            () = context.cancelled() => {}
        }
        Ok(())
    }
}

/// Adds the arguments that both tools have.
fn observed(mut schema: Value) -> JsonObject {
    let yield_time =
        format!("Return after this long if the script is still running (default {})", session::DEFAULT_YIELD_MS);
    schema["properties"]["yield_time_ms"] = json!({ "type": "integer", "description": yield_time });
    schema["properties"]["max_output_tokens"] = json!({ "type": "integer", "description": "Default 10000" });
    schema.as_object_mut().map(std::mem::take).unwrap_or_default()
}
