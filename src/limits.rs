//! What a host, a session and a cell may use.

use std::{fmt, time::Duration};

use bytesize::ByteSize;

pub const MIB: usize = 1 << 20;

/// The longest id or name that a caller may choose.
pub const MAX_ID_BYTES: usize = 256;

/// Room in a message for the ids and framing around its one large field.
pub const ENVELOPE_BYTES: usize = 128 << 10;

pub const CONTINUATION_BYTES: usize = 16 * MIB;
pub const UNPACKED_CONTINUATION_BYTES: usize = 64 * MIB;

/// Limits on everything that a host runs.
#[derive(Clone, Copy, Debug)]
pub struct HostLimits {
    pub sessions: usize,
    pub open_cells: usize,
    pub memory_bytes: usize,
    /// How far a session may raise `session.pending_calls`.
    pub pending_calls_ceiling: usize,
    /// How many paused runs keep their process, and for how long.
    pub kept_runs: usize,
    pub kept_run_time: Duration,
    /// What a session gets unless it asks for less.
    pub session: SessionLimits,
}

/// Limits on one session and each of its cells.
#[derive(Clone, Copy, Debug)]
pub struct SessionLimits {
    pub message_bytes: usize,
    pub source_bytes: usize,
    pub open_cells: usize,
    pub memory_bytes: usize,
    pub cpu_time: Duration,
    pub wall_time: Duration,
    pub output_bytes: usize,
    pub pending_calls: usize,
    pub pending_bytes: usize,
    pub store_bytes: usize,
}

impl Default for SessionLimits {
    fn default() -> Self {
        Self {
            message_bytes: 64 * MIB,
            source_bytes: 16 * MIB,
            open_cells: 1024,
            memory_bytes: 512 * MIB,
            cpu_time: Duration::from_secs(120),
            wall_time: Duration::from_secs(300),
            output_bytes: 32 * MIB,
            pending_calls: 1024,
            pending_bytes: 128 * MIB,
            store_bytes: 32 * MIB,
        }
    }
}

/// A limit and its value, as a message names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    Bytes(&'static str, usize),
    Count(&'static str, usize),
    Time(&'static str, Duration),
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Bytes(name, bytes) if bytes % MIB == 0 => write!(f, "the {name} limit of {} MiB", bytes / MIB),
            Self::Bytes(name, bytes) => write!(f, "the {name} limit of {}", ByteSize(bytes as u64)),
            Self::Count(name, count) => write!(f, "the {name} limit of {count}"),
            Self::Time(name, time) => write!(f, "the {name} limit of {}", humantime::format_duration(time)),
        }
    }
}
