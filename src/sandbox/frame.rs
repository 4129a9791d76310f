//! The frames between the server and a cell's process: a little-endian length, then postcard.
//!
//! Nothing here knows the engine. Once a script has run, whatever the process sends is untrusted.

use std::{sync::Arc, time::Duration};

use bytes::{Buf, BytesMut};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{content::Content, limits::Limit};

const HEADER_BYTES: usize = 4;

/// What an entry of the store costs besides its key and value.
const STORE_ENTRY_BYTES: usize = 64;

/// The first frame of a process, written before it has seen any script.
#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    /// Absent if the fork failed.
    pub pid: Option<i32>,
    pub confinement: Result<Layers, String>,
    /// How much less anonymous memory it starts with than a zygote's first fork.
    pub sealed_bytes: usize,
}

/// The optional layers of confinement that are in force.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Layers {
    pub landlock: bool,
    pub seccomp: bool,
}

/// From the server to a process.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Input {
    Run(Box<Job>),
    Settle {
        call: u64,
        result: CallResult,
    },
    Wake {
        timer: u64,
    },
    Answer(Answer),
    /// Nothing has come for a while, so nothing may for long: hold as little memory as possible.
    Doze,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub source: String,
    /// One identifier a line.
    pub tools: Arc<str>,
    pub host_errors: HostErrors,
    pub memory_bytes: usize,
    pub output_bytes: usize,
    /// The largest tool input, notification or stored value that fits a message.
    pub payload_bytes: usize,
    pub store_bytes: usize,
    /// How much the cell may write to the store without asking.
    pub store_room: usize,
    /// Whether the script has `searchTools` and `describeTool`.
    pub finds_tools: bool,
    /// Whether a call's input is held against its tool's schema.
    pub checks_inputs: bool,
    /// For a cell that can pause.
    pub recording: Option<Box<Recording>>,
}

/// What makes a cell do again what it did before, given the same results and wake-ups.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Recording {
    pub origin: Origin,
    pub facts: Vec<Fact>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    /// Since 1970.
    pub began: Duration,
    pub seed: [u8; 32],
    pub place: Place,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Place {
    /// An IANA name, a POSIX rule or, for a zone that has neither, nothing.
    pub zone: String,
    pub locale: String,
}

/// Something that a script learned without an input. The continuation's proto says what each holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fact {
    Clock(Vec<u8>),
    Lookup(String),
}

/// What a failed tool or a misused helper throws.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum HostErrors {
    Strings,
    Errors,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CallResult {
    Json(String),
    McpJson(String),
    Error(String),
    TooManyPending,
}

/// The reply to a [`Report`] on which the process is blocked.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Loaded(Option<Arc<str>>),
    Stored { fits: bool },
    Listings(Arc<[Listing]>),
    Defined { description: String, schemas: Arc<Schemas> },
}

/// A tool's entry in `ALL_TOOLS`, less its name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listing {
    pub description: String,
    pub signature: Option<String>,
}

/// What a tool takes and gives. Each schema is JSON text, or empty.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schemas {
    pub input: String,
    pub output: String,
    pub takes_text: bool,
    /// The result is an MCP `CallToolResult`, and `output` describes its `structuredContent`.
    pub gives_mcp_result: bool,
}

impl Schemas {
    pub fn checked_input(&self) -> Option<&str> {
        Some(&*self.input).filter(|schema| !schema.is_empty() && !self.takes_text)
    }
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
    Fact(Fact),
    /// What to tell the caller if the process dies before it says otherwise.
    IfLost(Option<Failure>),
    Done {
        result: Result<(), Failure>,
        reusable: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub kind: FailureKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureKind {
    Syntax,
    Exception,
    Memory,
    Cpu,
    WallTime,
    Output,
    Store,
    Stalled,
    Crashed,
    Unavailable,
    Stopped,
    /// The run cannot pause, since its continuation would be too large.
    Continuation,
    /// The script did not do again what its journal says.
    Diverged,
}

impl FailureKind {
    /// As metrics and spans have it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Syntax => "syntax",
            Self::Exception => "exception",
            Self::Memory => "memory_limit",
            Self::Cpu => "cpu_limit",
            Self::WallTime => "wall_time_limit",
            Self::Output => "output_limit",
            Self::Store => "store_limit",
            Self::Stalled => "stalled",
            Self::Crashed => "crashed",
            Self::Unavailable => "unavailable",
            Self::Stopped => "stopped",
            Self::Continuation => "continuation_limit",
            Self::Diverged => "diverged",
        }
    }
}

impl Failure {
    pub fn new(kind: FailureKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    pub fn past(kind: FailureKind, limit: Limit) -> Self {
        Self::new(kind, format!("the cell was stopped: it passed {limit}"))
    }

    pub fn out_of_memory(limit: usize) -> Self {
        Self::past(FailureKind::Memory, Limit::Bytes("memory", limit))
    }

    /// Whether the script ended by its own doing, and was not cut short.
    pub fn is_the_scripts_own(&self) -> bool {
        matches!(self.kind, FailureKind::Syntax | FailureKind::Exception)
    }

    pub fn protocol(fault: impl std::fmt::Display) -> Self {
        Self::new(FailureKind::Crashed, format!("the cell's process broke the protocol: {fault}"))
    }
}

impl CallResult {
    pub fn bytes(&self) -> usize {
        match self {
            Self::Json(text) | Self::McpJson(text) | Self::Error(text) => text.len(),
            Self::TooManyPending => 0,
        }
    }
}

impl Input {
    /// About how much memory the frame holds while it is queued.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Run(job) => job.source.len(),
            Self::Settle { result, .. } => result.bytes(),
            // Answers share their data with the session.
            Self::Wake { .. } | Self::Answer(_) | Self::Doze => 0,
        }
    }
}

/// What an entry counts towards the store's limit.
pub fn store_cost(key: &str, json: &str) -> usize {
    key.len() + json.len() + STORE_ENTRY_BYTES
}

#[derive(Debug, thiserror::Error)]
pub enum FrameError {
    #[error("a frame of {0} bytes is too large")]
    TooLarge(usize),
    #[error("a frame is malformed ({0})")]
    Malformed(#[from] postcard::Error),
}

/// Appends one frame to `buffer`.
pub fn encode(frame: &impl Serialize, buffer: &mut Vec<u8>) -> Result<(), FrameError> {
    let size = postcard::serialize_with_flavor(frame, postcard::ser_flavors::Size::default())?;
    let header = u32::try_from(size).map_err(|_| FrameError::TooLarge(size))?;
    buffer.reserve(HEADER_BYTES + size);
    buffer.extend(header.to_le_bytes());
    postcard::to_io(frame, buffer)?;
    Ok(())
}

pub enum Decoded<T> {
    Frame(T),
    /// At least this many more bytes are needed.
    Missing(usize),
}

/// Takes one frame off the front of `buffer`, if it is all there.
pub fn decode<T: DeserializeOwned>(buffer: &mut BytesMut, max_bytes: usize) -> Result<Decoded<T>, FrameError> {
    let Some((header, rest)) = buffer.split_first_chunk::<HEADER_BYTES>() else {
        return Ok(Decoded::Missing(HEADER_BYTES - buffer.len()));
    };
    let size = u32::from_le_bytes(*header) as usize;
    if size > max_bytes {
        return Err(FrameError::TooLarge(size));
    }
    let Some(body) = rest.get(..size) else {
        return Ok(Decoded::Missing(size - rest.len()));
    };
    let frame = postcard::from_bytes(body)?;
    buffer.advance(HEADER_BYTES + size);
    Ok(Decoded::Frame(frame))
}
