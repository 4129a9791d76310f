//! A cell with a journal pauses when it waits for its caller, who has no stream to answer on.
//!
//! A replay ends in the same pause as the cell that it repeats, so both go on in the same way.

use std::{
    mem::take,
    sync::Arc,
    time::{Duration, Instant},
};

use uuid::Uuid;

use super::{Ended, Session};
use crate::{
    quota::Slot,
    sandbox::{Meter, frame::CallResult},
    session::{
        budget::TokenBudget,
        deadlines::Timer,
        events::{Action, CellId, Event, State},
        journal::{Journal, Step, diverged},
    },
    telemetry::{Parent, Subject, Watch},
};

/// What sets a paused cell going again.
pub struct Resume {
    /// An answer to a call that is not open changes nothing.
    pub results: Vec<(Uuid, CallResult)>,
    /// Since 1970.
    pub time: Duration,
    pub budget: TokenBudget,
    pub slot: Slot,
    pub parent: Parent,
}

impl<O> Session<O> {
    /// That of a running cell, unless it has grown too large.
    pub fn journal(&self, id: CellId) -> Option<&Journal> {
        self.cells.get(&id)?.recorder()?.journal()
    }

    pub fn meter(&self, id: CellId) -> Option<&Arc<Meter>> {
        Some(&self.cells.get(&id)?.meter)
    }

    pub fn resume(&mut self, now: Instant, id: CellId, Resume { results, time, budget, slot, parent }: Resume) {
        let Some(cell) = self.cells.get_mut(&id) else { return };
        (cell.slot, cell.budget, cell.started) = (slot, Some(budget), now);
        let execution = cell.execution.clone();
        let Some(script) = cell.script() else { return };
        let Some(recorder) = &mut script.recorder else { return };
        (recorder.is_paused, recorder.resumed_at) = (false, time.saturating_sub(recorder.began()));
        script.watch = Some(Watch::start(Subject::Cell, &parent, &execution.id));
        self.deadlines.set(id, Timer::WallTime, now, self.settings.limits.wall_time);
        for (invocation, result) in results {
            _ = self.complete(invocation, result);
        }
        if let Some(script) = self.cells.get_mut(&id).and_then(|cell| cell.script()) {
            script.timers_after = script.inputs_sent;
        }
        self.review(now, id);
    }

    /// Replays, fires an overdue timer or pauses, if the cell has a journal and is ready for one of these.
    /// Says whether that leaves nothing else to look at.
    pub(super) fn review_journaled(&mut self, now: Instant, id: CellId) -> bool {
        let Some(script) = self.cells.get_mut(&id).and_then(|cell| cell.script()) else { return false };
        let is_idle = script.is_idle();
        let Some(recorder) = &mut script.recorder else { return false };
        if !is_idle || recorder.is_paused {
            return true;
        }
        let waits_for_caller = self.invocations.waits_for_caller_alone(id);
        if recorder.is_replaying() {
            let failure = match recorder.next_batch() {
                Ok(batch) if !batch.is_empty() => {
                    script.inputs_sent += batch.len() as u64;
                    self.actions.extend(batch.into_iter().map(|step| Action::Send(id, step.into())));
                    return true;
                }
                Ok(_) if waits_for_caller => None,
                Ok(_) => Some(diverged("it does not wait for its caller")),
                Err(failure) => Some(failure),
            };
            if let Some(failure) = failure {
                self.handle_end(now, id, Ended::Aborted(failure));
                return true;
            }
        }
        if waits_for_caller {
            self.deadlines.clear(id, Timer::Script);
            match script.next_timer.take_if(|timer| timer.due < recorder.resumed_at) {
                Some(timer) => self.send(id, Step::Wake { timer: timer.id }),
                None => self.pause(now, id),
            }
        }
        waits_for_caller
    }

    fn pause(&mut self, now: Instant, id: CellId) {
        let Some(cell) = self.cells.get_mut(&id) else { return };
        let Some(script) = cell.script() else { return };
        script.recorder.iter_mut().for_each(|recorder| recorder.is_paused = true);
        // What comes of them may happen on another host, or never.
        let watches = script.watch.take().into_iter().chain(self.invocations.take_watches(id));
        watches.for_each(|watch| watch.end("paused"));
        self.deadlines.clear(id, Timer::WallTime);
        cell.slot = Slot::default();
        let (output, calls) = (take(&mut cell.output), self.invocations.of(id).cloned().collect());
        cell.update_held_bytes();
        let outcome = cell.outcome(State::Pending(calls), output, cell.budget, [cell.started, now]);
        self.events.push_back(Event::Outcome(None, outcome));
    }
}
