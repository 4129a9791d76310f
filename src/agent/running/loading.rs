//! Makes sure that Codex has a conversation's thread loaded, with its latest history and the settings of a turn.

use std::{collections::HashMap, sync::Arc};

use cellhost_sandbox::Charge;
use serde_json::{Value, json};
use tracing::warn;

use super::admission::Plan;
use crate::{
    admission::Refusal,
    agent::{
        codex::{self, Loaded},
        conversation::{Conversation, Extent},
        error::{AgentError, explain_tools},
        hosted::HostedTools,
        policy::{ConversationSettings, Feature},
        record::Record,
        request::TurnRequest,
        rollout::{Disk, Edits, HistoryFile, path_in_home},
        script_host,
        thread::{LoadedThread, Seat, Subscription, TurnTools, history, resume},
        thread_config::{check_instructions, load_params},
        tools::Tools,
        workspace,
    },
    app_server::{CodexHome, Connection},
    ledger::turns::Thread,
    upstreams::SessionCatalog,
};

const THREAD_NAME: &str = "cellhost";

/// A thread that Codex has just loaded.
type Opened = (Record, Subscription, Option<HistoryFile>);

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
            let (record, subscription, file) = match stored {
                None => self.create(&tools).await?,
                Some(record) => self.open(record, &tools, plan.is_change, has_new_servers).await?,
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
            if let Some(cwd) = self.settings.cwd.as_ref().filter(|_| self.has_goals()) {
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

    async fn open(
        &self,
        record: &Record,
        tools: &TurnTools,
        is_change: bool,
        has_new_servers: bool,
    ) -> Result<Opened, AgentError> {
        if self.disk.is_remote {
            let patience = self.conversation.agent.config.times.interrupt_grace;
            history::stop_running(self.codex(), &record.thread.id, patience).await?;
        }
        if is_change || has_new_servers {
            match self.change(record, tools).await {
                // The lists of the host's servers are not the caller's doing. So a conversation follows them without
                // being asked, and goes on with its old list if it cannot.
                Err(error) if !is_change => warn!("a conversation keeps an earlier list of the host's tools: {error}"),
                changed => return changed,
            }
        }
        match self.restore(record).await {
            // Another host with the same home has the thread loaded, and may be in no state to give it up.
            Err(AgentError::Rpc(error)) if error.is_locked() && !self.disk.is_remote => {
                self.replace(record, record.clone(), &Edits::None).await
            }
            restored => restored,
        }
    }

    async fn create(&self, tools: &TurnTools) -> Result<Opened, AgentError> {
        let (is_kept, none) = (self.conversation.key.is_kept(), Tools::default());
        let own = self.request.and_then(|request| request.tools.as_ref()).unwrap_or(&none);
        let (declared, _charge) = self.declare(own, tools)?;
        let Loaded { thread, model } = self.start(declared, is_kept).await?;
        let subscription = Subscription::new(self.disk.codex.clone(), &thread.id);
        if is_kept {
            // Codex writes a thread's file only once the thread has a name or a turn.
            codex::call(self.codex(), &thread.id, "thread/name/set", json!({ "name": THREAD_NAME })).await?;
        }
        let thread = Thread { id: thread.id, path: thread.path.as_deref().map(path_in_home).unwrap_or_default() };
        let (file, hosted) = (self.disk.follow(&thread, 0).filter(|_| is_kept), tools.hosted.mark.clone());
        let settings = ConversationSettings { model, ..self.settings.clone() };
        Ok((
            Record { thread, settings, tools: own.fingerprint().into(), hosted, ..Record::default() },
            subscription,
            file,
        ))
    }

    /// Brings this host's file up to date, and loads it.
    async fn restore(&self, record: &Record) -> Result<Opened, AgentError> {
        let (Conversation { store, key, .. }, thread) = (self.conversation, &record.thread);
        let params = self.params().await?;
        if self.disk.follow(thread, 0).is_none() {
            return Ok((record.clone(), resume(&self.disk.codex, record, params).await?, None));
        }
        let mut saved = self.disk.catch_up(store, key, thread).await?;
        if self.has_goals() {
            // Codex would pursue the goal that it last knew, at once. The turn sets the present one.
            _ = codex::call(self.codex(), &thread.id, "thread/goal/clear", json!({})).await;
        }
        let subscription = match resume(&self.disk.codex, record, params.clone()).await {
            // Codex looks for the file where it once was, as in a home that has been moved.
            Err(error) if error.says("no rollout found") && saved > 0 => {
                self.disk.delete(thread).await?;
                saved = self.disk.catch_up(store, key, thread).await?;
                resume(&self.disk.codex, record, params).await?
            }
            resumed => resumed?,
        };
        Ok((record.clone(), subscription, self.disk.follow(thread, saved)))
    }

    /// Codex cannot give a thread other tools or instructions, so a copy of the thread gets them.
    async fn change(&self, old: &Record, tools: &TurnTools) -> Result<Opened, AgentError> {
        let given = self.request.and_then(|request| request.tools.as_ref());
        let kept = if given.is_none() { self.stored_tools(old).await? } else { Tools::default() };
        let (declared, _charge) = self.declare(given.unwrap_or(&kept), tools)?;
        // Codex checks tools only when it starts a thread.
        let trial = self.start(declared.clone(), false).await?.thread;
        codex::call(self.codex(), &trial.id, "thread/unsubscribe", json!({})).await?;
        let fingerprint = given.map_or(&*old.tools, Tools::fingerprint).into();
        let new = Record { tools: fingerprint, hosted: tools.hosted.mark.clone(), ..old.clone() };
        self.replace(old, new, &Edits::Change { tools: &declared, folder: workspace::loading_folder(self.settings) })
            .await
    }

    /// Loads a copy of the thread. It takes the place of the original when the turn is first saved.
    async fn replace(&self, old: &Record, mut new: Record, edits: &Edits<'_>) -> Result<Opened, AgentError> {
        let copy = self.conversation.rollout(&old.thread, Extent::Whole).await?.copy(edits)?;
        new.thread = copy.thread.clone();
        self.conversation.store.note_copy(&self.conversation.key, &new.thread).await?;
        let load = async {
            self.disk.write(&new.thread, &copy.text).await?;
            let subscription = resume(&self.disk.codex, &new, self.params().await?).await?;
            let newest = history::newest(self.codex(), &new.thread.id, "notLoaded").await?;
            if newest.as_ref().map(codex::TurnInfo::id) != copy.last_turn.as_deref() {
                return Err(AgentError::History("was copied, and Codex did not find the same turns in the copy"));
            }
            Ok(subscription)
        };
        match load.await {
            Ok(subscription) => Ok((new.clone(), subscription, self.disk.follow(&new.thread, 0))),
            Err(error) => self.disk.delete(&new.thread).await.and(Err(error)),
        }
    }

    async fn start(&self, tools: Vec<Value>, is_kept: bool) -> Result<Loaded, AgentError> {
        let mut params = self.params().await?;
        params["ephemeral"] = (!is_kept).into();
        params["dynamicTools"] = tools.into();
        params["serviceName"] = "cellhost".into();
        self.codex().request("thread/start", params).await.map_err(explain_tools)
    }

    /// Starts the servers that the settings name.
    async fn connect_tools(&self, loaded: Option<&LoadedThread>) -> Result<TurnTools, AgentError> {
        let Conversation { agent, caller, .. } = self.conversation;
        let old = loaded.map(|thread| thread.tools.clone()).unwrap_or_default();
        let Some(request) = self.request else { return Ok(old) };
        let has_cells_here =
            !agent.link.is_attached || loaded.is_some_and(|thread| thread.ticket.owner.has_cells_here());
        let runs_scripts_here = has_cells_here || self.probe().await?;
        let read_only = request.tools.as_ref().map(|tools| tools.read_only.clone()).unwrap_or_default();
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
                match self.stored_tools(record).await {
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

    async fn stored_tools(&self, record: &Record) -> Result<Tools, AgentError> {
        let start = self.conversation.rollout(&record.thread, Extent::FirstLine).await?;
        Ok(start.tools()?.without(&record.hosted.namespaces))
    }

    /// All of a thread's `dynamicTools`, and the charge for the memory of the hosted ones.
    fn declare(&self, own: &Tools, tools: &TurnTools) -> Result<(Vec<Value>, Charge), Refusal> {
        if let Some(name) = tools.hosted.mark.namespaces.iter().find(|name| own.has_namespace(name)) {
            let problem = format_args!("has the namespace {name:?}, which belongs to one of settings.mcp_servers");
            return Err(Refusal::invalid("tools", problem));
        }
        let (hosted, charge) = tools.hosted.declare(&self.conversation.agent.host, &self.conversation.caller)?;
        let mut declared: Vec<_> = own.declared.iter().cloned().chain(hosted).collect();
        script_host::describe_results(&mut declared, tools.runs_scripts_here);
        Ok((declared, charge))
    }

    fn claim_folder(&self) -> Result<Option<Arc<workspace::Claim>>, AgentError> {
        // The claim comes first, so that no shell can change the folder between the check and its use.
        let claim = self.conversation.agent.folder_claims.take(self.settings)?;
        workspace::check_writable(self.settings, self.codex().home().map(CodexHome::folder)).map(|()| claim)
    }

    async fn params(&self) -> Result<Value, AgentError> {
        Ok(load_params(self.codex(), &self.conversation.agent.config, &self.conversation.caller, self.settings).await?)
    }

    fn has_goals(&self) -> bool {
        self.settings.features.contains(&Feature::Goals)
    }

    fn codex(&self) -> &Connection {
        &self.disk.codex
    }
}
