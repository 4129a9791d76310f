//! Makes sure that Codex has a conversation's thread loaded, with its latest history and the settings of a turn.

use std::{collections::HashMap, sync::Arc};

use serde_json::json;
use tracing::warn;

use super::{
    admission::Plan,
    opener::{Opener, stored_tools},
};
use crate::{
    agent::{
        conversation::Conversation,
        error::AgentError,
        hosted::HostedTools,
        policy::{ConversationSettings, Feature},
        record::Record,
        request::TurnRequest,
        script_host,
        thread::{LoadedThread, Seat, TurnTools},
        thread_config::{check_instructions, load_params},
        tools::Tools,
        workspace,
    },
    app_server::{CodexHome, Connection},
    rollout::Disk,
    upstreams::SessionCatalog,
};

pub struct Loader<'a> {
    pub conversation: &'a Conversation,
    pub disk: Disk,
    pub settings: &'a ConversationSettings,
    /// `None` for a compaction.
    pub request: Option<&'a TurnRequest>,
}

impl Loader<'_> {
    /// Returns whether the thread was loaded already.
    pub async fn load(&self, seat: &mut Seat, plan: &Plan) -> Result<bool, AgentError> {
        let Conversation { agent, store, caller, key } = self.conversation;
        check_instructions(self.codex(), &agent.config, agent.link.is_attached).await?;
        let mut tools = self.connect_tools(seat.thread.as_ref()).await?;
        let stored = plan.stored.as_ref().map(|(record, _)| record);
        let has_new_servers = self.request.is_some() && stored.is_some_and(|record| record.hosted != tools.hosted.mark);
        let is_current = |thread: &LoadedThread| {
            let is_same = |(record, revision): &(Record, i64)| {
                thread.record.thread == record.thread && thread.revision == Some(*revision)
            };
            plan.stored.as_ref().is_some_and(is_same) && !thread.codex().is_broken()
        };
        let is_warm = !plan.is_change && !has_new_servers && seat.thread.as_ref().is_some_and(is_current);
        if !is_warm {
            let slot = match seat.thread.take() {
                Some(old) => (old.unload().await, old.slot).1,
                None => agent.seats.make_room().await?,
            };
            let folder_claim = self.claim_folder()?;
            let params = load_params(self.codex(), &agent.config, caller, self.settings).await?;
            let opener = Opener {
                conversation: self.conversation,
                disk: &self.disk,
                settings: self.settings,
                params,
                tools: &tools,
                given: self.request.and_then(|request| request.tools.as_ref()),
            };
            let (record, subscription, file) = match stored {
                None => opener.create().await?,
                Some(record) => opener.open(record, plan.is_change, has_new_servers).await?,
            };
            let thread = seat.thread.insert(LoadedThread {
                is_passing: file.is_some() && store.is_remote(),
                lacks_goal: !agent.link.is_attached || stored.is_some_and(|stored| stored.thread != record.thread),
                record,
                revision: None,
                subscription,
                file,
                tools: TurnTools::default(),
                ticket: agent.cell_owners.enrol(caller, key.session(), !agent.link.is_attached),
                folder_claim,
                past_turns: Default::default(),
                usage_total: stored.is_none().then(Default::default),
                slot,
            });
            // A turn that cellhost starts names its own folder, but one that Codex starts for a goal has the thread's.
            if let Some(cwd) = self.settings.cwd.as_ref().filter(|_| self.settings.features.contains(&Feature::Goals)) {
                thread.call("thread/settings/update", json!({ "cwd": cwd.to_string_lossy() })).await?;
            }
        }
        let thread = seat.thread.as_mut().ok_or(AgentError::Unavailable)?;
        if is_warm {
            thread.folder_claim = self.claim_folder()?;
        }
        self.add_schemas(&mut tools, &thread.record.tools, stored).await;
        let model = self.settings.model.clone().or(thread.record.settings.model.take());
        (thread.record.settings, thread.tools) = (ConversationSettings { model, ..self.settings.clone() }, tools);
        Ok(is_warm)
    }

    /// Starts the servers that the settings name.
    async fn connect_tools(&self, loaded: Option<&LoadedThread>) -> Result<TurnTools, AgentError> {
        let Conversation { agent, caller, .. } = self.conversation;
        let old = loaded.map(|thread| thread.tools.clone()).unwrap_or_default();
        let Some(request) = self.request else { return Ok(old) };
        let has_cells_here =
            !agent.link.is_attached || loaded.is_some_and(|thread| thread.ticket.owner.has_cells_here());
        let runs_scripts_here = has_cells_here || self.probe().await?;
        let read_only = request.tools.as_ref().map(|tools| Arc::new(tools.read_only.clone())).unwrap_or_default();
        let old = TurnTools { runs_scripts_here, can_approve: request.can_approve, read_only, ..old };
        let names = Vec::from_iter(self.settings.mcp_servers.iter().cloned());
        if names.is_empty() {
            return Ok(TurnTools { toolbox: None, hosted: Arc::default(), ..old });
        }
        let (toolbox, _) = agent.host.connect_upstreams(caller, &request.credentials, &names).await?;
        let catalog = SessionCatalog::new(Default::default(), toolbox.as_ref()).catalog(caller)?;
        let is_known = Arc::ptr_eq(&catalog, &old.hosted.catalog);
        let hosted = if is_known { old.hosted.clone() } else { Arc::new(HostedTools::new(catalog)) };
        Ok(TurnTools { toolbox, hosted, ..old })
    }

    async fn probe(&self) -> Result<bool, AgentError> {
        let Conversation { agent, caller, .. } = self.conversation;
        let probe = async || {
            let params = load_params(self.codex(), &agent.config, caller, &Default::default()).await?;
            Ok::<_, AgentError>(script_host::probe(self.codex(), &agent.cell_owners, params).await?)
        };
        self.codex().runs_scripts_here.get_or_try_init(probe).await.copied()
    }

    /// Takes the schemas from the request or, if it leaves the tools out, from the thread's history.
    async fn add_schemas(&self, tools: &mut TurnTools, fingerprint: &str, stored: Option<&Record>) {
        let Some(request) = self.request.filter(|_| tools.schemas_of != fingerprint) else { return };
        let schemas = match (&request.tools, stored) {
            (Some(tools), _) => tools.schemas(),
            (None, Some(record)) if fingerprint != Tools::default().fingerprint() => {
                match stored_tools(self.conversation, record).await {
                    Ok(tools) => tools.schemas(),
                    Err(error) => {
                        return warn!(
                            "a turn's calls go unchecked, since its request has no tools and theirs cannot be read: {error}"
                        );
                    }
                }
            }
            (None, _) => HashMap::new(),
        };
        let bytes = schemas.iter().map(|((namespace, name), schema)| namespace.len() + name.len() + schema.len()).sum();
        (tools.schemas, tools.schemas_of) =
            (Arc::new(self.conversation.caller.memory().hold(schemas, bytes)), fingerprint.into());
    }

    fn claim_folder(&self) -> Result<Option<Arc<workspace::Claim>>, AgentError> {
        // The claim comes first, so that no shell can change the folder between the check and its use.
        let claim = self.conversation.agent.folder_claims.take(self.settings)?;
        workspace::check_writable(self.settings, self.codex().home().map(CodexHome::folder)).map(|()| claim)
    }

    fn codex(&self) -> &Connection {
        &self.disk.codex
    }
}
