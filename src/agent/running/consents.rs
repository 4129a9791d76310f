//! What exactly an approval for the rest of a conversation covers. A consent is a digest of one such thing.

use std::collections::HashMap;

use serde_json::Value;

use crate::{agent::events::ApprovalKind, plumbing::digest::digest};

/// The fields of a command's request that differ each time. Every other field must be the same, known here or not.
const OCCASION: [&str; 6] = ["approvalId", "itemId", "reason", "startedAtMs", "threadId", "turnId"];

/// Follows Codex's own approval requests in one turn.
#[derive(Default)]
pub struct Consents {
    /// A request names only its item, so the files are noted when the item begins.
    patches: HashMap<String, Vec<String>>,
}

impl Consents {
    pub fn note_patch(&mut self, item: &str, completed: bool, json: &str) {
        if completed {
            self.patches.remove(item);
            return;
        }
        let patch: Value = serde_json::from_str(json).unwrap_or_default();
        let changes = patch["changes"].as_array().into_iter().flatten();
        let files = changes
            .map(|change| consent(&["file", &change["path"].to_string(), &change["kind"]["move_path"].to_string()]));
        self.patches.insert(item.into(), files.collect());
    }

    /// Returns the consents that would cover the request.
    pub fn needed(&self, kind: ApprovalKind, item: &str, json: &str) -> Vec<String> {
        match (kind, serde_json::from_str(json)) {
            (ApprovalKind::Command, Ok(Value::Object(mut request)))
                if request.get("command").is_some_and(Value::is_string) =>
            {
                request.retain(|field, _| !OCCASION.contains(&&**field));
                request.sort_keys();
                vec![consent(&["command", &Value::Object(request).to_string()])]
            }
            // A request for a whole folder asks for more than its files.
            (ApprovalKind::FileChange, Ok(request)) if request["grantRoot"].is_null() => {
                self.patches.get(item).cloned().unwrap_or_default()
            }
            _ => Vec::new(),
        }
    }
}

pub fn of_tool(tool: &str) -> String {
    consent(&["tool", tool])
}

fn consent(parts: &[&str]) -> String {
    hex::encode(&digest(parts)[..16])
}
