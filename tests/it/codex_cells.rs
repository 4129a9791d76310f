//! Real Codex with cellhost in place of its own code-mode host.

use std::{fs, os::unix::fs::symlink, path::Path, process::Stdio};

use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
};

use crate::support::{BINARY, Server, assert_has, cellhost, codex::Codex, soon};

struct AppServer {
    process: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl AppServer {
    async fn start(codex: &Codex, program: &Path, flags: &[&str]) -> Self {
        let mut command = Command::new(program);
        codex.isolate(&mut command).arg("app-server").args(flags);
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let mut server = Self { lines: BufReader::new(process.stdout.take().unwrap()).lines(), process };
        let client =
            json!({ "clientInfo": { "name": "test", "version": "0" }, "capabilities": { "experimentalApi": true } });
        server.request("initialize", client).await;
        server
    }

    async fn send(&mut self, message: Value) {
        self.process.stdin.as_mut().unwrap().write_all(format!("{message}\n").as_bytes()).await.unwrap();
    }

    /// Reads up to a wanted message, answering each call of the tool `shout` on the way.
    async fn until(&mut self, wanted: impl Fn(&Value) -> bool) -> Value {
        loop {
            let message: Value = serde_json::from_str(&soon(self.lines.next_line()).await.unwrap().unwrap()).unwrap();
            if message["method"] == "item/tool/call" {
                let text = message["params"]["arguments"]["word"].as_str().unwrap().to_uppercase();
                let result = json!({ "success": true, "contentItems": [{ "type": "inputText", "text": text }] });
                self.send(json!({ "id": message["id"], "result": result })).await;
            } else if wanted(&message) {
                return message;
            }
        }
    }

    async fn request(&mut self, method: &str, params: Value) -> Value {
        self.send(json!({ "id": method, "method": method, "params": params })).await;
        self.until(|message| message["id"] == method).await["result"].take()
    }

    /// Plays `steps` and returns the last tool output that the model got.
    async fn turn(&mut self, thread: &Value, steps: Value) -> String {
        self.request(
            "turn/start",
            json!({ "threadId": thread, "input": [{ "type": "text", "text": steps.to_string() }] }),
        )
        .await;
        let ended = self.until(|message| message["method"] == "turn/completed").await;
        ended["params"]["turn"]["items"][0]["text"].as_str().unwrap_or_else(|| panic!("{ended}")).into()
    }

    async fn exercise(mut self) {
        let tool = json!({ "name": "shout", "description": "", "inputSchema": { "type": "object" } });
        let thread = self.request("thread/start", json!({ "ephemeral": true, "dynamicTools": [tool] })).await["thread"]
            ["id"]
            .take();
        let cell = |source: &str| json!([{ "exec": source }]);

        let calls = "store('said', await Promise.all(['a', 'b'].map(word => tools.shout({word})))); text('kept')";
        assert_has(self.turn(&thread, cell(calls)).await, "kept");
        assert_has(self.turn(&thread, cell("text(load('said'))")).await, r#"["A","B"]"#);
        // Only cellhost has this hint, so it also shows who ran the cell.
        assert_has(self.turn(&thread, cell("await tools.shuot({})")).await, "Did you mean tools.shout?");
        let stop = json!([{ "exec": "yield_control(); for (;;);" }, { "call": "wait", "with": { "cell_id": "4", "terminate": true } }]);
        assert_has(self.turn(&thread, stop).await, "Script terminated");
    }
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn codex_runs_its_cells_over_tcp() {
    let (codex, host) =
        (Codex::set_up().await, Server::spawn(cellhost().args(["--listen", "grpc://127.0.0.1:0"])).await);
    AppServer::start(&codex, &codex.program, &["--code-mode-host", &host.url]).await.exercise().await;
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn codex_starts_a_link_to_cellhost_over_stdio() {
    let (codex, folder) = (Codex::set_up().await, tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
    // Codex looks beside its real file, so it cannot be a symbolic link itself.
    let program = folder.path().join("codex");
    fs::hard_link(&codex.program, &program).or_else(|_| fs::copy(&codex.program, &program).map(drop)).unwrap();
    symlink(BINARY, folder.path().join("codex-code-mode-host")).unwrap();
    AppServer::start(&codex, &program, &[]).await.exercise().await;
}
