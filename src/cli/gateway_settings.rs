//! The flags for MCP over HTTP.

use std::{net::SocketAddr, time::Duration};

use cellhost_frames::ScriptRules;
use tracing::warn;
use url::Url;

use super::settings::{count, edition, time};
use crate::{
    mcp_server::{FrontOptions, HttpOptions},
    server::GatewayConfig,
};

#[derive(clap::Args)]
#[command(next_help_heading = "MCP over HTTP")]
pub struct GatewaySettings {
    /// Serve the tools exec and wait to MCP clients here, at /mcp
    #[arg(long, env = "CELLHOST_MCP_LISTEN", value_name = "IP:PORT")]
    mcp_listen: Option<SocketAddr>,
    /// The URL that clients use, such as https://tools.example.com/mcp. Its host is accepted in the Host header
    #[arg(long, env = "CELLHOST_MCP_URL", value_name = "URL")]
    mcp_url: Option<Url>,
    /// A further name that the Host header may have
    #[arg(long, env = "CELLHOST_MCP_ALLOW_HOST", value_name = "NAME", value_delimiter = ',')]
    mcp_allow_host: Vec<String>,
    /// An origin whose web pages may call. Any other request with an Origin header is refused
    #[arg(long, env = "CELLHOST_MCP_ALLOW_ORIGIN", value_name = "URL", value_delimiter = ',')]
    mcp_allow_origin: Vec<Url>,
    /// 1 runs scripts as Codex would, and not under cellhost's own rules
    #[arg(long, env = "CELLHOST_MCP_EDITION", value_name = "NUMBER", value_parser = edition, default_value = "2")]
    mcp_edition: ScriptRules,
    /// The size limit of the exec tool's description, in tokens [default: 10000]
    #[arg(long, env = "CELLHOST_MAX_DESCRIPTION_TOKENS", value_name = "COUNT", value_parser = count)]
    max_description_tokens: Option<usize>,
    /// The most MCP sessions that each caller may have
    #[arg(long, env = "CELLHOST_MAX_MCP_SESSIONS", value_name = "COUNT", value_parser = count, default_value = "256")]
    max_mcp_sessions: usize,
    /// End an MCP client's session, with its scripts, when it has been idle for this long
    #[arg(long, env = "CELLHOST_MCP_SESSION_IDLE_TIME", value_name = "TIME", value_parser = time, default_value = "1h")]
    mcp_session_idle_time: Duration,
}

impl GatewaySettings {
    pub fn into_config(self) -> Option<GatewayConfig> {
        if self.mcp_listen.is_none()
            && (self.mcp_url.is_some() || !self.mcp_allow_host.is_empty() || !self.mcp_allow_origin.is_empty())
        {
            warn!("--mcp-url, --mcp-allow-host and --mcp-allow-origin have no effect without --mcp-listen");
        }
        let address = self.mcp_listen?;
        let own = ["localhost".into(), "127.0.0.1".into(), "::1".into(), address.ip().to_string()];
        let public = self.mcp_url.as_ref().and_then(Url::host_str).map(String::from);
        let with_port = |url: &Url| {
            format!(
                "{}://{}:{}",
                url.scheme(),
                url.host_str().unwrap_or_default(),
                url.port_or_known_default().unwrap_or_default()
            )
        };
        let http = HttpOptions {
            front: FrontOptions {
                rules: self.mcp_edition,
                description_tokens: self.max_description_tokens.map(|tokens| tokens as u64),
            },
            hosts: own.into_iter().chain(public).chain(self.mcp_allow_host).collect(),
            origins: self.mcp_allow_origin.iter().map(with_port).collect(),
            idle: self.mcp_session_idle_time,
            sessions_per_caller: self.max_mcp_sessions,
        };
        Some(GatewayConfig { address, public_url: self.mcp_url, http })
    }
}
