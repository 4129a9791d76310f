//! The numbered events of a turn that this host holds, its open questions, and how much of that has been saved.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use cellhost_frames::MIB;
use cellhost_sandbox::{Allowance, Charge, Held};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use crate::{
    admission::Caller,
    agent::{
        events::{Arrival, Event},
        next_call::NextCall,
        request::Input,
        tools::ToolName,
        turn::Answer,
    },
    plumbing::clock::sleep_until,
};

/// Beyond this size, a turn's oldest events are dropped.
const TURN_BYTES: usize = 64 * MIB;
/// The same happens beyond one part in this many of the caller's memory quota.
const QUOTA_SHARE: usize = 4;
pub const WAITING_STEERS: usize = 64;
/// How long an event may stay unsaved: while another host has a reader, and otherwise if it is or is not more text.
const WATCHED_DELAY: Duration = Duration::from_millis(20);
const TEXT_DELAY: Duration = Duration::from_secs(1);
const OTHER_DELAY: Duration = Duration::from_millis(100);

pub struct TurnLog {
    pub id: Uuid,
    pub serial: String,
    pub caller: String,
    pub memory: Allowance,
    /// Cancelled to have the turn interrupted.
    pub stop: CancellationToken,
    pub accepted: Instant,
    pub steers: mpsc::Sender<Steer>,
    entries: watch::Sender<Entries>,
    save_due: watch::Sender<Option<Instant>>,
    most_bytes: usize,
    charge: Charge,
    /// The `RunTurn` calls that the turn runs for. `None` once it has been detached.
    holders: Mutex<Option<HashSet<Uuid>>>,
    /// The model and the tokens so far. `None` while the turn is queued.
    progress: Mutex<Option<(String, u64)>>,
}

pub struct Steer {
    pub id: Uuid,
    pub input: Held<Input>,
    pub reply: oneshot::Sender<Reply>,
}

/// What a turn says to a message.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Reply {
    Done,
    UnknownQuestion,
    /// The model got the input, which came after this event.
    Delivered(u64),
    NotDelivered,
    InDoubt,
    TooManySteers,
}

/// The save that an action waits for, so that a lost turn's record has it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cover {
    None,
    Save(u64),
    NextSave,
}

pub struct Entry {
    pub sequence: u64,
    pub event: Arc<Event>,
    /// For a tool call or approval request: whether it has since been answered or withdrawn.
    pub closed: bool,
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

/// What one save takes.
#[derive(Default)]
pub struct Unsaved {
    pub events: Vec<Arc<Event>>,
    /// The sequence numbers of the oldest event that the log still has, and of its newest.
    pub oldest: u64,
    pub last: u64,
    pub questions: Vec<Uuid>,
    pub next_call: Option<NextCall>,
    pub is_watched: bool,
}

#[derive(Default)]
struct Entries {
    /// Each comes with the number of the save that readers must wait for.
    events: VecDeque<(Arc<Event>, u64)>,
    dropped: u64,
    bytes: usize,
    /// Whether each question is an approval.
    asked: HashMap<Uuid, bool>,
    open: HashMap<Uuid, oneshot::Sender<Held<Answer>>>,
    /// With the number of the save that takes it.
    next_call: Option<(NextCall, u64)>,
    saves_begun: u64,
    saves_done: u64,
    is_watched: bool,
    /// The turn is no longer this host's, so only the ledger knows more of it.
    is_abandoned: bool,
}

impl TurnLog {
    pub(super) fn new(id: Uuid, serial: String, caller: &Caller) -> (Arc<Self>, mpsc::Receiver<Steer>) {
        let (memory, (steers, inbox)) = (caller.memory(), mpsc::channel(WAITING_STEERS));
        let log = Self {
            id,
            serial,
            caller: caller.name().into(),
            stop: CancellationToken::new(),
            accepted: Instant::now(),
            steers,
            entries: Default::default(),
            save_due: Default::default(),
            most_bytes: memory.limit().map_or(TURN_BYTES, |quota| TURN_BYTES.min(quota / QUOTA_SHARE)),
            charge: memory.charge(0),
            holders: Mutex::new(Some(HashSet::new())),
            progress: Mutex::default(),
            memory,
        };
        (Arc::new(log), inbox)
    }

    pub(super) fn begin(&self, queued: bool) {
        let started = Event::Started { turn: self.id, arrival: Arrival { queued, ..Arrival::default() } };
        self.entries.send_modify(|entries| self.push(entries, started, 0));
        if !queued {
            self.note_progress("", 0);
        }
    }

    pub fn note_progress(&self, model: &str, tokens: u64) {
        *self.progress.lock() = Some((model.into(), tokens));
    }

    pub fn is_queued(&self) -> bool {
        self.progress.lock().is_none()
    }

    /// `None` once the turn has ended.
    pub fn describe(&self) -> Option<LiveTurn> {
        let (entries, progress) = (self.entries.borrow(), self.progress.lock().clone());
        let waits_for = match progress {
            _ if entries.has_ended() => return None,
            None => "the queue",
            Some(_) if entries.open.keys().any(|id| entries.asked.get(id) == Some(&true)) => "an approval",
            Some(_) if !entries.open.is_empty() => "a tool",
            Some(_) => "Codex",
        };
        let ((model, tokens), age) = (progress.unwrap_or_default(), self.accepted.elapsed());
        Some(LiveTurn { id: self.id, caller: self.caller.clone(), age, model, tokens, waits_for })
    }

    pub fn last_sequence(&self) -> u64 {
        self.entries.borrow().last_sequence()
    }

    pub fn bytes(&self) -> usize {
        self.entries.borrow().bytes
    }

    pub fn append(&self, event: Event) {
        let is_text = matches!(event, Event::TextDelta { .. } | Event::ReasoningDelta { .. });
        self.entries.send_modify(|entries| self.push(entries, event, 0));
        self.save_within(if is_text { TEXT_DELAY } else { OTHER_DELAY });
    }

    fn push(&self, entries: &mut Entries, event: Event, save: u64) {
        entries.bytes += event.bytes();
        while entries.bytes > self.most_bytes
            && let Some((oldest, _)) = entries.events.pop_front()
        {
            entries.bytes -= oldest.bytes();
            entries.dropped += 1;
            if let Some(id) = oldest.question().filter(|id| !entries.open.contains_key(id)) {
                entries.asked.remove(&id);
            }
        }
        entries.events.push_back((Arc::new(event), save));
        self.charge.set(entries.bytes);
    }

    /// Puts a question to the caller, and withdraws it if the future is dropped. No reader gets the question before
    /// its cover has been saved.
    pub async fn ask(&self, id: Uuid, question: Event, cover: Cover) -> Held<Answer> {
        let (sender, answer) = oneshot::channel();
        self.entries.send_modify(|entries| {
            entries.asked.insert(id, !matches!(question, Event::ToolCall { .. }));
            entries.open.insert(id, sender);
            self.push(entries, question, entries.number_of(cover));
        });
        let is_urgent = cover == Cover::NextSave || self.entries.borrow().is_watched;
        self.save_within(if is_urgent { Duration::ZERO } else { OTHER_DELAY });
        let _withdrawal = Withdrawal(self, id);
        match answer.await {
            Ok(answer) => answer,
            Err(_) => std::future::pending().await,
        }
    }

    /// A late or repeated answer changes nothing.
    pub(super) fn answer(&self, id: Uuid, answer: Answer) -> Reply {
        if self.entries.borrow().asked.get(&id) != Some(&matches!(answer, Answer::Approval(_))) {
            return Reply::UnknownQuestion;
        }
        if let Some(asker) = self.close(id) {
            let bytes = if let Answer::Tool(result) = &answer { result.bytes() } else { 0 };
            _ = asker.send(self.memory.hold(answer, bytes));
            self.save_within(OTHER_DELAY);
        }
        Reply::Done
    }

    fn close(&self, id: Uuid) -> Option<oneshot::Sender<Held<Answer>>> {
        let mut asker = None;
        self.entries.send_if_modified(|entries| {
            asker = entries.open.remove(&id);
            false
        });
        asker
    }

    /// The event after this one. `None` after the result, or if the turn has been abandoned.
    pub(super) async fn entry_after(&self, seen: u64) -> Option<Entry> {
        let place = |entries: &Entries| usize::try_from(seen.saturating_sub(entries.dropped)).unwrap_or(usize::MAX);
        let is_ready =
            |entries: &Entries| entries.events.get(place(entries)).is_some_and(|(_, save)| *save <= entries.saves_done);
        let mut changes = self.entries.subscribe();
        let entries =
            changes.wait_for(|entries| entries.is_abandoned || entries.has_ended() || is_ready(entries)).await.ok()?;
        let (event, _) = entries.events.get(place(&entries)).filter(|_| !entries.is_abandoned)?;
        let closed = event.question().is_some_and(|id| !entries.open.contains_key(&id));
        Some(Entry { sequence: seen.max(entries.dropped) + 1, event: event.clone(), closed })
    }

    /// When the last call that holds the turn lets go of it, the turn is interrupted, unless one has detached it.
    pub fn hold(&self, holder: Uuid, detach: bool) {
        let mut holders = self.holders.lock();
        holders.take_if(|_| detach);
        holders.as_mut().map(|holders| holders.insert(holder));
    }

    pub(super) fn release(&self, holder: Uuid) {
        if self.holders.lock().as_mut().is_some_and(|holders| holders.remove(&holder) && holders.is_empty()) {
            self.stop.cancel();
        }
    }

    pub fn note_watched(&self) {
        self.entries.send_modify(|entries| entries.is_watched = true);
    }

    pub fn save_within(&self, delay: Duration) {
        let due = Instant::now() + if self.entries.borrow().is_watched { delay.min(WATCHED_DELAY) } else { delay };
        self.save_due
            .send_if_modified(|known| known.is_none_or(|known| due < known) && known.replace(due) != Some(due));
    }

    /// Has a script's call saved ahead of its arrival, in place of any earlier one.
    pub fn foresee(&self, name: ToolName, input: &str) {
        let Some(call) = NextCall::new(name, input, self.last_sequence()) else { return };
        self.entries.send_if_modified(|entries| {
            entries.next_call = Some((call, entries.number_of(Cover::NextSave)));
            false
        });
        self.save_within(Duration::ZERO);
    }

    /// Call this when Codex's item for the call is in the log, since later saves then have that.
    pub fn cover_of_call(&self, name: &ToolName, input: &str) -> Cover {
        let mut foreseen = None;
        self.entries.send_if_modified(|entries| {
            foreseen = entries.next_call.take_if(|(call, _)| call.is(name, input));
            false
        });
        foreseen.map_or(Cover::NextSave, |(_, save)| Cover::Save(save))
    }

    /// Asks for a save of all that has happened so far. The future says whether that has succeeded.
    pub fn save(&self) -> impl Future<Output = bool> + use<> {
        self.until_saved(Cover::NextSave)
    }

    pub fn until_saved(&self, cover: Cover) -> impl Future<Output = bool> + use<> {
        let mut changes = self.entries.subscribe();
        let save = changes.borrow().number_of(cover);
        if cover == Cover::NextSave {
            self.save_within(Duration::ZERO);
        }
        async move {
            let is_over = |entries: &Entries| entries.saves_done >= save || entries.is_abandoned || entries.has_ended();
            changes.wait_for(is_over).await.is_ok_and(|entries| entries.saves_done >= save)
        }
    }

    pub async fn until_save_is_due(&self) {
        let mut changes = self.save_due.subscribe();
        loop {
            let due = *changes.borrow_and_update();
            tokio::select! {
                () = sleep_until(due) => return,
                _ = changes.changed() => {}
            }
        }
    }

    /// Begins a save of the events after this one.
    pub fn begin_save(&self, saved: u64) -> Unsaved {
        self.save_due.send_replace(None);
        let mut unsaved = Unsaved::default();
        self.entries.send_if_modified(|entries| {
            entries.saves_begun += 1;
            let first = (saved.saturating_sub(entries.dropped) as usize).min(entries.events.len());
            unsaved.events.extend(entries.events.range(first..).map(|(event, _)| event.clone()));
            unsaved.questions.extend(entries.open.keys());
            unsaved.is_watched = entries.is_watched;
            unsaved.next_call = entries.next_call.as_ref().map(|(call, _)| call.clone());
            (unsaved.oldest, unsaved.last) = (entries.dropped + 1, entries.last_sequence());
            false
        });
        unsaved
    }

    pub fn finish_save(&self) {
        self.entries.send_modify(|entries| entries.saves_done = entries.saves_begun);
    }

    pub fn events(&self) -> Vec<Arc<Event>> {
        self.entries.borrow().events.iter().map(|(event, _)| event.clone()).collect()
    }

    /// Does nothing once the turn has its result.
    pub fn abandon(&self) {
        self.entries.send_modify(|entries| entries.is_abandoned |= !entries.has_ended());
    }

    pub fn is_abandoned(&self) -> bool {
        self.entries.borrow().is_abandoned
    }
}

impl Entries {
    fn number_of(&self, cover: Cover) -> u64 {
        match cover {
            Cover::None => 0,
            Cover::Save(number) => number,
            Cover::NextSave => self.saves_begun + 1,
        }
    }

    fn last_sequence(&self) -> u64 {
        self.dropped + self.events.len() as u64
    }

    fn has_ended(&self) -> bool {
        self.events.back().is_some_and(|(event, _)| matches!(**event, Event::Result(_)))
    }
}

struct Withdrawal<'a>(&'a TurnLog, Uuid);

impl Drop for Withdrawal<'_> {
    fn drop(&mut self) {
        if self.0.close(self.1).is_some() {
            self.0.append(Event::Withdrawn(self.1));
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::admission::{Callers, Quotas};

    #[test]
    fn a_turn_is_charged_for_a_bounded_share_of_its_callers_quota() {
        let quotas = Quotas { memory_bytes: Some(16 * MIB), ..Quotas::default() };
        let caller = Callers::new(quotas, HashMap::new()).named("ann");
        let (log, _) = TurnLog::new(Uuid::nil(), String::new(), &caller);
        for _ in 0..20 {
            log.append(Event::TextDelta { item: String::new(), text: "x".repeat(MIB) });
        }
        assert!((3 * MIB..=4 * MIB).contains(&caller.memory().used()));
        drop(log);
        assert_eq!(caller.memory().used(), 0);
    }

    #[test]
    fn a_write_waits_for_a_save_that_began_after_it() {
        let (log, _) = TurnLog::new(Uuid::nil(), String::new(), &Caller::default());
        log.begin_save(0);
        let mut asking = Box::pin(log.ask(Uuid::nil(), Event::Withdrawn(Uuid::nil()), Cover::NextSave));
        assert!((&mut asking).now_or_never().is_none());
        for is_shown in [false, true] {
            log.finish_save();
            assert_eq!(log.entry_after(0).now_or_never().is_some(), is_shown);
            log.begin_save(0);
        }
    }

    #[test]
    fn a_foreseen_call_is_covered_once_and_covers_no_other() {
        let (log, _) = TurnLog::new(Uuid::nil(), String::new(), &Caller::default());
        let name = (String::new(), String::from("pay"));
        log.foresee(name.clone(), r#"{"a":1,"b":2}"#);
        assert!(log.begin_save(0).next_call.is_some());
        let covers =
            [r#"{"a":2,"b":2}"#, r#"{"b":2,"a":1}"#, r#"{"a":1,"b":2}"#].map(|input| log.cover_of_call(&name, input));
        assert!(covers == [Cover::NextSave, Cover::Save(1), Cover::NextSave]);
    }
}
