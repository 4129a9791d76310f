//! Decides whether one caller's calls may go to their upstreams, and keeps the record of them.

use std::{sync::Arc, time::Duration};

use cellhost_catalog::{Definition, Route};
use cellhost_frames::{CallError, CallResult, Delivery, Limit, Marks};

use super::{
    audit::{Audit, Entry, Scope},
    call::{Approval, Call, CallEnding, Ruling, Verdict},
    rules::{ASK_WRITES, Effect, Rules},
    state::CallState,
};
use crate::{
    admission::Caller,
    plumbing::{heavy, json},
    upstreams::{Toolbox, Upstream, UpstreamCall, UpstreamEvent},
};

const INPUT_TREE_BYTES: usize = 1 << 30;
const NOT_GRANTED: &str = "this caller may not use that MCP tool on this host";
/// What the audit log gives as the rule, where none of cellhost's own has decided.
const CLIENTS_FILE: &str = "the client's config";
const DEFAULT: &str = "the default for writes";

/// The word for the audit log, and the error for the script.
type Objection = (&'static str, CallError);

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
    /// The named session of a run, for the audit log.
    pub session_id: Option<String>,
    pub toolbox: Option<Toolbox>,
    /// Where an upstream's progress and questions go, if a person is following the calls.
    pub user: Option<tokio::sync::mpsc::Sender<UpstreamEvent>>,
    /// A call whose credential is missing waits for a later request, instead of rejecting.
    pub waits_for_credentials: bool,
    /// A call that no rule decides needs an approval, unless its tool is read-only.
    pub asks_about_writes: bool,
}

impl Gate {
    pub fn new(policy: Arc<CallPolicy>, caller: Caller, scope: Scope) -> Self {
        Self {
            policy,
            caller,
            scope,
            toolbox: None,
            user: None,
            session_id: None,
            waits_for_credentials: false,
            asks_about_writes: false,
        }
    }

    pub fn judge(&self, call: &Call) -> Ruling {
        let mut ruling = Ruling { is_read_only: call.marks.read_only, ..Verdict::Send.into() };
        let decided = match call.tool.route {
            Route::Caller if call.marks.ask => verdict_for(Effect::Ask, call),
            Route::Caller => Ok(Verdict::Send),
            Route::Upstream => self.rule_on(call, &mut ruling),
        };
        let line = match &decided {
            Ok(Verdict::Ask) => Some(("decision", "asked")),
            Err((outcome, _)) => Some(("refusal", *outcome)),
            Ok(Verdict::Send) if call.tool.route == Route::Caller && call.marks.ask => Some(("decision", "approved")),
            // A call to an upstream is put on record when it is really sent.
            Ok(_) => None,
        };
        if let Some((event, outcome)) = line {
            self.note(call, |entry| Entry { event, outcome, rule: ruling.rule.as_deref(), ..entry });
        }
        Ruling { verdict: decided.unwrap_or_else(|(_, error)| Verdict::Refuse(error)), ..ruling }
    }

    /// Whether a rule or its server's entry makes some calls of an upstream's tool wait for an approval.
    pub fn may_ask(policy: &CallPolicy, caller: &Caller, toolbox: Option<&Toolbox>, listed: &Definition) -> bool {
        let rules = policy.rules.affecting(caller.name(), listed);
        let is_settled = rules.last().is_some_and(|rule| rule.when.is_none());
        let upstream = toolbox.and_then(|toolbox| toolbox.upstream_of(&listed.tool)).filter(|_| !is_settled);
        let by_entry = upstream
            .and_then(|upstream| upstream.view().spec.guard.asks_about(&listed.tool.name, listed.marks().read_only));
        by_entry == Some(true) || rules.iter().any(|rule| rule.then == Effect::Ask)
    }

    /// Whether the user may approve an asking call's tool for good. A rule that picks tools to ask about is obeyed.
    pub fn may_approve_always(call: &Call) -> bool {
        matches!(call.rule.as_deref(), Some(DEFAULT | ASK_WRITES))
    }

    /// Decides about a call to an upstream, and notes in `ruling` what the verdict rests on.
    fn rule_on(&self, call: &Call, ruling: &mut Ruling) -> Result<Verdict, Objection> {
        let upstream = self.upstream_of(call);
        let marks = upstream.as_ref().and_then(|upstream| upstream.marks(&call.tool.name)).unwrap_or_default();
        ruling.is_read_only = marks.read_only;
        // Such a call has no result, because its host stopped.
        let was_sent = call.state == CallState::Sent;
        if was_sent && !matches!(marks, Marks { read_only: true, .. } | Marks { idempotent: true, .. }) {
            return Err(("outcome_unknown", CallError::cut_off("the host stopped after it had sent this call")));
        }
        let upstream = upstream.ok_or_else(|| ("not_granted", CallError::new(Delivery::NotSent, NOT_GRANTED)))?;
        match upstream.view().missing_credential() {
            Some(_) if self.waits_for_credentials => return Ok(Verdict::Defer),
            Some(name) => {
                let reason = format_args!("it needs the credential {name:?}, which the request did not bring");
                return Err(("no_credential", CallError::not_sent(reason)));
            }
            None => {}
        }
        let rule = self.deciding_rule(call, &*upstream, marks.read_only)?;
        let effect = rule.as_ref().map_or(Effect::Allow, |(_, effect)| *effect);
        ruling.rule = rule.map(|(name, _)| name);
        if was_sent && effect == Effect::Ask { Ok(Verdict::Send) } else { verdict_for(effect, call) }
    }

    /// cellhost's own rules come first, then the client's config, and then the default.
    fn deciding_rule(
        &self,
        call: &Call,
        upstream: &dyn Upstream,
        is_read_only: bool,
    ) -> Result<Option<(Arc<str>, Effect)>, Objection> {
        let (rules, caller) = (&self.policy.rules, self.caller.name());
        let fallback = match upstream.view().spec.guard.asks_about(&call.tool.name, is_read_only) {
            Some(asks) => Some((CLIENTS_FILE, if asks { Effect::Ask } else { Effect::Allow })),
            None => (self.asks_about_writes && !is_read_only).then_some((DEFAULT, Effect::Ask)),
        };
        let asks = matches!(fallback, Some((_, Effect::Ask)));
        let fallback = fallback.map(|(name, effect)| (name.into(), effect));
        if !rules.bind(caller) && !asks {
            return Ok(fallback);
        }
        let tree = self.charge_for_parsing(call).map_err(|error| ("too_large", error))?;
        let decided = heavy::run(tree.get(), || rules.decide(caller, &call.tool, is_read_only, call.input(), asks));
        let unreadable = |cause| ("unreadable", CallError::not_sent(format_args!("its input is ambiguous ({cause})")));
        Ok(decided.map_err(unreadable)?.map(|rule| (rule.name.clone(), rule.then)).or(fallback))
    }

    /// Sends a call that [`Self::judge`] has let through.
    pub async fn send(&self, call: &Call) -> CallResult {
        let Some(upstream) = self.upstream_of(call) else {
            return CallError::new(Delivery::NotSent, NOT_GRANTED).into();
        };
        let tree = match self.charge_for_parsing(call) {
            Ok(tree) => tree,
            Err(error) => return error.into(),
        };
        if let Some(audit) = &self.policy.audit {
            let outcome = if call.approval == Approval::Given { "approved" } else { "allowed" };
            if !audit.write(&self.caller, &Entry { event: "decision", outcome, ..self.entry(call) }).await {
                return CallError::not_sent("the host cannot write its audit log").into();
            }
        }
        let payer = &self.caller.memory();
        let call = UpstreamCall {
            tool: &call.tool.name,
            input: call.input(),
            invocation: call.invocation,
            span: &call.span,
            payer,
            user: self.user.as_ref(),
        };
        heavy::drive(tree.get(), upstream.call(call)).await
    }

    pub fn note_ending(&self, call: &Call, ending: CallEnding, took: Duration) {
        let event = match ending {
            CallEnding::Refused => return,
            CallEnding::Declined => "decision",
            CallEnding::Completed | CallEnding::Failed | CallEnding::Cancelled | CallEnding::Reused => "call",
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
            session: self.session_id.as_deref(),
            execution: Some(&call.execution.id),
            invocation: Some(call.invocation.to_string()),
            tool: Some(call.tool.listed_name()),
            rule: call.rule.as_deref(),
            input: call.input(),
            ..Entry::default()
        }
    }

    pub fn upstream_of(&self, call: &Call) -> Option<Arc<dyn Upstream>> {
        self.toolbox.as_ref()?.upstream_of(&call.tool)
    }

    /// Rules and upstreams parse the input into a tree, which can be many times the size of its text.
    fn charge_for_parsing(&self, call: &Call) -> Result<cellhost_sandbox::Charge, CallError> {
        let payer = self.caller.memory();
        let tree = payer.charge(call.input().map_or(0, |text| heavy::run(text.len(), || json::tree_bytes(text))));
        let too_large = (tree.get() > INPUT_TREE_BYTES).then_some(Limit::McpInput(INPUT_TREE_BYTES));
        match too_large.or(payer.exhausted()) {
            Some(limit) => Err(CallError::not_sent(format_args!("its input would pass {limit}"))),
            None => Ok(tree),
        }
    }
}

fn verdict_for(effect: Effect, call: &Call) -> Result<Verdict, Objection> {
    match (effect, call.approval) {
        (Effect::Deny, _) => Err(("denied", CallError::not_sent("the operator's rules deny this call"))),
        (Effect::Allow, _) | (Effect::Ask, Approval::Given) => Ok(Verdict::Send),
        (Effect::Ask, Approval::Possible) => Ok(Verdict::Ask),
        (Effect::Ask, Approval::Impossible) => {
            let reason = "it needs an approval, and this caller cannot be asked (see can_approve)";
            Err(("cannot_ask", CallError::not_sent(reason)))
        }
    }
}
