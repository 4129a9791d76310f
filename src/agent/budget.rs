//! How many tokens each caller has used in the present period.
//!
//! The count is kept in memory, and saved after each turn on a thread of Codex's that holds nothing else.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tracing::warn;

use super::{
    attachments::{self, Attachments, Revisions},
    codex::{self, Loaded},
    digest,
    error::AgentError,
};
use crate::app_server::{Connection, RpcError};

const ACCOUNT: &str = "cellhost.account";
const TOKENS: &str = "cellhost.tokens";

/// Periods are counted from the Unix epoch, so a period of one day begins at midnight UTC.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub tokens: usize,
    pub period: Duration,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Tally {
    /// When the period began, in seconds since the epoch.
    since: u64,
    used: u64,
}

/// It has an entry for each caller with a budget, and the operator hands out the callers' names.
#[derive(Default)]
pub struct Accounts(Mutex<HashMap<String, Arc<Account>>>);

pub struct Account {
    budget: Budget,
    key: String,
    tally: Mutex<Tally>,
    /// Whether `stored` is set. A turn can start without waiting for that lock, which a save holds for long.
    is_read: AtomicBool,
    /// `None` until the stored tally has been read.
    stored: tokio::sync::Mutex<Option<Stored>>,
}

struct Stored {
    thread: String,
    revisions: Revisions,
    tally: Tally,
}

impl Accounts {
    pub fn of(&self, caller: &str, budget: Budget) -> Arc<Account> {
        self.0.lock().entry(caller.into()).or_insert_with(|| Arc::new(Account::new(caller, budget))).clone()
    }
}

impl Account {
    fn new(caller: &str, budget: Budget) -> Self {
        let (tally, is_read, stored) = Default::default();
        Self { budget, key: hex::encode(digest(&[caller])), tally, is_read, stored }
    }

    /// Refuses a turn if the budget is spent.
    pub async fn admit(&self, codex: &Connection) -> Result<(), AgentError> {
        if !self.is_read.load(Ordering::Acquire) {
            self.read(codex, &mut *self.stored.lock().await).await?;
        }
        self.check(SystemTime::now())
    }

    pub fn check(&self, now: SystemTime) -> Result<(), AgentError> {
        let Tally { since, used } = self.add(now, 0);
        let renews = UNIX_EPOCH + Duration::from_secs(since + self.period_seconds());
        let tokens = self.budget.tokens;
        if used < tokens as u64 { Ok(()) } else { Err(AgentError::BudgetSpent { tokens, renews }) }
    }

    pub fn spend(&self, now: SystemTime, tokens: u64) {
        self.add(now, tokens);
    }

    fn add(&self, now: SystemTime, tokens: u64) -> Tally {
        let seconds = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let (since, mut tally) = (seconds - seconds % self.period_seconds(), self.tally.lock());
        let before = if tally.since >= since { tally.used } else { 0 };
        *tally = Tally { since: since.max(tally.since), used: before.saturating_add(tokens) };
        *tally
    }

    fn period_seconds(&self) -> u64 {
        self.budget.period.as_secs().max(1)
    }

    /// A turn's result waits for this, so that no restart forgets the tokens of a turn whose result was seen. Saves
    /// that wait behind each other write only once.
    pub async fn save(&self, codex: &Connection) {
        let mut stored = self.stored.lock().await;
        let saving = async {
            let Stored { thread, revisions, tally } = self.read(codex, &mut stored).await?;
            let present = self.add(SystemTime::now(), 0);
            if *tally != present {
                revisions.save(codex, thread, &present).await?;
                *tally = present;
            }
            Ok::<_, RpcError>(())
        };
        if let Err(error) = saving.await {
            warn!("cannot save a caller's count of tokens, so a restart would forget its latest turns: {error}");
        }
    }

    async fn read<'a>(&self, codex: &Connection, stored: &'a mut Option<Stored>) -> Result<&'a mut Stored, RpcError> {
        if let Some(known) = stored {
            return Ok(known);
        }
        let thread = match attachments::first_owner(codex, ACCOUNT, &self.key).await? {
            Some(thread) => thread,
            None => self.make_thread(codex).await?,
        };
        let (revisions, tally) = Revisions::read::<Tally>(TOKENS, &Attachments::of(codex, &thread).await?);
        let now = SystemTime::now();
        if tally.since >= self.add(now, 0).since {
            self.add(now, tally.used);
        }
        self.is_read.store(true, Ordering::Release);
        Ok(stored.insert(Stored { thread, revisions, tally }))
    }

    async fn make_thread(&self, codex: &Connection) -> Result<String, RpcError> {
        let Loaded { thread, .. } = codex.request("thread/start", json!({ "cwd": "/" })).await?;
        codex::call(codex, &thread.id, "thread/name/set", json!({ "name": "cellhost token budget" })).await?;
        attachments::attach(codex, &thread.id, ACCOUNT, &self.key, json!({})).await?;
        codex::call(codex, &thread.id, "thread/unsubscribe", json!({})).await?;
        Ok(thread.id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_budget_renews_when_its_period_ends() {
        let at = |seconds| UNIX_EPOCH + Duration::from_secs(seconds);
        let account = Account::new("", Budget { tokens: 100, period: Duration::from_secs(60) });
        account.spend(at(601), 99);
        assert!(account.check(at(602)).is_ok());
        account.spend(at(630), 1);
        assert!(matches!(account.check(at(659)), Err(AgentError::BudgetSpent { renews, .. }) if renews == at(660)));
        assert!(account.check(at(599)).is_err(), "a clock that is set back renews nothing");
        assert!(account.check(at(660)).is_ok());
    }
}
