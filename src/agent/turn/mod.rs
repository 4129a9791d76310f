//! The life of one turn, as plain state: an asked-for turn, a compaction or one that Codex began itself.
//!
//! Inputs are `handle_*`, [`Turn::interrupt`], [`Turn::steer`] and [`Turn::reply`]. After each, drain
//! [`Turn::poll_output`] and look at [`Turn::poll_timeout`].

mod messages;
mod questions;
#[cfg(test)]
mod tests;

use std::{collections::VecDeque, time::Instant};

use uuid::Uuid;

use self::questions::Questions;
use super::{
    codex::TurnInfo,
    error::{ErrorKind, TurnError},
    events::{Event, Status, TurnResult},
    policy::Times,
    request::Input,
};
use crate::app_server::Usage;

pub use self::{
    messages::refuse_without_turn,
    questions::{Answer, Decision, reply_with},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Asked,
    Compaction,
    Adopted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// Goes to `Interrupting` or `Settled`.
    Running,
    /// Goes to `Interrupting` or `Settled`. A compaction cannot be steered.
    Compacting,
    /// Goes to `Settled`, by force if need be.
    Interrupting {
        give_up_at: Instant,
        sent: bool,
    },
    Settled,
}

#[derive(Debug)]
pub enum Output {
    Event(Event),
    /// Send `turn/interrupt` for this id of Codex's.
    Interrupt(String),
    /// Send `turn/steer`, and call [`Turn::handle_steer_refused`] if Codex refuses it.
    Steer {
        turn: String,
        id: Uuid,
        input: Input,
    },
    Steered {
        id: Uuid,
        delivered: bool,
    },
}

pub struct Setup {
    pub origin: Origin,
    pub times: Times,
    pub may_rejoin: bool,
    pub shows_upstream_text: bool,
}

pub struct Turn {
    setup: Setup,
    model: String,
    /// The thread's total token usage, if it is known.
    usage_total: Option<Usage>,
    phase: Phase,
    /// Codex's id. A compaction has none until it starts.
    id: Option<String>,
    /// The error that Codex has reported without a retry. The turn's ending follows it.
    cause: Option<TurnError>,
    /// When the turn last made progress. A retry does not count, because Codex can retry for ever.
    last_heard: Instant,
    is_retrying: bool,
    /// While the link is down: when to stop waiting for it.
    rejoin_by: Option<Instant>,
    text: Option<String>,
    /// `None` until Codex has reported tokens for this turn.
    usage: Option<Usage>,
    /// Why the host itself interrupted the turn, if it did.
    cut_short_by: Option<TurnError>,
    questions: Questions,
    steer_in_flight: Option<Uuid>,
    steers_waiting: VecDeque<(Uuid, Input)>,
    outputs: VecDeque<Output>,
}

impl Turn {
    pub fn new(now: Instant, setup: Setup, model: String, usage_total: Option<Usage>) -> Self {
        Self {
            phase: if setup.origin == Origin::Compaction { Phase::Compacting } else { Phase::Running },
            questions: Questions::new(setup.may_rejoin),
            setup,
            model,
            usage_total,
            id: None,
            cause: None,
            last_heard: now,
            is_retrying: false,
            rejoin_by: None,
            text: None,
            usage: None,
            cut_short_by: None,
            steer_in_flight: None,
            steers_waiting: VecDeque::new(),
            outputs: VecDeque::new(),
        }
    }

    pub fn is_settled(&self) -> bool {
        self.phase == Phase::Settled
    }

    pub fn is_stopping(&self) -> bool {
        matches!(self.phase, Phase::Interrupting { .. } | Phase::Settled)
    }

    /// The id under which Codex is running this turn.
    pub fn codex_id(&self) -> Option<&str> {
        self.id.as_deref()
    }

    /// The thread's total token usage, as far as this turn has seen.
    pub fn usage_total(&self) -> Option<Usage> {
        self.usage_total
    }

    /// The tokens of this turn so far.
    pub fn usage(&self) -> Usage {
        self.usage.unwrap_or_default()
    }

    pub fn model(&self) -> &str {
        &self.model
    }

    /// Interrupts the turn, which then fails with `error` unless it completes first.
    pub fn cut_short(&mut self, now: Instant, error: TurnError) {
        if !self.is_stopping() {
            self.cut_short_by = Some(error);
            self.interrupt(now);
        }
    }

    /// The reply to `turn/start`.
    pub fn handle_start_reply(&mut self, now: Instant, reply: Result<TurnInfo, TurnError>) {
        self.last_heard = now;
        match reply {
            Err(error) => self.settle(Status::Failed(error)),
            Ok(turn) => {
                self.id = Some(turn.id().into()).filter(|id: &String| !id.is_empty());
                self.send_what_waits_for_the_id();
            }
        }
    }

    pub fn interrupt(&mut self, now: Instant) {
        if !self.is_stopping() {
            self.phase = Phase::Interrupting { give_up_at: now + self.setup.times.interrupt_grace, sent: false };
            self.send_what_waits_for_the_id();
        }
    }

    /// Exactly one [`Output::Steered`] with this id follows.
    pub fn steer(&mut self, id: Uuid, input: Input) {
        if self.phase == Phase::Running {
            self.steers_waiting.push_back((id, input));
            self.send_what_waits_for_the_id();
        } else {
            self.outputs.push_back(Output::Steered { id, delivered: false });
        }
    }

    pub fn handle_steer_refused(&mut self, id: Uuid) {
        self.resolve_steer(id, false);
    }

    /// `reply` is the JSON of the result of Codex's request.
    pub fn reply(&mut self, now: Instant, question: Uuid, reply: String) {
        self.questions.reply(question, reply);
        self.last_heard = now;
    }

    /// The connection broke. Only a stored thread on an attached app-server can be found again.
    pub fn handle_link_lost(&mut self, now: Instant) {
        if self.setup.may_rejoin {
            self.rejoin_by.get_or_insert(now + self.setup.times.rejoin);
            self.questions.expect_replay();
        } else {
            self.abort("the link to Codex broke during the turn");
        }
    }

    /// The thread is loaded again and the turn is still running.
    pub fn handle_rejoined(&mut self, now: Instant) {
        (self.rejoin_by, self.last_heard) = (None, now);
        if let Phase::Interrupting { sent, .. } = &mut self.phase {
            *sent = false;
        }
        self.send_what_waits_for_the_id();
    }

    /// The turn ended while the link was down, and this is what history says of it.
    pub fn handle_history(&mut self, turn: &TurnInfo) {
        let TurnResult { status, text, .. } = TurnResult::from_history(turn, self.setup.shows_upstream_text);
        self.text = Some(text);
        turn.client_ids().for_each(|id| self.resolve_steer(id, true));
        self.settle(status);
    }

    /// Gives the turn up without knowing what became of it.
    pub fn abort(&mut self, why: &str) {
        self.settle(Status::Failed(TurnError::unknown(ErrorKind::LinkLost, why)));
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let give_up_at = match self.phase {
            Phase::Settled => return None,
            Phase::Interrupting { give_up_at, .. } => Some(give_up_at),
            Phase::Running | Phase::Compacting => None,
        };
        [give_up_at, self.rejoin_by, self.stalls_at(), self.questions.next_deadline()].into_iter().flatten().min()
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        let expired = self.questions.expire(now);
        if !expired.is_empty() {
            self.last_heard = now;
            self.withdraw(expired);
        }
        if matches!(self.phase, Phase::Interrupting { give_up_at, .. } if give_up_at <= now) {
            self.settle(Status::Canceled);
        } else if self.rejoin_by.is_some_and(|at| at <= now) {
            self.abort("the link to Codex broke during the turn and did not come back in time");
        } else if self.stalls_at().is_some_and(|at| at <= now) {
            self.interrupt(now);
            let conduct = if self.is_retrying { "did nothing but retry the model's provider" } else { "was silent" };
            let silence = humantime::format_duration(self.setup.times.stall);
            self.settle(Status::Failed(TurnError::unknown(
                ErrorKind::Stalled,
                format!("Codex {conduct} for the stall limit of {silence}"),
            )));
        }
    }

    pub fn poll_output(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    /// When the turn counts as stalled. Silence does not count while Codex is waiting for the caller.
    fn stalls_at(&self) -> Option<Instant> {
        (self.questions.is_empty() && self.rejoin_by.is_none()).then(|| self.last_heard + self.setup.times.stall)
    }

    fn send_what_waits_for_the_id(&mut self) {
        let Some(turn) = self.codex_id().map(str::to_owned) else { return };
        match &mut self.phase {
            Phase::Interrupting { sent: sent @ false, .. } => {
                *sent = true;
                self.outputs.push_back(Output::Interrupt(turn));
            }
            Phase::Running if self.steer_in_flight.is_none() => {
                if let Some((id, input)) = self.steers_waiting.pop_front() {
                    self.steer_in_flight = Some(id);
                    self.outputs.push_back(Output::Steer { turn, id, input });
                }
            }
            _ => {}
        }
    }

    fn resolve_steer(&mut self, id: Uuid, delivered: bool) {
        if self.steer_in_flight.take_if(|waiting| *waiting == id).is_some() {
            self.outputs.push_back(Output::Steered { id, delivered });
            self.send_what_waits_for_the_id();
        }
    }

    fn emit(&mut self, event: Event) {
        self.outputs.push_back(Output::Event(event));
    }

    fn withdraw(&mut self, questions: Vec<Uuid>) {
        questions.into_iter().for_each(|id| self.emit(Event::Withdrawn(id)));
    }

    fn end(&mut self, turn: &TurnInfo) {
        self.text = turn.final_text().or(self.text.take());
        let status = Status::of(turn, self.cause.take(), self.setup.shows_upstream_text);
        self.settle(status);
    }

    /// The one way in which a turn ends.
    fn settle(&mut self, status: Status) {
        if std::mem::replace(&mut self.phase, Phase::Settled) == Phase::Settled {
            return;
        }
        let dropped = self.questions.drop_all();
        self.withdraw(dropped);
        let steers = self.steer_in_flight.take().into_iter().chain(self.steers_waiting.drain(..).map(|(id, _)| id));
        self.outputs.extend(steers.map(|id| Output::Steered { id, delivered: false }));
        let status = self.cut_short_by.take().filter(|_| status == Status::Canceled).map_or(status, Status::Failed);
        let result = TurnResult {
            text: self.text.take().unwrap_or_default(),
            usage: Some(self.usage()),
            model: self.model.clone(),
            ..TurnResult::bare(status)
        };

        self.emit(Event::Result(result));
    }
}
