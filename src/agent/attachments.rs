//! Attachments: the small records that Codex keeps with a thread. `docs/conversations.md` describes cellhost's.

use serde::{
    Deserialize, Serialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::{Value, json};

use super::codex::Listed;
use crate::app_server::{Connection, RpcError};

/// The version of every payload.
pub const FORMAT: u32 = 1;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Attachment {
    attachment_type: String,
    pub identity_key: String,
    pub payload: Value,
}

/// All the attachments of one thread. A thread that does not exist has none.
pub struct Attachments(Vec<Attachment>);

impl Attachments {
    pub async fn of(codex: &Connection, thread: &str) -> Result<Self, RpcError> {
        // Codex allows a thread 100 attachments, so one page holds them all.
        let query = json!({ "threadId": thread, "limit": 100 });
        Ok(Self(codex.request::<Listed<_>>("thread/attachment/list", query).await?.data))
    }

    pub fn of_type(&self, kind: &str) -> impl Iterator<Item = &Attachment> {
        self.0.iter().filter(move |attachment| attachment.attachment_type == kind)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Owner {
    pub thread_id: String,
}

/// A page of the threads that have an attachment, oldest first.
pub async fn owners(
    codex: &Connection,
    (kind, key): (&str, &str),
    size: Option<u32>,
    cursor: Option<&str>,
) -> Result<Listed<Owner>, RpcError> {
    let query = json!({ "attachmentType": kind, "identityKey": key, "limit": size, "cursor": cursor });
    codex.request("thread/attachmentOwner/list", query).await
}

/// A copy of a thread may have its attachments. Thread ids increase with time, so the lowest id is the original.
pub async fn first_owner(codex: &Connection, kind: &str, key: &str) -> Result<Option<String>, RpcError> {
    Ok(owners(codex, (kind, key), None, None).await?.data.into_iter().map(|owner| owner.thread_id).min())
}

/// `payload` is an object, to which the version is added.
pub async fn attach(
    codex: &Connection,
    thread: &str,
    kind: &str,
    key: &str,
    mut payload: Value,
) -> Result<(), RpcError> {
    payload["v"] = FORMAT.into();
    let params = json!({ "threadId": thread, "attachmentType": kind, "identityKey": key, "payload": payload });
    codex.request::<IgnoredAny>("thread/attachment/add", params).await.map(drop)
}

pub async fn detach(codex: &Connection, thread: &str, kind: &str, key: &str) -> Result<(), RpcError> {
    let params = json!({ "threadId": thread, "attachmentType": kind, "identityKey": key });
    codex.request::<IgnoredAny>("thread/attachment/remove", params).await.map(drop)
}

/// A record that changes. Codex cannot replace an attachment, so each revision is added under the next number before
/// the earlier ones are removed, and a crash in between loses nothing.
pub struct Revisions {
    kind: &'static str,
    numbers: Vec<u64>,
}

impl Revisions {
    pub fn none(kind: &'static str) -> Self {
        Self { kind, numbers: Vec::new() }
    }

    /// Also returns the latest revision.
    pub fn read<T: DeserializeOwned + Default>(kind: &'static str, attachments: &Attachments) -> (Self, T) {
        let numbered = || attachments.of_type(kind).filter_map(|found| Some((found.identity_key.parse().ok()?, found)));
        let latest = numbered().max_by_key(|&(number, _): &(u64, _)| number);
        let value = latest.and_then(|(_, found)| T::deserialize(&found.payload).ok()).unwrap_or_default();
        (Self { kind, numbers: numbered().map(|(number, _)| number).collect() }, value)
    }

    pub async fn save(&mut self, codex: &Connection, thread: &str, value: &impl Serialize) -> Result<(), RpcError> {
        let newest = self.numbers.iter().max().map_or(1, |number| number + 1);
        // The number is spent even if the reply is lost, because Codex would keep the first payload under it.
        self.numbers.push(newest);
        attach(codex, thread, self.kind, &newest.to_string(), json!(value)).await?;
        while let [older, _, ..] = self.numbers[..] {
            detach(codex, thread, self.kind, &older.to_string()).await?;
            self.numbers.remove(0);
        }
        Ok(())
    }
}
