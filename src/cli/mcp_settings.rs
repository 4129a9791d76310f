//! The flags that list MCP servers and say who may use them.

use std::{
    collections::{BTreeMap, HashMap},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::anyhow;
use tracing::warn;

use super::settings::{count, time};
use crate::upstreams::config::{Entry, Grant, Timeouts, UpstreamsConfig, read_client_files};

#[derive(clap::Args)]
#[command(next_help_heading = "MCP servers")]
pub struct McpSettings {
    /// An MCP client's config file, in JSON or in Codex's TOML, whose servers and APIs become tools
    #[arg(long, env = "CELLHOST_MCP_CONFIG", value_name = "FILE")]
    mcp_config: Vec<PathBuf>,
    /// What callers may use: *, SERVER or SERVER/TOOL [default: * without credentials, else nothing]
    #[arg(long, env = "CELLHOST_ALLOW_MCP", value_name = "NAME", value_delimiter = ',')]
    allow_mcp: Option<Vec<Grant>>,
    /// The most MCP connections (processes or HTTP sessions) at once. Each caller has its own connection to each server
    #[arg(long, env = "CELLHOST_MAX_MCP_CONNECTIONS", value_name = "COUNT", value_parser = count, default_value = "256")]
    max_mcp_connections: usize,
    /// How long a server has to start and list its tools
    #[arg(long, env = "CELLHOST_MCP_START_TIMEOUT", value_name = "TIME", value_parser = time, default_value = "45s")]
    mcp_start_timeout: Duration,
    /// Cancel an MCP tool call that takes longer than this after it is sent
    #[arg(long, env = "CELLHOST_MCP_CALL_TIMEOUT", value_name = "TIME", value_parser = time, default_value = "120s")]
    mcp_call_timeout: Duration,
    /// Close an MCP connection that no session or run has held for this long, or that has never been called in that time
    #[arg(long, env = "CELLHOST_MCP_IDLE_TIME", value_name = "TIME", value_parser = time, default_value = "10m")]
    mcp_idle_time: Duration,
    /// Where `cellhost login` keeps its tokens [default: ~/.config/cellhost/logins]
    #[arg(long, env = "CELLHOST_LOGIN_FOLDER", value_name = "FOLDER")]
    login_folder: Option<PathBuf>,
}

/// The MCP settings that only the config file can give, because they have no flag.
#[derive(Default)]
pub struct McpTables {
    pub servers: Vec<Entry>,
    pub grants_by_caller: HashMap<String, Vec<Grant>>,
}

impl McpSettings {
    pub fn files(&self) -> Vec<PathBuf> {
        self.mcp_config.clone()
    }

    pub fn into_config(
        self,
        mut tables: McpTables,
        has_credentials: bool,
        relays_questions: bool,
    ) -> anyhow::Result<UpstreamsConfig> {
        read_client_files(&self.mcp_config, &mut tables.servers)?;
        let (mut servers, mut faulty_entries) = (BTreeMap::new(), Vec::new());
        for entry in &tables.servers {
            let spec =
                if servers.contains_key(&entry.name) { Err(anyhow!("it is listed twice")) } else { entry.resolve() };
            match spec {
                Ok(spec) => servers.extend(spec.map(|spec| (entry.name.clone(), Arc::new(spec)))),
                Err(error) if entry.is_strict => return Err(error.context(entry.place())),
                Err(error) => faulty_entries.push(format!("{} is left out: {error:#}", entry.place())),
            }
        }
        faulty_entries.iter().for_each(|problem| warn!("{problem}"));
        let mut grants =
            self.allow_mcp.unwrap_or_else(|| if has_credentials { Vec::new() } else { vec![Grant::everything()] });
        let listed: Vec<_> = tables.servers.into_iter().map(|entry| entry.name).collect();
        grants
            .iter_mut()
            .chain(tables.grants_by_caller.values_mut().flatten())
            .try_for_each(|grant| grant.resolve(&listed))?;
        if !servers.is_empty() && grants.is_empty() && tables.grants_by_caller.is_empty() {
            warn!("no caller may use the MCP servers; with credentials on, list them in --allow-mcp");
        }
        let settings_folder = || {
            std::env::var_os("XDG_CONFIG_HOME")
                .map(PathBuf::from)
                .or_else(|| Some(std::env::home_dir()?.join(".config")))
        };
        Ok(UpstreamsConfig {
            servers,
            faulty_entries,
            grants,
            grants_by_caller: tables.grants_by_caller,
            connections: self.max_mcp_connections,
            timeouts: Timeouts { start: self.mcp_start_timeout, call: self.mcp_call_timeout, idle: self.mcp_idle_time },
            login_folder: self
                .login_folder
                .unwrap_or_else(|| settings_folder().unwrap_or_default().join("cellhost/logins")),
            relays_questions,
        })
    }
}
