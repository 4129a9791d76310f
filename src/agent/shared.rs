//! What all the turns of one host share.

use std::{sync::Arc, time::Duration};

use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::{
    cell_owners::CellOwners,
    error::AgentError,
    live::{LiveTurn, LiveTurns},
    policy::AgentConfig,
    thread::Seats,
    workspace,
};
use crate::{
    admission::{Caller, Quota, Refusal, Slot},
    app_server::{CodexLink, Connection},
    host::Host,
    ledger::turns::{Notice, TurnStore},
    rollout::Disk,
};

const STOPPING_TIME: Duration = Duration::from_secs(1);

/// What the agent needs of the rest of the server.
pub struct Hooks {
    /// Gives `None` for a caller that is no longer allowed.
    pub find_caller: Box<FindCaller>,
    /// Must have succeeded before the first turn.
    pub import: Box<dyn Fn(Arc<TurnStore>, Disk) -> Importing + Send + Sync>,
}

type FindCaller = dyn Fn(&str) -> Option<Caller> + Send + Sync;
type Importing = futures_util::future::BoxFuture<'static, anyhow::Result<()>>;

pub struct Agent {
    pub link: CodexLink,
    /// Checks schemas in its sandbox, and has the upstreams, the rules and the audit log.
    pub host: Arc<Host>,
    pub config: AgentConfig,
    /// Cancelled when the agent starts to refuse new turns.
    pub draining: CancellationToken,
    /// Cancelled when running turns must be abandoned.
    pub closing: CancellationToken,
    /// Cancelled when no turn is left on this host.
    pub stopped: CancellationToken,
    pub(super) store: OnceCell<Arc<TurnStore>>,
    /// Counts the running turns, which the number of loaded conversations limits.
    pub(super) turns: Quota,
    pub(super) live: Arc<LiveTurns>,
    pub(super) seats: Arc<Seats>,
    pub(super) folder_claims: workspace::Claims,
    pub(super) cell_owners: Arc<CellOwners>,
    pub(super) hooks: Hooks,
}

impl Agent {
    pub(super) fn new(
        link: CodexLink,
        host: Arc<Host>,
        cell_owners: Arc<CellOwners>,
        hooks: Hooks,
        config: AgentConfig,
    ) -> Self {
        Self {
            link,
            host,
            draining: CancellationToken::new(),
            closing: CancellationToken::new(),
            stopped: CancellationToken::new(),
            store: OnceCell::new(),
            turns: Quota::counter(),
            live: Arc::default(),
            seats: Seats::new(config.conversations),
            folder_claims: Default::default(),
            cell_owners,
            hooks,
            config,
        }
    }

    /// Call this once no turn is left, or none can be waited for.
    pub async fn stop(&self) {
        self.stopped.cancel();
        self.link.stop().await;
        if let Some(store) = self.store.get() {
            _ = tokio::time::timeout(STOPPING_TIME, store.give_up_lease()).await;
        }
    }

    /// The running and queued turns of this host, oldest first.
    pub fn live_turns(&self) -> Vec<LiveTurn> {
        let mut turns = Vec::from_iter(self.live.all().iter().filter_map(|log| log.describe()));
        turns.sort_by_key(|turn| std::cmp::Reverse(turn.age));
        turns
    }

    /// Interrupts a turn of any caller.
    pub fn kill_turn(&self, turn: Uuid) -> Result<(), Refusal> {
        let log = self.live.with_id(turn).filter(|log| log.describe().is_some());
        log.map(|log| log.stop.cancel()).ok_or(Refusal::Unknown("turn_id"))
    }

    pub fn running_turns(&self) -> usize {
        self.turns.in_use()
    }

    /// Also counts the turns that are queued, or not yet admitted.
    pub fn unfinished_turns(&self) -> usize {
        self.live.count()
    }

    pub fn loaded_conversations(&self) -> usize {
        self.seats.in_use()
    }

    pub(super) fn connection(&self) -> Result<Arc<Connection>, AgentError> {
        self.link.connection().ok_or(AgentError::Unavailable)
    }

    pub(super) fn disk(&self) -> Result<Disk, AgentError> {
        Ok(Disk { codex: self.connection()?, is_remote: self.link.is_attached })
    }

    pub(super) fn admit_turn(&self, caller: &Caller) -> Result<Slot, Refusal> {
        if self.draining.is_cancelled() {
            return Err(Refusal::Draining);
        }
        Ok(caller.take_turn()?.and(self.turns.take()?))
    }

    /// Unloads or deletes this host's copy of a thread, if it has one.
    pub(super) async fn obey(&self, notice: &Notice) -> Result<(), AgentError> {
        if let Some(mut seat) = self.seats.take_idle(notice).await {
            seat.clear().await;
        }
        if notice.revision.is_none() { Ok(self.disk()?.delete(&notice.thread).await?) } else { Ok(()) }
    }
}
