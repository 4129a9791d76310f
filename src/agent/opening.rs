//! Gets a host ready for turns: it opens the ledger, imports what an earlier release left, and takes its lease.

use std::{sync::Arc, time::Duration};

use tracing::{info, warn};

use super::{
    cell_owners::CellOwners,
    conversation::Conversation,
    error::AgentError,
    policy::AgentConfig,
    shared::{Agent, Hooks},
    upkeep,
};
use crate::{
    admission::{Caller, Refusal},
    app_server::CodexLink,
    host::Host,
    ledger::{Ledger, LedgerOptions, Location, turns::TurnStore},
};

const RETRY_PAUSE: Duration = Duration::from_secs(1);
const IMPORT_PAUSE: Duration = Duration::from_secs(30);
/// A host without a ledger keeps its finished turns in memory, within these bounds.
const MEMORY_RETENTION: Duration = Duration::from_secs(10 * 60);
const MEMORY_BYTES: usize = 256 * cellhost_frames::MIB;

impl Agent {
    pub fn start(
        link: CodexLink,
        host: Arc<Host>,
        cell_owners: Arc<CellOwners>,
        hooks: Hooks,
        config: AgentConfig,
    ) -> Arc<Self> {
        let agent = Arc::new(Self::new(link, host, cell_owners, hooks, config));
        let opening = agent.clone();
        // Even a host that gets no request must delete its files, and end the turns of hosts that are lost.
        tokio::spawn(async move {
            while let Err(error) = opening.store().await {
                let pause = if matches!(error, AgentError::NotImported) { IMPORT_PAUSE } else { RETRY_PAUSE };
                tokio::time::sleep(pause).await;
            }
        });
        agent
    }

    pub(super) async fn conversation(
        self: &Arc<Self>,
        caller: &Caller,
        name: &str,
    ) -> Result<Conversation, AgentError> {
        let store = self.store().await?.clone();
        let must_last = !name.is_empty() || self.config.policies.of(caller).budget.is_some();
        if must_last && !Arc::ptr_eq(&store.ledger, &self.host.ledger) {
            let cause = Refusal::NoLedger("its file cannot be opened".into());
            return Err(self.host.ledger.why_there_is_none().unwrap_or(cause).into());
        }
        Ok(Conversation { agent: self.clone(), key: store.key(caller, name), store, caller: caller.clone() })
    }

    pub(super) async fn store(self: &Arc<Self>) -> Result<&Arc<TurnStore>, AgentError> {
        self.store.get_or_try_init(|| Box::pin(self.open())).await
    }

    async fn open(self: &Arc<Self>) -> Result<Arc<TurnStore>, AgentError> {
        let (disk, retention) = (self.disk()?, self.config.retention);
        let home = disk.codex.home().map(|home| home.folder().to_string_lossy().into_owned()).unwrap_or_default();
        let store = match TurnStore::open(self.host.ledger.clone(), &home, retention).await {
            Err(refusal @ Refusal::NoLedger(_)) => {
                info!("turns cannot have a conversation or a budget: {refusal}");
                let lease = self.host.ledger.options.lease;
                let options = LedgerOptions {
                    location: Location::Memory,
                    run_retention: MEMORY_RETENTION,
                    bytes: MEMORY_BYTES,
                    lease,
                    ..Default::default()
                };
                let ledger = Ledger::new(options, self.host.closing.clone()).map_err(|_| refusal)?;
                TurnStore::open(ledger, &home, retention).await?
            }
            opened => {
                let store = opened?;
                (self.hooks.import)(store.clone(), disk).await.map_err(|error| {
                    warn!(
                        "turns must wait, because the conversations of an earlier release cannot be imported: {error:#}"
                    );
                    AgentError::NotImported
                })?;
                store
            }
        };
        store.renew_lease().await?;
        tokio::spawn(upkeep::run(self.clone(), store.clone()));
        Ok(store)
    }
}
