//! Turns the session's types into Codex's.

use std::time::Duration;

use cellhost_catalog::ToolKind;
use cellhost_frames::{BUDGETED_ERROR_BYTES, Content, Detail, text::abridge};

use crate::{
    agent::CellOwner,
    calls::Call,
    grpc::codex as pb,
    session::{Outcome, State},
};

/// An outcome, and the other fields of its `WaitResponse`.
pub struct Observed {
    pub outcome: pb::ExecutionOutcome,
    pub missing: bool,
    pub held: Option<Duration>,
}

impl Observed {
    /// Tells a turn what its script has printed.
    pub fn tell(&self, owner: &CellOwner, script: &str) {
        use pb::{content_item::Item, execution_outcome::Outcome as Kind};
        let items = self.outcome.content_items.iter();
        let texts =
            items.filter_map(|item| if let Some(Item::Text(text)) = &item.item { Some(&*text.text) } else { None });
        let (finished, error) = match &self.outcome.outcome {
            Some(Kind::Completed(completed)) => (true, completed.error_text()),
            Some(Kind::Terminated(_)) => (true, "the script was terminated"),
            Some(Kind::Yielded(_)) | None => (false, ""),
        };
        owner.note_output(script, texts.collect::<Vec<_>>().join("\n"), finished, error.into());
    }
}

pub fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// `asked_cell` is the cell id from the request. The outcome for a missing cell has no other id to report.
pub fn outcome(asked_cell: String, outcome: Outcome, truncates: bool) -> Observed {
    use pb::execution_outcome::Outcome as Kind;
    let Outcome { execution, state, mut output, budget, duration, usage: _, .. } = outcome;
    let missing = execution.is_none();
    let cell_id = execution.map_or(asked_cell, |execution| execution.cell.to_string());
    let completed = |error_text| Kind::Completed(pb::ExecutionCompleted { error_text });
    let (mut kind, held) = match state {
        State::Finished { result, held } => (completed(result.err().map(|failure| failure.message)), Some(held)),
        State::Missing => (completed(Some(format!("exec cell {cell_id} not found"))), None),
        State::Yielded | State::Pending(_) => (Kind::Yielded(pb::Empty {}), None),
        State::Terminated | State::Suspended(_) => (Kind::Terminated(pb::Empty {}), None),
    };
    if let (true, Kind::Completed(pb::ExecutionCompleted { error_text: Some(error) })) = (truncates, &mut kind) {
        output.append(Content::Text(format!("Script error:\n{error}")));
        *error = abridge(std::mem::take(error), BUDGETED_ERROR_BYTES, "…");
    }
    let outcome = pb::ExecutionOutcome {
        cell_id,
        content_items: output.render(budget).into_iter().map(content).collect(),
        outcome: Some(kind),
        code_mode_host_duration_ns: nanos(duration),
    };
    Observed { outcome, missing, held }
}

fn content(item: Content) -> pb::ContentItem {
    use pb::content_item::Item;
    let item = match item {
        Content::Text(text) | Content::Note(text) => Item::Text(pb::TextContent { text }),
        Content::Audio { url } => Item::Audio(pb::AudioContent { audio_url: url }),
        Content::Image { url, detail } => {
            let detail = match detail {
                Detail::Auto => pb::ImageDetail::Auto,
                Detail::Low => pb::ImageDetail::Low,
                Detail::High => pb::ImageDetail::High,
                Detail::Original => pb::ImageDetail::Original,
            };
            Item::Image(pb::ImageContent { image_url: url, detail: Some(detail.into()) })
        }
    };
    pb::ContentItem { item: Some(item) }
}

pub fn call(session_id: &str, call: &Call) -> pb::ToolCall {
    let kind = match call.tool.kind {
        ToolKind::Function => pb::ToolKind::Function,
        ToolKind::Freeform => pb::ToolKind::Freeform,
    };
    pb::ToolCall {
        session_id: session_id.into(),
        execution_id: call.execution.id.to_string(),
        cell_id: call.execution.cell.to_string(),
        invocation_id: call.invocation.to_string(),
        runtime_tool_call_id: format!("tool-{}", call.sequence),
        tool_name: Some(pb::ToolName { name: call.tool.name.clone(), namespace: call.tool.namespace.clone() }),
        tool_kind: kind.into(),
        input_json: call.input().map(Into::into),
        sequence: call.sequence,
        traceparent: call.span.header(),
        heartbeat: None,
    }
}
