//! The rules of a session, shared by every protocol that the host serves.
//!
//! [`Session`] is plain state with no I/O and no clock. `host::Driver` joins it to processes and time, and the task
//! that owns the driver speaks the wire.

mod budget;
mod cell;
mod deadlines;
mod events;
mod invocations;
mod journal;
pub mod media;
#[cfg(test)]
mod memory_tests;
mod model_text;
mod output;
#[cfg(test)]
mod pause_tests;
mod recorder;
mod saved_output;
mod state;
mod store;
#[cfg(test)]
mod tests;
mod truncate;

pub use self::{
    budget::{DEFAULT_BUDGET, TokenBudget},
    events::{
        Action, Ending, Event, Execute, Journaled, Observation, Outcome, REUSE_OFFER, RunMode, State, Usage, YieldWhen,
    },
    journal::{ENTRY_BYTES, Journal, Load, MadeCall, Pause, Release, Step},
    output::{OutputBuffer, Overflow},
    recorder::PausePolicy,
    state::{CutOff, Ended, Resume, Session, SessionOptions},
    store::Store,
    truncate::{Excerpt, Omitted, Spent},
};
