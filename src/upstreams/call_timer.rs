//! Times a server's silence. The time that a call waits in the host does not count.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

pub struct CallTimer {
    limit: Duration,
    /// `None` while the call is in the host.
    deadline: Mutex<Option<Instant>>,
}

impl CallTimer {
    pub fn new(limit: Duration) -> Self {
        Self { limit, deadline: Mutex::default() }
    }

    /// The call leaves the host. A timer that is running goes on.
    pub fn start(&self) {
        self.deadline.lock().get_or_insert_with(|| Instant::now() + self.limit);
    }

    /// The server has turned the call away, so it is back in the host.
    pub fn reset(&self) {
        *self.deadline.lock() = None;
    }

    pub fn extend(&self, time: Duration) {
        if let Some(deadline) = &mut *self.deadline.lock() {
            *deadline += time;
        }
    }

    pub fn has_started(&self) -> bool {
        self.deadline.lock().is_some()
    }

    pub fn time_left(&self) -> Duration {
        self.deadline.lock().map_or(self.limit, |deadline| deadline.saturating_duration_since(Instant::now()))
    }

    /// No change moves the deadline before the end of a sleep that has begun, so nothing has to wake this.
    pub async fn run_out(&self) {
        loop {
            let deadline = *self.deadline.lock();
            match deadline {
                Some(deadline) if deadline <= Instant::now() => return,
                Some(deadline) => sleep_until(deadline).await,
                None => tokio::time::sleep(self.limit).await,
            }
        }
    }
}
