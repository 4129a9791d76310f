//! Where a conversation stands, as plain state with no I/O and no clock.
//!
//! Its task does the slow steps and reports each with a `handle_*` method. After each, the task drains the running
//! turn's outputs, and looks at [`Conversation::poll_timeout`] and [`Conversation::is_at_rest`].

use std::{
    mem::replace,
    time::{Duration, Instant},
};

use serde_json::value::RawValue;

use super::thread::Thread;
use crate::{
    agent::{
        codex::{Params, Usage},
        turn::{Setup, Turn, refuse_without_turn},
    },
    app_server::Responder,
    plumbing::recent::Recent,
};

/// `S` is a subscription to the thread's events. `W` is whatever waits for a running turn.
pub struct Conversation<S, W> {
    phase: Phase<S, W>,
    idle_time: Duration,
    last_used: Instant,
    /// Codex's ids of the turns that have ended here.
    past_turns: Recent<String>,
    /// All the tokens that the thread has used, if that is known.
    usage_total: Option<Usage>,
}

enum Phase<S, W> {
    /// No thread has been found or made yet. Goes to `Stored` or `Idle`.
    Unknown,
    /// Codex has the thread, but this host is not subscribed to it. Goes to `Idle` or `Unknown`.
    Stored(Thread),
    /// Goes to `Running`, `Stored` or `Unknown`.
    Idle(Thread, S),
    /// Goes to `Idle`, or to `Rejoining` if the link breaks.
    Running(Thread, S, Box<Active<W>>),
    /// The link broke during a turn. Goes back to `Running`, or to `Stored` when the turn ends.
    Rejoining(Thread, Box<Active<W>>),
}

pub struct Active<W> {
    pub turn: Turn,
    pub waiters: W,
}

/// What a conversation has in its present phase.
pub struct Parts<'a, S, W> {
    pub thread: Option<&'a mut Thread>,
    pub subscription: Option<&'a mut S>,
    pub active: Option<&'a mut Active<W>>,
}

impl<S, W> Conversation<S, W> {
    pub fn new(now: Instant, idle_time: Duration) -> Self {
        Self { phase: Phase::Unknown, idle_time, last_used: now, past_turns: Recent::default(), usage_total: None }
    }

    pub fn parts(&mut self) -> Parts<'_, S, W> {
        let (thread, subscription, active) = match &mut self.phase {
            Phase::Unknown => (None, None, None),
            Phase::Stored(thread) => (Some(thread), None, None),
            Phase::Idle(thread, subscription) => (Some(thread), Some(subscription), None),
            Phase::Running(thread, subscription, active) => (Some(thread), Some(subscription), Some(&mut **active)),
            Phase::Rejoining(thread, active) => (Some(thread), None, Some(&mut **active)),
        };
        Parts { thread, subscription, active }
    }

    pub fn is_busy(&self) -> bool {
        matches!(self.phase, Phase::Running(..) | Phase::Rejoining(..))
    }

    pub fn is_rejoining(&self) -> bool {
        matches!(self.phase, Phase::Rejoining(..))
    }

    /// Whether the conversation holds nothing in Codex, so that its task may end.
    pub fn is_at_rest(&self) -> bool {
        matches!(self.phase, Phase::Unknown | Phase::Stored(_))
    }

    pub fn idle_since(&self) -> Option<Instant> {
        (!self.is_busy()).then_some(self.last_used)
    }

    /// The running turn's next deadline or, without a turn, the time to unload the thread.
    pub fn poll_timeout(&self) -> Option<Instant> {
        match &self.phase {
            Phase::Running(.., active) | Phase::Rejoining(_, active) => active.turn.poll_timeout(),
            _ => self.last_used.checked_add(self.idle_time),
        }
    }

    pub fn handle_found(&mut self, thread: Thread) {
        self.change(|phase| if let Phase::Unknown = phase { Phase::Stored(thread) } else { phase });
    }

    pub fn handle_created(&mut self, now: Instant, thread: Thread, subscription: S) {
        self.handle_found(thread);
        self.handle_subscribed(now, subscription);
        self.usage_total = Some(Usage::default());
    }

    pub fn handle_subscribed(&mut self, now: Instant, subscription: S) {
        self.last_used = now;
        self.change(|phase| match phase {
            Phase::Stored(thread) => Phase::Idle(thread, subscription),
            Phase::Rejoining(thread, active) => Phase::Running(thread, subscription, active),
            other => other,
        });
    }

    /// The subscription has ended, because it was given up or the link broke.
    pub fn handle_unsubscribed(&mut self, now: Instant) {
        self.change(|phase| match phase {
            Phase::Idle(thread, _) => Phase::Stored(thread),
            Phase::Running(thread, _, mut active) => {
                active.turn.handle_link_lost(now);
                Phase::Rejoining(thread, active)
            }
            other => other,
        });
    }

    /// Lets go of the thread, unless a turn is running. The next request looks it up again.
    pub fn forget_thread(&mut self, now: Instant) {
        if !self.is_busy() {
            (self.phase, self.last_used) = (Phase::Unknown, now);
        }
    }

    /// Whether this message is the start of a turn that Codex began by itself.
    pub fn is_unasked_turn(&self, method: &str, params: &Params) -> bool {
        !self.is_busy() && method == "turn/started" && !self.past_turns.contains(params.turn_id())
    }

    /// A message with a responder is a request, and always gets its reply.
    pub fn handle_message(
        &mut self,
        now: Instant,
        method: &str,
        params: Params,
        raw: &RawValue,
        responder: Option<Responder>,
    ) {
        let is_stale = self.past_turns.contains(params.turn_id());
        match (self.parts().active, responder) {
            (Some(active), Some(responder)) => active.turn.handle_request(now, method, params, raw, responder),
            (Some(active), None) => active.turn.handle_notification(now, method, params, is_stale),
            (None, Some(responder)) => refuse_without_turn(method, responder),
            (None, None) => self.usage_total = params.token_usage.map(|usage| usage.total).or(self.usage_total),
        }
    }

    /// Only an idle, loaded conversation can begin a turn. Otherwise this does nothing, and returns `None`.
    pub fn begin_turn(&mut self, now: Instant, setup: Setup, waiters: impl FnOnce() -> W) -> Option<&mut Active<W>> {
        matches!(self.phase, Phase::Idle(..)).then_some(())?;
        let usage_before = self.usage_total;
        self.change(|phase| match phase {
            Phase::Idle(thread, subscription) => {
                let model = thread.settings.model.clone().unwrap_or_default();
                let turn = Turn::new(now, setup, model, usage_before);
                Phase::Running(thread, subscription, Box::new(Active { turn, waiters: waiters() }))
            }
            other => other,
        });
        self.parts().active
    }

    /// Lets go of the turn if it has settled, and returns what waited for it.
    pub fn end_turn(&mut self, now: Instant) -> Option<W> {
        let ended;
        (self.phase, ended) = match replace(&mut self.phase, Phase::Unknown) {
            Phase::Running(thread, subscription, active) if active.turn.is_settled() => {
                (Phase::Idle(thread, subscription), Some(active))
            }
            Phase::Rejoining(thread, active) if active.turn.is_settled() => (Phase::Stored(thread), Some(active)),
            other => (other, None),
        };
        let Active { turn, waiters } = *ended?;
        turn.codex_id().inspect(|&id| self.past_turns.insert(id.into()));
        (self.usage_total, self.last_used) = (turn.usage_total(), now);
        Some(waiters)
    }

    fn change(&mut self, next: impl FnOnce(Phase<S, W>) -> Phase<S, W>) {
        self.phase = next(replace(&mut self.phase, Phase::Unknown));
    }
}
