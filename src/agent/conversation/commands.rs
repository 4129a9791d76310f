//! What callers ask of a conversation.

use std::{
    sync::Arc,
    time::{Instant, SystemTime},
};

use cellhost_sandbox::Held;
use serde_json::json;
use tokio::sync::oneshot;
use tracing::warn;
use uuid::Uuid;

use super::{
    copies::Draft, notes::Notes, start::Started, state::Parts, task::ConversationTask, thread::Thread, waiters::Reply,
};
use crate::{
    admission::{Acceptance, Caller, Refusal},
    agent::{
        codex::{ThreadInfo, TurnInfo},
        error::{AgentError, TurnError},
        policy::{ConversationSettings, Wishes},
        request::{Input, TurnRequest},
        turn::{Answer, Decision, Origin},
        turn_log::Reader,
    },
    plumbing::heavy,
};

pub enum Command {
    /// Says whose conversation this is, and what its caller calls it. It comes before that caller's other commands.
    Introduce(Caller, String),
    Run {
        id: Uuid,
        request: Arc<TurnRequest>,
        reply: Reply<Started>,
    },
    Steer {
        turn: Uuid,
        input: Input,
        reply: Reply<bool>,
    },
    Answer {
        turn: Uuid,
        question: Uuid,
        answer: Held<Answer>,
    },
    Describe(Reply<Description>),
    Compact(Acceptance, Reply<Reader>),
    Close(Reply<()>),
    Delete(Acceptance, Reply<()>),
    /// Delete the conversation if its history has not changed since this time. The reply says whether it was deleted.
    Expire(SystemTime, Reply<bool>),
    DraftFork(Option<Uuid>, Reply<Box<Draft>>),
    BecomeFork(Box<Draft>, Reply<()>),
    /// Delete the copy of a fork that failed.
    Tidy(Reply<()>),
    /// Unload the conversation if it is still idle. The sender is dropped when the conversation's slot is free, or when
    /// it is clear that the slot stays taken.
    MakeRoom(oneshot::Sender<()>),
}

pub struct Description {
    pub thread: String,
    pub settings: ConversationSettings,
    pub running_turn: Option<Uuid>,
    pub queued_turns: Vec<Uuid>,
    pub is_loaded: bool,
    pub(super) notes: Notes,
}

impl ConversationTask {
    /// A caller that has gone needs no reply. If the reply held a turn's reader, dropping it interrupts that turn.
    pub(super) async fn obey(&mut self, command: Command) {
        match command {
            Command::Introduce(caller, name) => (self.caller, self.name) = (caller, Some(name)),
            Command::Run { reply, .. } if reply.is_closed() => {}
            Command::Run { id, request, reply } => {
                _ = reply.send(heavy::drive(request.charge.get(), self.run(id, &request, None)).await);
            }
            Command::Steer { turn, input, reply } => {
                if let Some(active) = self.state.parts().active.filter(|active| active.waiters.log.id == turn) {
                    active.steer(Uuid::new_v4(), input, reply);
                }
            }
            Command::Answer { turn, question, answer } => self.answer(turn, question, answer).await,
            Command::Describe(reply) => _ = reply.send(self.describe().await),
            Command::Compact(acceptance, reply) => _ = reply.send(self.compact(&acceptance).await),
            Command::Close(reply) => _ = reply.send(self.close().await),
            Command::Delete(acceptance, reply) => _ = reply.send(self.delete(&acceptance).await),
            Command::Expire(cutoff, reply) => _ = reply.send(self.expire(cutoff).await),
            Command::DraftFork(last_turn, reply) => _ = reply.send(self.draft_fork(last_turn).await),
            Command::BecomeFork(draft, reply) => _ = reply.send(self.become_fork(draft).await),
            Command::Tidy(reply) => _ = reply.send(self.look_up().await.and(self.tidy().await)),
            Command::MakeRoom(waiter) if !self.state.is_busy() => {
                self.unload_or_forget().await;
                self.waiting_for_room = Some(waiter);
            }
            Command::MakeRoom(_) => {}
        }
    }

    async fn answer(&mut self, turn: Uuid, question: Uuid, answer: Held<Answer>) {
        let Some((thread, active)) = self.running().ok().filter(|(_, active)| active.waiters.log.id == turn) else {
            return;
        };
        let is_lasting = matches!(*answer, Answer::Approval(Decision::RestOfConversation));
        heavy::run(answer.bytes(), || active.answer(question, answer.release(), &mut thread.notes));
        if is_lasting {
            self.save_notes().await;
        }
    }

    /// If this fails, the notes still hold while the conversation is loaded.
    pub(super) async fn save_notes(&mut self) {
        let saved = async {
            let codex = self.connection()?;
            Ok::<_, AgentError>(self.thread()?.save_notes(&codex).await?)
        };
        if let Err(error) = saved.await {
            warn!("cannot store a lasting approval or a failed output schema with its conversation: {error}");
        }
    }

    /// Finds the conversation's thread, if it has one.
    pub(super) async fn look_up(&mut self) -> Result<(), AgentError> {
        if self.state.parts().thread.is_some() || !self.is_kept {
            return Ok(());
        }
        let codex = self.connection()?;
        let Some(mut thread) = Thread::find(&codex, &self.key).await? else { return Ok(()) };
        thread.list(&codex, self.name.as_deref().map(|name| (&self.caller, name))).await?;
        self.state.handle_found(thread);
        // A leftover that stays has been logged, and does not hinder the conversation.
        _ = self.tidy().await;
        Ok(())
    }

    pub(super) async fn existing(&mut self) -> Result<&Thread, AgentError> {
        self.look_up().await?;
        Ok(self.state.parts().thread.ok_or(Refusal::Unknown("conversation"))?)
    }

    fn check_idle(&self) -> Result<(), AgentError> {
        if self.state.is_busy() { Err(AgentError::Busy) } else { Ok(()) }
    }

    async fn describe(&mut self) -> Result<Description, AgentError> {
        let Parts { subscription, active, .. } = self.state.parts();
        let (running_turn, is_loaded) = (active.map(|active| active.waiters.log.id), subscription.is_some());
        let queued_turns = self.queue.iter().map(|queued| queued.log.id).collect();
        let Thread { id, settings, notes, .. } = self.existing().await?;
        let (thread, settings, notes) = (id.clone(), settings.clone(), notes.clone());
        Ok(Description { thread, settings, running_turn, queued_turns, is_loaded, notes })
    }

    async fn compact(&mut self, acceptance: &Acceptance) -> Result<Reader, AgentError> {
        // Refuse if a turn is running, because Codex would interrupt it.
        self.check_idle()?;
        self.existing().await?;
        let (agent, settings) = (self.agent.clone(), self.settle(&Wishes::default())?);
        self.check_budget().await?;
        self.claim_folder(&settings)?;
        let codex = self.load_and_look().await?;
        self.check_idle()?;
        let (log, slot) = (self.new_log(Uuid::new_v4()), agent.admit_turn(&self.caller)?);
        acceptance.accept().await;
        let reader = self.begin(log, Origin::Compaction, None, slot)?.waiters.log.hold(false);
        let (thread, active) = self.running()?;
        // Codex's reply has no turn id. The next turn that starts is taken to be this compaction.
        let begun = thread.call(&codex, "thread/compact/start", json!({})).await.map(|()| TurnInfo::default());
        active.turn.handle_start_reply(
            Instant::now(),
            begun.map_err(|error| TurnError::of_start(&error, agent.config.shows_upstream_text)),
        );
        Ok(reader)
    }

    async fn close(&mut self) -> Result<(), AgentError> {
        self.check_idle()?;
        self.existing().await?;
        self.unload().await
    }

    async fn delete(&mut self, acceptance: &Acceptance) -> Result<(), AgentError> {
        self.check_idle()?;
        let codex = self.connection()?;
        self.existing().await?;
        // The thread has the only record of its leftovers, which hold the same history.
        self.tidy().await?;
        acceptance.accept().await;
        if let Some(session) = self.agent.session_of(&self.caller, &self.key) {
            self.agent.host.ledger.delete_session(&session).await?;
        }
        self.thread()?.delete(&codex).await?;
        self.agent.logs.remove_conversation(&self.key);
        self.state.forget_thread(Instant::now());
        Ok(())
    }

    async fn expire(&mut self, cutoff: SystemTime) -> Result<bool, AgentError> {
        self.look_up().await?;
        let (codex, is_busy) = (self.connection()?, self.state.is_busy());
        let Some(thread) = self.state.parts().thread.filter(|_| !is_busy) else { return Ok(false) };
        if ThreadInfo::read(&codex, &thread.id).await?.updated() >= cutoff {
            return Ok(false);
        }
        self.delete(&Acceptance::default()).await.map(|()| true)
    }
}
