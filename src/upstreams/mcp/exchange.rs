//! The open requests of one connection, and what becomes of each message from the server.

use std::collections::BTreeMap;

use cellhost_frames::text::abridge;
use cellhost_sandbox::Allowance;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot, watch};
use uuid::Uuid;

use super::message::{Fault, Message, number};
use crate::upstreams::upstream::UpstreamEvent;

const METHOD_NOT_FOUND: i64 = -32601;
const NAMELESS: &str = "a reply has no id that the host knows";
const WAITING_QUESTIONS: usize = 8;
const PROGRESS_BYTES: usize = 4096;

/// The person behind a call, and the call's invocation id.
pub type User = (mpsc::Sender<UpstreamEvent>, Uuid);

struct Open {
    reply: oneshot::Sender<Result<String, Fault>>,
    questions: mpsc::Sender<(Value, Value)>,
    user: Option<User>,
    payer: Allowance,
    /// It has been written to a stdio server, so a reply without an id may be its own.
    is_on_the_pipe: bool,
}

pub struct Awaited {
    pub id: u64,
    pub reply: oneshot::Receiver<Result<String, Fault>>,
    /// The id and the parameters of each question that the server asks meanwhile.
    pub questions: mpsc::Receiver<(Value, Value)>,
}

#[derive(Default)]
struct State {
    last_id: u64,
    /// A late reply to one of these, or a second reply to the latest request that had one, is nobody's.
    abandoned: crate::plumbing::recent::Recent<u64>,
    last_answered: u64,
    open: BTreeMap<u64, Open>,
    /// Some servers answer a notification, and such an answer has no id either.
    has_just_notified: bool,
    is_closed: bool,
    has_received: bool,
}

#[derive(Default)]
pub struct Exchange {
    state: Mutex<State>,
    /// Counts the times when the list of tools may have changed.
    pub changes: watch::Sender<u64>,
}

impl Exchange {
    pub fn open(&self, user: Option<User>, payer: Allowance) -> Result<Awaited, Fault> {
        let ((replier, reply), (asker, questions)) = (oneshot::channel(), mpsc::channel(WAITING_QUESTIONS));
        let mut state = self.state.lock();
        if state.is_closed {
            return Err(Fault::ConnectionGone);
        }
        state.last_id += 1;
        let id = state.last_id;
        state.open.insert(id, Open { reply: replier, questions: asker, user, payer, is_on_the_pipe: false });
        Ok(Awaited { id, reply, questions })
    }

    /// Says whether the request was still open.
    pub fn forget(&self, id: u64) -> bool {
        let mut state = self.state.lock();
        let was_open = state.open.remove(&id).is_some();
        if was_open {
            state.abandoned.insert(id);
        }
        was_open
    }

    pub fn note_written(&self, id: u64) {
        if let Some(open) = self.state.lock().open.get_mut(&id) {
            open.is_on_the_pipe = true;
        }
    }

    /// Who pays for a message that does not say yet whose it is. All the calls of a connection have one caller.
    pub fn payer(&self) -> Allowance {
        let state = self.state.lock();
        let mut payers = state.open.values().map(|open| &open.payer);
        payers.find(|payer| payer.limit().is_some()).cloned().unwrap_or_default()
    }

    pub fn has_received(&self) -> bool {
        self.state.lock().has_received
    }

    pub fn note_notification_sent(&self) {
        self.state.lock().has_just_notified = true;
    }

    pub fn note_change(&self) {
        self.changes.send_modify(|count| *count += 1);
    }

    pub fn close(&self, fault: Fault) {
        let mut state = self.state.lock();
        std::mem::take(&mut state.open).into_values().for_each(|open| _ = open.reply.send(Err(fault.clone())));
        state.is_closed = true;
    }

    pub fn is_closed(&self) -> bool {
        self.state.lock().is_closed
    }

    /// `within` is the request in whose HTTP response the message came. Returns what must be sent back at once.
    pub fn receive(&self, message: Message, within: Option<u64>) -> Option<Value> {
        let mut state = self.state.lock();
        state.has_received = true;
        match message {
            Message::Reply { id, outcome } => state.settle(within.or(id), outcome),
            Message::Notification { method, .. } if method == "notifications/tools/list_changed" => self.note_change(),
            Message::Notification { method, params } if method == "notifications/progress" => {
                let (user, invocation) =
                    state.open.get(&number(&params["progressToken"].to_string())?)?.user.as_ref()?;
                // Progress that the user is too slow for is out of date anyway.
                _ = user
                    .try_send(UpstreamEvent::Progress { invocation: *invocation, text: describe_progress(&params) });
            }
            Message::Notification { .. } => {}
            Message::Request { id, method, .. } if method == "ping" => {
                return Some(json!({ "jsonrpc": "2.0", "id": id, "result": {} }));
            }
            Message::Request { id, method, params } if method == "elicitation/create" => {
                let is_passed_on =
                    state.asked(within).is_some_and(|open| open.questions.try_send((id.clone(), params)).is_ok());
                return (!is_passed_on).then(|| refusal(&id, "there is no user to ask"));
            }
            Message::Request { id, .. } => return Some(refusal(&id, "cellhost does not offer this method")),
        }
        None
    }
}

impl State {
    fn settle(&mut self, id: Option<u64>, outcome: Result<String, Fault>) {
        let is_known = |id: &u64| {
            self.open.contains_key(id) || self.abandoned.contains(id) || (*id == self.last_answered && *id > 0)
        };
        match (id.filter(is_known), outcome) {
            (Some(id), outcome) => {
                self.has_just_notified = false;
                self.last_answered = id;
                if let Some(open) = self.open.remove(&id) {
                    _ = open.reply.send(outcome);
                }
            }
            (None, Err(fault @ (Fault::Damaged(_) | Fault::TooLarge(_)))) => self.fail_written(fault),
            (None, _) if std::mem::take(&mut self.has_just_notified) => {}
            (None, Err(Fault::Error { code: Some(METHOD_NOT_FOUND), .. })) => {}
            (None, Err(fault)) => self.fail_written(fault),
            (None, Ok(_)) => self.fail_written(Fault::Damaged(NAMELESS)),
        }
    }

    /// Fails every request that a reply without an id may belong to.
    fn fail_written(&mut self, fault: Fault) {
        let failed: Vec<_> = self.open.extract_if(.., |_, open| open.is_on_the_pipe).collect();
        let fault = match fault {
            // Of several calls, all but one may yet succeed.
            Fault::Error { .. } if failed.len() > 1 => Fault::Damaged(NAMELESS),
            fault => fault,
        };
        for (id, open) in failed {
            self.abandoned.insert(id);
            _ = open.reply.send(Err(fault.clone()));
        }
    }

    /// The call that a question belongs to. On stdio a question does not say, so it must not be in doubt whom to ask.
    fn asked(&self, within: Option<u64>) -> Option<&Open> {
        let mut calls =
            self.open.iter().filter(|(id, open)| open.user.is_some() && within.is_none_or(|within| within == **id));
        let (_, newest) = calls.next_back()?;
        let (user, _) = newest.user.as_ref()?;
        calls.all(|(_, open)| open.user.as_ref().is_some_and(|(other, _)| other.same_channel(user))).then_some(newest)
    }
}

pub fn refusal(id: &Value, message: &str) -> Value {
    json!({ "jsonrpc": "2.0", "id": id, "error": { "code": METHOD_NOT_FOUND, "message": message } })
}

fn describe_progress(params: &Value) -> String {
    let amount = match (params["progress"].as_f64(), params["total"].as_f64()) {
        (Some(done), Some(total)) => Some(format!("{done} of {total}")),
        (done, _) => done.map(|done| done.to_string()),
    };
    match (params["message"].as_str(), amount) {
        (Some(message), Some(amount)) => abridge(format!("{message} ({amount})"), PROGRESS_BYTES, "…"),
        (message, amount) => abridge(message.map(Into::into).or(amount).unwrap_or_default(), PROGRESS_BYTES, "…"),
    }
}
