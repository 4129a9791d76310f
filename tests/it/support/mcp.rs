//! A scripted MCP server, reached over stdio through a small shell bridge, or over HTTP.
//!
//! It lists two tools a page. `echo` returns its arguments, `whoami` the number of its connection, `grow` adds
//! the tool `grown`, `hang` never answers, and `die` hangs up or, over HTTP, gets status 429.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use axum::{
    Router,
    body::Bytes,
    extract::State,
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
    routing::post,
};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    sync::watch,
};
use tokio_util::task::AbortOnDropHandle;

use super::soon;

const BRIDGE: &str =
    r#"exec 3<>"/dev/tcp/127.0.0.1/$PORT"; echo "{\"secret\":\"$SECRET\"}" >&3; cat <&0 >&3 & exec cat <&3"#;

#[derive(Default)]
struct Shared {
    received: watch::Sender<Vec<Value>>,
    has_grown: AtomicBool,
    script: parking_lot::Mutex<Option<Box<Script>>>,
}

/// Gives the bytes of a reply, or `None` for the usual one. Over HTTP, a start such as `HTTP 400 ` sets the status.
type Script = dyn FnMut(&Value) -> Option<Vec<u8>> + Send;

pub struct FakeMcp {
    port: u16,
    pub url: String,
    shared: Arc<Shared>,
    _listeners: [AbortOnDropHandle<()>; 2],
}

impl FakeMcp {
    pub async fn start() -> Self {
        let bind = async || TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (lines, http, shared) = (bind().await, bind().await, Arc::<Shared>::default());
        let (port, url) = (lines.local_addr().unwrap().port(), format!("http://{}/mcp", http.local_addr().unwrap()));
        let app = Router::new()
            .route("/mcp", post(async || axum::response::Redirect::temporary("/mcp/")))
            .route("/mcp/", post(respond))
            .with_state(shared.clone());
        let state = shared.clone();
        let accepting = tokio::spawn(async move {
            for connection in 1.. {
                tokio::spawn(converse(state.clone(), lines.accept().await.unwrap().0, connection));
            }
        });
        let serving = tokio::spawn(async { axum::serve(http, app).await.unwrap() });
        Self { port, url, shared, _listeners: [accepting, serving].map(AbortOnDropHandle::new) }
    }

    pub fn script(&self, script: impl FnMut(&Value) -> Option<Vec<u8>> + Send + 'static) {
        *self.shared.script.lock() = Some(Box::new(script));
    }

    pub fn http(&self) -> Value {
        json!({ "url": self.url, "headers": { "Authorization": "Bearer sesame" } })
    }

    /// The messages that have `text` in them so far.
    pub fn count(&self, text: &str) -> usize {
        self.shared.received.borrow().iter().filter(|message| message.to_string().contains(text)).count()
    }

    /// Its entry in an `mcpServers` file.
    pub fn stdio(&self) -> Value {
        json!({ "command": "bash", "args": ["-c", BRIDGE], "env": { "PORT": self.port.to_string() } })
    }

    /// The messages that have `text` in them, once there are at least `count`.
    pub async fn received(&self, text: &str, count: usize) -> Vec<Value> {
        let matching = |all: &[Value]| {
            all.iter().filter(|message| message.to_string().contains(text)).cloned().collect::<Vec<_>>()
        };
        matching(&soon(self.shared.received.subscribe().wait_for(|all| matching(all).len() >= count)).await.unwrap())
    }
}

impl Shared {
    fn scripted(&self, message: &Value) -> Option<Vec<u8>> {
        let reply = self.script.lock().as_mut()?(message)?;
        self.received.send_modify(|received| received.push(message.clone()));
        Some(reply)
    }

    /// What to send back, or `None` to hang up.
    fn handle(&self, message: Value, connection: u32) -> Option<Vec<Value>> {
        self.received.send_modify(|received| received.push(message.clone()));
        let (params, mut replies) = (&message["params"], Vec::new());
        let structured = |value: &Value| json!({ "content": [{ "type": "text", "text": value.to_string() }], "structuredContent": value });
        let result = match (message["method"].as_str().unwrap_or_default(), params["name"].as_str().unwrap_or_default())
        {
            ("initialize", _) => json!({
                "protocolVersion": params["protocolVersion"],
                "capabilities": { "tools": { "listChanged": true } },
                "serverInfo": { "name": "fake", "version": "1" },
            }),
            ("tools/list", _) => self.page(params["cursor"].as_str().map_or(0, |cursor| cursor.parse().unwrap())),
            ("tools/call", "echo" | "grown") => structured(&params["arguments"]),
            ("tools/call", "whoami") => structured(&json!({ "connection": connection })),
            ("tools/call", "grow") => {
                self.has_grown.store(true, Ordering::SeqCst);
                replies.push(json!({ "jsonrpc": "2.0", "method": "notifications/tools/list_changed" }));
                json!({ "content": [] })
            }
            ("tools/call", "die") => return None,
            _ => return Some(replies),
        };
        replies.push(json!({ "jsonrpc": "2.0", "id": message["id"], "result": result }));
        Some(replies)
    }

    fn page(&self, from: usize) -> Value {
        let names = ["echo", "whoami", "grow", "hang", "die", "grown"];
        let names = &names[..names.len() - usize::from(!self.has_grown.load(Ordering::SeqCst))];
        let schema =
            json!({ "type": "object", "properties": { "n": { "type": "number" } }, "additionalProperties": true });
        let tools = names.iter().skip(from).take(2).map(
            |name| json!({ "name": name, "inputSchema": schema, "annotations": { "readOnlyHint": *name == "whoami" } }),
        );
        json!({ "tools": tools.collect::<Value>(), "nextCursor": (from + 2 < names.len()).then(|| (from + 2).to_string()) })
    }
}

async fn converse(shared: Arc<Shared>, socket: TcpStream, connection: u32) {
    let (reading, mut writing) = socket.into_split();
    let mut lines = BufReader::new(reading).lines();
    while let Ok(Some(line)) = lines.next_line().await {
        let message = serde_json::from_str(&line).unwrap();
        if let Some(reply) = shared.scripted(&message) {
            _ = writing.write_all(&[&reply[..], b"\n"].concat()).await;
            continue;
        }
        let Some(replies) = shared.handle(message, connection) else { return };
        _ = writing.write_all(replies.iter().map(|reply| format!("{reply}\n")).collect::<String>().as_bytes()).await;
    }
    shared.received.send_modify(|received| received.push(json!({ "closed": connection })));
}

async fn respond(State(shared): State<Arc<Shared>>, headers: HeaderMap, body: Bytes) -> Response {
    if headers.get("authorization").is_none_or(|value| value != "Bearer sesame") {
        return StatusCode::FORBIDDEN.into_response();
    }
    let (message, kind) =
        (serde_json::from_slice(&body).unwrap(), [("content-type", "application/json"), ("mcp-session-id", "s")]);
    if let Some(reply) = shared.scripted(&message) {
        let (status, body) = reply.strip_prefix(b"HTTP ").map_or((&b"200"[..], &reply[..]), |rest| rest.split_at(3));
        return (StatusCode::from_bytes(status).unwrap(), kind, body.to_vec()).into_response();
    }
    let Some(mut replies) = shared.handle(message, 0) else {
        return StatusCode::TOO_MANY_REQUESTS.into_response();
    };
    match replies.pop() {
        Some(reply) => (kind, reply.to_string()).into_response(),
        None => StatusCode::ACCEPTED.into_response(),
    }
}
