//! The tool calls and approvals that Codex is waiting for.

use std::{collections::HashMap, time::Instant};

use cellhost_frames::CallResult;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;

use crate::{agent::tool_results, app_server::Responder, plumbing::recent::Recent};

/// The most open questions. It is more than Codex lets one session's cells have pending.
const MAX_OPEN: usize = 8192;

#[derive(Debug, Serialize, Deserialize)]
pub enum Answer {
    Tool(CallResult),
    Approval(Decision),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Decision {
    Decline,
    Once,
    RestOfConversation,
}

/// Codex's own name for a question: its turn, and its call or item id.
pub type Name = (String, String);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Approval,
    ToolCall,
}

#[derive(Debug)]
struct Question {
    name: Name,
    form: Form,
    responder: Responder,
    deadline: Instant,
}

#[derive(Debug, Default)]
pub struct Questions {
    open: HashMap<Uuid, Question>,
    seen: Recent<Name>,
    /// Answers that may not have reached Codex, which repeats its questions after a rejoin.
    replies: HashMap<Name, String>,
    keeps_replies: bool,
    rejoined: bool,
}

pub enum Asked {
    New(Uuid),
    /// The question needs no further action: its earlier answer was sent again after a rejoin, or it was refused
    /// because too many are open.
    Handled,
    Repeated,
}

impl Questions {
    pub fn new(may_rejoin: bool) -> Self {
        Self { keeps_replies: may_rejoin, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub fn expect_replay(&mut self) {
        self.rejoined = true;
    }

    pub fn ask(&mut self, name: Name, form: Form, responder: Responder, deadline: Instant) -> Asked {
        if self.seen.contains(&name) && self.rejoined {
            match (self.open.values_mut().find(|question| question.name == name), self.replies.get(&name)) {
                (Some(question), _) => question.responder = responder,
                (None, Some(reply)) => responder.reply(reply),
                (None, None) => responder.reply(&refusal(form, "the answer was lost with the connection")),
            }
            return Asked::Handled;
        }
        // One item may need several approvals.
        if self.seen.contains(&name) && form != Form::Approval {
            return Asked::Repeated;
        }
        if self.open.len() >= MAX_OPEN {
            responder.reply(&refusal(form, "the turn has too many unanswered calls"));
            return Asked::Handled;
        }
        let id = Uuid::new_v4();
        self.seen.insert(name.clone());
        self.open.insert(id, Question { name, form, responder, deadline });
        Asked::New(id)
    }

    pub fn reply(&mut self, id: Uuid, reply: String) {
        let Some(Question { name, responder, .. }) = self.open.remove(&id) else { return };
        responder.reply(&reply);
        if self.keeps_replies {
            self.replies.insert(name, reply);
        }
    }

    /// Codex has completed this item, so it has its answer or needs none.
    pub fn item_completed(&mut self, item: &str) -> Vec<Uuid> {
        self.replies.retain(|(_, call), _| call != item);
        self.refuse(|question| question.name.1 == item, "the call was withdrawn")
    }

    pub fn request_resolved(&mut self, request_id: &str) -> Vec<Uuid> {
        self.refuse(|question| question.responder.id() == request_id, "the call was withdrawn")
    }

    pub fn expire(&mut self, now: Instant) -> Vec<Uuid> {
        self.refuse(|question| question.deadline <= now, "the caller did not answer in time")
    }

    pub fn drop_all(&mut self) -> Vec<Uuid> {
        self.refuse(|_| true, "the turn has ended")
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.open.values().map(|question| question.deadline).min()
    }

    fn refuse(&mut self, which: impl Fn(&Question) -> bool, why: &str) -> Vec<Uuid> {
        let refused = self.open.extract_if(|_, question| which(question)).map(|(id, question)| {
            question.responder.reply(&refusal(question.form, why));
            id
        });
        refused.collect()
    }
}

pub fn reply_with(decision: Decision) -> String {
    // Codex would forget a lasting approval when it unloads the thread, so the conversation remembers it.
    json!({ "decision": if decision == Decision::Decline { "decline" } else { "accept" } }).to_string()
}

pub fn refusal(form: Form, why: &str) -> Value {
    match form {
        Form::Approval => json!({ "decision": "decline" }),
        Form::ToolCall => tool_results::failure(why),
    }
}
