//! The task of one turn, from its admission to its last save. It then looks after the thread until another wants it.

use std::{sync::Arc, time::Instant};

use serde_json::json;
use tokio::sync::oneshot;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tracing::{debug, warn};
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
        request::TurnRequest,
        thread::{LoadedThread, Seat},
        turn::{Origin, Setup, Turn},
    },
    calls::Gate,
    host::SchemaChecker,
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

/// A turn that the ledger has given to this host.
struct OwnTurn {
    conversation: Conversation,
    listing: Listing,
    saver: Saver,
    /// Signalled when a turn of the conversation ends.
    signal: Signal,
    /// Set until the request knows whether its turn has started.
    request: Option<(oneshot::Sender<Result<Started, AgentError>>, Reader)>,
}

/// The turn has a task of its own, so a request that is dropped leaves no turn behind that nobody ends.
pub async fn start(conversation: Conversation, id: Uuid, work: Work) -> Result<Started, AgentError> {
    let (reply, started) = oneshot::channel();
    let bytes = work.request().map_or(0, |request| request.charge.get());
    tokio::spawn(heavy::drive(bytes, async move {
        match OwnTurn::admit(conversation, id, &work).await {
            Ok((mut turn, first)) => {
                let handle = TurnHandle::of(&turn.conversation.store, turn.listing.log.clone());
                let reader = Reader::holding(handle, work.request().is_some_and(|request| request.detach)).await;
                turn.request = Some((reply, reader));
                tokio::spawn(turn.live(work, first));
            }
            Err(other) => _ = reply.send(other),
        }
    }));
    started.await.map_err(|_| AgentError::Unavailable)?
}

/// Runs a queued turn that another host has left.
pub fn carry_on(conversation: Conversation, listing: Listing, lease: TurnLease, request: TurnRequest) {
    listing.note_admitted(true);
    // Its readers have told the other host of themselves.
    listing.log.note_watched();
    listing.log.hold(Uuid::nil(), true);
    let (signal, term) = (conversation.store.subscribe(&conversation.key.id), None);
    let turn = OwnTurn::new(conversation, listing, lease, signal, term);
    tokio::spawn(turn.live(Work::Asked(Arc::new(request)), None));
}

/// Looks after an idle thread, and runs the turns that Codex begins on it by itself.
pub async fn rest(conversation: Conversation, mut seat: Seat) {
    while let Some(started) = seat.rest(conversation.agent.config.times.idle).await {
        let Some(thread) = seat.thread.as_ref() else { return };
        let work = Work::Adopted(started, thread.record.thread.id.clone(), thread.revision);
        if let Ok((turn, Some((standing, slot)))) = OwnTurn::admit(conversation.clone(), Uuid::new_v4(), &work).await {
            debug!("adopting a turn that Codex began by itself");
            turn.run(&mut seat, work, &standing, slot).await;
        } else {
            give_up_thread(&conversation, &mut seat).await;
        }
    }
}

/// For a thread whose conversation has gone on elsewhere.
async fn give_up_thread(conversation: &Conversation, seat: &mut Seat) {
    if conversation.agent.link.is_attached {
        if let Some(thread) = seat.thread.take() {
            thread.leave().await;
        }
    } else if let Some(thread) = seat.thread.as_ref() {
        // Without an id, this ends whatever runs.
        _ = thread.call("turn/interrupt", json!({ "turnId": "" })).await;
        seat.clear().await;
    }
}

impl OwnTurn {
    fn new(conversation: Conversation, listing: Listing, lease: TurnLease, signal: Signal, term: Option<u64>) -> Self {
        let saver = Saver::new(lease, Books::new(conversation.store.clone(), listing.log.clone(), term));
        Self { conversation, listing, saver, signal, request: None }
    }

    /// Unless the turn is queued, this also returns what it has found, and its slot.
    async fn admit(
        conversation: Conversation,
        id: Uuid,
        work: &Work,
    ) -> Result<(Self, Option<(Standing, Slot)>), Result<Started, AgentError>> {
        let Conversation { agent, store, caller, key } = &conversation;
        let (listing, signal, term) =
            (agent.live.list(id, Uuid::new_v4().to_string(), caller), store.subscribe(&key.id), store.term());
        match admit(&conversation, &listing, work).await {
            Ok((Admission::Admitted(lease, standing), slot)) => {
                listing.note_admitted(slot.is_none());
                Ok((Self::new(conversation, listing, lease, signal, term), slot.map(|slot| (standing, slot))))
            }
            Ok((Admission::Repeat(turn), _)) => Err(Ok(Started::Repeat(turn))),
            Ok((Admission::Refused(NotAdmitted::Steers(turn)), _)) => Err(Ok(Started::Steers(*turn))),
            Ok((Admission::Refused(NotAdmitted::Refused(error)), _)) => Err(Err(error)),
            Err(refusal) => Err(Err(refusal.into())),
        }
    }

    async fn live(mut self, work: Work, first: Option<(Standing, Slot)>) {
        let (conversation, log) = (self.conversation.clone(), self.listing.log.clone());
        let input = log.memory.charge(work.request().map_or(0, |request| request.input.bytes()));
        // A turn that is not detached ends with its stream, and that with its credential.
        let guard = work.request().filter(|request| request.detach && request.validity.can_lapse()).map(|request| {
            let (validity, stop) = (request.validity.clone(), log.stop.clone());
            AbortOnDropHandle::new(tokio::spawn(async move { (validity.removal_of_caller().await, stop.cancel()) }))
        });
        let (standing, slot) = match first {
            Some(first) => first,
            None => match self.wait_in_queue(&work).await {
                Ok(Some(first)) => first,
                Ok(None) => return self.end_unstarted(None).await,
                Err(AgentError::Refused(Refusal::RunBusy)) => return,
                Err(error) => return self.end_unstarted(Some(error)).await,
            },
        };
        let mut seat = conversation
            .agent
            .seats
            .take(if conversation.key.is_kept() { &conversation.key.id } else { &log.serial })
            .await;
        self.run(&mut seat, work, &standing, slot).await;
        drop((log, input, guard));
        if conversation.key.is_kept() {
            rest(conversation, seat).await;
        } else {
            seat.clear().await;
        }
    }

    /// `None` if the turn is interrupted first. Fails with [`Refusal::RunBusy`] if it is no longer this host's.
    async fn wait_in_queue(&mut self, work: &Work) -> Result<Option<(Standing, Slot)>, AgentError> {
        self.tell_request();
        let (Conversation { agent, store, key, .. }, lease, log) =
            (&self.conversation, &mut self.saver.lease, &self.listing.log);
        loop {
            let term = store.term();
            if agent.draining.is_cancelled() {
                let can_move = work.request().is_some_and(TurnRequest::can_move) && lease.hand_over().await.is_ok();
                return Err(if can_move { Refusal::RunBusy } else { Refusal::Draining }.into());
            }
            match lease.is_first().await {
                _ if log.stop.is_cancelled() => return Ok(None),
                Ok(true) => break,
                Err(Refusal::RunBusy) => return Err(Refusal::RunBusy.into()),
                // When the ledger is back, there is a signal.
                Ok(false) | Err(_) => {}
            }
            tokio::select! {
                () = self.signal.next() => {}
                () = store.until_term_is_not(term) => {}
                () = agent.draining.cancelled() => {}
                () = log.stop.cancelled() => {}
            }
        }
        log.note_progress("", 0);
        let standing = lease.leave_queue(key, self.conversation.policy().budget.is_some()).await?;
        let slot = Plan::new(&self.conversation, work, &standing)?.take_slot(&self.conversation)?;
        Ok(Some((standing, slot)))
    }

    async fn run(mut self, seat: &mut Seat, work: Work, standing: &Standing, slot: Slot) {
        let (conversation, books) = (self.conversation.clone(), self.saver.books.clone());
        let revision = standing.conversation.as_ref().map_or(0, |stored| stored.revision);
        let bytes = work.request().map_or(0, |request| request.charge.get());
        let prepared = conversation
            .agent
            .closing
            .run_until_cancelled(heavy::drive(bytes, self.prepare(seat, &work, standing)))
            .await;
        let (thread, news) = match (prepared.unwrap_or(Err(Refusal::Draining.into())), seat.thread.as_mut()) {
            (Ok(prepared), Some(thread)) => (thread, prepared),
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
            return give_up_thread(&conversation, seat).await;
        };
        (thread.record, thread.file) = (books.record.borrow().clone(), self.saver.file.take());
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
        let (mut is_warm, mut news) = (true, None);
        if !matches!(work, Work::Adopted(..)) {
            let loader = Loader {
                conversation,
                disk: conversation.agent.disk()?,
                settings: &plan.settings,
                request: work.request(),
            };
            is_warm = loader.load(seat, &plan).await?;
        }
        let thread = seat.thread.as_mut().ok_or(AgentError::Unavailable)?;
        thread.revision = None;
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
        let stored = plan.stored.map(|(record, _)| record);
        let has_new_thread =
            conversation.key.is_kept() && stored.as_ref().is_none_or(|stored| stored.thread != thread.record.thread);
        (self.saver.stored, self.saver.file) = (conversation.key.is_kept().then_some(stored), thread.file.take());
        if has_new_thread || !books.is_surely_held() {
            conversation.obey(&self.saver.save(None).await?).await;
        }
        Ok(news)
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
        let calls = Calls {
            books: books.clone(),
            gate: Gate { toolbox: thread.tools.toolbox.clone(), ..audit::gate(&agent.host, caller, log.id) },
            tools: thread.tools.clone(),
            owner: thread.ticket.owner.clone(),
            span: watch.as_parent(),
            approval_time: agent.config.times.approval,
            checker: SchemaChecker::new(agent.host.clone(), caller.clone()).into(),
            sending: Default::default(),
            announced: Default::default(),
        };
        let setup = Setup {
            origin: match work {
                Work::Asked(_) => Origin::Asked,
                Work::Compaction(_) => Origin::Compaction,
                Work::Adopted(..) => Origin::Adopted,
            },
            times: agent.config.times,
            may_rejoin: key.is_kept() && agent.link.is_attached,
            shows_upstream_text: agent.config.shows_upstream_text,
        };
        let turn = Turn::new(
            Instant::now(),
            setup,
            thread.record.settings.model.clone().unwrap_or_default(),
            thread.usage_total,
        );
        calls.owner.begin_turn(log.clone(), watch.as_parent(), thread.tools.for_scripts());
        let (context, schema) = (
            context::for_model(conversation, thread, news),
            work.request().and_then(|request| request.output_schema.clone()),
        );

        let mut driver = Driver::new(conversation, thread, &calls, turn);
        match work {
            Work::Asked(request) => heavy::drive(request.input.bytes(), driver.start(&request, context)).await,
            Work::Compaction(_) => driver.compact().await,
            Work::Adopted(started, ..) => driver.receive(started),
        }
        if let Some((reply, reader)) = self.request.take() {
            _ = reply.send(Ok(Started::Own(reader)));
        }
        driver.restore_goal().await;
        let (done, unsaved) = (CancellationToken::new(), CancellationToken::new());
        let (mut result, _) =
            tokio::join!(async { (driver.run(&mut self.listing.steers, &unsaved).await, done.cancel()).0 }, async {
                self.saver.keep_saving(&done).await.inspect_err(|_| unsaved.cancel())
            },);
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

    fn tell_request(&mut self) {
        if let Some((reply, reader)) = self.request.take() {
            _ = reply.send(Ok(Started::Own(reader)));
        }
    }

    /// Without an error, the turn was interrupted.
    async fn end_unstarted(mut self, error: Option<AgentError>) {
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
            let events = if result.is_in_doubt() { self.listing.log.events() } else { Vec::new() };
            let ending = Ending::new(result, events.iter().map(|event| &**event));
            let had_thread = self.saver.stored.is_some();
            let end = End {
                ending: heavy::run(ending.result.text.len(), || record::encode(&ending)),
                has_begun,
                frees_request,
                had_thread,
            };
            match self.saver.save(Some(end)).await {
                Ok(_) => return Ok(ending.result),
                Err(AgentError::History(problem)) if self.saver.file.take().is_some() => {
                    let error =
                        TurnError::unknown(ErrorKind::LinkLost, format!("Codex's file of the history {problem}"));
                    result = TurnResult { status: Status::Failed(error), ..ending.result };
                }
                Err(error) => {
                    let cause = if let AgentError::Refused(Refusal::RunBusy) = error {
                        "its lease had lapsed".into()
                    } else {
                        error.to_string()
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
        let outcome =
            audit::note_ending(&audit::gate(&agent.host, caller, log.id), &key.id, log.accepted.elapsed(), &result);
        log.append(Event::Result(result));
        outcome
    }
}
