//! Waits for the deadlines of state that has no clock of its own.

use std::time::{Duration, Instant};

/// Longer than any process lives, but short enough for every timer to represent.
pub const FOREVER: Duration = Duration::from_secs(10 * 365 * 24 * 60 * 60);

/// Returns at once if the deadline has passed, and never if there is none.
pub async fn sleep_until(deadline: Option<Instant>) {
    match deadline.map(|at| at.saturating_duration_since(Instant::now())) {
        // Skip the timer when the deadline has passed, because the runtime's timers round up to a millisecond.
        Some(Duration::ZERO) => tokio::task::consume_budget().await,
        Some(delay) => tokio::time::sleep(delay.min(FOREVER)).await,
        None => std::future::pending().await,
    }
}
