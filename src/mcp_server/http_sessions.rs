//! One caller's MCP sessions over HTTP. A client may leave without ending its session, so the one that has been idle
//! longest makes room for a new one.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use rmcp::transport::streamable_http_server::{SessionId, SessionManager, session::local::LocalSessionManager};

use super::handler::McpClientSession;

/// How long a session that has been told to end may take to let go of its slot.
const CLOSING_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum ClientKey {
    /// Of a client with a handshake.
    Id(SessionId),
    /// The newest revision has no sessions. Requests with the same credentials and the same name in a header share one
    /// here. The empty name is for the requests that start no script.
    Named([u8; 32], String),
    /// The credentials, and the random id that `exec` has returned.
    Handle([u8; 32], String),
}

pub struct HttpSessions {
    /// Holds the sessions of clients with a handshake, and ends each when it has been idle.
    pub manager: Arc<LocalSessionManager>,
    /// Every session that counts towards the limit, also one that has no id yet or is ending.
    all: Vec<Weak<McpClientSession>>,
    by_key: HashMap<ClientKey, Entry>,
}

struct Entry {
    session: Weak<McpClientSession>,
    /// Set for a session that the manager does not hold.
    owned: Option<Arc<McpClientSession>>,
    last_request: Instant,
    /// Each stream on which the client listens holds a clone.
    listeners: Arc<()>,
}

impl Entry {
    /// The lowest is ended first. `None` while the session has work, or is gone.
    fn rank(&self) -> Option<impl Ord + Copy + use<>> {
        let idle = self.session.upgrade()?.idle()?;
        let is_present = Arc::strong_count(&self.listeners) > 1;
        // A client without a handshake does not notice that its session has been opened again.
        let has_handshake = self.owned.is_none();
        Some((idle.has_results, is_present, has_handshake, idle.since.max(self.last_request)))
    }
}

impl HttpSessions {
    pub fn new(idle: Duration) -> Self {
        let mut manager = LocalSessionManager::default();
        manager.session_config.keep_alive = Some(idle);
        Self { manager: Arc::new(manager), all: Vec::new(), by_key: HashMap::new() }
    }

    pub fn count(&mut self) -> usize {
        self.all.retain(|session| session.strong_count() > 0);
        self.by_key.retain(|_, entry| entry.session.strong_count() > 0);
        self.all.len()
    }

    pub fn add(&mut self, session: &Arc<McpClientSession>) {
        self.all.push(Arc::downgrade(session));
    }

    pub fn set_key(&mut self, key: ClientKey, session: Weak<McpClientSession>) {
        let owned = (!matches!(key, ClientKey::Id(_))).then(|| session.upgrade()).flatten();
        self.by_key.insert(key, Entry { session, owned, last_request: Instant::now(), listeners: Arc::default() });
    }

    /// Notes a request to a session, and returns the session.
    pub fn touch(&mut self, key: &ClientKey) -> Option<Arc<McpClientSession>> {
        let entry = self.by_key.get_mut(key)?;
        entry.last_request = Instant::now();
        entry.session.upgrade()
    }

    /// The session without a handshake that has issued a cell's id or a question's token, for a request with these
    /// credentials.
    pub fn issuer_of(&self, credentials: [u8; 32], id: &str) -> Option<ClientKey> {
        let is_issuer = |entry: &Entry| entry.owned.as_ref().is_some_and(|session| session.has_issued(id));
        let handles =
            self.by_key.iter().filter(|(key, _)| matches!(key, ClientKey::Handle(own, _) if *own == credentials));
        handles.filter(|(_, entry)| is_issuer(entry)).map(|(key, _)| key.clone()).next()
    }

    /// While the returned value lives, the session's client counts as present.
    pub fn listen(&self, key: &ClientKey) -> Option<Arc<()>> {
        Some(self.by_key.get(key)?.listeners.clone())
    }

    /// Returns the work of ending the session, or `None` if no session is idle.
    pub fn end_longest_idle(&mut self) -> Option<impl Future<Output = ()> + use<>> {
        let idle = self.by_key.iter().filter_map(|(key, entry)| Some((entry.rank()?, key)));
        let key = idle.min_by_key(|(rank, _)| *rank)?.1.clone();
        let closed = self.by_key.remove(&key)?.session.upgrade().map(|session| session.closed());
        let manager = self.manager.clone();
        Some(async move {
            if let ClientKey::Id(id) = key {
                // It fails only for a session that is ending already.
                _ = manager.close_session(&id).await;
            }
            if let Some(closed) = closed {
                _ = tokio::time::timeout(CLOSING_TIME, closed.cancelled()).await;
            }
        })
    }

    /// Ends the sessions without a handshake that have had no request for `idle`. Returns whether anything is in use.
    pub fn expire(&mut self, idle: Duration) -> bool {
        self.by_key.retain(|_, entry| {
            let Some(session) = &entry.owned else { return true };
            if Arc::strong_count(session) > 1 {
                entry.last_request = Instant::now();
            }
            entry.last_request.elapsed() < idle
        });
        self.count() > 0 || Arc::strong_count(&self.manager) > 1
    }
}
