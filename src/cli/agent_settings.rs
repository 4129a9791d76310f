//! The flags that set up turns.

use std::{collections::HashMap, path::PathBuf, time::Duration};

use anyhow::{Context, bail};
use cellhost_frames::MIB;
use cellhost_sandbox::kernel;
use rustix::process::{Resource, getrlimit};

use super::settings::{count, time};
use crate::{
    agent::{self, Budget, Feature, Policies, Policy, SandboxMode, Times},
    server::{AppServer, TurnsConfig},
};

const CONVERSATIONS: std::ops::RangeInclusive<usize> = 16..=4096;
/// What Codex takes for itself, and for each loaded conversation. One with a short history takes half of that memory.
const CODEX_BYTES: usize = 192 * MIB;
const CODEX_DESCRIPTORS: u64 = 256;
const CONVERSATION_BYTES: usize = MIB;
/// Two for its files, and one for its connection to the model.
const CONVERSATION_DESCRIPTORS: u64 = 3;

#[derive(clap::Args)]
#[command(next_help_heading = "Turns")]
pub struct AgentSettings {
    /// Start this Codex program and forward turns to it. Codex runs its cells on this server
    #[arg(long, env = "CELLHOST_CODEX", value_name = "PATH")]
    codex: Option<PathBuf>,
    /// Forward turns to a running app-server: ws://HOST:PORT or unix://PATH
    #[arg(long, env = "CELLHOST_APP_SERVER", value_name = "URL", value_parser = app_server_url)]
    app_server: Option<String>,
    /// A file that holds the token for --app-server
    #[arg(long, env = "CELLHOST_APP_SERVER_TOKEN_FILE", value_name = "FILE")]
    app_server_token_file: Option<PathBuf>,
    /// A folder in which callers may set a turn's cwd
    #[arg(long, env = "CELLHOST_ALLOW_FOLDER", value_name = "FOLDER", value_delimiter = ':')]
    allow_folder: Vec<PathBuf>,
    /// A sandbox mode that callers may ask for, besides read-only
    #[arg(long, env = "CELLHOST_ALLOW_SANDBOX", value_name = "MODE", value_delimiter = ',')]
    allow_sandbox: Vec<SandboxMode>,
    /// The Codex tools that callers may turn on. Give the flag without a value to allow none
    #[arg(long, env = "CELLHOST_ALLOW_TOOL", value_name = "TOOL", value_delimiter = ',', num_args = 0.., default_value = "web-search")]
    allow_tool: Vec<Feature>,
    /// Let callers approve commands and patches. An approved one can write anywhere and reach the network
    #[arg(long, env = "CELLHOST_ALLOW_APPROVALS")]
    allow_approvals: bool,
    /// The only models that callers may ask for. The first is the default
    #[arg(long, env = "CELLHOST_ALLOW_MODEL", value_name = "MODEL", value_delimiter = ',')]
    allow_model: Vec<String>,
    /// Give turns the MCP servers, apps and plugins in Codex's own config. No rule of this host binds those
    #[arg(long, env = "CELLHOST_ALLOW_CODEX_MCP", value_name = "BOOL", action = clap::ArgAction::Set, num_args = 0..=1, default_value = "false", default_missing_value = "true")]
    allow_codex_mcp: bool,
    /// Give every caller's turns the AGENTS.md and the skills in Codex's home
    #[arg(long, env = "CELLHOST_ALLOW_CODEX_INSTRUCTIONS")]
    allow_codex_instructions: bool,
    /// The most tokens that each caller's turns may use in one period
    #[arg(long, env = "CELLHOST_CALLER_MAX_TOKENS", value_name = "COUNT", value_parser = count)]
    caller_max_tokens: Option<usize>,
    /// The period of --caller-max-tokens. A day begins at midnight UTC
    #[arg(long, env = "CELLHOST_TOKEN_PERIOD", value_name = "TIME", value_parser = time, default_value = "1d")]
    token_period: Duration,
    /// Delete a conversation whose history has not changed for this long. Without it, conversations are kept
    #[arg(long, env = "CELLHOST_CONVERSATION_RETENTION", value_name = "TIME", value_parser = time)]
    conversation_retention: Option<Duration>,
    /// Pass the error text of Codex and its provider to callers and logs
    #[arg(long, env = "CELLHOST_SHOW_UPSTREAM_ERRORS")]
    show_upstream_errors: bool,
    /// The most conversations that may be loaded at once [default: what fits Codex's descriptors and the memory beside --max-memory, up to 4096]
    #[arg(long, env = "CELLHOST_MAX_CONVERSATIONS", value_name = "COUNT", value_parser = count)]
    max_conversations: Option<usize>,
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
    /// How long a turn waits for a lost connection to --app-server to be restored
    #[arg(long, env = "CELLHOST_REJOIN_TIME", value_name = "TIME", value_parser = time, default_value = "30s")]
    rejoin_time: Duration,
}

/// What a caller's table in the config file sets. Each value replaces that of its flag.
#[derive(Clone, Default)]
pub struct CallersTurns {
    pub folders: Option<Vec<PathBuf>>,
    pub sandboxes: Option<Vec<SandboxMode>>,
    pub features: Option<Vec<Feature>>,
    pub approvals: Option<bool>,
    pub models: Option<Vec<String>>,
    pub codex_mcp: Option<bool>,
    pub tokens: Option<usize>,
    pub token_period: Option<Duration>,
}

fn app_server_url(text: &str) -> Result<String, &'static str> {
    let is_known =
        ["ws://", "unix://"].iter().any(|scheme| text.strip_prefix(scheme).is_some_and(|rest| !rest.is_empty()));
    if is_known { Ok(text.into()) } else { Err("expected ws://HOST:PORT or unix://PATH") }
}

/// How many conversations a Codex can load that has this much memory and this many descriptors.
fn fitting_conversations(memory: usize, descriptors: Option<u64>) -> usize {
    let by_memory = memory.saturating_sub(CODEX_BYTES) / CONVERSATION_BYTES;
    let by_descriptors = descriptors.map(|most| most.saturating_sub(CODEX_DESCRIPTORS) / CONVERSATION_DESCRIPTORS);
    by_memory
        .min(by_descriptors.map_or(usize::MAX, |most| most as usize))
        .clamp(*CONVERSATIONS.start(), *CONVERSATIONS.end())
}

impl AgentSettings {
    fn policy(&self, own: CallersTurns) -> anyhow::Result<Policy> {
        let resolve = |folder: &PathBuf| {
            let resolved = folder.canonicalize().ok().or_else(|| agent::resolve_folder(folder).ok());
            resolved.with_context(|| format!("--allow-folder: there is no folder {}", folder.display()))
        };
        let period = own.token_period.unwrap_or(self.token_period);
        Ok(Policy {
            folders: own
                .folders
                .as_ref()
                .unwrap_or(&self.allow_folder)
                .iter()
                .map(resolve)
                .collect::<Result<_, _>>()?,
            sandboxes: own.sandboxes.unwrap_or_else(|| self.allow_sandbox.clone()),
            features: own.features.unwrap_or_else(|| self.allow_tool.clone()),
            approvals: own.approvals.unwrap_or(self.allow_approvals),
            models: own.models.unwrap_or_else(|| self.allow_model.clone()),
            codex_mcp: own.codex_mcp.unwrap_or(self.allow_codex_mcp),
            budget: own.tokens.or(self.caller_max_tokens).map(|tokens| Budget { tokens, period }),
        })
    }

    /// The home of a Codex that this host starts.
    pub fn codex_home(&self) -> anyhow::Result<Option<PathBuf>> {
        if self.codex.is_some() { crate::app_server::home::of_own_codex() } else { Ok(None) }
    }

    /// `private_paths` are the host's own files, which no turn may read.
    pub fn into_config(
        mut self,
        by_caller: HashMap<String, CallersTurns>,
        mut private_paths: Vec<PathBuf>,
        memory_budget: usize,
    ) -> anyhow::Result<Option<TurnsConfig>> {
        private_paths.extend(self.app_server_token_file.clone());
        let program = self.codex.as_deref().and_then(|program| program.canonicalize().ok());
        let app_server = match (self.codex.take(), self.app_server.take()) {
            (Some(_), Some(_)) => bail!("give --codex or --app-server, not both"),
            (Some(program), _) => AppServer::Own(program),
            (_, Some(url)) => AppServer::Attached { url, token_file: self.app_server_token_file.take() },
            (None, None) => return Ok(None),
        };
        let by_caller = by_caller.into_iter().map(|(name, own)| {
            let policy = self.policy(own).with_context(|| format!("in the table of the caller {name:?}"))?;
            anyhow::Ok((name, policy))
        });
        let policies = Policies {
            everyones: self.policy(CallersTurns::default())?,
            by_caller: by_caller.collect::<Result<_, _>>()?,
        };
        let times = Times {
            stall: self.turn_stall_time,
            interrupt_grace: self.interrupt_grace,
            approval: self.approval_timeout,
            tool_call: self.turn_tool_timeout,
            rejoin: self.rejoin_time,
            idle: self.conversation_idle_time,
        };
        let agent = agent::AgentConfig {
            policies,
            retention: self.conversation_retention,
            times,
            conversations: self.max_conversations.unwrap_or_else(|| match app_server {
                AppServer::Own(_) => fitting_conversations(
                    kernel::available_memory().saturating_sub(memory_budget),
                    getrlimit(Resource::Nofile).maximum,
                ),
                AppServer::Attached { .. } => *CONVERSATIONS.end(),
            }),
            shows_upstream_text: self.show_upstream_errors,
            shares_instructions: self.allow_codex_instructions,
            private_paths,
            program,
        };
        Ok(Some(TurnsConfig { app_server, request_timeout: self.app_server_timeout, agent }))
    }
}
