//! The numbered events of each turn, which any number of readers follow at their own pace.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::{
    Answer, Key,
    events::{Event, TurnResult},
};
use crate::{limits::MIB, recent::REMEMBERED_IDS, refusal::Refusal};

/// Past this, a turn's oldest events are dropped.
const TURN_BYTES: usize = 64 * MIB;
/// Past this, the turns that ended longest ago are forgotten.
const FINISHED_BYTES: usize = 256 * MIB;

pub struct Journal {
    pub id: Uuid,
    pub caller: String,
    pub conversation: Key,
    /// Cancelled to have the turn interrupted.
    pub stop: CancellationToken,
    log: watch::Sender<Log>,
    holds: Mutex<Holds>,
}

#[derive(Default)]
struct Log {
    events: VecDeque<Arc<Event>>,
    dropped: u64,
    bytes: usize,
    questions: HashMap<Uuid, Question>,
}

struct Question {
    is_approval: bool,
    is_open: bool,
}

/// The `RunTurn` calls that the turn runs for.
#[derive(Default)]
struct Holds {
    calls: usize,
    detached: bool,
}

impl Journal {
    pub(super) fn new(id: Uuid, caller: String, conversation: Key) -> Arc<Self> {
        let (stop, log, holds) = Default::default();
        let journal = Arc::new(Self { id, caller, conversation, stop, log, holds });
        journal.append(Event::Started { turn: id, steered: false });
        journal
    }

    pub(super) fn append(&self, event: Event) {
        self.log.send_modify(|log| {
            match event {
                Event::ToolCall { id, .. } | Event::Approval { id, .. } => {
                    log.questions
                        .insert(id, Question { is_approval: matches!(event, Event::Approval { .. }), is_open: true });
                }
                Event::Withdrawn(id) => log.close(id),
                _ => {}
            }
            log.bytes += event.bytes();
            while log.bytes > TURN_BYTES
                && let Some(oldest) = log.events.pop_front()
            {
                log.bytes -= oldest.bytes();
                log.dropped += 1;
                if let Event::ToolCall { id, .. } | Event::Approval { id, .. } = *oldest
                    && log.questions.get(&id).is_some_and(|question| !question.is_open)
                {
                    log.questions.remove(&id);
                }
            }
            log.events.push_back(Arc::new(event));
        });
    }

    pub(super) fn mark_answered(&self, question: Uuid) {
        self.log.send_if_modified(|log| {
            log.close(question);
            false
        });
    }

    pub(super) fn check_asked(&self, question: Uuid, answer: &Answer) -> Result<(), Refusal> {
        let is_approval = matches!(answer, Answer::Approval(_));
        let asked =
            self.log.borrow().questions.get(&question).is_some_and(|question| question.is_approval == is_approval);
        asked.then_some(()).ok_or(Refusal::Unknown(if is_approval { "approval_id" } else { "invocation_id" }))
    }

    pub fn read_after(self: &Arc<Self>, sequence: u64) -> Reader {
        Reader { journal: self.clone(), log: self.log.subscribe(), sequence, announcement: None, holds: false }
    }

    /// A reader for a `RunTurn` call. When the last of those goes, the turn is interrupted.
    pub(super) fn hold(self: &Arc<Self>, detach: bool) -> Reader {
        let mut holds = self.holds.lock();
        holds.calls += 1;
        holds.detached |= detach;
        let mut reader = self.read_after(0);
        reader.holds = true;
        reader
    }

    /// A reader for a call that steered this turn, from this moment on.
    pub(super) fn join(self: &Arc<Self>) -> Reader {
        let mut reader = self.read_after(self.log.borrow().last_sequence());
        reader.announcement = Some(Event::Started { turn: self.id, steered: true });
        reader
    }
}

impl Log {
    fn close(&mut self, question: Uuid) {
        self.questions.entry(question).and_modify(|question| question.is_open = false);
    }

    fn last_sequence(&self) -> u64 {
        self.dropped + self.events.len() as u64
    }

    fn result(&self) -> Option<&TurnResult> {
        if let Event::Result(result) = &**self.events.back()? { Some(result) } else { None }
    }
}

pub struct Reader {
    journal: Arc<Journal>,
    log: watch::Receiver<Log>,
    sequence: u64,
    announcement: Option<Event>,
    holds: bool,
}

pub struct Entry {
    pub sequence: u64,
    pub event: Arc<Event>,
    /// For a question: it has been answered or withdrawn since.
    pub closed: bool,
}

impl Reader {
    /// `None` after the result.
    pub async fn next(&mut self) -> Option<Entry> {
        if let Some(event) = self.announcement.take() {
            return Some(Entry { sequence: 0, event: Arc::new(event), closed: false });
        }
        let seen = self.sequence;
        let log = self.log.wait_for(|log| log.last_sequence() > seen || log.result().is_some()).await.ok()?;
        let position = seen.max(log.dropped);
        let event = log.events.get(usize::try_from(position - log.dropped).ok()?)?.clone();
        self.sequence = position + 1;
        let closed = match *event {
            Event::ToolCall { id, .. } | Event::Approval { id, .. } => {
                log.questions.get(&id).is_none_or(|question| !question.is_open)
            }
            _ => false,
        };
        Some(Entry { sequence: self.sequence, event, closed })
    }

    pub async fn result(mut self) -> Option<TurnResult> {
        self.log.wait_for(|log| log.result().is_some()).await.ok()?.result().cloned()
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        if self.holds {
            let mut holds = self.journal.holds.lock();
            holds.calls -= 1;
            if holds.calls == 0 && !holds.detached {
                self.journal.stop.cancel();
            }
        }
    }
}

/// Every running turn, and the latest that have ended.
#[derive(Default)]
pub struct Journals(Mutex<Shelf>);

#[derive(Default)]
struct Shelf {
    by_id: HashMap<Uuid, Arc<Journal>>,
    finished: VecDeque<(Uuid, usize)>,
    finished_bytes: usize,
}

impl Journals {
    pub fn get(&self, id: Uuid) -> Option<Arc<Journal>> {
        self.0.lock().by_id.get(&id).cloned()
    }

    /// `id` is the journal's own, or that of a request which steered its turn.
    pub fn insert(&self, id: Uuid, journal: Arc<Journal>) {
        self.0.lock().by_id.insert(id, journal);
    }

    pub fn remove(&self, id: Uuid) {
        self.0.lock().by_id.remove(&id);
    }

    pub fn remove_conversation(&self, key: &Key) {
        self.0.lock().by_id.retain(|_, journal| journal.conversation != *key);
    }

    /// Lets the entry for `id` be forgotten in time.
    pub fn finish(&self, id: Uuid) {
        let shelf = &mut *self.0.lock();
        let bytes = shelf.by_id.get(&id).map_or(0, |journal| journal.log.borrow().bytes);
        shelf.finished.push_back((id, bytes));
        shelf.finished_bytes += bytes;
        while (shelf.finished_bytes > FINISHED_BYTES || shelf.finished.len() > REMEMBERED_IDS)
            && let Some((oldest, bytes)) = shelf.finished.pop_front()
        {
            shelf.finished_bytes -= bytes;
            // After a deletion, the id may name a new turn that is still running.
            if shelf.by_id.get(&oldest).is_some_and(|journal| journal.log.borrow().result().is_some()) {
                shelf.by_id.remove(&oldest);
            }
        }
    }
}
