//! `reuseFinishedCalls()`: who keeps a failed script's calls, and for how long.
//!
//! A session keeps them itself, and the ledger does for a named session. The next script that calls a tool drops them,
//! and has them for itself only if it has asked before that.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use cellhost_frames::{Answer, Input};
use cellhost_sandbox::Failure;

use super::Session;
use crate::{
    calls::{Call, CallEnding, CallState, CellId, Credential, FinishedCalls, Reuse},
    ledger::SessionKey,
    session::{
        events::{Action, Ending, Event, REUSE_OFFER},
        journal::{Journal, MadeCall, Step},
    },
};

const NO_RECORD: &str = "this session has no finished calls to reuse. A failure says so if there are any, and they last \
    until the next script that calls a tool. Leave out the calls that must not be repeated";
const NOT_WHOLE: &str = "the failed script's calls were too many or too large to keep. Leave out those that must not be \
    repeated";
const TOO_LATE: &str = "it must come before the script's first call to a tool";

/// The reuse as it stood before the script's first call.
pub(super) fn first_reuse(journal: &Journal) -> Option<Box<Reuse>> {
    Some(Box::new(Reuse::new(FinishedCalls::from_json(journal.finished_calls.as_deref()?))))
}

impl<O> Session<O> {
    /// By namespace, what tells apart the credentials that its calls are sent with from now on.
    pub fn set_credentials(&mut self, credentials: Vec<(String, [u8; 32])>) {
        self.credentials = credentials;
    }

    pub(super) fn credential_of(&self, call: &Call) -> Credential {
        let found = self.credentials.iter().find(|(namespace, _)| Some(namespace) == call.tool.namespace.as_ref());
        found.map(|(_, credential)| *credential)
    }

    pub(super) fn ask_to_reuse(&mut self, id: CellId) {
        let Some(script) = self.running(id) else { return };
        if script.reuse.is_some() {
            self.answer_reuse(id, Ok(()));
        } else if script.history.latest_promise() > 0 {
            self.answer_reuse(id, Err(TOO_LATE.into()));
        } else if let Some(session) = script.named_session.clone() {
            self.events.push_back(Event::LoadFinishedCalls { cell: id, session });
        } else {
            self.begin_reuse(id, Ok(self.finished_calls.as_deref().cloned().unwrap_or_default()));
        }
    }

    /// Answers an [`Event::LoadFinishedCalls`]. The error says why they cannot be read.
    pub fn begin_reuse(&mut self, id: CellId, found: Result<FinishedCalls, String>) {
        let record = found.and_then(|record| match record {
            _ if record.is_empty() => Err(NO_RECORD.into()),
            _ if !record.is_whole() => Err(NOT_WHOLE.into()),
            _ => Ok(record),
        });
        let Some(cell) = self.cells.get_mut(&id) else { return };
        let Some(script) = cell.script() else { return };
        let answer = record.map(|record| {
            if let Some(recorder) = &mut script.recorder {
                recorder.record_finished_calls(record.to_json().into());
            }
            script.reuse = Some(Box::new(Reuse::new(record)));
        });
        cell.update_held_bytes();
        self.answer_reuse(id, answer);
    }

    fn answer_reuse(&mut self, id: CellId, answer: Result<(), String>) {
        self.actions.push_back(Action::Send(id, Input::Answer(Answer::Reusing(answer))));
    }

    /// Call this at a script's first call.
    pub(super) fn drop_finished_calls(&mut self, id: CellId) {
        match self.running(id).filter(|script| script.log.is_some()).map(|script| script.named_session.clone()) {
            Some(Some(session)) => self.events.push_back(Event::DropFinishedCalls(session)),
            Some(None) => self.finished_calls = None,
            None => {}
        }
    }

    /// Gives the call a recorded result if there is one, and says whether there was.
    pub(super) fn reuse_call(&mut self, now: Instant, promise: u64, call: &Call) -> bool {
        let (id, credential) = (call.execution.cell, self.credential_of(call));
        let Some(script) = self.script(id) else { return false };
        let Some((place, result)) = script.reuse.as_mut().and_then(|reuse| reuse.take(call, credential)) else {
            return false;
        };
        if let Some(recorder) = &mut script.recorder {
            recorder.record_call(MadeCall {
                invocation: call.invocation,
                state: CallState::Refused,
                reused: Some(place),
            });
        }
        self.actions.push_back(Action::Record(Box::new(call.clone()), CallEnding::Reused, Duration::ZERO));
        self.send(now, id, Step::Settle { call: promise, result });
        true
    }

    /// The note about a script's reuse, if it has come to a call.
    pub(super) fn note_reuse(&mut self, id: CellId) {
        let script = self.running(id).filter(|script| script.history.latest_promise() > 0 && !script.is_replaying());
        if let Some(note) = script.and_then(|script| Some(script.reuse.as_ref()?.note())) {
            self.add_note(id, &note);
        }
    }

    /// Takes the calls of a script that has failed, and offers them if the next script will find them.
    pub(super) fn keep_finished_calls(
        &mut self,
        calls: FinishedCalls,
        named: Option<Arc<SessionKey>>,
        failure: &mut Failure,
        ending: &mut Ending,
    ) {
        if let Some(session) = named {
            // Reads alone are not worth opening the ledger for.
            ending.finished_calls = (calls.has_writes() || !calls.is_whole()).then_some((session, calls));
        } else if !calls.is_empty() {
            let mut all = self.finished_calls.take().map(|earlier| earlier.release()).unwrap_or_default();
            all.append(calls);
            if all.is_whole() {
                failure.message += REUSE_OFFER;
            }
            let bytes = all.bytes();
            self.finished_calls = Some(self.caller.memory().hold(all, bytes));
        }
    }
}
