//! Errors that a script gets late, so that each call that a user has approved is made.
//!
//! In a `Promise.all`, the first error ends the script and cancels the other calls. So the error of a call that was
//! declined, or that failed after its approval, waits until the approved calls beside it have ended.

use std::time::Instant;

use cellhost_frames::CallResult;

use super::Session;
use crate::{
    calls::{Approval, Call, CallStatus, CellId},
    session::{cell::HeldError, journal::Step},
};

/// Under cellhost's own rules, an MCP result with `isError` rejects too.
pub(super) fn is_rejection(result: &CallResult) -> bool {
    matches!(result, CallResult::Failed(_)) || CallStatus::of(result) == CallStatus::Failed
}

impl<O> Session<O> {
    /// Whether an error that comes now would cut an approved call short.
    pub(super) fn would_cut_short(&self, id: CellId) -> bool {
        self.running(id).is_some_and(|script| script.rules.are_own()) && self.oldest_approved(id).is_some()
    }

    pub(super) fn hold_error(&mut self, now: Instant, id: CellId, promise: u64, result: CallResult) {
        let Some(cell) = self.cells.get_mut(&id) else { return };
        let last_sequence = cell.last_sequence;
        let Some(script) = cell.script() else { return };
        script.history.set_status(promise, CallStatus::of(&result));
        script.note_news();
        script.held_errors.insert(promise, HeldError { result, last_sequence });
        cell.update_held_bytes();
        self.update_hold(now, id);
    }

    /// Gives the script the errors that wait for no approved call any more.
    pub(super) fn release_errors(&mut self, now: Instant, id: CellId) {
        if self.running(id).is_none_or(|script| script.held_errors.is_empty()) {
            return;
        }
        let oldest = self.oldest_approved(id).map_or(u64::MAX, |call| call.sequence);
        let Some(script) = self.script(id) else { return };
        let released = Vec::from_iter(script.held_errors.extract_if(.., |_, held| held.last_sequence < oldest));
        for (promise, HeldError { result, .. }) in released {
            self.send(now, id, Step::Settle { call: promise, result });
        }
    }

    fn oldest_approved(&self, id: CellId) -> Option<&Call> {
        self.invocations.of(id).find(|call| call.approval == Approval::Given || call.asks_again)
    }
}
