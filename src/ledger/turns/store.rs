//! One host's access to the conversations in a ledger.

use std::{sync::Arc, time::Duration};

use tokio::{sync::watch, time::Instant};
use uuid::Uuid;

use crate::{
    ledger::{
        Ledger, Result, millis,
        signals::{Signal, Signals},
    },
    plumbing::digest::digest,
};

pub struct TurnStore {
    pub ledger: Arc<Ledger>,
    /// New for each process.
    pub host: String,
    pub(super) home: String,
    pub(super) retention: Option<Duration>,
    pub(super) signals: Signals,
    pub(super) term: watch::Sender<Term>,
}

/// A time in which this host has held its lease without a break.
#[derive(Clone, Copy)]
pub(super) struct Term {
    pub number: u64,
    pub began: Instant,
    pub ends: Instant,
}

impl TurnStore {
    /// `home` is the path of Codex's home, and `retention` says how long this host keeps an unused conversation.
    pub async fn open(ledger: Arc<Ledger>, home: &str, retention: Option<Duration>) -> Result<Arc<Self>> {
        ledger.database.identity().await?;
        if ledger.is_by_folder() {
            ledger.scope.get_or_init(|| hex::encode(&digest(&[home])[..8]));
        }
        let term = watch::Sender::new(Term { number: 0, began: Instant::now(), ends: Instant::now() });
        let (host, home) = (Uuid::new_v4().to_string(), home.into());
        Ok(Arc::new(Self { ledger, host, home, retention, signals: Signals::default(), term }))
    }

    /// Whether the ledger is on a server, and not a file of this machine.
    pub fn is_remote(&self) -> bool {
        self.ledger.database.postgres().is_some()
    }

    /// A turn's serial is signalled at each save, and a conversation's id at the end of each of its turns.
    pub fn subscribe(&self, topic: &str) -> Signal {
        self.signals.subscribe(topic)
    }

    /// Passes on the signals of other hosts, for ever.
    pub async fn relay_signals(&self) {
        self.signals.relay(&self.ledger.database, self.ledger.options.lease).await;
    }

    pub(super) fn scoped(&self, id: impl std::fmt::Display) -> String {
        self.ledger.scoped(id)
    }

    pub(super) fn expiry(&self, updated_ms: i64) -> Option<i64> {
        self.retention.map(|retention| updated_ms + millis(retention))
    }
}
