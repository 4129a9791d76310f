//! Follows a turn's events: in its log while this host holds it, and otherwise in the ledger.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use uuid::Uuid;

use super::{handle::TurnHandle, log::Entry, messages::Message};
use crate::{
    admission::Refusal,
    agent::{
        ending::Ending,
        error::AgentError,
        events::{Arrival, Event, TurnResult},
        record,
    },
    ledger::{
        Signal,
        turns::{Events, StoredTurn},
    },
    plumbing::heavy,
};

/// How long a request waits for the turn's host, which may be dead, before it gets the events that are saved.
const GREETING_TIME: Duration = Duration::from_secs(1);

pub struct Reader {
    turn: TurnHandle,
    sequence: u64,
    /// Entries that have been read from the ledger, or that only this reader gets.
    ready: VecDeque<Entry>,
    signal: Option<Signal>,
    /// Resolves once the turn's host has heard of this reader, or the turn has ended.
    greeting: Option<Shared<BoxFuture<'static, ()>>>,
    holder: Option<Uuid>,
    is_repeat: bool,
    has_ended: bool,
}

impl Reader {
    pub fn after(turn: TurnHandle, sequence: u64) -> Self {
        let (ready, signal, greeting, holder) = Default::default();
        Self { turn, sequence, ready, signal, greeting, holder, is_repeat: false, has_ended: false }
    }

    /// A reader for a `RunTurn` call. When the last such reader is dropped, the turn is interrupted, unless it is
    /// detached.
    pub async fn holding(turn: TurnHandle, detach: bool) -> Self {
        let (mut reader, holder) = (Self::after(turn, 0), Uuid::new_v4());
        reader.holder = Some(holder);
        match reader.turn.local() {
            Some(log) => log.hold(holder, detach),
            None => _ = tokio::time::timeout(GREETING_TIME, reader.greet(detach)).await,
        }
        reader
    }

    /// A reader for a call that has steered the turn after this event.
    pub fn joining(turn: TurnHandle, sequence: u64) -> Self {
        let event = Event::Started { turn: turn.id, arrival: Arrival { steered: true, ..Arrival::default() } };
        let mut reader = Self::after(turn, sequence.max(1));
        reader.ready.push_back(Entry { sequence: 0, event: Arc::new(event), closed: false });
        reader
    }

    /// Marks the reader as that of a request whose id has been used before.
    pub fn of_a_repeat(mut self) -> Self {
        self.is_repeat = true;
        self
    }

    /// `None` after the result.
    pub async fn next(&mut self) -> Result<Option<Entry>, AgentError> {
        let Some(mut entry) = self.next_as_logged().await? else { return Ok(None) };
        self.sequence = self.sequence.max(entry.sequence);
        match *entry.event {
            Event::Started { turn, arrival } if self.is_repeat => {
                entry.event = Arc::new(Event::Started { turn, arrival: Arrival { repeated: true, ..arrival } });
            }
            Event::Result(_) => self.has_ended = true,
            _ => {}
        }
        Ok(Some(entry))
    }

    pub async fn result(mut self) -> Result<TurnResult, AgentError> {
        while let Some(Entry { event, .. }) = self.next().await? {
            if let Event::Result(result) = &*event {
                return Ok(result.clone());
            }
        }
        Err(AgentError::Unavailable)
    }

    async fn next_as_logged(&mut self) -> Result<Option<Entry>, AgentError> {
        while self.ready.is_empty() && !self.has_ended {
            let Some(log) = self.turn.local() else {
                self.read_ledger().await?;
                continue;
            };
            let entry = log.entry_after(self.sequence).await;
            if entry.is_some() || !log.is_abandoned() {
                return Ok(entry);
            }
        }
        Ok(self.ready.pop_front())
    }

    fn greet(&mut self, detach: bool) -> Shared<BoxFuture<'static, ()>> {
        let (turn, holder) = (self.turn.clone(), self.holder);
        let send = async move { _ = turn.send(Message::Watch { holder, detach }, 0).await };
        self.greeting.get_or_insert_with(|| tokio::spawn(send).map(drop).boxed().shared()).clone()
    }

    /// Makes entries ready, or else waits until there may be some.
    async fn read_ledger(&mut self) -> Result<(), AgentError> {
        let (store, greeting) = (self.turn.store.clone(), self.greet(false));
        let was_greeted = greeting.clone().now_or_never().is_some();
        self.signal.get_or_insert_with(|| store.subscribe(&self.turn.serial));
        let (serial, after) = (self.turn.serial.clone(), self.sequence.max(1));
        let (turn, batches) = read_apart(async move { store.events(&serial, after).await }).await?;
        if self.sequence == 0 {
            let arrival = Arrival { queued: turn.was_queued, ..Arrival::default() };
            self.ready.push_back(Entry {
                sequence: 1,
                event: Arc::new(Event::Started { turn: self.turn.id, arrival }),
                closed: false,
            });
        }
        let mut read = self.sequence.max(1);
        for (sequence, event) in batches.iter().flat_map(stored_events) {
            if sequence <= read || sequence > turn.last_event {
                continue;
            }
            let question = event.as_ref().and_then(Event::question);
            let is_open = turn.ended.is_none() && question.is_some_and(|id| turn.questions.contains(&id));
            if is_open && !was_greeted {
                // Only the turn's host knows whether the question has been answered since its last save.
                if self.ready.is_empty() {
                    greeting.await;
                }
                return Ok(());
            }
            let closed = question.is_some() && !is_open;
            self.ready.extend(event.map(|event| Entry { sequence, event: Arc::new(event), closed }));
            read = sequence;
        }
        if !self.ready.is_empty() {
            return Ok(());
        }
        if read > self.sequence.max(1) {
            self.sequence = read;
        } else if turn.ended.is_some() {
            return self.read_result(&turn).await;
        } else if let Some(signal) = &mut self.signal {
            signal.next().await;
        }
        Ok(())
    }

    async fn read_result(&mut self, turn: &StoredTurn) -> Result<(), AgentError> {
        let (store, serial) = (self.turn.store.clone(), turn.serial.clone());
        let texts = read_apart(async move { store.texts(&serial).await }).await?;
        let Ending { result, .. } = record::decode(&texts.ending)?;
        // A host that was lost may have sent events that it never saved.
        if self.sequence <= turn.last_event || result.is_in_doubt() && self.sequence < u64::MAX {
            let sequence = self.sequence.max(turn.last_event) + 1;
            self.ready.push_back(Entry { sequence, event: Arc::new(Event::Result(result)), closed: false });
        }
        self.has_ended = true;
        Ok(())
    }
}

/// Each comes with its sequence number. `None` is an event of a later release.
pub fn stored_events(batch: &Events) -> impl Iterator<Item = (u64, Option<Event>)> {
    let lines = batch.lines.split_inclusive(|&byte| byte == b'\n');
    (batch.first..).zip(lines.map(|line| heavy::run(line.len(), || serde_json::from_slice(line).ok())))
}

/// Nothing polls a reader whose client has stopped reading, so the reader itself must never hold a connection.
async fn read_apart<T: Send + 'static>(
    read: impl Future<Output = Result<Option<T>, Refusal>> + Send + 'static,
) -> Result<T, AgentError> {
    let found = tokio::spawn(read).await.map_err(|_| AgentError::Unavailable)??;
    Ok(found.ok_or(Refusal::Unknown("turn_id"))?)
}

impl Drop for Reader {
    fn drop(&mut self) {
        let Some(holder) = self.holder.filter(|_| !self.has_ended) else { return };
        if let Some(log) = self.turn.local() {
            log.release(holder);
        } else if let Some((greeting, runtime)) = self.greeting.take().zip(tokio::runtime::Handle::try_current().ok())
            // A turn that this host has given up goes on elsewhere, whatever becomes of this host's callers.
            && self.turn.log.is_none()
        {
            let turn = self.turn.clone();
            runtime.spawn(async move {
                greeting.await;
                turn.send(Message::Release(holder), 0).await.is_ok()
            });
        }
    }
}
