//! Keeps work that grows with its input from holding up the other tasks on a runtime thread.

use std::{future::poll_fn, pin::pin, sync::LazyLock, thread};

use cellhost_frames::MIB;
use tokio::sync::Semaphore;

/// Work on less than this takes a few milliseconds at most.
const HEAVY_BYTES: usize = MIB;

/// The most that DEFLATE can shrink its input by.
pub const DEFLATE_RATIO: usize = 1032;

/// Runs `work` on this thread. If `bytes` is large, the runtime first moves this thread's other tasks to another
/// thread.
pub fn run<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    if bytes < HEAVY_BYTES { work() } else { tokio::task::block_in_place(work) }
}

/// As [`run`], for each step of a future.
pub async fn drive<T>(bytes: usize, work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    poll_fn(|context| run(bytes, || work.as_mut().poll(context))).await
}

/// Runs `work` on another thread. At most one such job per core runs at a time, which bounds their memory.
pub async fn queued<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> std::io::Result<T> {
    static TURNS: LazyLock<Semaphore> =
        LazyLock::new(|| Semaphore::new(thread::available_parallelism().map_or(1, usize::from)));
    let turn = TURNS.acquire().await;
    Ok(tokio::task::spawn_blocking(move || (work(), turn).0).await?)
}
