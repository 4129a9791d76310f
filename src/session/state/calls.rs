//! What becomes of a call that a script makes.

use std::sync::Arc;

use uuid::Uuid;

use super::{CALLER_GONE, Session};
use crate::{
    limits::Limit,
    sandbox::frame::{CallResult, Failure, FailureKind},
    session::{
        events::{Call, CellId, Event},
        invocations::Invocation,
        journal::{MadeCall, Step},
    },
    telemetry::{self, Subject, Watch},
    tools::Tool,
};

/// Says whether anyone would receive a call to a tool and, if not, why.
pub type Reach<'a> = &'a (dyn Fn(&Tool) -> Result<(), String> + Sync);

impl<O> Session<O> {
    /// `promise` is the number by which the process knows the call.
    pub(super) fn take_call(
        &mut self,
        id: CellId,
        promise: u64,
        tool: Arc<Tool>,
        input: Option<String>,
        reach: Reach<'_>,
    ) -> Result<(), Failure> {
        let can_pause = self.cells.get(&id).is_some_and(|cell| cell.recorder().is_some());
        let admitted = self.admit_call(&tool, input.as_deref().unwrap_or_default(), can_pause, reach);
        let Some(cell) = self.cells.get_mut(&id) else { return Ok(()) };
        let (execution, sequence) = (cell.execution.clone(), cell.last_sequence + 1);
        let Some(script) = cell.script() else { return Ok(()) };
        let parent = script.watch.as_ref().map(Watch::as_parent).unwrap_or_default();
        let (invocation, repeated) = match &mut script.recorder {
            None => (Uuid::new_v4(), None),
            Some(recorder) => {
                let invocation = recorder.invocation_id(sequence, &tool, input.as_deref());
                let repeated = recorder.repeat_call(promise, invocation)?;
                if repeated.is_none() {
                    recorder.record_call(MadeCall { invocation, refused: admitted.is_err() });
                }
                (invocation, repeated)
            }
        };
        let mut call = Call { span: parent, execution, invocation, sequence, tool, input: input.map(Arc::from) };

        match (repeated, admitted) {
            (None, Err(result)) => self.send(id, Step::Settle { call: promise, result }),
            (None, Ok(())) => {
                cell.last_sequence = sequence;
                let watch = Watch::start(Subject::ToolCall, &call.span, &call.tool.name);
                call.span = watch.as_parent();
                self.invocations.insert(Invocation { call: call.clone(), promise, watch: Some(watch) });
                self.events.push_back(Event::Call(call));
            }
            (Some(repeated), Err(_)) if repeated.is_open => {
                return Err(Failure::new(FailureKind::Stopped, "its open calls pass this host's limits"));
            }
            // A call that was made before goes to nobody.
            (Some(repeated), _) => {
                cell.last_sequence += u64::from(!repeated.refused);
                if repeated.is_open {
                    self.invocations.insert(Invocation { call, promise, watch: None });
                }
            }
        }
        Ok(())
    }

    fn admit_call(&self, tool: &Tool, input: &str, can_pause: bool, reach: Reach<'_>) -> Result<(), CallResult> {
        let limits = &self.settings.limits;
        if self.draining && !tool.is_mcp && !can_pause {
            Err(CallResult::Error(CALLER_GONE.into()))
        } else if self.invocations.len() >= limits.pending_calls {
            telemetry::count_limit(Limit::Count("pending calls", limits.pending_calls));
            Err(CallResult::TooManyPending)
        } else if self.invocations.input_bytes() + input.len() > limits.pending_bytes {
            let limit = Limit::Bytes("pending call size", limits.pending_bytes);
            telemetry::count_limit(limit);
            Err(CallResult::Error(format!("the tool call failed: the session's unanswered calls would pass {limit}")))
        } else {
            reach(tool).map_err(CallResult::Error)
        }
    }
}
