//! Conversations and turns on a Codex app-server. It knows neither tonic nor pipes.
//!
//! A conversation lives in the ledger, which also decides whose turn it is. The host that admits a turn runs it in one
//! task, in `running/`, on a `thread/` that it has loaded in Codex. Requests about that turn may reach any host.

mod budget;
mod cell_owners;
mod codex;
mod conversation;
mod directory;
mod ending;
mod error;
mod events;
mod hosted;
mod live;
mod loose_schema;
mod models;
mod next_call;
mod opening;
mod output_schema;
mod policy;
pub mod record;
mod request;
mod running;
mod schema_text;
mod script_host;
pub mod script_tools;
mod shared;
mod thread;
mod thread_config;
pub mod tool_results;
mod tools;
mod turn;
mod turns;
mod upkeep;
mod workspace;

pub use self::{
    budget::Budget,
    cell_owners::{CellOwner, CellOwners},
    codex::{Failure, Goal, NOTIFICATIONS},
    directory::{Description, PastTurn},
    ending::Ending,
    error::{AgentError, BUDGET_CODE, ErrorKind, TurnError, is_passing},
    events::{ApprovalKind, Arrival, Event, Status, TurnResult},
    hosted::HostedMark,
    live::{Entry, LiveTurn, Reader},
    models::Model,
    output_schema::OutputSchema,
    policy::{
        AgentConfig, Approvals, ConversationSettings, Feature, Policies, Policy, RequestedSettings, SandboxMode, Times,
        resolve as resolve_folder,
    },
    request::{IfBusy, Input, TurnRequest},
    shared::{Agent, Hooks},
    tools::{ToolSpec, Tools},
    turn::{Answer, Decision},
};
