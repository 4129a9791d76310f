//! Wakes whoever waits for a change in the ledger, on this host or another.
//!
//! A signal carries no data, and may come without a cause. PostgreSQL passes it on with `NOTIFY`. SQLite and a pooler
//! cannot, so there a host polls while somebody waits.

use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use sqlx::postgres::PgListener;
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};
use tracing::{debug, info};
use uuid::Uuid;

use super::{
    database::Database,
    sql::{Transaction, values},
};

const CHANNEL: &str = "cellhost";
const FILE_POLL: Duration = Duration::from_millis(20);
const POOLER_POLL: Duration = Duration::from_millis(50);
/// While nobody is in a hurry, or `NOTIFY` works.
const SLOW_POLL: Duration = Duration::from_secs(2);
/// Each host notifies when it renews its lease, so a listener that hears nothing for a lease is broken.
const SHORTEST_SILENCE: Duration = Duration::from_secs(5);
/// Behind a pooler, each attempt to listen costs it a connection.
const POOLER_RETRY: Duration = Duration::from_secs(10 * 60);

#[derive(Default)]
pub(super) struct Signals {
    topics: Mutex<HashMap<String, watch::Sender<()>>>,
    /// Each subscriber that is in a hurry has a clone.
    hurry: Arc<()>,
    hurry_began: Notify,
}

pub struct Signal {
    changes: watch::Receiver<()>,
    hurry: Option<Arc<()>>,
}

impl Signal {
    /// Returns at once if the topic has been signalled since the last call. It is safe to cancel.
    pub async fn next(&mut self) {
        // A topic's sender stays for as long as it has a receiver.
        _ = self.changes.changed().await;
    }

    /// For a subscriber that waits all the time, and so must not keep the host polling fast.
    pub(super) fn without_hurry(mut self) -> Self {
        self.hurry.take();
        self
    }
}

impl Signals {
    pub fn subscribe(&self, topic: &str) -> Signal {
        let mut topics = self.topics.lock();
        if topics.len() == topics.capacity() {
            topics.retain(|_, sender| sender.receiver_count() > 0);
        }
        let changes = topics.entry(topic.into()).or_default().subscribe();
        let signal = Signal { changes, hurry: Some(self.hurry.clone()) };
        self.hurry_began.notify_waiters();
        signal
    }

    /// Commits, and signals the topics.
    pub async fn commit<T>(&self, mut transaction: Transaction, topics: &[&str], result: T) -> sqlx::Result<T> {
        let topics = topics.join(" ");
        if transaction.is_postgres() {
            transaction.execute("SELECT pg_notify($1, $2)", values![CHANNEL, &topics]).await?;
        }
        transaction.finish(()).await?;
        self.raise(&topics);
        Ok(result)
    }

    fn raise(&self, topics: &str) {
        let known = self.topics.lock();
        topics.split(' ').filter_map(|topic| known.get(topic)).for_each(|sender| sender.send_replace(()));
    }

    fn raise_all(&self) {
        self.topics.lock().values().for_each(|sender| sender.send_replace(()));
    }

    /// Passes on the signals of other hosts, for ever.
    pub async fn relay(&self, database: &Database, lease: Duration) {
        if database.is_file() {
            self.poll_file(database).await;
        } else if database.postgres().is_some() {
            tokio::join!(self.poll_postgres(database), self.keep_listening(database, lease.max(SHORTEST_SILENCE)));
        }
    }

    async fn poll_file(&self, database: &Database) {
        // The number changes only when another connection commits.
        let read = |mut connection: Transaction| async move {
            connection.fetch_one("PRAGMA data_version", &[]).await?.number("data_version")
        };
        let mut known = None;
        loop {
            let version = database.read(read).await.ok();
            if std::mem::replace(&mut known, version) != version {
                self.raise_all();
            }
            self.pause(FILE_POLL).await;
        }
    }

    async fn poll_postgres(&self, database: &Database) {
        loop {
            self.pause(if database.is_direct.load(Relaxed) { SLOW_POLL } else { POOLER_POLL }).await;
            self.raise_all();
        }
    }

    async fn pause(&self, in_a_hurry: Duration) {
        let hurry_began = self.hurry_began.notified();
        if Arc::strong_count(&self.hurry) > 1 || timeout(SLOW_POLL, hurry_began).await.is_ok() {
            sleep(in_a_hurry).await;
        }
    }

    async fn keep_listening(&self, database: &Database, silence: Duration) {
        loop {
            let ended = self.listen(database, silence).await;
            let has_heard = database.is_direct.swap(false, Relaxed);
            let pause = match ended {
                Ok(()) if !has_heard => {
                    info!("PostgreSQL's notifications do not arrive, as behind a pooler, so this host polls");
                    POOLER_RETRY
                }
                Ok(()) => POOLER_POLL,
                Err(error) => {
                    debug!("cannot listen to PostgreSQL: {error}");
                    SLOW_POLL
                }
            };
            sleep(pause).await;
        }
    }

    /// Returns when the connection has broken or fallen silent.
    async fn listen(&self, database: &Database, silence: Duration) -> sqlx::Result<()> {
        let pool = database.postgres().ok_or(sqlx::Error::PoolClosed)?;
        let mut listener = PgListener::connect_with(&pool).await?;
        listener.eager_reconnect(false);
        timeout(silence, listener.listen(CHANNEL)).await.map_err(std::io::Error::from)??;
        // A pooler can pass a notification on only during a statement, so it cannot pass this one on.
        let probe = &[&*Uuid::new_v4().to_string()];
        database.write(|transaction| self.commit(transaction, probe, ())).await.map_err(|_| sqlx::Error::PoolClosed)?;
        while let Ok(heard) = timeout(silence, listener.try_recv()).await {
            let notification = heard?.ok_or(sqlx::Error::PoolClosed)?;
            if notification.payload() == probe[0] {
                database.is_direct.store(true, Relaxed);
                self.raise_all();
            }
            self.raise(notification.payload());
        }
        Ok(())
    }
}
