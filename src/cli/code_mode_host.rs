//! `cellhost` without a command: the command line of `codex-code-mode-host`.

use std::collections::HashMap;

use anyhow::Context;
use tracing::warn;

use super::server_settings::ServerSettings;
use crate::{
    admission::Quotas,
    server::{Address, Config},
};

#[derive(clap::Args)]
pub struct Args {
    /// Where to listen: grpc://IP:PORT (port 0 picks a free one) or grpc+stdio://
    #[arg(long, value_name = "URL", default_value = "grpc+stdio://")]
    listen: String,
    /// Accepted for compatibility; no traces are served
    #[arg(long, value_name = "URL")]
    otel_trace_listen: Option<String>,
    #[command(flatten)]
    pub server: ServerSettings,
}

impl Args {
    /// URLs are parsed here and not by clap, so that a bad one exits with status 1, as Codex's host does.
    pub fn into_config(self, quotas_by_caller: HashMap<String, Quotas>) -> anyhow::Result<(Address, Config)> {
        if let Some(url) = &self.otel_trace_listen {
            url::Url::parse(url).context("--otel-trace-listen: this is not a URL")?;
            warn!("--otel-trace-listen has no effect; use --otel-trace-exporter");
        }
        Ok((self.listen.parse()?, self.server.into_config(quotas_by_caller)?))
    }
}
