//! The threads that this host has loaded in Codex. Each is only a copy of what the ledger holds.

pub mod history;
mod loaded;
mod seats;
mod subscription;
mod turn_tools;

pub use self::{
    loaded::{LoadedThread, resume},
    seats::{Seat, Seats},
    subscription::Subscription,
    turn_tools::TurnTools,
};
