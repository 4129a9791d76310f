//! What a cell's process and the clock do to the session's tables.

use std::{mem::replace, sync::Arc, time::Instant};

use uuid::Uuid;

use super::{CALLER_GONE, Ended, Session};
use crate::{
    json,
    limits::Limit,
    sandbox::frame::{Answer, CallResult, Failure, FailureKind, Input, Report},
    session::{
        cell::Phase,
        deadlines::Timer,
        events::{Action, Call, CellId, Event},
        invocations::Invocation,
        output::Overflowed,
    },
    tools::Tool,
};

/// Says whether anyone would receive a call to a tool and, if not, why.
pub type Reach<'a> = &'a (dyn Fn(&Tool) -> Result<(), String> + Sync);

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
        let running = replace(&mut cell.phase, Phase::Finished { result: Ok(()), at: now });
        let result = match (ended, running) {
            (Ended::Aborted(failure), _) => Err(failure),
            (Ended::Finished(result), Phase::Running(script)) => {
                script.store.commit(&mut self.store, self.settings.limits.store_bytes).and(result)
            }
            (Ended::Finished(result), Phase::Finished { .. }) => result,
        };
        cell.phase = Phase::Finished { result, at: now };
        self.review(now, id);
    }

    pub(in crate::session) fn handle_timeout(&mut self, now: Instant) {
        while let Some((id, timer)) = self.deadlines.pop_due(now) {
            match timer {
                Timer::Yield => self.yield_now(now, id),
                Timer::Script => {
                    if let Some(timer) = self.cells.get_mut(&id).and_then(|cell| cell.script()?.next_timer.take()) {
                        self.send(id, Input::Wake { timer });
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
            Report::Output(item) => {
                cell.output.push(item, limits.output_bytes, overflow).map_err(overflowed)?;
                cell.update_held_bytes();
            }
            Report::Omitted { bytes } => cell.output.omit(bytes, limits.output_bytes, overflow).map_err(overflowed)?,
            Report::Call { call, tool, input } => {
                let tool = script.catalog.get(tool).ok_or_else(|| Failure::protocol("it called an unknown tool"))?;
                input.as_deref().map(json::check).transpose().map_err(Failure::protocol)?;
                match self.admit_call(&tool, input.as_deref().unwrap_or_default(), reach) {
                    Ok(()) => self.open_call(id, call, tool, input),
                    Err(result) => self.send(id, Input::Settle { call, result }),
                }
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
                script.idle_after = Some(inputs);
                script.next_timer = next_timer.map(|(timer, _)| timer);
                match next_timer {
                    Some((_, delay)) => self.deadlines.set(id, Timer::Script, now, delay),
                    None => self.deadlines.clear(id, Timer::Script),
                }
            }
            Report::Load { key } => answer(Answer::Loaded(script.store.read(&key))),
            Report::ListTools => answer(Answer::Listings(script.catalog.listings())),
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
            Report::Done { result, .. } => self.handle_end(now, id, Ended::Finished(result)),
        }
        Ok(())
    }

    fn admit_call(&self, tool: &Tool, input: &str, reach: Reach<'_>) -> Result<(), CallResult> {
        let limits = &self.settings.limits;
        if self.draining {
            Err(CallResult::Error(CALLER_GONE.into()))
        } else if self.invocations.len() >= limits.pending_calls {
            Err(CallResult::TooManyPending)
        } else if self.invocations.input_bytes() + input.len() > limits.pending_bytes {
            let limit = Limit::Bytes("pending call size", limits.pending_bytes);
            Err(CallResult::Error(format!("the tool call failed: the session's unanswered calls would pass {limit}")))
        } else {
            reach(tool).map_err(CallResult::Error)
        }
    }

    fn open_call(&mut self, id: CellId, promise: u64, tool: Arc<Tool>, input: Option<String>) {
        let Some(cell) = self.cells.get_mut(&id) else { return };
        cell.last_sequence += 1;
        let call = Call {
            execution: cell.execution.clone(),
            invocation: Uuid::new_v4(),
            sequence: cell.last_sequence,
            tool,
            input: input.map(Arc::from),
        };
        self.invocations.insert(Invocation { call: call.clone(), promise });
        self.events.push_back(Event::Call(call));
    }
}
