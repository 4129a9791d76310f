//! Real Codex, with a scratch home that knows only the mock model.

use std::{env, fs, path::PathBuf};

use tempfile::TempDir;
use tokio::process::Command;

use super::model::Model;

/// Each of these would reach for the network.
const FEATURES_OFF: [&str; 11] = [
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
    "unbounded_connection_retries",
];

pub struct Codex {
    pub program: PathBuf,
    pub home: TempDir,
    pub model: Model,
}

impl Codex {
    pub async fn set_up() -> Self {
        let program = env::var_os("CODEX").expect("set CODEX to Codex's native executable, as .ci/run does").into();
        let (home, model) = (tempfile::tempdir().unwrap(), Model::start().await);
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

    /// Gives a command no account, proxy or home but this one.
    pub fn isolate<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let home = self.home.path();
        command.env_clear().env("PATH", env::var_os("PATH").unwrap()).env("HOME", home).env("CODEX_HOME", home);
        command.current_dir(home).kill_on_drop(true)
    }
}
