//! What a conversation remembers that Codex's history does not.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::agent::{
    error::{BUDGET_CODE, ErrorKind, TurnError},
    events::{Status, TurnResult},
};

// Together these fit the 64 KiB of an attachment. Beyond them, the oldest entries are forgotten.
const INVALID_OUTPUTS: usize = 1000;
const OVER_BUDGET: usize = 200;
const CONSENTS: usize = 400;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Notes {
    /// The turns that Codex completed, but whose final text failed their output schema.
    invalid_outputs: VecDeque<String>,
    /// The turns that the host stopped when their caller's budget ran out. Codex has them as interrupted.
    over_budget: VecDeque<String>,
    /// Digests of what the caller has approved for the rest of the conversation.
    approved: VecDeque<String>,
}

impl Notes {
    /// Notes a failure that Codex's history would not show. Returns whether it was one.
    pub fn add_failure(&mut self, turn: Uuid, error: &TurnError) -> bool {
        let (list, most) = match error.kind {
            ErrorKind::InvalidOutput => (&mut self.invalid_outputs, INVALID_OUTPUTS),
            ErrorKind::UsageLimit if error.code == BUDGET_CODE => (&mut self.over_budget, OVER_BUDGET),
            _ => return false,
        };
        add(list, turn.to_string(), most);
        true
    }

    /// Corrects a result that was read from history.
    pub fn correct(&self, turn: Option<Uuid>, result: &mut TurnResult) {
        let Some(turn) = turn.map(|turn| turn.to_string()) else { return };
        if self.over_budget.contains(&turn) {
            let error = TurnError::new(ErrorKind::UsageLimit, "the caller's budget of tokens was used up");
            result.status = Status::Failed(TurnError { code: BUDGET_CODE.into(), ..error });
        } else if self.invalid_outputs.contains(&turn) {
            let error = TurnError::new(ErrorKind::InvalidOutput, "the final text did not pass the output schema");
            result.status = Status::Failed(TurnError { retryable: true, ..error });
        }
    }

    pub fn approve(&mut self, consents: Vec<String>) {
        consents.into_iter().for_each(|consent| add(&mut self.approved, consent, CONSENTS));
    }

    /// An action that cannot be described has no consents, and is never approved in advance.
    pub fn has_approved(&self, consents: &[String]) -> bool {
        !consents.is_empty() && consents.iter().all(|consent| self.approved.contains(consent))
    }

    pub fn for_a_fork(&self) -> Self {
        Self { approved: VecDeque::new(), ..self.clone() }
    }
}

fn add(list: &mut VecDeque<String>, entry: String, most: usize) {
    if !list.contains(&entry) {
        list.push_back(entry);
        list.drain(..list.len().saturating_sub(most));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_is_fixed() {
        let stored = r#"{"invalid_outputs":["a"],"over_budget":["b"],"approved":["c"]}"#;
        let notes: Notes = serde_json::from_str(stored).unwrap();
        assert!(notes.has_approved(&["c".into()]));
        assert_eq!(serde_json::to_string(&notes).unwrap(), stored);
    }

    #[test]
    fn full_notes_fit_an_attachment() {
        let mut notes = Notes::default();
        let over_budget = TurnError { code: BUDGET_CODE.into(), ..TurnError::new(ErrorKind::UsageLimit, "") };
        for serial in 0..2000 {
            assert!(notes.add_failure(Uuid::from_u128(serial), &TurnError::new(ErrorKind::InvalidOutput, "")));
            assert!(notes.add_failure(Uuid::from_u128(serial), &over_budget));
            notes.approve(vec![super::super::consents::of_tool(&serial.to_string())]);
        }
        assert!(serde_json::to_string(&notes).unwrap().len() < 63 << 10);
    }
}
