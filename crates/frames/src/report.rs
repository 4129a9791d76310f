//! The frames that a process sends. The server trusts none of them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{content::Content, recording::Fact};

/// What an entry of the store costs besides its key and value.
const STORE_ENTRY_BYTES: usize = 64;
/// How many undeclared keys a call may list, and how long the place of each may be.
pub const LISTED_KEYS: usize = 20;
pub const LISTED_KEY_BYTES: usize = 200;

/// From a process to the server.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Report {
    Output(Content),
    /// Output that was too large to send.
    Omitted {
        bytes: usize,
    },
    Call {
        call: u64,
        tool: usize,
        input: Option<String>,
        /// The places in the input, such as `input.rows[2].id`, of keys that the tool's schema lacks.
        undeclared_keys: Vec<String>,
    },
    /// The script aborted a call, and wants no result for it.
    Cancel {
        call: u64,
    },
    Notify(String),
    Yield,
    /// The script cannot go on by itself, having handled `inputs` results and wake-ups.
    Idle {
        inputs: u64,
        next_timer: Option<NextTimer>,
    },
    Load {
        key: String,
    },
    Store {
        key: String,
        json: String,
        wants_answer: bool,
    },
    ListTools,
    Define {
        tool: usize,
    },
    /// Asks for the source of one of the caller's modules.
    Import {
        name: String,
    },
    /// The script has called `reuseFinishedCalls()`.
    Reuse,
    Fact(Fact),
    /// The syntax error to give the caller if the process dies before its next report.
    IfLost(Option<String>),
    Done {
        result: Result<(), Fault>,
        reusable: bool,
    },
}

/// A script's earliest timer.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct NextTimer {
    pub id: u64,
    /// Since the cell began.
    pub due: Duration,
    /// From now.
    pub delay: Duration,
}

/// What a process says went wrong. The host makes a failure of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fault {
    Syntax(String),
    Exception(String),
    HeapFull,
    Engine(String),
}

/// What an entry counts towards the store's limit.
pub fn store_cost(key: &str, json: &str) -> usize {
    key.len() + json.len() + STORE_ENTRY_BYTES
}
