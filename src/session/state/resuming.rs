//! How a cell at rest goes on. A replay comes to rest where the original cell did, so the same code resumes both.

use std::{
    cell::LazyCell,
    collections::HashSet,
    mem::take,
    time::{Duration, Instant},
};

use cellhost_frames::{CallError, CallResult, Content, Input};
use uuid::Uuid;

use super::Session;
use super::reusing::first_reuse;
use crate::{
    admission::{Refusal, Slot},
    calls::{Answer, Approval, Call, CallEnding, CallState, CellId, Judge},
    ledger::Position,
    session::{
        events::Action,
        journal::{Journal, Step},
        recorder::PauseState,
    },
    telemetry::{Parent, Subject, Watch},
};

/// What sets a cell at rest going again.
#[derive(Default)]
pub struct Resume {
    /// An answer to a call that is not open changes nothing.
    pub answers: Vec<(Uuid, Answer)>,
    /// The time since 1970.
    pub time: Duration,
    /// How much of the time since the pause must not count towards the script's timers.
    pub hold: Duration,
    /// For a cell that gave up its slot when it paused.
    pub slot: Slot,
    pub parent: Parent,
    pub cut_off: Option<CutOff>,
    /// The calls that still wait for the caller are announced again.
    pub repeats_calls: bool,
}

/// The run did not pause, but lost its host or its request. Its calls to upstreams may have taken effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CutOff {
    /// So may its calls to the caller's tools, which a stream had been handed.
    pub had_stream: bool,
}

impl<O> Session<O> {
    /// A cell that has just been replayed still holds its slot, and one that has paused does not.
    pub fn holds_slot(&self, id: CellId) -> bool {
        self.cells.get(&id).is_some_and(|cell| !cell.slot.is_empty())
    }

    pub fn is_asking(&self, id: CellId) -> bool {
        self.invocations.is_asking(id)
    }

    /// Takes out the answers that come too late, and returns their calls. It refuses an answer that its call could
    /// never take. With the `pause` of a handle, only the questions that were open at that pause can be answered.
    pub fn sift_answers(
        &self,
        id: CellId,
        answers: &mut Vec<(Uuid, Answer)>,
        pause: Option<Position>,
    ) -> Result<Vec<Uuid>, Refusal> {
        let Some(journal) = self.journal(id) else { return Ok(Vec::new()) };
        let (calls, releases) = pause.map_or((usize::MAX, usize::MAX), |pause| (pause.calls, pause.releases));
        let (earlier, later) = journal.calls.split_at(calls.min(journal.calls.len()));
        let later: HashSet<_> = later.iter().map(|made| made.invocation).collect();
        let known = LazyCell::new(|| {
            let made = earlier.iter().filter(|made| made.state != CallState::Refused);
            made.map(|made| made.invocation).collect::<HashSet<_>>()
        });
        let moved_on: HashSet<_> = journal.releases.iter().skip(releases).map(|release| release.call).collect();
        let saved: HashSet<_> = journal.saved_results.iter().map(|(promise, _)| *promise).collect();

        let mut answered = HashSet::new();
        let mut counts = Vec::with_capacity(answers.len());
        for (index, (invocation, answer)) in answers.iter().enumerate() {
            let open = self.invocations.find(*invocation).filter(|open| open.call.execution.cell == id);
            if later.contains(invocation) || (open.is_none() && !known.contains(invocation)) {
                return Err(Refusal::UnknownCall(index));
            }
            let is_taken = match open.filter(|open| !saved.contains(&open.promise)) {
                Some(open) => counts_for(&open.call, answer, pause.map(|_| moved_on.contains(&open.promise))),
                None => Ok(false),
            };
            let is_taken = is_taken.map_err(|refusal| refusal.within(format_args!("results[{index}]")))?;
            counts.push(is_taken && answered.insert(*invocation));
        }
        let mut counts = counts.into_iter();
        let late = answers.extract_if(.., |_| counts.next() == Some(false));
        Ok(late.map(|(invocation, _)| invocation).collect())
    }

    /// Adds a decline of each call that has asked since `pause`, and that `answers` do not decide.
    pub fn decline_others(&self, id: CellId, answers: &mut Vec<(Uuid, Answer)>, pause: Position, reason: &CallError) {
        let Some(journal) = self.journal(id) else { return };
        let at_pause: HashSet<_> = journal.calls.iter().take(pause.calls).map(|made| made.invocation).collect();
        let moved_on: HashSet<_> = journal.releases.iter().skip(pause.releases).map(|release| release.call).collect();
        let answered: HashSet<_> = answers.iter().map(|(invocation, _)| *invocation).collect();
        let lasting = answers.iter().filter(|(_, answer)| matches!(answer, Answer::Approve { rest_of_cell: true }));
        let covered: Vec<_> = lasting.filter_map(|(invocation, _)| self.invocations.get(*invocation)).collect();

        let waiting = self.invocations.of(id).filter_map(|call| self.invocations.find(call.invocation));
        let others = waiting.filter(|open| {
            let call = &open.call;
            let is_of_pause = at_pause.contains(&call.invocation) && !moved_on.contains(&open.promise);
            let is_covered =
                covered.iter().any(|approved| approved.tool == call.tool && approved.sequence < call.sequence);
            call.state == CallState::Asking && is_of_pause && !is_covered && !answered.contains(&call.invocation)
        });
        answers.extend(others.map(|open| (open.call.invocation, Answer::Rejection(reason.clone()))));
    }

    pub fn resume(&mut self, now: Instant, id: CellId, resume: Resume, judge: Judge<'_>) {
        let Resume { mut answers, time, hold, slot, parent, cut_off, repeats_calls } = resume;
        let Some(cell) = self.cells.get_mut(&id) else { return };
        cell.slot = take(&mut cell.slot).and(slot);
        cell.started = now;
        let execution = cell.execution.clone();
        let Some(script) = cell.script() else { return };
        let Some(recorder) = &mut script.recorder else { return };
        recorder.state = PauseState::Running;
        recorder.resumed_at = time.saturating_sub(recorder.began());
        if let Some(timer) = &mut script.next_timer {
            // The process worked the delay out before the pause.
            timer.delay = timer.delay.min(timer.due.saturating_sub(recorder.resumed_at));
        }
        script.watch.get_or_insert_with(|| Watch::start(Subject::Cell, &parent, &execution.id));
        self.start_wall_time(now, id);
        if !hold.is_zero() {
            self.hold_timers(id, hold);
        }
        self.take_saved_results(now, id);

        let found: Vec<_> = self.invocations.of(id).map(|call| (call.invocation, call.state)).collect();
        // The approvals come first, so that the errors can wait for their calls.
        answers.sort_by_key(|(_, answer)| !matches!(answer, Answer::Approve { .. }));
        for (invocation, answer) in answers {
            _ = self.take_answer(now, invocation, answer, judge);
        }
        self.release_approved(now, id, judge);
        for (invocation, state) in found {
            if self.invocations.get(invocation).is_some_and(|call| call.state == state) {
                self.take_up_call(now, invocation, cut_off, repeats_calls, judge);
            }
        }
        if self.is_stream_gone(id) {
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

    /// Ends the calls that a replay has left open although the journal has their results.
    fn take_saved_results(&mut self, now: Instant, id: CellId) {
        let saved = self.journal(id).into_iter().flat_map(|journal| &journal.saved_results);
        let open =
            saved.filter_map(|(promise, result)| Some((self.invocations.with_promise(id, *promise)?, result.clone())));
        for (invocation, result) in Vec::from_iter(open) {
            // The end of the call was put on record when its result came.
            let Ok(Some(open)) = self.invocations.finish(invocation) else { continue };
            if matches!(result, CallResult::Failed(_)) && self.would_cut_short(id) {
                self.hold_error(now, id, open.promise, result);
            } else {
                self.send(now, id, Step::Settle { call: open.promise, result });
            }
        }
        self.release_errors(now, id);
    }

    /// Moves on a call that was open at the pause, and that the request has not answered.
    fn take_up_call(
        &mut self,
        now: Instant,
        invocation: Uuid,
        cut_off: Option<CutOff>,
        repeats_calls: bool,
        judge: Judge<'_>,
    ) {
        let Some(call) = self.invocations.get(invocation) else { return };
        if call.is_with_upstream() && cut_off.is_none() {
            // No run pauses with such a call, so its journal was imported and is not to be believed.
            self.change_call(invocation, |call| call.state = CallState::Deferred);
        }
        let Some(call) = self.invocations.get(invocation) else { return };
        let was_handed = call.is_with_caller() && cut_off.is_some_and(|cut_off| cut_off.had_stream);
        if call.is_with_upstream() || call.state == CallState::Deferred {
            self.judge_again(now, invocation, None, judge);
        } else if was_handed && !call.marks.read_only {
            let error = CallError::cut_off("the stream that had been given this call ended first");
            _ = self.end_call(now, invocation, CallEnding::Cancelled, error.into());
        } else if repeats_calls && call.needs_the_caller() {
            // A call that only reads is simply made again.
            self.change_call(invocation, |call| call.is_repeated = !was_handed);
            self.announce(invocation);
        }
    }

    /// Gives a cell that is observed the output that its run has printed since the pause that its caller knows.
    pub fn restore_output(&mut self, id: CellId, items: Vec<Content>) {
        if let Some(cell) = self.cells.get_mut(&id) {
            cell.output.extend(items, self.settings.limits.output_bytes);
            cell.update_held_bytes();
        }
    }

    /// Has a paused cell replay what its run has done on other hosts since. [`crate::session::Event::AtRest`] follows.
    pub fn catch_up(&mut self, now: Instant, id: CellId, sequel: Journal, slot: Slot) {
        let Some(cell) = self.cells.get_mut(&id) else { return };
        cell.slot = slot;
        let Some(script) = cell.script() else { return };
        script.inputs_sent += 1;
        self.actions.push_back(Action::Send(id, Input::Facts(sequel.facts.clone())));
        for load in &sequel.loads {
            script.store.note_loaded(load);
        }
        script.reuse = script.reuse.take().or_else(|| first_reuse(&sequel));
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
        self.start_wall_time(now, id);
    }
}

/// Whether an answer counts for a call that is open. With a handle, `has_moved_on` says whether the call has been decided
/// since that pause.
fn counts_for(call: &Call, answer: &Answer, has_moved_on: Option<bool>) -> Result<bool, Refusal> {
    let is_approved_own = call.is_with_caller() && call.approval == Approval::Given;
    match (answer, has_moved_on) {
        (Answer::Result(_), Some(true)) => Ok(call.is_with_caller()),
        (_, Some(true)) => Ok(false),
        (Answer::Rejection(_), None) if is_approved_own => Err(Refusal::invalid(
            "error",
            "cannot decline a call that has been approved; if its tool has failed, set delivery to CALL_STATUS_FAILED, \
             or send the latest continuation",
        )),
        (Answer::Ask, None) if is_approved_own => {
            Err(Refusal::invalid("ask", "needs the latest continuation for a call that has been approved"))
        }
        _ => call.takes(answer),
    }
}
