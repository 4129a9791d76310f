//! One call of a tool, with the rounds in which a server without a handshake asks its questions.

use std::time::Duration;

use serde_json::{Map, Value, json};

use super::{
    connection::Connection,
    headers::{MIRROR_KEYWORD, header, mirror_arguments},
    message::Fault,
};
use crate::{
    plumbing::{
        heavy,
        loose_json::{Members, mend},
    },
    upstreams::{upstream::UpstreamCall, web::TRACE_HEADER},
};

/// The key of the invocation id in a call's `_meta`. A server can use the id to recognise a repeated call.
const INVOCATION_KEY: &str = "cellhost/invocationId";
const MOST_ROUNDS: usize = 32;

/// Returns the result as the server wrote it. `schema` is that of the tool's input.
pub async fn call_tool(
    connection: &Connection,
    call: UpstreamCall<'_>,
    schema: &str,
    patience: Duration,
) -> Result<String, Fault> {
    // JSON may have line breaks between its tokens, and on stdio each would start a new message.
    let arguments = call
        .input
        .filter(|json| json.trim() != "null")
        .map_or("{}".into(), |json| mend(json).replace(['\n', '\r'], " "));
    let (user, mut params) = (call.user.map(|user| (user.clone(), call.invocation)), json!({ "name": call.tool }));
    for round in 0..MOST_ROUNDS {
        let mut request = connection.request("tools/call", &params);
        request.members.extend([",\"arguments\":", &arguments]);
        request.meta.insert(INVOCATION_KEY.into(), call.invocation.to_string().into());
        if let Some(span) = call.span.header() {
            request.headers.extend(header(TRACE_HEADER, &span));
            request.meta.insert(TRACE_HEADER.into(), span.into());
        }
        (request.user, request.payer, request.patience) = (user.clone(), call.payer.clone(), patience);
        if connection.is_modern && schema.contains(MIRROR_KEYWORD) {
            let [schema, arguments] = [schema, &arguments].map(|json| serde_json::from_str(json).unwrap_or_default());
            mirror_arguments(&schema, &arguments, &mut request.headers);
        }
        let result = connection.link.request(request).await.map_err(|fault| match fault {
            // The server has had the first round, so the call as a whole has been sent.
            Fault::ConnectionGone | Fault::SessionGone | Fault::NotSent(_) if round > 0 => {
                Fault::Lost("it could not be given the answer to its question".into())
            }
            fault => fault,
        })?;
        let Some((questions, state)) = heavy::run(result.len(), || wanted_input(&result)) else { return Ok(result) };
        let mut answers = Map::new();
        for (key, question) in questions {
            let user = user.as_ref().filter(|_| question["method"] == "elicitation/create");
            let answer = connection.link.ask_user(user, question["params"].clone()).await;
            answers.insert(
                key,
                answer.ok_or(Fault::Damaged("it asks a question, and there is no user who can answer it"))?,
            );
        }
        params = json!({ "name": call.tool, "inputResponses": answers });
        state.into_iter().for_each(|state| params["requestState"] = state.into());
    }
    Err(Fault::TooManyRounds(MOST_ROUNDS))
}

fn wanted_input(result: &str) -> Option<(Map<String, Value>, Option<String>)> {
    let result = Members::parse(
        Some(result).filter(|json| json.len() <= cellhost_frames::MIB && json.contains("input_required"))?,
    )?;
    (result.raw("resultType")? == "\"input_required\"")
        .then(|| (result.get("inputRequests").unwrap_or_default(), result.get("requestState")))
}
