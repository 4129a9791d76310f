//! The client side of MCP.
//!
//! It reads replies as raw JSON, and not through rmcp's types, so that one odd part never costs the sound parts.

mod call;
mod connection;
mod events;
mod exchange;
mod headers;
mod http;
mod lines;
mod link;
mod listing;
mod message;
mod peer;
mod process;
mod result;
mod stdio;
mod tool_list;

use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub use self::{
    peer::Peer,
    process::{ANCESTORS_VARIABLE, is_listed_in},
};

/// What every connection shares.
#[derive(Clone, Default)]
pub struct Lifetime {
    pub stopping: CancellationToken,
    /// Each task ends when a server's processes have been killed, or its HTTP session has been closed.
    pub farewells: TaskTracker,
}
