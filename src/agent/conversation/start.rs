//! The way from a request to a turn: joining an earlier turn, steering, queueing, or setting a thread up for a new one.

use std::{sync::Arc, time::Instant};

use serde_json::json;
use tokio::sync::oneshot;
use tracing::warn;
use uuid::Uuid;

use super::{
    history, kit::Kit, state::Active, subscription::Subscription, task::ConversationTask, thread::Thread,
    waiters::Waiters,
};
use crate::{
    admission::{Refusal, Slot},
    agent::{
        codex::Begun,
        error::{AgentError, ErrorKind, TurnError},
        events::{Event, Status, TurnResult},
        output_schema::OutputSchema,
        policy::{ConversationSettings, Wishes},
        request::{IfBusy, TurnRequest},
        script_host,
        thread_config::{self, load_params},
        tools::Tools,
        turn::Origin,
        turn_log::{Reader, TurnLog},
        workspace,
    },
    app_server::{CodexHome, Connection, RpcError},
};

pub enum Started {
    Turn(Reader),
    Steering { reader: Reader, delivered: oneshot::Receiver<Result<bool, AgentError>> },
}

impl ConversationTask {
    /// `queued` is the log of a turn that has waited in the queue.
    pub(super) async fn run(
        &mut self,
        id: Uuid,
        request: &Arc<TurnRequest>,
        queued: Option<&Arc<TurnLog>>,
    ) -> Result<Started, AgentError> {
        if let Some(joined) = queued.is_none().then(|| self.join(id, request)).flatten() {
            return Ok(joined);
        }
        // A request to a busy conversation starts no new turn now, so it needs no turn slot.
        let slot = if self.state.is_busy() { Slot::default() } else { self.agent.admit_turn(&self.caller)? };
        self.look_up().await?;
        let (is_repeatable, codex) = (!request.request_id.is_empty(), self.connection());
        let is_repeat = match self.state.parts().thread {
            Some(thread) if is_repeatable => thread.has_recorded(&*codex?, id).await?,
            _ => false,
        };
        // A repeat must not undo a change that was made after its first try.
        let settings = if is_repeat { self.settle(&Wishes::default())? } else { self.settle(&request.wishes)? };
        let difference = self.difference(&settings, request).filter(|_| !is_repeat);
        if let Some(field) = difference.filter(|_| !request.updates) {
            return Err(AgentError::Fixed(field));
        }
        match self.state.is_busy() {
            false if is_repeat => self.claim_folder(&settings)?,
            false => self.prepare(&settings, request, difference.is_some()).await?,
            true if request.if_busy == IfBusy::Queue && !is_repeat => return self.enqueue(id, request, queued),
            true if difference.is_some() => return Err(AgentError::Busy),
            true if self.loaded_on().is_none() => return Err(AgentError::Unavailable),
            true => {}
        }

        let codex = self.load_and_look().await?;
        if let Some(joined) = queued.is_none().then(|| self.join(id, request)).flatten() {
            return Ok(joined);
        }
        match (is_repeat, self.state.is_busy(), request.if_busy) {
            (true, ..) if queued.is_some() => return Err(Refusal::IdReused("request_id").into()),
            (true, ..) => return Ok(Started::Turn(self.recall(&codex, id, request).await?.of_a_repeat())),
            (_, true, IfBusy::Queue) => return self.enqueue(id, request, queued),
            (_, true, IfBusy::Steer) if request.output_schema.is_none() => {}
            (_, true, _) => return Err(AgentError::Busy),
            (_, false, _) => {
                let thread = self.thread()?;
                let model = settings.model.clone().or(thread.settings.model.clone());
                thread.change_model(&codex, ConversationSettings { model, ..settings }).await?;
            }
        }
        request.acceptance.accept().await;
        if is_repeatable {
            // If the thread has just been replaced, this reads the history that pruning its records relies on.
            self.thread()?.has_recorded(&codex, id).await?;
            self.thread()?.record(&codex, id).await?;
        }
        match self.state.parts().active {
            Some(active) => Ok(steer_as_run(active, id, request)),
            None => {
                let log = queued.cloned().unwrap_or_else(|| self.new_log(id));
                self.start(codex, log, request, slot).await.map(Started::Turn)
            }
        }
    }

    pub(super) fn settle(&mut self, wishes: &Wishes) -> Result<ConversationSettings, AgentError> {
        let stored = self.state.parts().thread.map(|thread| &thread.settings);
        self.agent.config.policies.of(&self.caller).settle(stored, wishes)
    }

    /// The first thing that the request wants otherwise than the thread has it.
    fn difference(&mut self, settings: &ConversationSettings, request: &TurnRequest) -> Option<&'static str> {
        let thread = self.state.parts().thread?;
        let has_other_tools =
            || request.tools.as_ref().is_some_and(|tools| tools.fingerprint() != thread.tools_fingerprint);
        thread.settings.first_difference(settings).or_else(|| has_other_tools().then_some("tools"))
    }

    /// Makes sure that the idle conversation has a thread with these settings and tools, and a kit to serve them.
    async fn prepare(
        &mut self,
        settings: &ConversationSettings,
        request: &TurnRequest,
        differs: bool,
    ) -> Result<(), AgentError> {
        self.check_budget().await?;
        thread_config::check_instructions(&*self.connection()?, &self.agent).await?;
        let mut kit = self.pack_kit(settings, request).await?;
        match self.state.parts().thread.map(|thread| thread.hosted == kit.hosted.mark) {
            None => self.create(settings, request, &kit).await?,
            Some(_) if differs => self.change(settings, request, &kit).await?,
            Some(true) => self.claim_folder(settings)?,
            // The lists of the host's servers are not the caller's doing. So a conversation follows them without being
            // asked, and goes on with its old list if it cannot.
            Some(false) => {
                if let Err(error) = self.change(settings, request, &kit).await {
                    warn!("a conversation keeps an earlier list of the host's tools: {error}");
                    self.claim_folder(settings)?;
                }
            }
        }
        self.add_schemas(&mut kit, request).await?;
        self.kit = kit;
        Ok(())
    }

    pub(super) async fn check_budget(&mut self) -> Result<(), AgentError> {
        let Some(account) = self.agent.account_of(&self.caller) else { return Ok(()) };
        account.admit(&*self.connection()?).await
    }

    pub(super) fn claim_folder(&mut self, settings: &ConversationSettings) -> Result<(), AgentError> {
        // The claim comes first, so that no shell can change the folder between the check and its use.
        self.folder_claim = self.agent.folder_claims.take(settings)?;
        workspace::check_writable(settings, self.connection()?.home().map(CodexHome::folder))
    }

    /// Handles a repeat of a request that this host has seen.
    fn join(&mut self, id: Uuid, request: &TurnRequest) -> Option<Started> {
        match self.agent.logs.get(id) {
            Some(log) if log.id == id => Some(Started::Turn(log.hold(request.detach).of_a_repeat())),
            Some(steered) => Some(Started::Turn(steered.read_after(0).of_a_repeat())),
            None => {
                let active = self.state.parts().active.filter(|active| active.waiters.steers.contains_key(&id))?;
                let (reader, delivered) = steer(active, id, request);
                Some(Started::Steering { reader: reader.of_a_repeat(), delivered })
            }
        }
    }

    /// Handles a repeat of a request that an earlier host recorded.
    async fn recall(&mut self, codex: &Connection, id: Uuid, request: &TurnRequest) -> Result<Reader, AgentError> {
        let found =
            history::find(codex, &self.thread()?.id, |turn| turn.client_ids().any(|client| client == id)).await?;
        let first_id = found.as_ref().and_then(|turn| turn.client_ids().next());
        let unknown = |why| TurnResult::bare(Status::Failed(TurnError::unknown(ErrorKind::LinkLost, why)));
        let mut result = match (found, self.state.parts().active) {
            (Some(turn), Some(active)) if turn.is_running() => return Ok(active.waiters.log.read_after(0)),
            (Some(turn), _) => TurnResult::from_history(&turn, self.agent.config.shows_upstream_text),
            (None, _) => unknown("this request was recorded, but its turn is missing from Codex's history"),
        };
        match &request.output_schema {
            Some(schema) => schema.apply(&self.agent.host, &self.caller, &mut result).await,
            None => self.thread()?.notes.correct(first_id, &mut result),
        }
        let log = self.new_log(id);
        log.append(Event::Result(result));
        Ok(log.read_after(0))
    }

    async fn create(
        &mut self,
        settings: &ConversationSettings,
        request: &TurnRequest,
        kit: &Kit,
    ) -> Result<(), AgentError> {
        self.claim_folder(settings)?;
        let (agent, caller, codex, none) =
            (self.agent.clone(), self.caller.clone(), self.connection()?, Tools::default());
        let own = request.tools.as_ref().unwrap_or(&none);
        let (tools, _charge) = self.declare(own, kit)?;
        let mut thread = Thread::new(String::new(), settings.clone(), own.fingerprint(), self.is_kept);
        thread.hosted = kit.hosted.mark.clone();
        thread.create(&codex, load_params(&codex, &agent.config, &caller, settings).await?, tools).await?;
        if self.is_kept
            && let Err(error) = thread.store(&codex, &self.key, self.name.as_deref().map(|name| (&caller, name))).await
        {
            _ = thread.delete(&codex).await;
            return Err(error.into());
        }
        let subscription = Subscription::new(codex, &thread.id);
        self.state.handle_created(Instant::now(), thread, subscription);
        Ok(())
    }

    async fn start(
        &mut self,
        codex: Arc<Connection>,
        log: Arc<TurnLog>,
        request: &TurnRequest,
        slot: Slot,
    ) -> Result<Reader, AgentError> {
        let (id, agent, caller) = (log.id, self.agent.clone(), self.caller.clone());
        let reader = self.begin(log, Origin::Asked, Some(request), slot)?.waiters.log.hold(request.detach);
        let trace = self.ticket.as_ref().map(|ticket| ticket.traceparent());
        let has_tools = !self.kit.schemas.is_empty() || !self.kit.hosted.mark.is_empty();
        let rules = script_host::rules_for_model(
            self.kit.runs_scripts_here,
            has_tools,
            &self.kit.hosted.mcp_namespaces(),
            &self.agent.host.modules,
        );
        let (thread, active) = self.running()?;
        let params = json!({
            "additionalContext": rules,
            "threadId": thread.id,
            "clientUserMessageId": id.to_string(),
            "input": request.input.0,
            "model": thread.settings.model,
            "effort": thread.settings.effort,
            "summary": request.wants_summaries.then_some("auto"),
            "cwd": thread.settings.cwd.as_ref().map(|cwd| cwd.to_string_lossy()),
            "outputSchema": request.output_schema.as_ref().map(OutputSchema::json),
        });
        let mut begun = codex.request_in_trace::<Begun>("turn/start", &params, trace.as_deref()).await;
        // Somebody else has unloaded the thread.
        if matches!(&begun, Err(RpcError::Rejected(rejection)) if rejection.message.starts_with("thread not found"))
            && let Ok(loading) = load_params(&codex, &agent.config, &caller, &thread.settings).await
            && thread.resume(&codex, loading).await.is_ok()
        {
            begun = codex.request_in_trace("turn/start", &params, trace.as_deref()).await;
        }
        if let Err(RpcError::Rejected(_) | RpcError::NotSent(_)) = begun {
            // Nothing ran, so erase the record to allow a retry. If the record cannot be erased, the retry is refused.
            agent.logs.remove(id);
            _ = thread.erase_record(&codex, id).await;
        }
        let shows_text = agent.config.shows_upstream_text;
        active.turn.handle_start_reply(
            Instant::now(),
            begun.map(|begun| begun.turn).map_err(|error| TurnError::of_start(&error, shows_text)),
        );
        Ok(reader)
    }
}

fn steer_as_run(active: &mut Active<Waiters>, id: Uuid, request: &TurnRequest) -> Started {
    let (reader, delivered) = steer(active, id, request);
    Started::Steering { reader, delivered }
}

fn steer(
    active: &mut Active<Waiters>,
    id: Uuid,
    request: &TurnRequest,
) -> (Reader, oneshot::Receiver<Result<bool, AgentError>>) {
    let (reply, delivered) = oneshot::channel();
    active.steer(id, request.input.clone(), reply);
    (active.waiters.log.join(), delivered)
}
