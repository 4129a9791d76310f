//! `cellhost serve`.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use tracing::info;

use super::{agent_settings::AgentSettings, settings::Settings};
use crate::server::{Address, Config, Server};

#[derive(clap::Args)]
pub struct Args {
    /// Where to listen: grpc://IP:PORT (port 0 picks a free one) or grpc+stdio://
    #[arg(long, env = "CELLHOST_LISTEN", value_name = "URL", default_value = "grpc://127.0.0.1:50051")]
    listen: Address,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    agent: AgentSettings,
}

pub async fn main(args: Args) -> anyhow::Result<ExitCode> {
    serve(args.listen, Config { turns: args.agent.into_config()?, ..args.settings.into_config()? }).await
}

pub async fn serve(address: Address, config: Config) -> anyhow::Result<ExitCode> {
    match address {
        Address::Stdio => Server::start(&config).await?.serve_stdio().await,
        Address::Tcp(address) => {
            let listener = config.bind(address)?;
            let server = Server::start(&config).await?;
            let address = listener.local_addr()?;
            writeln!(io::stdout(), "http://{address}")?;
            info!(%address, "serving");
            server.serve_tcp(listener).await;
        }
    }
    Ok(ExitCode::SUCCESS)
}
