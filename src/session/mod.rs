//! The rules of a session, shared by every protocol that the host serves.
//!
//! [`Session`] is plain state with no I/O and no clock. `host::Driver` joins it to processes and time, and the task
//! that owns the driver speaks the wire.

mod budget;
mod call;
mod cell;
mod saved_output;
mod deadlines;
mod events;
mod truncate;
mod invocations;
mod journal;
#[cfg(test)]
mod memory_tests;
mod output;
mod recap;
mod state;
mod store;
#[cfg(test)]
mod tests;

pub use self::{
    budget::{DEFAULT_BUDGET, TokenBudget},
    call::{Answer, Approval, Call, CallEnding, Ruling, Verdict},
    events::{Action, CellId, Event, Execute, Execution, Journaled, Observation, Outcome, State, Usage, YieldWhen},
    truncate::Spent,
    journal::{ENTRY_BYTES, CallState, Journal, MadeCall, Pause, Release, Step},
    output::{Overflow, OutputBuffer},
    state::{Ended, Resume, Session, SessionOptions},
    store::Store,
};
