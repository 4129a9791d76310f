//! `cellhost mcp`.

use std::{path::PathBuf, process::ExitCode};

use anyhow::ensure;
use tokio::signal::unix::{SignalKind, signal};

use super::{
    mcp_settings::{McpSettings, McpTables},
    settings::{Settings, count},
};
use crate::{mcp_server, session::Host};

#[derive(clap::Args)]
pub struct Args {
    /// A TOML file of settings, whose keys are the names of these flags
    #[arg(long, env = "CELLHOST_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The budget of exec's description. Tools that do not fit are found by search [default: 10000]
    #[arg(long, env = "CELLHOST_MAX_DESCRIPTION_TOKENS", value_name = "COUNT", value_parser = count)]
    max_description_tokens: Option<usize>,
    #[command(flatten)]
    mcp: McpSettings,
    #[command(flatten)]
    settings: Settings,
}

pub async fn main(args: Args, tables: McpTables) -> anyhow::Result<ExitCode> {
    let (config, mcp) = (args.settings.into_config()?, args.mcp.into_config(tables, false)?);
    ensure!(!mcp.lists_this_process(), "this process is one of the MCP servers that it would start");
    let host = Host::start(config.limits, !config.allow_no_seccomp, mcp).await?;
    let [terminate, interrupt, hangup] =
        [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()].map(signal);
    let (mut terminate, mut interrupt, mut hangup) = (terminate?, interrupt?, hangup?);
    let served = tokio::select! {
        served = mcp_server::serve(host.clone(), args.max_description_tokens.map(|tokens| tokens as u64)) => served,
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
        _ = hangup.recv() => Ok(()),
    };
    host.mcp.stop().await;
    served.map(|()| ExitCode::SUCCESS)
}
