//! `cellhost serve`.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use tokio::signal::unix::{SignalKind, signal};
use tracing::info;

use super::{
    agent_settings::AgentSettings, config_file::ConfigFile, ledger_settings::LedgerSettings, mcp_settings::McpSettings,
    rule_settings::RuleSettings, server_settings::ServerSettings,
};
use crate::{
    plumbing::reloading::reload_credentials,
    server::{Address, Config, Server},
};

#[derive(clap::Args)]
pub struct Args {
    /// Where to listen: grpc://IP:PORT (port 0 picks a free one), grpc+unix://PATH or grpc+stdio://
    #[arg(long, env = "CELLHOST_LISTEN", value_name = "URL", default_value = "grpc://127.0.0.1:50051")]
    listen: Address,
    /// Stop when the parent process, which has this id, is gone. The folder of a Unix socket is then removed if empty
    #[arg(long, value_name = "PID")]
    parent_pid: Option<u32>,
    #[command(flatten)]
    pub server: ServerSettings,
    #[command(flatten)]
    mcp: McpSettings,
    #[command(flatten)]
    gateway: super::gateway_settings::GatewaySettings,
    #[command(flatten)]
    rules: RuleSettings,
    #[command(flatten)]
    ledger: LedgerSettings,
    #[command(flatten)]
    agent: AgentSettings,
}

impl Args {
    pub fn into_config(self, file: ConfigFile) -> anyhow::Result<(Address, Config)> {
        let (seals, ledger) = self.ledger.into_options(self.agent.codex_home()?);
        let mut private_paths =
            [self.server.files(), self.mcp.files(), self.rules.files(), ledger.location.files()].concat();
        private_paths.extend(seals.key_file.clone());
        let config = self.server.into_config(file.quotas_by_caller)?;
        let gateway = self.gateway.into_config();
        let mcp = self.mcp.into_config(file.mcp, config.access.has_credentials(), gateway.is_some())?;
        private_paths.extend(mcp.secret_paths());
        let policy = self.rules.into_policy(file.rules)?;
        Ok((
            self.listen,
            Config {
                turns: self.agent.into_config(file.turns_by_caller, private_paths, config.limits.memory_bytes)?,
                mcp,
                gateway,
                parent: self.parent_pid,
                policy,
                seals,
                ledger,
                carries_runs: true,
                ..config
            },
        ))
    }
}

pub async fn main((address, config): (Address, Config)) -> anyhow::Result<ExitCode> {
    let mut hangup = signal(SignalKind::hangup())?;
    tokio::spawn(async move {
        while hangup.recv().await.is_some() {
            info!("got SIGHUP: reading the token, key and TLS files again; other settings need a restart");
            reload_credentials();
        }
    });
    let parent = config.parent;
    let server = Server::start(&address, config).await?;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut stop = async || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            // This stays ready, so the work that is running gets no grace period.
            () = departure_of(parent) => {}
        }
    };
    server.urls.iter().for_each(|(listener, url)| info!(listener, url, "serving"));
    if address == Address::Stdio {
        tokio::select! {
            () = server.serve_stdio() => {}
            () = stop() => {}
        }
        server.stop().await;
        return Ok(ExitCode::SUCCESS);
    }
    server.urls.first().map(|(_, url)| writeln!(io::stdout(), "{url}")).transpose()?;
    stop().await;
    // A second signal cuts the grace period short.
    server.shut_down(stop()).await;
    if let (Address::Unix(socket), Some(_)) = (address, parent) {
        // It fails if the folder holds anything else, which is then not the host's to remove.
        _ = socket.parent().map(std::fs::remove_dir);
    }
    Ok(ExitCode::SUCCESS)
}

/// The kernel's own signal for this comes when the parent's thread ends, which may be long before its process does.
async fn departure_of(parent: Option<u32>) {
    let Some(parent) = parent else { return std::future::pending().await };
    while std::os::unix::process::parent_id() == parent {
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    }
}
