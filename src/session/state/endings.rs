//! How a cell ends.

use std::{
    mem::{replace, take},
    time::Instant,
};

use cellhost_frames::{Content, Limit};
use cellhost_sandbox::{Failure, FailureKind};

use super::Session;
use crate::{
    admission::SessionLimits,
    calls::CellId,
    ledger::StoreWrites,
    session::{
        budget::TokenBudget,
        cell::{Phase, Script},
        deadlines::Timer,
        events::{Action, Ending, Event, RunMode, State},
        recorder::diverged,
        store::Store,
    },
    telemetry,
};

/// How a script came to its end.
#[derive(Debug)]
pub enum Ended {
    /// The script ended by itself. Its writes to the store are kept, even if it threw.
    Finished(Result<(), Failure>),
    /// Cut short by a limit or a crash. Its writes are discarded.
    Aborted(Failure),
}

impl<O> Session<O> {
    pub fn handle_end(&mut self, now: Instant, id: CellId, ended: Ended) {
        self.stop_script(now, id);
        // A run whose cell was stopped may still go on.
        let is_cut_short = matches!(&ended, Ended::Aborted(failure) if failure.kind != FailureKind::Stopped);
        let has_written = self.running(id).is_some_and(|script| script.store.has_written() && !script.is_replaying());
        if is_cut_short && has_written && self.settings.rules.are_own() {
            self.add_note(id, "The script was cut short, so what it had passed to store() was not kept.");
        }
        self.note_reuse(id);
        let Some(mut ending) = self.ending_of(id) else { return };
        let Some(cell) = self.cells.get_mut(&id) else { return };
        let placeholder = Phase::Finished { result: Ok(()), at: now, calls: Vec::new(), stored: Vec::new() };
        let Phase::Running(script) = replace(&mut cell.phase, placeholder) else { return };
        let Script { store, named_session, recorder, history, watch, log, reuse, catalog, .. } = *script;
        let (limits, mode) = (&self.settings.limits.clone(), cell.mode);
        let mut stored = Vec::new();
        let mut result = match (ended, named_session.clone()) {
            (Ended::Aborted(failure), _) => Err(failure),
            (Ended::Finished(_), _) if ending.was_replaying => Err(diverged("it ended")),
            (Ended::Finished(result), Some(session)) => {
                ending.writes = store.has_written().then(|| StoreWrites {
                    session,
                    entries: store.writes(),
                    loaded: store.loads_overwritten(),
                    most_bytes: limits.store_bytes,
                });
                result
            }
            (Ended::Finished(result), None) => {
                if ending.is_in_ledger {
                    ending.store = store.view().clone();
                }
                let writes = if mode == RunMode::Observed { Vec::new() } else { store.writes() };
                let committed = store.commit(&mut self.store, limits.store_bytes, &self.caller.memory());
                committed.map(|()| stored = writes).and(result)
            }
        };

        if let Some(failure) = result.as_mut().err().filter(|_| !ending.was_replaying) {
            failure.message += &ending.calls_made;
            if let Some(log) = log.filter(|_| history.latest_promise() > 0) {
                let mut calls = reuse.map(|reuse| reuse.into_record()).unwrap_or_default();
                calls.append(log.finish(&history, &catalog.identifiers()));
                self.keep_finished_calls(calls, named_session, failure, &mut ending);
            }
        }
        let kind = result.as_ref().err().map(|failure| failure.kind);
        if let Some(watch) = watch {
            watch.end(kind.map_or("completed", FailureKind::name));
        }
        if let Some(limit) = kind.and_then(|kind| limit_behind(kind, limits)) {
            telemetry::count_limit(limit);
        }
        if recorder.is_some() || ending.writes.is_some() || ending.finished_calls.is_some() {
            ending.result.clone_from(&result);
            self.events.push_back(Event::Ended(Box::new(ending)));
        }
        let Some(cell) = self.cells.get_mut(&id) else { return };
        let calls = if mode == RunMode::Observed { Vec::new() } else { history.records() };
        cell.phase = Phase::Finished { result, at: now, calls, stored };
        cell.update_held_bytes();
        self.review(now, id);
    }

    /// Replaces the result of a cell whose [`Event::Ended`] is the latest event that has been polled.
    pub fn fail_after_all(&mut self, id: CellId, failure: &Failure) {
        if let Some(Phase::Finished { result, .. }) = self.cells.get_mut(&id).map(|cell| &mut cell.phase) {
            *result = Err(failure.clone());
        }
        for event in &mut self.events {
            if let Event::Outcome(_, outcome) = event
                && outcome.is_of(id)
                && let State::Finished { result, .. } = &mut outcome.state
            {
                *result = Err(failure.clone());
            }
        }
    }

    /// Adds a note to the output of such a cell.
    pub fn note_after_all(&mut self, id: CellId, note: Content) {
        let queued = self.events.iter_mut().rev().find_map(|event| match event {
            Event::Outcome(_, outcome) if outcome.is_of(id) => Some(&mut outcome.output),
            _ => None,
        });
        if let Some(output) = self.cells.get_mut(&id).map(|cell| &mut cell.output).or(queued) {
            output.append(note);
        }
    }

    pub fn terminate(&mut self, now: Instant, id: CellId, observer: O, arrived: Instant, budget: Option<TokenBudget>) {
        self.stop_script(now, id);
        if let Some(mut ending) = self.ending_of(id) {
            if !ending.calls_made.is_empty() {
                self.add_note(id, ending.calls_made.trim_start());
            }
            if self.running(id).is_some_and(|script| script.recorder.is_some()) {
                let message = format!("the script was stopped by its caller{}", ending.calls_made);
                ending.result = Err(Failure::new(FailureKind::Stopped, message));
                self.events.push_back(Event::Ended(Box::new(ending)));
            }
        }
        let Some(cell) = self.cells.get_mut(&id) else {
            return self.report_missing(now, observer, arrived, budget);
        };
        let state = cell.ending(now).unwrap_or(State::Terminated);
        let output = if cell.observer.is_some() { cell.output.clone() } else { take(&mut cell.output) };
        let outcome = cell.outcome(state, output, budget, [arrived, now]);
        self.end_observation(now, id, State::Terminated);
        self.events.push_back(Event::Outcome(Some(observer), outcome));
        self.close(id);
    }

    /// Closes a cell whose outcome nobody wants.
    pub fn abandon(&mut self, now: Instant, id: CellId) {
        self.stop_script(now, id);
        self.close(id);
    }

    /// What is known of a running script's end, before its result and its writes are. It takes the output of a cell in
    /// the ledger.
    fn ending_of(&mut self, id: CellId) -> Option<Ending> {
        let cell = self.cells.get_mut(&id)?;
        let is_in_ledger = cell.running()?.in_ledger.is_some();
        let output = if is_in_ledger { cell.take_unrecorded_output() } else { Default::default() };
        let script = cell.running()?;
        Some(Ending {
            cell: id,
            result: Ok(()),
            was_replaying: script.is_replaying(),
            is_in_ledger,
            output,
            store: Store::default(),
            writes: None,
            finished_calls: None,
            calls: if is_in_ledger { script.history.records() } else { Vec::new() },
            calls_made: script.calls_made(),
            usage: cell.usage(),
        })
    }

    /// Lets go of a running cell's process and calls.
    pub(super) fn stop_script(&mut self, now: Instant, id: CellId) {
        if self.running(id).is_some() {
            self.actions.push_back(Action::Stop(id));
            self.deadlines.clear(id, Timer::Script);
            for invocation in self.calls_where(id, |_| true) {
                self.cancel_call(now, invocation);
            }
        }
    }

    pub(super) fn close(&mut self, id: CellId) {
        let Some(cell) = self.cells.remove(&id) else { return };
        self.deadlines.clear(id, Timer::Yield);
        self.deadlines.clear(id, Timer::WallTime);
        self.open_executions.remove(&cell.execution.id);
        self.finished_executions.insert(cell.execution.id.clone());
        self.events.push_back(Event::Closed { execution: cell.execution, final_sequence: cell.last_sequence });
    }
}

fn limit_behind(kind: FailureKind, limits: &SessionLimits) -> Option<Limit> {
    Some(match kind {
        FailureKind::Memory => Limit::CellMemory(limits.memory_bytes),
        FailureKind::Cpu => Limit::CpuTime(limits.cpu_time),
        FailureKind::WallTime => Limit::WallTime(limits.wall_time),
        FailureKind::Output => Limit::UnreadOutput(limits.output_bytes),
        FailureKind::Store => Limit::Store(limits.store_bytes),
        _ => return None,
    })
}
