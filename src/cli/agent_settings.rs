//! The flags that set up turns.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, bail};

use super::settings::{count, time};
use crate::{
    agent::{self, Feature, Policy, SandboxMode, Times},
    server::{AppServer, TurnsConfig},
};

#[derive(clap::Args)]
#[command(next_help_heading = "Turns")]
pub struct AgentSettings {
    /// Start this Codex and forward turns to it. Its cells run here
    #[arg(long, env = "CELLHOST_CODEX", value_name = "PATH")]
    codex: Option<PathBuf>,
    /// Forward turns to a running app-server: ws://HOST:PORT or unix://PATH
    #[arg(long, env = "CELLHOST_APP_SERVER", value_name = "URL", value_parser = app_server_url)]
    app_server: Option<String>,
    /// A file that holds that app-server's token
    #[arg(long, env = "CELLHOST_APP_SERVER_TOKEN_FILE", value_name = "FILE")]
    app_server_token_file: Option<PathBuf>,
    /// A folder in which callers may set a turn's cwd
    #[arg(long, env = "CELLHOST_ALLOW_FOLDER", value_name = "FOLDER", value_delimiter = ':')]
    allow_folder: Vec<PathBuf>,
    /// A sandbox mode that callers may ask for, besides read-only
    #[arg(long, env = "CELLHOST_ALLOW_SANDBOX", value_name = "MODE", value_delimiter = ',')]
    allow_sandbox: Vec<SandboxMode>,
    /// Codex's tools that callers may turn on; with no value, none
    #[arg(long, env = "CELLHOST_ALLOW_TOOL", value_name = "TOOL", value_delimiter = ',', num_args = 0.., default_value = "web-search")]
    allow_tool: Vec<Feature>,
    /// Let callers give approvals, with which a command or patch leaves its sandbox
    #[arg(long, env = "CELLHOST_ALLOW_APPROVALS")]
    allow_approvals: bool,
    /// Pass the error text of Codex and its provider to callers and logs
    #[arg(long, env = "CELLHOST_SHOW_UPSTREAM_ERRORS")]
    show_upstream_errors: bool,
    /// Conversations that are loaded at once
    #[arg(long, env = "CELLHOST_MAX_CONVERSATIONS", value_name = "COUNT", value_parser = count, default_value = "4096")]
    max_conversations: usize,
    /// Unload a conversation that has been idle for this long
    #[arg(long, env = "CELLHOST_CONVERSATION_IDLE_TIME", value_name = "TIME", value_parser = time, default_value = "5m")]
    conversation_idle_time: Duration,
    /// Fail a turn in which Codex has been silent for this long
    #[arg(long, env = "CELLHOST_TURN_STALL_TIME", value_name = "TIME", value_parser = time, default_value = "10m")]
    turn_stall_time: Duration,
    /// How long Codex has to end an interrupted turn
    #[arg(long, env = "CELLHOST_INTERRUPT_GRACE", value_name = "TIME", value_parser = time, default_value = "10s")]
    interrupt_grace: Duration,
    /// Decline an approval that the caller has not answered in this time
    #[arg(long, env = "CELLHOST_APPROVAL_TIMEOUT", value_name = "TIME", value_parser = time, default_value = "5m")]
    approval_timeout: Duration,
    /// Fail a turn's tool call that the caller has not answered in this time
    #[arg(long, env = "CELLHOST_TURN_TOOL_TIMEOUT", value_name = "TIME", value_parser = time, default_value = "30m")]
    turn_tool_timeout: Duration,
    /// How long Codex has to answer a request
    #[arg(long, env = "CELLHOST_APP_SERVER_TIMEOUT", value_name = "TIME", value_parser = time, default_value = "60s")]
    app_server_timeout: Duration,
    /// How long a turn waits for a dropped --app-server to come back
    #[arg(long, env = "CELLHOST_REJOIN_TIME", value_name = "TIME", value_parser = time, default_value = "30s")]
    rejoin_time: Duration,
}

fn app_server_url(text: &str) -> Result<String, &'static str> {
    let is_known =
        ["ws://", "unix://"].iter().any(|scheme| text.strip_prefix(scheme).is_some_and(|rest| !rest.is_empty()));
    if is_known { Ok(text.into()) } else { Err("expected ws://HOST:PORT or unix://PATH") }
}

impl AgentSettings {
    pub fn into_config(self) -> anyhow::Result<Option<TurnsConfig>> {
        let app_server = match (self.codex, self.app_server) {
            (Some(_), Some(_)) => bail!("give --codex or --app-server, not both"),
            (Some(program), _) => AppServer::Own(program),
            (_, Some(url)) => AppServer::Attached { url, token_file: self.app_server_token_file },
            (None, None) => return Ok(None),
        };
        let resolve = |folder: &PathBuf| {
            let resolved = folder.canonicalize().ok().or_else(|| agent::resolve_folder(folder).ok());
            resolved.with_context(|| format!("--allow-folder: there is no folder {}", folder.display()))
        };
        let policy = Policy {
            folders: self.allow_folder.iter().map(resolve).collect::<Result<_, _>>()?,
            sandboxes: self.allow_sandbox,
            features: self.allow_tool,
            approvals: self.allow_approvals,
        };
        let times = Times {
            stall: self.turn_stall_time,
            interrupt_grace: self.interrupt_grace,
            approval: self.approval_timeout,
            tool_call: self.turn_tool_timeout,
            rejoin: self.rejoin_time,
            idle: self.conversation_idle_time,
        };
        let agent = agent::Config {
            policy,
            times,
            conversations: self.max_conversations,
            shows_upstream_text: self.show_upstream_errors,
        };
        Ok(Some(TurnsConfig { app_server, request_timeout: self.app_server_timeout, agent }))
    }
}
