//! An outcome as the result of an MCP call, in words for a model.

use base64::{Engine, engine::general_purpose::STANDARD};
use cellhost_frames::{BUDGETED_ERROR_BYTES, Content, text::abridge};
use percent_encoding::percent_decode_str;
use rmcp::model::{CallToolResult, ContentBlock};

use crate::session::{Outcome, State};

pub fn of_outcome(outcome: Box<Outcome>) -> CallToolResult {
    let Outcome { execution, state, output, budget, .. } = *outcome;
    let mut blocks: Vec<_> = output.render(budget).into_iter().map(block).collect();
    let cell = execution.map(|execution| execution.cell.to_string()).unwrap_or_default();
    let (remark, is_error) = match state {
        State::Finished { result: Ok(()), .. } if !blocks.is_empty() => return CallToolResult::success(blocks),
        State::Finished { result: Ok(()), .. } => ("The script ended without printing anything.".into(), false),
        State::Finished { result: Err(failure), .. } => {
            (format!("Script error:\n{}", abridge(failure.message, BUDGETED_ERROR_BYTES, "…")), true)
        }
        State::Yielded | State::Pending(_) => (call_wait(&cell), false),
        State::Terminated | State::Suspended(_) => ("The script was stopped.".into(), false),
        State::Missing => ("No script with that cell_id is running.".into(), true),
    };
    blocks.push(ContentBlock::text(remark));
    if is_error { CallToolResult::error(blocks) } else { CallToolResult::success(blocks) }
}

fn call_wait(cell: &str) -> String {
    format!("The script is still running. Call wait with cell_id \"{cell}\".")
}

pub fn still_running(cell: crate::session::CellId) -> CallToolResult {
    CallToolResult::success(vec![ContentBlock::text(call_wait(&cell.to_string()))])
}

pub fn of_problem(problem: String) -> CallToolResult {
    CallToolResult::error(vec![ContentBlock::text(problem)])
}

fn block(item: Content) -> ContentBlock {
    let media = match item {
        Content::Text(text) | Content::Note(text) => return ContentBlock::text(text),
        Content::Image { url, .. } => parts(&url).map(|(data, kind)| ContentBlock::image(data, kind)),
        Content::Audio { url } => parts(&url).map(|(data, kind)| ContentBlock::audio(data, kind)),
    };
    // Replace a malformed block with text, because a client would refuse the whole result over it.
    media.unwrap_or_else(|| ContentBlock::text("[left out: a data: URL that is malformed]"))
}

/// The data in base64, and the MIME type.
fn parts(url: &str) -> Option<(String, String)> {
    let (header, data) = url.split_once(':')?.1.split_once(',')?;
    let bytes =
        if header.ends_with(";base64") { STANDARD.decode(data).ok()? } else { percent_decode_str(data).collect() };
    Some((STANDARD.encode(bytes), header.split(';').next()?.into()))
}
