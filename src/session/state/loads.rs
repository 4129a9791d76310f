//! Where `load` finds a key: in the cell's own view, in a cut output, or in its named session.

use std::{sync::Arc, time::Instant};

use cellhost_frames::{Answer, Input, Limit, text::quote};
use cellhost_sandbox::{Failure, FailureKind};

use super::{Ended, Session};
use crate::{
    calls::CellId,
    ledger::Stored,
    session::{
        events::{Action, Event},
        journal::Load,
    },
};

/// A script may load this many times the store's limit. That allows for cut outputs, and for keys that are absent.
const LOADED_STORES: usize = 4;

impl<O> Session<O> {
    pub(super) fn load(&mut self, now: Instant, id: CellId, key: String) {
        let Some(script) = self.running(id) else { return };
        if let Some(json) = script.store.read(&key) {
            self.answer_load(id, json);
        } else if script.is_replaying() {
            // Whatever else the script had found is in its journal.
            self.answer_load(id, None);
        } else if let Some(json) = self.saved_output.read(&key) {
            self.record_load(now, id, Load { key: key.into(), json: Some(json) });
        } else if let Some(session) = script.named_session.clone() {
            self.events.push_back(Event::Load { cell: id, session, key });
        } else {
            self.answer_load(id, None);
        }
    }

    /// Answers an [`Event::Load`].
    pub fn handle_loaded(&mut self, now: Instant, id: CellId, key: String, stored: Stored) {
        let is_first = self.running(id).is_some_and(|script| !script.store.has_loaded());
        if is_first && matches!(stored, Stored::NoSession) {
            let note = format!(
                "load({}) gave undefined, because nothing is stored in this session. It is new, or its store has \
                 expired, was deleted or is on a host with another ledger or working folder.",
                quote(&key)
            );
            self.add_note(id, &note);
        }
        let json = if let Stored::Json(json) = stored { Some(json.into()) } else { None };
        self.record_load(now, id, Load { key: key.into(), json });
    }

    fn record_load(&mut self, now: Instant, id: CellId, load: Load) {
        let limit = self.settings.limits.store_bytes.max(self.settings.limits.output_bytes) * LOADED_STORES;
        let Some(script) = self.script(id) else { return };
        if script.store.note_loaded(&load) > limit {
            let message = format!("the cell was stopped: what it has loaded passes {}", Limit::Store(limit));
            return self.handle_end(now, id, Ended::Aborted(Failure::new(FailureKind::Store, message)));
        }
        let json = load.json.clone();
        if let Some(recorder) = &mut script.recorder {
            recorder.record_load(load);
        }
        self.answer_load(id, json);
    }

    fn answer_load(&mut self, id: CellId, json: Option<Arc<str>>) {
        self.actions.push_back(Action::Send(id, Input::Answer(Answer::Loaded(json))));
    }
}
