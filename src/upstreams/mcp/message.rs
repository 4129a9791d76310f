//! Makes what sense can be made of a message from a server.

use cellhost_frames::Limit;
use serde_json::{Value, value::RawValue};

use crate::{
    plumbing::{
        json,
        loose_json::{Members, mend},
    },
    upstreams::{secrets::Secrets, upstream::Unavailable},
};

/// The revisions of MCP that the host asks for.
pub const WITH_HANDSHAKE: &str = "2025-11-25";
pub const WITHOUT_HANDSHAKE: &str = "2026-07-28";
/// A server's request or notification is parsed into a tree, so it must be small.
const PARAMS_BYTES: usize = 256 << 10;

pub enum Message {
    /// `id` is `None` if it is missing or cannot be one that the host sent.
    Reply {
        id: Option<u64>,
        outcome: Result<String, Fault>,
    },
    Request {
        id: Value,
        method: String,
        params: Value,
    },
    Notification {
        method: String,
        params: Value,
    },
}

/// Why a request has no result.
#[derive(Clone, Debug)]
pub enum Fault {
    /// `message` and `data` are the server's words, and may hold tool data.
    Error {
        code: Option<i64>,
        message: String,
        data: Option<String>,
    },
    Status {
        status: u16,
        words: Option<String>,
    },
    Damaged(&'static str),
    TooLarge(Limit),
    TooManyRounds(usize),
    TimedOut,
    /// The server no longer knows the HTTP session, and so has not carried the request out.
    SessionGone,
    /// The connection had ended before the request could be sent.
    ConnectionGone,
    NotSent(Unavailable),
    Lost(String),
}

impl From<Fault> for Unavailable {
    fn from(fault: Fault) -> Self {
        let (cause, quotation) = match fault {
            Fault::NotSent(failure) => return failure,
            Fault::Error { code, message, .. } => {
                (format!("it answered with error {}", code.unwrap_or_default()), Some(message))
            }
            Fault::Status { status: status @ 300..400, .. } => {
                (format!("it answered HTTP {status}, a redirect that is not followed; correct its url"), None)
            }
            Fault::Status { status, words } => (format!("it answered HTTP {status}"), words),
            Fault::Damaged(problem) => (problem.into(), None),
            Fault::TooLarge(limit) => (format!("its reply would pass {limit}"), None),
            Fault::TooManyRounds(rounds) => (format!("its questions pass {}", Limit::McpRounds(rounds)), None),
            Fault::TimedOut => ("it did not answer in time".into(), None),
            Fault::SessionGone => ("it has forgotten the session".into(), None),
            Fault::ConnectionGone => ("it has exited, or closed its input".into(), None),
            Fault::Lost(cause) => (cause, None),
        };
        Self { cause, quotation, ..Self::default() }
    }
}

/// Returns nothing for text that is no message at all, such as a line of a server's log.
pub fn read(bytes: &[u8], secrets: &Secrets) -> Vec<Message> {
    let text = String::from_utf8_lossy(bytes);
    // A server may have printed something else at the start of the same line.
    let starts = [Some(0), text.find("{\"").filter(|&start| start > 0)];
    let parsed = starts.into_iter().flatten().find_map(|start| {
        let mended = mend(&text[start..]);
        let json = secrets.hide_in_json(&mended);
        let batch: Option<Vec<&RawValue>> = serde_json::from_str(&json).ok();
        let each = |batch: Vec<_>| batch.into_iter().map(RawValue::get).filter_map(Members::parse).collect::<Vec<_>>();
        // Two threads of a server may have written to one line.
        let joined = || serde_json::Deserializer::from_str(&json).into_iter().collect::<Result<Vec<_>, _>>().ok();
        let all = (batch.map(each))
            .or_else(|| Some(vec![Members::parse(&json)?]))
            .or_else(|| joined().map(each).filter(|all| all.len() > 1))?;
        // After other text, an object may as well be a piece of a damaged reply.
        let all = all.iter().filter(|members| start == 0 || members.0.contains_key("jsonrpc"));
        Some(all.filter_map(interpret).collect::<Vec<_>>()).filter(|messages| start == 0 || !messages.is_empty())
    });
    parsed.unwrap_or_else(|| unreadable(&text, Fault::Damaged("its reply is not valid JSON")).into_iter().collect())
}

fn interpret(members: &Members<'_>) -> Option<Message> {
    let (result, error) = (members.raw("result"), members.raw("error"));
    if let Some(method) = members.get("method").filter(|_| result.or(error).is_none()) {
        let params = members
            .raw("params")
            .filter(|json| json.len() <= PARAMS_BYTES)
            .and_then(|json| serde_json::from_str(json).ok());
        return Some(match members.get("id") {
            Some(id) => Message::Request { id, method, params: params.unwrap_or_default() },
            None => Message::Notification { method, params: params.unwrap_or_default() },
        });
    }
    // A line of a JSON log may have an `error` too.
    if !members.0.contains_key("jsonrpc")
        && (members.raw("id").and_then(number).is_none() || result.or(error).is_none())
    {
        return None;
    }
    let outcome = match (result, error.filter(|error| result.is_none() || !matches!(*error, "false" | "{}" | "\"\""))) {
        (_, Some(error)) => Err(read_error(error)),
        (Some(result), None) => Ok(result.into()),
        (None, None) => Err(Fault::Damaged("its reply has neither a result nor an error")),
    };
    Some(Message::Reply { id: members.raw("id").and_then(number), outcome })
}

fn read_error(json: &str) -> Fault {
    let error = Members::parse(json).unwrap_or_default();
    let message = error.get("message").or_else(|| serde_json::from_str(json).ok()).unwrap_or_else(|| json.into());
    let code = error.raw("code").and_then(|code| code.trim_matches('"').parse().ok());
    Fault::Error { code, message, data: error.raw("data").filter(|data| json::check(data).is_ok()).map(Into::into) }
}

/// Some servers send an id back as a string, or as `3.0`.
pub fn number(json: &str) -> Option<u64> {
    json.trim_matches('"').trim_end_matches(".0").parse().ok()
}

/// Turns text that looks like the remains of a reply into a failure. Nothing in it is trusted, so it has no id.
pub fn unreadable(text: &str, fault: Fault) -> Option<Message> {
    const ENVELOPE_BYTES: usize = 64;
    /// A line that is cut off before this cannot show what it is.
    const SHORTEST_KEY_END: usize = r#"{"jsonrpc"#.len();
    let (head, tail) = cellhost_frames::text::ends(text.trim(), ENVELOPE_BYTES, ENVELOPE_BYTES);
    let has_key_of_a_reply = ["\"jsonrpc", "\"id\"", "\"result", "\"error\""].iter().any(|key| head.contains(key));
    let opens_a_reply =
        head.starts_with('{') && (has_key_of_a_reply || (head.starts_with("{\"") && head.len() < SHORTEST_KEY_END));
    let has_an_envelope = text.trim_end().ends_with('}') && [head, tail].iter().any(|end| end.contains("jsonrpc\""));
    let may_be_a_reply = (opens_a_reply || has_an_envelope) && !head.contains("\"method\"");
    may_be_a_reply.then_some(Message::Reply { id: None, outcome: Err(fault) })
}
