//! Runs cells and agent turns on a cellhost server, and answers their tool calls.
//!
//! ```no_run
//! use cellhost::client::{Client, Script, Tool};
//! use serde_json::json;
//!
//! # async fn example() -> Result<(), cellhost::client::Error> {
//! let double = Tool::new("double", |call| async move { Ok(json!(2 * call.parse::<i64>()?)) });
//! let client = Client::connect("http://127.0.0.1:50051").await?;
//! let session = client.session().tool(double).open().await?;
//! let result = session.run(Script::new("text(await tools.double(21))")).await?;
//! assert_eq!(result.text, "42");
//! # Ok(())
//! # }
//! ```

mod admin;
mod cell;
mod connection;
mod decision;
mod describe;
mod durable;
mod error;
mod options;
mod outcome;
mod run;
mod script;
mod session;
mod tables;
mod tool;
mod transport;
mod turn;

#[allow(clippy::all, dead_code, reason = "generated")]
mod pb {
    include!(concat!(env!("OUT_DIR"), "/client/cellhost.v1.rs"));
}

use self::transport::Transport;
pub use self::{
    admin::{CallersRun, LiveCell, LiveTurn},
    cell::{Cell, Suspended},
    decision::Decision,
    describe::{Describe, ExecTool},
    durable::{RunPage, RunState, RunSummary},
    error::{Code, Error, Refusal},
    options::{Execute, Limits, Observation},
    outcome::{CellError, CellErrorKind, Content, ImageDetail, Outcome, PendingCall, State, Usage},
    run::{Progress, Resume, Run},
    script::{CallStatus, Paused, Script, ScriptResult},
    session::{Session, SessionBuilder},
    tool::{Tool, ToolCall, ToolError, ToolFailure},
    transport::ClientBuilder,
    turn::{
        Approval, Consent, Conversation, ConversationPage, ItemKind, ListedConversation, Model, PastTurn, Prompt,
        Sandbox, TokenUsage, Transcript, TranscriptItem, TranscriptPage, Turn, TurnControl, TurnError, TurnErrorKind,
        TurnEvent, TurnPage, TurnResult, TurnStatus, Watch,
    },
};

/// A connection to a server. It is cheap to clone, and any number of sessions can share it.
#[derive(Clone, Debug)]
pub struct Client {
    transport: Transport,
}

impl Client {
    /// Connects to a URL such as `http://127.0.0.1:50051`, which is what `cellhost serve` prints.
    pub async fn connect(url: &str) -> Result<Self, Error> {
        Self::builder(url).connect().await
    }

    /// Returns a builder, for a client that needs credentials or a custom CA.
    pub fn builder(url: &str) -> ClientBuilder {
        ClientBuilder::new(url)
    }

    /// Returns a builder for a session. A session is a store and the cells that share it.
    pub fn session(&self) -> SessionBuilder {
        SessionBuilder::new(self.transport.clone())
    }
}
