//! Conversations and turns on a Codex app-server. It knows neither tonic nor pipes.
//!
//! Each loaded conversation has one task, which does its slow steps one after another and drives the
//! plain state of its running [`turn::Turn`]. Callers read a turn's events from its [`Journal`].

mod codex;
mod conversation;
mod error;
mod events;
mod journal;
mod policy;
mod request;
mod turn;

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

pub use self::{
    codex::{NOTIFICATIONS, Usage},
    conversation::{Description, Page},
    error::{AgentError, ErrorKind, TurnError, is_passing},
    events::{ApprovalKind, Event, Status, TurnResult},
    journal::{Entry, Journal, Reader},
    policy::{Approvals, Feature, Policy, SandboxMode, Wishes, resolve as resolve_folder},
    request::{Input, OutputSchema, ToolSpec, Tools, TurnRequest},
    turn::Answer,
};
use self::{
    conversation::{Command, Conversation, Started},
    journal::Journals,
};
use crate::{
    app_server::Link,
    caller::Caller,
    limits::Limit,
    quota::{Quota, Slot},
    refusal::Refusal,
};

const QUEUED_COMMANDS: usize = 1024;

#[derive(Clone, Debug)]
pub struct Config {
    pub policy: Policy,
    pub times: Times,
    pub conversations: usize,
    pub shows_upstream_text: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Times {
    /// Silence from Codex, while it waits for nothing from the caller.
    pub stall: Duration,
    pub interrupt_grace: Duration,
    pub approval: Duration,
    pub tool_call: Duration,
    /// How long a turn waits for an attached app-server to come back.
    pub rejoin: Duration,
    pub idle: Duration,
}

/// What names a conversation, in memory and in Codex: the SHA-256 of the caller's name and its key.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Key(String);

impl Key {
    fn new(caller: &Caller, key: &str) -> Self {
        Self(hex::encode(digest(&[caller.name(), key])))
    }
}

/// Each part is preceded by its length, so that no two lists have the same bytes.
fn digest(parts: &[&str]) -> [u8; 32] {
    let hash = |hasher: Sha256, part: &&str| hasher.chain_update((part.len() as u64).to_be_bytes()).chain_update(part);
    parts.iter().fold(Sha256::new(), hash).finalize().into()
}

pub struct Agent {
    pub link: Link,
    /// New turns are refused.
    pub draining: CancellationToken,
    /// Running turns are given up.
    pub closing: CancellationToken,
    /// Counts the running turns, which the number of conversations limits.
    turns: Quota,
    config: Config,
    slots: Quota,
    conversations: Mutex<HashMap<Key, mpsc::Sender<Command>>>,
    journals: Journals,
}

impl Agent {
    pub fn new(link: Link, config: Config) -> Arc<Self> {
        let slots = Quota::new("loaded conversations", config.conversations);
        let (draining, closing) = Default::default();
        Arc::new(Self {
            link,
            draining,
            closing,
            turns: Quota::new("", usize::MAX),
            config,
            slots,
            conversations: Mutex::default(),
            journals: Journals::default(),
        })
    }

    pub fn running_turns(&self) -> usize {
        self.turns.in_use()
    }

    pub fn conversations_in_hand(&self) -> usize {
        self.slots.in_use()
    }

    fn admit_turn(&self, caller: &Caller) -> Result<Slot, Refusal> {
        if self.draining.is_cancelled() {
            return Err(Refusal::Draining);
        }
        Ok(caller.take_turn()?.and(self.turns.take()?))
    }

    pub fn shows_upstream_text(&self) -> bool {
        self.config.shows_upstream_text
    }

    pub async fn run_turn(
        self: &Arc<Self>,
        caller: &Caller,
        conversation: &str,
        request: TurnRequest,
    ) -> Result<Reader, AgentError> {
        let id = match &*request.request_id {
            "" => Uuid::new_v4(),
            request_id => Uuid::new_v8(std::array::from_fn({
                let bytes = digest(&[caller.name(), conversation, request_id]);
                move |index| bytes[index]
            })),
        };
        let is_kept = !conversation.is_empty();
        let key = if is_kept { Key::new(caller, conversation) } else { Key(id.to_string()) };
        let request = Arc::new(request);
        loop {
            let request = request.clone();
            match self.ask(caller, &key, is_kept, |reply| Command::Run { id, request, reply }).await? {
                Started::Turn(reader) => return Ok(reader),
                Started::Steering { reader, delivered } => {
                    if delivered.await.map_err(|_| AgentError::Unavailable)?? {
                        return Ok(reader);
                    }
                    // It ended, or is ending, without the input, which now gets a turn of its own.
                    reader.result().await;
                }
            }
        }
    }

    pub fn journal(&self, caller: &Caller, turn: Uuid) -> Result<Arc<Journal>, AgentError> {
        Ok(self
            .journals
            .get(turn)
            .filter(|journal| journal.caller == caller.name())
            .ok_or(Refusal::Unknown("turn_id"))?)
    }

    pub async fn steer(&self, caller: &Caller, turn: Uuid, input: Input) -> Result<bool, AgentError> {
        let (reply, delivered) = oneshot::channel();
        self.tell_turn(caller, turn, |turn| Command::Steer { turn, input, reply })?;
        delivered.await.unwrap_or(Ok(false))
    }

    pub fn interrupt(&self, caller: &Caller, turn: Uuid) -> Result<(), AgentError> {
        self.journal(caller, turn).map(|journal| journal.stop.cancel())
    }

    pub fn answer(&self, caller: &Caller, turn: Uuid, question: Uuid, answer: Answer) -> Result<(), AgentError> {
        self.journal(caller, turn)?.check_asked(question, &answer)?;
        self.tell_turn(caller, turn, |turn| Command::Answer { turn, question, answer })
    }

    pub async fn describe(self: &Arc<Self>, caller: &Caller, conversation: &str) -> Result<Description, AgentError> {
        self.ask(caller, &Key::new(caller, conversation), true, Command::Describe).await
    }

    pub async fn list_turns(
        self: &Arc<Self>,
        caller: &Caller,
        conversation: &str,
        size: u32,
        token: &str,
    ) -> Result<Page, AgentError> {
        let thread = self.describe(caller, conversation).await?.thread;
        let connection = self.link.connection().ok_or(AgentError::Unavailable)?;
        conversation::list_turns(&connection, &thread, size, token, self.config.shows_upstream_text).await
    }

    pub async fn compact(self: &Arc<Self>, caller: &Caller, conversation: &str) -> Result<TurnResult, AgentError> {
        let reader = self.ask(caller, &Key::new(caller, conversation), true, Command::Compact).await?;
        reader.result().await.ok_or(AgentError::Unavailable)
    }

    pub async fn close(self: &Arc<Self>, caller: &Caller, conversation: &str) -> Result<(), AgentError> {
        self.ask(caller, &Key::new(caller, conversation), true, Command::Close).await
    }

    pub async fn delete(self: &Arc<Self>, caller: &Caller, conversation: &str) -> Result<(), AgentError> {
        self.ask(caller, &Key::new(caller, conversation), true, Command::Delete).await
    }

    /// Puts a command to a conversation's task, starting that if need be.
    async fn ask<T>(
        self: &Arc<Self>,
        caller: &Caller,
        key: &Key,
        is_kept: bool,
        command: impl FnOnce(oneshot::Sender<Result<T, AgentError>>) -> Command,
    ) -> Result<T, AgentError> {
        let (reply, answer) = oneshot::channel();
        {
            // A task retires only under this lock and with nothing queued, so no command is lost.
            let mut conversations = self.conversations.lock();
            if !conversations.contains_key(key) {
                let (commands, inbox) = mpsc::channel(QUEUED_COMMANDS);
                let conversation =
                    Conversation::new(self.clone(), caller.clone(), key.clone(), is_kept, self.slots.take()?);
                tokio::spawn(conversation.serve(inbox));
                conversations.insert(key.clone(), commands);
            }
            enqueue(conversations.get(key), command(reply))?;
        }
        answer.await.map_err(|_| AgentError::Unavailable)?
    }

    /// A command for a turn that is over is dropped.
    fn tell_turn(&self, caller: &Caller, turn: Uuid, command: impl FnOnce(Uuid) -> Command) -> Result<(), AgentError> {
        let journal = self.journal(caller, turn)?;
        enqueue(self.conversations.lock().get(&journal.conversation), command(journal.id))
    }

    /// Says whether the conversation's task may end.
    fn retire(&self, key: &Key, inbox: &mpsc::Receiver<Command>) -> bool {
        let mut conversations = self.conversations.lock();
        inbox.is_empty() && conversations.remove(key).is_some()
    }
}

fn enqueue(commands: Option<&mpsc::Sender<Command>>, command: Command) -> Result<(), AgentError> {
    let queued = commands.map_or(Ok(()), |commands| commands.try_send(command).map_err(drop));
    queued.map_err(|()| Refusal::Exhausted(Limit::Count("conversation's queued requests", QUEUED_COMMANDS)).into())
}
