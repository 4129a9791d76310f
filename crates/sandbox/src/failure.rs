//! Why a cell failed, as the host has decided it.

use cellhost_frames::Limit;

/// Why a cell failed, as the host has decided. A process cannot send a `Failure` in a frame.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub kind: FailureKind,
    pub message: String,
    /// The cause lies outside the cell, as a shutdown, a signal or others' use of memory does. The same script may
    /// succeed if it is run again.
    pub is_external: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    /// The replayed script did not repeat what its journal records.
    Diverged,
}

impl FailureKind {
    pub fn named(name: &str) -> Option<Self> {
        use FailureKind::*;
        [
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
            Continuation,
            Diverged,
        ]
        .into_iter()
        .find(|kind| kind.name() == name)
    }
    /// The name used in metrics and spans.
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
        Self { kind, message: message.into(), is_external: false }
    }

    pub fn external(kind: FailureKind, message: impl Into<String>) -> Self {
        Self { is_external: true, ..Self::new(kind, message) }
    }

    pub fn past(kind: FailureKind, limit: Limit) -> Self {
        Self::new(kind, format!("the cell was stopped: it passed {limit}"))
    }

    pub fn out_of_memory(limit: usize) -> Self {
        Self::past(FailureKind::Memory, Limit::CellMemory(limit))
    }

    /// Whether the script ended by its own doing, and was not cut short.
    pub fn is_the_scripts_own(&self) -> bool {
        matches!(self.kind, FailureKind::Syntax | FailureKind::Exception)
    }

    pub fn protocol(fault: impl std::fmt::Display) -> Self {
        Self::new(FailureKind::Crashed, format!("the cell's process broke the protocol: {fault}"))
    }
}
