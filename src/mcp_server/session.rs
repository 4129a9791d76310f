//! The task behind one MCP client's session.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use cellhost_frames::ScriptRules;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use super::{
    command::{DEFAULT_YIELD_MS, WaitOptions},
    question::Question,
};
use crate::{
    admission::{Caller, Refusal, SharedCatalog, Slot},
    host::{Driver, Host},
    plumbing::clock::sleep_until,
    session::{CellId, DEFAULT_BUDGET, Event, Execute, Observation, Outcome, SessionOptions, State, Store, YieldWhen},
    upstreams::{UpstreamEvent, Toolbox},
    telemetry::Parent,
};

const QUEUED_MESSAGES: usize = 64;
/// A script ends if its question has been with the client for this long. Nothing is approved by that.
const QUESTION_TIME: Duration = Duration::from_secs(60 * 60);
const NOT_OPEN: Refusal = Refusal::OutOfOrder("that question is not open any more, so the answer changed nothing");

pub enum Command {
    Exec {
        source: String,
        toolbox: Option<Toolbox>,
        catalog: SharedCatalog,
        parent: Parent,
    },
    Wait(CellId),
    Terminate(CellId),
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
    Command(Command, WaitOptions, Observer, oneshot::Sender<Result<CellId, Refusal>>),
    /// The client has stopped waiting. The script keeps running only if the client has already been told of it.
    Cancelled {
        cell: CellId,
        ends_cell: bool,
    },
}

pub struct Handle {
    /// `None` while the session is busy.
    pub idle_since: Arc<Mutex<Option<Instant>>>,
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
    idle_since: Arc<Mutex<Option<Instant>>>,
}

impl Handle {
    pub fn spawn(host: Arc<Host>, caller: Caller, rules: ScriptRules, slot: Slot) -> Self {
        let ((messages, received), (user, upstream_events)) = (mpsc::channel(QUEUED_MESSAGES), mpsc::channel(QUEUED_MESSAGES));
        let settings = SessionOptions {
            fails_stalled: true,
            reports_memory: false,
            can_approve: true,
            ..SessionOptions::under(rules, host.limits.session)
        };
        let mut driver = Driver::new(host, caller, settings, Store::default());
        driver.gate().user = Some(user);
        let idle_since = Arc::new(Mutex::new(Some(Instant::now())));
        let task = Task { driver, asking: HashMap::new(), wait_options: HashMap::new(), idle_since: idle_since.clone() };
        Self {
            idle_since,
            messages,
            _task: AbortOnDropHandle::new(tokio::spawn(task.serve(received, upstream_events))),
            _slot: slot,
        }
    }
}

impl Task {
    async fn serve(mut self, mut messages: mpsc::Receiver<Message>, mut upstream_events: mpsc::Receiver<UpstreamEvent>) {
        let closing = self.driver.host.closing.clone();
        loop {
            let oldest = self.asking.iter().filter_map(|(cell, asking)| Some((asking.asked.as_ref()?.1, *cell))).min();
            tokio::select! {
                biased;
                message = messages.recv() => match message {
                    None => return,
                    Some(Message::Command(command, wait_options, observer, reply)) => _ = reply.send(self.carry_out(command, wait_options, observer)),
                    Some(Message::Cancelled { cell, ends_cell: true }) => self.driver.session.abandon(Instant::now(), cell),
                    Some(Message::Cancelled { cell, .. }) => {
                        if self.driver.session.observer(cell).is_some_and(|observer| observer.stop.is_closed()) {
                            self.driver.session.cancel_observation(cell);
                        }
                    }
                },
                Some(event) = upstream_events.recv() => self.take_upstream_event(event),
                () = sleep_until(oldest.map(|(asked, _)| asked + QUESTION_TIME)) => oldest.into_iter().for_each(|(_, cell)| self.driver.session.abandon(Instant::now(), cell)),
                () = self.driver.advance(&|_| Ok(())) => {}
                () = closing.cancelled() => return,
            }
            while let Some(delivery) = self.driver.poll_event() {
                self.deliver(delivery.event);
            }
            *self.idle_since.lock() = (!self.driver.session.is_busy()).then(Instant::now);
        }
    }

    fn carry_out(&mut self, command: Command, wait_options: WaitOptions, observer: Observer) -> Result<CellId, Refusal> {
        let now = Instant::now();
        let cell = match command {
            Command::Exec { source, toolbox, catalog, parent } => {
                let slot = self.driver.host.admit_cell(self.driver.session.caller())?;
                let execute = Execute {
                    execution_id: Uuid::new_v4().to_string(),
                    tool_call_id: String::new(),
                    source,
                    catalog,
                    slot,
                    parent: Some(parent),
                    journal: None,
                };
                self.driver.gate().toolbox = toolbox;
                self.driver.session.execute(now, execute)?.cell
            }
            Command::Terminate(cell) => {
                let observation = observation(wait_options, observer);
                self.driver.session.terminate(now, cell, observation.observer, now, observation.budget);
                return Ok(cell);
            }
            Command::Wait(cell) => {
                self.asking.entry(cell).and_modify(|asking| asking.round = 0);
                cell
            }
            Command::Answer(token, result) => {
                let asking = self
                    .asking
                    .values_mut()
                    .find(|asking| asking.asked.as_ref().is_some_and(|(asked, _)| *asked == token));
                let question =
                    asking.and_then(|asking| asking.asked.take().and(asking.waiting.pop_front())).ok_or(NOT_OPEN)?;
                let cell = question.cell;
                // The script may have withdrawn a call meanwhile.
                question.answer(result).into_iter().for_each(|(call, answer)| _ = self.driver.answer(call, answer));
                cell
            }
        };
        self.observe(cell, wait_options, observer).map(|()| cell)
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
        let asking = self.asking.entry(cell).or_default();
        let Some(question) = asking.waiting.front() else { return };
        let (token, _) = asking.asked.insert((Uuid::new_v4().to_string(), Instant::now()));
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
                waiting.extend(
                    (waiting.len() < QUEUED_MESSAGES).then(|| Question::of_server(cell, &server, request, answer)),
                );
                self.driver.session.cancel_observation(cell).into_iter().for_each(|observer| self.ask(cell, observer));
            }
        }
    }

    fn tell(&self, cell: CellId, text: String) {
        let text = cellhost_frames::text::abridge(text, 4096, "…");
        self.driver.session.observer(cell).map(|observer| observer.progress.try_send(text));
    }

    fn deliver(&mut self, event: Event<Observer>) {
        match event {
            Event::Outcome(Some(observer), outcome) => {
                let (State::Pending(calls), Some(execution)) = (&outcome.state, &outcome.execution) else {
                    return drop(observer.stop.send(Stop::Outcome(outcome)));
                };
                let cell = execution.cell;
                match Question::of_calls(cell, calls) {
                    Ok(question) => self.asking.entry(cell).or_default().waiting.push_back(question),
                    Err((call, answer)) => _ = self.driver.answer(call, answer),
                }
                // This cannot fail, since the cell's observation has just ended.
                _ = self.wait_options.get(&cell).copied().map(|wait_options| self.observe(cell, wait_options, observer));
            }
            Event::Notification { execution, text, .. } => self.tell(execution.cell, text),
            Event::Closed { execution, .. } => {
                drop((self.asking.remove(&execution.cell), self.wait_options.remove(&execution.cell)))
            }
            _ => {}
        }
    }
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
