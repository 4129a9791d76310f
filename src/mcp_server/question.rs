//! What the user is asked: to approve a script's calls, or a server's own question.

use cellhost_frames::{CallError, Delivery, Limit, MIB, text::visible};
use serde_json::{Map, Value, json};
use tokio::sync::oneshot;
use uuid::Uuid;

use crate::calls::{Answer, Call, Gate, warning_of};

/// Nobody can approve what a dialog cannot show.
const SHOWN_BYTES: usize = MIB;
const SCOPE: &str = "allow";
const ONCE: &str = "once";
const FOR_THE_SCRIPT: &str = "for this script";
const ALWAYS: &str = "always for this tool";

pub struct Question {
    /// The parameters of `elicitation/create`.
    pub request: Value,
    subject: Subject,
}

enum Subject {
    Approval { calls: Vec<Call>, offers_always: bool },
    Servers(oneshot::Sender<Value>),
}

/// What the user's answer means for calls.
#[derive(Default)]
pub struct Decision {
    pub answers: Vec<(Uuid, Answer)>,
    /// The calls whose tools are approved for good.
    pub always: Vec<Call>,
}

impl Question {
    pub fn of_server(server: &str, mut request: Value, answer: oneshot::Sender<Value>) -> Self {
        // The name comes first, so that a server cannot pass its question off as an approval.
        let message =
            format!("The server {} asks: {}", visible(server), request["message"].as_str().unwrap_or_default());
        let fields = request.pointer_mut("/requestedSchema/properties").and_then(Value::as_object_mut);
        fields.into_iter().flat_map(Map::values_mut).filter_map(Value::as_object_mut).for_each(simplify_field);
        let request = json!({ "mode": "form", "message": message, "requestedSchema": request["requestedSchema"] });
        Self { request, subject: Subject::Servers(answer) }
    }

    /// One question for as many of the calls as it can show. It fails with the answer for a call that it cannot.
    pub fn of_calls(calls: &[Call]) -> Result<Self, (Uuid, Answer)> {
        let (mut lines, mut shown) = (String::new(), Vec::new());
        for call in calls {
            let name = format!("{}/{}", call.tool.namespace.as_deref().unwrap_or_default(), call.tool.name);
            let (input, warning) = (call.input().unwrap_or("{}"), warning_of(&call.undeclared_keys));
            let line = format!("\n\n{} {}{}", visible(&name), visible(input), visible(&warning));
            if line.len() > SHOWN_BYTES {
                return Err((
                    call.invocation,
                    declined(&format!("its input passes {}", Limit::ShownInput(SHOWN_BYTES))),
                ));
            } else if lines.len() + line.len() <= SHOWN_BYTES {
                lines += &line;
                shown.push(call.clone());
            }
        }
        let what = if let [_] = shown[..] { "this call".into() } else { format!("these {} calls", shown.len()) };
        let offers_always = shown.iter().all(Gate::may_approve_always);
        let scopes: Vec<_> = [ONCE, FOR_THE_SCRIPT].into_iter().chain(offers_always.then_some(ALWAYS)).collect();
        let choice = json!({ "type": "string", "title": "Allow", "enum": scopes, "default": ONCE });
        let form = json!({ "type": "object", "properties": { SCOPE: choice } });
        let message = format!("Allow a script to make {what}?{lines}");
        let request = json!({ "mode": "form", "message": message, "requestedSchema": form });
        Ok(Self { request, subject: Subject::Approval { calls: shown, offers_always } })
    }

    /// Takes the result of `elicitation/create`, or why there is none.
    pub fn answer(self, result: Result<Value, &str>) -> Decision {
        let (calls, offers_always) = match self.subject {
            Subject::Approval { calls, offers_always } => (calls, offers_always),
            Subject::Servers(answer) => {
                _ = result.map(|result| answer.send(result));
                return Decision::default();
            }
        };
        let (answer, is_always) = match result {
            Ok(result) if result["action"] == "accept" => match &result["content"][SCOPE] {
                scope if scope.is_null() || scope == ONCE => (Answer::Approve { rest_of_cell: false }, false),
                scope if scope == FOR_THE_SCRIPT => (Answer::Approve { rest_of_cell: true }, false),
                scope if scope == ALWAYS => (Answer::Approve { rest_of_cell: false }, offers_always),
                _ => (declined("the answer was none of the question's choices"), false),
            },
            Ok(result) if result["action"] == "decline" => (declined("the user said no"), false),
            Ok(_) => (declined("the user closed the question"), false),
            Err(reason) => (declined(reason), false),
        };
        let answers = calls.iter().map(|call| (call.invocation, answer.clone())).collect();
        Decision { answers, always: if is_always { calls } else { Vec::new() } }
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
    Answer::Result(CallError::new(Delivery::NotSent, reason).into())
}
