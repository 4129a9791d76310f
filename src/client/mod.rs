//! Runs cells and agent turns on a cellhost server, and answers their tool calls.
//!
//! ```no_run
//! use cellhost::client::{Client, Execute, Tool};
//! use serde_json::json;
//!
//! # async fn example() -> Result<(), cellhost::client::Error> {
//! let double = Tool::new("double", |call| async move { Ok(json!(2 * call.parse::<i64>()?)) });
//! let client = Client::connect("http://127.0.0.1:50051").await?;
//! let session = client.session().tool(double).open().await?;
//! let outcome = session.execute(Execute::new("text(await tools.double(21))")).await?.finish().await?;
//! assert_eq!(outcome.text(), "42");
//! # Ok(())
//! # }
//! ```

mod cell;
mod connection;
mod error;
mod options;
mod outcome;
mod session;
mod tables;
mod tool;
mod turn;

#[allow(clippy::all, dead_code, reason = "generated")]
mod pb {
    include!(concat!(env!("OUT_DIR"), "/client/cellhost.v1.rs"));
}

use tonic::transport::{Channel, Endpoint};

pub use self::{
    cell::Cell,
    error::{Code, Error, Refusal},
    options::{Execute, Limits, Observation},
    outcome::{CellError, CellErrorKind, Content, ImageDetail, Outcome, PendingCall, State, Usage},
    session::{Session, SessionBuilder},
    tool::{Tool, ToolCall, ToolError},
    turn::{
        Approval, Prompt, Sandbox, TokenUsage, Turn, TurnControl, TurnError, TurnErrorKind, TurnEvent, TurnResult,
        TurnStatus,
    },
};

type Transport = Channel;

/// A connection to a server. It is cheap to clone, and any number of sessions can share it.
#[derive(Clone, Debug)]
pub struct Client {
    transport: Transport,
}

impl Client {
    /// Connects to a URL such as `http://127.0.0.1:50051`, which is what `cellhost serve` prints.
    pub async fn connect(url: &str) -> Result<Self, Error> {
        const CONNECT_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(10);
        // The server's own `--listen` value is a natural thing to pass.
        let http_url = url.strip_prefix("grpc://").map_or_else(|| url.into(), |address| format!("http://{address}"));
        let channel = async { Endpoint::from_shared(http_url)?.connect_timeout(CONNECT_TIMEOUT).connect().await };
        Ok(Self {
            transport: channel.await.map_err(|source| Error::Connect { url: url.into(), source: source.into() })?,
        })
    }

    /// Starts to describe a session: a store, and the cells that share it.
    pub fn session(&self) -> SessionBuilder {
        SessionBuilder::new(self.transport.clone())
    }
}
