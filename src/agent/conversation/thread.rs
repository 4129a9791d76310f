//! A conversation's thread in Codex, and the attachments by which it is found again.

use std::collections::{HashSet, VecDeque};

use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::{Value, json};
use uuid::Uuid;

use super::history;
use crate::{
    agent::{Key, codex::Listed, error::AgentError, policy::Settings, request::Tools},
    app_server::{Connection, RpcError},
};

/// The version of every payload here. `docs/agents.md` describes them.
const FORMAT: u32 = 1;
const CONVERSATION: &str = "cellhost.conversation";
/// Apart from the conversation's attachment, since replacing one is not atomic and losing this is harmless.
const MODEL: &str = "cellhost.model";
const REQUEST: &str = "cellhost.request";
/// Codex allows a thread 100 attachments. Older requests are found in its history.
const RECORDED_REQUESTS: usize = 90;

#[derive(Serialize, Deserialize)]
struct Stored {
    v: u32,
    settings: Settings,
    tools: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Attachment {
    attachment_type: String,
    identity_key: String,
    payload: Value,
}

#[derive(Deserialize)]
struct Loaded {
    thread: Named,
    model: Option<String>,
}

#[derive(Deserialize)]
struct Named {
    #[serde(alias = "threadId")]
    id: String,
}

pub struct Thread {
    pub id: String,
    pub settings: Settings,
    pub tools_fingerprint: String,
    is_kept: bool,
    /// The turn ids that were written down before their turns started, oldest first.
    recorded: VecDeque<Uuid>,
    /// Those in the thread's history. It is read once, when the records no longer reach back far enough.
    in_history: Option<HashSet<Uuid>>,
}

impl Thread {
    pub async fn find(codex: &Connection, key: &Key) -> Result<Option<Self>, AgentError> {
        let query = json!({ "attachmentType": CONVERSATION, "identityKey": key.0 });
        let owners: Listed<Named> = codex.request("thread/attachmentOwner/list", query).await?;
        // A fork inherits the key. Ids rise with time, so the lowest is the original.
        let Some(id) = owners.data.into_iter().map(|owner| owner.id).min() else { return Ok(None) };
        let attachments: Listed<Attachment> =
            codex.request("thread/attachment/list", json!({ "threadId": id, "limit": 100 })).await?;
        let of_type = |kind| attachments.data.iter().filter(move |attachment| attachment.attachment_type == kind);

        let stored = of_type(CONVERSATION).find(|attachment| attachment.identity_key == key.0);
        let stored = stored.and_then(|attachment| Stored::deserialize(&attachment.payload).ok());
        let Stored { mut settings, tools, .. } =
            stored.filter(|stored| stored.v == FORMAT).ok_or(AgentError::UnknownFormat)?;
        if let Some(Attachment { payload, .. }) = of_type(MODEL).next() {
            [settings.model, settings.effort] =
                ["model", "effort"].map(|field| payload[field].as_str().map(Into::into));
        }
        let recorded = of_type(REQUEST).filter_map(|attachment| attachment.identity_key.parse().ok()).collect();
        Ok(Some(Self { id, settings, tools_fingerprint: tools, is_kept: true, recorded, in_history: None }))
    }

    /// Without a key, the thread is a throw-away one. It comes back loaded.
    pub async fn create(
        codex: &Connection,
        key: Option<&Key>,
        mut settings: Settings,
        tools: &Tools,
    ) -> Result<Self, AgentError> {
        let mut params = settings.thread_params();
        params["ephemeral"] = key.is_none().into();
        params["dynamicTools"] = tools.0.clone().into();
        params["serviceName"] = "cellhost".into();
        let Loaded { thread: Named { id }, model } = codex.request("thread/start", params).await?;
        settings.model = model.or(settings.model);
        let (tools_fingerprint, recorded) = (tools.fingerprint(), VecDeque::new());
        let thread = Self {
            id,
            settings,
            tools_fingerprint,
            is_kept: key.is_some(),
            recorded,
            in_history: Some(HashSet::new()),
        };
        if let Some(key) = key
            && let Err(error) = thread.attach_key(codex, key).await
        {
            _ = thread.delete(codex).await;
            return Err(error.into());
        }
        Ok(thread)
    }

    async fn attach_key(&self, codex: &Connection, key: &Key) -> Result<(), RpcError> {
        // Until it has a name or a turn, a thread takes no attachment.
        self.call(codex, "thread/name/set", json!({ "name": "cellhost conversation" })).await?;
        let stored = Stored { v: FORMAT, settings: self.settings.clone(), tools: self.tools_fingerprint.clone() };
        self.attach(codex, CONVERSATION, &key.0, json!(stored)).await
    }

    pub async fn resume(&self, codex: &Connection) -> Result<(), RpcError> {
        let mut params = self.settings.thread_params();
        params["excludeTurns"] = true.into();
        self.call(codex, "thread/resume", params).await
    }

    /// Takes on settings that differ at most in their model and effort.
    pub async fn change_model(&mut self, codex: &Connection, settings: Settings) -> Result<(), RpcError> {
        if settings != self.settings && self.is_kept {
            self.detach(codex, MODEL, MODEL).await?;
            self.attach(
                codex,
                MODEL,
                MODEL,
                json!({ "v": FORMAT, "model": settings.model, "effort": settings.effort }),
            )
            .await?;
        }
        self.settings = settings;
        Ok(())
    }

    /// Whether a turn with this id may have been started before.
    pub async fn has_recorded(&mut self, codex: &Connection, id: Uuid) -> Result<bool, RpcError> {
        // One place is kept free for a record that is taken back.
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
        self.attach(codex, REQUEST, &id.to_string(), json!({ "v": FORMAT })).await?;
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

    pub async fn delete(&self, codex: &Connection) -> Result<(), RpcError> {
        self.call(codex, "thread/delete", json!({})).await
    }

    /// A request about this thread whose reply says nothing that we need.
    pub async fn call(&self, codex: &Connection, method: &str, mut params: Value) -> Result<(), RpcError> {
        params["threadId"] = self.id.clone().into();
        codex.request::<IgnoredAny>(method, params).await.map(drop)
    }

    async fn attach(&self, codex: &Connection, kind: &str, key: &str, payload: Value) -> Result<(), RpcError> {
        self.call(
            codex,
            "thread/attachment/add",
            json!({ "attachmentType": kind, "identityKey": key, "payload": payload }),
        )
        .await
    }

    async fn detach(&self, codex: &Connection, kind: &str, key: &str) -> Result<(), RpcError> {
        self.call(codex, "thread/attachment/remove", json!({ "attachmentType": kind, "identityKey": key })).await
    }
}
