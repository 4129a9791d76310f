//! The task behind one conversation.
//!
//! It does one slow step at a time, such as loading the thread or `turn/start`. Meanwhile the thread's events and
//! the callers' commands wait in their queues. So each is handled in order, and only once Codex has named the turn.

use std::{collections::VecDeque, sync::Arc, time::Instant};

use serde::de::IgnoredAny;
use serde_json::json;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::StreamExt;
use tracing::{debug, warn};
use uuid::Uuid;

use super::{
    calls::{self, Calls, Step},
    commands::Command,
    history,
    kit::Kit,
    queue::{self, Queued},
    record,
    state::{Active, Conversation, Parts},
    subscription::Subscription,
    thread::Thread,
    waiters::{Waiters, refused_steer},
};
use crate::{
    admission::{Caller, Slot},
    agent::{
        Agent, ConversationKey,
        cell_owners::Ticket,
        codex::{Params, TurnInfo},
        error::AgentError,
        events::{Event, Status, TurnResult},
        request::TurnRequest,
        thread_config::load_params,
        turn::{Origin, Output, Setup},
        turn_log::TurnLog,
        workspace::Claim,
    },
    app_server::{Connection, Incoming, RpcError},
    calls::{Gate, Scope},
    plumbing::{clock::sleep_until, heavy},
    telemetry::{Parent, Subject, Watch},
};

pub struct ConversationTask {
    pub(super) agent: Arc<Agent>,
    pub(super) caller: Caller,
    /// The caller's key. It is unknown until the caller has been introduced.
    pub(super) name: Option<String>,
    pub(super) key: ConversationKey,
    /// False for a throw-away thread.
    pub(super) is_kept: bool,
    pub(super) state: Conversation<Subscription, Waiters>,
    /// Empty unless a turn is running.
    pub(super) queue: VecDeque<Queued>,
    pub(super) kit: Kit,
    /// Made for the first turn.
    pub(super) ticket: Option<Ticket>,
    /// Held while the thread is loaded.
    pub(super) folder_claim: Option<Arc<Claim>>,
    _slot: Slot,
    /// Declared after the slot, so that it is dropped later and the request that waits for the slot finds it free.
    pub(super) waiting_for_room: Option<oneshot::Sender<()>>,
}

enum Stimulus {
    Command(Command),
    /// `None` when the connection has broken.
    Codex(Option<Incoming>),
    Stop,
    Shutdown,
    SteerRefused(Uuid),
    Call(Step),
    /// The queued turn at this place has been interrupted.
    Unqueue(usize),
    LinkUp,
    Timeout,
}

impl ConversationTask {
    pub fn new(agent: Arc<Agent>, key: ConversationKey, is_kept: bool, slot: Slot) -> Self {
        let state = Conversation::new(Instant::now(), agent.config.times.idle);
        let (caller, name, queue, kit, ticket, folder_claim, waiting_for_room) = Default::default();
        Self {
            agent,
            caller,
            name,
            key,
            is_kept,
            state,
            queue,
            kit,
            ticket,
            folder_claim,
            _slot: slot,
            waiting_for_room,
        }
    }

    pub async fn serve(mut self, mut inbox: mpsc::Receiver<Command>) {
        loop {
            let stimulus = self.next(&mut inbox).await;
            self.handle(stimulus).await;
            loop {
                if let Some(result) = self.flush().await {
                    self.end_turn(result).await;
                }
                if self.state.is_busy() || !self.start_queued().await {
                    break;
                }
            }
            self.ticket.iter().for_each(Ticket::note_approvals);
            if !self.state.is_busy() && !self.is_kept {
                self.unload_or_forget().await;
            }
            if self.state.is_at_rest() && self.agent.retire(&self.key, &inbox) {
                return;
            }
            self.waiting_for_room = None;
            if let Some(since) = self.state.idle_since() {
                self.agent.note_idle(&self.key, Some(since));
            }
        }
    }

    async fn next(&mut self, inbox: &mut mpsc::Receiver<Command>) -> Stimulus {
        let (is_busy, is_rejoining, deadline) =
            (self.state.is_busy(), self.state.is_rejoining(), self.state.poll_timeout());
        let Parts { subscription, active, .. } = self.state.parts();
        let (stop, steer_requests, calls) = match active {
            Some(Active { turn, waiters: Waiters { log, steer_requests, calls, .. } }) => {
                ((!turn.is_stopping()).then(|| log.stop.cancelled()), Some(steer_requests), Some(calls))
            }
            None => (None, None, None),
        };
        let events = subscription.map(|subscription| subscription.events.next());
        // Handle Codex's events before commands and timeouts, so that commands and timeouts act on the thread's current
        // state.
        tokio::select! {
            biased;
            Some(()) = async { stop?.await; Some(()) } => Stimulus::Stop,
            () = self.agent.closing.cancelled(), if is_busy => Stimulus::Shutdown,
            Some(incoming) = async { Some(events?.await) } => Stimulus::Codex(incoming),
            Some(place) = queue::interrupted(self.queue.iter()) => Stimulus::Unqueue(place),
            Some(step) = async { calls?.next_step().await } => Stimulus::Call(step),
            Some(command) = inbox.recv() => Stimulus::Command(command),
            Some(id) = async { refused_steer(steer_requests?).await } => Stimulus::SteerRefused(id),
            () = sleep_until(deadline) => Stimulus::Timeout,
            () = self.agent.link.until_up(), if is_rejoining => Stimulus::LinkUp,
        }
    }

    async fn handle(&mut self, stimulus: Stimulus) {
        let now = Instant::now();
        match (stimulus, self.state.parts().active.map(|active| &mut active.turn)) {
            (Stimulus::Command(command), _) => self.obey(command).await,
            (Stimulus::Codex(Some(incoming)), _) => self.receive(now, incoming),
            (Stimulus::Codex(None), _) => self.state.handle_unsubscribed(now),
            (Stimulus::LinkUp, _) => self.rejoin().await,
            (Stimulus::Unqueue(place), _) => self.drop_queued(place),
            (Stimulus::Call(step), _) => {
                if let Ok((thread, active)) = self.running() {
                    active.waiters.calls.handle_step(step, &thread.notes);
                }
            }
            (Stimulus::Stop, Some(turn)) => turn.interrupt(now),
            (Stimulus::Shutdown, Some(turn)) => {
                turn.interrupt(now);
                turn.abort("the host shut down before the turn ended");
            }
            (Stimulus::SteerRefused(id), Some(turn)) => turn.handle_steer_refused(id),
            (Stimulus::Timeout, Some(turn)) => turn.handle_timeout(now),
            (Stimulus::Timeout, None) => self.unload_or_forget().await,
            (Stimulus::Stop | Stimulus::Shutdown | Stimulus::SteerRefused(_), None) => {}
        }
    }

    fn receive(&mut self, now: Instant, Incoming { method, params: raw, responder }: Incoming) {
        let Ok(params) = serde_json::from_str::<Params>(raw.get()) else {
            return warn!(method, "ignoring a message from Codex that repeats a field");
        };
        if self.state.is_unasked_turn(&method, &params) {
            debug!("adopting a turn that Codex began by itself");
            self.adopt(Uuid::new_v4());
        }
        if let Some(active) = self.state.parts().active.filter(|_| method != "turn/completed") {
            active.enforce_budget(now);
        }
        let may_count = params.token_usage.is_some() || params.to_model.is_some();
        self.state.handle_message(now, &method, params, &raw, responder);
        if let Some(active) = self.state.parts().active.filter(|_| may_count) {
            active.count_tokens();
        }
    }

    /// A turn that Codex began by itself cannot be refused, so it takes nothing from its caller's quota.
    fn adopt(&mut self, id: Uuid) -> Option<&mut Active<Waiters>> {
        self.begin(self.new_log(id), Origin::Adopted, None, self.agent.turns.take().unwrap_or_default()).ok()
    }

    pub(super) fn new_log(&self, turn: Uuid) -> Arc<TurnLog> {
        TurnLog::new(turn, &self.caller, self.key.clone(), false)
    }

    pub(super) fn gate(&self, turn: Uuid) -> Gate {
        let gate = Gate::new(self.agent.host.policy.clone(), self.caller.clone(), Scope::Turn(turn.to_string()));
        Gate { toolbox: self.kit.toolbox.clone(), ..gate }
    }

    /// Registers a turn, before anything is asked of Codex for it.
    pub(super) fn begin(
        &mut self,
        log: Arc<TurnLog>,
        origin: Origin,
        request: Option<&TurnRequest>,
        slot: Slot,
    ) -> Result<&mut Active<Waiters>, AgentError> {
        let (gate, hosted_namespaces) = (Arc::new(self.gate(log.id)), self.thread()?.hosted.namespaces.clone());
        let Self { agent, caller, key, is_kept, state, kit, ticket, .. } = self;
        let setup = Setup {
            origin,
            times: agent.config.times,
            may_rejoin: *is_kept && agent.link.is_attached,
            shows_upstream_text: agent.config.shows_upstream_text,
        };
        let waiters = || {
            agent.note_idle(key, None);
            agent.logs.insert(log.id, log.clone());
            let parent = request.map_or(&Parent::default(), |request| &request.parent).clone();
            let watch = Watch::start(Subject::Turn, &parent, &log.id.to_string());
            let enrol = || agent.cell_owners.enrol(caller, agent.session_of(caller, key), !agent.link.is_attached);
            let ticket = ticket.get_or_insert_with(enrol);
            ticket.set_turn(Some((log.clone(), watch.as_parent())));
            *ticket.owner.tools.lock() = kit.script_tools();
            let calls = Calls::new(calls::Setup {
                host: agent.host.clone(),
                gate: gate.clone(),
                kit: kit.clone(),
                hosted_namespaces,
                owner: ticket.owner.clone(),
                log: log.clone(),
                span: watch.as_parent(),
                approval_time: agent.config.times.approval,
            });
            let (output_schema, account) =
                (request.and_then(|request| request.output_schema.clone()), agent.account_of(caller));
            let (steers, steer_requests, aliases, consents, spent) = Default::default();
            Waiters {
                log,
                steers,
                steer_requests,
                aliases,
                output_schema,
                gate,
                calls,
                consents,
                account,
                spent,
                watch,
                slot,
            }
        };
        let active = state.begin_turn(Instant::now(), setup, waiters).ok_or(AgentError::Busy)?;
        active.count_tokens();
        Ok(active)
    }

    /// Carries out what the turn wants. Returns its result, if it has ended.
    async fn flush(&mut self) -> Option<TurnResult> {
        let Parts { thread, subscription, active } = self.state.parts();
        let (thread, active) = thread.zip(active)?;
        let codex = subscription.map(|subscription| subscription.codex.clone());
        let (mut undelivered, mut ending) = (Vec::new(), None);
        while let Some(output) = active.turn.poll_output() {
            let waiters = &mut active.waiters;
            match (output, codex.clone()) {
                (Output::Event(Event::Result(result)), _) => ending = Some(result),
                (Output::Event(event), _) => active.publish(event, &thread.notes),
                (Output::Interrupt(turn), Some(codex)) => {
                    // "No active turn" only means that the turn ended first, so the reply does not matter.
                    let params = json!({ "threadId": thread.id, "turnId": turn });
                    tokio::spawn(async move { codex.request::<IgnoredAny>("turn/interrupt", params).await.is_ok() });
                }
                (Output::Interrupt(_), None) => {}
                (Output::Steer { turn, id, input }, codex) => {
                    let params = json!({
                        "threadId": thread.id,
                        "expectedTurnId": turn,
                        "clientUserMessageId": id.to_string(),
                        "input": input.0,
                    });
                    waiters.steer_requests.spawn(async move {
                        let Some(codex) = codex else { return Some(id) };
                        let reply = codex.request::<IgnoredAny>("turn/steer", params).await;
                        matches!(reply, Err(RpcError::Rejected(_) | RpcError::NotSent(_))).then_some(id)
                    });
                }
                (Output::Steered { id, delivered: true }, _) => {
                    thread.note_in_history(id);
                    self.agent.logs.insert(id, waiters.log.clone());
                    waiters.aliases.push(id);
                    waiters.steers.remove(&id).into_iter().flatten().for_each(|reply| _ = reply.send(Ok(true)));
                }
                (Output::Steered { id, delivered: false }, _) => undelivered.push(id),
            }
        }

        let Active { turn, waiters } = active;
        waiters.calls.check_next(&thread.notes);
        while let Some((call, reply)) = waiters.calls.poll_reply() {
            heavy::run(reply.len(), || turn.reply(Instant::now(), call, reply));
        }

        let is_in_doubt = ending
            .as_ref()
            .is_some_and(|result| matches!(&result.status, Status::Failed(error) if error.outcome_unknown));
        for id in undelivered {
            if let Some(codex) = codex.as_ref().filter(|_| !is_in_doubt) {
                // If this fails the record stays, and a retry is told that its outcome is unknown.
                _ = thread.erase_record(codex, id).await;
            }
            for reply in waiters.steers.remove(&id).into_iter().flatten() {
                _ = reply.send(if is_in_doubt {
                    Err(RpcError::Unknown("the turn was lost").into())
                } else {
                    Ok(false)
                });
            }
        }
        if ending.is_some() && !is_in_doubt {
            thread.note_in_history(waiters.log.id);
        }
        ending
    }

    async fn end_turn(&mut self, mut result: TurnResult) {
        let Some(waiters) = self.state.end_turn(Instant::now()) else { return };
        let Waiters { log, aliases, output_schema, gate, account, mut watch, slot, .. } = waiters;
        self.ticket.as_ref().inspect(|ticket| ticket.set_turn(None));
        if let Some(schema) = output_schema {
            let check = log.stop.run_until_cancelled(schema.apply(&self.agent.host, &self.caller, &mut result));
            let was_checked = self.agent.closing.run_until_cancelled(check).await.flatten().is_some();
            if !was_checked && result.status == Status::Completed {
                result.status = Status::Canceled;
            }
        }
        if let Status::Failed(error) = &result.status
            && self.thread().is_ok_and(|thread| thread.notes.add_failure(log.id, error))
        {
            self.save_notes().await;
        }
        if let Some((account, codex)) = account.zip(self.agent.link.connection()) {
            account.save(&codex).await;
        }
        watch.note("cellhost.caller", self.caller.name());
        watch.note("gen_ai.response.model", &result.model);
        watch.note_tokens(result.usage.map_or([0; 2], |usage| [usage.input_tokens, usage.output_tokens]));
        watch.end(record::note_ending(&gate, &log, &result));
        // A caller may start its next turn as soon as it has the result, so free the slot before sending the result.
        drop(slot);
        self.agent.note_idle(&self.key, self.state.idle_since());
        log.append(Event::Result(result));
        aliases.into_iter().chain([log.id]).for_each(|id| self.agent.logs.finish(id));
    }

    /// The connection on which the thread is loaded, unless it has broken.
    pub(super) fn loaded_on(&mut self) -> Option<Arc<Connection>> {
        self.state
            .parts()
            .subscription
            .map(|subscription| subscription.codex.clone())
            .filter(|codex| !codex.is_broken())
    }

    /// Subscribes the current connection to the thread, with all its settings, unless it is subscribed already.
    async fn load(&mut self) -> Result<Arc<Connection>, AgentError> {
        if let Some(codex) = self.loaded_on() {
            return Ok(codex);
        }
        self.state.handle_unsubscribed(Instant::now());
        let (agent, caller, codex, thread) =
            (self.agent.clone(), self.caller.clone(), self.connection()?, self.thread()?);
        let params = load_params(&codex, &agent.config, &caller, &thread.settings).await?;
        let subscription = Subscription::new(codex.clone(), &thread.id);
        thread.resume(&codex, params).await?;
        self.state.handle_subscribed(Instant::now(), subscription);
        Ok(codex)
    }

    /// Loads the thread for new work. On a shared app-server, the thread may be in a turn that this host has not seen.
    pub(super) async fn load_and_look(&mut self) -> Result<Arc<Connection>, AgentError> {
        let may_have_missed_a_turn = self.loaded_on().is_none() && self.agent.link.is_attached;
        let codex = self.load().await?;
        if may_have_missed_a_turn
            && let Some(newest) =
                history::find(&codex, &self.thread()?.id, |_| true).await?.filter(TurnInfo::is_running)
        {
            let id = newest.client_ids().next().filter(|&id| self.agent.logs.get(id).is_none());
            if let Some(active) = self.adopt(id.unwrap_or_else(Uuid::new_v4)) {
                active.turn.handle_start_reply(Instant::now(), Ok(newest));
            }
        }
        Ok(codex)
    }

    async fn rejoin(&mut self) {
        let found = async {
            let codex = self.load().await?;
            let (thread, active) = self.running()?;
            let (codex_id, id) = (active.turn.codex_id(), active.waiters.log.id);
            let is_ours = |turn: &TurnInfo| Some(turn.id()) == codex_id || turn.client_ids().any(|client| client == id);
            Ok(history::find(&codex, &thread.id, is_ours).await?)
        }
        .await;
        let Some(Active { turn, .. }) = self.state.parts().active else { return };
        match found {
            Ok(Some(info)) if info.is_running() => turn.handle_rejoined(Instant::now()),
            Ok(Some(info)) => turn.handle_history(&info),
            // The link broke again, and may yet come back.
            Err(AgentError::Unavailable | AgentError::Rpc(_)) if self.agent.link.connection().is_none() => {}
            Ok(None) | Err(_) => turn.abort("the link to Codex broke, and the turn was not found afterwards"),
        }
    }

    /// If this fails, the thread stays loaded.
    pub(super) async fn unload(&mut self) -> Result<(), AgentError> {
        if let Some(codex) = self.loaded_on() {
            self.thread()?.unload(&codex).await?;
        }
        self.folder_claim = None;
        self.state.handle_unsubscribed(Instant::now());
        Ok(())
    }

    pub(super) async fn unload_or_forget(&mut self) {
        if let Err(error) = self.unload().await {
            debug!("cannot unload a thread: {error}");
        }
        self.state.forget_thread(Instant::now());
    }

    pub(super) fn connection(&self) -> Result<Arc<Connection>, AgentError> {
        self.agent.connection()
    }

    pub(super) fn thread(&mut self) -> Result<&mut Thread, AgentError> {
        self.state.parts().thread.ok_or(AgentError::Unavailable)
    }

    pub(super) fn running(&mut self) -> Result<(&mut Thread, &mut Active<Waiters>), AgentError> {
        let Parts { thread, active, .. } = self.state.parts();
        thread.zip(active).ok_or(AgentError::Unavailable)
    }
}
