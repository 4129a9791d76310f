//! What a cell's process and the clock do to the session's tables.

use std::{mem::replace, time::Instant};

use uuid::Uuid;

use super::{Ended, Reach, Session};
use crate::{
    json,
    limits::{Limit, SessionLimits},
    sandbox::frame::{Answer, Failure, FailureKind, Input, Report},
    session::{
        cell::Phase,
        deadlines::Timer,
        events::{Action, CellId, Event},
        journal::Step,
        output::Overflowed,
    },
    telemetry,
};

impl<O> Session<O> {
    pub(in crate::session) fn handle_report(&mut self, now: Instant, id: CellId, report: Report, reach: Reach<'_>) {
        match self.apply(now, id, report, reach) {
            Ok(()) => self.review(now, id),
            Err(failure) => self.handle_end(now, id, Ended::Aborted(failure)),
        }
    }

    pub(in crate::session) fn handle_end(&mut self, now: Instant, id: CellId, ended: Ended) {
        self.stop_script(id);
        let Some(cell) = self.cells.get_mut(&id).filter(|cell| matches!(cell.phase, Phase::Running(_))) else { return };
        let Phase::Running(script) = replace(&mut cell.phase, Phase::Finished { result: Ok(()), at: now }) else {
            return;
        };
        let limits = &self.settings.limits;
        let result = match ended {
            Ended::Aborted(failure) => Err(failure),
            Ended::Finished(result) => script.store.commit(&mut self.store, limits.store_bytes).and(result),
        };
        self.store_charge.set(self.store.bytes());
        let kind = result.as_ref().err().map(|failure| failure.kind);
        script.watch.into_iter().for_each(|watch| watch.end(kind.map_or("completed", FailureKind::name)));
        kind.and_then(|kind| limit_behind(kind, limits)).into_iter().for_each(telemetry::count_limit);
        cell.phase = Phase::Finished { result, at: now };
        cell.update_held_bytes();
        self.review(now, id);
    }

    pub(in crate::session) fn handle_timeout(&mut self, now: Instant) {
        while let Some((id, timer)) = self.deadlines.pop_due(now) {
            match timer {
                Timer::Yield => self.yield_now(now, id),
                Timer::Script => {
                    if let Some(timer) = self.cells.get_mut(&id).and_then(|cell| cell.script()?.next_timer.take()) {
                        self.send(id, Step::Wake { timer: timer.id });
                    }
                }
                Timer::WallTime => {
                    let limit = Limit::Time("wall time", self.settings.limits.wall_time);
                    self.handle_end(now, id, Ended::Aborted(Failure::past(FailureKind::WallTime, limit)));
                }
            }
        }
    }

    /// Reports of a cell that has ended are ignored: they were in flight when it did.
    fn apply(&mut self, now: Instant, id: CellId, report: Report, reach: Reach<'_>) -> Result<(), Failure> {
        let Some(cell) = self.cells.get_mut(&id) else { return Ok(()) };
        let Phase::Running(script) = &mut cell.phase else { return Ok(()) };
        let (limits, overflow) = (self.settings.limits, self.settings.overflow);
        let overflowed =
            |Overflowed| Failure::past(FailureKind::Output, Limit::Bytes("unread output", limits.output_bytes));
        let mut answer = |answer| self.actions.push_back(Action::Send(id, Input::Answer(answer)));
        match report {
            // The caller has had these before.
            Report::Output(_) | Report::Omitted { .. } | Report::Notify(_) if script.is_replaying() => {}
            Report::Output(item) => {
                cell.output.push(item, limits.output_bytes, overflow).map_err(overflowed)?;
                cell.update_held_bytes();
            }
            Report::Omitted { bytes } => cell.output.omit(bytes, limits.output_bytes, overflow).map_err(overflowed)?,
            Report::Call { call, tool, input } => {
                let tool = script.catalog.get(tool).ok_or_else(|| Failure::protocol("it called an unknown tool"))?;
                input.as_deref().map(json::check).transpose().map_err(Failure::protocol)?;
                self.take_call(id, call, tool, input, reach)?;
            }
            // A notification needs a free place among the pending calls, and returns it by being sent.
            Report::Notify(text)
                if self.invocations.len() >= limits.pending_calls
                    || self.invocations.input_bytes() + text.len() > limits.pending_bytes =>
            {
                cell.dropped_notifications += 1;
            }
            Report::Notify(text) => {
                self.events.push_back(Event::Notification {
                    execution: cell.execution.clone(),
                    id: Uuid::new_v4(),
                    text,
                });
            }
            Report::Yield => self.yield_now(now, id),
            Report::Idle { inputs, next_timer } => {
                let waits_for =
                    describe_wait(self.invocations.of(id).map(|call| &*call.tool.name), next_timer.is_some());
                cell.meter.label.lock().waits_for = Some(waits_for).filter(|_| inputs == script.inputs_sent);
                script.idle_after = Some(inputs);
                script.next_timer = next_timer.filter(|_| inputs >= script.timers_after);
                match script.next_timer.filter(|_| !script.is_replaying()) {
                    Some(timer) => self.deadlines.set(id, Timer::Script, now, timer.delay),
                    None => self.deadlines.clear(id, Timer::Script),
                }
            }
            Report::Load { key } => answer(Answer::Loaded(script.store.read(&key))),
            Report::ListTools => answer(Answer::Listings(script.catalog.listings())),
            Report::Define { tool } => {
                answer(script.catalog.define(tool).ok_or_else(|| Failure::protocol("it asked about an unknown tool"))?)
            }
            Report::Fact(fact) => {
                script.recorder.as_mut().ok_or_else(|| Failure::protocol("it has no journal"))?.record_fact(fact)?;
                cell.update_held_bytes();
            }
            Report::Store { key, json, wants_answer } => {
                json::check(&json).map_err(Failure::protocol)?;
                let fits = script.store.write(key, json, limits.store_bytes);
                cell.update_held_bytes();
                if wants_answer {
                    answer(Answer::Stored { fits });
                } else if !fits {
                    return Err(Failure::protocol("it stored more than it had room for"));
                }
            }
            // The worker keeps it.
            Report::IfLost(_) => {}
            Report::Done { result, .. } => self.handle_end(now, id, Ended::Finished(result)),
        }
        Ok(())
    }
}

fn limit_behind(kind: FailureKind, limits: &SessionLimits) -> Option<Limit> {
    Some(match kind {
        FailureKind::Memory => Limit::Bytes("memory", limits.memory_bytes),
        FailureKind::Cpu => Limit::Time("CPU time", limits.cpu_time),
        FailureKind::WallTime => Limit::Time("wall time", limits.wall_time),
        FailureKind::Output => Limit::Bytes("unread output", limits.output_bytes),
        FailureKind::Store => Limit::Bytes("store", limits.store_bytes),
        _ => return None,
    })
}

/// For an operator. It names only the oldest calls, so that its cost does not grow with their number.
fn describe_wait<'a>(mut tools: impl Iterator<Item = &'a str>, has_timer: bool) -> String {
    let mut parts: Vec<_> = tools.by_ref().take(3).collect();
    parts.extend(tools.next().map(|_| "more calls").into_iter().chain(has_timer.then_some("a timer")));
    if parts.is_empty() { "nothing".into() } else { parts.join(", ") }
}
