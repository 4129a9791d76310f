//! `cellhost doctor`.

use std::process::ExitCode;

use bytesize::ByteSize;
use rustix::process::{Resource, getrlimit};

use crate::{
    caller::Caller,
    refusal::Refusal,
    server::{AppServer, Config},
    session::Host,
    tools::mcp::{Grant, Offer},
};

/// Fails if `serve` would not start with these settings for want of the sandbox, or could not reach Codex
/// or an MCP server.
pub async fn main(config: Config) -> anyhow::Result<ExitCode> {
    let mut mcp = config.mcp;
    (mcp.grants, mcp.grants_by_caller) = (vec![Grant::everything()], Default::default());
    let mcp_servers: Vec<_> = mcp.servers.keys().cloned().collect();
    let host = Host::start(config.limits, false, mcp).await?;
    let layers = host.sandbox.layers;
    let mut is_fit = layers.seccomp || config.allow_no_seccomp;
    println!("cells        a trial cell ran");
    println!(
        "seccomp      {}",
        if layers.seccomp { "yes" } else { "no: the server starts only with --allow-no-seccomp" }
    );
    println!(
        "landlock     {}",
        if layers.landlock { "yes" } else { "no: only seccomp keeps cells from files and the network" }
    );
    println!("rlimits      yes");
    println!("memory       {} for the server and all cells", ByteSize(config.limits.memory_bytes as u64));
    let descriptors = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    let remark = if descriptors < config.limits.open_cells as u64 { ", fewer than --max-cells needs" } else { "" };
    println!("descriptors  {descriptors}{remark}");

    for name in mcp_servers {
        let tools = count_mcp_tools(&host, &name).await;
        is_fit &= tools.is_ok();
        println!(
            "mcp          {name}: {}",
            tools.map_or_else(|refusal| refusal.to_string(), |count| format!("{count} tools"))
        );
    }
    host.mcp.stop().await;

    let Some(turns) = config.turns else {
        println!("codex        not set up; give --codex or --app-server to forward turns");
        return Ok(ExitCode::from(u8::from(!is_fit)));
    };
    let place = match &turns.app_server {
        AppServer::Own(program) => program.display().to_string(),
        AppServer::Attached { url, .. } => url.clone(),
    };
    match turns.probe().await {
        Ok(release) => println!("codex        {} at {place}", release.escape_debug()),
        Err(error) => {
            is_fit = false;
            println!("codex        not reachable: {error:#}");
        }
    }
    Ok(ExitCode::from(u8::from(!is_fit)))
}

async fn count_mcp_tools(host: &Host, server: &str) -> Result<usize, Refusal> {
    let (toolbox, _) = host.mcp.connect(&Caller::default(), &[server.into()]).await?;
    Ok(Offer::new(Default::default(), toolbox.as_ref()).catalog(&Caller::default())?.definitions().count())
}
