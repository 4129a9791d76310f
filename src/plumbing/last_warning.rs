//! Keeps a trouble that lasts from filling the log.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

#[derive(Default)]
pub struct LastWarning(Mutex<Option<(String, Instant)>>);

impl LastWarning {
    /// Whether to log this text now. The same text is due again only after `period`.
    pub fn is_due(&self, text: &str, period: Duration) -> bool {
        let mut last = self.0.lock();
        let is_due = last.as_ref().is_none_or(|(known, at)| known != text || at.elapsed() > period);
        if is_due {
            *last = Some((text.into(), Instant::now()));
        }
        is_due
    }
}
