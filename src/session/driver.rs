//! Joins a [`Session`] to processes and the clock.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use super::{
    events::{Action, Call, CellId, Event, Outcome},
    host::Host,
    link::{Credit, Link, Signal, Uplink},
    state::{Ended, Reach, Session, Settings},
    store::Store,
};
use crate::{
    caller::Caller,
    clock::sleep_until,
    limits::Limit,
    queue,
    quota::Slot,
    sandbox::{
        Assignment, CellLimits, Ending, Meter, Worker,
        frame::{Failure, FailureKind, Input, Job},
    },
    tools::mcp::Toolbox,
};

/// How long a process waits for its session's next cell. After that an idle session holds none.
const REUSE_WINDOW: Duration = Duration::from_millis(100);

/// An adapter calls `session` or [`Driver::advance`], then drains [`Driver::poll_event`], and repeats.
/// Dropping the driver ends its cells.
pub struct Driver<O> {
    pub session: Session<O>,
    pub host: Arc<Host>,
    links: HashMap<CellId, Link>,
    uplink: Uplink,
    signals: mpsc::Receiver<Box<(CellId, Signal)>>,
    /// Came with the latest report, and goes out with the event that it causes.
    credit: Option<Credit>,
    used: Option<UsedWorker>,
    mcp: Option<Box<McpCalls>>,
}

struct McpCalls {
    toolbox: Toolbox,
    running: HashMap<Uuid, AbortOnDropHandle<()>>,
}

struct UsedWorker {
    worker: Worker,
    expires: Instant,
    _slot: Slot,
}

pub struct Delivery<O> {
    pub event: Event<O>,
    /// To be kept until the transport has taken the event.
    pub credit: Option<Credit>,
}

impl<O> Driver<O> {
    pub fn new(host: Arc<Host>, caller: Caller, settings: Settings, store: Store) -> Self {
        let (uplink, signals) = Uplink::new();
        let session = Session::new(caller, settings, store);
        Self { session, host, links: HashMap::new(), uplink, signals, credit: None, used: None, mcp: None }
    }

    pub fn with_toolbox(self, toolbox: Option<Toolbox>) -> Self {
        Self { mcp: toolbox.map(|toolbox| Box::new(McpCalls { toolbox, running: HashMap::new() })), ..self }
    }

    /// Whether no process has said anything, or ended, since the driver last advanced.
    pub fn is_undisturbed(&self) -> bool {
        self.signals.is_empty()
    }

    /// Waits for a process or a deadline and applies what happened. It is safe to cancel.
    pub async fn advance(&mut self, reach: Reach<'_>) {
        let deadline = self.session.poll_timeout().into_iter().chain(self.used.as_ref().map(|used| used.expires)).min();
        let signal = tokio::select! {
            biased;
            () = sleep_until(deadline) => None,
            signal = self.signals.recv() => signal,
        };
        let now = Instant::now();
        match signal.map(|signal| *signal) {
            None => {
                self.used.take_if(|used| used.expires <= now);
                self.session.handle_timeout(now);
            }
            Some((cell, Signal::Report(report, credit))) => {
                self.credit = credit;
                self.session.handle_report(now, cell, report, reach);
            }
            Some((_, Signal::Answered(invocation, result))) => {
                self.mcp.as_mut().map(|mcp| mcp.running.remove(&invocation));
                // It may have been cancelled meanwhile.
                _ = self.session.settle(invocation, result);
            }
            Some((cell, Signal::Ended(Ending::Lost(failure)))) => {
                self.session.handle_end(now, cell, Ended::Aborted(failure));
            }
            Some((cell, Signal::Ended(Ending::Finished(result, worker)))) => {
                self.used = self.used.take().or_else(|| {
                    Some(UsedWorker {
                        worker: worker?,
                        expires: now + REUSE_WINDOW,
                        _slot: self.host.reuse.take().ok()?,
                    })
                });
                let ended = match result {
                    Err(failure) if !failure.is_the_scripts_own() => Ended::Aborted(failure),
                    result => Ended::Finished(result),
                };
                self.session.handle_end(now, cell, ended);
            }
        }
    }

    /// Carries out what the session wants done to processes, and returns its next event.
    pub fn poll_event(&mut self) -> Option<Delivery<O>> {
        while let Some(action) = self.session.poll_action() {
            match action {
                Action::Start(cell, job, meter) => self.start(cell, job, meter),
                Action::Send(cell, input) => self.send(cell, input),
                Action::Stop(cell) => _ = self.links.remove(&cell),
            }
        }
        let credit = self.credit.take();
        let event = self.session.poll_event()?;
        match (&event, &mut self.mcp) {
            (Event::Call(call), Some(mcp)) if call.tool.is_mcp => mcp.start(call.clone(), self.uplink.clone()),
            (Event::CallCancelled { invocation, .. }, Some(mcp)) => drop(mcp.running.remove(invocation)),
            _ => {}
        }
        Some(Delivery { event, credit })
    }

    /// Runs until the next outcome, for a session without a stream. `note` gets the events before it.
    pub async fn next_outcome(&mut self, mut note: impl FnMut(Event<O>)) -> Box<Outcome> {
        loop {
            while let Some(delivery) = self.poll_event() {
                match delivery.event {
                    Event::Outcome(_, outcome) => return outcome,
                    event => note(event),
                }
            }
            self.advance(&|_| Ok(())).await;
        }
    }

    pub(super) fn into_used_worker(mut self) -> Option<Worker> {
        self.used.take().map(|used| used.worker)
    }

    fn start(&mut self, cell: CellId, job: Box<Job>, meter: Arc<Meter>) {
        let Settings { limits, reports_memory, .. } = *self.session.settings();
        let (sender, inputs) = queue::bounded(self.unread_input_bytes());
        let assignment = Assignment {
            limits: CellLimits {
                memory_bytes: limits.memory_bytes,
                cpu_time: limits.cpu_time,
                frame_bytes: limits.message_bytes,
            },
            meter,
            inputs,
            measures_memory: reports_memory,
        };
        let used = self.used.take().map(|used| used.worker);
        self.links.insert(cell, Link::spawn(self.host.clone(), self.uplink.clone(), cell, used, (sender, assignment)));
        self.send(cell, Input::Run(job));
    }

    fn send(&mut self, cell: CellId, input: Input) {
        let bytes = input.bytes();
        if self.links.get(&cell).is_some_and(|link| link.inputs.send(input, bytes).is_err()) {
            let failure = Failure::past(FailureKind::Memory, Limit::Bytes("unread results", self.unread_input_bytes()));
            self.session.handle_end(Instant::now(), cell, Ended::Aborted(failure));
        }
    }

    /// What a busy script has not read yet is bound for its heap, so that much may queue, and one message more.
    fn unread_input_bytes(&self) -> usize {
        let limits = &self.session.settings().limits;
        limits.memory_bytes.saturating_add(limits.message_bytes)
    }
}

impl McpCalls {
    fn start(&mut self, Call { execution, invocation, tool, input, .. }: Call, uplink: Uplink) {
        let toolbox = self.toolbox.clone();
        let task = tokio::spawn(async move {
            let result = toolbox.call(&tool, input.as_deref(), invocation).await;
            uplink.signal(execution.cell, Signal::Answered(invocation, result)).await;
        });
        self.running.insert(invocation, AbortOnDropHandle::new(task));
    }
}
