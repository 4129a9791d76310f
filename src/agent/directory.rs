//! The requests that read, copy, close and delete conversations. Each works on any host.

use std::{sync::Arc, time::SystemTime};

use uuid::Uuid;

use super::{
    conversation::{Conversation, Extent},
    ending::{Ending, INCOMPLETE},
    error::AgentError,
    events::TurnResult,
    policy::{ConversationSettings, RequestedSettings},
    record::{self, Record},
    running,
    shared::Agent,
};
use crate::{
    admission::{Acceptance, Caller, Refusal},
    ledger::turns::{Fork, ListedConversation, StoredTurn},
    rollout::{Edits, ItemKind, Transcript, TranscriptItem},
};

pub struct Description {
    pub thread: String,
    pub settings: ConversationSettings,
    pub running_turn: Option<Uuid>,
    pub queued_turns: Vec<Uuid>,
    pub is_loaded: bool,
}

pub struct PastTurn {
    pub id: Option<Uuid>,
    pub prompt: String,
    /// `None` while it runs.
    pub result: Option<TurnResult>,
    pub began: Option<SystemTime>,
    pub ended: Option<SystemTime>,
}

/// A conversation as the ledger had it a moment ago.
struct Found {
    conversation: Conversation,
    record: Record,
    revision: i64,
    unfinished: Vec<StoredTurn>,
}

/// Some entries, and the token of the next page.
type Page<T> = Result<(Vec<T>, String), AgentError>;

impl Agent {
    pub async fn describe(self: &Arc<Self>, caller: &Caller, name: &str) -> Result<Description, AgentError> {
        let Found { conversation, record, unfinished, .. } = self.find(caller, name).await?;
        let ids = |has_begun| {
            unfinished.iter().filter(move |turn| turn.began.is_some() == has_begun).filter_map(|turn| turn.id)
        };
        Ok(Description {
            thread: record.thread.id,
            settings: record.settings,
            running_turn: ids(true).next(),
            queued_turns: ids(false).collect(),
            is_loaded: self.seats.is_loaded(&conversation.key.id),
        })
    }

    pub async fn list_conversations(
        self: &Arc<Self>,
        caller: &Caller,
        size: u32,
        token: &str,
    ) -> Page<ListedConversation> {
        let listed = self.conversation(caller, "").await?.store.list(caller, token, size + 1).await?;
        Ok(page(listed.ok_or_else(Refusal::bad_page_token)?, size, |last| last.token.clone()))
    }

    pub async fn list_turns(self: &Arc<Self>, caller: &Caller, name: &str, size: u32, token: &str) -> Page<PastTurn> {
        let before = if token.is_empty() { i64::MAX } else { token.parse().map_err(|_| Refusal::bad_page_token())? };
        let Conversation { store, key, .. } = self.find(caller, name).await?.conversation;
        let (turns, token) =
            page(store.turns(&key, before, size + 1).await?, size, |(last, _)| last.number.to_string());
        let turns = turns.into_iter().map(|(turn, texts)| {
            let result =
                turn.ended.map(|_| record::decode::<Ending>(&texts.ending)).transpose()?.map(|ending| ending.result);
            let prompt = String::from_utf8_lossy(&texts.prompt).into();
            Ok(PastTurn { id: turn.id.filter(|_| turn.is_asked), prompt, result, began: turn.began, ended: turn.ended })
        });
        Ok((turns.collect::<Result<_, AgentError>>()?, token))
    }

    pub async fn list_items(
        self: &Arc<Self>,
        caller: &Caller,
        (name, turn): (&str, Option<Uuid>),
        size: u32,
        token: &str,
    ) -> Page<TranscriptItem> {
        let Found { conversation, record, .. } = self.find(caller, name).await?;
        let mut transcript = Transcript::of(&conversation.rollout(&record.thread, Extent::Whole).await?)?;
        for (turn, texts) in conversation.store.turns_with(&conversation.key, INCOMPLETE).await? {
            let text = String::from_utf8_lossy(&texts.prompt).into();
            let prompt =
                TranscriptItem { kind: ItemKind::Prompt, turn: turn.id, text, began: turn.began, ..Default::default() };
            transcript.complete(prompt, record::decode::<Ending>(&texts.ending)?.in_flight);
        }
        Ok(transcript.page(turn, size as usize, token)?)
    }

    pub async fn fork(
        self: &Arc<Self>,
        caller: &Caller,
        (source, last_turn): (&str, Option<Uuid>),
        target: &str,
        acceptance: &Acceptance,
    ) -> Result<(), AgentError> {
        self.host.admit_work(caller)?;
        let Found { conversation, record, revision, unfinished } = self.find(caller, source).await?;
        let (store, source) = (&conversation.store, &conversation.key);
        if unfinished.iter().any(|turn| last_turn.is_none() || turn.id == last_turn) {
            return Err(AgentError::Busy);
        }
        conversation.policy().settle(Some(&record.settings), &RequestedSettings::default())?;
        if let Some(limit) = store.ledger.exhausted_bytes(&store.ledger.owner(caller)).await? {
            return Err(Refusal::Exhausted(limit).into());
        }
        let copy = conversation.rollout(&record.thread, Extent::Whole).await?.copy(&Edits::Fork { last_turn })?;
        acceptance.accept().await;
        let (source_thread, thread) = (&record.thread.id.clone(), &copy.thread);
        let record =
            &record::encode(&Record { thread: thread.clone(), approved: Default::default(), goal: None, ..record });
        let history = if self.link.is_attached { &[] } else { copy.text.as_bytes() };
        let target = &store.key(caller, target);
        let fork = Fork { source, source_thread, revision, last_turn, target, thread, record, history };
        let made = async { if store.fork(&fork).await? { Ok(()) } else { Err(AgentError::Busy) } };
        if !self.link.is_attached {
            return made.await;
        }
        let disk = self.disk()?;
        store.note_copy(source, thread).await?;
        disk.write(thread, &copy.text).await?;
        match made.await {
            // The ledger may have the fork though it has not said so.
            Err(error) if !matches!(error, AgentError::Refused(Refusal::LedgerDown)) => {
                disk.delete(thread).await.map_err(Into::into).and(Err(error))
            }
            made => made,
        }
    }

    pub async fn close(self: &Arc<Self>, caller: &Caller, name: &str) -> Result<(), AgentError> {
        let Found { conversation, record, revision, unfinished } = self.find(caller, name).await?;
        if !unfinished.is_empty() {
            return Err(AgentError::Busy);
        }
        let (conversation, Conversation { store, key, .. }) = (conversation.clone(), conversation);
        let close_here = async move {
            let mut seat = conversation.agent.seats.take(&conversation.key.id).await;
            let closed = seat.close().await;
            // If that has failed, the thread stays loaded.
            if closed.is_err() {
                tokio::spawn(running::rest(conversation, seat));
            }
            closed
        };
        tokio::spawn(close_here).await.map_err(|_| AgentError::Unavailable)??;
        Ok(store.ask_to_unload(&key, &record.thread, revision).await?)
    }

    pub async fn delete(
        self: &Arc<Self>,
        caller: &Caller,
        name: &str,
        acceptance: &Acceptance,
    ) -> Result<(), AgentError> {
        let conversation = self.conversation(caller, name).await?;
        // The record is not read, so that even one of an unknown format can be deleted.
        match conversation.store.conversation(&conversation.key).await? {
            (_, unfinished) if !unfinished.is_empty() => return Err(AgentError::Busy),
            (None, _) => return Err(Refusal::Unknown("conversation").into()),
            (Some(_), _) => acceptance.accept().await,
        }
        let notices = conversation.store.delete(&conversation.key).await?.ok_or(AgentError::Busy)?;
        tokio::spawn(async move { conversation.obey(&notices).await }).await.map_err(|_| AgentError::Unavailable)
    }

    async fn find(self: &Arc<Self>, caller: &Caller, name: &str) -> Result<Found, AgentError> {
        let conversation = self.conversation(caller, name).await?;
        let (stored, unfinished) = conversation.store.conversation(&conversation.key).await?;
        let stored = stored.ok_or(Refusal::Unknown("conversation"))?;
        Ok(Found { conversation, record: record::decode(&stored.record)?, revision: stored.revision, unfinished })
    }
}

/// `entries` has one more than `size` if there is a further page.
fn page<T>(mut entries: Vec<T>, size: u32, token_after: impl Fn(&T) -> String) -> (Vec<T>, String) {
    let has_more = entries.len() > size as usize;
    entries.truncate(size as usize);
    let token = entries.last().filter(|_| has_more).map(token_after).unwrap_or_default();
    (entries, token)
}
