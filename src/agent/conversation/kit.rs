//! What a conversation needs in order to serve the tool calls of its turns.

use std::{collections::HashMap, sync::Arc};

use cellhost_sandbox::{Charge, Held};
use serde_json::Value;
use tracing::warn;

use super::task::ConversationTask;
use crate::{
    admission::Refusal,
    agent::{
        error::AgentError,
        hosted::HostedTools,
        policy::ConversationSettings,
        request::TurnRequest,
        script_host,
        script_tools::ScriptTools,
        thread_config::load_params,
        tools::{ToolName, Tools},
    },
    upstreams::{SessionCatalog, Toolbox},
};

/// Each request that starts a turn renews it. A turn that Codex begins by itself uses the latest.
#[derive(Clone, Default)]
pub struct Kit {
    /// Holds the request's credentials. It also keeps the servers running between turns.
    pub toolbox: Option<Toolbox>,
    pub hosted: Arc<HostedTools>,
    pub can_approve: bool,
    /// Codex runs its scripts on this host.
    pub runs_scripts_here: bool,
    /// The input schemas of the caller's own tools.
    pub schemas: Arc<Held<HashMap<ToolName, String>>>,
    /// The fingerprint of the tools that `schemas` describes.
    schemas_of: String,
}

impl Kit {
    pub fn script_tools(&self) -> ScriptTools {
        let credentials = self.toolbox.iter().flat_map(Toolbox::credentials).collect();
        ScriptTools { schemas: self.schemas.clone(), hosted: self.hosted.clone(), credentials }
    }
}

impl ConversationTask {
    /// Starts the servers that the settings name.
    pub(super) async fn pack_kit(
        &mut self,
        settings: &ConversationSettings,
        request: &TurnRequest,
    ) -> Result<Kit, AgentError> {
        let names = Vec::from_iter(settings.mcp_servers.iter().cloned());
        let old = Kit { runs_scripts_here: self.runs_scripts_here().await?, ..self.kit.clone() };
        if names.is_empty() {
            return Ok(Kit { toolbox: None, hosted: Arc::default(), can_approve: request.can_approve, ..old });
        }
        let (toolbox, _) = self.agent.host.connect_upstreams(&self.caller, &request.credentials, &names).await?;
        let catalog = SessionCatalog::new(Default::default(), toolbox.as_ref()).catalog(&self.caller)?;
        let is_known = Arc::ptr_eq(&catalog, &old.hosted.catalog);
        let hosted = if is_known { old.hosted.clone() } else { Arc::new(HostedTools::new(catalog)) };
        Ok(Kit { toolbox, hosted, can_approve: request.can_approve, ..old })
    }

    async fn runs_scripts_here(&self) -> Result<bool, AgentError> {
        if !self.agent.link.is_attached || self.ticket.as_ref().is_some_and(|ticket| ticket.owner.has_cells_here()) {
            return Ok(true);
        }
        let codex = self.connection()?;
        let probe = async || {
            let params = load_params(&codex, &self.agent.config, &self.caller, &Default::default()).await?;
            Ok::<_, AgentError>(script_host::probe(&codex, &self.agent.cell_owners, params).await?)
        };
        codex.runs_scripts_here.get_or_try_init(probe).await.copied()
    }

    /// Takes the schemas from the request or, if it leaves the tools out, from the thread's history.
    pub(super) async fn add_schemas(&mut self, kit: &mut Kit, request: &TurnRequest) -> Result<(), AgentError> {
        let (agent, caller, codex, thread) =
            (self.agent.clone(), self.caller.clone(), self.connection()?, self.thread()?);
        if kit.schemas_of == thread.tools_fingerprint {
            return Ok(());
        }
        let schemas = match &request.tools {
            Some(tools) => tools.schemas(),
            None if thread.tools_fingerprint == Tools::default().fingerprint() => HashMap::new(),
            None => match agent.disk(&codex, &caller).read_start(&thread.id).await.and_then(|start| start.tools()) {
                Ok(tools) => tools.without(&thread.hosted.namespaces).schemas(),
                Err(error) => {
                    warn!(
                        "a turn's calls go unchecked, since its request has no tools and theirs cannot be read: {error}"
                    );
                    return Ok(());
                }
            },
        };
        let bytes = schemas.iter().map(|((namespace, name), schema)| namespace.len() + name.len() + schema.len()).sum();
        (kit.schemas, kit.schemas_of) =
            (Arc::new(caller.memory().hold(schemas, bytes)), thread.tools_fingerprint.clone());
        Ok(())
    }

    /// All of a thread's `dynamicTools`, and the charge for the memory of the hosted ones.
    pub(super) fn declare(&self, own: &Tools, kit: &Kit) -> Result<(Vec<Value>, Charge), Refusal> {
        if let Some(name) = kit.hosted.mark.namespaces.iter().find(|name| own.has_namespace(name)) {
            let problem = format_args!("has the namespace {name:?}, which belongs to one of settings.mcp_servers");
            return Err(Refusal::invalid("tools", problem));
        }
        let (hosted, charge) = kit.hosted.declare(&self.agent.host, &self.caller)?;
        let mut tools: Vec<_> = own.0.iter().cloned().chain(hosted).collect();
        script_host::describe_results(&mut tools, kit.runs_scripts_here);
        Ok((tools, charge))
    }
}
