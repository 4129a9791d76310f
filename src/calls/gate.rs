//! Decides whether one caller's calls may go to their upstreams, and keeps the record of them.

use std::{sync::Arc, time::Duration};

use cellhost_frames::{CallResult, Limit, Marks, NOT_CALLED, OUTCOME_UNKNOWN};

use super::{
    audit::{Audit, Entry, Scope},
    rules::{Effect, Rules},
};
use crate::{
    admission::Caller,
    plumbing::{heavy, json},
    session::{Approval, Call, CallEnding, CallState, Ruling, Verdict},
    upstreams::{UpstreamEvent, Upstream, UpstreamCall, Toolbox},
};

const INPUT_TREE_BYTES: usize = 1 << 30;
const NOT_GRANTED: &str = "this caller may not use that MCP tool on this host";
const IN_DOUBT: &str = "the host stopped after it had sent this call. The call was not sent again, so \
    check whether it took effect";

/// What the operator has set up to watch over calls.
#[derive(Default)]
pub struct CallPolicy {
    pub rules: Arc<Rules>,
    pub audit: Option<Audit>,
}

#[derive(Clone)]
pub struct Gate {
    pub policy: Arc<CallPolicy>,
    pub caller: Caller,
    pub scope: Scope,
    pub toolbox: Option<Toolbox>,
    /// Where an upstream's progress and questions go, if a person is following the calls.
    pub user: Option<tokio::sync::mpsc::Sender<UpstreamEvent>>,
    /// A call whose credential is missing waits for a later request, instead of rejecting.
    pub waits_for_credentials: bool,
}

impl Gate {
    pub fn new(policy: Arc<CallPolicy>, caller: Caller, scope: Scope) -> Self {
        Self { policy, caller, scope, toolbox: None, user: None, waits_for_credentials: false }
    }

    pub fn judge(&self, call: &Call) -> Ruling {
        let (ruling, outcome) =
            self.rule_on(call).unwrap_or_else(|(outcome, reason)| (Verdict::Refuse(reason).into(), outcome));
        let event = match ruling.verdict {
            Verdict::Ask => "decision",
            Verdict::Refuse(_) => "refusal",
            // A call is put on record when it is really sent.
            Verdict::Send | Verdict::Defer => return ruling,
        };
        self.note(call, |entry| Entry { event, outcome, rule: ruling.rule.as_deref(), ..entry });
        ruling
    }

    /// The ruling and its word for the audit log, or such a word and the reason for a refusal that no rule caused.
    fn rule_on(&self, call: &Call) -> Result<(Ruling, &'static str), (&'static str, String)> {
        let upstream = self.upstream_of(call).ok_or(("not_granted", NOT_GRANTED.into()))?;
        let marks = || upstream.marks(&call.tool.name).unwrap_or_default();
        let was_sent = call.state == CallState::Sent;
        if was_sent && !matches!(marks(), Marks { read_only: true, .. } | Marks { idempotent: true, .. }) {
            return Err(("outcome_unknown", format!("{OUTCOME_UNKNOWN}: {IN_DOUBT}")));
        }
        match upstream.missing_credential() {
            Some(_) if self.waits_for_credentials => return Ok((Verdict::Defer.into(), "")),
            Some(name) => {
                return Err((
                    "no_credential",
                    format!("{NOT_CALLED}: it needs the credential {name:?}, which the request did not bring"),
                ));
            }
            None => {}
        }
        let (rules, caller) = (&self.policy.rules, self.caller.name());
        if !rules.bind(caller) {
            return Ok((Verdict::Send.into(), ""));
        }
        let tree = self.charge_for_parsing(call).map_err(|reason| ("too_large", reason))?;
        let rule = heavy::run(tree.get(), || rules.decide(caller, &call.tool, || marks().read_only, call.input()));
        let rule = rule.map_err(|cause| ("unreadable", format!("{NOT_CALLED}: its input is ambiguous ({cause})")))?;
        let refused = |reason| Verdict::Refuse(format!("{NOT_CALLED}: {reason}"));
        let (verdict, outcome) = match (rule.map_or(Effect::Allow, |rule| rule.then), call.approval) {
            (Effect::Deny, _) => (refused("the operator's rules deny this call"), "denied"),
            (Effect::Allow, _) | (Effect::Ask, Approval::Given) => (Verdict::Send, ""),
            (Effect::Ask, _) if was_sent => (Verdict::Send, ""),
            (Effect::Ask, Approval::Possible) => (Verdict::Ask, "asked"),
            (Effect::Ask, Approval::Impossible) => {
                (refused("it needs an approval, and this caller cannot be asked (see can_approve)"), "cannot_ask")
            }
        };
        Ok((Ruling { verdict, rule: rule.map(|rule| rule.name.clone()) }, outcome))
    }

    /// Sends a call that [`Self::judge`] has let through.
    pub async fn send(&self, call: &Call) -> CallResult {
        let Some(upstream) = self.upstream_of(call) else { return CallResult::Error(NOT_GRANTED.into()) };
        let tree = match self.charge_for_parsing(call) {
            Ok(tree) => tree,
            Err(reason) => return CallResult::Error(reason),
        };
        if let Some(audit) = &self.policy.audit {
            let outcome = if call.approval == Approval::Given { "approved" } else { "allowed" };
            if !audit.write(&self.caller, &Entry { event: "decision", outcome, ..self.entry(call) }).await {
                return CallResult::Error(format!("{NOT_CALLED}: the host cannot write its audit log"));
            }
        }
        let payer = &self.caller.memory();
        let call = UpstreamCall {
            tool: &call.tool.name,
            input: call.input(),
            invocation: call.invocation,
            payer,
            user: self.user.as_ref(),
        };
        heavy::drive(tree.get(), upstream.call(call)).await
    }

    pub fn note_ending(&self, call: &Call, ending: CallEnding, took: Duration) {
        let event = match ending {
            CallEnding::Refused => return,
            CallEnding::Declined => "decision",
            CallEnding::Completed | CallEnding::Failed | CallEnding::Cancelled => "call",
        };
        let duration_ms = Some(took.as_micros() as f64 / 1000.0);
        self.note(call, |entry| Entry { event, outcome: ending.name(), duration_ms, ..entry });
    }

    pub fn note_bad_input(&self, call: &Call) {
        self.note(call, |entry| Entry { event: "refusal", outcome: "invalid_input", ..entry });
    }

    fn note<'a>(&'a self, call: &'a Call, complete: impl FnOnce(Entry<'a>) -> Entry<'a>) {
        if let Some(audit) = &self.policy.audit {
            audit.note(&self.caller, &complete(self.entry(call)));
        }
    }

    fn entry<'a>(&'a self, call: &'a Call) -> Entry<'a> {
        Entry {
            scope: Some(&self.scope),
            execution: Some(&call.execution.id),
            invocation: Some(call.invocation.to_string()),
            tool: Some(call.tool.listed_name()),
            rule: call.rule.as_deref(),
            input: call.input(),
            ..Entry::default()
        }
    }

    pub(super) fn upstream_of(&self, call: &Call) -> Option<Arc<dyn Upstream>> {
        self.toolbox.as_ref()?.upstream_of(&call.tool)
    }

    /// Rules and upstreams parse the input into a tree, which can be many times the size of its text.
    fn charge_for_parsing(&self, call: &Call) -> Result<cellhost_sandbox::Charge, String> {
        let payer = self.caller.memory();
        let tree = payer.charge(call.input().map_or(0, |text| heavy::run(text.len(), || json::tree_bytes(text))));
        let too_large = (tree.get() > INPUT_TREE_BYTES).then_some(Limit::McpInput(INPUT_TREE_BYTES));
        match too_large.or(payer.exhausted()) {
            Some(limit) => Err(format!("{NOT_CALLED}: its input would pass {limit}")),
            None => Ok(tree),
        }
    }
}
