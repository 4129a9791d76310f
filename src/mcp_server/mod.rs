//! Code mode as an MCP server, on standard input and output or over HTTP: the tools `exec` and `wait`.

mod always;
mod call;
mod command;
mod handler;
mod http;
mod http_routing;
mod http_sessions;
mod question;
mod results;
mod session;
mod stdin;

use std::sync::Arc;

use cellhost_catalog::{Catalog, Description};
use rmcp::{ServiceExt, transport::async_rw::AsyncRwTransport};

use self::handler::{Handler, McpClientSession};
pub use self::{
    handler::FrontOptions,
    http::{HttpFront, HttpOptions, plain_response},
};
use crate::{
    admission::{Caller, Refusal, Slot},
    host::Host,
};

impl FrontOptions {
    pub fn check(self) -> Result<(), Refusal> {
        Ok(Description::of(&Catalog::default(), self.rules, self.description_tokens, &[]).map(drop)?)
    }
}

/// Serves until the client closes its side.
pub async fn serve_stdio(host: Arc<Host>, options: FrontOptions) -> anyhow::Result<()> {
    options.check()?;
    let transport = AsyncRwTransport::new_server(stdin::well_formed(tokio::io::stdin()), tokio::io::stdout());
    let transport = transport.with_max_line_length(host.limits.session.message_bytes);
    Handler(McpClientSession::open(host, Caller::default(), options, Slot::default()))
        .serve(transport)
        .await?
        .waiting()
        .await?;
    Ok(())
}
