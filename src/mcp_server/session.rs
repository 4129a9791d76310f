//! The task behind one MCP client's session.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use cellhost_frames::ScriptRules;
use cellhost_sandbox::{Failure, FailureKind};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use super::{
    always,
    command::{DEFAULT_YIELD_MS, WaitOptions},
    question::Question,
};
use crate::{
    admission::{Caller, Refusal, SharedCatalog, Slot},
    calls::{Answer, CellId},
    host::{Driver, Host},
    ledger::SessionKey,
    plumbing::clock::sleep_until,
    session::{DEFAULT_BUDGET, Ended, Event, Execute, Observation, Outcome, SessionOptions, State, Store, YieldWhen},
    telemetry::Parent,
    upstreams::{Toolbox, UpstreamEvent},
};

const QUEUED_MESSAGES: usize = 64;
/// A script ends if its question has been with the client for this long. Nothing is approved by that.
const QUESTION_TIME: Duration = Duration::from_secs(60 * 60);
const NOT_OPEN: Refusal = Refusal::OutOfOrder(
    "that question is not open any more, so the answer changed nothing. It was answered before, or its script has ended, \
     as at a restart. The script's earlier calls have been made, so check what they did before you run it again",
);

pub struct Script {
    pub source: String,
    pub toolbox: Option<Toolbox>,
    pub catalog: SharedCatalog,
    pub parent: Parent,
    pub named_session: Option<Arc<SessionKey>>,
    /// The client can put a question to its user.
    pub can_ask: bool,
}

/// A cell, and the id that the model knows it by. Nobody can guess that id.
#[derive(Clone, Default)]
pub struct NamedCell {
    pub cell: CellId,
    pub name: String,
}

#[derive(Clone, Copy)]
pub struct Idle {
    pub since: Instant,
    /// A script has ended, and its result has not been collected.
    pub has_results: bool,
}

pub enum Command {
    Exec(Box<Script>),
    Wait(String),
    Terminate(String),
    /// The question with this token has been answered, or could not be. The script is then observed again.
    Answer(String, Result<Value, &'static str>),
}

/// What ends an observation.
pub enum Stop {
    Outcome(Box<Outcome>),
    /// `token` is good for one answer. `round` counts the questions since the model last called.
    Question {
        token: String,
        request: Value,
        round: usize,
    },
}

pub struct Observer {
    pub stop: oneshot::Sender<Stop>,
    pub progress: mpsc::Sender<String>,
}

pub enum Message {
    Command(Command, WaitOptions, Observer, oneshot::Sender<Result<NamedCell, Refusal>>),
    /// The client has stopped waiting. The script keeps running only if the client has already been told of it.
    Cancelled {
        cell: CellId,
        ends_cell: bool,
    },
}

pub struct Handle {
    /// `None` while the session is busy.
    pub idle: Arc<Mutex<Option<Idle>>>,
    /// The id of each of its cells, and the token of each of its questions, begins with this.
    pub prefix: String,
    pub messages: mpsc::Sender<Message>,
    _task: AbortOnDropHandle<()>,
    _slot: Slot,
}

/// The questions of one cell. Only the first is with the client.
#[derive(Default)]
struct Asking {
    waiting: VecDeque<Question>,
    asked: Option<(String, Instant)>,
    round: usize,
}

struct Task {
    driver: Driver<Observer>,
    asking: HashMap<CellId, Asking>,
    wait_options: HashMap<CellId, WaitOptions>,
    prefix: String,
    names: HashMap<CellId, String>,
    idle: Arc<Mutex<Option<Idle>>>,
}

impl Handle {
    pub fn spawn(host: Arc<Host>, caller: Caller, rules: ScriptRules, slot: Slot) -> Self {
        let ((messages, received), (user, upstream_events)) =
            (mpsc::channel(QUEUED_MESSAGES), mpsc::channel(QUEUED_MESSAGES));
        let settings = SessionOptions {
            fails_stalled: true,
            reports_memory: false,
            can_approve: true,
            ..SessionOptions::under(rules, host.limits.session)
        };
        let mut driver = Driver::new(host, caller, settings, Store::default());
        driver.gate().user = Some(user);
        let idle = Arc::new(Mutex::new(Some(Idle { since: Instant::now(), has_results: false })));
        let (prefix, (asking, wait_options, names)) = (random_hex(4), Default::default());
        let task = Task { driver, asking, wait_options, prefix: prefix.clone(), names, idle: idle.clone() };
        Self {
            idle,
            prefix,
            messages,
            _task: AbortOnDropHandle::new(tokio::spawn(task.serve(received, upstream_events))),
            _slot: slot,
        }
    }
}

impl Task {
    async fn serve(
        mut self,
        mut messages: mpsc::Receiver<Message>,
        mut upstream_events: mpsc::Receiver<UpstreamEvent>,
    ) {
        let closing = self.driver.host.closing.clone();
        loop {
            let oldest = self.asking.iter().filter_map(|(cell, asking)| Some((asking.asked.as_ref()?.1, *cell))).min();
            tokio::select! {
                biased;
                message = messages.recv() => match message {
                    None => return,
                    Some(message) => self.take_message(message).await,
                },
                Some(event) = upstream_events.recv() => self.take_upstream_event(event),
                () = sleep_until(oldest.map(|(asked, _)| asked + QUESTION_TIME)) => {
                    if let Some((_, cell)) = oldest {
                        self.give_up_asking(cell);
                    }
                }
                () = self.driver.advance(&|_| Ok(())) => {}
                () = closing.cancelled() => return,
            }
            while let Some(outgoing) = self.driver.next_event().await {
                self.deliver(outgoing.event).await;
            }
            let session = &self.driver.session;
            let idle = Idle { since: Instant::now(), has_results: session.has_cells() };
            *self.idle.lock() = (!session.is_busy()).then_some(idle);
        }
    }

    async fn take_message(&mut self, message: Message) {
        match message {
            Message::Command(command, options, observer, reply) => {
                _ = reply.send(self.carry_out(command, options, observer).await);
            }
            Message::Cancelled { cell, ends_cell: true } => self.driver.session.abandon(Instant::now(), cell),
            Message::Cancelled { cell, .. } => {
                if self.driver.session.observer(cell).is_some_and(|observer| observer.stop.is_closed()) {
                    self.driver.session.cancel_observation(cell);
                }
            }
        }
    }

    async fn carry_out(
        &mut self,
        command: Command,
        options: WaitOptions,
        observer: Observer,
    ) -> Result<NamedCell, Refusal> {
        let named = match command {
            Command::Exec(script) => self.execute(*script)?,
            Command::Terminate(name) => {
                let (now, named, observation) = (Instant::now(), self.find(&name), observation(options, observer));
                self.driver.session.terminate(now, named.cell, observation.observer, now, observation.budget);
                return Ok(named);
            }
            Command::Wait(name) => {
                let named = self.find(&name);
                self.asking.entry(named.cell).and_modify(|asking| asking.round = 0);
                named
            }
            Command::Answer(token, result) => self.take_answer(&token, result).await?,
        };
        self.observe(named.cell, options, observer).map(|()| named)
    }

    fn execute(&mut self, script: Script) -> Result<NamedCell, Refusal> {
        let Script { source, toolbox, catalog, parent, named_session, can_ask } = script;
        let execute = Execute {
            execution_id: Uuid::new_v4().to_string(),
            source,
            catalog,
            slot: self.driver.host.admit_cell(self.driver.session.caller())?,
            parent: Some(parent),
            named_session,
            ..Execute::default()
        };
        self.driver.set_toolbox(toolbox);
        self.driver.gate().asks_about_writes = can_ask;
        let cell = self.driver.session.execute(Instant::now(), execute)?.cell;
        let name = format!("{}{}", self.prefix, random_hex(6));
        self.names.insert(cell, name.clone());
        Ok(NamedCell { cell, name })
    }

    /// An unknown name gives a cell that does not exist.
    fn find(&self, name: &str) -> NamedCell {
        let found = self.names.iter().find(|(_, known)| *known == name);
        found.map(|(cell, name)| NamedCell { cell: *cell, name: name.clone() }).unwrap_or_default()
    }

    async fn take_answer(&mut self, token: &str, result: Result<Value, &str>) -> Result<NamedCell, Refusal> {
        let named = self.find(token.split_once('.').unwrap_or_default().0);
        if !named.name.is_empty() && !self.driver.session.is_running(named.cell) {
            // The script has ended meanwhile, and its outcome says why.
            return Ok(named);
        }
        let asking = self.asking.get_mut(&named.cell).ok_or(NOT_OPEN)?;
        asking.asked.take_if(|(asked, _)| asked == token).ok_or(NOT_OPEN)?;
        let decision = asking.waiting.pop_front().ok_or(NOT_OPEN)?.answer(result);
        always::remember(&mut self.driver, named.cell, &decision.always).await;
        for (call, answer) in decision.answers {
            // The script may have withdrawn the call meanwhile.
            _ = self.driver.answer(call, answer);
        }
        Ok(named)
    }

    fn give_up_asking(&mut self, cell: CellId) {
        self.asking.remove(&cell);
        let message = format!(
            "the script was stopped: nobody answered its question in {}",
            humantime::format_duration(QUESTION_TIME)
        );
        self.driver.session.handle_end(
            Instant::now(),
            cell,
            Ended::Aborted(Failure::new(FailureKind::Stopped, message)),
        );
    }

    fn observe(&mut self, cell: CellId, wait_options: WaitOptions, observer: Observer) -> Result<(), Refusal> {
        if self.driver.session.is_running(cell) && self.driver.session.observer(cell).is_none() {
            self.wait_options.insert(cell, wait_options);
            if self.asking.get(&cell).is_some_and(|asking| !asking.waiting.is_empty()) {
                self.ask(cell, observer);
                return Ok(());
            }
        }
        self.driver
            .session
            .observe(Instant::now(), cell, observation(wait_options, observer))
            .map_err(|_| Refusal::AlreadyObserved)
    }

    fn ask(&mut self, cell: CellId, observer: Observer) {
        let name = self.names.get(&cell).map_or("", String::as_str);
        let asking = self.asking.entry(cell).or_default();
        let Some(question) = asking.waiting.front() else { return };
        let (token, _) = asking.asked.insert((format!("{name}.{}", Uuid::new_v4()), Instant::now()));
        asking.round += 1;
        _ = observer.stop.send(Stop::Question {
            token: token.clone(),
            request: question.request.clone(),
            round: asking.round,
        });
    }

    fn take_upstream_event(&mut self, event: UpstreamEvent) {
        let (UpstreamEvent::Progress { invocation, .. } | UpstreamEvent::Question { invocation, .. }) = &event;
        let Some(cell) = self.driver.session.open_call(*invocation).map(|call| call.execution.cell) else { return };
        match event {
            UpstreamEvent::Progress { text, .. } => self.tell(cell, text),
            UpstreamEvent::Question { server, request, answer, .. } => {
                let waiting = &mut self.asking.entry(cell).or_default().waiting;
                // Dropping a question tells its server that nobody can be asked.
                waiting
                    .extend((waiting.len() < QUEUED_MESSAGES).then(|| Question::of_server(&server, request, answer)));
                self.driver.session.cancel_observation(cell).into_iter().for_each(|observer| self.ask(cell, observer));
            }
        }
    }

    fn tell(&self, cell: CellId, text: String) {
        let text = cellhost_frames::text::abridge(text, 4096, "…");
        self.driver.session.observer(cell).map(|observer| observer.progress.try_send(text));
    }

    async fn deliver(&mut self, event: Event<Observer>) {
        match event {
            Event::Call(call) if always::covers(&mut self.driver, &call).await => {
                _ = self.driver.answer(call.invocation, Answer::Approve { rest_of_cell: false });
            }
            Event::Outcome(Some(observer), outcome) => {
                let (State::Pending(calls), Some(execution)) = (&outcome.state, &outcome.execution) else {
                    return drop(observer.stop.send(Stop::Outcome(outcome)));
                };
                let cell = execution.cell;
                match Question::of_calls(calls) {
                    Ok(question) => self.asking.entry(cell).or_default().waiting.push_back(question),
                    Err((call, answer)) => _ = self.driver.answer(call, answer),
                }
                // This cannot fail, since the cell's observation has just ended.
                _ = self
                    .wait_options
                    .get(&cell)
                    .copied()
                    .map(|wait_options| self.observe(cell, wait_options, observer));
            }
            Event::Notification { execution, text, .. } => self.tell(execution.cell, text),
            Event::Closed { execution, .. } => {
                self.asking.remove(&execution.cell);
                self.wait_options.remove(&execution.cell);
                self.names.remove(&execution.cell);
            }
            _ => {}
        }
    }
}

/// The first six bytes of a random UUID are all random.
fn random_hex(bytes: usize) -> String {
    hex::encode(&Uuid::new_v4().as_bytes()[..bytes])
}

fn observation(wait_options: WaitOptions, observer: Observer) -> Observation<Observer> {
    Observation {
        observer,
        arrived: Instant::now(),
        yield_after: Duration::from_millis(wait_options.yield_time_ms.map_or(DEFAULT_YIELD_MS, |millis| millis as u64)),
        yield_when: YieldWhen { asking: true, ..YieldWhen::default() },
        budget: Some(wait_options.max_output_tokens.map_or(DEFAULT_BUDGET, |tokens| (tokens as u64).into())),
    }
}
