//! The flags shared by every command that runs a server.

use std::time::Duration;

use anyhow::ensure;
use bytesize::ByteSize;
use cellhost_frames::{MIB, ScriptRules};
use cellhost_sandbox::kernel;

use super::module_files::ModuleFiles;
use crate::{
    admission::{HostLimits, SessionLimits},
    server::{Access, Config},
};

/// This is capped because a stream's reply queue must have room for more than one message of this size.
const LARGEST_MESSAGE_BYTES: usize = 128 * MIB;

#[derive(clap::Args)]
#[command(next_help_heading = "Sandbox")]
pub struct HostSettings {
    /// Run cells even if the kernel cannot filter their system calls
    #[arg(long, env = "CELLHOST_ALLOW_NO_SECCOMP")]
    allow_no_seccomp: bool,
    #[command(flatten)]
    modules: ModuleFiles,
    #[command(flatten)]
    limits: Limits,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Limits")]
struct Limits {
    /// The largest gRPC message [default: 64MiB]
    #[arg(long, env = "CELLHOST_MAX_MESSAGE_SIZE", value_name = "SIZE", value_parser = size)]
    max_message_size: Option<usize>,
    /// The largest script that a cell may run [default: 16MiB]
    #[arg(long, env = "CELLHOST_MAX_SOURCE_SIZE", value_name = "SIZE", value_parser = size)]
    max_source_size: Option<usize>,
    /// The most sessions that the host may have at once
    #[arg(long, env = "CELLHOST_MAX_SESSIONS", value_name = "COUNT", value_parser = count, default_value = "100000")]
    max_sessions: usize,
    /// The most open cells that the host may have at once
    #[arg(long, env = "CELLHOST_MAX_CELLS", value_name = "COUNT", value_parser = count, default_value = "16384")]
    max_cells: usize,
    /// The most open cells that one session may have [default: 1024]
    #[arg(long, env = "CELLHOST_MAX_SESSION_CELLS", value_name = "COUNT", value_parser = count)]
    max_session_cells: Option<usize>,
    /// The most memory that the host and its cells may use together [default: 75% of the cgroup or machine]
    #[arg(long, env = "CELLHOST_MAX_MEMORY", value_name = "SIZE", value_parser = size)]
    max_memory: Option<usize>,
    /// The heap limit of each cell [default: 512MiB]
    #[arg(long, env = "CELLHOST_MAX_CELL_MEMORY", value_name = "SIZE", value_parser = size)]
    max_cell_memory: Option<usize>,
    /// The CPU time limit of each cell [default: 120s]
    #[arg(long, env = "CELLHOST_MAX_CELL_CPU_TIME", value_name = "TIME", value_parser = time)]
    max_cell_cpu_time: Option<Duration>,
    /// How long a cell may run in one Run, Resume or run_script, or after its session is half-closed [default: 300s]
    #[arg(long, env = "CELLHOST_MAX_CELL_WALL_TIME", value_name = "TIME", value_parser = time)]
    max_cell_wall_time: Option<Duration>,
    /// The most unread output that a cell may have, up to half of --max-message-size [default: 32MiB]
    #[arg(long, env = "CELLHOST_MAX_OUTPUT_SIZE", value_name = "SIZE", value_parser = size)]
    max_output_size: Option<usize>,
    /// The most unanswered tool calls in a session, unless the session asks for another limit [default: 1024]
    #[arg(long, env = "CELLHOST_DEFAULT_PENDING_CALLS", value_name = "COUNT", value_parser = count)]
    default_pending_calls: Option<usize>,
    /// The highest limit on unanswered tool calls that a session may ask for
    #[arg(long, env = "CELLHOST_MAX_PENDING_CALLS", value_name = "COUNT", value_parser = count, default_value = "4096")]
    max_pending_calls: usize,
    /// The most that the inputs of a session's unanswered tool calls may add up to [default: 128MiB]
    #[arg(long, env = "CELLHOST_MAX_PENDING_SIZE", value_name = "SIZE", value_parser = size)]
    max_pending_size: Option<usize>,
    /// The size limit of a session's store, up to half of --max-message-size [default: 32MiB]
    #[arg(long, env = "CELLHOST_MAX_STORE_SIZE", value_name = "SIZE", value_parser = size)]
    max_store_size: Option<usize>,
    /// How many paused runs may keep their process, so that they resume without a replay. 0 keeps none
    #[arg(long, env = "CELLHOST_MAX_KEPT_RUNS", value_name = "COUNT", default_value = "256")]
    max_kept_runs: usize,
    /// How long a paused run keeps its process
    #[arg(long, env = "CELLHOST_KEPT_RUN_TIME", value_name = "TIME", value_parser = time, default_value = "30s")]
    kept_run_time: Duration,
}

impl HostSettings {
    pub fn has_wall_time(&self) -> bool {
        self.limits.max_cell_wall_time.is_some()
    }

    /// The config of a server that only this process calls.
    pub fn into_config(self) -> anyhow::Result<Config> {
        Ok(Config {
            limits: self.limits.resolve()?,
            allow_no_seccomp: self.allow_no_seccomp,
            modules: self.modules.read()?,
            access: Access::default(),
            turns: None,
            mcp: Default::default(),
            gateway: None,
            parent: None,
            policy: Default::default(),
            seals: Default::default(),
            ledger: Default::default(),
            carries_runs: false,
            metrics_address: None,
            keep_alive: crate::plumbing::clock::FOREVER,
            shutdown_delay: Duration::ZERO,
            shutdown_grace: Duration::ZERO,
        })
    }
}

impl Limits {
    fn resolve(self) -> anyhow::Result<HostLimits> {
        let default = SessionLimits::default();
        let message_bytes = self.max_message_size.unwrap_or(default.message_bytes);
        ensure!(
            (MIB..=LARGEST_MESSAGE_BYTES).contains(&message_bytes),
            "--max-message-size must be from 1MiB to 128MiB"
        );
        let within_message = |flag: &str, asked: Option<usize>, default: usize| {
            let half = message_bytes / 2;
            ensure!(asked.is_none_or(|bytes| bytes <= half), "{flag} must be at most half of --max-message-size");
            Ok(asked.unwrap_or(default.min(half)))
        };
        let session = SessionLimits {
            message_bytes,
            source_bytes: self.max_source_size.unwrap_or(default.source_bytes),
            open_cells: self.max_session_cells.unwrap_or(default.open_cells),
            memory_bytes: self.max_cell_memory.unwrap_or(default.memory_bytes),
            cpu_time: self.max_cell_cpu_time.unwrap_or(default.cpu_time),
            wall_time: self.max_cell_wall_time.unwrap_or(default.wall_time),
            output_bytes: within_message("--max-output-size", self.max_output_size, default.output_bytes)?,
            pending_calls: self.default_pending_calls.unwrap_or(default.pending_calls).min(self.max_pending_calls),
            pending_bytes: self.max_pending_size.unwrap_or(default.pending_bytes),
            store_bytes: within_message("--max-store-size", self.max_store_size, default.store_bytes)?,
            ..default
        };
        Ok(HostLimits {
            sessions: self.max_sessions,
            open_cells: self.max_cells,
            memory_bytes: self.max_memory.unwrap_or_else(|| kernel::available_memory() / 4 * 3),
            pending_calls_ceiling: self.max_pending_calls,
            kept_runs: self.max_kept_runs,
            kept_run_time: self.kept_run_time,
            session,
        })
    }
}

fn positive<T: Default + PartialEq>(value: T) -> Result<T, String> {
    if value == T::default() { Err("must be above 0".into()) } else { Ok(value) }
}

pub fn edition(text: &str) -> Result<ScriptRules, String> {
    let number = u32::try_from(count(text)?).unwrap_or(u32::MAX);
    ScriptRules::of_edition(number).map_err(|unknown| unknown.to_string())
}

pub fn count(text: &str) -> Result<usize, String> {
    positive(text.parse().map_err(|_| "expected a whole number")?)
}

pub fn size(text: &str) -> Result<usize, String> {
    let ByteSize(bytes) = text.parse().map_err(|_| "expected a size, such as 512MiB")?;
    positive(bytes.try_into().unwrap_or(usize::MAX))
}

pub fn time(text: &str) -> Result<Duration, String> {
    let time = humantime::parse_duration(text).map_err(|_| "expected a time, such as 30s or 5m")?;
    positive(time.min(crate::plumbing::clock::FOREVER))
}
