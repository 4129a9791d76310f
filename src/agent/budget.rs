//! A caller's budget of tokens, as one turn sees it. The count itself is in the ledger.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::error::AgentError;
use crate::ledger::turns::Tally;

/// Periods are counted from the Unix epoch, so a period of one day begins at midnight UTC.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub tokens: usize,
    pub period: Duration,
}

pub struct Account {
    budget: Budget,
    /// The count of all the caller's turns, at this turn's latest save.
    known: Tally,
    /// The tokens of this turn, and those of them that `known` has.
    used: u64,
    saved: u64,
}

impl Account {
    pub fn new(budget: Budget, known: Tally) -> Self {
        Self { budget, known, used: 0, saved: 0 }
    }

    pub fn check(&self, now: SystemTime) -> Result<(), AgentError> {
        let (since, tokens) = (self.period_start(now), self.budget.tokens);
        let known = if self.known.since == since { self.known.used } else { 0 };
        if known.saturating_add(self.used - self.saved) < tokens as u64 {
            return Ok(());
        }
        Err(AgentError::BudgetSpent { tokens, renews: UNIX_EPOCH + Duration::from_secs(since + self.period_seconds()) })
    }

    /// Takes the turn's tokens so far. Returns whether they have grown.
    pub fn note_use(&mut self, tokens: u64) -> bool {
        let used = tokens.max(self.used);
        std::mem::replace(&mut self.used, used) < used
    }

    pub fn unsaved(&self, now: SystemTime) -> Option<Tally> {
        (self.used > self.saved).then(|| Tally { since: self.period_start(now), used: self.used - self.saved })
    }

    pub fn note_saved(&mut self, added: Tally, total: Option<Tally>) {
        self.saved += added.used;
        self.known = total.unwrap_or(Tally { used: self.known.used.saturating_add(added.used), ..self.known });
    }

    /// A clock that is set back renews nothing.
    fn period_start(&self, now: SystemTime) -> u64 {
        let seconds = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        (seconds - seconds % self.period_seconds()).max(self.known.since)
    }

    fn period_seconds(&self) -> u64 {
        self.budget.period.as_secs().max(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_budget_renews_when_its_period_ends() {
        let at = |seconds| UNIX_EPOCH + Duration::from_secs(seconds);
        let budget = Budget { tokens: 100, period: Duration::from_secs(60) };
        let mut account = Account::new(budget, Tally { since: 600, used: 99 });
        assert!(account.check(at(602)).is_ok());
        account.note_use(1);
        assert!(matches!(account.check(at(659)), Err(AgentError::BudgetSpent { renews, .. }) if renews == at(660)));
        assert!(account.check(at(599)).is_err(), "a clock that is set back renews nothing");
        assert!(account.check(at(660)).is_ok());
    }
}
