//! What an observation of a cell returns.

use std::time::Duration;

use serde::de::DeserializeOwned;

use super::pb;

/// The end of one observation.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// Where the cell stands.
    pub state: State,
    /// The output since the previous outcome.
    pub content: Vec<Content>,
    /// The last items of `content` again: cellhost's notes on what went wrong in the script.
    pub notes: Vec<String>,
    /// How long the host took over this observation.
    pub duration: Duration,
    /// How long a finished cell's result waited for an observer.
    pub buffered_for: Duration,
    /// What the cell has used so far.
    pub usage: Usage,
    /// For a paused run with a timer: resume it after this long, even with no results, and the timer fires.
    pub next_timer: Option<Duration>,
}

/// Where a cell stands.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// The script ran to its end or called `exit()`.
    Completed,
    /// The script threw or passed a limit.
    Failed(CellError),
    /// The cell is still running.
    Yielded,
    /// The cell is waiting for these calls. In a session, their handlers are running.
    Pending(Vec<PendingCall>),
    /// The caller stopped the cell.
    Terminated,
    /// The cell no longer exists, because its final outcome has already been returned.
    Missing,
    /// The cell has paused, and its run is in the ledger.
    Suspended,
}

/// A call that a cell is waiting for.
#[derive(Clone, Debug, Eq)]
#[non_exhaustive]
pub struct PendingCall {
    /// Identifies the call. In a run, the id is the same at every replay, so it can serve as an idempotency key.
    pub invocation_id: String,
    /// The tool's name.
    pub name: String,
    /// The tool's namespace, or nothing.
    pub namespace: String,
    /// The script's argument as JSON, if it passed one.
    pub input_json: Option<String>,
    /// The host makes the call itself.
    pub answered_by_host: bool,
    /// Nobody may carry the call out until it is approved.
    pub needs_approval: bool,
    /// The places of the input's keys that the tool's schema lacks, and that the tool may therefore ignore.
    pub undeclared_keys: Vec<String>,
    /// An earlier response may have listed the call. Use `invocation_id` to carry it out only once.
    pub repeated: bool,
}

/// A call that is listed again equals itself, so `repeated` is left out. The id stands for the tool and its input.
impl PartialEq for PendingCall {
    fn eq(&self, other: &Self) -> bool {
        self.invocation_id == other.invocation_id && self.needs_approval == other.needs_approval
    }
}

impl PendingCall {
    /// The input as a `T`. A missing input reads as `null`.
    pub fn parse<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        serde_json::from_str(self.input_json.as_deref().unwrap_or("null"))
    }

    pub(super) fn from_wire(call: pb::ToolCall) -> Self {
        let pb::ToolCall {
            invocation_id,
            name,
            namespace,
            input_json,
            answered_by_host,
            needs_approval,
            undeclared_keys,
            repeated,
            ..
        } = call;
        Self { invocation_id, name, namespace, input_json, answered_by_host, needs_approval, undeclared_keys, repeated }
    }
}

/// Why a cell failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct CellError {
    /// The cause, for programs.
    pub kind: CellErrorKind,
    /// The cause, for models and people. It may be empty.
    pub message: String,
}

/// The causes of a cell's failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CellErrorKind {
    /// The source does not parse, or has an import. Nothing ran.
    Syntax,
    /// The script threw.
    Exception,
    /// The cell used too much memory.
    MemoryLimit,
    /// The cell used too much CPU time.
    CpuLimit,
    /// The cell ran for too long.
    WallTimeLimit,
    /// The cell left too much output unread.
    OutputLimit,
    /// The store is full or cannot be reached.
    StoreLimit,
    /// The script waits for a promise that nothing can settle.
    Stalled,
    /// The cell's process died.
    Crashed,
    /// The host could not make a process. Nothing ran.
    Unavailable,
    /// The operator ended the cell, or the host shut down.
    Stopped,
    /// A cause that this client does not know.
    Other,
    /// The run had to pause, but it was too large, or the ledger is full or cannot be reached.
    ContinuationLimit,
    /// A resumed cell did not repeat what its run had recorded. Nothing was called.
    ReplayDiverged,
}

/// One item of output.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Content {
    /// From `text()`.
    Text(String),
    /// From `image()`.
    #[non_exhaustive]
    Image {
        /// A `data:` URL.
        url: String,
        /// How closely a model should look at it.
        detail: ImageDetail,
    },
    /// From `audio()`.
    #[non_exhaustive]
    Audio {
        /// A `data:` URL.
        url: String,
    },
}

/// How closely a model should look at an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ImageDetail {
    /// The model's provider decides.
    Auto,
    /// A small version is enough.
    Low,
    /// A large version.
    High,
    /// The image as it is.
    Original,
}

/// What a cell has used.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Usage {
    /// CPU time.
    pub cpu_time: Duration,
    /// The most private memory that its process was seen to hold.
    pub peak_memory_bytes: u64,
    /// Calls made, to this client and to MCP servers.
    pub tool_calls: u64,
    /// Notifications that were dropped because unanswered calls had used up the session's pending limit.
    pub dropped_notifications: u64,
}

impl State {
    /// Whether the cell is closed.
    pub fn is_final(&self) -> bool {
        !matches!(self, Self::Yielded | Self::Pending(_))
    }
}

impl Outcome {
    /// The text items, a line each.
    pub fn text(&self) -> String {
        let texts =
            self.content.iter().filter_map(|item| if let Content::Text(text) = item { Some(&**text) } else { None });
        texts.collect::<Vec<_>>().join("\n")
    }

    /// Puts the output of an earlier outcome before this one's.
    pub(super) fn after(mut self, mut earlier: Vec<Content>) -> Self {
        earlier.append(&mut self.content);
        Self { content: earlier, ..self }
    }

    /// `None` if the state is unknown, since the caller could not tell whether the cell is open.
    pub(super) fn from_wire(outcome: pb::Outcome) -> Option<Self> {
        let state = match outcome.state() {
            pb::CellState::Unspecified => return None,
            pb::CellState::Completed => State::Completed,
            pb::CellState::Failed => State::Failed(error(outcome.error.unwrap_or_default())),
            pb::CellState::Yielded => State::Yielded,
            pb::CellState::Pending => {
                State::Pending(outcome.pending_calls.into_iter().map(PendingCall::from_wire).collect())
            }
            pb::CellState::Terminated => State::Terminated,
            pb::CellState::Missing => State::Missing,
            pb::CellState::Suspended => State::Suspended,
        };
        let pb::Usage { cpu_time, peak_memory_bytes, tool_calls, dropped_notifications } =
            outcome.usage.unwrap_or_default();
        let notes = outcome.content.iter().filter_map(|content| match &content.item {
            Some(pb::content::Item::Text(text)) if content.note => Some(text.clone()),
            _ => None,
        });
        Some(Self {
            state,
            notes: notes.collect(),
            content: outcome.content.into_iter().filter_map(Content::from_wire).collect(),
            duration: duration(outcome.duration),
            next_timer: outcome.next_timer.map(|delay| duration(Some(delay))),
            buffered_for: duration(outcome.buffered_for),
            usage: Usage { cpu_time: duration(cpu_time), peak_memory_bytes, tool_calls, dropped_notifications },
        })
    }
}

impl Content {
    pub(super) fn from_wire(wire: pb::Content) -> Option<Self> {
        wire.item.map(content)
    }
}

fn content(item: pb::content::Item) -> Content {
    match item {
        pb::content::Item::Text(text) => Content::Text(text),
        pb::content::Item::Audio(audio) => Content::Audio { url: audio.url },
        pb::content::Item::Image(image) => {
            let detail = match image.detail() {
                pb::ImageDetail::Unspecified | pb::ImageDetail::Auto => ImageDetail::Auto,
                pb::ImageDetail::Low => ImageDetail::Low,
                pb::ImageDetail::High => ImageDetail::High,
                pb::ImageDetail::Original => ImageDetail::Original,
            };
            Content::Image { url: image.url, detail }
        }
    }
}

fn error(error: pb::CellError) -> CellError {
    let kind = match error.kind() {
        pb::CellErrorKind::Unspecified => CellErrorKind::Other,
        pb::CellErrorKind::Syntax => CellErrorKind::Syntax,
        pb::CellErrorKind::Exception => CellErrorKind::Exception,
        pb::CellErrorKind::MemoryLimit => CellErrorKind::MemoryLimit,
        pb::CellErrorKind::CpuLimit => CellErrorKind::CpuLimit,
        pb::CellErrorKind::WallTimeLimit => CellErrorKind::WallTimeLimit,
        pb::CellErrorKind::OutputLimit => CellErrorKind::OutputLimit,
        pb::CellErrorKind::StoreLimit => CellErrorKind::StoreLimit,
        pb::CellErrorKind::Stalled => CellErrorKind::Stalled,
        pb::CellErrorKind::Crashed => CellErrorKind::Crashed,
        pb::CellErrorKind::Unavailable => CellErrorKind::Unavailable,
        pb::CellErrorKind::ContinuationLimit => CellErrorKind::ContinuationLimit,
        pb::CellErrorKind::ReplayDiverged => CellErrorKind::ReplayDiverged,
        pb::CellErrorKind::Stopped => CellErrorKind::Stopped,
    };
    CellError { kind, message: error.message }
}

pub(super) fn duration(time: Option<prost_types::Duration>) -> Duration {
    time.and_then(|time| time.try_into().ok()).unwrap_or_default()
}
