//! Joins a [`Session`] to processes and the clock.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use cellhost_catalog::Tool;
use cellhost_frames::{CallError, Delivery, Input, Job, Limit, text::abridge};
use cellhost_sandbox::{Assignment, CellLimits, Ending, Failure, FailureKind, Meter, Worker};
use tokio::sync::mpsc;
use tokio_util::task::task_tracker::TaskTrackerToken;
use uuid::Uuid;

use super::{
    Host,
    cell_task::{CellTask, Credit, ReportChannel, Signal},
    finished_calls, stores,
};
use crate::{
    admission::{Caller, Refusal, Slot},
    calls::{Answer, Call, CallEnding, CellId, Dispatcher, Gate, Scope, UpstreamAnswer, Verdict},
    plumbing::{clock::sleep_until, heavy, queue},
    session::{Action, Ended, Event, Resume, RunMode, Session, SessionOptions, Store},
    upstreams::Toolbox,
};

/// How long a process is kept for its session's next cell. After that, an idle session holds no process.
/// On a busy host, a session's cells are further apart just because they queue, so the window must allow for that.
const REUSE_WINDOW: Duration = Duration::from_millis(500);

/// How much of a note may list a server's new tools.
const NAMES_BYTES: usize = 600;

/// An adapter calls `session` or [`Driver::advance`], then drains [`Driver::next_event`], and repeats.
/// Dropping the driver ends its cells.
pub struct Driver<O> {
    pub session: Session<O>,
    pub host: Arc<Host>,
    tasks: HashMap<CellId, CellTask>,
    reports: ReportChannel,
    signals: mpsc::Receiver<Box<(CellId, Signal)>>,
    /// The credit that came with the latest report. It is passed on with the event that the report causes.
    credit: Option<Credit>,
    used: Option<UsedWorker>,
    pub dispatcher: Dispatcher,
    /// Lets a host that stops wait for the audit lines of this driver's calls.
    _presence: TaskTrackerToken,
}

/// Says whether anyone would receive a call to one of the caller's tools and, if not, why.
pub type Reach<'a> = &'a (dyn Fn(&Tool) -> Result<(), String> + Sync);

struct UsedWorker {
    worker: Worker,
    expires: Instant,
    _slot: Slot,
}

/// An event on its way to the caller.
pub struct Outgoing<O> {
    pub event: Event<O>,
    /// To be kept until the transport has taken the event.
    pub credit: Option<Credit>,
}

impl<O> Driver<O> {
    pub fn new(host: Arc<Host>, caller: Caller, settings: SessionOptions, store: Store) -> Self {
        let (reports, signals) = ReportChannel::new();
        let scope = Scope::Session(Uuid::new_v4().to_string());
        let dispatcher = Dispatcher::new(Gate::new(host.policy.clone(), caller.clone(), scope));
        let mut session = Session::new(caller, settings, store);
        session.set_modules(host.modules.clone());
        let (tasks, credit, used) = Default::default();
        let _presence = host.drivers.token();
        Self { session, host, tasks, reports, signals, credit, used, dispatcher, _presence }
    }

    pub fn with_toolbox(mut self, toolbox: Option<Toolbox>) -> Self {
        self.set_toolbox(toolbox);
        self
    }

    pub fn set_toolbox(&mut self, toolbox: Option<Toolbox>) {
        self.session.set_credentials(toolbox.iter().flat_map(Toolbox::credentials).collect());
        self.gate().toolbox = toolbox;
    }

    /// Adds a request's modules to the host's.
    pub fn add_modules(&mut self, modules: BTreeMap<String, String>) -> Result<(), Refusal> {
        let all = self.session.modules().with(modules, &self.session.caller().memory())?;
        self.session.set_modules(all);
        Ok(())
    }

    /// The gate of the calls that are sent from now on.
    pub fn gate(&mut self) -> &mut Gate {
        Arc::make_mut(&mut self.dispatcher.gate)
    }

    pub fn answer(&mut self, invocation: Uuid, answer: Answer) -> Result<(), Refusal> {
        self.session.answer(Instant::now(), invocation, answer, &|call| self.dispatcher.gate.judge(call))
    }

    pub fn resume(&mut self, cell: CellId, resume: Resume) {
        self.session.resume(Instant::now(), cell, resume, &|call| self.dispatcher.gate.judge(call));
    }

    /// Whether a cell's process has stayed silent and alive since the driver last advanced.
    pub fn is_undisturbed(&self, cell: CellId) -> bool {
        self.signals.is_empty() && self.session.meter(cell).is_some_and(|meter| self.host.sandbox.is_alive(meter))
    }

    /// Waits for a process or a deadline and applies what happened. It is safe to cancel.
    pub async fn advance(&mut self, reach: Reach<'_>) {
        let deadline = self.session.poll_timeout().into_iter().chain(self.used.as_ref().map(|used| used.expires)).min();
        let signal = tokio::select! {
            biased;
            () = sleep_until(deadline) => None,
            Some(answer) = self.dispatcher.next_answer() => return self.take_answer(answer),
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
                let judge = |call: &Call| match reach(&call.tool) {
                    Ok(()) => self.dispatcher.gate.judge(call),
                    Err(reason) => Verdict::Refuse(CallError::new(Delivery::NotSent, reason)).into(),
                };
                heavy::run(report.bytes(), || self.session.handle_report(now, cell, report.release(), &judge));
            }
            Some((cell, Signal::Ended(Ending::Lost(failure)))) => {
                self.tasks.remove(&cell);
                self.session.handle_loss(now, cell, failure);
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

    /// Waits for the calls of a cell that upstreams are working on.
    pub async fn finish_calls(&mut self, cell: CellId) {
        while self.session.open_calls(cell).any(|call| self.dispatcher.is_running(call.invocation))
            && let Some(answer) = self.dispatcher.next_answer().await
        {
            self.take_answer(answer);
        }
    }

    fn take_answer(&mut self, UpstreamAnswer { call, result, has_restarted, new_tools }: UpstreamAnswer) {
        let Some(result) = result else {
            let failure = Failure::external(FailureKind::Stopped, "the host is shutting down");
            return self.session.handle_loss(Instant::now(), call.execution.cell, failure);
        };
        if has_restarted {
            let server = call.tool.namespace.as_deref().unwrap_or_default();
            let note = format!(
                "The server {server:?} had restarted, or its idle connection had been closed, before the call to {}. \
                 What earlier calls had set up in it, such as a login or a chosen database, may be gone: \
                 check that this call did what you meant.",
                call.tool.name
            );
            self.session.add_note(call.execution.cell, &note);
        }
        if let Some(names) = new_tools.filter(|_| self.session.settings().rules.are_own()) {
            let server = call.tool.namespace.as_deref().unwrap_or_default();
            let new = if names.is_empty() {
                String::new()
            } else {
                format!(" New: {}.", abridge(names.join(", "), NAMES_BYTES, "…"))
            };
            let note = format!(
                "The tools of the server {server:?} have changed with the call to {}, and the next script has them.{new} \
                 describeTool(name) shows a tool's input.",
                call.tool.name
            );
            self.session.add_note(call.execution.cell, &note);
        }
        // The call may have been cancelled meanwhile.
        _ = self.session.settle(Instant::now(), call.invocation, result.release());
    }

    /// Carries out what the session wants done, and returns its next event. It waits only for what the ledger
    /// keeps of a named session, and must then not be cancelled.
    pub async fn next_event(&mut self) -> Option<Outgoing<O>> {
        loop {
            self.carry_out_actions();
            let credit = self.credit.take();
            let mut event = self.session.poll_event()?;
            if let Event::Ended(ending) = &mut event
                && ending.finished_calls.is_some()
            {
                Box::pin(finished_calls::save(&self.host.ledger, &mut self.session, ending)).await;
            }
            match event {
                Event::Load { cell, session, key } => {
                    Box::pin(stores::load(&self.host.ledger, &mut self.session, cell, &session, key)).await;
                    continue;
                }
                Event::LoadFinishedCalls { cell, session } => {
                    Box::pin(finished_calls::load(&self.host.ledger, &mut self.session, cell, &session)).await;
                    continue;
                }
                Event::DropFinishedCalls(session) => {
                    Box::pin(finished_calls::remove(&self.host.ledger, &session)).await;
                    // The credit belongs to the call that follows.
                    self.credit = credit;
                    continue;
                }
                // A run in the ledger saves its writes with its last commit.
                Event::Ended(ref ending) if ending.writes.is_some() && !ending.is_in_ledger => {
                    Box::pin(stores::save(&self.host.ledger, &mut self.session, ending)).await;
                }
                // The call may have ended while its event waited.
                Event::Call(ref call)
                    if call.is_with_upstream() && self.session.open_call(call.invocation).is_some() =>
                {
                    let outlives_host = self.session.is_in_ledger(call.execution.cell);
                    self.dispatcher.start(call.clone(), outlives_host.then(|| self.host.stopping.clone()));
                }
                Event::CallCancelled { invocation, .. } => self.dispatcher.cancel(invocation),
                _ => {}
            }
            return Some(Outgoing { event, credit });
        }
    }

    fn carry_out_actions(&mut self) {
        self.session.send_queued(Instant::now(), &|call| self.dispatcher.gate.judge(call));
        while let Some(action) = self.session.poll_action() {
            match action {
                Action::Start(cell, job, meter) => self.start(cell, job, meter),
                Action::Send(cell, input) => self.send(cell, input),
                Action::Stop(cell) => _ = self.tasks.remove(&cell),
                Action::Record(call, ending, took) => self.dispatcher.gate.note_ending(&call, ending, took),
            }
        }
    }

    fn start(&mut self, cell: CellId, job: Box<Job>, meter: Arc<Meter>) {
        let SessionOptions { limits, reports_memory, .. } = *self.session.settings();
        let (sender, inputs) = queue::bounded(self.unread_input_bytes());
        let assignment =
            Assignment { limits: CellLimits::from(&limits), meter, inputs, measures_memory: reports_memory };
        let used = self.used.take().map(|used| used.worker);
        let streams_output = self.session.mode(cell).is_some_and(RunMode::streams_output);
        let sink = self.reports.sink(cell, streams_output);
        self.tasks.insert(cell, CellTask::spawn(self.host.clone(), sink, used, (sender, assignment)));
        self.send(cell, Input::Run(job));
    }

    fn send(&mut self, cell: CellId, input: Input) {
        if self.tasks.get(&cell).is_some_and(|task| task.send(input).is_err()) {
            let failure = Failure::past(FailureKind::Memory, Limit::UnreadResults(self.unread_input_bytes()));
            self.session.handle_end(Instant::now(), cell, Ended::Aborted(failure));
        }
    }

    /// How many bytes of input may queue for a busy script: as much as its heap, where that input will end up, plus one
    /// message.
    fn unread_input_bytes(&self) -> usize {
        let limits = &self.session.settings().limits;
        limits.memory_bytes.saturating_add(limits.message_bytes)
    }
}

/// Every call gets its line in the audit log, however its session ends.
impl<O> Drop for Driver<O> {
    fn drop(&mut self) {
        let gate = &self.dispatcher.gate;
        while let Some(action) = self.session.poll_action() {
            if let Action::Record(call, ending, took) = action {
                gate.note_ending(&call, ending, took);
            }
        }
        for (call, took) in self.session.live_calls(Instant::now()) {
            gate.note_ending(call, CallEnding::Cancelled, took);
        }
    }
}
