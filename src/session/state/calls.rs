//! What becomes of a call that a script makes.

use std::{sync::Arc, time::Instant};

use cellhost_catalog::{Route, Tool};
use cellhost_frames::{CallResult, Limit, OUTCOME_UNKNOWN};
use cellhost_sandbox::{Failure, FailureKind};
use uuid::Uuid;

use super::Session;
use crate::{
    admission::Refusal,
    session::{
        call::{Approval, Call, CallEnding, Judge, Ruling, Verdict},
        cell::Script,
        deadlines::Timer,
        events::{Action, CellId, Event},
        invocations::Invocation,
        journal::{CallState, MadeCall, Repeated, Step},
    },
    telemetry::{self, Subject, Watch},
};

const CALLER_GONE: &str = "the tool call failed: the caller has closed its side of the stream and cannot answer";

/// A call as the cell's process reports it.
pub(super) struct Attempt {
    /// The number by which the process knows the call.
    pub promise: u64,
    pub tool: Arc<Tool>,
    pub expects_mcp_result: bool,
    pub input: Option<String>,
}

impl<O> Session<O> {
    pub(super) fn take_call(
        &mut self,
        now: Instant,
        id: CellId,
        attempt: Attempt,
        judge: Judge<'_>,
    ) -> Result<(), Failure> {
        let Attempt { promise, tool, expects_mcp_result, input } = attempt;
        let approval = self.approval_for(id, &tool, u64::MAX);
        let Some(cell) = self.cells.get_mut(&id) else { return Ok(()) };
        let (execution, sequence) = (cell.execution.clone(), cell.last_sequence + 1);
        let input =
            input.map(|input| (input.len(), input)).map(|(bytes, input)| Arc::new(cell.meter.held.hold(input, bytes)));
        let Some(script) = cell.script() else { return Ok(()) };
        // The process applies this limit itself, and rejects the call in the script.
        if script.most_calls.is_some_and(|most| sequence > most as u64) {
            return Err(Failure::protocol("it passed its limit on tool calls"));
        }
        let (invocation, repeated) = match &mut script.recorder {
            None => (Uuid::new_v4(), None),
            Some(recorder) => {
                let invocation = recorder.invocation_id(sequence, &tool, input.as_deref().map(|input| input.as_str()));
                (invocation, recorder.repeat_call(promise, invocation)?)
            }
        };
        let span = script.watch.as_ref().map(Watch::as_parent).unwrap_or_default();
        // Until it is judged, a call has gone nowhere.
        let (fate, rule, is_repeated) = (CallState::Deferred, None, repeated.is_some());
        let call = Call { execution, invocation, sequence, tool, input, span, fate, approval, rule, is_repeated };
        let open = Invocation { call, promise, expects_mcp_result, watch: None, since: now };
        match repeated {
            Some(repeated) => return self.repeat_call(id, open, &repeated),
            None => self.begin_call(now, id, open, judge),
        }
        Ok(())
    }

    fn begin_call(&mut self, now: Instant, id: CellId, mut open: Invocation, judge: Judge<'_>) {
        let call = &mut open.call;
        let decided = self.admit_call(id, call).and_then(|()| {
            let recorder = self.cells.get(&id).and_then(|cell| cell.recorder());
            let must_wait = call.tool.route == Route::Upstream && recorder.is_some_and(|recorder| recorder.is_suspending);
            let Ruling { verdict, rule } = judge(call);
            call.rule = rule;
            fate_of(if must_wait && matches!(verdict, Verdict::Send) { Verdict::Defer } else { verdict })
        });
        call.state = *decided.as_ref().unwrap_or(&CallState::Refused);
        if let Some(recorder) = self.script(id).and_then(|script| script.recorder.as_mut()) {
            recorder.record_call(MadeCall { invocation: call.invocation, fate: call.state });
        }
        if let Err(result) = decided {
            return self.send(now, id, Step::Settle { call: open.promise, result });
        }
        self.cells.entry(id).and_modify(|cell| cell.last_sequence = call.sequence);
        let watch = open.watch.insert(Watch::start(Subject::ToolCall, &call.span, &call.tool.name));
        watch.note("cellhost.caller", self.caller.name());
        watch.note("cellhost.tool_namespace", call.tool.namespace.as_deref().unwrap_or_default());
        call.span = watch.as_parent();
        if call.state == CallState::Asking {
            self.script(id).map(|script| script.held_since.get_or_insert(now));
            self.deadlines.clear(id, Timer::Script);
        }
        self.events.push_back(Event::Call(call.clone()));
        self.invocations.insert(open);
    }

    /// A replayed call was dealt with before the pause, so it is neither judged nor announced.
    fn repeat_call(&mut self, id: CellId, open: Invocation, repeated: &Repeated) -> Result<(), Failure> {
        if repeated.is_open && self.has_room_for(&open.call).is_err() {
            return Err(Failure::new(FailureKind::Stopped, "its open calls pass this host's limits"));
        }
        self.cells.entry(id).and_modify(|cell| cell.last_sequence += u64::from(repeated.state != CallState::Refused));
        self.restore_call(id, open, repeated);
        Ok(())
    }

    /// Puts a call in the state in which the journal leaves it.
    pub(super) fn restore_call(&mut self, id: CellId, mut open: Invocation, repeated: &Repeated) {
        let call = &mut open.call;
        call.state = repeated.state;
        if let Some(release) = repeated.release.filter(|release| release.is_approved) {
            call.approval = Approval::Given;
            if release.rest_of_cell {
                self.approve_rest(id, call);
            }
        }
        if repeated.is_open {
            self.invocations.insert(open);
        }
    }

    /// The script has aborted a call. A replayed abort was announced when it first happened.
    pub(super) fn withdraw_call(&mut self, now: Instant, id: CellId, promise: u64, is_replayed: bool) {
        let Some(invocation) = self.invocations.with_promise(id, promise) else { return };
        if is_replayed {
            self.invocations.remove(invocation);
        } else {
            self.cancel_call(now, invocation);
            self.update_hold(now, id);
        }
    }

    /// Takes the result of a call. A late or repeated result changes nothing.
    pub fn settle(&mut self, now: Instant, invocation: Uuid, result: CallResult) -> Result<(), Refusal> {
        let has_failed = matches!(result, CallResult::Error(_) | CallResult::DetailedError { .. });
        self.end_call(now, invocation, if has_failed { CallEnding::Failed } else { CallEnding::Completed }, result)
    }

    pub(super) fn end_call(
        &mut self,
        now: Instant,
        invocation: Uuid,
        ending: CallEnding,
        result: CallResult,
    ) -> Result<(), Refusal> {
        let Some(open) = self.invocations.finish(invocation)? else { return Ok(()) };
        let result = match result {
            CallResult::Json(json) if open.expects_mcp_result => CallResult::McpJson(json),
            other => other,
        };
        let (id, step) = (open.call.execution.cell, Step::Settle { call: open.promise, result });
        self.put_on_record(now, open, ending);
        self.send(now, id, step);
        Ok(())
    }

    pub fn has_calls_with_upstreams(&self) -> bool {
        self.invocations.all().any(|open| open.call.is_with_upstream())
    }

    /// The calls that would end with the session, and for how long each has been open. Those of a paused cell stay
    /// open in its journal.
    pub fn live_calls(&self, now: Instant) -> impl Iterator<Item = (&Call, std::time::Duration)> {
        let live = self.invocations.all().filter(|open| {
            let recorder = self.cells.get(&open.call.execution.cell).and_then(|cell| cell.recorder());
            recorder.is_none_or(|recorder| !recorder.is_paused && !recorder.is_replaying())
        });
        live.map(move |open| (&open.call, now.saturating_duration_since(open.since)))
    }

    /// Rejects the calls that only the caller could answer.
    pub(super) fn give_up_on_caller(&mut self, now: Instant, id: CellId) {
        for promise in self.cancel_calls(now, id, Call::needs_the_caller) {
            self.send(now, id, Step::Settle { call: promise, result: CallResult::Error(CALLER_GONE.into()) });
        }
    }

    /// Cancels the cell's calls that match `among`, and returns the numbers by which the process knows them.
    pub(super) fn cancel_calls(&mut self, now: Instant, id: CellId, among: fn(&Call) -> bool) -> Vec<u64> {
        self.calls_where(id, among).into_iter().filter_map(|invocation| self.cancel_call(now, invocation)).collect()
    }

    pub(super) fn calls_where(&self, id: CellId, among: impl Fn(&Call) -> bool) -> Vec<Uuid> {
        self.invocations.of(id).filter(|call| among(call)).map(|call| call.invocation).collect()
    }

    fn cancel_call(&mut self, now: Instant, invocation: Uuid) -> Option<u64> {
        let open = self.invocations.finish(invocation).ok()??;
        let (execution, promise) = (open.call.execution.clone(), open.promise);
        if let Some(recap) = self
            .script(execution.cell)
            .and_then(|script| script.recap.as_mut())
            .filter(|_| open.call.state != CallState::Sent)
        {
            recap.forget(promise);
        }
        self.events.push_back(Event::CallCancelled { execution, invocation });
        self.put_on_record(now, open, CallEnding::Cancelled);
        Some(promise)
    }

    fn put_on_record(&mut self, now: Instant, Invocation { call, watch, since, .. }: Invocation, ending: CallEnding) {
        watch.into_iter().for_each(|watch| watch.end(ending.name()));
        self.actions.push_back(Action::Record(Box::new(call), ending, now.saturating_duration_since(since)));
    }

    fn admit_call(&mut self, id: CellId, call: &Call) -> Result<(), CallResult> {
        if call.tool.route == Route::Caller && self.is_caller_gone(id) {
            return Err(CallResult::Error(CALLER_GONE.into()));
        }
        self.has_room_for(call)
    }

    /// A cell that pauses gets its answers in a later request.
    pub(super) fn is_caller_gone(&mut self, id: CellId) -> bool {
        self.draining && !self.script(id).is_some_and(|script| Script::pauses(script))
    }

    fn has_room_for(&self, call: &Call) -> Result<(), CallResult> {
        let limits = &self.settings.limits;
        if self.invocations.len() >= limits.pending_calls {
            telemetry::count_limit(Limit::PendingCalls(limits.pending_calls));
            Err(CallResult::TooManyPending)
        } else if self.invocations.input_bytes() + call.input().map_or(0, str::len) > limits.pending_bytes {
            let limit = Limit::PendingCallSize(limits.pending_bytes);
            telemetry::count_limit(limit);
            Err(CallResult::Error(format!("the tool call failed: the session's unanswered calls would pass {limit}")))
        } else {
            Ok(())
        }
    }
}

/// The fate of a call, or the result with which it is refused.
pub(super) fn fate_of(verdict: Verdict) -> Result<CallState, CallResult> {
    match verdict {
        Verdict::Send => Ok(CallState::Sent),
        Verdict::Ask => Ok(CallState::Asking),
        Verdict::Defer => Ok(CallState::Deferred),
        // A script that retries failed calls must be able to tell this one apart.
        Verdict::Refuse(message) if message.starts_with(OUTCOME_UNKNOWN) => {
            Err(CallResult::DetailedError { message, fields: r#"{"code":"OUTCOME_UNKNOWN"}"#.into() })
        }
        Verdict::Refuse(reason) => Err(CallResult::Error(reason)),
    }
}
