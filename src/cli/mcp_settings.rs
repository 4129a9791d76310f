//! The flags that list MCP servers and say who may use them.

use std::{
    collections::{BTreeMap, HashMap},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use serde::Deserialize;

use super::settings::{count, time};
use crate::{
    text_file,
    tools::mcp::{Config, Entry, Grant, Timeouts},
};

#[derive(clap::Args)]
#[command(next_help_heading = "MCP servers")]
pub struct McpSettings {
    /// A JSON file that lists servers under "mcpServers", as MCP clients have
    #[arg(long, env = "CELLHOST_MCP_CONFIG", value_name = "FILE")]
    mcp_config: Vec<PathBuf>,
    /// What callers may use: *, SERVER or SERVER/TOOL [default: * without credentials, else nothing]
    #[arg(long, env = "CELLHOST_ALLOW_MCP", value_name = "NAME", value_delimiter = ',')]
    allow_mcp: Option<Vec<Grant>>,
    /// Processes and HTTP sessions, of which each caller has one for each server
    #[arg(long, env = "CELLHOST_MAX_MCP_CONNECTIONS", value_name = "COUNT", value_parser = count, default_value = "256")]
    max_mcp_connections: usize,
    /// How long a server has to start and list its tools
    #[arg(long, env = "CELLHOST_MCP_START_TIMEOUT", value_name = "TIME", value_parser = time, default_value = "45s")]
    mcp_start_timeout: Duration,
    /// Cancel a call that takes longer
    #[arg(long, env = "CELLHOST_MCP_CALL_TIMEOUT", value_name = "TIME", value_parser = time, default_value = "120s")]
    mcp_call_timeout: Duration,
    /// Close a connection that no session or run has held for this long
    #[arg(long, env = "CELLHOST_MCP_IDLE_TIME", value_name = "TIME", value_parser = time, default_value = "10m")]
    mcp_idle_time: Duration,
}

/// What the config file says that no flag can.
#[derive(Default)]
pub struct McpTables {
    /// Each with its name and the file that lists it.
    pub servers: Vec<(String, Entry, PathBuf)>,
    pub grants_by_caller: HashMap<String, Vec<Grant>>,
}

impl McpSettings {
    pub fn into_config(self, mut tables: McpTables, has_credentials: bool) -> anyhow::Result<Config> {
        for file in &self.mcp_config {
            tables.servers.extend(read(file)?.into_iter().map(|(name, entry)| (name, entry, file.clone())));
        }
        let (mut servers, listed) = (BTreeMap::new(), tables.servers.iter().map(|(name, ..)| name.clone()).collect());
        for (name, entry, file) in tables.servers {
            let context = || format!("{}: the MCP server {name:?}", file.display());
            if let Some(spec) = entry.resolve(&name, &file).with_context(context)? {
                ensure!(servers.insert(name.clone(), Arc::new(spec)).is_none(), "{} is listed twice", context());
            }
        }
        let config = Config {
            servers,
            grants: self
                .allow_mcp
                .unwrap_or_else(|| if has_credentials { Vec::new() } else { vec![Grant::everything()] }),
            grants_by_caller: tables.grants_by_caller,
            connections: self.max_mcp_connections,
            timeouts: Timeouts { start: self.mcp_start_timeout, call: self.mcp_call_timeout, idle: self.mcp_idle_time },
        };
        config.check_grants(&listed).map(|()| config)
    }
}

/// Keys that only other programs know are ignored.
fn read(file: &Path) -> anyhow::Result<BTreeMap<String, Entry>> {
    #[derive(Deserialize)]
    struct Listing {
        #[serde(rename = "mcpServers", alias = "servers")]
        servers: BTreeMap<String, Entry>,
    }
    let listing: Listing =
        serde_json::from_str(&text_file::read(file)?).with_context(|| format!("reading {} as JSON", file.display()))?;
    Ok(listing.servers)
}
