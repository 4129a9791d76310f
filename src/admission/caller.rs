//! Who is calling, and how much of the host they may use.

use std::{collections::HashMap, sync::Arc};

use cellhost_frames::Limit;
use cellhost_sandbox::Allowance;
use parking_lot::Mutex;

use super::{
    quota::{Quota, Slot},
    refusal::Refusal,
};

/// A caller's share of one host. `None` leaves only the host's own limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Quotas {
    pub sessions: Option<usize>,
    pub cells: Option<usize>,
    pub memory_bytes: Option<usize>,
    pub turns: Option<usize>,
}

/// Without credentials, every caller is the default one: it has the empty name and no quotas.
#[derive(Clone, Debug, Default)]
pub struct Caller(Option<Arc<Account>>);

#[derive(Debug, Default)]
struct Account {
    name: String,
    sessions: Option<Quota>,
    cells: Option<Quota>,
    turns: Option<Quota>,
    memory: Allowance,
    is_own_codex: bool,
    /// Keeps the account whose quotas this one shares in the table of callers.
    _original: Option<Arc<Account>>,
}

impl Caller {
    /// The caller that stands for the Codex that this host started. It may start cells while the host drains, because
    /// its running turns need them.
    pub fn own_codex() -> Self {
        Self(Some(Arc::new(Account { name: "(turns)".into(), is_own_codex: true, ..Account::default() })))
    }

    /// The caller that pays for the cells of this caller's turns. It shares this caller's memory and cells. Codex keeps
    /// a session for each loaded conversation, so those do not count as the caller's sessions.
    pub fn in_turns(&self) -> Self {
        let Some(account) = &self.0 else { return Self::own_codex() };
        Self(Some(Arc::new(Account {
            name: account.name.clone(),
            cells: account.cells.clone(),
            memory: account.memory.clone(),
            is_own_codex: true,
            _original: Some(account.clone()),
            ..Account::default()
        })))
    }

    pub fn is_own_codex(&self) -> bool {
        self.0.as_ref().is_some_and(|account| account.is_own_codex)
    }

    pub fn name(&self) -> &str {
        self.0.as_ref().map_or("", |account| &account.name)
    }

    pub fn memory(&self) -> Allowance {
        self.0.as_ref().map(|account| account.memory.clone()).unwrap_or_default()
    }

    pub fn take_session(&self) -> Result<Slot, Refusal> {
        self.take(|account| &account.sessions)
    }

    pub fn take_cell(&self) -> Result<Slot, Refusal> {
        self.take(|account| &account.cells)
    }

    pub fn take_turn(&self) -> Result<Slot, Refusal> {
        self.take(|account| &account.turns)
    }

    fn take(&self, quota: impl Fn(&Account) -> &Option<Quota>) -> Result<Slot, Refusal> {
        self.0.as_deref().and_then(|account| quota(account).as_ref()).map_or(Ok(Slot::default()), Quota::take)
    }
}

/// The accounts of named callers.
pub struct Callers {
    everyones: Quotas,
    exceptions: HashMap<String, Quotas>,
    accounts: Mutex<HashMap<String, Arc<Account>>>,
}

impl Callers {
    pub fn new(everyones: Quotas, exceptions: HashMap<String, Quotas>) -> Self {
        Self { everyones, exceptions, accounts: Mutex::default() }
    }

    pub fn named(&self, name: &str) -> Caller {
        let mut accounts = self.accounts.lock();
        if let Some(account) = accounts.get(name) {
            return Caller(Some(account.clone()));
        }
        // Before the table grows, remove the accounts that no session or conversation is using.
        if accounts.len() == accounts.capacity() {
            accounts.retain(|_, account| Arc::strong_count(account) > 1 || account.memory.used() > 0);
        }
        let (own, everyones) = (self.exceptions.get(name).copied().unwrap_or_default(), self.everyones);
        let quota = |what, own: Option<usize>, everyones| own.or(everyones).map(|size| Quota::new(what, size));
        let account = Account {
            name: name.into(),
            sessions: quota(Limit::CallerSessions, own.sessions, everyones.sessions),
            cells: quota(Limit::CallerCells, own.cells, everyones.cells),
            turns: quota(Limit::CallerTurns, own.turns, everyones.turns),
            memory: own.memory_bytes.or(everyones.memory_bytes).map(Allowance::new).unwrap_or_default(),
            ..Account::default()
        };
        Caller(Some(accounts.entry(name.into()).or_insert(Arc::new(account)).clone()))
    }
}
