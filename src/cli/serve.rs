//! `cellhost serve`.

use std::{
    collections::HashMap,
    io::{self, Write},
    process::ExitCode,
};

use tokio::signal::unix::{SignalKind, signal};
use tracing::info;

use super::{agent_settings::AgentSettings, server_settings::ServerSettings};
use crate::{
    caller::Quotas,
    server::{Address, Config, Server},
};

#[derive(clap::Args)]
pub struct Args {
    /// Where to listen: grpc://IP:PORT (port 0 picks a free one) or grpc+stdio://
    #[arg(long, env = "CELLHOST_LISTEN", value_name = "URL", default_value = "grpc://127.0.0.1:50051")]
    listen: Address,
    #[command(flatten)]
    pub server: ServerSettings,
    #[command(flatten)]
    agent: AgentSettings,
}

impl Args {
    pub fn into_config(self, quotas_by_caller: HashMap<String, Quotas>) -> anyhow::Result<(Address, Config)> {
        Ok((self.listen, Config { turns: self.agent.into_config()?, ..self.server.into_config(quotas_by_caller)? }))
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
