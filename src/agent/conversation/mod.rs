//! The task behind one conversation.
//!
//! It awaits each slow step, such as loading the thread or `turn/start`, in line. Meanwhile the
//! thread's events and the callers' commands wait in their queues, so each is handled in order and
//! only once the turn that it may belong to has a name.

mod commands;
mod history;
mod thread;

use std::{collections::HashMap, sync::Arc, time::Instant};

use serde::de::IgnoredAny;
use serde_json::json;
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinSet,
};
use tokio_stream::StreamExt;
use tracing::{debug, warn};
use uuid::Uuid;

use self::thread::Thread;
pub use self::{
    commands::{Command, Description, Started},
    history::{Page, list_turns},
};
use super::{
    Agent, Key,
    codex::{Params, Usage},
    error::AgentError,
    events::{Event, Status, TurnResult},
    journal::Journal,
    request::TurnRequest,
    turn::{Origin, Output, Setup, Turn, refuse_without_turn},
};
use crate::{
    app_server::{Connection, Incoming, RpcError},
    caller::Caller,
    clock::sleep_until,
    queue,
    quota::Slot,
    recent::Recent,
    telemetry::{self, Parent, Subject, Watch},
};

type Reply<T> = oneshot::Sender<Result<T, AgentError>>;

pub struct Conversation {
    agent: Arc<Agent>,
    caller: Caller,
    key: Key,
    /// False for a throw-away thread.
    is_kept: bool,
    thread: Option<Thread>,
    loaded: Option<Loaded>,
    running: Option<Running>,
    /// Codex's ids of the turns that have been settled here.
    past_turns: Recent<String>,
    usage_total: Option<Usage>,
    last_used: Instant,
    _slot: Slot,
}

/// The thread, while one connection is subscribed to it.
struct Loaded {
    codex: Arc<Connection>,
    thread: String,
    events: queue::Receiver<Incoming>,
}

impl Loaded {
    fn follow(codex: Arc<Connection>, thread: &str) -> Self {
        Self { events: codex.follow(thread), codex, thread: thread.into() }
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        self.codex.unfollow(&self.thread);
    }
}

struct Running {
    turn: Turn,
    journal: Arc<Journal>,
    /// The requests that wait to hear whether their input was delivered.
    steers: HashMap<Uuid, Vec<Reply<bool>>>,
    /// Each resolves to the id of a steer that Codex refused. They end with the turn.
    steer_requests: JoinSet<Option<Uuid>>,
    /// The ids, besides its own, under which the journal is found.
    aliases: Vec<Uuid>,
    watch: Watch,
    slot: Slot,
}

enum Stimulus {
    Command(Command),
    /// `None` when the connection has broken.
    Codex(Option<Incoming>),
    Stop,
    Shutdown,
    SteerRefused(Uuid),
    LinkUp,
    Timeout,
}

impl Conversation {
    pub fn new(agent: Arc<Agent>, caller: Caller, key: Key, is_kept: bool, slot: Slot) -> Self {
        let (thread, loaded, running, past_turns, usage_total) = Default::default();
        Self {
            agent,
            caller,
            key,
            is_kept,
            thread,
            loaded,
            running,
            past_turns,
            usage_total,
            last_used: Instant::now(),
            _slot: slot,
        }
    }

    pub async fn serve(mut self, mut inbox: mpsc::Receiver<Command>) {
        loop {
            let stimulus = self.next(&mut inbox).await;
            self.handle(stimulus).await;
            self.flush().await;
            if self.running.is_none() && !self.is_kept {
                self.unload_or_forget().await;
            }
            if self.running.is_none() && self.loaded.is_none() && self.agent.retire(&self.key, &inbox) {
                return;
            }
        }
    }

    async fn next(&mut self, inbox: &mut mpsc::Receiver<Command>) -> Stimulus {
        let is_running = self.running.is_some();
        let is_waiting_for_link = is_running && self.loaded.is_none();
        let (deadline, stop, steer_requests) = match &mut self.running {
            Some(Running { turn, journal, steer_requests, .. }) => {
                (turn.poll_timeout(), (!turn.is_stopping()).then(|| journal.stop.cancelled()), Some(steer_requests))
            }
            None => (self.last_used.checked_add(self.agent.config.times.idle), None, None),
        };
        let events = self.loaded.as_mut().map(|loaded| loaded.events.next());
        // Codex's events come before commands and timeouts, so those act on the thread as it now is.
        tokio::select! {
            biased;
            Some(()) = async { stop?.await; Some(()) } => Stimulus::Stop,
            () = self.agent.closing.cancelled(), if is_running => Stimulus::Shutdown,
            Some(incoming) = async { Some(events?.await) } => Stimulus::Codex(incoming),
            Some(command) = inbox.recv() => Stimulus::Command(command),
            Some(id) = async { refused_steer(steer_requests?).await } => Stimulus::SteerRefused(id),
            () = sleep_until(deadline) => Stimulus::Timeout,
            () = self.agent.link.until_up(), if is_waiting_for_link => Stimulus::LinkUp,
        }
    }

    async fn handle(&mut self, stimulus: Stimulus) {
        let now = Instant::now();
        match (stimulus, self.running.as_mut().map(|running| &mut running.turn)) {
            (Stimulus::Command(command), _) => self.obey(command).await,
            (Stimulus::Codex(Some(incoming)), _) => self.receive(now, incoming),
            (Stimulus::Codex(None), turn) => {
                turn.into_iter().for_each(|turn| turn.handle_link_lost(now));
                self.loaded = None;
            }
            (Stimulus::LinkUp, _) => self.rejoin().await,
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
            return warn!(method, "ignoring a message from Codex whose fields have unexpected types");
        };
        let is_stale = self.past_turns.contains(params.turn_id());
        if self.running.is_none() && method == "turn/started" && !is_stale {
            debug!("adopting a turn that Codex began by itself");
            self.adopt(Uuid::new_v4());
        }
        match (&mut self.running, responder) {
            (Some(running), Some(responder)) => running.turn.handle_request(now, &method, params, &raw, responder),
            (Some(running), None) => running.turn.handle_notification(now, &method, params, is_stale),
            (None, Some(responder)) => refuse_without_turn(&method, &params, responder),
            (None, None) => self.usage_total = params.token_usage.map(|usage| usage.total).or(self.usage_total),
        }
    }

    /// Such a turn cannot be refused, so it takes nothing from its caller's quota.
    fn adopt(&mut self, id: Uuid) -> &mut Running {
        self.begin(id, Origin::Adopted, None, self.agent.turns.take().unwrap_or_default())
    }

    /// Registers a turn, before anything is asked of Codex for it.
    fn begin(&mut self, id: Uuid, origin: Origin, request: Option<&TurnRequest>, slot: Slot) -> &mut Running {
        let config = &self.agent.config;
        let setup = Setup {
            origin,
            model: self.thread.as_ref().and_then(|thread| thread.settings.model.clone()).unwrap_or_default(),
            schema: request.and_then(|request| request.output_schema.clone()),
            usage_before: self.usage_total,
            times: config.times,
            may_rejoin: self.is_kept && self.agent.link.is_attached,
            shows_upstream_text: config.shows_upstream_text,
        };
        let journal = Journal::new(id, self.caller.name().into(), self.key.clone());
        self.agent.journals.insert(id, journal.clone());
        let watch =
            Watch::start(Subject::Turn, request.map_or(&Parent::default(), |request| &request.parent), &id.to_string());
        let (steers, steer_requests, aliases) = Default::default();
        self.running.insert(Running {
            turn: Turn::new(Instant::now(), setup),
            journal,
            steers,
            steer_requests,
            aliases,
            watch,
            slot,
        })
    }

    /// Carries out what the turn wants, and lets go of it once it is settled.
    async fn flush(&mut self) {
        let (Some(running), Some(thread)) = (&mut self.running, &mut self.thread) else { return };
        let codex = self.loaded.as_ref().map(|loaded| loaded.codex.clone());
        let (mut undelivered, mut ending) = (Vec::new(), None);
        while let Some(output) = running.turn.poll_output() {
            match (output, codex.clone()) {
                (Output::Event(Event::Result(result)), _) => ending = Some(result),
                (Output::Event(event), _) => running.journal.append(event),
                (Output::Interrupt(turn), Some(codex)) => {
                    // "No active turn" only means that the turn won the race, so the reply does not matter.
                    let params = json!({ "threadId": thread.id, "turnId": turn });
                    tokio::spawn(async move { codex.request::<IgnoredAny>("turn/interrupt", params).await.is_ok() });
                }
                (Output::Interrupt(_), None) => {}
                (Output::Steer { turn, id, input }, codex) => {
                    let params = json!({ "threadId": thread.id, "expectedTurnId": turn, "clientUserMessageId": id.to_string(), "input": input.0 });
                    running.steer_requests.spawn(async move {
                        let Some(codex) = codex else { return Some(id) };
                        let reply = codex.request::<IgnoredAny>("turn/steer", params).await;
                        matches!(reply, Err(RpcError::Rejected(_) | RpcError::NotSent(_))).then_some(id)
                    });
                }
                (Output::Steered { id, delivered: true }, _) => {
                    thread.note_in_history(id);
                    self.agent.journals.insert(id, running.journal.clone());
                    running.aliases.push(id);
                    running.steers.remove(&id).into_iter().flatten().for_each(|reply| _ = reply.send(Ok(true)));
                }
                (Output::Steered { id, delivered: false }, _) => undelivered.push(id),
            }
        }

        let is_in_doubt = ending
            .as_ref()
            .is_some_and(|result| matches!(&result.status, Status::Failed(error) if error.outcome_unknown));
        for id in undelivered {
            if let Some(codex) = codex.as_ref().filter(|_| !is_in_doubt) {
                // If this fails the record stays, and a retry is told that its outcome is unknown.
                _ = thread.erase_record(codex, id).await;
            }
            for reply in running.steers.remove(&id).into_iter().flatten() {
                _ = reply.send(if is_in_doubt {
                    Err(RpcError::Unknown("the turn was lost").into())
                } else {
                    Ok(false)
                });
            }
        }

        let Some(result) = ending else { return };
        if !is_in_doubt {
            thread.note_in_history(running.journal.id);
        }
        running.turn.codex_id().inspect(|&id| self.past_turns.insert(id.into()));
        self.usage_total = running.turn.usage_total();
        self.last_used = Instant::now();
        let Some(Running { journal, aliases, watch, slot, .. }) = self.running.take() else { return };
        count(watch, &result);
        // A caller who has the result may start its next turn at once.
        drop(slot);
        journal.append(Event::Result(result));
        aliases.into_iter().chain([journal.id]).for_each(|id| self.agent.journals.finish(id));
    }

    /// Subscribes the current connection to the thread, with all its settings, unless it is already.
    async fn load(&mut self) -> Result<Arc<Connection>, AgentError> {
        if let Some(loaded) = self.loaded.as_ref().filter(|loaded| !loaded.codex.is_broken()) {
            return Ok(loaded.codex.clone());
        }
        let (codex, thread) = (self.connection()?, self.thread.as_ref().ok_or(AgentError::Unavailable)?);
        self.loaded = None;
        let loaded = Loaded::follow(codex.clone(), &thread.id);
        thread.resume(&codex).await?;
        (self.loaded, self.last_used) = (Some(loaded), Instant::now());
        Ok(codex)
    }

    /// Loads the thread for new work. On a shared app-server it may be in a turn that began unseen.
    async fn load_and_look(&mut self) -> Result<Arc<Connection>, AgentError> {
        let was_loaded = self.loaded.as_ref().is_some_and(|loaded| !loaded.codex.is_broken());
        let codex = self.load().await?;
        let Some(thread) = self.thread.as_ref().filter(|_| !was_loaded && self.agent.link.is_attached) else {
            return Ok(codex);
        };
        if let Some(newest) = history::find(&codex, &thread.id, |_| true).await?.filter(|turn| turn.is_running()) {
            let id = newest
                .client_ids()
                .next()
                .filter(|&id| self.agent.journals.get(id).is_none())
                .unwrap_or_else(Uuid::new_v4);
            self.adopt(id).turn.handle_start_reply(Instant::now(), Ok(newest));
        }
        Ok(codex)
    }

    async fn rejoin(&mut self) {
        let found = async {
            let codex = self.load().await?;
            let (running, thread) = self.running.as_ref().zip(self.thread.as_ref()).ok_or(AgentError::Unavailable)?;
            let (codex_id, id) = (running.turn.codex_id(), running.journal.id);
            let is_ours = |turn: &super::codex::TurnInfo| {
                Some(turn.id()) == codex_id || turn.client_ids().any(|client| client == id)
            };
            Ok(history::find(&codex, &thread.id, is_ours).await?)
        }
        .await;
        let Some(Running { turn, .. }) = &mut self.running else { return };
        match found {
            Ok(Some(info)) if info.is_running() => turn.handle_rejoined(Instant::now()),
            Ok(Some(info)) => turn.handle_history(&info),
            // The link broke again, and may yet come back.
            Err(AgentError::Unavailable | AgentError::Rpc(_)) if self.agent.link.connection().is_none() => {}
            Ok(None) | Err(_) => turn.abort("the link to Codex broke, and the turn was not found afterwards"),
        }
    }

    /// If this fails, the conversation stays open.
    async fn unload(&mut self) -> Result<(), RpcError> {
        if let Some((loaded, thread)) =
            self.loaded.as_ref().filter(|loaded| !loaded.codex.is_broken()).zip(self.thread.as_ref())
        {
            thread.call(&loaded.codex, "thread/unsubscribe", json!({})).await?;
        }
        self.loaded = None;
        Ok(())
    }

    async fn unload_or_forget(&mut self) {
        if let Err(error) = self.unload().await {
            debug!("cannot unload a thread: {error}");
        }
        (self.loaded, self.thread, self.last_used) = (None, None, Instant::now());
    }

    fn connection(&self) -> Result<Arc<Connection>, AgentError> {
        self.agent.link.connection().ok_or(AgentError::Unavailable)
    }
}

async fn refused_steer(requests: &mut JoinSet<Option<Uuid>>) -> Option<Uuid> {
    loop {
        if let Ok(Some(id)) = requests.join_next().await? {
            return Some(id);
        }
    }
}

fn count(watch: Watch, result: &TurnResult) {
    watch.end(match result.status {
        Status::Completed => "completed",
        Status::Failed(_) => "failed",
        Status::Canceled => "cancelled",
    });
    let usage = result.usage.unwrap_or_default();
    telemetry::count_tokens("input", usage.input_tokens);
    telemetry::count_tokens("cached_input", usage.cached_input_tokens);
    telemetry::count_tokens("output", usage.output_tokens);
    telemetry::count_tokens("reasoning_output", usage.reasoning_output_tokens);
}
