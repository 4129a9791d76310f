//! `cellhost login`.

use std::{net::Ipv4Addr, path::PathBuf, process::ExitCode};

use anyhow::{Context, ensure};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpListener,
    sync::mpsc,
};

use super::{config_file::ConfigFile, mcp_settings::McpSettings};
use crate::upstreams::{login_site, oauth::LoginFlow};

const PAGE: &str = "HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nConnection: close\r\n\r\nYou can close this page, and go back to the terminal.";

#[derive(clap::Args)]
pub struct Args {
    /// The server, as its entry names it
    name: String,
    /// Log in for this named caller. Without it, the login is yours, and named callers get it only if the server's
    /// entry has oauth.shared = true
    #[arg(long, value_name = "NAME")]
    caller: Option<String>,
    /// A TOML file of settings, whose keys are the names of these flags
    #[arg(long, env = "CELLHOST_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    mcp: McpSettings,
}

pub async fn main(args: Args, file: ConfigFile) -> anyhow::Result<ExitCode> {
    let (config, name) = (args.mcp.into_config(file.mcp, false, false)?, &args.name);
    let site = login_site(&config, name).await?;
    ensure!(!site.options.is_service, "{name:?} uses client credentials, and needs no login");
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, site.options.callback_port))
        .await
        .context("listening for the browser")?;
    let origin = format!("http://{}", listener.local_addr()?);
    let owner = (&*config.login_folder, args.caller.as_deref().unwrap_or_default());
    let flow = LoginFlow::begin(site, owner, &format!("{origin}/callback")).await.context("starting the login")?;
    eprintln!(
        "Open this page in a browser. If that runs on another machine, paste here the address at which it ends up."
    );
    println!("{}", flow.page());

    let ((addresses, mut arrived), mut typed) = (mpsc::channel(1), BufReader::new(tokio::io::stdin()).lines());
    let mut is_typing = true;
    let address = loop {
        tokio::select! {
            Some(address) = arrived.recv() => break address,
            line = typed.next_line(), if is_typing => match line? {
                Some(address) if address.contains('?') => break address,
                line => is_typing = line.is_some(),
            },
            // A browser may open a connection and send nothing on it, so each has a task.
            accepted = listener.accept() => drop(tokio::spawn(greet(accepted?.0, origin.clone(), addresses.clone()))),
        }
    };
    let will_lapse = flow.finish(address.trim()).await.context("finishing the login")?;
    eprintln!("Logged in to {name}. The tokens are in {}.", flow.file.path().display());
    if will_lapse {
        eprintln!(
            "The provider gave no refresh token, so this login cannot be renewed. Most give one for the scope \
             offline_access: add that to the entry's oauth.scopes, or name the provider in oauth.issuer."
        );
    }
    Ok(ExitCode::SUCCESS)
}

async fn greet(mut socket: tokio::net::TcpStream, origin: String, addresses: mpsc::Sender<String>) -> Option<()> {
    let mut lines = BufReader::new((&mut socket).take(64 << 10)).lines();
    let request = lines.next_line().await.ok()??;
    while !lines.next_line().await.ok()??.is_empty() {}
    let target = request.split(' ').nth(1).filter(|target| target.starts_with("/callback?"))?;
    socket.write_all(PAGE.as_bytes()).await.ok()?;
    addresses.send(origin + target).await.ok()
}
