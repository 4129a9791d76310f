//! As process 1 of a container, cellhost inherits every orphan, such as a command that Codex started.
//!
//! The server must reap only its own children, and only once it has finished with them. So this small init process
//! reaps the orphans, and runs the server as its child.

use std::{
    env,
    os::unix::process::CommandExt,
    process::{Command, ExitCode},
};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};
use tokio::signal::unix::{SignalKind, signal};

#[tokio::main(flavor = "current_thread")]
pub async fn main() -> anyhow::Result<ExitCode> {
    let [children, terminate, interrupt, hangup] =
        [SignalKind::child(), SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()].map(signal);
    let (mut children, mut terminate, mut interrupt, mut hangup) = (children?, terminate?, interrupt?, hangup?);
    let server =
        Pid::from_child(&Command::new("/proc/self/exe").arg0("cellhost").args(env::args_os().skip(1)).spawn()?);
    loop {
        tokio::select! {
            _ = terminate.recv() => kill_process(server, Signal::TERM)?,
            _ = interrupt.recv() => kill_process(server, Signal::INT)?,
            _ = hangup.recv() => kill_process(server, Signal::HUP)?,
            _ = children.recv() => {}
        }
        while let Some((pid, status)) = wait(WaitOptions::NOHANG)? {
            if pid == server {
                let code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
                return Ok(code.and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from));
            }
        }
    }
}
