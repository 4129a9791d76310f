//! `cellhost` without a command: the command line of `codex-code-mode-host`.

use std::process::ExitCode;

use anyhow::ensure;
use hyper::Uri;
use tracing::warn;

use super::{serve::serve, settings::Settings};

#[derive(clap::Args)]
pub struct Args {
    /// Where to listen: grpc://IP:PORT (port 0 picks a free one) or grpc+stdio://
    #[arg(long, value_name = "URL", default_value = "grpc+stdio://")]
    listen: String,
    /// Accepted for compatibility; no traces are served
    #[arg(long, value_name = "URL")]
    otel_trace_listen: Option<String>,
    /// Accepted for compatibility; no traces are exported
    #[arg(long, value_name = "URL")]
    otel_trace_exporter: Option<String>,
    #[command(flatten)]
    settings: Settings,
}

/// URLs are parsed here and not by clap, so that a bad one exits with status 1, as Codex's host does.
pub async fn main(args: Args) -> anyhow::Result<ExitCode> {
    let address = args.listen.parse()?;
    for (flag, url) in
        [("--otel-trace-listen", args.otel_trace_listen), ("--otel-trace-exporter", args.otel_trace_exporter)]
    {
        if let Some(url) = url {
            ensure!(url.parse::<Uri>().is_ok_and(|url| url.scheme().is_some()), "{flag}: {url:?} is not a URL");
            warn!("{flag} has no effect");
        }
    }
    serve(address, args.settings.into_config()?).await
}
