//! What a cell's process and the clock do to the session's tables.

use std::{mem::replace, time::Instant};

use cellhost_frames::{Answer, Input, Limit, Report};
use cellhost_sandbox::{Failure, FailureKind};
use uuid::Uuid;

use super::{Ended, Session, calls::Attempt};
use crate::{
    admission::SessionLimits,
    plumbing::json,
    session::{
        call::Judge,
        cell::Phase,
        deadlines::Timer,
        events::{Action, CellId, Event},
        journal::{Step, diverged},
        output::Overflowed,
    },
    telemetry,
};

impl<O> Session<O> {
    pub fn handle_report(&mut self, now: Instant, id: CellId, report: Report, judge: Judge<'_>) {
        match self.apply(now, id, report, judge) {
            Ok(()) => self.review(now, id),
            Err(failure) => self.handle_end(now, id, Ended::Aborted(failure)),
        }
    }

    pub fn handle_end(&mut self, now: Instant, id: CellId, ended: Ended) {
        self.stop_script(now, id);
        let Some(cell) = self.cells.get_mut(&id).filter(|cell| matches!(cell.phase, Phase::Running(_))) else { return };
        let Phase::Running(script) = replace(&mut cell.phase, Phase::Finished { result: Ok(()), at: now }) else {
            return;
        };
        let (limits, was_replaying) = (&self.settings.limits, script.is_replaying());
        let mut result = match ended {
            Ended::Aborted(failure) => Err(failure),
            Ended::Finished(_) if script.is_replaying() => Err(diverged("it ended")),
            Ended::Finished(result) => {
                script.store.commit(&mut self.store, limits.store_bytes, &self.caller.memory()).and(result)
            }
        };

        if let (Err(failure), Some(recap)) = (&mut result, script.recap.as_ref().filter(|_| !was_replaying)) {
            failure.message += &recap.describe(&script.catalog.identifiers());
        }
        let kind = result.as_ref().err().map(|failure| failure.kind);
        script.watch.into_iter().for_each(|watch| watch.end(kind.map_or("completed", FailureKind::name)));
        kind.and_then(|kind| limit_behind(kind, limits)).into_iter().for_each(telemetry::count_limit);
        cell.phase = Phase::Finished { result, at: now };
        cell.update_held_bytes();
        self.review(now, id);
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        while let Some((id, timer)) = self.deadlines.pop_due(now) {
            match timer {
                Timer::Yield => self.yield_now(now, id),
                Timer::Script => {
                    if let Some(timer) = self.cells.get_mut(&id).and_then(|cell| cell.script()?.next_timer.take()) {
                        self.send(now, id, Step::Wake { timer: timer.id });
                    }
                }
                Timer::WallTime => {
                    let limit = Limit::WallTime(self.settings.limits.wall_time);
                    self.handle_end(now, id, Ended::Aborted(Failure::past(FailureKind::WallTime, limit)));
                }
            }
        }
    }

    /// Reports from a cell that has ended are ignored. They were already in flight when it ended.
    fn apply(&mut self, now: Instant, id: CellId, report: Report, judge: Judge<'_>) -> Result<(), Failure> {
        let Some(cell) = self.cells.get_mut(&id) else { return Ok(()) };
        let Phase::Running(script) = &mut cell.phase else { return Ok(()) };
        let (limits, overflow) = (self.settings.limits, self.settings.overflow);
        let overflowed = |Overflowed| Failure::past(FailureKind::Output, Limit::UnreadOutput(limits.output_bytes));
        let mut answer = |answer| self.actions.push_back(Action::Send(id, Input::Answer(answer)));
        match report {
            // The caller already received this output before the replay.
            Report::Output(_) | Report::Omitted { .. } | Report::Notify(_) if script.is_replaying() => {}
            Report::Output(item) => {
                cell.output.push(item, limits.output_bytes, overflow).map_err(overflowed)?;
                cell.update_held_bytes();
            }
            Report::Omitted { bytes } => cell.output.omit(bytes, limits.output_bytes, overflow).map_err(overflowed)?,
            Report::Call { call, tool, input } => {
                script
                    .recap
                    .iter_mut()
                    .for_each(|recap| recap.called(call, tool, input.as_deref().unwrap_or_default()));
                let expects_mcp_result = script.rules.are_own() && script.catalog.gives_mcp_results(tool);
                let tool = script.catalog.get(tool).ok_or_else(|| Failure::protocol("it called an unknown tool"))?;
                input.as_deref().map(json::check).transpose().map_err(Failure::protocol)?;
                self.take_call(now, id, Attempt { promise: call, tool, expects_mcp_result, input }, judge)?;
            }
            Report::Cancel { call } => {
                let is_replayed = script.is_replaying();
                self.withdraw_call(now, id, call, is_replayed);
            }
            // A notification is dropped if the pending limits are used up. Once sent, it no longer counts towards them.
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
                self.arm_timer(now, id);
            }
            Report::Load { key } => {
                let json = script.store.read(&key).or_else(|| {
                    let clipping = self.clippings.read(&key)?;
                    script.recorder.iter_mut().for_each(|recorder| recorder.record_clipping(key.clone(), &clipping));
                    Some(clipping)
                });
                answer(Answer::Loaded(json));
            }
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
                if wants_answer {
                    answer(Answer::Stored { fits });
                } else if !fits {
                    return Err(Failure::protocol("it stored more than it had room for"));
                }
            }
            // The worker deals with these.
            Report::IfLost(_) | Report::Done { .. } => {}
        }
        Ok(())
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

/// Describes what a cell is waiting for, for an operator. It names only the oldest calls, so that its cost does not
/// grow with their number.
fn describe_wait<'a>(mut tools: impl Iterator<Item = &'a str>, has_timer: bool) -> String {
    let mut parts: Vec<_> = tools.by_ref().take(3).collect();
    parts.extend(tools.next().map(|_| "more calls").into_iter().chain(has_timer.then_some("a timer")));
    if parts.is_empty() { "nothing".into() } else { parts.join(", ") }
}
