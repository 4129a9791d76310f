//! An outcome as the result of an MCP call, in words for a model.

use cellhost_frames::Content;
use rmcp::model::{CallToolResult, ContentBlock};

use crate::session::{Outcome, State, media};

/// `cell` is the id by which the model knows the script.
pub fn of_outcome(Outcome { state, output, budget, .. }: Outcome, cell: &str) -> CallToolResult {
    let items = output.render(budget);
    let mut remark = state.remark(&items);
    if let (State::Yielded | State::Pending(_), Some(remark)) = (&state, &mut remark) {
        *remark += &format!(" Call wait with cell_id \"{cell}\".");
    }
    let blocks = items.into_iter().map(block).chain(remark.map(ContentBlock::text)).collect();
    let is_error = matches!(state, State::Finished { result: Err(_), .. } | State::Missing);
    if is_error { CallToolResult::error(blocks) } else { CallToolResult::success(blocks) }
}

pub fn still_running(cell: &str) -> CallToolResult {
    of_outcome(*Outcome::new(None, State::Yielded), cell)
}

/// Tells the model how a later script can share this one's store.
pub fn add_session(result: &mut CallToolResult, session: &str) {
    let text = format!("To load() in a later script what this one has, call exec with session \"{session}\".");
    result.content.push(ContentBlock::text(text));
    result.meta.get_or_insert_default().insert("cellhost/session".into(), session.into());
}

pub fn of_problem(problem: String) -> CallToolResult {
    CallToolResult::error(vec![ContentBlock::text(problem)])
}

fn block(item: Content) -> ContentBlock {
    let media = match item {
        Content::Text(text) | Content::Note(text) => return ContentBlock::text(text),
        Content::Image { url, .. } => media::parts(&url).map(|(data, kind)| ContentBlock::image(data, kind)),
        Content::Audio { url } => media::parts(&url).map(|(data, kind)| ContentBlock::audio(data, kind)),
    };
    media.unwrap_or_else(|| ContentBlock::text(media::MALFORMED))
}
