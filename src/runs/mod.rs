//! A run is a cell that can outlive its request. It enters the ledger at its first pause or, if it has a name, at its
//! start. From then on any host that shares the ledger can carry it on, and each of its calls is made once.
//!
//! [`Runner`] is the one way to pause and resume a cell, behind the `Session` stream and the unary requests alike.
//! This module does not know tonic.

mod carrier;
mod claim;
mod directory;
mod error;
mod import;
mod needs;
mod output;
mod plan;
mod records;
mod request_digest;
mod restore;
mod room;
mod runner;
mod snapshot;
mod unary;

#[allow(clippy::all, reason = "generated")]
mod stored {
    include!(concat!(env!("OUT_DIR"), "/cellhost.ledger.v1.rs"));
}

use std::sync::Arc;

pub use self::{
    claim::Answers,
    directory::{Progress, Summary},
    error::RunError,
    plan::Plan,
    restore::Reopened,
    runner::{Runner, RunnerEvent},
    unary::Requester,
};
use crate::{host::Host, ledger::import::Seals};

pub struct Runs {
    pub host: Arc<Host>,
    /// For the continuations of earlier releases.
    pub seals: Seals,
}
