//! A conversation's thread in Codex, and the attachments by which it is found again.

use std::collections::{HashSet, VecDeque};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;

use super::{history, notes::Notes};
use crate::{
    admission::Caller,
    agent::{
        ConversationKey,
        attachments::{self, Attachment, Attachments, FORMAT, Revisions},
        codex::{self, Loaded},
        digest,
        error::{AgentError, explain_tools},
        hosted::HostedMark,
        policy::{ConversationSettings, Feature},
    },
    app_server::{Connection, RpcError},
};

pub const THREAD_NAME: &str = "cellhost conversation";
pub const CONVERSATION: &str = "cellhost.conversation";
pub const LISTING: &str = "cellhost.listing";
const BASE_INSTRUCTIONS: &str = "cellhost.base_instructions";
const NOTES: &str = "cellhost.notes";
const LEFTOVER: &str = "cellhost.leftover";
/// The model has its own attachment, separate from the conversation's. Replacing an attachment is not atomic, and
/// losing this one is harmless.
const MODEL: &str = "cellhost.model";
const REQUEST: &str = "cellhost.request";
/// Codex allows a thread 100 attachments. Older requests are found in its history.
const RECORDED_REQUESTS: usize = 90;

#[derive(Serialize, Deserialize)]
struct Stored {
    v: u32,
    settings: ConversationSettings,
    tools: String,
    #[serde(default, skip_serializing_if = "HostedMark::is_empty")]
    hosted: HostedMark,
}

/// A caller and its key for a conversation, by which the conversation is listed.
pub type Owner<'a> = (&'a Caller, &'a str);

pub struct Thread {
    pub id: String,
    pub settings: ConversationSettings,
    pub tools_fingerprint: String,
    pub hosted: HostedMark,
    pub notes: Notes,
    /// Copies of this thread, or the thread that it replaced, which may still have to be deleted.
    pub leftovers: Vec<String>,
    revisions_of_notes: Revisions,
    is_listed: bool,
    is_kept: bool,
    /// The turn ids that were written down before their turns started, oldest first.
    recorded: VecDeque<Uuid>,
    /// The request ids in the thread's history. The history is read once, when `recorded` no longer reaches back far
    /// enough.
    in_history: Option<HashSet<Uuid>>,
}

impl Thread {
    /// A thread that has had no turn yet.
    pub fn new(id: String, settings: ConversationSettings, tools_fingerprint: String, is_kept: bool) -> Self {
        Self {
            id,
            settings,
            tools_fingerprint,
            hosted: HostedMark::default(),
            notes: Notes::default(),
            leftovers: Vec::new(),
            revisions_of_notes: Revisions::none(NOTES),
            is_listed: false,
            is_kept,
            recorded: VecDeque::new(),
            in_history: Some(HashSet::new()),
        }
    }

    /// The thread that is to take this one's place.
    pub fn successor(&self, id: &str, settings: ConversationSettings, tools: String, hosted: HostedMark) -> Self {
        Self {
            hosted,
            notes: self.notes.clone(),
            leftovers: self.leftovers.iter().chain([&self.id]).cloned().collect(),
            recorded: self.recorded.clone(),
            ..Self::new(id.into(), settings, tools, true)
        }
    }

    /// A request's id depends on its conversation's key, so a fork has no use for this thread's records of requests.
    pub fn fork(&self, id: &str) -> Self {
        let new = Self::new(id.into(), self.settings.clone(), self.tools_fingerprint.clone(), true);
        Self { hosted: self.hosted.clone(), notes: self.notes.for_a_fork(), ..new }
    }

    pub async fn find(codex: &Connection, key: &ConversationKey) -> Result<Option<Self>, AgentError> {
        let Some(id) = attachments::first_owner(codex, CONVERSATION, &key.0).await? else { return Ok(None) };
        let attachments = Attachments::of(codex, &id).await?;
        let of_type = |kind| attachments.of_type(kind);

        let stored = of_type(CONVERSATION).find(|attachment| attachment.identity_key == key.0);
        let stored = stored.and_then(|attachment| Stored::deserialize(&attachment.payload).ok());
        let Stored { mut settings, tools, hosted, .. } =
            stored.filter(|stored| stored.v == FORMAT).ok_or(AgentError::UnknownFormat)?;
        if let Some(Attachment { payload, .. }) = of_type(MODEL).next() {
            [settings.model, settings.effort] =
                ["model", "effort"].map(|field| payload[field].as_str().map(Into::into));
        }
        settings.base_instructions =
            of_type(BASE_INSTRUCTIONS).find_map(|found| found.payload["text"].as_str().map(Into::into));
        let (revisions_of_notes, notes) = Revisions::read(NOTES, &attachments);
        Ok(Some(Self {
            hosted,
            notes,
            revisions_of_notes,
            leftovers: of_type(LEFTOVER).map(|found| found.identity_key.clone()).collect(),
            is_listed: of_type(LISTING).next().is_some(),
            recorded: of_type(REQUEST).filter_map(|found| found.identity_key.parse().ok()).collect(),
            in_history: None,
            ..Self::new(id, settings, tools, true)
        }))
    }

    /// Has Codex start this thread, which has no id yet. The thread is then loaded.
    pub async fn create(&mut self, codex: &Connection, params: Value, tools: Vec<Value>) -> Result<(), AgentError> {
        let Loaded { thread, model } = start(codex, params, tools, self.is_kept).await?;
        (self.id, self.settings.model) = (thread.id, model.or(self.settings.model.take()));
        Ok(self.enter_folder(codex).await?)
    }

    /// Refuses tools that Codex would refuse. Codex checks them only when it starts a thread.
    pub async fn try_tools(codex: &Connection, params: Value, tools: Vec<Value>) -> Result<(), AgentError> {
        let trial = start(codex, params, tools, false).await?.thread;
        Ok(codex::call(codex, &trial.id, "thread/unsubscribe", json!({})).await?)
    }

    /// Writes the attachments of a new thread. The key comes last, because the thread counts once it has its key.
    pub async fn store(
        &mut self,
        codex: &Connection,
        key: &ConversationKey,
        owner: Option<Owner<'_>>,
    ) -> Result<(), RpcError> {
        // Codex refuses attachments on a thread until it has a name or a turn.
        self.call(codex, "thread/name/set", json!({ "name": THREAD_NAME })).await?;
        if let Some(text) = &self.settings.base_instructions {
            self.attach(codex, BASE_INSTRUCTIONS, BASE_INSTRUCTIONS, json!({ "text": text })).await?;
        }
        for leftover in &self.leftovers {
            self.attach(codex, LEFTOVER, leftover, json!({})).await?;
        }
        for request in &self.recorded {
            self.attach(codex, REQUEST, &request.to_string(), json!({})).await?;
        }
        if self.notes != Notes::default() {
            self.save_notes(codex).await?;
        }
        self.list(codex, owner).await?;
        let (settings, tools, hosted) = (self.settings.clone(), self.tools_fingerprint.clone(), self.hosted.clone());
        self.attach(codex, CONVERSATION, &key.0, json!(Stored { v: FORMAT, settings, tools, hosted })).await
    }

    /// Makes sure that the conversation appears in its caller's list.
    pub async fn list(&mut self, codex: &Connection, owner: Option<Owner<'_>>) -> Result<(), RpcError> {
        if let Some((caller, name)) = owner.filter(|_| !self.is_listed) {
            self.attach(codex, LISTING, &listing_key(caller), json!({ "conversation": name })).await?;
            self.is_listed = true;
        }
        Ok(())
    }

    pub async fn give_up_key(&self, codex: &Connection, key: &ConversationKey) -> Result<(), RpcError> {
        self.detach(codex, CONVERSATION, &key.0).await
    }

    pub async fn save_notes(&mut self, codex: &Connection) -> Result<(), RpcError> {
        if self.is_kept { self.revisions_of_notes.save(codex, &self.id, &self.notes).await } else { Ok(()) }
    }

    pub async fn note_leftover(&mut self, codex: &Connection, thread: &str) -> Result<(), RpcError> {
        self.leftovers.push(thread.into());
        self.attach(codex, LEFTOVER, thread, json!({})).await
    }

    /// Deletes a leftover, unless it has become another conversation.
    pub async fn clear_leftover(
        &mut self,
        codex: &Connection,
        key: &ConversationKey,
        thread: &str,
    ) -> Result<(), RpcError> {
        if Attachments::of(codex, thread).await?.of_type(CONVERSATION).all(|found| found.identity_key == key.0) {
            match codex::call(codex, thread, "thread/delete", json!({})).await {
                Err(RpcError::Rejected(rejection)) if rejection.message.starts_with("no rollout found") => {}
                deleted => deleted?,
            }
        }
        self.detach(codex, LEFTOVER, thread).await?;
        self.leftovers.retain(|leftover| leftover != thread);
        Ok(())
    }

    pub async fn resume(&self, codex: &Connection, mut params: Value) -> Result<(), RpcError> {
        params["excludeTurns"] = true.into();
        self.call(codex, "thread/resume", params).await?;
        self.enter_folder(codex).await
    }

    /// Sets the thread's working folder. A turn that cellhost starts names its own folder, but a turn that Codex starts
    /// for a goal uses the thread's folder.
    async fn enter_folder(&self, codex: &Connection) -> Result<(), RpcError> {
        match self.settings.cwd.as_ref().filter(|_| self.settings.features.contains(&Feature::Goals)) {
            Some(cwd) => self.call(codex, "thread/settings/update", json!({ "cwd": cwd.to_string_lossy() })).await,
            None => Ok(()),
        }
    }

    /// Takes on settings that differ at most in their model and effort.
    pub async fn change_model(&mut self, codex: &Connection, settings: ConversationSettings) -> Result<(), RpcError> {
        if settings != self.settings && self.is_kept {
            self.detach(codex, MODEL, MODEL).await?;
            self.attach(codex, MODEL, MODEL, json!({ "model": settings.model, "effort": settings.effort })).await?;
        }
        self.settings = settings;
        Ok(())
    }

    /// Whether a turn with this id may have been started before.
    pub async fn has_recorded(&mut self, codex: &Connection, id: Uuid) -> Result<bool, RpcError> {
        // Allow for one record that was erased after older records had been pruned.
        let may_have_pruned = self.recorded.len() + 1 >= RECORDED_REQUESTS;
        if may_have_pruned && self.in_history.is_none() {
            self.in_history = Some(history::client_ids(codex, &self.id).await?);
        }
        Ok(self.recorded.contains(&id) || self.in_history.as_ref().is_some_and(|ids| ids.contains(&id)))
    }

    /// Call it after [`Self::has_recorded`], which reads the history that pruning relies on.
    pub async fn record(&mut self, codex: &Connection, id: Uuid) -> Result<(), RpcError> {
        if !self.is_kept {
            return Ok(());
        }
        self.attach(codex, REQUEST, &id.to_string(), json!({})).await?;
        self.recorded.push_back(id);
        while self.recorded.len() > RECORDED_REQUESTS {
            let is_in_history = |id: &&Uuid| self.in_history.as_ref().is_some_and(|ids| ids.contains(id));
            let Some(&spare) = self.recorded.iter().find(is_in_history).or(self.recorded.front()) else { break };
            self.erase_record(codex, spare).await?;
        }
        Ok(())
    }

    pub async fn erase_record(&mut self, codex: &Connection, id: Uuid) -> Result<(), RpcError> {
        if self.recorded.contains(&id) {
            self.detach(codex, REQUEST, &id.to_string()).await?;
            self.recorded.retain(|&recorded| recorded != id);
        }
        Ok(())
    }

    pub fn note_in_history(&mut self, id: Uuid) {
        if self.recorded.contains(&id) {
            self.in_history.as_mut().map(|ids| ids.insert(id));
        }
    }

    /// Ends the commands that the thread's shell has left running, and unsubscribes from the thread.
    pub async fn unload(&self, codex: &Connection) -> Result<(), RpcError> {
        if self.settings.features.contains(&Feature::Shell) {
            self.call(codex, "thread/backgroundTerminals/clean", json!({})).await?;
        }
        self.call(codex, "thread/unsubscribe", json!({})).await
    }

    pub async fn delete(&self, codex: &Connection) -> Result<(), RpcError> {
        self.call(codex, "thread/delete", json!({})).await
    }

    pub async fn call(&self, codex: &Connection, method: &str, params: Value) -> Result<(), RpcError> {
        codex::call(codex, &self.id, method, params).await
    }

    async fn attach(&self, codex: &Connection, kind: &str, key: &str, payload: Value) -> Result<(), RpcError> {
        attachments::attach(codex, &self.id, kind, key, payload).await
    }

    async fn detach(&self, codex: &Connection, kind: &str, key: &str) -> Result<(), RpcError> {
        attachments::detach(codex, &self.id, kind, key).await
    }
}

/// The identity key that all of a caller's conversations share.
pub fn listing_key(caller: &Caller) -> String {
    hex::encode(digest(&[caller.name()]))
}

async fn start(codex: &Connection, mut params: Value, tools: Vec<Value>, is_kept: bool) -> Result<Loaded, AgentError> {
    params["ephemeral"] = (!is_kept).into();
    params["dynamicTools"] = tools.into();
    params["serviceName"] = "cellhost".into();
    codex.request("thread/start", params).await.map_err(explain_tools)
}
