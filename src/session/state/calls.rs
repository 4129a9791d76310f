//! What becomes of a call that a script makes.

use std::time::{Duration, Instant};

use cellhost_catalog::Route;
use cellhost_frames::{CallError, CallResult, Delivery, Limit};
use cellhost_sandbox::{Failure, FailureKind};
use uuid::Uuid;

use super::{Session, held_errors::is_rejection};
use crate::{
    admission::Refusal,
    calls::{Approval, Call, CallEnding, CallState, CallStatus, CellId, Judge},
    session::{
        cell::Script,
        deadlines::Timer,
        events::{Action, Event},
        invocations::Invocation,
        journal::{MadeCall, Step},
        recorder::{PauseState, Repeated},
    },
    telemetry::{self, Subject, Watch},
};

const CALLER_GONE: &str = "the tool call failed: the caller has closed its side of the stream and cannot answer";
const DECLINED_BEFORE: &str = "an earlier answer declined this tool for the rest of the script";

/// A call as a cell's process reports it.
pub(super) struct NewCall {
    /// The number by which the process knows the call.
    pub promise: u64,
    /// The tool's place in the catalog.
    pub place: usize,
    pub input: Option<String>,
    pub undeclared_keys: Vec<String>,
}

impl<O> Session<O> {
    pub(super) fn take_call(
        &mut self,
        now: Instant,
        id: CellId,
        new: NewCall,
        judge: Judge<'_>,
    ) -> Result<(), Failure> {
        let NewCall { promise, place, input, undeclared_keys } = new;
        if self.running(id).is_some_and(|script| script.history.latest_promise() == 0 && !script.is_replaying()) {
            self.drop_finished_calls(id);
        }
        let Some(cell) = self.cells.get_mut(&id) else { return Ok(()) };
        let (execution, sequence) = (cell.execution.clone(), cell.last_sequence + 1);
        let held_bytes = input.iter().chain(&undeclared_keys).map(String::len).sum();
        let input = input.map(|input| cell.meter.held.hold(input, held_bytes));
        let Some(script) = cell.script() else { return Ok(()) };
        let tool = script.catalog.get(place).ok_or_else(|| Failure::protocol("it called an unknown tool"))?;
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
        let call = Call {
            sequence,
            undeclared_keys,
            marks: script.catalog.marks(place),
            span: script.watch.as_ref().map(Watch::as_parent).unwrap_or_default(),
            ..Call::new(execution, invocation, tool, input)
        };
        script.history.add(promise, place, &call);
        let expects_mcp_result = script.rules.are_own() && script.catalog.gives_mcp_results(place);
        cell.update_held_bytes();

        let credential = self.credential_of(&call);
        if repeated.is_none() && self.reuse_call(now, promise, &call) {
            return Ok(());
        }
        if let Some(Script { log, reuse, .. }) = self.script(id) {
            match (repeated.as_ref().and_then(|repeated| repeated.reused).zip(reuse.as_mut()), log) {
                (Some((reused, reuse)), _) => reuse.take_again(reused),
                (None, Some(log)) => log.add_call(promise, place, &call, credential),
                (None, None) => {}
            }
        }

        let open = Invocation { call, promise, expects_mcp_result, watch: None, since: now };
        match repeated {
            Some(repeated) => return self.repeat_call(id, open, &repeated),
            None => self.begin_call(now, id, open, judge),
        }
        Ok(())
    }

    fn begin_call(&mut self, now: Instant, id: CellId, mut open: Invocation, judge: Judge<'_>) {
        let call = &mut open.call;
        call.approval = self.approval_for(call);
        let decided = self.admit_call(call).and_then(|()| self.decide(call, judge));
        if decided.is_err() {
            call.state = CallState::Refused;
        }
        if let Some(recorder) = self.script(id).and_then(|script| script.recorder.as_mut()) {
            recorder.record_call(MadeCall { invocation: call.invocation, state: call.state, reused: None });
        }
        if let Err(error) = decided {
            return self.send(now, id, Step::Settle { call: open.promise, result: error.into() });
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
        let (invocation, is_queued) = (call.invocation, call.state == CallState::Queued);
        self.invocations.insert(open);
        if !is_queued {
            self.announce(invocation);
        }
    }

    /// Gives a call that is not in the table its next state.
    pub(super) fn decide(&self, call: &mut Call, judge: Judge<'_>) -> Result<(), CallError> {
        let id = call.execution.cell;
        if call.tool.route == Route::Caller && self.is_stream_gone(id) {
            return Err(caller_gone(call));
        }
        let is_next_in_line = call.state == CallState::Queued || self.invocations.oldest_queued().is_none();
        call.follow(judge(call))?;
        if call.state == CallState::Asking && self.is_declined(call) {
            return Err(CallError::new(Delivery::NotSent, DECLINED_BEFORE).into_declined());
        }
        let is_suspending = matches!(self.running(id).map(Script::pause_state), Some(PauseState::Suspending));
        if call.is_with_upstream() && is_suspending {
            call.state = CallState::Deferred;
        } else if call.state == CallState::Sent && !(is_next_in_line && self.has_room_to_send(call)) {
            call.state = CallState::Queued;
        }
        Ok(())
    }

    /// Sends the queued calls for which there is room now.
    pub fn send_queued(&mut self, now: Instant, judge: Judge<'_>) {
        while let Some(call) = self.invocations.oldest_queued().filter(|call| self.has_room_to_send(call)) {
            let (invocation, id) = (call.invocation, call.execution.cell);
            self.judge_again(now, invocation, None, judge);
            self.review(now, id);
        }
    }

    /// Tells the caller of a call, which also sends it to its upstream. In the ledger, a call that may change something
    /// first waits for a commit, and later calls wait behind it.
    pub(super) fn announce(&mut self, invocation: Uuid) {
        let Some(call) = self.invocations.get(invocation) else { return };
        let Some(script) = self.cells.get_mut(&call.execution.cell).and_then(|cell| cell.script()) else { return };
        let leaves_now = call.is_with_upstream() || (call.is_with_caller() && script.pause_policy().has_stream());
        match &mut script.in_ledger {
            Some(in_ledger) if in_ledger.withheld.contains(&invocation) => {}
            Some(in_ledger) if (leaves_now && !call.marks.read_only) || !in_ledger.withheld.is_empty() => {
                in_ledger.withheld.push(invocation);
            }
            _ => self.emit_call(invocation),
        }
    }

    pub(super) fn emit_call(&mut self, invocation: Uuid) {
        let Some(Invocation { call, promise, .. }) = self.invocations.find(invocation) else { return };
        if let Some(script) = self.cells.get_mut(&call.execution.cell).and_then(|cell| cell.script()) {
            script.history.set_status(*promise, status_of_open(call));
        }
        self.events.push_back(Event::Call(call.clone()));
    }

    /// A replayed call was dealt with before the pause, so it is neither judged nor announced.
    fn repeat_call(&mut self, id: CellId, open: Invocation, repeated: &Repeated) -> Result<(), Failure> {
        if repeated.is_open && self.check_room(&open.call).is_err() {
            return Err(Failure::new(FailureKind::Stopped, "its open calls pass this host's limits"));
        }
        self.cells.entry(id).and_modify(|cell| cell.last_sequence += u64::from(repeated.state != CallState::Refused));
        self.restore_call(id, open, repeated);
        Ok(())
    }

    /// Puts a call in the state in which the journal leaves it.
    pub(super) fn restore_call(&mut self, id: CellId, mut open: Invocation, repeated: &Repeated) {
        let call = &mut open.call;
        call.state = if repeated.state == CallState::Queued { CallState::Deferred } else { repeated.state };
        call.marks.ask |= call.tool.route == Route::Caller && (call.state == CallState::Asking);
        let is_covered = call.state == CallState::Sent
            && self.running(id).is_some_and(|script| script.has_approved(&call.tool, call.sequence));
        // A cell that catches up has only the later part of its journal replayed, so an earlier approval stays.
        let was_approved = call.approval == Approval::Given || repeated.was_approved || is_covered;
        call.asks_again = was_approved && call.state == CallState::Asking && call.tool.route == Route::Caller;
        call.approval = if was_approved && !call.asks_again { Approval::Given } else { Approval::Possible };
        if repeated.approves_rest {
            self.approve_rest(call);
        }
        if let Some(script) = self.script(id).filter(|_| repeated.declines_rest) {
            script.decline(call.tool.clone());
        }
        if repeated.is_open {
            if let Some(script) = self.script(id) {
                script.history.set_status(open.promise, status_of_open(&open.call));
            }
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
            self.release_errors(now, id);
        }
    }

    /// Takes the result of a call. A late or repeated result changes nothing.
    pub fn settle(&mut self, now: Instant, invocation: Uuid, result: CallResult) -> Result<(), Refusal> {
        let id = self.invocations.get(invocation).map(|call| call.execution.cell);
        self.end_call(now, invocation, CallEnding::of(&result), result)?;
        // A script that has been sent nothing makes no report, which would have it reviewed.
        if let Some(id) = id.filter(|id| self.running(*id).is_some_and(Script::is_idle)) {
            self.review(now, id);
        }
        Ok(())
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
        let (id, promise) = (open.call.execution.cell, open.promise);
        let was_decided = ending == CallEnding::Declined || open.call.approval == Approval::Given;
        self.put_on_record(now, open, ending);
        if was_decided && is_rejection(&result) && self.would_cut_short(id) {
            if let Some(recorder) = self.script(id).and_then(|script| script.recorder.as_mut()) {
                recorder.record_saved_result(promise, &result);
            }
            self.hold_error(now, id, promise, result);
        } else {
            self.send(now, id, Step::Settle { call: promise, result });
        }
        self.release_errors(now, id);
        Ok(())
    }

    /// The calls of a cell that wait for an answer, oldest first.
    pub fn open_calls(&self, id: CellId) -> impl Iterator<Item = &Call> {
        self.invocations.of(id)
    }

    /// The calls that would end with the session, and for how long each has been open. Of a run in the ledger, those
    /// are only the ones that an upstream is working on.
    pub fn live_calls(&self, now: Instant) -> impl Iterator<Item = (&Call, Duration)> {
        let live = self.invocations.all().filter(|open| {
            let Some(script) = self.running(open.call.execution.cell) else { return true };
            !script.is_frozen() && (script.in_ledger.is_none() || open.call.is_with_upstream())
        });
        live.map(move |open| (&open.call, now.saturating_duration_since(open.since)))
    }

    /// Rejects the calls that only the stream could answer.
    pub(super) fn give_up_on_caller(&mut self, now: Instant, id: CellId) {
        let can_pause = self.can_pause_for_approvals(id);
        let is_hopeless = |call: &Call| call.needs_the_caller() && !(can_pause && call.state == CallState::Asking);
        for invocation in self.calls_where(id, is_hopeless) {
            let Some(error) = self.invocations.get(invocation).map(caller_gone) else { continue };
            if let Some(promise) = self.cancel_call(now, invocation) {
                self.send(now, id, Step::Settle { call: promise, result: error.into() });
            }
        }
        self.release_errors(now, id);
    }

    pub(super) fn calls_where(&self, id: CellId, among: impl Fn(&Call) -> bool) -> Vec<Uuid> {
        self.invocations.of(id).filter(|call| among(call)).map(|call| call.invocation).collect()
    }

    /// Returns the number by which the process knows the call.
    pub(super) fn cancel_call(&mut self, now: Instant, invocation: Uuid) -> Option<u64> {
        let open = self.invocations.finish(invocation).ok()??;
        let (execution, promise) = (open.call.execution.clone(), open.promise);
        let in_ledger = self.running(execution.cell).and_then(|script| script.in_ledger.as_ref());
        let is_withheld = in_ledger.is_some_and(|in_ledger| in_ledger.withheld.contains(&invocation));
        if open.call.state != CallState::Queued && !is_withheld {
            self.events.push_back(Event::CallCancelled { execution, invocation });
        }
        self.put_on_record(now, open, CallEnding::Cancelled);
        Some(promise)
    }

    fn put_on_record(&mut self, now: Instant, Invocation { call, watch, since, .. }: Invocation, ending: CallEnding) {
        if let Some(watch) = watch {
            watch.end(ending.name());
        }
        self.actions.push_back(Action::Record(Box::new(call), ending, now.saturating_duration_since(since)));
    }

    /// Whether nobody is left to carry out the cell's calls to the caller's tools.
    pub(super) fn is_stream_gone(&self, id: CellId) -> bool {
        self.draining && self.running(id).is_none_or(|script| script.pause_policy().has_stream())
    }

    fn admit_call(&self, call: &Call) -> Result<(), CallError> {
        let in_ledger = self.running(call.execution.cell).and_then(|script| script.in_ledger.as_ref());
        match in_ledger.and_then(|in_ledger| in_ledger.exhausted) {
            Some(limit) => Err(CallError::not_sent(format_args!("{limit} has been reached"))),
            None => self.check_room(call),
        }
    }

    /// Under cellhost's own rules, only a cell's own calls count here. Those of other cells can only make it wait.
    fn check_room(&self, call: &Call) -> Result<(), CallError> {
        let (limits, id) = (&self.settings.limits, call.execution.cell);
        let has_own_rules = self.running(id).is_some_and(|script| script.rules.are_own());
        let open = if has_own_rules { self.invocations.tally_of(id) } else { self.invocations.tally() };
        if open.calls >= limits.pending_calls {
            telemetry::count_limit(Limit::PendingCalls(limits.pending_calls));
            Err(CallError::too_many_pending())
        } else if open.input_bytes + call.input_bytes() > limits.pending_bytes {
            let limit = Limit::PendingCallSize(limits.pending_bytes);
            telemetry::count_limit(limit);
            let message = format!("the tool call failed: the session's unanswered calls would pass {limit}");
            Err(CallError::new(Delivery::NotSent, message))
        } else {
            Ok(())
        }
    }

    fn has_room_to_send(&self, call: &Call) -> bool {
        let (limits, sent) = (&self.settings.limits, self.invocations.sent());
        sent.calls < limits.pending_calls && sent.input_bytes + call.input_bytes() <= limits.pending_bytes
    }
}

fn status_of_open(call: &Call) -> CallStatus {
    if call.state == CallState::Sent { CallStatus::Unknown } else { CallStatus::NotSent }
}

fn caller_gone(call: &Call) -> CallError {
    CallError::new(if call.state == CallState::Sent { Delivery::Unknown } else { Delivery::NotSent }, CALLER_GONE)
}
