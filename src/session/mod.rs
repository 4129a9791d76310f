//! The rules of a session, once, for every wire.
//!
//! [`Session`] is plain state with no I/O and no clock. A [`Driver`] joins it to processes and time,
//! and the task that owns the driver speaks the wire.

mod budget;
mod cell;
mod deadlines;
mod driver;
mod events;
mod host;
mod invocations;
mod journal;
mod link;
mod output;
mod shelf;
mod state;
mod store;
#[cfg(test)]
pub mod tests;

pub use self::{
    budget::{DEFAULT_BUDGET, TokenBudget},
    driver::{Delivery, Driver},
    events::{Call, CellId, Event, Execute, Observation, Outcome, State, YieldWhen},
    host::Host,
    journal::{ENTRY_BYTES, Journal, MadeCall, Step},
    link::Credit,
    output::Overflow,
    shelf::{Key, Shelf},
    state::{Resume, Settings},
    store::Store,
};
