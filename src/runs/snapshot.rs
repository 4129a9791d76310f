//! Where a run stood at its latest commit, so that it can be shown without a replay.

use std::{sync::Arc, time::Duration};

use cellhost_catalog::{Route, Tool, ToolKind};
use cellhost_frames::{ScriptRules, since_1970};
use cellhost_sandbox::{Allowance, Failure, FailureKind};
use prost::Message;
use tracing::warn;
use uuid::Uuid;

pub use super::stored::Snapshot;
use super::{
    output::{self, RunOutput},
    stored,
};
use crate::{
    admission::Refusal,
    calls::{Approval, Call, CallRecord, CallState, CallStatus, CellId, Execution},
    ledger::{self, Commit, Position, RunState, Step},
    session::{Outcome, State, Usage},
};

const BRIEF_CALLS: usize = 100;
const BRIEF_INPUT_BYTES: usize = 32 << 10;
const STATUSES: [CallStatus; 4] = [CallStatus::NotSent, CallStatus::Unknown, CallStatus::Failed, CallStatus::Succeeded];

impl Snapshot {
    pub fn of(run: &ledger::Run) -> Result<Self, Refusal> {
        Self::decode(&run.snapshot[..]).map_err(damaged)
    }

    pub fn new(output: &RunOutput, usage: Usage) -> Self {
        Self {
            edition: output.rules.edition(),
            max_output_tokens: output.run_budget.tokens(),
            cpu_micros: usage.cpu_time.as_micros() as u64,
            peak_memory_bytes: usage.peak_memory_bytes as u64,
            tool_calls: usage.calls,
            ..Self::default()
        }
    }

    pub fn note_pause(&mut self, outcome: &Outcome, position: Position) {
        self.calls = outcome.open_calls().iter().map(store_call).collect();
        self.timer_due_unix_ms =
            outcome.next_timer.map(|delay| since_1970().saturating_add(delay).as_millis() as u64 + 1);
        self.call_records = position.calls as u64;
        self.release_records = position.releases as u64;
    }

    /// Returns the run's state.
    pub fn note_end(&mut self, result: &Result<(), Failure>) -> RunState {
        let Err(failure) = result else { return RunState::Completed };
        self.error_kind = failure.kind.name().into();
        self.error.clone_from(&failure.message);
        RunState::Failed
    }

    pub fn note_output(&mut self, output: &RunOutput) {
        self.output = Some(output::store(output.whole().render(None)));
    }

    pub fn note_all_calls(&mut self, records: &[CallRecord]) {
        let stored = records.iter().map(|CallRecord { call, status }| stored::Call {
            status: STATUSES.iter().position(|known| known == status).unwrap_or_default() as u32,
            ..store_call(call)
        });
        self.all_calls = stored.collect();
    }

    pub fn to_commit(&self, state: RunState, step: Step) -> Commit {
        let mut room = BRIEF_INPUT_BYTES;
        let brief = self.calls.iter().take(BRIEF_CALLS).cloned().map(|mut call| {
            call.input_json.take_if(|input| room.checked_sub(input.len()).map(|left| room = left).is_none());
            call
        });
        Commit {
            state,
            step,
            brief: Self { calls: brief.collect(), ..Self::default() }.encode_to_vec(),
            snapshot: self.encode_to_vec(),
            sleep: self.sleep(),
            has_progress: true,
            needs: String::new(),
            writes: None,
        }
    }

    /// If the run waits only for a timer, how long it is until that is due.
    pub fn sleep(&self) -> Option<Duration> {
        self.next_timer().filter(|_| self.calls.is_empty())
    }

    pub fn is_open(&self, invocation: Uuid) -> bool {
        let id = invocation.to_string();
        self.calls.iter().any(|call| call.invocation_id == id)
    }

    pub fn waits_for_credentials(&self) -> bool {
        self.calls.iter().any(|call| call.by_host && !call.needs_approval)
    }

    /// An output without any steps yet, with the run's rules and budget.
    pub fn empty_output(&self, most_bytes: usize) -> RunOutput {
        RunOutput::new(
            ScriptRules::of_edition(self.edition).unwrap_or_default(),
            self.max_output_tokens.into(),
            most_bytes,
        )
    }

    /// `None` for a pause of version 1, which has no handle.
    pub fn position(&self, run: &ledger::Run) -> Option<Position> {
        let (calls, releases) = (self.call_records as usize, self.release_records as usize);
        (run.state == RunState::Pending && (calls > 0 || self.calls.is_empty())).then_some(Position {
            steps: run.steps,
            calls,
            releases,
        })
    }

    /// It has no output and no handle yet. Its open calls count as repeated, since a response may have listed them.
    pub fn take_outcome(&mut self, run: &ledger::Run) -> Box<Outcome> {
        let execution = execution(run.id);
        let kind = FailureKind::named(&self.error_kind).unwrap_or(FailureKind::Crashed);
        let state = match run.state {
            RunState::Running => State::Yielded,
            RunState::Pending => {
                let open = self.calls.drain(..).map(|call| Call { is_repeated: true, ..read_call(&execution, call) });
                State::Pending(open.collect())
            }
            RunState::Completed => State::Finished { result: Ok(()), held: Duration::ZERO },
            RunState::Failed => {
                State::Finished { result: Err(Failure::new(kind, self.error.clone())), held: Duration::ZERO }
            }
        };
        let mut outcome = Outcome::new(Some(execution.clone()), state);
        outcome.next_timer = self.next_timer();
        outcome.usage = self.usage();
        let records = self.all_calls.drain(..).map(|call| CallRecord {
            status: STATUSES.get(call.status as usize).copied().unwrap_or(CallStatus::Unknown),
            call: read_call(&execution, call),
        });
        outcome.calls = records.collect();
        outcome
    }

    pub fn usage(&self) -> Usage {
        Usage {
            cpu_time: Duration::from_micros(self.cpu_micros),
            peak_memory_bytes: self.peak_memory_bytes as usize,
            calls: self.tool_calls,
            dropped_notifications: 0,
        }
    }

    fn next_timer(&self) -> Option<Duration> {
        self.timer_due_unix_ms.map(|due| Duration::from_millis(due).saturating_sub(since_1970()))
    }
}

/// The first open calls of a run. A large call lacks its input.
pub fn calls_in_brief(run: &ledger::Run) -> Result<Vec<Call>, Refusal> {
    let (brief, execution) = (Snapshot::decode(&run.brief[..]).map_err(damaged)?, execution(run.id));
    Ok(brief.calls.into_iter().map(|call| read_call(&execution, call)).collect())
}

pub fn damaged(cause: impl std::fmt::Display) -> Refusal {
    warn!("a run in the ledger is damaged: {cause}");
    Refusal::LedgerDown
}

fn execution(id: Uuid) -> Arc<Execution> {
    Arc::new(Execution { id: id.to_string().into(), cell: CellId(1), tool_call_id: String::new() })
}

fn store_call(call: &Call) -> stored::Call {
    stored::Call {
        invocation_id: call.invocation.to_string(),
        sequence: call.sequence,
        name: call.tool.name.clone(),
        namespace: call.tool.namespace.clone().unwrap_or_default(),
        freeform: call.tool.kind == ToolKind::Freeform,
        input_json: call.input().map(Into::into),
        undeclared_keys: call.undeclared_keys.clone(),
        by_host: call.tool.route == Route::Upstream,
        needs_approval: call.state == CallState::Asking,
        approved: call.approval == Approval::Given,
        status: 0,
    }
}

fn read_call(execution: &Arc<Execution>, call: stored::Call) -> Call {
    let tool = Tool {
        name: call.name,
        namespace: Some(call.namespace).filter(|namespace| !namespace.is_empty()),
        kind: if call.freeform { ToolKind::Freeform } else { ToolKind::Function },
        route: if call.by_host { Route::Upstream } else { Route::Caller },
    };
    // It goes straight into a response, which has a charge of its own.
    let input = call.input_json.map(|input| Allowance::default().hold(input, 0));
    Call {
        sequence: call.sequence,
        undeclared_keys: call.undeclared_keys,
        state: if call.needs_approval { CallState::Asking } else { CallState::Deferred },
        approval: if call.approved { Approval::Given } else { Approval::Possible },
        ..Call::new(execution.clone(), call.invocation_id.parse().unwrap_or_default(), Arc::new(tool), input)
    }
}
