//! What a host, a session and a cell may use.

use std::time::Duration;

use cellhost_frames::{MIB, ScriptRules};
use cellhost_sandbox::CellLimits;

use super::refusal::Refusal;

/// The room reserved in a message for the ids and framing around its one large field.
pub const ENVELOPE_BYTES: usize = 128 << 10;

/// No journal is larger than this, whatever the host's memory.
pub const JOURNAL_BYTES: usize = 512 * MIB;
/// The limits of a continuation that an earlier release made.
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
    /// How many calls of one cell may be unanswered at once, while further ones wait. `None` lets none wait.
    pub concurrent_calls: Option<usize>,
    /// How many calls one cell may make in all.
    pub tool_calls: Option<usize>,
}

impl SessionLimits {
    pub fn with_defaults_of(self, rules: ScriptRules) -> Self {
        if !rules.are_own() {
            return self;
        }
        Self {
            concurrent_calls: self.concurrent_calls.or(Some(128)),
            tool_calls: self.tool_calls.or(Some(10_000)),
            ..self
        }
    }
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
            concurrent_calls: None,
            tool_calls: None,
        }
    }
}

/// The limits that a request asks for. `None` takes the host's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AskedLimits {
    pub memory_bytes: Option<u64>,
    pub cpu_time_ms: Option<u64>,
    pub wall_time_ms: Option<u64>,
    pub output_bytes: Option<u64>,
    pub pending_calls: Option<u32>,
    pub pending_bytes: Option<u64>,
    pub store_bytes: Option<u64>,
    pub open_cells: Option<u32>,
    pub concurrent_calls: Option<u32>,
    pub tool_calls: Option<u32>,
}

impl AskedLimits {
    /// Returns the limits that the session gets: each requested limit, lowered to the host's maximum.
    pub fn grant(self, host: &HostLimits) -> Result<SessionLimits, Refusal> {
        let most = host.session;
        let positive = |field: &str, value: Option<u64>| match value {
            Some(0) => {
                Err(Refusal::invalid(format!("limits.{field}"), "must be above 0; leave it unset for the default"))
            }
            value => Ok(value),
        };
        let size = |field, value, most: usize| {
            Ok::<_, Refusal>(positive(field, value)?.map_or(most, |value| value.min(most as u64) as usize))
        };
        let time = |field, value, most: Duration| {
            Ok::<_, Refusal>(positive(field, value)?.map_or(most, |millis| Duration::from_millis(millis).min(most)))
        };
        let count = |field, value: Option<u32>| {
            Ok::<_, Refusal>(positive(field, value.map(u64::from))?.map(|count| count as usize))
        };
        let pending_calls = self.pending_calls.map_or(most.pending_calls as u64, u64::from);
        Ok(SessionLimits {
            memory_bytes: size("memory_bytes", self.memory_bytes, most.memory_bytes)?,
            cpu_time: time("cpu_time_ms", self.cpu_time_ms, most.cpu_time)?,
            wall_time: time("wall_time_ms", self.wall_time_ms, most.wall_time)?,
            output_bytes: size("output_bytes", self.output_bytes, most.output_bytes)?,
            pending_calls: size("pending_calls", Some(pending_calls), host.pending_calls_ceiling)?,
            pending_bytes: size("pending_bytes", self.pending_bytes, most.pending_bytes)?,
            store_bytes: size("store_bytes", self.store_bytes, most.store_bytes)?,
            open_cells: size("open_cells", self.open_cells.map(u64::from), most.open_cells)?,
            concurrent_calls: count("concurrent_calls", self.concurrent_calls)?,
            tool_calls: count("tool_calls", self.tool_calls)?,
            ..most
        })
    }
}

impl From<&SessionLimits> for AskedLimits {
    fn from(limits: &SessionLimits) -> Self {
        let (bytes, count) = (|bytes| Some(bytes as u64), |count| Some(u32::try_from(count).unwrap_or(u32::MAX)));
        let millis = |time: Duration| Some(time.as_millis().try_into().unwrap_or(u64::MAX));
        Self {
            memory_bytes: bytes(limits.memory_bytes),
            cpu_time_ms: millis(limits.cpu_time),
            wall_time_ms: millis(limits.wall_time),
            output_bytes: bytes(limits.output_bytes),
            pending_calls: count(limits.pending_calls),
            pending_bytes: bytes(limits.pending_bytes),
            store_bytes: bytes(limits.store_bytes),
            open_cells: count(limits.open_cells),
            concurrent_calls: limits.concurrent_calls.and_then(count),
            tool_calls: limits.tool_calls.and_then(count),
        }
    }
}

impl From<&SessionLimits> for CellLimits {
    fn from(limits: &SessionLimits) -> Self {
        Self { memory_bytes: limits.memory_bytes, cpu_time: limits.cpu_time, frame_bytes: limits.message_bytes }
    }
}

/// Copies the limits between [`AskedLimits`] and a protobuf message, which has fields of the same names.
macro_rules! copy_limits {
    ($from:expr => $($to:ident)::+) => {{
        let from = $from;
        $($to)::+ {
            memory_bytes: from.memory_bytes,
            cpu_time_ms: from.cpu_time_ms,
            wall_time_ms: from.wall_time_ms,
            output_bytes: from.output_bytes,
            pending_calls: from.pending_calls,
            pending_bytes: from.pending_bytes,
            store_bytes: from.store_bytes,
            open_cells: from.open_cells,
            concurrent_calls: from.concurrent_calls,
            tool_calls: from.tool_calls,
        }
    }};
}
pub(crate) use copy_limits;
