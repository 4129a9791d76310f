//! A stand-in for the Responses and Chat Completions APIs on loopback.
//!
//! A prompt that is a JSON array is a script, and each request for it plays its next step. When the
//! steps run out, the model says the latest tool output. Any other prompt is answered with all the
//! prompts of its conversation, joined by `+`.

use std::{collections::HashMap, convert::Infallible, sync::Arc};

use axum::{
    Router,
    body::{Body, Bytes},
    extract::{DefaultBodyLimit, State},
    response::Response,
    routing::post,
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::watch};
use tokio_stream::StreamExt;
use tokio_util::task::AbortOnDropHandle;

#[derive(Default)]
struct Shared {
    steps_played: Mutex<HashMap<(String, String), usize>>,
    requests: watch::Sender<Vec<Value>>,
}

pub struct Model {
    pub origin: String,
    shared: Arc<Shared>,
    _server: AbortOnDropHandle<()>,
}

impl Model {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (origin, shared) = (format!("http://{}", listener.local_addr().unwrap()), Arc::<Shared>::default());
        let app = Router::new()
            .route("/v1/responses", post(respond))
            .route("/v1/chat/completions", post(complete))
            .layer(DefaultBodyLimit::disable())
            .with_state(shared.clone());
        let server = tokio::spawn(async { axum::serve(listener, app).await.unwrap() });
        Self { origin, shared, _server: AbortOnDropHandle::new(server) }
    }

    /// The body of the latest request that has `text` in it.
    pub fn latest_with(&self, text: &str) -> Option<String> {
        self.shared.requests.borrow().iter().rev().map(Value::to_string).find(|body| body.contains(text))
    }

    /// The bodies of all requests, once there are at least `count`.
    pub async fn requests(&self, count: usize) -> Vec<Value> {
        super::soon(self.shared.requests.subscribe().wait_for(|requests| requests.len() >= count))
            .await
            .unwrap()
            .clone()
    }
}

fn text(content: &Value) -> String {
    let parts = content.as_array().into_iter().flatten().filter_map(|part| part["text"].as_str());
    content.as_str().map_or_else(|| parts.collect::<Vec<_>>().join("\n"), Into::into)
}

fn next_step(shared: &Shared, request: &Value) -> Value {
    let input = || request["input"].as_array().into_iter().flatten();
    // Codex adds messages of its own, each of which starts with a tag.
    let said = input().filter(|item| item["role"] == "user").map(|item| text(&item["content"]));
    let prompts: Vec<_> = said.filter(|prompt| !prompt.starts_with(['<', '#'])).collect();
    let prompt = prompts.last().cloned().unwrap_or_default();
    let Ok(steps) = serde_json::from_str::<Vec<Value>>(&prompt) else { return json!({ "say": prompts.join("+") }) };
    let mut played = shared.steps_played.lock();
    let position = played.entry((request["prompt_cache_key"].to_string(), prompt)).or_default();
    *position += 1;
    let latest_output = input().filter_map(|item| item.get("output")).next_back().map(text).unwrap_or_default();
    steps.get(*position - 1).cloned().unwrap_or_else(|| json!({ "say": latest_output }))
}

/// Plays only `exec` steps, as calls of a function.
async fn complete(State(shared): State<Arc<Shared>>, body: Bytes) -> Response {
    let request: Value = serde_json::from_slice(&body).unwrap();
    let messages = request["messages"].as_array().unwrap();
    let steps: Value = serde_json::from_str(&text(&messages[0]["content"])).unwrap();
    let played = messages.iter().filter(|message| message["role"] == "tool").count();
    let message = match steps[played].get("exec") {
        Some(source) => {
            let function = json!({ "name": "exec", "arguments": json!({ "source": source }).to_string() });
            json!({ "role": "assistant", "tool_calls": [{ "id": format!("call_{played}"), "type": "function", "function": function }] })
        }
        None => json!({ "role": "assistant", "content": messages.last().unwrap()["content"] }),
    };
    shared.requests.send_modify(|requests| requests.push(request));
    let completion = json!({ "object": "chat.completion", "choices": [{ "index": 0, "message": message }] });
    Response::builder().header("content-type", "application/json").body(completion.to_string().into()).unwrap()
}

async fn respond(State(shared): State<Arc<Shared>>, body: Bytes) -> Response {
    let request: Value = serde_json::from_slice(&body).unwrap();
    let step = next_step(&shared, &request);
    shared.requests.send_modify(|requests| requests.push(request));

    let id = uuid::Uuid::new_v4().simple().to_string();
    let done = |item| json!({ "type": "response.output_item.done", "item": item });
    let mut events = vec![json!({ "type": "response.created", "response": { "id": id } })];
    if let Some(thought) = step.get("think") {
        let reasoning = |summary| json!({ "type": "reasoning", "id": format!("rs_{id}"), "summary": summary });
        events.push(json!({ "type": "response.output_item.added", "item": reasoning(json!([])) }));
        let (item, text) = (format!("rs_{id}"), thought);
        events.push(json!({ "type": "response.reasoning_summary_text.delta", "item_id": item, "summary_index": 0, "delta": text }));
        events.push(json!({ "type": "response.reasoning_summary_text.done", "item_id": item, "summary_index": 0, "text": text }));
        events.push(done(reasoning(json!([{ "type": "summary_text", "text": thought }]))));
    }
    if let Some(say) = step.get("say") {
        let message =
            |content| json!({ "type": "message", "id": format!("msg_{id}"), "role": "assistant", "content": content });
        events.push(json!({ "type": "response.output_item.added", "item": message(json!([])) }));
        events.push(json!({ "type": "response.output_text.delta", "item_id": format!("msg_{id}"), "delta": say }));
        events.push(done(message(json!([{ "type": "output_text", "text": say }]))));
    }
    if let Some(source) = step.get("exec") {
        events.push(done(json!({ "type": "custom_tool_call", "call_id": id, "name": "exec", "input": source })));
    }
    if let Some(name) = step.get("call") {
        events.push(done(
            json!({ "type": "function_call", "call_id": id, "name": name, "arguments": step["with"].to_string() }),
        ));
    }
    let usage = json!({ "input_tokens": 20, "output_tokens": 5, "total_tokens": 25 });
    let hangs = step.get("hang").is_some();
    events.extend(match step.get("fail") {
        _ if hangs => None,
        Some(code) => Some(json!({ "type": "response.failed", "response": { "id": id, "error": { "code": code, "message": "SECRET" } } })),
        None => Some(json!({ "type": "response.completed", "response": { "id": id, "usage": usage } })),
    });

    let frames: String =
        events.iter().map(|event| format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap())).collect();
    let silence = tokio_stream::pending().take(usize::from(hangs));
    let mut response = Response::builder().header("content-type", "text/event-stream");
    if let Some(model) = step["answered_by"].as_str() {
        response = response.header("openai-model", model);
    }
    response.body(Body::from_stream(tokio_stream::once(Ok::<_, Infallible>(frames)).chain(silence))).unwrap()
}
