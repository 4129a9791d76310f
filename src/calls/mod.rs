//! One tool call, for sessions and turns alike: its states, whether it may go, where it goes, and the record of it.
//!
//! This module knows nothing of sessions, tonic, MCP or HTTP.

mod audit;
mod call;
mod condition;
mod dispatcher;
mod execution;
mod finished;
mod gate;
mod history;
mod pattern;
mod rules;
mod state;

#[cfg(test)]
pub use self::call::Ruling;
pub use self::{
    audit::{Audit, Entry, Scope},
    call::{Answer, Approval, Call, CallEnding, Judge, Verdict, warning_of},
    dispatcher::{Dispatcher, UpstreamAnswer},
    execution::{CellId, Execution},
    finished::{CallLog, Credential, FinishedCalls, Reuse},
    gate::{CallPolicy, Gate},
    history::{CallHistory, CallRecord, CallStatus},
    pattern::Pattern,
    rules::{Effect, Rule, RuleFlags, Rules},
    state::CallState,
};
