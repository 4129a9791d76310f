//! A turn that the ledger has given to this host, from its admission to its last save.

use std::time::Instant;

use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use tracing::warn;
use uuid::Uuid;

use super::{
    admission::{NotAdmitted, Plan, Work, admit},
    audit,
    calls::Calls,
    context,
    driver::Driver,
    loading::Loader,
    saver::{Books, Saver},
};
use crate::{
    admission::{Refusal, Slot},
    agent::{
        conversation::Conversation,
        ending::Ending,
        error::{AgentError, ErrorKind, TurnError},
        events::{Event, Status, TurnResult},
        live::{Listing, Reader, TurnHandle},
        record,
        thread::{LoadedThread, Seat},
        turn::{Setup, Turn},
    },
    ledger::{
        Signal,
        turns::{Admission, End, Standing, StoredTurn, TurnLease},
    },
    plumbing::heavy,
    telemetry::{Subject, Watch},
};

pub enum Started {
    Own(Reader),
    /// The request's id has started or steered this turn before.
    Repeat(StoredTurn),
    /// The request is to steer this turn.
    Steers(StoredTurn),
}

type Reply = oneshot::Sender<Result<Started, AgentError>>;

/// What a turn has when its time has come.
pub struct Go {
    pub standing: Standing,
    pub slot: Slot,
}

pub struct OwnTurn {
    pub conversation: Conversation,
    pub listing: Listing,
    pub saver: Saver,
    /// Signalled when a turn of the conversation ends.
    pub signal: Signal,
    /// Set until the request knows whether its turn has started.
    request: Option<(Reply, Reader)>,
}

impl OwnTurn {
    pub fn new(
        conversation: Conversation,
        listing: Listing,
        lease: TurnLease,
        signal: Signal,
        term: Option<u64>,
    ) -> Self {
        let saver = Saver::new(lease, Books::new(conversation.store.clone(), listing.log.clone(), term));
        Self { conversation, listing, saver, signal, request: None }
    }

    /// A queued turn has no [`Go`] yet. The error is the answer to a request that gets no turn of its own.
    pub async fn admit(
        conversation: Conversation,
        id: Uuid,
        work: &Work,
    ) -> Result<(Self, Option<Go>), Result<Started, AgentError>> {
        let Conversation { agent, store, caller, key } = &conversation;
        let listing = agent.live.list(id, Uuid::new_v4().to_string(), caller);
        let (signal, term) = (store.subscribe(&key.id), store.term());
        match admit(&conversation, &listing, work).await {
            Ok((Admission::Admitted(lease, standing), slot)) => {
                listing.note_admitted(slot.is_none());
                Ok((Self::new(conversation, listing, lease, signal, term), slot.map(|slot| Go { standing, slot })))
            }
            Ok((Admission::Repeat(turn), _)) => Err(Ok(Started::Repeat(turn))),
            Ok((Admission::Refused(NotAdmitted::Steers(turn)), _)) => Err(Ok(Started::Steers(*turn))),
            Ok((Admission::Refused(NotAdmitted::Refused(error)), _)) => Err(Err(error)),
            Err(refusal) => Err(Err(refusal.into())),
        }
    }

    /// The request gets its reply once the turn is queued or started, or has failed to start.
    pub async fn report_to(&mut self, reply: Reply, is_detached: bool) {
        let handle = TurnHandle::of(&self.conversation.store, self.listing.log.clone());
        self.request = Some((reply, Reader::holding(handle, is_detached).await));
    }

    pub fn report_start(&mut self) {
        report_start(self.request.take());
    }

    pub async fn run(mut self, seat: &mut Seat, work: Work, Go { standing, slot }: Go) {
        let (conversation, books) = (self.conversation.clone(), self.saver.books.clone());
        let revision = standing.conversation.as_ref().map_or(0, |stored| stored.revision);
        let preparing = heavy::drive(work.bytes(), self.prepare(seat, &work, &standing));
        let prepared = conversation.agent.closing.run_until_cancelled(preparing).await;
        let prepared = match prepared {
            Some(Ok(news)) => self.save_new_thread().await.map(|()| news),
            failed => failed.unwrap_or(Err(Refusal::Draining.into())),
        };
        let (thread, news) = match (prepared, seat.thread.as_mut()) {
            (Ok(news), Some(thread)) => (thread, news),
            (failed, _) => {
                drop(slot);
                seat.note_idle(revision);
                self.end_unstarted(Some(failed.err().unwrap_or(AgentError::Unavailable))).await;
                if seat.thread.as_ref().is_some_and(|thread| thread.revision.is_none()) {
                    seat.clear().await;
                }
                return;
            }
        };
        let parent = work.request().map(|request| request.parent.clone()).unwrap_or_default();
        let mut watch = Watch::start(Subject::Turn, &parent, &books.log.id.to_string());
        let (result, was_refused) = self.drive(thread, work, &watch, news).await;

        seat.note_idle(revision + 1);
        let had_file = self.saver.file.is_some();
        let ended = self.save_ending(result, !was_refused, was_refused).await;
        // A caller may start its next turn as soon as it has the result, so the slot is freed first.
        drop(slot);
        let (Ok(result), Some(thread)) = (ended, seat.thread.as_mut()) else {
            drop(self);
            return seat.give_up(conversation.agent.link.is_attached).await;
        };
        thread.record = books.record.borrow().clone();
        thread.file = self.saver.file.take();
        // A thread whose file could not be read must be loaded from the ledger again.
        thread.revision = (thread.file.is_some() == had_file).then_some(revision + 1);
        watch.note("cellhost.caller", conversation.caller.name());
        watch.note("gen_ai.response.model", &result.model);
        watch.note_tokens(result.usage.map_or([0; 2], |usage| [usage.input_tokens, usage.output_tokens]));
        watch.end(self.publish(result));
    }

    /// Returns what the model must be told, if the thread was not loaded already.
    async fn prepare(
        &mut self,
        seat: &mut Seat,
        work: &Work,
        standing: &Standing,
    ) -> Result<Option<String>, AgentError> {
        let (conversation, books) = (&self.conversation, self.saver.books.clone());
        let plan = Plan::new(conversation, work, standing)?;
        let mut is_warm = true;
        if !matches!(work, Work::Adopted(..)) {
            let disk = conversation.agent.disk()?;
            let loader = Loader { conversation, disk, settings: &plan.settings, request: work.request() };
            is_warm = loader.load(seat, &plan).await?;
        }
        let thread = seat.thread.as_mut().ok_or(AgentError::Unavailable)?;
        thread.revision = None;
        let mut news = None;
        if !is_warm && plan.stored.is_some() {
            news = context::news(conversation, self.saver.lease.number).await?;
        }
        match work {
            Work::Asked(request) => request.acceptance.accept().await,
            Work::Compaction(acceptance) => acceptance.accept().await,
            Work::Adopted(..) => {}
        }
        books.record.send_replace(thread.record.clone());
        books.log.note_progress(thread.record.settings.model.as_deref().unwrap_or_default(), 0);
        *books.account.lock() = plan.account;
        self.saver.stored = conversation.key.is_kept().then(|| plan.stored.map(|(record, _)| record));
        self.saver.file = thread.file.take();
        Ok(news)
    }

    /// It also saves if the turn may have been lost meanwhile. A save must not be cancelled.
    async fn save_new_thread(&mut self) -> Result<(), AgentError> {
        if self.saver.has_new_thread() || !self.saver.books.is_surely_held() {
            self.conversation.obey(&self.saver.save(None).await?).await;
        }
        Ok(())
    }

    /// Also returns whether Codex refused the turn.
    async fn drive(
        &mut self,
        thread: &mut LoadedThread,
        work: Work,
        watch: &Watch,
        news: Option<String>,
    ) -> (TurnResult, bool) {
        let (conversation, books) = (&self.conversation, self.saver.books.clone());
        let (Conversation { agent, caller, key, .. }, log) = (conversation, &books.log);
        let calls = Calls::new(conversation, books.clone(), thread, watch.as_parent());
        let setup = Setup {
            origin: work.origin(),
            times: agent.config.times,
            may_rejoin: key.is_kept() && agent.link.is_attached,
            shows_upstream_text: agent.config.shows_upstream_text,
        };
        let model = thread.record.settings.model.clone().unwrap_or_default();
        let turn = Turn::new(Instant::now(), setup, model, thread.usage_total);
        calls.owner.begin_turn(log.clone(), watch.as_parent(), thread.tools.for_scripts());
        let context = context::for_model(conversation, thread, news);
        let schema = work.request().and_then(|request| request.output_schema.clone());

        let mut driver = Driver::new(conversation, thread, &calls, turn);
        match work {
            Work::Asked(request) => heavy::drive(request.input.bytes(), driver.start(&request, context)).await,
            Work::Compaction(_) => driver.compact().await,
            Work::Adopted(started, ..) => driver.receive(started),
        }
        report_start(self.request.take());
        driver.restore_goal().await;
        let (done, unsaved) = (CancellationToken::new(), CancellationToken::new());
        let running = async {
            let result = driver.run(&mut self.listing.steers, &unsaved).await;
            done.cancel();
            result
        };
        let saving = async { self.saver.keep_saving(&done).await.inspect_err(|_| unsaved.cancel()) };
        let (mut result, _) = tokio::join!(running, saving);
        calls.owner.end_turn();
        if let Some(schema) = schema {
            let check = log.stop.run_until_cancelled(schema.apply(&agent.host, caller, &mut result));
            let was_checked = agent.closing.run_until_cancelled(check).await.flatten().is_some();
            if !was_checked && result.status == Status::Completed {
                result.status = Status::Canceled;
            }
        }
        (result, driver.was_refused)
    }

    /// Without an error, the turn was interrupted.
    pub async fn end_unstarted(mut self, error: Option<AgentError>) {
        let shows_text = self.conversation.agent.config.shows_upstream_text;
        let status =
            error.as_ref().map_or(Status::Canceled, |error| Status::Failed(TurnError::of_refusal(error, shows_text)));
        let result = TurnResult { usage: Some(Default::default()), ..TurnResult::bare(status) };
        let ended = self.save_ending(result, false, error.is_some()).await;
        match (self.request.take().zip(error), ended) {
            (Some(((reply, _), error)), _) => _ = reply.send(Err(error)),
            (None, Ok(result)) => _ = self.publish(result),
            (None, Err(_)) => {}
        }
    }

    /// If this fails, the turn is no longer this host's, and the ledger has or gets another ending.
    async fn save_ending(
        &mut self,
        mut result: TurnResult,
        has_begun: bool,
        frees_request: bool,
    ) -> Result<TurnResult, AgentError> {
        loop {
            let events = self.listing.log.events();
            let ending = Ending::new(result, events.iter().map(|event| &**event));
            let encoded = heavy::run(ending.result.text.len(), || record::encode(&ending));
            let end = End { ending: encoded, has_begun, frees_request, had_thread: self.saver.stored.is_some() };
            match self.saver.save(Some(end)).await {
                Ok(_) => return Ok(ending.result),
                Err(AgentError::History(problem)) if self.saver.file.take().is_some() => {
                    // A copy of the thread must not take the original's place without its history.
                    if self.saver.has_new_thread() {
                        self.saver.stored = None;
                    }
                    let message = format!("Codex's file of the history {problem}");
                    let status = Status::Failed(TurnError::unknown(ErrorKind::LinkLost, message));
                    result = TurnResult { status, ..ending.result };
                }
                Err(error) => {
                    let cause = match &error {
                        AgentError::Refused(Refusal::RunBusy) => "its lease had lapsed".into(),
                        other => other.to_string(),
                    };
                    warn!(turn = %self.listing.log.id, "this host has lost a turn: {cause}");
                    return Err(error);
                }
            }
        }
    }

    /// Returns the word for the turn's outcome.
    fn publish(&self, result: TurnResult) -> &'static str {
        let (Conversation { agent, caller, key, .. }, log) = (&self.conversation, &self.listing.log);
        let gate = audit::gate(&agent.host, caller, log.id);
        let outcome = audit::note_ending(&gate, &key.id, log.accepted.elapsed(), &result);
        log.append(Event::Result(result));
        outcome
    }
}

fn report_start(request: Option<(Reply, Reader)>) {
    if let Some((reply, reader)) = request {
        _ = reply.send(Ok(Started::Own(reader)));
    }
}
