//! A cell with a journal can be put aside: a run pauses by itself, and a session's cell is suspended on request.
//!
//! A replay comes to rest where the original cell did, so the same code resumes a replayed cell and a kept one.

use std::{
    mem::take,
    sync::Arc,
    time::{Duration, Instant},
};

use cellhost_catalog::Route;
use cellhost_frames::{Input, NextTimer};
use cellhost_sandbox::Meter;
use uuid::Uuid;

use super::{Ended, Session};
use crate::{
    admission::{Refusal, Slot},
    session::{
        budget::TokenBudget,
        call::{Answer, Call, Judge},
        deadlines::Timer,
        events::{Action, CellId, Event, Outcome, State},
        journal::{CallState, Journal, Recorder, Step},
        output::OutputBuffer,
    },
    telemetry::{Parent, Subject, Watch},
};

/// What sets a cell at rest going again.
#[derive(Default)]
pub struct Resume {
    /// An answer to a call that is not open changes nothing.
    pub answers: Vec<(Uuid, Answer)>,
    /// The time since the Unix epoch.
    pub time: Duration,
    /// How much of the time since the pause must not count towards the script's timers.
    pub hold: Duration,
    pub budget: Option<TokenBudget>,
    /// For a cell that gave up its slot when it paused.
    pub slot: Slot,
    pub parent: Parent,
}

impl<O> Session<O> {
    /// The journal of a running cell, unless it has grown too large.
    pub fn journal(&self, id: CellId) -> Option<&Journal> {
        self.cells.get(&id)?.recorder()?.journal()
    }

    pub fn meter(&self, id: CellId) -> Option<&Arc<Meter>> {
        Some(&self.cells.get(&id)?.meter)
    }

    /// A cell that has just been replayed still holds its slot, and one that has paused does not.
    pub fn holds_slot(&self, id: CellId) -> bool {
        self.cells.get(&id).is_some_and(|cell| !cell.slot.is_empty())
    }

    pub fn is_asking(&self, id: CellId) -> bool {
        self.invocations.is_asking(id)
    }

    /// Whether the cell's journal has all that the script has done.
    pub fn is_idle(&mut self, id: CellId) -> bool {
        self.script(id).is_some_and(|script| script.is_idle())
    }

    pub fn is_running(&mut self, id: CellId) -> bool {
        self.script(id).is_some()
    }

    /// Two cells of one run would make calls with the same ids.
    pub fn has_cell_of(&self, run: Uuid) -> bool {
        self.cells.values().any(|cell| cell.recorder().is_some_and(|recorder| recorder.run() == run))
    }

    /// How long before it came to rest the cell's timers stopped.
    pub fn timers_held_for(&self, id: CellId) -> Duration {
        self.cells.get(&id).and_then(|cell| cell.recorder()).map(|recorder| recorder.held_for).unwrap_or_default()
    }

    pub fn take_output(&mut self, id: CellId) -> OutputBuffer {
        let Some(cell) = self.cells.get_mut(&id) else { return OutputBuffer::default() };
        let output = take(&mut cell.output);
        cell.update_held_bytes();
        output
    }

    pub fn resume(&mut self, now: Instant, id: CellId, resume: Resume, judge: Judge<'_>) {
        let Resume { answers, time, hold, budget, slot, parent } = resume;
        let Some(cell) = self.cells.get_mut(&id) else { return };
        (cell.slot, cell.budget, cell.started) = (take(&mut cell.slot).and(slot), budget.or(cell.budget), now);
        let execution = cell.execution.clone();
        let Some(script) = cell.script() else { return };
        let Some(recorder) = &mut script.recorder else { return };
        (recorder.is_paused, recorder.is_suspending, recorder.held_for) = (false, false, Duration::ZERO);
        recorder.resumed_at = time.saturating_sub(recorder.began());
        let saved_results = recorder.take_saved_results();
        script.watch.get_or_insert_with(|| Watch::start(Subject::Cell, &parent, &execution.id));
        if self.draining {
            self.deadlines.set(id, Timer::WallTime, now, self.settings.limits.wall_time);
        }
        if !hold.is_zero() {
            self.hold_timers(id, hold);
        }
        for (promise, result) in saved_results {
            // The end of the call was put on record when its result came.
            if let Some(invocation) = self.invocations.with_promise(id, promise) {
                _ = self.invocations.finish(invocation);
                self.send(now, id, Step::Settle { call: promise, result });
            }
        }
        // A call that was sent and has no result was cut off by the end of its host.
        let undecided = self.calls_where(id, |call| call.tool.route == Route::Upstream && call.state != CallState::Asking);
        let in_doubt = self.calls_where(id, Call::is_with_upstream);
        for (invocation, answer) in answers {
            _ = self.take_answer(now, invocation, answer, judge);
        }
        for invocation in undecided {
            if in_doubt.contains(&invocation)
                || self.invocations.get(invocation).is_some_and(|call| call.state == CallState::Deferred)
            {
                self.judge_again(now, invocation, None, judge);
            }
        }
        self.release_approved(now, id, judge);
        if self.is_caller_gone(id) {
            self.give_up_on_caller(now, id);
        }
        self.update_hold(now, id);
        if let Some(script) = self.script(id) {
            script.timers_after = script.inputs_sent;
            if script.is_idle() {
                self.arm_timer(now, id);
            }
        }
        self.review(now, id);
    }

    /// Has a paused cell replay what its run has done on other hosts since. [`Event::AtRest`] follows.
    pub fn catch_up(&mut self, now: Instant, id: CellId, sequel: Journal, slot: Slot) {
        let Some(cell) = self.cells.get_mut(&id) else { return };
        cell.slot = slot;
        let Some(script) = cell.script() else { return };
        script.inputs_sent += 1;
        self.actions.push_back(Action::Send(id, Input::Facts(sequel.facts.clone())));
        if let Some(recorder) = &mut script.recorder {
            recorder.extend(sequel);
        }
        cell.update_held_bytes();
        for invocation in self.calls_where(id, |_| true) {
            let Some(open) = self.invocations.remove(invocation) else { continue };
            let recorder = self.cells.get(&id).and_then(|cell| cell.recorder());
            if let Some(repeated) = recorder.and_then(|recorder| recorder.replayed(open.promise, open.call.state)) {
                self.restore_call(id, open, &repeated);
            }
        }
        self.deadlines.set(id, Timer::WallTime, now, self.replay_time());
    }

    /// Announces the calls that wait for the caller in a cell that was suspended.
    pub fn repeat_open_calls(&mut self, id: CellId, answered: impl Fn(Uuid) -> bool) {
        let open = self.invocations.of(id).filter(|call| call.needs_the_caller() && !answered(call.invocation));
        self.events.extend(open.map(|call| Event::Call(Call { is_repeated: true, ..call.clone() })));
    }

    /// Lets the cell's host-run calls end and holds back new ones. [`Event::AtRest`] follows.
    pub fn begin_suspending(&mut self, now: Instant, id: CellId) -> Result<(), Refusal> {
        let script = self.script(id).ok_or(Refusal::NotSuspendable("it is not running"))?;
        let recorder = script.recorder.as_mut().ok_or(Refusal::NotSuspendable("it was not executed as suspendable"))?;
        if recorder.is_replaying() || std::mem::replace(&mut recorder.is_suspending, true) {
            return Err(Refusal::NotSuspendable("it is being resumed or suspended already"));
        }
        self.review(now, id);
        Ok(())
    }

    /// Closes a cell at rest whose journal has become a continuation. Its calls stay open in there.
    pub fn finish_suspending(&mut self, now: Instant, id: CellId, budget: TokenBudget) -> Option<Box<Outcome>> {
        let open =
            self.calls_where(id, |_| true).into_iter().filter_map(|invocation| self.invocations.remove(invocation));
        let calls: Vec<_> = open.map(|open| (open.watch.map(|watch| watch.end("paused")), open.call).1).collect();
        self.script(id)?.watch.take().into_iter().for_each(|watch| watch.end("paused"));
        self.stop_script(now, id);
        self.end_observation(now, id, State::Suspended(Vec::new()));
        let output = self.take_output(id);
        let mut outcome = self.cells.get(&id)?.outcome(State::Suspended(calls), output, Some(budget), [now, now]);
        if self.settings.keeps_cut_text {
            self.fit(&mut outcome);
        }
        self.close(id);
        Some(outcome)
    }

    /// If the cell has a journal, takes the step that it is ready for: replay more, fire an overdue timer, or come
    /// to rest. Returns true if the cell needs no further review.
    pub(super) fn review_journaled(&mut self, now: Instant, id: CellId) -> bool {
        let Some(script) = self.cells.get_mut(&id).and_then(|cell| cell.script()) else { return false };
        let (is_idle, is_frozen) = (script.is_idle(), script.is_frozen());
        let Some(recorder) = &mut script.recorder else { return false };
        if !is_idle || recorder.is_paused {
            return recorder.pauses || is_frozen;
        }
        if recorder.is_replaying() {
            match recorder.next_batch() {
                Ok(batch) if batch.is_empty() => self.come_to_rest(now, id),
                Ok(batch) => {
                    batch.iter().for_each(|step| script.note_sent(step));
                    self.actions.extend(batch.into_iter().map(|step| Action::Send(id, step.into())));
                }
                Err(failure) => self.handle_end(now, id, Ended::Aborted(failure)),
            }
            return true;
        }
        if recorder.is_suspending && !self.invocations.of(id).any(Call::is_with_upstream) {
            self.come_to_rest(now, id);
            return true;
        }
        if !recorder.pauses || !self.invocations.waits_for_caller_alone(id) {
            return false;
        }
        let (resumed_at, is_asking) = (recorder.resumed_at, self.invocations.is_asking(id));
        match script.next_timer.take_if(|timer| timer.due < resumed_at && !is_asking) {
            Some(timer) => {
                self.deadlines.clear(id, Timer::Script);
                self.send(now, id, Step::Wake { timer: timer.id });
            }
            None => self.pause(now, id),
        }
        true
    }

    /// Sets the timer of a script that is idle, unless its timers stand still.
    pub(super) fn arm_timer(&mut self, now: Instant, id: CellId) {
        let running = self.script(id).filter(|script| !script.is_frozen() && script.held_since.is_none());
        match running.and_then(|script| script.next_timer) {
            Some(timer) => self.deadlines.set(id, Timer::Script, now, timer.delay),
            None => self.deadlines.clear(id, Timer::Script),
        }
    }

    fn freeze(&mut self, now: Instant, id: CellId) -> Option<&mut Recorder> {
        self.deadlines.clear(id, Timer::Script);
        let script = self.script(id)?;
        let recorder = script.recorder.as_mut()?;
        recorder.held_for =
            script.held_since.take().map(|since| now.saturating_duration_since(since)).unwrap_or_default();
        recorder.is_paused = true;
        Some(recorder)
    }

    fn come_to_rest(&mut self, now: Instant, id: CellId) {
        self.freeze(now, id);
        self.events.push_back(Event::AtRest(id));
    }

    fn pause(&mut self, now: Instant, id: CellId) {
        let Some(resumed_at) = self.freeze(now, id).map(|recorder| recorder.resumed_at) else { return };
        let Some(cell) = self.cells.get_mut(&id) else { return };
        let Some(script) = cell.script() else { return };
        // A timer fires only once its time has passed, so a caller that waits this long must be a little late.
        let remaining = |timer: NextTimer| {
            timer.delay.min(timer.due.saturating_sub(resumed_at)).saturating_add(Duration::from_millis(1))
        };
        let next_timer = script.next_timer.filter(|_| !self.invocations.is_asking(id)).map(remaining);
        // End the spans of the cell and its calls now, because they may finish on another host, or never.
        let watches = script.watch.take().into_iter().chain(self.invocations.take_watches(id));
        watches.for_each(|watch| watch.end("paused"));
        self.deadlines.clear(id, Timer::WallTime);
        cell.slot = Slot::default();
        let (output, calls) = (take(&mut cell.output), self.invocations.of(id).cloned().collect());
        cell.update_held_bytes();
        let mut outcome = cell.outcome(State::Pending(calls), output, cell.budget, [cell.started, now]);
        outcome.next_timer = next_timer;
        self.events.push_back(Event::Outcome(None, outcome));
    }
}
