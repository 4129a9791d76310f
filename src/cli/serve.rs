//! `cellhost serve`.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use tokio::signal::unix::{SignalKind, signal};
use tracing::info;

use super::{
    agent_settings::AgentSettings, config_file::ConfigFile, mcp_settings::McpSettings, server_settings::ServerSettings,
};
use crate::server::{Address, Config, Server};

#[derive(clap::Args)]
pub struct Args {
    /// Where to listen: grpc://IP:PORT (port 0 picks a free one) or grpc+stdio://
    #[arg(long, env = "CELLHOST_LISTEN", value_name = "URL", default_value = "grpc://127.0.0.1:50051")]
    listen: Address,
    #[command(flatten)]
    pub server: ServerSettings,
    #[command(flatten)]
    mcp: McpSettings,
    #[command(flatten)]
    agent: AgentSettings,
}

impl Args {
    pub fn into_config(self, file: ConfigFile) -> anyhow::Result<(Address, Config)> {
        let config = self.server.into_config(file.quotas_by_caller)?;
        let mcp = self.mcp.into_config(file.mcp, config.access.has_credentials())?;
        Ok((self.listen, Config { turns: self.agent.into_config()?, mcp, ..config }))
    }
}

pub async fn main((address, config): (Address, Config)) -> anyhow::Result<ExitCode> {
    let server = Server::start(address, config).await?;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut stop = async || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    server.urls.iter().for_each(|(listener, url)| info!(listener, url, "serving"));
    if address == Address::Stdio {
        tokio::select! {
            () = server.serve_stdio() => {}
            () = stop() => {}
        }
        return Ok(ExitCode::SUCCESS);
    }
    server.urls.first().map(|(_, url)| writeln!(io::stdout(), "{url}")).transpose()?;
    stop().await;
    // A second signal cuts the grace period short.
    server.shut_down(stop()).await;
    Ok(ExitCode::SUCCESS)
}
