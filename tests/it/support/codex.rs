//! Real Codex, with a scratch home that knows only the mock model.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Stdio,
    sync::Arc,
};

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
};

use super::{Log, Server, cellhost, model::Model, soon};

/// Each of these would reach for the network.
const FEATURES_OFF: [&str; 10] = [
    "api_key_model_discovery",
    "apps",
    "daemon_auto_start",
    "daemon_updates",
    "in_app_updates",
    "plugins",
    "remote_plugin",
    "shell_snapshot",
    "skill_mcp_dependency_install",
    "tool_suggest",
];

pub struct Codex {
    pub program: PathBuf,
    pub home: TempDir,
    pub model: Arc<Model>,
}

impl Codex {
    pub async fn set_up() -> Self {
        Self::with_model(Model::start().await.into())
    }

    /// Another home, with the same model.
    pub fn sibling(&self) -> Self {
        Self::with_model(self.model.clone())
    }

    fn with_model(model: Arc<Model>) -> Self {
        let program = env::var_os("CODEX").expect("set CODEX to Codex's native executable, as .ci/run does").into();
        let home = tempfile::tempdir().unwrap();
        let origin = &model.origin;
        let settings = [
            "model = 'mock'".into(),
            "model_provider = 'mock'".into(),
            format!("openai_base_url = '{origin}/v1'"),
            format!("chatgpt_base_url = '{origin}/none/'"),
            format!(
                "model_providers.mock = {{ name = 'mock', base_url = '{origin}/v1', wire_api = 'responses', request_max_retries = 0, stream_max_retries = 0 }}"
            ),
            "otel = { exporter = 'none', trace_exporter = 'none', metrics_exporter = 'none' }".into(),
            "analytics.enabled = false".into(),
            "feedback.enabled = false".into(),
            "check_for_update_on_startup = false".into(),
            "cli_auth_credentials_store = 'file'".into(),
            "mcp_oauth_credentials_store = 'file'".into(),
            "suppress_unstable_features_warning = true".into(),
            "web_search = 'disabled'".into(),
            "features.code_mode = true".into(),
        ];
        let lines: Vec<String> =
            settings.into_iter().chain(FEATURES_OFF.map(|name| format!("features.{name} = false"))).collect();
        fs::write(home.path().join("config.toml"), lines.join("\n")).unwrap();
        Self { program, home, model }
    }

    pub fn edit_config(&self, edit: impl FnOnce(String) -> String) {
        let file = self.home.path().join("config.toml");
        fs::write(&file, edit(fs::read_to_string(&file).unwrap())).unwrap();
    }

    /// A cellhost that has started this Codex.
    pub async fn host(&self, flags: &[&str]) -> Server {
        let mut command = cellhost();
        self.isolate(&mut command).args(["serve", "--listen", "grpc://127.0.0.1:0", "--codex"]).arg(&self.program);
        Server::spawn(command.args(flags)).await
    }

    pub async fn logged_host(&self, flags: &[&str]) -> (Server, Log) {
        Server::spawn_logged(
            self.isolate(&mut cellhost()),
            &[&["--codex", self.program.to_str().unwrap()], flags].concat(),
        )
        .await
    }

    /// The texts of the files in which Codex keeps its threads' histories.
    pub fn histories(&self) -> Vec<String> {
        fn under(path: &Path) -> Vec<String> {
            match fs::read_dir(path) {
                Ok(entries) => entries.flat_map(|entry| under(&entry.unwrap().path())).collect(),
                Err(_) => fs::read_to_string(path).into_iter().collect(),
            }
        }
        under(&self.home.path().join("sessions"))
    }

    /// This Codex on a socket of its own, and the socket's path.
    pub fn listen(&self) -> (Child, PathBuf) {
        (self.listen_with(&[]), self.socket())
    }

    pub fn listen_with(&self, flags: &[&str]) -> Child {
        let mut command = Command::new(&self.program);
        self.isolate(&mut command).args(["app-server", "--listen", &format!("unix://{}", self.socket().display())]);
        command.args(flags).stdin(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
    }

    pub fn socket(&self) -> PathBuf {
        self.home.path().join("app.sock")
    }

    /// Gives a command no account, proxy or home but this one.
    pub fn isolate<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let home = self.home.path();
        command.env_clear().env("PATH", env::var_os("PATH").unwrap()).env("HOME", home).env("CODEX_HOME", home);
        command.current_dir(home).kill_on_drop(true)
    }
}

/// Codex spoken to directly.
pub struct AppServer {
    process: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl AppServer {
    pub async fn start(codex: &Codex, program: &Path, flags: &[&str]) -> Self {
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

    /// Returns when Codex has let go of its threads.
    pub async fn stop(mut self) {
        drop(self.process.stdin.take());
        soon(self.process.wait()).await.unwrap();
    }

    pub async fn request(&mut self, method: &str, params: Value) -> Value {
        self.send(json!({ "id": method, "method": method, "params": params })).await;
        self.until(|message| message["id"] == method).await["result"].take()
    }

    /// Plays `steps` and returns the last tool output that the model got.
    pub async fn turn(&mut self, thread: &Value, steps: Value) -> String {
        self.request(
            "turn/start",
            json!({ "threadId": thread, "input": [{ "type": "text", "text": steps.to_string() }] }),
        )
        .await;
        let ended = self.until(|message| message["method"] == "turn/completed").await;
        ended["params"]["turn"]["items"][0]["text"].as_str().unwrap_or_else(|| panic!("{ended}")).into()
    }
}
