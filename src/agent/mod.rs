//! Conversations and turns on a Codex app-server. It knows neither tonic nor pipes.
//!
//! Each loaded conversation has one task, which does its slow steps one after another and drives the
//! plain state of its running [`turn::Turn`]. Callers read a turn's events from its [`TurnLog`].

mod attachments;
mod budget;
mod cell_owners;
mod codex;
mod conversation;
mod directory;
mod error;
mod events;
mod hosted;
mod loose_schema;
mod models;
mod output_schema;
mod policy;
mod request;
mod rollout;
mod script_host;
pub mod script_tools;
mod thread_config;
pub mod tool_results;
mod tools;
mod turn;
mod turn_log;
mod workspace;

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use cellhost_frames::Limit;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use self::{
    budget::{Account, Accounts},
    conversation::{Command, ConversationTask, Drafts, Started},
    rollout::Disk,
    turn_log::TurnLogs,
};
use crate::{
    admission::{Acceptance, Caller, Quota, Refusal, Slot},
    app_server::{CodexLink, Connection},
    host::Host,
    ledger::SessionKey,
};

pub use self::{
    budget::Budget,
    cell_owners::{CellOwner, CellOwners},
    codex::{NOTIFICATIONS, Usage},
    conversation::{Description, Page},
    directory::ListedConversation,
    error::{AgentError, ErrorKind, TurnError, is_passing},
    events::{ApprovalKind, Arrival, Event, Status, TurnResult},
    models::Model,
    output_schema::OutputSchema,
    policy::{Approvals, Feature, Policies, Policy, SandboxMode, Wishes, resolve as resolve_folder},
    request::{IfBusy, Input, TurnRequest},
    rollout::{ItemKind, TranscriptItem},
    tools::{ToolSpec, Tools},
    turn::{Answer, Decision},
    turn_log::{Entry, LiveTurn, Reader, TurnLog},
};

const QUEUED_COMMANDS: usize = 1024;

#[derive(Clone, Debug)]
pub struct AgentConfig {
    pub policies: Policies,
    /// How long a conversation is kept after its history last changed. `None` is for ever.
    pub retention: Option<Duration>,
    pub times: Times,
    pub conversations: usize,
    pub shows_upstream_text: bool,
    /// Turns get the `AGENTS.md` and the skills in Codex's home.
    pub shares_instructions: bool,
    /// The host's own files, which no turn may read. The last part of a path may be a glob.
    pub private_paths: Vec<PathBuf>,
    /// Codex's executable, if this host starts it.
    pub program: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug)]
pub struct Times {
    /// How long Codex may be silent while it is not waiting for the caller.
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
pub struct ConversationKey(String);

impl ConversationKey {
    fn new(caller: &Caller, key: &str) -> Self {
        Self(hex::encode(digest(&[caller.name(), key])))
    }

    /// `None` for a throw-away thread, whose key is its turn's id.
    fn stored_form(&self) -> Option<&str> {
        Some(&*self.0).filter(|key| !key.contains('-'))
    }
}

/// Where a command goes.
struct Address<'a> {
    key: ConversationKey,
    /// The caller and its name for the conversation, unless the command is the host's own.
    owner: Option<(&'a Caller, &'a str)>,
    is_kept: bool,
}

impl<'a> Address<'a> {
    fn of(caller: &'a Caller, conversation: &'a str) -> Self {
        Self { key: ConversationKey::new(caller, conversation), owner: Some((caller, conversation)), is_kept: true }
    }
}

/// Each part is preceded by its length, so that no two lists have the same bytes.
fn digest(parts: &[&str]) -> [u8; 32] {
    let hash = |hasher: Sha256, part: &&str| hasher.chain_update((part.len() as u64).to_be_bytes()).chain_update(part);
    parts.iter().fold(Sha256::new(), hash).finalize().into()
}

pub struct Agent {
    pub link: CodexLink,
    /// Cancelled when the agent starts to refuse new turns.
    pub draining: CancellationToken,
    /// Cancelled when running turns must be abandoned.
    pub closing: CancellationToken,
    /// Counts the running turns, which the number of conversations limits.
    turns: Quota,
    config: AgentConfig,
    slots: Quota,
    conversations: Mutex<HashMap<ConversationKey, Handle>>,
    logs: TurnLogs,
    folder_claims: workspace::Claims,
    drafts: Drafts,
    accounts: Accounts,
    cell_owners: Arc<CellOwners>,
    /// Checks schemas in its sandbox, and has the upstreams, the rules and the audit log.
    host: Arc<Host>,
}

/// The channel to a conversation's task.
struct Handle {
    commands: mpsc::Sender<Command>,
    /// `None` while the conversation has a running turn or a command to obey.
    idle_since: Option<Instant>,
    knows_owner: bool,
}

impl Agent {
    pub fn new(link: CodexLink, host: Arc<Host>, cell_owners: Arc<CellOwners>, config: AgentConfig) -> Arc<Self> {
        let slots = Quota::new(Limit::Conversations, config.conversations);
        let (draining, closing) = Default::default();
        let agent = Arc::new(Self {
            link,
            draining,
            closing,
            turns: Quota::counter(),
            config,
            slots,
            conversations: Mutex::default(),
            logs: TurnLogs::default(),
            folder_claims: Default::default(),
            drafts: Drafts::default(),
            accounts: Accounts::default(),
            cell_owners,
            host,
        });
        if let Some(retention) = agent.config.retention {
            tokio::spawn(directory::enforce_retention(Arc::downgrade(&agent), retention));
        }
        agent
    }

    pub fn live_turns(&self) -> Vec<LiveTurn> {
        self.logs.live()
    }

    /// Interrupts a turn of any caller.
    pub fn kill_turn(&self, turn: Uuid) -> Result<(), Refusal> {
        let log = self.logs.get(turn).filter(|log| log.live().is_some());
        log.map(|log| log.stop.cancel()).ok_or(Refusal::Unknown("turn_id"))
    }

    fn connection(&self) -> Result<Arc<Connection>, AgentError> {
        self.link.connection().ok_or(AgentError::Unavailable)
    }

    fn disk<'a>(&'a self, codex: &'a Connection, caller: &'a Caller) -> Disk<'a> {
        Disk { codex, host: &self.host, caller, is_remote: self.link.is_attached }
    }

    fn account_of(&self, caller: &Caller) -> Option<Arc<Account>> {
        self.config.policies.of(caller).budget.map(|budget| self.accounts.of(caller.name(), budget))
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

    pub fn host(&self) -> &Host {
        &self.host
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
        if let Some(schema) = &request.output_schema {
            schema.compile(&self.host, caller).await?;
        }
        let id = match &*request.request_id {
            "" => Uuid::new_v4(),
            request_id => Uuid::new_v8(std::array::from_fn({
                let bytes = digest(&[caller.name(), conversation, request_id]);
                move |index| bytes[index]
            })),
        };
        let mut address = Address::of(caller, conversation);
        if conversation.is_empty() {
            (address.key, address.is_kept) = (ConversationKey(id.to_string()), false);
        }
        let request = Arc::new(request);
        loop {
            let request = request.clone();
            match self.ask(&address, |reply| Command::Run { id, request, reply }).await? {
                Started::Turn(reader) => return Ok(reader),
                Started::Steering { reader, delivered } => {
                    if delivered.await.map_err(|_| AgentError::Unavailable)?? {
                        return Ok(reader);
                    }
                    // The running turn ended, or is ending, without receiving the input. The input now gets its own
                    // turn.
                    reader.result().await;
                }
            }
        }
    }

    pub fn log(&self, caller: &Caller, turn: Uuid) -> Result<Arc<TurnLog>, AgentError> {
        Ok(self.logs.get(turn).filter(|log| log.caller == caller.name()).ok_or(Refusal::Unknown("turn_id"))?)
    }

    pub async fn steer(
        &self,
        caller: &Caller,
        turn: Uuid,
        input: Input,
        acceptance: &Acceptance,
    ) -> Result<bool, AgentError> {
        self.log(caller, turn)?;
        acceptance.accept().await;
        let (reply, delivered) = oneshot::channel();
        self.tell_turn(caller, turn, |turn| Command::Steer { turn, input, reply })?;
        delivered.await.unwrap_or(Ok(false))
    }

    pub fn interrupt(&self, caller: &Caller, turn: Uuid) -> Result<(), AgentError> {
        self.log(caller, turn).map(|log| log.stop.cancel())
    }

    pub fn answer(&self, caller: &Caller, turn: Uuid, question: Uuid, answer: Answer) -> Result<(), AgentError> {
        self.log(caller, turn)?.check_asked(question, &answer)?;
        let bytes = if let Answer::Tool(result) = &answer { result.bytes() } else { 0 };
        let answer = caller.memory().hold(answer, bytes);
        self.tell_turn(caller, turn, |turn| Command::Answer { turn, question, answer })
    }

    pub async fn describe(self: &Arc<Self>, caller: &Caller, conversation: &str) -> Result<Description, AgentError> {
        self.ask(&Address::of(caller, conversation), Command::Describe).await
    }

    pub async fn list_turns(
        self: &Arc<Self>,
        caller: &Caller,
        conversation: &str,
        size: u32,
        token: &str,
    ) -> Result<Page, AgentError> {
        let description = self.describe(caller, conversation).await?;
        conversation::list_turns(&*self.connection()?, &description, size, token, self.config.shows_upstream_text).await
    }

    /// Also returns the token of the next page.
    pub async fn list_items(
        self: &Arc<Self>,
        caller: &Caller,
        (conversation, turn): (&str, Option<Uuid>),
        size: u32,
        token: &str,
    ) -> Result<(Vec<TranscriptItem>, String), AgentError> {
        let (thread, codex) = (self.describe(caller, conversation).await?.thread, self.connection()?);
        self.disk(&codex, caller).read(&thread).await?.transcript(turn, size as usize, token)
    }

    /// The two conversations' tasks never wait for each other, so two forks cannot block each other.
    pub async fn fork(
        self: &Arc<Self>,
        caller: &Caller,
        (source, last_turn): (&str, Option<Uuid>),
        target: &str,
        acceptance: &Acceptance,
    ) -> Result<(), AgentError> {
        self.host.admit_work(caller)?;
        let source = Address::of(caller, source);
        let draft = self.ask(&source, |reply| Command::DraftFork(last_turn, reply)).await?;
        acceptance.accept().await;
        let forked = self.ask(&Address::of(caller, target), |reply| Command::BecomeFork(draft, reply)).await;
        // If this fails, the source tries again when it is next looked up.
        _ = self.ask(&source, Command::Tidy).await;
        forked
    }

    pub async fn compact(
        self: &Arc<Self>,
        caller: &Caller,
        conversation: &str,
        acceptance: Acceptance,
    ) -> Result<TurnResult, AgentError> {
        let reader = self.ask(&Address::of(caller, conversation), |reply| Command::Compact(acceptance, reply)).await?;
        reader.result().await.ok_or(AgentError::Unavailable)
    }

    pub async fn close(self: &Arc<Self>, caller: &Caller, conversation: &str) -> Result<(), AgentError> {
        self.ask(&Address::of(caller, conversation), Command::Close).await
    }

    pub async fn delete(
        self: &Arc<Self>,
        caller: &Caller,
        conversation: &str,
        acceptance: Acceptance,
    ) -> Result<(), AgentError> {
        self.ask(&Address::of(caller, conversation), |reply| Command::Delete(acceptance, reply)).await
    }

    /// The named session that holds a conversation's store. A throw-away thread has none.
    fn session_of(&self, caller: &Caller, key: &ConversationKey) -> Option<Arc<SessionKey>> {
        Some(self.host.ledger.session_of_conversation(self.host.ledger.owner(caller), key.stored_form()?))
    }

    async fn expire(self: &Arc<Self>, key: ConversationKey, cutoff: SystemTime) -> Result<bool, AgentError> {
        self.ask(&Address { key, owner: None, is_kept: true }, |reply| Command::Expire(cutoff, reply)).await
    }

    /// Sends a command to a conversation's task, and starts the task if necessary.
    async fn ask<T>(
        self: &Arc<Self>,
        address: &Address<'_>,
        command: impl FnOnce(oneshot::Sender<Result<T, AgentError>>) -> Command,
    ) -> Result<T, AgentError> {
        let (reply, answer) = oneshot::channel();
        let mut command = Some(command(reply));
        while let Some(room) = self.deliver(address, &mut command)? {
            _ = room.await;
        }
        answer.await.map_err(|_| AgentError::Unavailable)?
    }

    /// Queues the command. If the limit on loaded conversations has been reached, asks the conversation that has been
    /// idle longest to unload. The command is then kept, to be tried again after the returned wait.
    fn deliver(
        self: &Arc<Self>,
        Address { key, owner, is_kept }: &Address<'_>,
        command: &mut Option<Command>,
    ) -> Result<Option<oneshot::Receiver<()>>, AgentError> {
        // A task retires only under this lock and with nothing queued, so no command is lost.
        let mut conversations = self.conversations.lock();
        if !conversations.contains_key(key) {
            let slot = match self.slots.take() {
                Ok(slot) => slot,
                Err(full) => {
                    let idle = conversations.values_mut().filter(|handle| handle.idle_since.is_some());
                    let (oldest, (waiter, room)) = (idle.min_by_key(|handle| handle.idle_since), oneshot::channel());
                    return oldest.ok_or(full)?.enqueue(Command::MakeRoom(waiter)).map(|()| Some(room));
                }
            };
            let (commands, inbox) = mpsc::channel(QUEUED_COMMANDS);
            tokio::spawn(ConversationTask::new(self.clone(), key.clone(), *is_kept, slot).serve(inbox));
            conversations.insert(key.clone(), Handle { commands, idle_since: None, knows_owner: false });
        }
        if let Some((handle, command)) = conversations.get_mut(key).zip(command.take()) {
            if let Some((caller, name)) = owner.filter(|_| !handle.knows_owner) {
                handle.enqueue(Command::Introduce(caller.clone(), name.into()))?;
                handle.knows_owner = true;
            }
            handle.enqueue(command)?;
        }
        Ok(None)
    }

    fn note_idle(&self, key: &ConversationKey, since: Option<Instant>) {
        if let Some(handle) = self.conversations.lock().get_mut(key) {
            handle.idle_since = since;
        }
    }

    /// A command for a turn that is over is dropped.
    fn tell_turn(&self, caller: &Caller, turn: Uuid, command: impl FnOnce(Uuid) -> Command) -> Result<(), AgentError> {
        let log = self.log(caller, turn)?;
        let mut conversations = self.conversations.lock();
        conversations.get_mut(&log.conversation).map_or(Ok(()), |handle| handle.enqueue(command(log.id)))
    }

    /// Says whether the conversation's task may end.
    fn retire(&self, key: &ConversationKey, inbox: &mpsc::Receiver<Command>) -> bool {
        let mut conversations = self.conversations.lock();
        inbox.is_empty() && conversations.remove(key).is_some()
    }
}

impl Handle {
    fn enqueue(&mut self, command: Command) -> Result<(), AgentError> {
        self.idle_since = None;
        let full = |_| Refusal::Exhausted(Limit::QueuedRequests(QUEUED_COMMANDS)).into();
        self.commands.try_send(command).map_err(full)
    }
}
