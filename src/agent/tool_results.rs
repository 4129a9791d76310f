//! A tool's result on its way through Codex, which wraps it in an MCP result of its own.
//!
//! A model, or a script on another host, gets only the substance of a result. For a script that runs here the whole
//! result goes in, and is unwrapped when Codex hands it back.

use cellhost_catalog::{Route, Tool};
use cellhost_frames::{CallError, CallResult, Delivery, HttpHead, Limit, MIB};
use serde::Deserialize;
use serde_json::{Value, json};

use super::tools::is_like_mcp;
use crate::plumbing::{
    json::{compact, is_mcp_failure},
    loose_json::{Members, mend},
};

/// Codex echoes a result in an item, escaped once more, and that must fit one of its messages.
pub const RESULT_BYTES: usize = 16 * MIB;

/// Who reads a result.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reader {
    ScriptOnThisHost,
    Other,
}

/// The JSON with which Codex's request for a call is answered.
pub fn reply(result: CallResult, route: Route, reader: Reader) -> String {
    if result.bytes() > RESULT_BYTES {
        let limit = Limit::ToolResult(RESULT_BYTES);
        let message = format!("the tool was called, but its result is larger than {limit}");
        return reply(CallError::new(Delivery::Unknown, message).into(), route, reader);
    }
    let is_whole = reader == Reader::ScriptOnThisHost;
    let message = match result {
        CallResult::Json(json) => return structured(true, &json),
        CallResult::Http(body, head) if is_whole => {
            return structured(true, &format!(r#"{{"body":{body},"{}":{}}}"#, HttpHead::KEY, json!(head)));
        }
        CallResult::Http(body, _) => return structured(true, &body),
        CallResult::McpJson(json) if is_whole => return structured(!is_mcp_failure(&json), &json),
        CallResult::McpJson(json) if is_mcp_failure(&json) => text_of(&json).unwrap_or(json),
        CallResult::McpJson(json) if route == Route::Caller => return structured(true, &json),
        CallResult::McpJson(json) => return structured(true, &substance_of(&json).unwrap_or(json)),
        CallResult::Failed(CallError { message, fields, delivery }) if is_whole => {
            let (message, fields) = (Value::from(message), fields.as_deref().unwrap_or("{}"));
            return structured(
                false,
                &format!(r#"{{"message":{message},"fields":{fields},"delivery":{}}}"#, json!(delivery)),
            );
        }
        CallResult::Failed(CallError { message, fields: Some(fields), .. }) => format!("{message} {fields}"),
        CallResult::Failed(error) => error.message,
    };
    failure(&message).to_string()
}

pub fn failure(message: &str) -> Value {
    json!({ "success": false, "errorMessage": if message.is_empty() { "the tool call failed" } else { message } })
}

/// The JSON stays text, since a tree of it could take fifty times its size.
fn structured(success: bool, json: &str) -> String {
    match compact(&mend(json)) {
        Ok(json) => format!(r#"{{"success":{success},"structuredContent":{json}}}"#),
        Err(cause) => failure(&format!("the tool was called, but Codex cannot carry its result: {cause}")).to_string(),
    }
}

/// The structured content of an MCP result, or else its text. `None` if it has more than text, such as an image.
fn substance_of(result: &str) -> Option<String> {
    let structured = Members::parse(result)?.raw("structuredContent").filter(|json| *json != "null");
    structured.map(Into::into).or_else(|| Some(Value::from(text_of(result)?).to_string()))
}

/// `None` unless every block of an MCP result is text.
fn text_of(result: &str) -> Option<String> {
    #[derive(Deserialize)]
    struct Block {
        text: String,
    }
    let blocks: Vec<Block> = Members::parse(result)?.get("content")?;
    Some(blocks.into_iter().map(|block| block.text).collect::<Vec<_>>().join("\n"))
}

/// What a script on this host gets for the result that Codex has handed back.
pub fn unwrap(tool: &Tool, result: CallResult) -> CallResult {
    let is_of_codexs_server = is_like_mcp(tool.namespace.as_deref().unwrap_or(&tool.name));
    match result {
        // Codex tells its model that its own MCP tools resolve even when they fail, and an MCP failure would throw.
        CallResult::McpJson(json) if is_of_codexs_server && is_mcp_failure(&json) => CallResult::Json(json),
        CallResult::Json(ref json) | CallResult::McpJson(ref json) if !is_of_codexs_server => {
            wrapped_in(json).unwrap_or(result)
        }
        other => other,
    }
}

/// `None` for the result of one of Codex's built-in tools, which is not wrapped.
fn wrapped_in(wrapper: &str) -> Option<CallResult> {
    let members = Members::parse(wrapper).filter(|members| members.raw("content").is_some())?;
    let has_failed: bool = members.get("isError")?;
    let inner = match members.raw("structuredContent") {
        None if has_failed => return text_of(wrapper).map(|message| CallError::new(Delivery::Failed, message).into()),
        inner => inner.unwrap_or("null"),
    };
    let parts = Members::parse(inner);
    if let Some((parts, head)) = parts.as_ref().and_then(|parts| Some((parts, parts.get(HttpHead::KEY)?))) {
        return Some(CallResult::Http(parts.raw("body").unwrap_or("null").into(), head));
    }
    let has_content = parts.as_ref().and_then(|parts| parts.raw("content")).is_some_and(|json| json.starts_with('['));
    // A plain value that looks like a successful MCP result is only printed like one, so it may be taken for one.
    Some(match (has_failed, is_mcp_failure(inner)) {
        (false, false) if has_content => CallResult::McpJson(inner.into()),
        (false, _) => CallResult::Json(inner.into()),
        (true, true) => CallResult::McpJson(inner.into()),
        (true, false) => {
            let parts = parts?;
            let fields = Some(parts.raw("fields")?.into());
            CallError { message: parts.get("message")?, fields, delivery: parts.get("delivery")? }.into()
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_gets_the_substance_of_a_servers_result() {
        let check = |result: &str, expected: Value| {
            let reply = reply(CallResult::McpJson(result.into()), Route::Upstream, Reader::Other);
            assert_eq!(serde_json::from_str::<Value>(&reply).unwrap(), expected);
        };
        let success = |value| json!({ "success": true, "structuredContent": value });
        check(r#"{"content":[{"text":"x"}],"structuredContent":{"a":1}}"#, success(json!({ "a": 1 })));
        check(r#"{"content":[{"text":"a"},{"text":"b"}]}"#, success(json!("a\nb")));
        check(r#"{"content":[{"text":"no"}],"isError":true}"#, failure("no"));
        check(r#"{"content":[{"type":"image"}]}"#, success(json!({ "content": [{ "type": "image" }] })));
    }
}
