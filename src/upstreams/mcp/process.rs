//! The process of a stdio server.

use std::{env, os::fd::AsFd, path::Path, process::Stdio, time::Duration};

use anyhow::Context;
use cellhost_sandbox::spawn_dependent;
use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, kill_process_group, pidfd_open, waitid};
use tokio::{
    io::AsyncReadExt,
    net::unix::pipe,
    process::{Child, ChildStderr, ChildStdout, Command},
    sync::watch,
};
use tokio_util::sync::DropGuard;

use super::Lifetime;
use crate::upstreams::config::Program;

/// Holds the config files that list this process and its ancestors as MCP servers. `cellhost mcp` reads it to avoid
/// starting itself recursively.
pub const ANCESTORS_VARIABLE: &str = "CELLHOST_MCP_LISTED_IN";
/// A server inherits only these variables, because the others may hold the host's secrets.
const INHERITED_VARIABLES: [&str; 9] = ["HOME", "LANG", "LC_ALL", "LOGNAME", "PATH", "SHELL", "TMPDIR", "TZ", "USER"];
/// How long a server has to exit once its input is closed, and again after SIGTERM.
const GRACE: Duration = Duration::from_secs(1);
const LAST_WORDS_BYTES: usize = 1024;

/// Dropping it ends the server and all that it started.
pub struct Process {
    _alive: DropGuard,
    errors: watch::Receiver<Vec<u8>>,
}

pub struct Pipes {
    pub input: pipe::Sender,
    pub output: ChildStdout,
    pub exit: Exit,
}

/// Tells when the server's own process has ended. Its pipes do not, if it has passed them on to a helper.
pub struct Exit(Option<pipe::Receiver>);

impl Exit {
    fn of(child: &Child) -> Self {
        // A pidfd becomes readable when its process ends. Only as a pipe does tokio watch one without `unsafe`.
        let watch = |pid| pipe::Receiver::from_owned_fd_unchecked(pidfd_open(pid, PidfdFlags::empty()).ok()?).ok();
        Self(pid_of(child).and_then(watch))
    }

    /// Returns whether its status was 0. The process is not reaped, so its group can still be signalled. On a kernel
    /// that cannot watch a process, this never returns.
    pub async fn wait(&self) -> bool {
        let Some(process) = &self.0 else { return std::future::pending().await };
        _ = process.readable().await;
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT | WaitIdOptions::NOHANG;
        matches!(waitid(WaitId::PidFd(process.as_fd()), options), Ok(Some(status)) if status.exit_status() == Some(0))
    }
}

fn pid_of(child: &Child) -> Option<Pid> {
    Pid::from_raw(child.id()? as i32)
}

impl Process {
    pub(super) fn spawn(program: &Program, lifetime: &Lifetime) -> anyhow::Result<(Self, Pipes)> {
        let Program { command, args, env: variables, cwd, listed_in, env_file: _ } = program;
        if let Some(folder) = cwd.as_ref().filter(|folder| !folder.is_dir()) {
            anyhow::bail!("its cwd, {}, is not a folder", folder.display());
        }
        let mut command = Command::new(command);
        cwd.iter().fold(command.args(args), |command, folder| command.current_dir(folder));
        let mut ancestors = env::var_os(ANCESTORS_VARIABLE).unwrap_or_default();
        ancestors.extend([":".as_ref(), listed_in.as_os_str()]);
        command.env_clear().envs(INHERITED_VARIABLES.iter().filter_map(|name| Some((name, env::var_os(name)?))));
        command.envs(variables).env(ANCESTORS_VARIABLE, ancestors);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        let mut child = spawn_dependent(command).with_context(|| format!("starting {}", program.command.display()))?;
        let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
        let ((stdin, stdout), stderr) = pipes.context("opening its pipes")?;
        let input = pipe::Sender::from_owned_fd(stdin.into_owned_fd()?)?;
        let pipes = Pipes { input, output: stdout, exit: Exit::of(&child) };
        let (latest, errors) = watch::channel(Vec::new());
        tokio::spawn(keep_latest(stderr, latest));
        let (unwanted, group, leaving) = (lifetime.stopping.child_token(), Group(child), errors.clone());
        let alive = unwanted.clone().drop_guard();
        lifetime.farewells.spawn(async move {
            unwanted.cancelled().await;
            departure(leaving.clone()).await;
            group.signal(Signal::TERM);
            departure(leaving).await;
            drop(group);
        });
        Ok((Self { _alive: alive, errors }, pipes))
    }

    /// The end of the server's standard error. Use it only for a server that failed to start, because later output may
    /// hold tool data.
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

/// Kills the process group on drop, because a runtime that shuts down may drop the owning task at any point.
struct Group(Child);

impl Group {
    fn signal(&self, signal: Signal) {
        // The leader has not been reaped yet, so its process group id cannot have been reused.
        if let Some(group) = pid_of(&self.0) {
            _ = kill_process_group(group, signal);
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
    }
}

/// Waits until standard error closes, which happens when all the server's processes have exited.
async fn departure(mut errors: watch::Receiver<Vec<u8>>) {
    _ = tokio::time::timeout(GRACE, errors.wait_for(|_| false)).await;
}

/// Whether `file` lists this process, or an MCP server that started it.
pub fn is_listed_in(file: &Path) -> bool {
    env::split_paths(&env::var_os(ANCESTORS_VARIABLE).unwrap_or_default()).any(|ancestor| ancestor == file)
}
