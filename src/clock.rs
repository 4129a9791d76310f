//! The wall clock, and waiting for the deadlines of state that has no clock of its own.

use std::time::{Duration, Instant, SystemTime};

/// Further than any process lives, and near enough for every timer to represent.
pub const FOREVER: Duration = Duration::from_secs(10 * 365 * 24 * 60 * 60);

pub fn since_1970() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Returns at once if the deadline has passed, and never if there is none.
pub async fn sleep_until(deadline: Option<Instant>) {
    match deadline.map(|at| at.saturating_duration_since(Instant::now())) {
        // The runtime's timers round up to a millisecond.
        Some(Duration::ZERO) => tokio::task::consume_budget().await,
        Some(delay) => tokio::time::sleep(delay.min(FOREVER)).await,
        None => std::future::pending().await,
    }
}
