//! What callers ask of a conversation.

use std::{sync::Arc, time::Instant};

use serde_json::json;
use tokio::sync::oneshot;
use uuid::Uuid;

use super::{Conversation, Loaded, Reply, Running, history, thread::Thread};
use crate::{
    agent::{
        codex::{Begun, TurnInfo, Usage},
        error::{AgentError, ErrorKind, TurnError},
        events::{Event, Status, TurnResult},
        journal::{Journal, Reader},
        policy::{Settings, Wishes},
        request::{Input, TurnRequest},
        turn::{Answer, Origin},
    },
    app_server::{Connection, RpcError},
    limits::Limit,
    quota::Slot,
    refusal::Refusal,
};

const WAITING_STEERS: usize = 64;

pub enum Command {
    Run { id: Uuid, request: Arc<TurnRequest>, reply: Reply<Started> },
    Steer { turn: Uuid, input: Input, reply: Reply<bool> },
    Answer { turn: Uuid, question: Uuid, answer: Answer },
    Describe(Reply<Description>),
    Compact(Reply<Reader>),
    Close(Reply<()>),
    Delete(Reply<()>),
}

pub enum Started {
    Turn(Reader),
    Steering { reader: Reader, delivered: oneshot::Receiver<Result<bool, AgentError>> },
}

pub struct Description {
    pub thread: String,
    pub settings: Settings,
    pub running_turn: Option<Uuid>,
    pub is_loaded: bool,
}

impl Conversation {
    /// A caller that has gone needs no reply. If a reply held its turn, dropping it interrupts that.
    pub(super) async fn obey(&mut self, command: Command) {
        let running = |turn| move |running: &&mut Running| running.journal.id == turn;
        match command {
            Command::Run { reply, .. } if reply.is_closed() => {}
            Command::Run { id, request, reply } => _ = reply.send(self.run(id, &request).await),
            Command::Steer { turn, input, reply } => {
                if let Some(running) = self.running.as_mut().filter(running(turn)) {
                    running.steer(Uuid::new_v4(), input, reply);
                }
            }
            Command::Answer { turn, question, answer } => {
                if let Some(running) = self.running.as_mut().filter(running(turn)) {
                    running.journal.mark_answered(question);
                    running.turn.answer(Instant::now(), question, answer);
                }
            }
            Command::Describe(reply) => _ = reply.send(self.describe().await),
            Command::Compact(reply) => _ = reply.send(self.compact().await),
            Command::Close(reply) => _ = reply.send(self.close().await),
            Command::Delete(reply) => _ = reply.send(self.delete().await),
        }
    }

    async fn run(&mut self, id: Uuid, request: &TurnRequest) -> Result<Started, AgentError> {
        if let Some(joined) = self.join(id, request) {
            return Ok(joined);
        }
        // A busy conversation gives another answer, or is steered, which takes no slot.
        let slot = if self.running.is_none() { self.agent.admit_turn(&self.caller)? } else { Slot::default() };
        self.look_up().await?;
        let settings =
            self.agent.config.policy.settle(self.thread.as_ref().map(|thread| &thread.settings), &request.wishes)?;
        match &self.thread {
            None => self.create(settings.clone(), request).await?,
            Some(thread) if request.tools.0.is_empty() || request.tools.fingerprint() == thread.tools_fingerprint => {}
            Some(_) => return Err(AgentError::Fixed("tools")),
        }
        if self.running.is_some() && self.loaded.is_none() {
            return Err(AgentError::Unavailable);
        }
        let codex = self.load_and_look().await?;
        if let Some(joined) = self.join(id, request) {
            return Ok(joined);
        }
        let thread = self.thread.as_mut().ok_or(AgentError::Unavailable)?;
        let is_repeatable = !request.request_id.is_empty();
        if is_repeatable && thread.has_recorded(&codex, id).await? {
            return self.recall(&codex, id, request).await.map(Started::Turn);
        }
        if self.running.is_some() && (!request.steers || request.output_schema.is_some()) {
            return Err(AgentError::Busy);
        }
        if self.running.is_none() {
            let model = settings.model.clone().or(thread.settings.model.clone());
            thread.change_model(&codex, Settings { model, ..settings }).await?;
        }
        if is_repeatable {
            thread.record(&codex, id).await?;
        }
        match &mut self.running {
            Some(running) => Ok(running.steer_as_run(id, request)),
            None => self.start(codex, id, request, slot).await.map(Started::Turn),
        }
    }

    /// A repeat of a request that this host has seen.
    fn join(&mut self, id: Uuid, request: &TurnRequest) -> Option<Started> {
        match self.agent.journals.get(id) {
            Some(journal) if journal.id == id => Some(Started::Turn(journal.hold(request.detach))),
            Some(steered) => Some(Started::Turn(steered.read_after(0))),
            None => Some(
                self.running.as_mut().filter(|running| running.steers.contains_key(&id))?.steer_as_run(id, request),
            ),
        }
    }

    /// A repeat of a request that an earlier host recorded.
    async fn recall(&self, codex: &Connection, id: Uuid, request: &TurnRequest) -> Result<Reader, AgentError> {
        let thread = self.thread.as_ref().ok_or(AgentError::Unavailable)?;
        let unknown = |why| TurnResult::bare(Status::Failed(TurnError::unknown(ErrorKind::LinkLost, why)));
        let mut result = match (
            history::find(codex, &thread.id, |turn| turn.client_ids().any(|client| client == id)).await?,
            &self.running,
        ) {
            (Some(turn), Some(running)) if turn.is_running() => return Ok(running.journal.read_after(0)),
            (Some(turn), _) => TurnResult::from_history(&turn, self.agent.config.shows_upstream_text),
            (None, _) => unknown("this request was recorded, but its turn is missing from Codex's history"),
        };
        request.output_schema.as_ref().inspect(|schema| schema.apply(&mut result));
        let journal = Journal::new(id, self.caller.name().into(), self.key.clone());
        journal.append(Event::Result(result));
        Ok(journal.read_after(0))
    }

    async fn create(&mut self, settings: Settings, request: &TurnRequest) -> Result<(), AgentError> {
        let codex = self.connection()?;
        let thread = Thread::create(&codex, self.is_kept.then_some(&self.key), settings, &request.tools).await?;
        (self.loaded, self.usage_total) = (Some(Loaded::follow(codex, &thread.id)), Some(Usage::default()));
        self.thread = Some(thread);
        Ok(())
    }

    async fn start(
        &mut self,
        codex: Arc<Connection>,
        id: Uuid,
        request: &TurnRequest,
        slot: Slot,
    ) -> Result<Reader, AgentError> {
        let reader = self.begin(id, Origin::Asked, Some(request), slot).journal.hold(request.detach);
        let (running, thread) = self.running.as_mut().zip(self.thread.as_mut()).ok_or(AgentError::Unavailable)?;
        let params = json!({
            "threadId": thread.id,
            "clientUserMessageId": id.to_string(),
            "input": request.input.0,
            "model": thread.settings.model,
            "effort": thread.settings.effort,
            "outputSchema": request.output_schema.as_ref().map(|schema| &schema.json),
        });
        let mut begun = codex.request::<Begun>("turn/start", params.clone()).await;
        // Somebody else has unloaded the thread.
        if matches!(&begun, Err(RpcError::Rejected(rejection)) if rejection.message.starts_with("thread not found"))
            && thread.resume(&codex).await.is_ok()
        {
            begun = codex.request("turn/start", params).await;
        }
        if let Err(RpcError::Rejected(_) | RpcError::NotSent(_)) = begun {
            // Nothing ran, so a retry may. If the record cannot be erased, the retry is refused instead.
            self.agent.journals.remove(id);
            _ = thread.erase_record(&codex, id).await;
        }
        let shows_text = self.agent.config.shows_upstream_text;
        running.turn.handle_start_reply(
            Instant::now(),
            begun.map(|begun| begun.turn).map_err(|error| TurnError::of_start(&error, shows_text)),
        );
        Ok(reader)
    }

    async fn look_up(&mut self) -> Result<(), AgentError> {
        if self.thread.is_none() && self.is_kept {
            self.thread = Thread::find(&*self.connection()?, &self.key).await?;
        }
        Ok(())
    }

    async fn existing(&mut self) -> Result<&Thread, AgentError> {
        self.look_up().await?;
        Ok(self.thread.as_ref().ok_or(Refusal::Unknown("conversation"))?)
    }

    fn check_idle(&self) -> Result<(), AgentError> {
        if self.running.is_some() { Err(AgentError::Busy) } else { Ok(()) }
    }

    async fn describe(&mut self) -> Result<Description, AgentError> {
        let (running_turn, is_loaded) =
            (self.running.as_ref().map(|running| running.journal.id), self.loaded.is_some());
        let thread = self.existing().await?;
        Ok(Description { thread: thread.id.clone(), settings: thread.settings.clone(), running_turn, is_loaded })
    }

    async fn compact(&mut self) -> Result<Reader, AgentError> {
        // Codex would interrupt a running turn.
        self.check_idle()?;
        let agent = self.agent.clone();
        agent.config.policy.settle(Some(&self.existing().await?.settings), &Wishes::default())?;
        let codex = self.load_and_look().await?;
        self.check_idle()?;
        let reader =
            self.begin(Uuid::new_v4(), Origin::Compaction, None, agent.admit_turn(&self.caller)?).journal.hold(false);
        let (running, thread) = self.running.as_mut().zip(self.thread.as_ref()).ok_or(AgentError::Unavailable)?;
        // The reply names no turn. The next to start is this one.
        let begun = thread.call(&codex, "thread/compact/start", json!({})).await.map(|()| TurnInfo::default());
        running.turn.handle_start_reply(
            Instant::now(),
            begun.map_err(|error| TurnError::of_start(&error, agent.config.shows_upstream_text)),
        );
        Ok(reader)
    }

    async fn close(&mut self) -> Result<(), AgentError> {
        self.check_idle()?;
        self.existing().await?;
        Ok(self.unload().await?)
    }

    async fn delete(&mut self) -> Result<(), AgentError> {
        self.check_idle()?;
        let codex = self.connection()?;
        self.existing().await?.delete(&codex).await?;
        self.agent.journals.remove_conversation(&self.key);
        (self.thread, self.loaded, self.usage_total) = (None, None, None);
        Ok(())
    }
}

impl Running {
    fn steer(&mut self, id: Uuid, input: Input, reply: Reply<bool>) {
        if self.steers.values().map(Vec::len).sum::<usize>() >= WAITING_STEERS {
            _ = reply.send(Err(Refusal::Exhausted(Limit::Count("turn's waiting steers", WAITING_STEERS)).into()));
            return;
        }
        if !self.steers.contains_key(&id) {
            self.turn.steer(id, input);
        }
        self.steers.entry(id).or_default().push(reply);
    }

    fn steer_as_run(&mut self, id: Uuid, request: &TurnRequest) -> Started {
        let (reply, delivered) = oneshot::channel();
        self.steer(id, request.input.clone(), reply);
        Started::Steering { reader: self.journal.join(), delivered }
    }
}
