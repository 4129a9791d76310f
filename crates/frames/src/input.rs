//! The frames that the server sends to a process.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    call_result::CallResult,
    recording::{Fact, Recording},
    rules::ScriptRules,
    tool::{Listing, Schemas},
};

/// From the server to a process.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Input {
    Run(Box<Job>),
    /// A job that runs no script. The process prints the place of each undeclared key of a tool's input, and answers
    /// `Done`, with an exception for what is wrong.
    Check(Box<SchemaCheck>),
    Settle {
        call: u64,
        result: CallResult,
    },
    Wake {
        timer: u64,
    },
    /// This much time has passed that must not count towards the script's timers.
    Hold {
        time: Duration,
    },
    /// More facts to play back, for a paused cell whose run has gone on elsewhere.
    Facts(Vec<Fact>),
    Answer(Answer),
    /// Nothing has come for a while, so nothing may for long: hold as little memory as possible.
    Doze,
}

impl Input {
    /// About how much memory the frame holds while it is queued.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Run(job) => {
                let facts = job.recording.iter().flat_map(|recording| &recording.facts);
                job.source.len() + job.tools.len() + facts.map(Fact::bytes).sum::<usize>()
            }
            Self::Check(check) => check.schema.len() + check.instance.as_ref().map_or(0, String::len),
            Self::Settle { result, .. } => result.bytes(),
            Self::Facts(facts) => facts.iter().map(Fact::bytes).sum(),
            Self::Answer(Answer::Loaded(json)) => json.as_deref().map_or(0, str::len),
            Self::Answer(Answer::Listings(listings)) => listings.iter().map(Listing::bytes).sum(),
            Self::Answer(Answer::Defined { description, schemas, .. }) => {
                description.len() + schemas.as_deref().map_or(0, Schemas::bytes)
            }
            Self::Answer(Answer::Module { source, names }) => source.as_deref().map_or(0, str::len) + names.len(),
            Self::Wake { .. } | Self::Hold { .. } | Self::Doze => 0,
            Self::Answer(Answer::Stored { .. } | Answer::Reusing(_)) => 0,
        }
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub source: String,
    /// One identifier a line.
    pub tools: Arc<str>,
    /// For each server that is down: its name as scripts spell it, and a sentence that says so.
    pub absent_servers: Vec<(String, String)>,
    pub rules: ScriptRules,
    pub call_limits: CallLimits,
    pub memory_bytes: usize,
    pub output_bytes: usize,
    /// The largest tool input, notification or stored value that fits a message.
    pub payload_bytes: usize,
    pub store_bytes: usize,
    /// How much the cell may write to the store without asking.
    pub store_room: usize,
    /// Whether a call's input is held against its tool's schema.
    pub checks_inputs: bool,
    /// For a cell that can pause.
    pub recording: Option<Box<Recording>>,
}

/// The limits that a cell's process applies to its own calls. `None` sets no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CallLimits {
    /// How many calls may be unanswered at once. Further calls wait in the process.
    pub concurrent: Option<usize>,
    /// The total size of the inputs of those calls. It applies only together with `concurrent`.
    pub concurrent_bytes: usize,
    /// How many calls the cell may make in all.
    pub total: Option<usize>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct SchemaCheck {
    pub schema: String,
    /// The JSON text to hold against the schema. Without it, the schema is only compiled.
    pub instance: Option<String>,
    /// The instance is a call's input, and is checked as a cell checks one. It may then be missing.
    pub is_tool_input: bool,
}

/// The reply to a report on which the process is blocked.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Loaded(Option<Arc<str>>),
    Stored {
        fits: bool,
    },
    Listings(Arc<[Listing]>),
    Defined {
        description: String,
        /// The description declares the tool, as Codex's do. Such a tool has schemas only in a turn.
        is_declared: bool,
        schemas: Option<Arc<Schemas>>,
    },
    Module {
        source: Option<Arc<str>>,
        /// Of all the caller's modules, one a line.
        names: Arc<str>,
    },
    /// The error says why there are no calls to reuse.
    Reusing(Result<(), String>),
}
