//! How a cell with a journal comes to rest, and what the ledger needs from it on the way.

use std::{
    mem::take,
    sync::Arc,
    time::{Duration, Instant},
};

use cellhost_frames::{Limit, NextTimer};
use cellhost_sandbox::Meter;

use super::{Ended, Session};
use crate::{
    admission::{Refusal, Slot},
    calls::{Call, CallState, CallStatus, CellId},
    session::{
        cell::Script,
        deadlines::Timer,
        events::{Action, Event, Outcome, RunMode, State},
        journal::{Journal, Step},
        output::OutputBuffer,
        recorder::{PausePolicy, PauseState},
    },
};

/// A run that carries itself on pauses for a timer that is further away than this.
const LONG_WAIT: Duration = Duration::from_secs(5);

impl<O> Session<O> {
    /// The journal of a running cell, unless it has grown too large.
    pub fn journal(&self, id: CellId) -> Option<&Journal> {
        self.cells.get(&id)?.recorder()?.journal()
    }

    pub fn meter(&self, id: CellId) -> Option<&Arc<Meter>> {
        Some(&self.cells.get(&id)?.meter)
    }

    pub fn is_running(&self, id: CellId) -> bool {
        self.running(id).is_some()
    }

    pub fn is_in_ledger(&self, id: CellId) -> bool {
        self.running(id).is_some_and(|script| script.in_ledger.is_some())
    }

    /// From now on, a call that may change something leaves only after [`Self::note_committed`].
    pub fn enter_ledger(&mut self, id: CellId) {
        self.script(id).map(|script| script.in_ledger.get_or_insert_default());
    }

    /// Whether the cell's journal has all that its script has done, and something of that must not be lost.
    pub fn needs_commit(&self, id: CellId) -> bool {
        let Some(script) = self.running(id).filter(|script| script.is_idle() && !script.is_frozen()) else {
            return false;
        };
        script.in_ledger.as_ref().is_some_and(|in_ledger| in_ledger.has_news || !in_ledger.withheld.is_empty())
    }

    /// Whether a call to an upstream would leave after the next commit.
    pub fn withholds_upstream_call(&self, id: CellId) -> bool {
        let withheld =
            self.running(id).and_then(|script| script.in_ledger.as_ref()).map(|in_ledger| &in_ledger.withheld);
        withheld.into_iter().flatten().filter_map(|invocation| self.open_call(*invocation)).any(Call::is_with_upstream)
    }

    /// The ledger has the whole journal, so the calls that waited for that can leave.
    pub fn note_committed(&mut self, id: CellId) {
        let Some(in_ledger) = self.script(id).and_then(|script| script.in_ledger.as_mut()) else { return };
        in_ledger.has_news = false;
        for invocation in take(&mut in_ledger.withheld) {
            if self.invocations.get(invocation).is_some_and(|call| call.state != CallState::Queued) {
                self.emit_call(invocation);
            }
        }
    }

    /// Refuses the cell's new calls for this limit, or lets them go again.
    pub fn note_ledger_room(&mut self, id: CellId, exhausted: Option<Limit>) {
        if let Some(in_ledger) = self.script(id).and_then(|script| script.in_ledger.as_mut()) {
            in_ledger.exhausted = exhausted;
        }
    }

    /// The number by which a cell's process knows its latest call.
    pub fn latest_promise(&self, id: CellId) -> u64 {
        self.running(id).map_or(0, |script| script.history.latest_promise())
    }

    /// Counts the withheld calls as sent, for the record that is made just before they are.
    pub fn mark_withheld_as_sent(&mut self, id: CellId) {
        let Some(script) = self.cells.get_mut(&id).and_then(|cell| cell.script()) else { return };
        let withheld = script.in_ledger.iter().flat_map(|in_ledger| &in_ledger.withheld);
        for open in withheld.filter_map(|invocation| self.invocations.find(*invocation)) {
            if open.call.state == CallState::Sent {
                script.history.set_status(open.promise, CallStatus::Unknown);
            }
        }
    }

    pub fn take_unrecorded_output(&mut self, id: CellId) -> OutputBuffer {
        self.cells.get_mut(&id).map(|cell| cell.take_unrecorded_output()).unwrap_or_default()
    }

    /// How long before it came to rest the cell's timers stopped.
    pub fn timers_held_for(&self, now: Instant, id: CellId) -> Duration {
        let Some(script) = self.running(id) else { return Duration::ZERO };
        match script.pause_state() {
            PauseState::AtRest { timers_held_for } => *timers_held_for,
            _ => script.held_since.map(|since| now.saturating_duration_since(since)).unwrap_or_default(),
        }
    }

    /// Lets the calls that upstreams are working on end, and holds back new ones. [`Event::AtRest`] follows, unless the
    /// script ends first.
    pub fn begin_suspending(&mut self, now: Instant, id: CellId) -> Result<(), Refusal> {
        let script = self.script(id).ok_or(Refusal::NotSuspendable("it is not running"))?;
        let recorder = script.recorder.as_mut().filter(|recorder| recorder.policy == PausePolicy::OnRequest);
        let recorder = recorder.ok_or(Refusal::NotSuspendable("it was not executed as suspendable"))?;
        if !matches!(recorder.state, PauseState::Running) {
            return Err(Refusal::NotSuspendable("it is being resumed or suspended already"));
        }
        recorder.state = PauseState::Suspending;
        self.review(now, id);
        Ok(())
    }

    /// Where a cell at rest stands. The outcome has no output yet.
    pub fn paused_outcome(&self, now: Instant, id: CellId) -> Option<Box<Outcome>> {
        let cell = self.cells.get(&id)?;
        let (script, recorder) = (cell.running()?, cell.recorder()?);
        let calls = self.invocations.of(id).cloned().collect();
        let state = if recorder.policy.has_stream() { State::Suspended(calls) } else { State::Pending(calls) };
        let mut outcome = cell.outcome(state, OutputBuffer::default(), None, [cell.started, now]);
        // A timer fires only once its time has passed, so a caller that waits this long must be a little late.
        let remaining = |timer: NextTimer| {
            timer.delay.min(timer.due.saturating_sub(recorder.resumed_at)).saturating_add(Duration::from_millis(1))
        };
        if !self.invocations.is_asking(id) && !recorder.policy.has_stream() {
            outcome.next_timer = script.next_timer.map(remaining);
        }
        if recorder.policy == PausePolicy::ForApprovals {
            outcome.calls = script.history.records();
            outcome.calls_made = script.calls_made();
        }
        Some(outcome)
    }

    /// Gives out the outcome of a cell whose pause is in the ledger. `asker` is who has asked for the suspension.
    ///
    /// A cell of a stream is closed, and its calls stay open in the ledger. Any other cell stays, and can be resumed.
    pub fn finish_pausing(&mut self, now: Instant, id: CellId, mut outcome: Box<Outcome>, asker: Option<O>) {
        let Some(cell) = self.cells.get_mut(&id) else { return };
        let Some(script) = cell.script() else { return };
        let has_stream = script.pause_policy().has_stream();
        // End the spans of the cell and its calls now, because they may finish on another host, or never.
        for watch in script.watch.take().into_iter().chain(self.invocations.take_watches(id)) {
            watch.end("paused");
        }
        self.deadlines.clear(id, Timer::WallTime);
        if cell.mode == RunMode::Observed && cell.observer.is_none() {
            outcome.output = take(&mut cell.output);
        }
        if !has_stream {
            cell.slot = Slot::default();
        }
        let observer = asker.or_else(|| self.cancel_observation(id));
        self.events.push_back(Event::Outcome(observer, outcome));
        if has_stream {
            self.leave(now, id, State::Suspended(Vec::new()));
        }
    }

    /// Closes a cell whose run has not ended, so its calls are not cancelled. Returns its observer.
    pub fn give_back(&mut self, now: Instant, id: CellId) -> Option<O> {
        let observer = self.cancel_observation(id);
        self.leave(now, id, State::Missing);
        observer
    }

    /// An observer gets `state` and the unread output.
    fn leave(&mut self, now: Instant, id: CellId, state: State) {
        for invocation in self.calls_where(id, |call| !call.is_with_upstream()) {
            self.invocations.remove(invocation);
        }
        self.stop_script(now, id);
        self.end_observation(now, id, state);
        self.close(id);
    }

    /// If the cell has a journal, takes the step that it is ready for: replay more, fire an overdue timer, or come
    /// to rest. Returns true if the cell needs no further review.
    pub(super) fn review_journaled(&mut self, now: Instant, id: CellId) -> bool {
        let Some(script) = self.cells.get_mut(&id).and_then(|cell| cell.script()) else { return false };
        if !script.is_idle() {
            return script.is_frozen();
        }
        let Some(recorder) = &mut script.recorder else { return false };
        let must_rest = match (&recorder.state, recorder.policy) {
            (PauseState::AtRest { .. }, _) => return true,
            (PauseState::Replaying(_), _) => match recorder.next_batch() {
                Ok(batch) if batch.is_empty() => true,
                Ok(batch) => {
                    batch.iter().for_each(|step| script.note_sent(step));
                    self.actions.extend(batch.into_iter().map(|step| Action::Send(id, step.into())));
                    return true;
                }
                Err(failure) => {
                    self.handle_end(now, id, Ended::Aborted(failure));
                    return true;
                }
            },
            (PauseState::Suspending, _) => !self.invocations.of(id).any(Call::is_with_upstream),
            (PauseState::Running, PausePolicy::OnRequest) => false,
            (PauseState::Running, PausePolicy::ForApprovals) => self.invocations.waits_for_approvals_alone(id),
            (PauseState::Running, _) if self.invocations.waits_for_caller_alone(id) => {
                let (resumed_at, is_asking) = (recorder.resumed_at, self.invocations.is_asking(id));
                if let Some(timer) = script.next_timer.take_if(|timer| timer.due < resumed_at && !is_asking) {
                    self.deadlines.clear(id, Timer::Script);
                    self.send(now, id, Step::Wake { timer: timer.id });
                    return true;
                }
                true
            }
            (PauseState::Running, PausePolicy::ForCaller) => false,
            (PauseState::Running, PausePolicy::ForCallerOrTimer) => {
                let has_calls = self.invocations.of(id).next().is_some();
                !has_calls && script.next_timer.is_some_and(|timer| timer.delay > LONG_WAIT)
            }
        };
        if must_rest {
            self.come_to_rest(now, id);
        }
        must_rest
    }

    /// Sets the timer of a script that is idle, unless its timers stand still.
    pub(super) fn arm_timer(&mut self, now: Instant, id: CellId) {
        let running = self.running(id).filter(|script| !Script::is_frozen(script) && script.held_since.is_none());
        match running.and_then(|script| script.next_timer) {
            Some(timer) => self.deadlines.set(id, Timer::Script, now, timer.delay),
            None => self.deadlines.clear(id, Timer::Script),
        }
    }

    fn come_to_rest(&mut self, now: Instant, id: CellId) {
        // A cell at rest keeps no place in the queue. Its calls are judged again when it goes on.
        for invocation in self.calls_where(id, |call| call.state == CallState::Queued) {
            self.change_call(invocation, |call| call.state = CallState::Deferred);
        }
        self.deadlines.clear(id, Timer::Script);
        let timers_held_for = self.timers_held_for(now, id);
        let Some(script) = self.script(id) else { return };
        script.held_since = None;
        if let Some(recorder) = &mut script.recorder {
            recorder.state = PauseState::AtRest { timers_held_for };
        }
        self.events.push_back(Event::AtRest(id));
    }
}
