//! `cellhost mcp`.

use std::{path::PathBuf, process::ExitCode};

use anyhow::ensure;
use cellhost_frames::ScriptRules;
use tokio::signal::unix::{SignalKind, signal};

use super::{
    config_file::ConfigFile,
    ledger_settings::LedgerLocation,
    mcp_settings::McpSettings,
    rule_settings::RuleSettings,
    settings::{HostSettings, count, edition},
};
use crate::{host::Host, mcp_server};

#[derive(clap::Args)]
pub struct Args {
    /// A TOML file of settings, whose keys are the names of these flags
    #[arg(long, env = "CELLHOST_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The size limit of the exec tool's description, in tokens. If the tools do not fit, the model searches for them
    /// [default: 10000]
    #[arg(long, env = "CELLHOST_MAX_DESCRIPTION_TOKENS", value_name = "COUNT", value_parser = count)]
    max_description_tokens: Option<usize>,
    /// 1 runs scripts as Codex would, and not under cellhost's own rules
    #[arg(long, env = "CELLHOST_EDITION", value_name = "NUMBER", value_parser = edition, default_value = "2")]
    edition: ScriptRules,
    /// What to log on standard error, such as debug [default: warn]
    #[arg(long, env = "CELLHOST_LOG", value_name = "FILTER", value_parser = super::server_settings::log_filter)]
    pub log: Option<String>,
    #[command(flatten)]
    mcp: McpSettings,
    #[command(flatten)]
    rules: RuleSettings,
    #[command(flatten)]
    ledger: LedgerLocation,
    #[command(flatten)]
    settings: HostSettings,
}

pub async fn main(args: Args, file: ConfigFile) -> anyhow::Result<ExitCode> {
    let (config, mcp) = (args.settings.into_config()?, args.mcp.into_config(file.mcp, false, true)?);
    ensure!(!mcp.lists_this_process(), "this process is one of the MCP servers that it would start");
    let (policy, ledger) = (args.rules.into_policy(file.rules)?, args.ledger.into_options(None));
    let host = Host::start(config.limits, !config.allow_no_seccomp, mcp, policy, ledger, config.modules).await?;
    let [terminate, interrupt, hangup] =
        [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()].map(signal);
    let (mut terminate, mut interrupt, mut hangup) = (terminate?, interrupt?, hangup?);
    let options = mcp_server::FrontOptions {
        rules: args.edition,
        description_tokens: args.max_description_tokens.map(|tokens| tokens as u64),
    };
    let served = tokio::select! {
        served = mcp_server::serve_stdio(host.clone(), options) => served,
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
        _ = hangup.recv() => Ok(()),
    };
    host.stop().await;
    served.map(|()| ExitCode::SUCCESS)
}
