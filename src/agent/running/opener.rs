//! Has Codex load a thread: a new one, the conversation's own, or a copy that takes its place.

use cellhost_sandbox::Charge;
use serde_json::{Value, json};
use tracing::warn;

use crate::{
    admission::Refusal,
    agent::{
        codex::{self, Loaded},
        conversation::{Conversation, Extent},
        error::{AgentError, explain_tools},
        policy::{ConversationSettings, Feature},
        record::Record,
        script_host,
        thread::{Subscription, TurnTools, history, resume},
        tools::Tools,
        workspace,
    },
    ledger::turns::Thread,
    rollout::{Disk, Edits, HistoryFile, path_in_home},
};

const THREAD_NAME: &str = "cellhost";

type Opened = (Record, Subscription, Option<HistoryFile>);

pub struct Opener<'a> {
    pub conversation: &'a Conversation,
    pub disk: &'a Disk,
    pub settings: &'a ConversationSettings,
    /// Those of `thread/start` and `thread/resume`.
    pub params: Value,
    pub tools: &'a TurnTools,
    /// The caller's own tools, if the request has them.
    pub given: Option<&'a Tools>,
}

impl Opener<'_> {
    pub async fn open(&self, record: &Record, is_change: bool, has_new_servers: bool) -> Result<Opened, AgentError> {
        if self.disk.is_remote {
            let patience = self.conversation.agent.config.times.interrupt_grace;
            history::stop_running(&self.disk.codex, &record.thread.id, patience).await?;
        }
        if is_change || has_new_servers {
            match self.change(record).await {
                // The lists of the host's servers are not the caller's doing. So a conversation follows them without
                // being asked, and goes on with its old list if it cannot.
                Err(error) if !is_change => warn!("a conversation keeps an earlier list of the host's tools: {error}"),
                changed => return changed,
            }
        }
        // An imported conversation whose history was not found has no provider.
        if record.provider.is_empty() || record.provider == self.provider() {
            match self.restore(record).await {
                // Another host with the same home has the thread loaded, and may be in no state to give it up.
                Err(AgentError::Rpc(error)) if error.is_locked() && !self.disk.is_remote => {}
                restored => return restored,
            }
        }
        self.replace(record, record.clone(), &Edits::Move { provider: self.provider() }).await
    }

    pub async fn create(&self) -> Result<Opened, AgentError> {
        let (is_kept, none) = (self.conversation.key.is_kept(), Tools::default());
        let own = self.given.unwrap_or(&none);
        let (declared, _charge) = self.declare(own)?;
        let Loaded { thread, model } = self.start(declared, is_kept).await?;
        let subscription = Subscription::new(self.disk.codex.clone(), &thread.id);
        if is_kept {
            // Codex writes a thread's file only once the thread has a name or a turn.
            self.disk.codex.tell(&thread.id, "thread/name/set", json!({ "name": THREAD_NAME })).await?;
        }
        let thread = Thread { id: thread.id, path: thread.path.as_deref().map(path_in_home).unwrap_or_default() };
        let (file, hosted) = (self.disk.follow(&thread, 0).filter(|_| is_kept), self.tools.hosted.mark.clone());
        let settings = ConversationSettings { model, ..self.settings.clone() };
        Ok((
            Record {
                thread,
                provider: self.provider().into(),
                settings,
                tools: own.fingerprint().into(),
                hosted,
                ..Record::default()
            },
            subscription,
            file,
        ))
    }

    /// Brings this host's file up to date, and loads it.
    async fn restore(&self, record: &Record) -> Result<Opened, AgentError> {
        let (Conversation { store, key, .. }, thread) = (self.conversation, &record.thread);
        let params = self.params.clone();
        if self.disk.follow(thread, 0).is_none() {
            return Ok((record.clone(), resume(&self.disk.codex, record, params).await?, None));
        }
        let mut saved = self.disk.catch_up(store, key, thread).await?;
        if self.settings.features.contains(&Feature::Goals) {
            // Codex would pursue the goal that it last knew, at once. The turn sets the present one.
            _ = self.disk.codex.tell(&thread.id, "thread/goal/clear", json!({})).await;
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
    async fn change(&self, old: &Record) -> Result<Opened, AgentError> {
        let given = self.given;
        let kept = if given.is_none() { stored_tools(self.conversation, old).await? } else { Tools::default() };
        let (declared, _charge) = self.declare(given.unwrap_or(&kept))?;
        // Codex checks tools only when it starts a thread.
        let trial = self.start(declared.clone(), false).await?.thread;
        self.disk.codex.tell(&trial.id, "thread/unsubscribe", json!({})).await?;
        let fingerprint = given.map_or(&*old.tools, Tools::fingerprint).into();
        let new = Record { tools: fingerprint, hosted: self.tools.hosted.mark.clone(), ..old.clone() };
        self.replace(
            old,
            new,
            &Edits::Change {
                tools: &declared,
                provider: self.provider(),
                folder: workspace::loading_folder(self.settings),
            },
        )
        .await
    }

    /// Loads a copy of the thread. It takes the place of the original when the turn is first saved.
    async fn replace(&self, old: &Record, mut new: Record, edits: &Edits<'_>) -> Result<Opened, AgentError> {
        let copy = self.conversation.rollout(&old.thread, Extent::Whole).await?.copy(edits)?;
        (new.thread, new.provider) = (copy.thread.clone(), self.provider().into());
        self.conversation.store.note_copy(&self.conversation.key, &new.thread).await?;
        let load = async {
            self.disk.write(&new.thread, &copy.text).await?;
            let subscription = resume(&self.disk.codex, &new, self.params.clone()).await?;
            let newest = history::newest(&self.disk.codex, &new.thread.id, "notLoaded").await?;
            if newest.as_ref().map(codex::TurnInfo::id) != copy.last_turn.as_deref() {
                return Err(AgentError::History("was copied, and Codex did not find the same turns in the copy"));
            }
            Ok(subscription)
        };
        match load.await {
            Ok(subscription) => Ok((new.clone(), subscription, self.disk.follow(&new.thread, 0))),
            Err(error) => self.disk.delete(&new.thread).await.map_err(Into::into).and(Err(error)),
        }
    }

    async fn start(&self, tools: Vec<Value>, is_kept: bool) -> Result<Loaded, AgentError> {
        let mut params = self.params.clone();
        params["ephemeral"] = (!is_kept).into();
        params["dynamicTools"] = tools.into();
        params["serviceName"] = "cellhost".into();
        self.disk.codex.request("thread/start", params).await.map_err(explain_tools)
    }

    /// All of a thread's `dynamicTools`, and the charge for the memory of the hosted ones.
    fn declare(&self, own: &Tools) -> Result<(Vec<Value>, Charge), Refusal> {
        if let Some(name) = self.tools.hosted.mark.namespaces.iter().find(|name| own.has_namespace(name)) {
            let problem = format_args!("has the namespace {name:?}, which belongs to one of settings.mcp_servers");
            return Err(Refusal::invalid("tools", problem));
        }
        let (hosted, charge) = self.tools.hosted.declare(&self.conversation.agent.host, &self.conversation.caller)?;
        let mut declared: Vec<_> = own.declared.iter().cloned().chain(hosted).collect();
        script_host::describe_results(&mut declared, self.tools.runs_scripts_here);
        Ok((declared, charge))
    }

    fn provider(&self) -> &str {
        self.params["modelProvider"].as_str().unwrap_or_default()
    }
}

/// The caller's own tools, from the thread's history.
pub async fn stored_tools(conversation: &Conversation, record: &Record) -> Result<Tools, AgentError> {
    let start = conversation.rollout(&record.thread, Extent::FirstLine).await?;
    Ok(Tools::of(start.tools()?).without(&record.hosted.namespaces))
}
