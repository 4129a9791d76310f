use std::process::Stdio;

use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
};

use super::{cellhost, soon};

/// `cellhost mcp`, line by line.
pub struct Conversation {
    pub process: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Conversation {
    pub async fn open(config: &str) -> Self {
        Self::open_with(&["--mcp-config", config], json!({})).await
    }

    pub async fn open_with(flags: &[&str], capabilities: Value) -> Self {
        Self::spawn(cellhost().arg("mcp").args(flags), capabilities).await
    }

    pub async fn spawn(command: &mut Command, capabilities: Value) -> Self {
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut this = Self { lines: BufReader::new(process.stdout.take().unwrap()).lines(), process };
        let client = json!({ "name": "test", "version": "1" });
        this.ask(
            "initialize",
            json!({ "protocolVersion": "2025-06-18", "capabilities": capabilities, "clientInfo": client }),
        )
        .await;
        this.send(json!({ "method": "notifications/initialized" })).await;
        this
    }

    pub async fn send(&mut self, mut message: Value) {
        message["jsonrpc"] = "2.0".into();
        self.process.stdin.as_mut().unwrap().write_all(format!("{message}\n").as_bytes()).await.unwrap();
    }

    pub async fn next(&mut self) -> Value {
        serde_json::from_str(&soon(self.lines.next_line()).await.unwrap().unwrap()).unwrap()
    }

    pub async fn ask(&mut self, method: &str, params: Value) -> Value {
        self.send(json!({ "id": uuid::Uuid::new_v4().to_string(), "method": method, "params": params })).await;
        self.next().await["result"].take()
    }

    pub async fn call(&mut self, name: &str, arguments: Value) -> Value {
        self.ask("tools/call", json!({ "name": name, "arguments": arguments })).await
    }
}
