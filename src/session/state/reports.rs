//! What a cell's process and the clock do to the session's tables.

use std::time::Instant;

use cellhost_frames::{Answer, Content, Input, LISTED_KEY_BYTES, LISTED_KEYS, Limit, Report};
use cellhost_sandbox::{Failure, FailureKind};
use uuid::Uuid;

use super::{Ended, Session, calls::NewCall};
use crate::{
    calls::{CellId, Judge},
    plumbing::json,
    session::{
        cell::Phase,
        deadlines::Timer,
        events::{Action, Event, RunMode},
        journal::Step,
        output::Overflowed,
    },
};

impl<O> Session<O> {
    pub fn handle_report(&mut self, now: Instant, id: CellId, report: Report, judge: Judge<'_>) {
        match self.apply(now, id, report, judge) {
            Ok(()) => self.review(now, id),
            Err(failure) => self.handle_end(now, id, Ended::Aborted(failure)),
        }
    }

    /// The cell's process is gone, and its script has not ended.
    pub fn handle_loss(&mut self, now: Instant, id: CellId, failure: Failure) {
        if failure.is_external && self.is_in_ledger(id) {
            self.events.push_back(Event::Interrupted(id, Box::new(failure)));
        } else {
            self.handle_end(now, id, Ended::Aborted(failure));
        }
    }

    pub(super) fn print(&mut self, id: CellId, item: Content) -> Result<(), Overflowed> {
        let Some(cell) = self.cells.get_mut(&id) else { return Ok(()) };
        let most_bytes = self.settings.limits.output_bytes;
        match &mut cell.mode {
            RunMode::ToEnd { streamed_items: 0 } => {}
            RunMode::ToEnd { streamed_items } => {
                *streamed_items -= 1;
                let item =
                    if *streamed_items > 0 { item.clone() } else { Content::note("Later output is not streamed.") };
                self.events.push_back(Event::Output { execution: cell.execution.clone(), item });
            }
            RunMode::Observed => {
                if let Some(in_ledger) = cell.script().and_then(|script| script.in_ledger.as_mut()) {
                    in_ledger.output.extend(vec![item.clone()], most_bytes);
                }
            }
        }
        cell.output.push(item, most_bytes, self.settings.overflow)?;
        cell.update_held_bytes();
        Ok(())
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
            Report::Output(item) => self.print(id, item).map_err(overflowed)?,
            Report::Omitted { bytes } => {
                if cell.mode.streams_output() {
                    let item = Content::Text(format!("[{bytes} bytes were left out to fit the unread output limit]"));
                    self.events.push_back(Event::Output { execution: cell.execution.clone(), item });
                }
                cell.output.omit(bytes, limits.output_bytes, overflow).map_err(overflowed)?;
            }
            Report::Call { call, tool, input, undeclared_keys } => {
                if undeclared_keys.len() > LISTED_KEYS || undeclared_keys.iter().any(|key| key.len() > LISTED_KEY_BYTES)
                {
                    return Err(Failure::protocol("it listed too many undeclared keys"));
                }
                input.as_deref().map(json::check).transpose().map_err(Failure::protocol)?;
                self.take_call(now, id, NewCall { promise: call, place: tool, input, undeclared_keys }, judge)?;
            }
            Report::Cancel { call } => {
                let is_replayed = script.is_replaying();
                self.withdraw_call(now, id, call, is_replayed);
            }
            // A notification is dropped if the pending limits are used up. Once sent, it no longer counts towards them.
            Report::Notify(text)
                if self.invocations.sent().calls >= limits.pending_calls
                    || self.invocations.sent().input_bytes + text.len() > limits.pending_bytes =>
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
            Report::Load { key } => self.load(now, id, key),
            Report::ListTools => answer(Answer::Listings(script.catalog.listings())),
            Report::Define { tool } => {
                answer(script.catalog.define(tool).ok_or_else(|| Failure::protocol("it asked about an unknown tool"))?)
            }
            Report::Import { name } => answer(self.modules.answer(&name)),
            Report::Reuse => self.ask_to_reuse(id),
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

/// Describes what a cell is waiting for, for an operator. It names only the oldest calls, so that its cost does not
/// grow with their number.
fn describe_wait<'a>(mut tools: impl Iterator<Item = &'a str>, has_timer: bool) -> String {
    let mut parts: Vec<_> = tools.by_ref().take(3).collect();
    parts.extend(tools.next().map(|_| "more calls").into_iter().chain(has_timer.then_some("a timer")));
    if parts.is_empty() { "nothing".into() } else { parts.join(", ") }
}
