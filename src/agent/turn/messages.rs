//! What each of Codex's notifications and requests does to a turn.

use std::time::Instant;

use serde_json::{Value, json, value::RawValue};
use tracing::debug;

use super::{
    Turn,
    questions::{Asked, Form, refusal},
};
use crate::{
    agent::{
        codex::{Item, Params},
        error::{ErrorKind, TurnError},
        events::{ApprovalKind, Event, Status},
    },
    app_server::Responder,
};

impl Turn {
    /// `is_stale` says that the message names a turn which ended before this one.
    pub fn handle_notification(&mut self, now: Instant, method: &str, params: Params, is_stale: bool) {
        if self.is_settled() {
            return;
        }
        let is_ours = self.claims(method, params.turn_id(), is_stale);
        match method {
            "serverRequest/resolved" => {
                let resolved = self.questions.request_resolved(params.request_id.as_deref().map_or("", RawValue::get));
                self.withdraw(resolved);
            }
            // A cell can outlive its turn, so a completed item closes this turn's matching questions whatever turn it
            // names.
            "item/completed" if !is_ours && params.item.is_some() => self.close_questions_of(params.item.as_deref()),
            // Loading a thread repeats its last total, under an old turn's id.
            "thread/tokenUsage/updated" if !is_ours && self.usage.is_none() => {
                self.usage_total = params.token_usage.map(|usage| usage.total).or(self.usage_total);
            }
            "turn/completed" if !is_ours => debug!("ignoring the end of another turn"),
            _ if is_ours => {
                self.is_retrying = method == "error" && params.will_retry == Some(true);
                if !self.is_retrying {
                    self.last_heard = now;
                }
                self.apply(method, params);
            }
            _ => {}
        }
    }

    /// Whether a message with the turn id `named` is about this turn. The turn may learn its id from the message.
    fn claims(&mut self, method: &str, named: &str, is_stale: bool) -> bool {
        if named.is_empty() {
            return method != "turn/completed";
        }
        if self.id.is_none() && !is_stale && method == "turn/started" {
            self.id = Some(named.into());
            self.send_what_waits_for_the_id();
        }
        self.id.as_deref() == Some(named)
    }

    fn apply(&mut self, method: &str, params: Params) {
        match method {
            "item/agentMessage/delta" => {
                self.emit(Event::TextDelta {
                    item: params.item_id.unwrap_or_default(),
                    text: params.delta.unwrap_or_default(),
                });
            }
            "item/reasoning/summaryTextDelta" => {
                let (item, text) = (params.item_id.unwrap_or_default(), params.delta.unwrap_or_default());
                self.emit(Event::ReasoningDelta { item, text });
            }
            "item/started" | "item/completed" => {
                let Some(json) = params.item else { return };
                let (item, completed) = (Item::read(&json), method == "item/completed");
                self.emit(Event::Item {
                    id: item.id.clone(),
                    kind: item.r#type.clone(),
                    completed,
                    json: json.get().into(),
                });
                if completed {
                    self.close_questions_of(Some(&json));
                }
                match (&*item.r#type, item.client_id()) {
                    ("userMessage", Some(id)) => self.resolve_steer(id, true),
                    ("agentMessage", _) if completed => self.text = item.text(),
                    _ => {}
                }
            }
            "thread/tokenUsage/updated" => {
                let Some(usage) = params.token_usage else { return };
                let before = self.usage_total.replace(usage.total).unwrap_or(usage.total.since(usage.last));
                if !usage.only_marks_a_full_window() {
                    self.usage = Some(self.usage().and(usage.total.since(before)));
                }
            }
            "model/rerouted" => {
                let (from, to) = (params.from_model.unwrap_or_default(), params.to_model.unwrap_or_default());
                self.model.clone_from(&to);
                self.emit(Event::Rerouted { from, to });
            }
            "error" => {
                let failure = params.error.unwrap_or_default();
                let error = TurnError::of_upstream(&failure, self.setup.shows_upstream_text);
                if let Some(variable) = failure.missing_variable() {
                    tracing::warn!("a turn failed: Codex needs its provider's key in the variable {variable}");
                }
                if params.will_retry == Some(true) {
                    self.emit(Event::Retrying(error));
                } else {
                    self.cause = Some(error);
                }
            }
            "turn/completed" => self.end(&params.turn.unwrap_or_default()),
            _ => {}
        }
    }

    fn close_questions_of(&mut self, item: Option<&RawValue>) {
        let withdrawn = item.map(|json| self.questions.item_completed(&Item::read(json).id)).unwrap_or_default();
        self.withdraw(withdrawn);
    }

    /// Requests are served by thread, since a cell's calls may carry the id of an earlier turn.
    pub fn handle_request(&mut self, now: Instant, method: &str, params: Params, raw: &RawValue, responder: Responder) {
        let Some(form) = form_of(method).filter(|_| !self.is_settled()) else {
            return refuse_without_turn(method, responder);
        };
        self.last_heard = now;
        let local_name = [&params.call_id, &params.approval_id, &params.item_id].into_iter().flatten().next();
        let name = (params.turn_id().into(), local_name.cloned().unwrap_or_default());
        let patience = if form == Form::Approval { self.setup.times.approval } else { self.setup.times.tool_call };
        match self.questions.ask(name, form, responder, now + patience) {
            Asked::New(id) if form == Form::Approval => {
                let kind = if method.contains("fileChange") { ApprovalKind::FileChange } else { ApprovalKind::Command };
                let [command, reason] =
                    [params.command, params.reason].map(|text| text.as_str().unwrap_or_default().to_owned());
                self.emit(Event::Approval {
                    id,
                    kind,
                    item: params.item_id.unwrap_or_default(),
                    command,
                    reason,
                    json: raw.get().into(),
                });
            }
            Asked::New(id) => {
                let (name, namespace) = (params.tool.unwrap_or_default(), params.namespace.unwrap_or_default());
                let input = params.arguments.map(|json| json.get().into());
                // The call gets its number when it reaches the caller, which not every call does.
                let item = params.call_id.unwrap_or_default();
                self.emit(Event::ToolCall { id, item, sequence: 0, name, namespace, input });
            }
            Asked::Handled => {}
            Asked::Repeated => {
                self.interrupt(now);
                self.settle(Status::Failed(TurnError::unknown(
                    ErrorKind::Protocol,
                    "Codex repeated the id of a tool call",
                )));
            }
        }
    }
}

fn form_of(method: &str) -> Option<Form> {
    match method {
        "item/tool/call" => Some(Form::ToolCall),
        "item/commandExecution/requestApproval" | "item/fileChange/requestApproval" => Some(Form::Approval),
        _ => None,
    }
}

/// Refuses a request in the form that its method expects, or with a JSON-RPC error if the method is unknown.
pub fn refuse_without_turn(method: &str, responder: Responder) {
    let reply: Value = match (form_of(method), method) {
        (Some(form), _) => refusal(form, "no turn is running"),
        (_, "item/permissions/requestApproval") => json!({ "permissions": {} }),
        (_, "item/tool/requestUserInput") => json!({ "answers": {} }),
        (_, "mcpServer/elicitation/request") => json!({ "action": "decline" }),
        _ => return,
    };
    responder.reply(&reply);
}
