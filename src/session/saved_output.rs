//! Output that a budget cut, kept so that a later script can `load` all of it.

use std::{collections::VecDeque, sync::Arc};

use cellhost_sandbox::{Allowance, Held};

const KEY_PREFIX: &str = "cellhost:output:";
const MOST_KEPT: usize = 8;
/// They may take this part of their caller's memory quota.
const QUOTA_SHARE: usize = 8;
const EXPIRED: &str = r#""[This output is no longer kept. Only the latest cut outputs are.]""#;

/// They are apart from the store, so they take none of its room and are in no export.
#[derive(Debug, Default)]
pub struct SavedOutput {
    /// JSON strings, oldest first.
    kept: VecDeque<Held<Arc<str>>>,
    made: usize,
}

impl SavedOutput {
    /// Returns the key, unless the text is larger than all clippings together may be.
    pub fn keep(&mut self, text: &str, most_bytes: usize, payer: &Allowance) -> Option<String> {
        let most_bytes = most_bytes.min(payer.limit().unwrap_or(usize::MAX) / QUOTA_SHARE);
        let json = serde_json::to_string(text).ok().filter(|json| json.len() <= most_bytes)?;
        while self.kept.len() >= MOST_KEPT || self.kept.iter().map(Held::bytes).sum::<usize>() + json.len() > most_bytes
        {
            self.kept.pop_front();
        }
        let bytes = json.len();
        self.kept.push_back(payer.hold(json.into(), bytes));
        self.made += 1;
        Some(format!("{KEY_PREFIX}{}", self.made))
    }

    pub fn read(&self, key: &str) -> Option<Arc<str>> {
        let number: usize = key.strip_prefix(KEY_PREFIX)?.parse().ok()?;
        let kept = self.kept.iter().rev().nth(self.made.checked_sub(number)?);
        Some(kept.map_or_else(|| EXPIRED.into(), |json| Arc::clone(json)))
    }
}
