//! The numbered events of each turn, which any number of readers follow at their own pace.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use cellhost_frames::MIB;
use cellhost_sandbox::Charge;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::{
    Answer, ConversationKey,
    events::{Arrival, Event, TurnResult},
};
use crate::{
    admission::{Caller, Refusal},
    plumbing::recent::REMEMBERED_IDS,
};

/// Beyond this size, a turn's oldest events are dropped.
const TURN_BYTES: usize = 64 * MIB;
/// The same happens beyond one part in this many of the caller's memory quota.
const QUOTA_SHARE: usize = 4;
/// When the logs of finished turns exceed this size, the turns that ended longest ago are forgotten.
const FINISHED_BYTES: usize = 256 * MIB;

pub struct TurnLog {
    pub id: Uuid,
    pub caller: String,
    pub conversation: ConversationKey,
    /// Cancelled to have the turn interrupted.
    pub stop: CancellationToken,
    pub accepted: Instant,
    entries: watch::Sender<Entries>,
    most_bytes: usize,
    /// For the events of a running turn. A finished log is a cache that the host bounds.
    charge: Charge,
    holds: Mutex<Holds>,
    /// The model and the tokens so far. `None` while the turn is queued.
    progress: Mutex<Option<(String, u64)>>,
}

/// What an operator may see of a turn.
pub struct LiveTurn {
    pub id: Uuid,
    pub caller: String,
    pub age: Duration,
    pub model: String,
    pub tokens: u64,
    pub waits_for: &'static str,
}

#[derive(Default)]
struct Entries {
    events: VecDeque<Arc<Event>>,
    dropped: u64,
    bytes: usize,
    questions: HashMap<Uuid, Question>,
    open_approvals: usize,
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
    is_guarded: bool,
}

impl TurnLog {
    pub(super) fn new(id: Uuid, caller: &Caller, conversation: ConversationKey, queued: bool) -> Arc<Self> {
        let (stop, entries, holds, progress) = Default::default();
        let most_bytes = caller.memory().limit().map_or(TURN_BYTES, |quota| TURN_BYTES.min(quota / QUOTA_SHARE));
        let (charge, caller, accepted) = (caller.memory().charge(0), caller.name().into(), Instant::now());
        let log =
            Arc::new(Self { id, caller, conversation, stop, accepted, entries, most_bytes, charge, holds, progress });
        log.append(Event::Started { turn: id, arrival: Arrival { queued, ..Arrival::default() } });
        log
    }

    pub(super) fn note_progress(&self, model: &str, tokens: u64) {
        *self.progress.lock() = Some((model.into(), tokens));
    }

    /// `None` once the turn has ended.
    pub(super) fn live(&self) -> Option<LiveTurn> {
        let (entries, progress) = (self.entries.borrow(), self.progress.lock().clone());
        let waits_for = match progress {
            _ if entries.result().is_some() => return None,
            None => "the queue",
            Some(_) if entries.open_approvals > 0 => "an approval",
            Some(_) if entries.questions.values().any(|question| question.is_open) => "a tool",
            Some(_) => "Codex",
        };
        let (model, tokens) = progress.unwrap_or_default();
        Some(LiveTurn {
            id: self.id,
            caller: self.caller.clone(),
            age: self.accepted.elapsed(),
            model,
            tokens,
            waits_for,
        })
    }

    pub(super) fn awaits_approval(&self) -> bool {
        self.entries.borrow().open_approvals > 0
    }

    pub(super) fn append(&self, event: Event) {
        self.entries.send_modify(|entries| {
            if let Some(id) = event.question() {
                let is_approval = !matches!(event, Event::ToolCall { .. });
                entries.close(id);
                entries.questions.insert(id, Question { is_approval, is_open: true });
                entries.open_approvals += usize::from(is_approval);
            } else if let Event::Withdrawn(id) = event {
                entries.close(id);
            }
            entries.bytes += event.bytes();
            while entries.bytes > self.most_bytes
                && let Some(oldest) = entries.events.pop_front()
            {
                entries.bytes -= oldest.bytes();
                entries.dropped += 1;
                if let Some(id) = oldest.question()
                    && entries.questions.get(&id).is_some_and(|question| !question.is_open)
                {
                    entries.questions.remove(&id);
                }
            }
            entries.events.push_back(Arc::new(event));
            self.charge.set(if entries.result().is_some() { 0 } else { entries.bytes });
        });
    }

    pub(super) fn mark_answered(&self, question: Uuid) {
        self.entries.send_if_modified(|entries| {
            entries.close(question);
            false
        });
    }

    pub(super) fn check_asked(&self, question: Uuid, answer: &Answer) -> Result<(), Refusal> {
        let is_approval = matches!(answer, Answer::Approval(_));
        let asked =
            self.entries.borrow().questions.get(&question).is_some_and(|question| question.is_approval == is_approval);
        asked.then_some(()).ok_or(Refusal::Unknown(if is_approval { "approval_id" } else { "invocation_id" }))
    }

    pub fn read_after(self: &Arc<Self>, sequence: u64) -> Reader {
        let entries = self.entries.subscribe();
        Reader { log: self.clone(), entries, sequence, announcement: None, holds: false, is_repeat: false }
    }

    /// A reader for a `RunTurn` call. When the last such reader is dropped, the turn is interrupted, unless it is
    /// detached.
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
        let mut reader = self.read_after(self.entries.borrow().last_sequence());
        reader.announcement =
            Some(Event::Started { turn: self.id, arrival: Arrival { steered: true, ..Arrival::default() } });
        reader
    }
}

impl Entries {
    fn close(&mut self, question: Uuid) {
        if let Some(question) = self.questions.get_mut(&question).filter(|question| question.is_open) {
            question.is_open = false;
            self.open_approvals -= usize::from(question.is_approval);
        }
    }

    fn last_sequence(&self) -> u64 {
        self.dropped + self.events.len() as u64
    }

    fn result(&self) -> Option<&TurnResult> {
        if let Event::Result(result) = &**self.events.back()? { Some(result) } else { None }
    }
}

pub struct Reader {
    log: Arc<TurnLog>,
    entries: watch::Receiver<Entries>,
    sequence: u64,
    announcement: Option<Event>,
    holds: bool,
    is_repeat: bool,
}

pub struct Entry {
    pub sequence: u64,
    pub event: Arc<Event>,
    /// For a tool call or approval request: whether it has since been answered or withdrawn.
    pub closed: bool,
}

impl Reader {
    /// Marks the reader as that of a request whose id has been used before.
    pub(super) fn of_a_repeat(mut self) -> Self {
        self.is_repeat = true;
        self
    }

    /// Has the turn interrupted if `event` comes before its end, whether or not anybody reads it then. Only the first
    /// call for a turn counts, so that repeated requests start no further tasks.
    pub fn interrupt_at(&self, event: impl Future<Output = ()> + Send + 'static) {
        if std::mem::replace(&mut self.log.holds.lock().is_guarded, true) {
            return;
        }
        let (stop, mut entries) = (self.log.stop.clone(), self.entries.clone());
        tokio::spawn(async move {
            tokio::select! {
                () = event => stop.cancel(),
                _ = entries.wait_for(|entries| entries.result().is_some()) => {}
            }
        });
    }

    /// `None` after the result.
    pub async fn next(&mut self) -> Option<Entry> {
        let mut entry = self.next_as_logged().await?;
        if self.is_repeat
            && let Event::Started { turn, arrival } = *entry.event
        {
            entry.event = Arc::new(Event::Started { turn, arrival: Arrival { repeated: true, ..arrival } });
        }
        Some(entry)
    }

    async fn next_as_logged(&mut self) -> Option<Entry> {
        if let Some(event) = self.announcement.take() {
            return Some(Entry { sequence: 0, event: Arc::new(event), closed: false });
        }
        let seen = self.sequence;
        let entries =
            self.entries.wait_for(|entries| entries.last_sequence() > seen || entries.result().is_some()).await.ok()?;
        let position = seen.max(entries.dropped);
        let event = entries.events.get(usize::try_from(position - entries.dropped).ok()?)?.clone();
        self.sequence = position + 1;
        let closed =
            event.question().is_some_and(|id| entries.questions.get(&id).is_none_or(|question| !question.is_open));
        Some(Entry { sequence: self.sequence, event, closed })
    }

    pub async fn result(mut self) -> Option<TurnResult> {
        self.entries.wait_for(|entries| entries.result().is_some()).await.ok()?.result().cloned()
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        if self.holds {
            let mut holds = self.log.holds.lock();
            holds.calls -= 1;
            if holds.calls == 0 && !holds.detached {
                self.log.stop.cancel();
            }
        }
    }
}

/// Every running turn, and the latest that have ended.
#[derive(Default)]
pub struct TurnLogs(Mutex<Index>);

#[derive(Default)]
struct Index {
    by_id: HashMap<Uuid, Arc<TurnLog>>,
    finished: VecDeque<(Uuid, usize)>,
    finished_bytes: usize,
}

impl TurnLogs {
    pub fn get(&self, id: Uuid) -> Option<Arc<TurnLog>> {
        self.0.lock().by_id.get(&id).cloned()
    }

    /// The turns that have not ended, oldest first.
    pub fn live(&self) -> Vec<LiveTurn> {
        let index = self.0.lock();
        let mut turns: Vec<_> =
            index.by_id.iter().filter(|(id, log)| **id == log.id).filter_map(|(_, log)| log.live()).collect();
        turns.sort_by_key(|turn| std::cmp::Reverse(turn.age));
        turns
    }

    /// `id` is the log's own, or that of a request which steered its turn.
    pub fn insert(&self, id: Uuid, log: Arc<TurnLog>) {
        self.0.lock().by_id.insert(id, log);
    }

    pub fn remove(&self, id: Uuid) {
        self.0.lock().by_id.remove(&id);
    }

    pub fn remove_conversation(&self, key: &ConversationKey) {
        self.0.lock().by_id.retain(|_, log| log.conversation != *key);
    }

    /// Marks the entry for `id` as finished, so that it can be evicted later.
    pub fn finish(&self, id: Uuid) {
        let index = &mut *self.0.lock();
        let bytes = index.by_id.get(&id).map_or(0, |log| log.entries.borrow().bytes);
        index.finished.push_back((id, bytes));
        index.finished_bytes += bytes;
        while (index.finished_bytes > FINISHED_BYTES || index.finished.len() > REMEMBERED_IDS)
            && let Some((oldest, bytes)) = index.finished.pop_front()
        {
            index.finished_bytes -= bytes;
            // After a deletion, the id may name a new turn that is still running.
            if index.by_id.get(&oldest).is_some_and(|log| log.entries.borrow().result().is_some()) {
                index.by_id.remove(&oldest);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        admission::{Callers, Quotas},
        agent::events::Status,
    };

    #[test]
    fn a_running_turn_is_charged_for_a_bounded_share_of_its_callers_quota() {
        let caller =
            Callers::new(Quotas { memory_bytes: Some(16 * MIB), ..Quotas::default() }, HashMap::new()).named("ann");
        let log = TurnLog::new(Uuid::nil(), &caller, ConversationKey::new(&caller, "k"), false);
        for _ in 0..20 {
            log.append(Event::TextDelta { item: String::new(), text: "x".repeat(MIB) });
        }
        assert!((3 * MIB..=4 * MIB).contains(&caller.memory().used()));
        log.append(Event::Result(TurnResult::bare(Status::Completed)));
        assert_eq!(caller.memory().used(), 0);
    }
}
