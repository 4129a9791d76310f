//! The process of a stdio server.

use std::{collections::BTreeMap, env, path::Path, process::Stdio, time::Duration};

use anyhow::Context;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{
    io::AsyncReadExt,
    process::{Child, ChildStderr, ChildStdin, ChildStdout, Command},
    sync::watch,
};
use tokio_util::sync::DropGuard;

use super::Lifetime;
use crate::sandbox::die_with_parent;

/// The files that list this process and the MCP servers above it, so that `cellhost mcp` can tell
/// when it would start itself.
const ANCESTORS_VARIABLE: &str = "CELLHOST_MCP_LISTED_IN";
/// The host's other variables may hold its secrets.
const INHERITED_VARIABLES: [&str; 9] = ["HOME", "LANG", "LC_ALL", "LOGNAME", "PATH", "SHELL", "TMPDIR", "TZ", "USER"];
/// How long a server has to leave by itself once its input is closed.
const GRACE: Duration = Duration::from_secs(1);
const LAST_WORDS_BYTES: usize = 1024;

/// Dropping it ends the server and all that it started.
pub struct Process {
    _alive: DropGuard,
    errors: watch::Receiver<Vec<u8>>,
}

impl Process {
    pub(super) fn spawn(
        mut command: Command,
        variables: &BTreeMap<String, String>,
        listed_in: &Path,
        lifetime: &Lifetime,
    ) -> anyhow::Result<(Self, ChildStdout, ChildStdin)> {
        let mut ancestors = env::var_os(ANCESTORS_VARIABLE).unwrap_or_default();
        ancestors.extend([":".as_ref(), listed_in.as_os_str()]);
        command.env_clear().envs(INHERITED_VARIABLES.iter().filter_map(|name| Some((name, env::var_os(name)?))));
        command.envs(variables).env(ANCESTORS_VARIABLE, ancestors);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        die_with_parent(&mut command);
        let mut child =
            command.spawn().with_context(|| format!("starting {}", command.as_std().get_program().display()))?;
        let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
        let ((stdin, stdout), stderr) = pipes.context("opening its pipes")?;
        let (latest, errors) = watch::channel(Vec::new());
        tokio::spawn(keep_latest(stderr, latest));
        let (unwanted, group, leaving) = (lifetime.stopping.child_token(), Group(child), errors.clone());
        let alive = unwanted.clone().drop_guard();
        lifetime.processes.spawn(async move {
            unwanted.cancelled().await;
            departure(leaving).await;
            drop(group);
        });
        Ok((Self { _alive: alive, errors }, stdout, stdin))
    }

    /// The end of its standard error. Only for a server that failed to start: later that may hold tool data.
    pub async fn last_words(&self) -> String {
        departure(self.errors.clone()).await;
        String::from_utf8_lossy(&self.errors.borrow()).trim().into()
    }
}

async fn keep_latest(mut stderr: ChildStderr, latest: watch::Sender<Vec<u8>>) {
    let mut chunk = [0; LAST_WORDS_BYTES];
    while let Ok(read @ 1..) = stderr.read(&mut chunk).await {
        latest.send_modify(|kept| {
            kept.extend(&chunk[..read]);
            kept.drain(..kept.len().saturating_sub(LAST_WORDS_BYTES));
        });
    }
}

/// Its task may be dropped at any point, by a runtime that shuts down.
struct Group(Child);

impl Drop for Group {
    fn drop(&mut self) {
        // The leader has not been reaped, so its group is still ours.
        self.0.id().and_then(|id| Pid::from_raw(id as i32)).map(|group| kill_process_group(group, Signal::KILL));
    }
}

/// Standard error closes when all the server's processes have left.
async fn departure(mut errors: watch::Receiver<Vec<u8>>) {
    _ = tokio::time::timeout(GRACE, errors.wait_for(|_| false)).await;
}

/// Whether `file` lists this process, or an MCP server that started it.
pub fn is_listed_in(file: &Path) -> bool {
    env::split_paths(&env::var_os(ANCESTORS_VARIABLE).unwrap_or_default()).any(|ancestor| ancestor == file)
}
