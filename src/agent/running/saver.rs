//! Keeps the ledger in step with a turn: its events, its tokens, and its conversation's record and history.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::SystemTime,
};

use cellhost_frames::MIB;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::{
    agent::{
        budget::Account,
        error::AgentError,
        live::TurnLog,
        record::{self, Record},
    },
    ledger::turns::{End, Events, Notice, Progress, TurnLease, TurnStore},
    plumbing::heavy,
    rollout::HistoryFile,
};

/// Up to this size, a turn's last save writes all its events again, as one batch that compresses well.
const REPACKED_BYTES: usize = MIB;

/// What a turn changes and its saver reads.
pub struct Books {
    pub store: Arc<TurnStore>,
    pub log: Arc<TurnLog>,
    pub record: watch::Sender<Record>,
    pub account: Mutex<Option<Account>>,
    /// The term of the host's lease in which the turn was last known to be this host's.
    term: AtomicU64,
}

impl Books {
    pub fn new(store: Arc<TurnStore>, log: Arc<TurnLog>, term: Option<u64>) -> Arc<Self> {
        let term = term.unwrap_or_default().into();
        Arc::new(Self { store, log, record: Default::default(), account: Mutex::default(), term })
    }

    /// If this is false, another host may have ended the turn. Only a save can tell.
    pub fn is_surely_held(&self) -> bool {
        self.store.term() == Some(self.term.load(Relaxed))
    }
}

pub struct Saver {
    pub lease: TurnLease,
    pub books: Arc<Books>,
    /// Set once the turn has a conversation's thread: the record that the ledger has, if it has one.
    pub stored: Option<Option<Record>>,
    pub file: Option<HistoryFile>,
    saved_events: u64,
}

impl Saver {
    pub fn new(lease: TurnLease, books: Arc<Books>) -> Self {
        // The ledger knows a turn's first event without being told.
        Self { lease, books, stored: None, file: None, saved_events: 1 }
    }

    /// Whether the next save makes the conversation, or gives it another thread.
    pub fn has_new_thread(&self) -> bool {
        let is_known = |stored: &Record| stored.thread == self.books.record.borrow().thread;
        self.stored.as_ref().is_some_and(|stored| !stored.as_ref().is_some_and(is_known))
    }

    /// No save is cut short when `done` is cancelled.
    pub async fn keep_saving(&mut self, done: &CancellationToken) -> Result<(), AgentError> {
        while done.run_until_cancelled(self.books.log.until_save_is_due()).await.is_some() && !done.is_cancelled() {
            self.save(None).await?;
        }
        Ok(())
    }

    /// Returns the notices for the threads that the conversation has given up.
    pub async fn save(&mut self, end: Option<End>) -> Result<Vec<Notice>, AgentError> {
        let Books { store, log, record, account, term } = &*self.books;
        let (repacks, present_term) = (end.is_some() && log.bytes() <= REPACKED_BYTES, store.term());
        // The events come first. The history that is read after them then has all that led to them.
        let unsaved = log.begin_save(if repacks { 1 } else { self.saved_events });
        let history = self.file.as_ref().map(HistoryFile::read_new).transpose()?.unwrap_or_default();
        let changed = self.stored.as_ref().filter(|stored| stored.as_ref() != Some(&record.borrow()));
        let changed = changed.map(|stored| (stored.as_ref().map(|stored| &stored.thread), record.borrow().clone()));

        let mut events = Events { first: unsaved.last + 1 - unsaved.events.len() as u64, lines: Vec::new() };
        for event in &unsaved.events {
            // An event has nothing that JSON cannot hold.
            _ = heavy::run(event.bytes(), || serde_json::to_writer(&mut events.lines, event));
            events.lines.push(b'\n');
        }
        let _charge = log.memory.charge(events.lines.len() + history.1.len());
        let progress = Progress {
            events,
            last_event: unsaved.last,
            keeps_events_from: match unsaved.oldest {
                _ if repacks && self.saved_events > 1 => unsaved.last + 1,
                1 => 0,
                oldest => oldest,
            },
            questions: unsaved.questions,
            is_watched: unsaved.is_watched,
            next_call: unsaved.next_call.filter(|_| end.is_none()).as_ref().map(record::encode).unwrap_or_default(),
            record: changed.as_ref().map(|(_, new)| record::encode(new)),
            thread: changed.as_ref().filter(|(old, new)| *old != Some(&new.thread)).map(|(_, new)| new.thread.clone()),
            history,
            tokens: account.lock().as_ref().and_then(|account| account.unsaved(SystemTime::now())),
            end,
        };
        let changed = changed.map(|(_, new)| new);
        let saved = self.lease.save(&progress).await?;

        if let Some((account, added)) = account.lock().as_mut().zip(progress.tokens) {
            account.note_saved(added, saved.tokens);
        }
        if changed.is_some() {
            self.stored = Some(changed);
        }
        self.file.iter_mut().for_each(|file| file.note_saved(progress.history.1.len()));
        self.saved_events = unsaved.last;
        term.store(present_term.unwrap_or_default(), Relaxed);
        log.finish_save();
        Ok(saved.notices)
    }
}
