//! What the user is asked: to approve a script's calls, or a server's own question.

use cellhost_frames::{CallResult, Limit, MIB, text::visible};
use serde_json::{Map, Value, json};
use tokio::sync::oneshot;
use uuid::Uuid;

use crate::session::{Answer, Call, CellId};

/// Nobody can approve what a dialog cannot show.
const SHOWN_BYTES: usize = MIB;
const FOR_THE_REST: &str = "rest_of_script";

pub struct Question {
    pub cell: CellId,
    /// The parameters of `elicitation/create`.
    pub request: Value,
    subject: Subject,
}

enum Subject {
    Approval(Vec<Uuid>),
    Servers(oneshot::Sender<Value>),
}

impl Question {
    pub fn of_server(cell: CellId, server: &str, mut request: Value, answer: oneshot::Sender<Value>) -> Self {
        // The name comes first, so that a server cannot pass its question off as an approval.
        let message =
            format!("The server {} asks: {}", visible(server), request["message"].as_str().unwrap_or_default());
        let fields = request.pointer_mut("/requestedSchema/properties").and_then(Value::as_object_mut);
        fields.into_iter().flat_map(Map::values_mut).filter_map(Value::as_object_mut).for_each(simplify_field);
        let request = json!({ "mode": "form", "message": message, "requestedSchema": request["requestedSchema"] });
        Self { cell, request, subject: Subject::Servers(answer) }
    }

    /// One question for as many of the calls as it can show. It fails with the answer for a call that it cannot.
    pub fn of_calls(cell: CellId, calls: &[Call]) -> Result<Self, (Uuid, Answer)> {
        let (mut lines, mut shown) = (String::new(), Vec::new());
        for call in calls {
            let name = format!("{}/{}", call.tool.namespace.as_deref().unwrap_or_default(), call.tool.name);
            let line = format!("\n\n{} {}", visible(&name), visible(call.input().unwrap_or("{}")));
            if line.len() > SHOWN_BYTES {
                return Err((
                    call.invocation,
                    declined(&format!("its input passes {}", Limit::ShownInput(SHOWN_BYTES))),
                ));
            } else if lines.len() + line.len() <= SHOWN_BYTES {
                lines += &line;
                shown.push(call.invocation);
            }
        }
        let (what, tools) = if let [_] = shown[..] {
            ("this call".into(), "this tool")
        } else {
            (format!("these {} calls", shown.len()), "these tools")
        };
        let choice = json!({ "type": "boolean", "title": format!("Allow {tools} for the rest of the script"), "default": false });
        let form = json!({ "type": "object", "properties": { FOR_THE_REST: choice } });
        let request = json!({ "mode": "form", "message": format!("Allow a script to make {what}?{lines}"), "requestedSchema": form });
        Ok(Self { cell, request, subject: Subject::Approval(shown) })
    }

    /// Takes the result of `elicitation/create`, or why there is none, and returns the answers that calls get.
    pub fn answer(self, result: Result<Value, &str>) -> Vec<(Uuid, Answer)> {
        let calls = match self.subject {
            Subject::Approval(calls) => calls,
            Subject::Servers(answer) => {
                _ = result.map(|result| answer.send(result));
                return Vec::new();
            }
        };
        let answer = match result {
            Ok(result) if result["action"] == "accept" => {
                Answer::Approve { rest_of_cell: result["content"][FOR_THE_REST] == true }
            }
            Ok(result) if result["action"] == "decline" => declined("the user said no"),
            Ok(_) => declined("the user closed the question"),
            Err(reason) => declined(reason),
        };
        calls.into_iter().map(|call| (call, answer.clone())).collect()
    }
}

/// Servers write fields that MCP's forms do not allow: optional ones as a union with null, and unknown formats.
fn simplify_field(field: &mut Map<String, Value>) {
    if let Some(Value::Array(branches)) = field.get("anyOf")
        && let [Value::Object(only)] = branches.iter().filter(|branch| branch["type"] != "null").collect::<Vec<_>>()[..]
    {
        field.extend(only.clone());
        field.remove("anyOf");
    }
    let is_known = |format: &Value| matches!(format.as_str(), Some("email" | "uri" | "date" | "date-time"));
    field.retain(|keyword, value| !value.is_null() && (keyword != "format" || is_known(value)));
}

fn declined(reason: &str) -> Answer {
    Answer::Result(CallResult::Error(reason.into()))
}
