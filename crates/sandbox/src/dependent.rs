//! Starts programs that the kernel kills when this process ends, however it ends.

use std::{
    io,
    sync::{LazyLock, mpsc},
    thread,
};

use rustix::process::{Signal, set_parent_process_death_signal};
use tokio::{
    process::{Child, Command},
    runtime::Handle,
};

type Order = (Command, Handle, mpsc::SyncSender<io::Result<Child>>);

/// The kernel sends its signal when the thread that started the program exits. A runtime thread may exit at any time
/// after `block_in_place`, so one thread that never exits starts them all.
static STARTER: LazyLock<io::Result<mpsc::SyncSender<Order>>> = LazyLock::new(|| {
    let (starter, orders) = mpsc::sync_channel::<Order>(0);
    thread::Builder::new().name("cellhost-starter".into()).spawn(move || {
        for (mut command, runtime, reply) in orders {
            let _in_runtime = runtime.enter();
            _ = reply.send(command.spawn());
        }
    })?;
    Ok(starter)
});

pub fn spawn_dependent(mut command: Command) -> io::Result<Child> {
    // SAFETY: between fork and exec this makes one system call and allocates nothing.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
    let (starter, (reply, started)) = (STARTER.as_ref().map_err(io::Error::kind)?, mpsc::sync_channel(1));
    // If this fails, so does the wait for the reply.
    _ = starter.send((command, Handle::current(), reply));
    started.recv().map_err(io::Error::other)?
}

#[cfg(test)]
mod tests {
    use std::process::Stdio;

    use super::*;

    #[tokio::test]
    async fn a_program_outlives_the_thread_that_asked_for_it() {
        let (runtime, mut command) = (Handle::current(), Command::new("cat"));
        command.stdin(Stdio::piped());
        let asker = thread::spawn(move || {
            let _in_runtime = runtime.enter();
            (spawn_dependent(command).unwrap(), rustix::thread::gettid())
        });
        let (mut program, thread) = asker.join().unwrap();
        while std::fs::exists(format!("/proc/self/task/{}", thread.as_raw_nonzero())).unwrap() {
            thread::yield_now();
        }
        assert!(program.wait().await.unwrap().success());
    }
}
