//! Every limit, with the words that name it. Messages on both sides of the process border use them.

use std::{fmt, time::Duration};

use bytesize::ByteSize;

pub const MIB: usize = 1 << 20;

/// A variant of [`Limit`] that has not been given its value yet.
pub type LimitOf = fn(usize) -> Limit;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Amount {
    Bytes(usize),
    Count(usize),
    Time(Duration),
}

macro_rules! limits {
    ($($name:ident($value:ty) => $unit:ident, $label:literal;)*) => {
        /// A limit and its value.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Limit {
            $($name($value),)*
        }

        impl Limit {
            /// The limit's name in messages, in error details and in metrics. Programs match on it, so it never changes.
            pub fn label(self) -> &'static str {
                match self {
                    $(Self::$name(_) => $label,)*
                }
            }

            pub fn amount(self) -> Amount {
                match self {
                    $(Self::$name(value) => Amount::$unit(value),)*
                }
            }
        }
    };
}

limits! {
    Id(usize) => Bytes, "id";
    MessageSize(usize) => Bytes, "message size";
    Source(usize) => Bytes, "source";
    ModuleCount(usize) => Count, "module count";
    ModuleSize(usize) => Bytes, "module size";
    FileSize(usize) => Bytes, "file size";
    ToolCount(usize) => Count, "tool count";
    ListLength(usize) => Count, "list length";
    MapSize(usize) => Count, "map size";
    CellMemory(usize) => Bytes, "memory";
    CpuTime(Duration) => Time, "CPU time";
    WallTime(Duration) => Time, "wall time";
    UnreadOutput(usize) => Bytes, "unread output";
    UnreadResults(usize) => Bytes, "unread results";
    Store(usize) => Bytes, "store";
    ToolCalls(usize) => Count, "tool calls";
    PendingCalls(usize) => Count, "pending calls";
    PendingCallSize(usize) => Bytes, "pending call size";
    UnreadReplies(usize) => Bytes, "unread replies";
    SessionCells(usize) => Count, "session's open cells";
    SessionSubscriptions(usize) => Count, "session's subscriptions";
    SubscriptionFilter(usize) => Count, "filter";
    Continuation(usize) => Bytes, "continuation";
    UnpackedContinuation(usize) => Bytes, "unpacked continuation";
    CallerSessions(usize) => Count, "caller's sessions";
    CallerCells(usize) => Count, "caller's open cells";
    CallerTurns(usize) => Count, "caller's running turns";
    Journal(usize) => Bytes, "journal";
    CallerLedger(usize) => Bytes, "caller's ledger size";
    CallerRuns(usize) => Count, "caller's unfinished runs";
    ShownInput(usize) => Bytes, "shown input";
    CallerMemory(usize) => Bytes, "caller's memory";
    HostSessions(usize) => Count, "host's sessions";
    HostCells(usize) => Count, "host's open cells";
    HostMemory(usize) => Bytes, "host memory";
    WaitingProcesses(usize) => Count, "waiting processes";
    McpConnections(usize) => Count, "MCP connections";
    McpStart(Duration) => Time, "MCP start";
    McpCall(Duration) => Time, "MCP call";
    McpMessage(usize) => Bytes, "MCP message";
    McpInput(usize) => Bytes, "parsed MCP input";
    McpToolList(usize) => Bytes, "tool list";
    McpPages(usize) => Count, "page";
    McpRounds(usize) => Count, "MCP question rounds";
    McpSessions(usize) => Count, "caller's MCP sessions";
    CallerConnections(usize) => Count, "caller's MCP connections";
    Credentials(usize) => Count, "credential count";
    Credential(usize) => Bytes, "credential";
    ApiDescription(usize) => Bytes, "API description";
    ApiAnswer(usize) => Bytes, "API answer";
    Conversations(usize) => Count, "loaded conversations";
    QueuedRequests(usize) => Count, "conversation's queued requests";
    QueuedTurns(usize) => Count, "conversation's queued turns";
    History(usize) => Bytes, "history file";
    CallerTokens(usize) => Count, "caller's tokens";
    WaitingSteers(usize) => Count, "turn's waiting steers";
    Prompt(usize) => Bytes, "prompt";
    PromptCharacters(usize) => Count, "character";
    Images(usize) => Bytes, "image";
    Instructions(usize) => Bytes, "instruction";
    Path(usize) => Bytes, "path";
    FolderDepth(usize) => Count, "folder depth";
    Schema(usize) => Bytes, "schema";
    ParsedSchemas(usize) => Bytes, "parsed schemas";
    ToolResult(usize) => Bytes, "tool result";
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {} limit of ", self.label())?;
        match self.amount() {
            Amount::Bytes(bytes) if bytes % MIB == 0 => write!(f, "{} MiB", bytes / MIB),
            Amount::Bytes(bytes) => write!(f, "{}", ByteSize(bytes as u64)),
            Amount::Count(count) => write!(f, "{count}"),
            Amount::Time(time) => write!(f, "{}", humantime::format_duration(time)),
        }
    }
}
