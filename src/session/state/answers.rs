//! The caller's answers to calls: results for its own tools, and approvals for the host's.

use std::time::Instant;

use cellhost_catalog::Route;
use cellhost_frames::CallResult;
use uuid::Uuid;

use super::Session;
use crate::{
    admission::Refusal,
    calls::{Answer, Approval, Call, CallEnding, CallState, CallStatus, CellId, Judge},
    session::{
        cell::Script,
        deadlines::Timer,
        journal::{Release, Step},
        recorder::PausePolicy,
    },
};

impl<O> Session<O> {
    /// The first answer to a call stands. A late or repeated answer changes nothing.
    pub fn answer(&mut self, now: Instant, invocation: Uuid, answer: Answer, judge: Judge<'_>) -> Result<(), Refusal> {
        let Some(id) = self.invocations.get(invocation).map(|call| call.execution.cell) else {
            return self.invocations.finish(invocation).map(drop);
        };
        if self.running(id).is_some_and(Script::is_frozen) {
            return Err(Refusal::OutOfOrder("the cell is still being replayed; wait for its tool_call event"));
        }
        let covers_others = matches!(answer, Answer::Approve { rest_of_cell: true } | Answer::DeclineRest(_));
        self.take_answer(now, invocation, answer, judge)?;
        if covers_others {
            self.release_approved(now, id, judge);
        }
        self.review(now, id);
        Ok(())
    }

    pub(super) fn take_answer(
        &mut self,
        now: Instant,
        invocation: Uuid,
        answer: Answer,
        judge: Judge<'_>,
    ) -> Result<(), Refusal> {
        let Some(call) = self.invocations.get(invocation) else { return Ok(()) };
        if !call.takes(&answer)? {
            return Ok(());
        }
        let is_decision = call.state == CallState::Asking || call.tool.route == Route::Upstream;
        match answer {
            Answer::Result(CallResult::Failed(error)) | Answer::Rejection(error) if is_decision => {
                self.end_call(now, invocation, CallEnding::Declined, error.into_declined().into())?;
            }
            Answer::DeclineRest(error) => {
                self.decline_rest(invocation);
                self.end_call(now, invocation, CallEnding::Declined, error.into_declined().into())?;
            }
            Answer::Result(result) => self.end_call(now, invocation, CallEnding::of(&result), result)?,
            Answer::Rejection(error) => self.end_call(now, invocation, CallEnding::Failed, error.into())?,
            Answer::Approve { rest_of_cell } => {
                if rest_of_cell {
                    self.approve_rest(&call.clone());
                }
                self.judge_again(now, invocation, Some(rest_of_cell), judge);
            }
            Answer::Ask => {
                self.change_call(invocation, |call| {
                    call.marks.ask = true;
                    call.state = CallState::Deferred;
                    call.asks_again = call.approval == Approval::Given;
                    call.approval = Approval::Possible;
                });
                self.judge_again(now, invocation, None, judge);
            }
        }
        Ok(())
    }

    /// The table counts calls by their state, so a call is taken out while it changes.
    pub(super) fn change_call(&mut self, invocation: Uuid, change: impl FnOnce(&mut Call)) {
        if let Some(mut open) = self.invocations.remove(invocation) {
            change(&mut open.call);
            self.invocations.insert(open);
        }
    }

    pub(super) fn approve_rest(&mut self, call: &Call) {
        let script = self.script(call.execution.cell);
        if let Some(script) = script.filter(|script| !script.has_approved(&call.tool, call.sequence)) {
            script.approved.retain(|(tool, _)| *tool != call.tool);
            script.approved.push((call.tool.clone(), call.sequence));
        }
    }

    fn decline_rest(&mut self, invocation: Uuid) {
        let Some(open) = self.invocations.find(invocation) else { return };
        let (id, tool) = (open.call.execution.cell, open.call.tool.clone());
        let release = Release { call: open.promise, state: CallState::Asking, is_approved: false, rest_of_cell: true };
        let Some(script) = self.script(id) else { return };
        script.decline(tool);
        if let Some(recorder) = &mut script.recorder {
            recorder.record_release(release);
        }
    }

    pub(super) fn is_declined(&self, call: &Call) -> bool {
        self.running(call.execution.cell).is_some_and(|script| script.declined.contains(&call.tool))
    }

    pub(super) fn approval_for(&self, call: &Call) -> Approval {
        let id = call.execution.cell;
        // A caller that marks its own tool as asking has said by that that it answers.
        let is_willing = self.settings.can_approve || call.tool.route == Route::Caller;
        if !call.asks_again && self.running(id).is_some_and(|script| script.has_approved(&call.tool, call.sequence)) {
            Approval::Given
        } else if is_willing && (!self.draining || self.can_pause_for_approvals(id)) {
            Approval::Possible
        } else {
            Approval::Impossible
        }
    }

    pub(super) fn can_pause_for_approvals(&self, id: CellId) -> bool {
        self.running(id).is_some_and(|script| script.pause_policy() != PausePolicy::OnRequest)
    }

    /// Judges the asking calls that need no longer be asked, or that nobody can be asked for any more.
    pub(super) fn release_approved(&mut self, now: Instant, id: CellId, judge: Judge<'_>) {
        let is_decided = |call: &Call| {
            call.state == CallState::Asking && (self.is_declined(call) || self.approval_for(call) != Approval::Possible)
        };
        for invocation in self.calls_where(id, is_decided) {
            self.judge_again(now, invocation, None, judge);
        }
    }

    /// Decides anew about a call that has no result. `approved` is set by an approval of this very call, and says
    /// whether that covers the rest of the cell.
    pub(super) fn judge_again(&mut self, now: Instant, invocation: Uuid, approved: Option<bool>, judge: Judge<'_>) {
        let Some(mut open) = self.invocations.remove(invocation) else { return };
        let (id, call) = (open.call.execution.cell, &mut open.call);
        let before = call.state;
        let is_approved = call.approval == Approval::Given || approved.is_some();
        call.approval = if is_approved { Approval::Given } else { self.approval_for(call) };
        let decided = self.decide(call, judge);
        let state = call.state;
        // The caller knows of a call to an upstream already, and has nothing to do about its being sent.
        call.is_repeated = call.is_with_upstream() && before != CallState::Queued;

        let has_changed = decided.is_ok() && (state != before || approved.is_some());
        if let Some(script) = self.script(id).filter(|_| has_changed) {
            script.history.set_status(open.promise, CallStatus::NotSent);
            script.note_news();
            if let Some(recorder) = &mut script.recorder {
                let (is_approved, rest_of_cell) = (open.call.approval == Approval::Given, approved == Some(true));
                recorder.record_release(Release { call: open.promise, state, is_approved, rest_of_cell });
            }
        }
        self.invocations.insert(open);
        if let Err(error) = decided {
            _ = self.end_call(now, invocation, CallEnding::Refused, error.into());
            return;
        }
        if state == CallState::Sent || (state == CallState::Asking && before != CallState::Asking) {
            self.announce(invocation);
        }
        self.update_hold(now, id);
    }

    pub fn is_caller_asking(&self) -> bool {
        self.is_caller_asking
    }

    /// Stops or starts the timers of every script, for a caller that asks for approvals itself.
    pub fn note_caller_asking(&mut self, now: Instant, is_asking: bool) {
        self.is_caller_asking = is_asking;
        for id in Vec::from_iter(self.cells.keys().copied()) {
            self.update_hold(now, id);
        }
    }

    /// Tells the script how long its timers have stood still, and holds them further if a call is still asking.
    pub(super) fn update_hold(&mut self, now: Instant, id: CellId) {
        let is_asking = self.is_caller_asking || self.invocations.is_asking(id);
        let Some(script) = self.script(id) else { return };
        let since = std::mem::replace(&mut script.held_since, is_asking.then_some(now));
        if is_asking {
            self.deadlines.clear(id, Timer::Script);
        }
        if let Some(since) = since {
            self.hold_timers(id, now.saturating_duration_since(since));
        }
    }

    pub(super) fn hold_timers(&mut self, id: CellId, time: std::time::Duration) {
        if self.script(id).is_some_and(|script| !script.is_idle() || script.next_timer.is_some()) {
            self.deadlines.clear(id, Timer::Script);
            self.feed(id, Step::Hold { time });
        }
    }
}
