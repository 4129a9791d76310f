//! Ownership of a child process.

use std::sync::Arc;

use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};

use crate::{kernel::kill, monitor::Monitor};

/// A child that is killed on drop. It is reaped only after that, so until then its pid names no other process.
pub struct Child {
    pub pid: Pid,
    pub monitor: Arc<Monitor>,
}

impl Child {
    pub fn adopt(pid: Pid, monitor: Arc<Monitor>) -> Self {
        Self { pid, monitor }
    }

    /// Says in words how the process ended, killing it if it has not.
    pub async fn cause_of_death(self) -> String {
        let waiting = tokio::task::spawn_blocking(move || {
            kill(self.pid);
            let status = waitid(WaitId::Pid(self.pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
            drop(self);
            status.ok().flatten().map(|status| (status.terminating_signal(), status.exit_status()))
        });
        match waiting.await.ok().flatten() {
            Some((Some(libc::SIGSYS), _)) => "it made a forbidden system call (SIGSYS)".into(),
            Some((Some(libc::SIGSEGV), _)) => "it made a bad memory access (SIGSEGV)".into(),
            Some((Some(libc::SIGKILL), _)) => "it was killed (SIGKILL)".into(),
            Some((Some(signal), _)) => format!("it got signal {signal}"),
            Some((None, Some(status))) => format!("it exited with status {status}"),
            _ => "the cause is unknown".into(),
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        kill(self.pid);
        self.monitor.reap(self.pid);
    }
}
