//! Where a run stands, to and from its stored form.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use cellhost_catalog::{Route, Tool, ToolKind};
use cellhost_frames::{Content, Detail, ScriptRules, since_1970};
use cellhost_sandbox::{Allowance, Failure, FailureKind};
use prost::{DecodeError, Message};

use self::stored::item::Kind;
use super::{Commit, Found, History, RunState};
use crate::session::{Approval, Call, CellId, Execution, CallState, Outcome, Spent, State, TokenBudget, OutputBuffer, Usage};

#[allow(clippy::all, reason = "generated")]
mod stored {
    include!(concat!(env!("OUT_DIR"), "/cellhost.ledger.v1.rs"));
}

const BRIEF_CALLS: usize = 100;
const BRIEF_INPUT_BYTES: usize = 32 << 10;
const DETAILS: [Detail; 4] = [Detail::Auto, Detail::Low, Detail::High, Detail::Original];

/// How a run's output is cut to its budget.
#[derive(Clone, Copy)]
pub struct Showing {
    pub rules: ScriptRules,
    pub budget: TokenBudget,
}

impl Showing {
    pub fn cut(self, output: OutputBuffer) -> OutputBuffer {
        if self.rules.are_own() {
            Spent::default().fit(output, self.budget, true)
        } else {
            output.render(Some(self.budget)).into_iter().collect()
        }
    }

    fn standing(self) -> stored::Standing {
        stored::Standing {
            edition: self.rules.edition(),
            max_output_tokens: self.budget.tokens(),
            ..Default::default()
        }
    }

    pub fn while_running(self) -> Vec<u8> {
        self.standing().encode_to_vec()
    }

    /// The commit for a run that has paused or ended. `outcome` has all its output, already cut.
    pub fn commit(self, outcome: &Outcome, store: &BTreeMap<String, String>, step: History) -> Commit {
        let Usage { cpu_time, peak_memory_bytes, calls, .. } = outcome.usage;
        let mut standing = stored::Standing {
            timer_due_unix_ms: outcome
                .next_timer
                .map(|delay| since_1970().saturating_add(delay).as_millis() as u64 + 1),
            store: store.clone(),
            cpu_micros: cpu_time.as_micros() as u64,
            peak_memory_bytes: peak_memory_bytes as u64,
            tool_calls: calls,
            ..self.standing()
        };
        let state = match &outcome.state {
            State::Pending(calls) => {
                standing.calls = calls.iter().map(store_call).collect();
                RunState::Pending
            }
            State::Finished { result: Err(failure), .. } => {
                (standing.error_kind, standing.error) = (failure.kind.name().into(), failure.message.clone());
                RunState::Failed
            }
            _ => RunState::Completed,
        };
        standing.output = state.has_ended().then(|| store_output(&outcome.output.clone().render(None)));
        Commit { state, step, brief: brief(&standing.calls), standing: standing.encode_to_vec() }
    }
}

fn brief(calls: &[stored::Call]) -> Vec<u8> {
    let mut room = BRIEF_INPUT_BYTES;
    let calls = calls.iter().take(BRIEF_CALLS).cloned().map(|mut call| {
        call.input_json.take_if(|input| room.checked_sub(input.len()).map(|left| room = left).is_none());
        call
    });
    stored::Standing { calls: calls.collect(), ..Default::default() }.encode_to_vec()
}

pub fn calls_in_brief(id: &str, brief: &[u8]) -> Result<Vec<Call>, DecodeError> {
    Ok(read_calls(&execution(id), stored::Standing::decode(brief)?.calls))
}

/// The outcome and the store of a run as it was found. `output` is that of its steps.
pub fn read(
    found: &Found,
    output: &[u8],
    most_bytes: usize,
) -> Result<(Box<Outcome>, BTreeMap<String, String>), DecodeError> {
    let (standing, execution) = (stored::Standing::decode(&found.standing[..])?, execution(&found.id));
    let rules = ScriptRules::of_edition(standing.edition).unwrap_or_default();
    let showing = Showing { rules, budget: standing.max_output_tokens.into() };
    let failure =
        Failure::new(FailureKind::named(&standing.error_kind).unwrap_or(FailureKind::Crashed), standing.error);
    let outcome = Outcome {
        state: match found.summary.state {
            RunState::Running => State::Yielded,
            RunState::Pending => State::Pending(read_calls(&execution, standing.calls)),
            RunState::Completed => State::Finished { result: Ok(()), held: Duration::ZERO },
            RunState::Failed => State::Finished { result: Err(failure), held: Duration::ZERO },
        },
        execution: Some(execution),
        output: match standing.output {
            Some(last) => items(last).into_iter().collect(),
            None => {
                let mut printed = OutputBuffer::default();
                add_output(&mut printed, output, most_bytes)?;
                showing.cut(printed)
            }
        },
        budget: None,
        duration: Duration::ZERO,
        usage: Usage {
            cpu_time: Duration::from_micros(standing.cpu_micros),
            peak_memory_bytes: standing.peak_memory_bytes as usize,
            calls: standing.tool_calls,
            dropped_notifications: 0,
        },
        next_timer: standing.timer_due_unix_ms.map(|due| Duration::from_millis(due).saturating_sub(since_1970())),
    };
    Ok((Box::new(outcome), standing.store))
}

pub fn encode_output(items: &[Content]) -> Vec<u8> {
    store_output(items).encode_to_vec()
}

pub fn add_output(output: &mut OutputBuffer, bytes: &[u8], most_bytes: usize) -> Result<(), DecodeError> {
    output.extend(items(stored::Output::decode(bytes)?), most_bytes);
    Ok(())
}

fn store_output(items: &[Content]) -> stored::Output {
    let items = items.iter().cloned().map(|item| {
        let note = matches!(item, Content::Note(_));
        let (kind, detail) = match item {
            Content::Text(text) | Content::Note(text) => (Kind::Text(text), None),
            Content::Image { url, detail } => (Kind::Image(url), DETAILS.iter().position(|known| *known == detail)),
            Content::Audio { url } => (Kind::Audio(url), None),
        };
        stored::Item { kind: Some(kind), detail: detail.unwrap_or(0) as u32, note }
    });
    stored::Output { items: items.collect() }
}

fn items(output: stored::Output) -> Vec<Content> {
    let item = |stored::Item { kind, detail, note }| {
        Some(match kind? {
            Kind::Text(text) if note => Content::Note(text),
            Kind::Text(text) => Content::Text(text),
            Kind::Image(url) => {
                Content::Image { url, detail: DETAILS.get(detail as usize).copied().unwrap_or(Detail::High) }
            }
            Kind::Audio(url) => Content::Audio { url },
        })
    };
    output.items.into_iter().filter_map(item).collect()
}

fn execution(id: &str) -> Arc<Execution> {
    Arc::new(Execution { id: id.into(), cell: CellId::parse("1"), tool_call_id: String::new() })
}

fn store_call(call: &Call) -> stored::Call {
    stored::Call {
        invocation_id: call.invocation.to_string(),
        sequence: call.sequence,
        name: call.tool.name.clone(),
        namespace: call.tool.namespace.clone().unwrap_or_default(),
        freeform: call.tool.kind == ToolKind::Freeform,
        input_json: call.input().map(Into::into),
        by_host: call.tool.route == Route::Upstream,
        needs_approval: call.state == CallState::Asking,
    }
}

fn read_calls(execution: &Arc<Execution>, calls: Vec<stored::Call>) -> Vec<Call> {
    let read = |call: stored::Call| Call {
        execution: execution.clone(),
        invocation: call.invocation_id.parse().unwrap_or_default(),
        sequence: call.sequence,
        tool: Arc::new(Tool {
            name: call.name,
            namespace: Some(call.namespace).filter(|namespace| !namespace.is_empty()),
            kind: if call.freeform { ToolKind::Freeform } else { ToolKind::Function },
            route: if call.by_host { Route::Upstream } else { Route::Caller },
        }),
        // It goes straight into a response, which has a charge of its own.
        input: call.input_json.map(|input| Arc::new(Allowance::default().hold(input, 0))),
        span: Default::default(),
        fate: if call.needs_approval { CallState::Asking } else { CallState::Deferred },
        approval: Approval::Possible,
        rule: None,
        is_repeated: false,
    };
    calls.into_iter().map(read).collect()
}
