//! `cellhost health`, for images that have no HTTP client.

use std::{net::SocketAddr, process::ExitCode, time::Duration};

use anyhow::{Context, ensure};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

const PATIENCE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    /// The address of any of the server's listeners that does not use TLS
    #[arg(value_name = "IP:PORT", default_value = "127.0.0.1:50051")]
    address: SocketAddr,
}

pub async fn main(Args { address }: Args) -> anyhow::Result<ExitCode> {
    let probe = async {
        let (mut socket, mut status_line) = (TcpStream::connect(address).await?, [0; 12]);
        socket.write_all(b"GET /healthz HTTP/1.1\r\nHost: cellhost\r\nConnection: close\r\n\r\n").await?;
        socket.read_exact(&mut status_line).await?;
        ensure!(status_line.ends_with(b" 200"), "it is not serving");
        anyhow::Ok(ExitCode::SUCCESS)
    };
    tokio::time::timeout(PATIENCE, probe)
        .await
        .context("it does not answer")
        .flatten()
        .with_context(|| format!("the server at {address}"))
}
