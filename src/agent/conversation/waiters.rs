//! Everything that waits for a running turn: its readers, the requests that steer it, its calls and its span.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Instant, SystemTime},
};

use cellhost_frames::Limit;
use tokio::{sync::oneshot, task::JoinSet};
use uuid::Uuid;

use super::{calls::Calls, consents::Consents, notes::Notes, record, state::Active};
use crate::{
    admission::{Refusal, Slot},
    agent::{
        budget::Account,
        error::{AgentError, TurnError},
        events::Event,
        output_schema::OutputSchema,
        request::Input,
        turn::{Answer, Decision},
        turn_log::TurnLog,
    },
    calls::Gate,
    telemetry::Watch,
};

const WAITING_STEERS: usize = 64;

pub type Reply<T> = oneshot::Sender<Result<T, AgentError>>;

pub struct Waiters {
    pub log: Arc<TurnLog>,
    /// The requests that wait to hear whether their input was delivered.
    pub steers: HashMap<Uuid, Vec<Reply<bool>>>,
    /// Each task returns the id of its steer request if Codex refused it. The tasks end with the turn.
    pub steer_requests: JoinSet<Option<Uuid>>,
    /// The ids of the requests that steered the turn. The log is also found under these.
    pub aliases: Vec<Uuid>,
    pub output_schema: Option<OutputSchema>,
    pub gate: Arc<Gate>,
    pub calls: Calls,
    pub consents: Consents,
    /// Set if the caller has a token budget.
    pub account: Option<Arc<Account>>,
    /// The tokens that have been put on that account.
    pub spent: u64,
    pub watch: Watch,
    pub slot: Slot,
}

impl Active<Waiters> {
    /// Passes one of the turn's events on to its readers, unless the host deals with it itself.
    pub fn publish(&mut self, event: Event, notes: &Notes) {
        let Waiters { log, gate, calls, consents, .. } = &mut self.waiters;
        match event {
            Event::ToolCall { id, item, name, namespace, input, .. } => {
                return calls.accept(id, item, (namespace, name), input, notes);
            }
            Event::Approval { id, kind, ref item, ref json, .. } => {
                if notes.has_approved(consents.ask(id, kind, item, json)) {
                    consents.close(id);
                    record::note_decision(gate, id, Some(item), "approved");
                    return self.turn.decide(Instant::now(), id, Decision::Once);
                }
                record::note_decision(gate, id, Some(item), "asked");
            }
            Event::Withdrawn(id) if consents.close(id).is_none() && !calls.withdraw(id) => return,
            Event::Item { ref id, ref kind, completed, ref json } => {
                if kind == "fileChange" {
                    consents.note_patch(id, completed, json);
                }
                if completed {
                    record::note_item(gate, id, kind, json);
                }
            }
            _ => {}
        }
        log.append(event);
    }

    /// Takes the caller's answer.
    pub fn answer(&mut self, question: Uuid, answer: Answer, notes: &mut Notes) {
        let Waiters { log, gate, calls, consents, .. } = &mut self.waiters;
        log.mark_answered(question);
        match answer {
            Answer::Tool(result) => calls.answer(question, result),
            Answer::Approval(decision) => {
                // If it is not one of Codex's own requests, Codex waits for a tool's answer and not for the decision.
                let Some(needed) = consents.close(question) else { return calls.decide(question, decision, notes) };
                record::note_decision(
                    gate,
                    question,
                    None,
                    if decision == Decision::Decline { "declined" } else { "approved" },
                );
                if decision == Decision::RestOfConversation {
                    notes.approve(needed);
                }
                self.turn.decide(Instant::now(), question, decision);
            }
        }
    }

    /// Call this at each sign that the turn goes on. A turn whose last answer used up the budget then still completes.
    pub fn enforce_budget(&mut self, now: Instant) {
        if let Some(Err(spent)) = self.waiters.account.as_ref().map(|account| account.check(SystemTime::now())) {
            self.turn.cut_short(now, TurnError::of_refusal(&spent, false));
        }
    }

    pub fn count_tokens(&mut self) {
        let (tokens, Waiters { log, account, spent, .. }) = (self.turn.usage().total_tokens, &mut self.waiters);
        log.note_progress(self.turn.model(), tokens);
        account.as_ref().inspect(|account| account.spend(SystemTime::now(), tokens.saturating_sub(*spent)));
        *spent = tokens.max(*spent);
    }

    pub fn steer(&mut self, id: Uuid, input: Input, reply: Reply<bool>) {
        let steers = &mut self.waiters.steers;
        if steers.values().map(Vec::len).sum::<usize>() >= WAITING_STEERS {
            _ = reply.send(Err(Refusal::Exhausted(Limit::WaitingSteers(WAITING_STEERS)).into()));
            return;
        }
        if !steers.contains_key(&id) {
            self.turn.steer(id, input);
        }
        steers.entry(id).or_default().push(reply);
    }
}

pub async fn refused_steer(requests: &mut JoinSet<Option<Uuid>>) -> Option<Uuid> {
    loop {
        if let Ok(Some(id)) = requests.join_next().await? {
            return Some(id);
        }
    }
}
