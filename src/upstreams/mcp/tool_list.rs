//! A server's tools as one caller has them, and when they must be listed again.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{sync::watch, time::timeout};

use super::{connection::Connection, listing::Listing};
use crate::{
    plumbing::clock::sleep_until,
    upstreams::{
        upstream::{Listed, Unavailable},
        view::View,
    },
};

/// The least time between two listings that no change has asked for, and the time after one that failed.
const SHORTEST_LIFETIME: Duration = Duration::from_secs(1);
const LIFETIME_AFTER_FAILURE: Duration = Duration::from_secs(10);
/// How long the list from a closed connection is offered, unless the server has given it a shorter life.
const LONGEST_LIFETIME: Duration = Duration::from_secs(60 * 60);
const RELISTING_WAIT: Duration = Duration::from_millis(500);

pub struct ToolList {
    pub listed: watch::Sender<Arc<Listed>>,
    freshness: watch::Sender<Freshness>,
}

#[derive(Clone, Copy, Default)]
pub struct Freshness {
    /// How many of the connection's changes the list has taken in.
    changes: u64,
    fetched: Option<Instant>,
    expires: Option<Instant>,
    /// The server allows no caching, so the list is fetched again when it is used and not by the clock.
    expires_at_once: bool,
}

impl ToolList {
    pub fn new(view: &View) -> Self {
        let listed = match view.missing_credential() {
            Some(name) => Listed::default().after_failure(&view.server, &Unavailable::for_want_of(name)),
            None => Listed::starting(&view.server),
        };
        Self { listed: watch::Sender::new(Arc::new(listed)), freshness: watch::Sender::default() }
    }

    pub fn freshness(&self) -> Freshness {
        *self.freshness.borrow()
    }

    /// `warn` is told what was odd about the list.
    pub async fn fetch(&self, connection: &Connection, view: &View, warn: impl Fn(String)) -> Result<(), Unavailable> {
        let changes = *connection.link.exchange.changes.borrow();
        let listing = Listing::fetch(connection).await;
        let lifetime = listing.as_ref().map_or(Some(LIFETIME_AFTER_FAILURE), |listing| listing.lifetime);
        let listed = listing.map(|Listing { mut tools, oddities, .. }| {
            // Of two tools with one script name, the first gets it. A new order must not hand the name to the other.
            let earlier = self.listed.borrow().all.clone();
            let places: HashMap<_, _> = earlier.iter().map(|listed| &listed.tool.name).zip(0..).collect();
            tools.sort_by_cached_key(|listed| places.get(&listed.tool.name).copied().unwrap_or(usize::MAX));
            oddities.into_iter().for_each(warn);
            view.narrow(tools.into(), connection.instructions.clone()).publish(&self.listed);
        });
        self.freshness.send_replace(Freshness {
            changes,
            fetched: Some(Instant::now()),
            expires: lifetime.and_then(|lifetime| Instant::now().checked_add(lifetime.max(SHORTEST_LIFETIME))),
            expires_at_once: lifetime.is_some_and(|lifetime| lifetime.is_zero()),
        });
        listed
    }

    pub fn note_failure(&self, server: &str, failure: &Unavailable) {
        let listed = self.listed.borrow().after_failure(server, failure);
        listed.publish(&self.listed);
    }

    /// The list is about to be used. One that may not be cached is fetched again in the background.
    pub fn note_use(&self, connection: &Connection) {
        self.freshness.send_if_modified(|list| {
            let is_due = list.expires_at_once && list.expires.take_if(|expires| *expires <= Instant::now()).is_some();
            if is_due {
                connection.link.exchange.note_change();
            }
            is_due
        });
    }

    /// Waits a moment for the changes that the server has announced to show in the list.
    pub async fn catch_up(&self, connection: &Connection) {
        let announced = *connection.link.exchange.changes.borrow();
        if self.freshness().changes < announced {
            let mut freshness = self.freshness.subscribe();
            _ = timeout(RELISTING_WAIT, async { freshness.wait_for(|list| list.changes >= announced).await.is_ok() })
                .await;
        }
    }
}

impl Freshness {
    /// Whether the list may still be offered, if its connection has been closed.
    pub fn holds_without_connection(self) -> bool {
        let has_expired = !self.expires_at_once && self.expires.is_some_and(|expires| expires <= Instant::now());
        !has_expired && self.fetched.is_some_and(|fetched| fetched.elapsed() < LONGEST_LIFETIME)
    }

    /// Waits until the list has changed or expired. `None` if the connection has ended.
    pub async fn end(self, changes: &mut watch::Receiver<u64>) -> Option<()> {
        tokio::select! {
            is_open = async { changes.wait_for(|count| *count > self.changes).await.is_ok() } => is_open.then_some(()),
            () = sleep_until(self.expires.filter(|_| !self.expires_at_once)) => Some(()),
        }
    }
}
