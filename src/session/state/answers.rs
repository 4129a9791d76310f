//! The caller's answers to calls: results for its own tools, and approvals for the host's.

use std::time::Instant;

use cellhost_catalog::{Route, Tool};
use cellhost_frames::{CallResult, NOT_CALLED};
use uuid::Uuid;

use super::{Session, calls::fate_of};
use crate::{
    admission::Refusal,
    session::{
        call::{Answer, Approval, Call, CallEnding, Judge, Ruling},
        deadlines::Timer,
        events::{CellId, Event},
        journal::{CallState, Release, Step},
    },
};

impl<O> Session<O> {
    /// The first answer to a call stands. A late or repeated answer changes nothing.
    pub fn answer(&mut self, now: Instant, invocation: Uuid, answer: Answer, judge: Judge<'_>) -> Result<(), Refusal> {
        let cell = self.invocations.get(invocation).map(|call| call.execution.cell);
        if cell.and_then(|cell| self.script(cell)).is_some_and(|script| script.is_frozen()) {
            return Err(Refusal::OutOfOrder("the cell is still being replayed; wait for its tool_call event"));
        }
        if let Some(id) = self.take_answer(now, invocation, answer, judge)? {
            self.release_approved(now, id, judge);
        }
        Ok(())
    }

    /// Refuses an answer of the wrong kind for an open call.
    pub fn check_answer(&self, invocation: Uuid, answer: &Answer) -> Result<(), Refusal> {
        let Some(call) = self.invocations.get(invocation) else { return Ok(()) };
        let is_held_or_approved = call.state != CallState::Sent || call.approval == Approval::Given;
        let problem = match (call.tool.route, answer) {
            (Route::Caller, Answer::Result(_)) | (Route::Upstream, Answer::Approve { .. }) => return Ok(()),
            (Route::Caller, Answer::Approve { .. }) => "names a call to the caller's own tool, which needs a result",
            (Route::Upstream, Answer::Result(CallResult::Error(_) | CallResult::DetailedError { .. }))
                if is_held_or_approved =>
            {
                return Ok(());
            }
            (Route::Upstream, _) if call.state == CallState::Asking => {
                "names a call that needs approve, or error to decline it"
            }
            (Route::Upstream, _) => "names a call that the host answers itself",
        };
        Err(Refusal::invalid("invocation_id", problem))
    }

    /// Whether an answer to the call would count, as only the first does.
    pub fn awaits_answer(&self, invocation: Uuid) -> bool {
        self.invocations.get(invocation).is_some_and(|call| {
            call.tool.route == Route::Caller || (call.state != CallState::Sent && call.approval != Approval::Given)
        })
    }

    pub fn is_open(&self, invocation: Uuid) -> bool {
        self.invocations.get(invocation).is_some()
    }

    /// Returns the call's cell if the answer also approves that cell's later calls.
    pub(super) fn take_answer(
        &mut self,
        now: Instant,
        invocation: Uuid,
        answer: Answer,
        judge: Judge<'_>,
    ) -> Result<Option<CellId>, Refusal> {
        self.check_answer(invocation, &answer)?;
        let Some(call) = self.invocations.get(invocation).cloned() else {
            return self.invocations.finish(invocation).map(|_| None);
        };
        match answer {
            Answer::Result(result) if call.tool.route == Route::Caller => self.settle(now, invocation, result)?,
            _ if call.state == CallState::Sent || call.approval == Approval::Given => {}
            Answer::Result(result) => self.end_call(now, invocation, CallEnding::Declined, declined(result))?,
            Answer::Approve { rest_of_cell } => {
                self.judge_again(now, invocation, Some(rest_of_cell), judge);
                if rest_of_cell {
                    self.approve_rest(call.execution.cell, &call);
                    return Ok(Some(call.execution.cell));
                }
            }
        }
        Ok(None)
    }

    pub(super) fn approve_rest(&mut self, id: CellId, call: &Call) {
        if let Some(script) = self.script(id).filter(|script| !script.has_approved(&call.tool, call.sequence)) {
            script.approved.retain(|(tool, _)| *tool != call.tool);
            script.approved.push((call.tool.clone(), call.sequence));
        }
    }

    pub(super) fn approval_for(&mut self, id: CellId, tool: &Tool, sequence: u64) -> Approval {
        if self.script(id).is_some_and(|script| script.has_approved(tool, sequence)) {
            Approval::Given
        } else if self.settings.can_approve && !self.is_caller_gone(id) {
            Approval::Possible
        } else {
            Approval::Impossible
        }
    }

    /// Judges the asking calls that need no longer be asked, or that nobody can be asked for any more.
    pub(super) fn release_approved(&mut self, now: Instant, id: CellId, judge: Judge<'_>) {
        for invocation in self.calls_where(id, |call| call.state == CallState::Asking) {
            let Some(Call { tool, sequence, .. }) = self.invocations.get(invocation).cloned() else { continue };
            if self.approval_for(id, &tool, sequence) != Approval::Possible {
                self.judge_again(now, invocation, None, judge);
            }
        }
    }

    /// Decides anew about a call that the host has not sent. `approved` is set by an approval of this very call, and
    /// says whether that covers the rest of the cell.
    pub(super) fn judge_again(&mut self, now: Instant, invocation: Uuid, approved: Option<bool>, judge: Judge<'_>) {
        let Some(mut open) = self.invocations.remove(invocation) else { return };
        let (id, call) = (open.call.execution.cell, &mut open.call);
        let (was_sent, was_approved) = (call.state == CallState::Sent, call.approval == Approval::Given);
        let is_approved = was_approved || approved.is_some();
        call.approval = if is_approved { Approval::Given } else { self.approval_for(id, &call.tool, call.sequence) };
        let Ruling { verdict, rule } = judge(call);
        let decided = fate_of(verdict);
        let before = std::mem::replace(&mut call.state, *decided.as_ref().unwrap_or(&CallState::Refused));
        (call.rule, call.is_repeated) = (rule, true);
        let is_sent = call.state == CallState::Sent;
        if let Some(recorder) = self.script(id).and_then(|script| script.recorder.as_mut())
            && (approved.is_some() || is_sent && !was_sent)
        {
            let rest_of_cell = approved == Some(true);
            recorder.record_release(Release { call: open.promise, is_sent, is_approved, rest_of_cell });
        }
        if is_sent || (call.state == CallState::Asking && before != CallState::Asking) {
            self.events.push_back(Event::Call(call.clone()));
        }
        self.invocations.insert(open);
        match decided {
            Ok(_) => self.update_hold(now, id),
            Err(result) => _ = self.end_call(now, invocation, CallEnding::Refused, result),
        }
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

fn declined(answer: CallResult) -> CallResult {
    let worded = |reason: String| {
        let colon = if reason.is_empty() { "" } else { ": " };
        format!("{NOT_CALLED}, because the approval was declined{colon}{reason}")
    };
    match answer {
        CallResult::Error(reason) => CallResult::Error(worded(reason)),
        CallResult::DetailedError { message, fields } => CallResult::DetailedError { message: worded(message), fields },
        other => other,
    }
}
