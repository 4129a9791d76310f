//! Joins the plain state of a turn to Codex, its callers and the clock.
//!
//! It does one slow step at a time, such as `turn/start`. Meanwhile the thread's events wait in their queue. So each is
//! handled in order, and only once Codex has named the turn.

use std::{
    collections::HashMap,
    time::{Duration, Instant, SystemTime},
};

use futures_util::{
    FutureExt, StreamExt,
    future::{AbortHandle, Abortable, BoxFuture, abortable},
    stream::FuturesUnordered,
};
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::{sync::mpsc, task::JoinSet};
use tokio_util::sync::CancellationToken;
use tracing::warn;
use uuid::Uuid;

use super::{audit, calls::Calls, consents::Consents, steers::Steers};
use crate::{
    agent::{
        codex::{Begun, Params, TurnInfo},
        conversation::Conversation,
        error::{AgentError, TurnError},
        events::{Event, TurnResult},
        live::Steer,
        output_schema::OutputSchema,
        policy::{Feature, SandboxMode},
        request::TurnRequest,
        thread::{LoadedThread, history, resume},
        thread_config::load_params,
        turn::{Output, Turn},
    },
    app_server::{Incoming, RpcError},
    plumbing::{clock::sleep_until, heavy},
};

pub struct Driver<'a> {
    conversation: &'a Conversation,
    thread: &'a mut LoadedThread,
    calls: &'a Calls,
    turn: Turn,
    /// Each gives the id of one of Codex's requests, and the reply to it.
    answers: FuturesUnordered<Abortable<BoxFuture<'a, (Uuid, String)>>>,
    open: HashMap<Uuid, AbortHandle>,
    consents: Consents,
    steers: Steers,
    /// Each gives the id of its steer if Codex has refused it.
    steer_requests: JoinSet<Option<Uuid>>,
    is_linked: bool,
    /// Codex has refused the turn, or never got it.
    pub was_refused: bool,
}

impl<'a> Driver<'a> {
    pub fn new(conversation: &'a Conversation, thread: &'a mut LoadedThread, calls: &'a Calls, turn: Turn) -> Self {
        let (answers, open, consents, steers, steer_requests) = Default::default();
        Self {
            conversation,
            thread,
            calls,
            turn,
            answers,
            open,
            consents,
            steers,
            steer_requests,
            is_linked: true,
            was_refused: false,
        }
    }

    pub async fn start(&mut self, request: &TurnRequest, context: Value) {
        let (settings, trace) = (&self.thread.record.settings, self.thread.ticket.traceparent());
        let params = json!({
            "additionalContext": context,
            "threadId": self.thread.record.thread.id,
            "clientUserMessageId": self.calls.books.log.id,
            "input": request.input.0,
            "model": settings.model,
            "effort": settings.effort,
            "summary": request.wants_summaries.then_some("auto"),
            "cwd": settings.cwd.as_ref().map(|cwd| cwd.to_string_lossy()),
            "outputSchema": request.output_schema.as_ref().map(OutputSchema::json),
        });
        let mut begun = self.thread.codex().request_in_trace::<Begun>("turn/start", &params, Some(&trace)).await;
        // Somebody else has unloaded the thread.
        if begun.as_ref().is_err_and(|error| error.says("thread not found")) && self.subscribe().await.is_ok() {
            begun = self.thread.codex().request_in_trace("turn/start", &params, Some(&trace)).await;
        }
        self.handle_start(begun.map(|begun| begun.turn));
    }

    pub async fn compact(&mut self) {
        // Codex's reply has no turn id. The next turn that starts is taken to be this compaction.
        let begun = self.thread.call("thread/compact/start", json!({})).await;
        self.handle_start(begun.map(|()| TurnInfo::default()));
    }

    fn handle_start(&mut self, begun: Result<TurnInfo, RpcError>) {
        self.was_refused = matches!(begun, Err(RpcError::Rejected(_) | RpcError::NotSent(_)));
        let shows_text = self.conversation.agent.config.shows_upstream_text;
        self.turn.handle_start_reply(Instant::now(), begun.map_err(|error| TurnError::of_start(&error, shows_text)));
    }

    /// Call this during a turn. On an idle thread, Codex would begin a turn for the goal at once.
    pub async fn restore_goal(&mut self) {
        let is_due = !self.was_refused && std::mem::take(&mut self.thread.lacks_goal);
        let record = &self.thread.record;
        let goal = record.goal.as_ref().filter(|_| is_due && record.settings.features.contains(&Feature::Goals));
        if let Some(params) = goal.and_then(|goal| goal.what_is_left())
            && let Err(error) = self.thread.call("thread/goal/set", params).await
        {
            warn!("cannot give a conversation its goal back: {error}");
        }
    }

    /// `unsaved` is cancelled if the turn can no longer be saved.
    pub async fn run(&mut self, steers: &mut mpsc::Receiver<Steer>, unsaved: &CancellationToken) -> TurnResult {
        let (agent, books) = (&self.conversation.agent, &self.calls.books);
        let mut term = books.store.term();
        loop {
            if let Some(result) = self.flush().await {
                self.answers.clear();
                self.turn.codex_id().inspect(|&id| self.thread.past_turns.insert(id.into()));
                self.thread.usage_total = self.turn.usage_total();
                return result;
            }
            // Codex's events come before the timeouts, so that those act on the turn's present state.
            tokio::select! {
                biased;
                () = unsaved.cancelled() => self.give_up("the turn could not be saved"),
                () = books.log.stop.cancelled(), if !self.turn.is_stopping() => self.turn.interrupt(Instant::now()),
                () = agent.closing.cancelled() => self.give_up("the host shut down before the turn ended"),
                () = books.store.until_term_is_not(term) => {
                    term = books.store.term();
                    books.log.save_within(Duration::ZERO);
                    if term.is_none() && self.acts_unasked() {
                        self.give_up("the host could not renew its lease");
                    }
                }
                incoming = self.thread.subscription.events.next(), if self.is_linked => match incoming {
                    Some(incoming) => self.receive(incoming),
                    None => {
                        self.is_linked = false;
                        self.turn.handle_link_lost(Instant::now());
                    }
                },
                Some(answered) = self.answers.next() => {
                    if let Ok((id, reply)) = answered {
                        self.open.remove(&id);
                        heavy::run(reply.len(), || self.turn.reply(Instant::now(), id, reply));
                    }
                }
                Some(steer) = steers.recv() => {
                    if let Some((id, input)) = self.steers.accept(&self.conversation.key, books, steer).await {
                        self.turn.steer(id, input);
                    }
                }
                Some(sent) = self.steer_requests.join_next() => {
                    sent.into_iter().flatten().for_each(|refused| self.turn.handle_steer_refused(refused));
                }
                () = sleep_until(self.turn.poll_timeout()) => self.turn.handle_timeout(Instant::now()),
                () = agent.link.until_up(), if !self.is_linked => self.rejoin().await,
            }
        }
    }

    pub fn receive(&mut self, Incoming { method, params: raw, responder }: Incoming) {
        let (now, books) = (Instant::now(), &self.calls.books);
        let Ok(mut params) = serde_json::from_str::<Params>(raw.get()) else {
            return warn!(method, "ignoring a message from Codex that repeats a field");
        };
        // A turn whose last answer used up the budget still completes.
        let spent = books.account.lock().as_ref().and_then(|account| account.check(SystemTime::now()).err());
        if let Some(spent) = spent.filter(|_| method != "turn/completed") {
            self.turn.cut_short(now, TurnError::of_refusal(&spent, false));
        }
        if method.starts_with("thread/goal/") {
            books.record.send_modify(|record| record.goal = params.goal.take());
        }
        let (may_count, is_stale) = (
            params.token_usage.is_some() || params.to_model.is_some(),
            self.thread.past_turns.contains(params.turn_id()),
        );
        match responder {
            Some(responder) => self.turn.handle_request(now, &method, params, &raw, responder),
            None => self.turn.handle_notification(now, &method, params, is_stale),
        }
        if may_count {
            let tokens = self.turn.usage().total_tokens;
            books.log.note_progress(self.turn.model(), tokens);
            if books.account.lock().as_mut().is_some_and(|account| account.note_use(tokens)) {
                books.log.save_within(Duration::ZERO);
            }
        }
    }

    fn give_up(&mut self, why: &str) {
        self.turn.interrupt(Instant::now());
        self.turn.abort(why);
    }

    /// Whether Codex has tools of its own that change things, and so could go on beside the conversation's next turn.
    fn acts_unasked(&self) -> bool {
        self.thread.record.settings.sandbox != SandboxMode::ReadOnly || self.conversation.policy().codex_mcp
    }

    /// Carries out what the turn wants. Returns its result, if it has ended.
    async fn flush(&mut self) -> Option<TurnResult> {
        let (mut steered, mut ending) = (Vec::new(), None);
        while let Some(output) = self.turn.poll_output() {
            let (codex, thread) = (self.thread.codex(), &self.thread.record.thread.id);
            match output {
                Output::Event(Event::Result(result)) => ending = Some(result),
                Output::Event(event) => self.publish(event),
                Output::Interrupt(turn) => {
                    // "No active turn" only means that the turn ended first, so the reply does not matter.
                    let params = json!({ "threadId": thread, "turnId": turn });
                    tokio::spawn(async move { codex.request::<IgnoredAny>("turn/interrupt", params).await.is_ok() });
                }
                Output::Steer { turn, id, input } => {
                    let params = json!({ "threadId": thread, "expectedTurnId": turn, "clientUserMessageId": id, "input": input.0 });
                    self.steer_requests.spawn(async move {
                        let reply = codex.request::<IgnoredAny>("turn/steer", params).await;
                        matches!(reply, Err(RpcError::Rejected(_) | RpcError::NotSent(_))).then_some(id)
                    });
                }
                Output::Steered { id, delivered } => steered.push((id, delivered)),
            }
        }
        for (id, is_delivered) in steered {
            let is_in_doubt = ending.as_ref().is_some_and(TurnResult::is_in_doubt);
            self.steers.settle(&self.calls.books, id, is_delivered, is_in_doubt).await;
        }
        ending
    }

    /// Passes one of the turn's events on to its readers, unless the host deals with it itself.
    fn publish(&mut self, event: Event) {
        let calls = self.calls;
        match event {
            Event::ToolCall { id, item, name, namespace, input, .. } => {
                self.answer(id, calls.call(id, item, (namespace, name), input))
            }
            Event::Approval { id, kind, ref item, ref json, .. } => {
                let (consents, item) = (self.consents.needed(kind, item, json), item.clone());
                self.answer(id, async move { calls.approve(id, &item, event, &consents).await });
            }
            Event::Withdrawn(id) => self.open.remove(&id).into_iter().for_each(|answer| answer.abort()),
            Event::Item { ref id, ref kind, completed, ref json } => {
                if kind == "fileChange" {
                    self.consents.note_patch(id, completed, json);
                }
                if completed {
                    audit::note_item(&calls.gate, id, kind, json);
                }
                // A turn that is lost should leave its prompt behind, and each command that it has begun.
                let is_urgent = if completed { kind == "userMessage" } else { audit::OWN_TOOLS.contains(&&**kind) };
                calls.books.log.append(event);
                if is_urgent {
                    calls.books.log.save_within(Duration::ZERO);
                }
            }
            _ => calls.books.log.append(event),
        }
    }

    /// The work takes its first step at once, so that its question keeps its place among the events.
    fn answer(&mut self, id: Uuid, work: impl Future<Output = String> + Send + 'a) {
        let mut work = work.map(move |reply| (id, reply)).boxed();
        if let Some((id, reply)) = (&mut work).now_or_never() {
            return self.turn.reply(Instant::now(), id, reply);
        }
        let (work, handle) = abortable(work);
        self.open.insert(id, handle);
        self.answers.push(work);
    }

    async fn subscribe(&mut self) -> Result<(), AgentError> {
        let (Conversation { agent, caller, .. }, record) = (self.conversation, &self.thread.record);
        let codex = agent.connection()?;
        let params = load_params(&codex, &agent.config, caller, &record.settings).await?;
        self.thread.subscription = resume(&codex, record, params).await?;
        Ok(())
    }

    async fn rejoin(&mut self) {
        let found = async {
            self.subscribe().await?;
            let newest = history::newest(&self.thread.codex(), &self.thread.record.thread.id, "full").await?;
            let (codex_id, id) = (self.turn.codex_id(), self.calls.books.log.id);
            Ok(newest.filter(|turn| Some(turn.id()) == codex_id || turn.client_ids().any(|client| client == id)))
        };
        match found.await {
            Ok(Some(info)) if info.is_running() => {
                self.is_linked = true;
                self.turn.handle_rejoined(Instant::now());
            }
            Ok(Some(info)) => self.turn.handle_history(&info),
            // The link broke again, and may yet come back.
            Err(AgentError::Unavailable | AgentError::Rpc(_))
                if self.conversation.agent.link.connection().is_none() => {}
            Ok(None) | Err(_) => self.turn.abort("the link to Codex broke, and the turn was not found afterwards"),
        }
    }
}
