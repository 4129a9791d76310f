//! Turns a server's answer to a call into what the script gets.

use cellhost_frames::{CallError, Delivery, Limit};
use serde_json::Value;

use super::message::Fault;
use crate::plumbing::loose_json::Members;

const KNOWN_BLOCKS: [&str; 5] = ["text", "image", "audio", "resource", "resource_link"];
/// A result starts with these members, in this order.
const KNOWN_MEMBERS: [&str; 4] = ["content", "structuredContent", "isError", "_meta"];

/// Gives a result a list as its `content`, and passes on all that is unknown. Also says what was odd.
pub fn mend(result: &Members<'_>) -> (String, Option<&'static str>) {
    let is_known = |block: &str| {
        Members::parse(block)
            .and_then(|block| block.get::<String>("type"))
            .is_some_and(|kind| KNOWN_BLOCKS.contains(&&*kind))
    };
    let (content, oddity) = match (result.list("content"), result.raw("content")) {
        (Some(blocks), Some(json)) => {
            let oddity = "a result has a block of an unknown type, which is passed on as it is";
            (json.into(), (!blocks.iter().all(|block| is_known(block.get()))).then_some(oddity))
        }
        (_, None) => ("[]".into(), None),
        (_, Some(json)) => {
            let block = match json.as_bytes() {
                [b'{', ..] => json.into(),
                [b'"', ..] => format!(r#"{{"type":"text","text":{json}}}"#),
                _ => format!(r#"{{"type":"text","text":{}}}"#, Value::from(json)),
            };
            (format!("[{block}]"), Some("a result's content is not a list, so it is put in one"))
        }
    };
    let others = result.0.keys().map(String::as_str).filter(|key| *key != "resultType" && !KNOWN_MEMBERS.contains(key));
    let mut json = format!("{{\"content\":{content}");
    for (key, value) in KNOWN_MEMBERS.into_iter().skip(1).chain(others).filter_map(|key| Some((key, result.raw(key)?)))
    {
        let value = if key == "isError" && matches!(value, "1" | "\"true\"" | "\"True\"") { "true" } else { value };
        json.extend([",", &Value::from(key).to_string(), ":", value]);
    }
    (json + "}", oddity)
}

/// A call that has been sent is never sent again, because it may have been carried out.
pub fn of_fault(server: &str, fault: Fault, time_limit: Limit) -> CallError {
    let unknown = |problem| CallError::new(Delivery::Unknown, format!("{problem}; the call may have had its effect"));
    match fault {
        Fault::Error { code, message, data } => {
            let fields = format!(r#"{{"code":{},"data":{}}}"#, Value::from(code), data.as_deref().unwrap_or("null"));
            let code = code.map(|code| format!(" {code}")).unwrap_or_default();
            CallError::new(Delivery::Failed, format!("MCP error{code}: {message}")).with_fields(fields)
        }
        Fault::Status { status, words } => {
            let words = words.map(|words| format!(": {words}")).unwrap_or_default();
            match status {
                // A tool's own failure has the status 200, so this comes from a crash or from a proxy.
                // A server may also redirect after it has done the work.
                500.. | 302 | 303 => unknown(format!("the MCP server {server} answered HTTP {status}{words}")),
                _ => CallError::new(
                    Delivery::Failed,
                    format!("the MCP server {server} refused the call: HTTP {status}{words}"),
                ),
            }
        }
        Fault::Damaged(problem) => unknown(format!("the MCP server {server} gave no usable result: {problem}")),
        // On stdio, the reply may be that of another call.
        Fault::TooLarge(limit) => {
            let is_shared = matches!(limit, Limit::CallerMemory(_));
            let others = if is_shared { " beside its other calls and cells" } else { "" };
            unknown(format!(
                "a reply of the MCP server {server} does not fit in {limit}{others}, so this call has no result"
            ))
        }
        Fault::TooManyRounds(rounds) => {
            unknown(format!("the call was given up: the questions of {server} pass {}", Limit::McpRounds(rounds)))
        }
        Fault::TimedOut => unknown(format!("the call was cancelled: {server} did not answer within {time_limit}")),
        Fault::SessionGone => {
            CallError::new(Delivery::NotSent, format!("the MCP server {server} refused the call: HTTP 404"))
        }
        Fault::ConnectionGone => {
            CallError::not_sent(format_args!("the connection to the MCP server {server} had ended"))
        }
        Fault::NotSent(failure) => CallError::new(
            Delivery::NotSent,
            format!("the MCP server {server} is not available: {}", failure.for_callers()),
        ),
        Fault::Lost(_) => unknown(format!("the connection to the MCP server {server} was lost")),
    }
}
