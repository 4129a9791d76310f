//! A scripted app-server. It keeps house by itself and hands every other message to the test.

use std::{collections::HashSet, sync::Arc};

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpListener,
    process::Command,
    sync::mpsc,
};
use tokio_util::task::AbortOnDropHandle;

use super::{Server, cellhost, soon};

#[derive(Default)]
pub struct Books {
    /// Housekeeping methods that the test wants to answer itself.
    pub taken_over: HashSet<&'static str>,
    pub requests: Vec<Value>,
    /// What Codex calls itself.
    pub user_agent: &'static str,
}

pub struct Fake {
    port: u16,
    pub books: Arc<Mutex<Books>>,
    received: mpsc::Receiver<Value>,
    /// Bytes to write, or `None` to hang up.
    outgoing: mpsc::Sender<Option<Vec<u8>>>,
    _task: AbortOnDropHandle<()>,
}

impl Books {
    fn keep_house(&mut self, request: &Value) -> Option<Value> {
        self.requests.push(request.clone());
        Some(match request["method"].as_str().filter(|method| !self.taken_over.contains(method))? {
            "initialize" => json!({ "userAgent": self.user_agent }),
            "thread/name/set" | "thread/resume" | "thread/unsubscribe" => json!({}),
            "thread/backgroundTerminals/clean"
            | "skills/list"
            | "account/read"
            | "command/exec"
            | "thread/settings/update" => json!({}),
            "thread/start" => json!({ "thread": { "id": "T" }, "model": "fake" }),
            "config/read" => json!({ "config": { "model_provider": "mock" } }),
            "model/list" => json!({ "data": [] }),
            _ => return None,
        })
    }
}

impl Fake {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (port, books) = (listener.local_addr().unwrap().port(), Arc::<Mutex<Books>>::default());
        let ((forward, received), (outgoing, mut writes)) = (mpsc::channel(999), mpsc::channel::<Option<Vec<u8>>>(999));
        let kept = books.clone();
        let task = tokio::spawn(async move {
            loop {
                let socket = listener.accept().await.unwrap().0;
                socket.set_nodelay(true).unwrap();
                let (reading, mut writing) = socket.into_split();
                let mut lines = BufReader::new(reading).lines();
                loop {
                    let bytes = tokio::select! {
                        Some(write) = writes.recv() => write,
                        line = lines.next_line() => {
                            let Ok(Some(line)) = line else { break };
                            let message: Value = serde_json::from_str(&line).unwrap();
                            let result = kept.lock().keep_house(&message);
                            let Some(result) = result else {
                                if message["method"] != "initialized" {
                                    forward.send(message).await.unwrap();
                                }
                                continue;
                            };
                            Some(format!("{}\n", json!({ "id": message["id"], "result": result })).into_bytes())
                        }
                    };
                    let Some(bytes) = bytes else { break };
                    _ = writing.write_all(&bytes).await;
                }
            }
        });
        Self { port, books, received, outgoing, _task: AbortOnDropHandle::new(task) }
    }

    pub async fn host(&self, flags: &[&str]) -> Server {
        Server::spawn(self.as_codex_of(cellhost().args(["serve", "--listen", "grpc://127.0.0.1:0"])).args(flags)).await
    }

    pub fn as_codex_of<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let program = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/support/fake-codex");
        command.env("FAKE_CODEX_PORT", self.port.to_string()).args(["--codex", program])
    }

    /// The next message that is not housekeeping.
    pub async fn next(&mut self) -> Value {
        soon(self.received.recv()).await.unwrap()
    }

    pub async fn expect(&mut self, method: &str) -> Value {
        let request = self.next().await;
        assert_eq!(request["method"], method, "{request}");
        request
    }

    pub fn write(&self, bytes: impl Into<Vec<u8>>) {
        self.outgoing.try_send(Some(bytes.into())).unwrap();
    }

    pub fn send(&self, message: Value) {
        self.write(format!("{message}\n"));
    }

    pub fn hang_up(&self) {
        self.outgoing.try_send(None).unwrap();
    }

    pub fn reply(&self, request: &Value, result: Value) {
        self.send(json!({ "id": request["id"], "result": result }));
    }

    pub fn refuse(&self, request: &Value, code: i64, message: &str) {
        self.send(json!({ "id": request["id"], "error": { "code": code, "message": message } }));
    }

    /// A notification about a turn of the thread `T`.
    pub fn notify(&self, method: &str, turn: &str, mut params: Value) {
        (params["threadId"], params["turnId"]) = ("T".into(), turn.into());
        self.send(json!({ "method": method, "params": params }));
    }

    pub fn ask(&self, id: Value, method: &str, turn: &str, mut params: Value) {
        (params["threadId"], params["turnId"]) = ("T".into(), turn.into());
        self.send(json!({ "id": id, "method": method, "params": params }));
    }

    pub fn name_turn(&self, start: &Value, turn: &str) {
        self.reply(start, json!({ "turn": { "id": turn, "status": "inProgress" } }));
    }

    /// Waits for a `turn/start`, and begins it as `turn`.
    pub async fn accept(&mut self, turn: &str) {
        let start = self.expect("turn/start").await;
        self.name_turn(&start, turn);
        self.begin(turn);
    }

    pub fn begin(&self, turn: &str) {
        self.send(json!({ "method": "turn/started", "params": { "threadId": "T", "turn": { "id": turn } } }));
    }

    pub fn say(&self, turn: &str, text: &str) {
        self.notify("item/completed", turn, json!({ "item": { "type": "agentMessage", "id": "m", "text": text } }));
    }

    pub fn end(&self, turn: &str, status: &str) {
        self.send(json!({ "method": "turn/completed", "params": { "threadId": "T", "turn": { "id": turn, "status": status } } }));
    }
}
