//! Ownership of a child process.

use std::sync::Arc;

use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};

use crate::{
    failure::{Failure, FailureKind},
    kernel::kill,
    monitor::Monitor,
};

/// The signals that a process gets for what it does itself. Somebody has sent any other.
const SELF_INFLICTED: [i32; 8] = [
    libc::SIGABRT,
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGILL,
    libc::SIGSEGV,
    libc::SIGSYS,
    libc::SIGTRAP,
    libc::SIGXCPU,
];

/// A child that is killed on drop. It is reaped only after that, so until then its pid names no other process.
pub struct Child {
    pub pid: Pid,
    pub monitor: Arc<Monitor>,
}

impl Child {
    pub fn adopt(pid: Pid, monitor: Arc<Monitor>) -> Self {
        Self { pid, monitor }
    }

    /// Says how the process ended, killing it if it has not.
    pub async fn cause_of_death(self) -> Failure {
        let waiting = tokio::task::spawn_blocking(move || {
            kill(self.pid);
            let status = waitid(WaitId::Pid(self.pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
            drop(self);
            status.ok().flatten().map(|status| (status.terminating_signal(), status.exit_status()))
        });
        let status = waiting.await.ok().flatten();
        let cause = match status {
            Some((Some(libc::SIGSYS), _)) => "it made a forbidden system call (SIGSYS)".into(),
            Some((Some(libc::SIGSEGV), _)) => "it made a bad memory access (SIGSEGV)".into(),
            Some((Some(libc::SIGKILL), _)) => "it was killed (SIGKILL)".into(),
            Some((Some(signal), _)) => format!("it got signal {signal}"),
            Some((None, Some(status))) => format!("it exited with status {status}"),
            _ => "the cause is unknown".into(),
        };
        Failure {
            is_external: matches!(status, Some((Some(signal), _)) if !SELF_INFLICTED.contains(&signal)),
            ..Failure::new(FailureKind::Crashed, format!("the cell's process crashed: {cause}"))
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        kill(self.pid);
        self.monitor.reap(self.pid);
    }
}
