//! Owns every open connection, so that one which no call is using can be closed to make room for another.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use cellhost_frames::Limit;
use parking_lot::Mutex;
use tracing::warn;
use uuid::Uuid;

use super::{upstream::Unavailable, view::View};
use crate::plumbing::last_warning::LastWarning;

/// How long a new connection waits while all the others are busy, and how often it looks again.
const ROOM_WAIT: Duration = Duration::from_secs(5);
const ROOM_POLL: Duration = Duration::from_millis(20);
const WARNING_PERIOD: Duration = Duration::from_secs(10 * 60);
/// A connection stays open this long, so that whoever asked for it can begin to use it.
const SHORTEST_LIFE: Duration = Duration::from_millis(100);

pub struct Connections {
    most: usize,
    open: Mutex<HashMap<Uuid, Open>>,
    last_warning: LastWarning,
}

struct Open {
    /// The named caller, if it has brought the connection's credentials.
    credentials_of: Option<String>,
    /// With the time at which it was ready. `None` until then.
    connection: Option<(Arc<dyn Send + Sync>, Instant)>,
    last_used: Instant,
    /// Its server may remember something of an earlier call, which a new connection would lose.
    may_hold_state: bool,
}

/// Room for one connection. Dropping it closes the connection, once no call is using it.
pub struct Reservation {
    id: Uuid,
    all: Arc<Connections>,
}

/// A connection that may have been closed since it was last used.
pub struct Pooled<T> {
    reservation: Reservation,
    connection: Weak<T>,
}

impl Connections {
    pub fn new(most: usize) -> Arc<Self> {
        Arc::new(Self { most, open: Mutex::default(), last_warning: LastWarning::default() })
    }

    /// `began` is when the wait for the connection began.
    pub async fn reserve(self: &Arc<Self>, view: &View, began: Instant) -> Result<Reservation, Unavailable> {
        loop {
            match self.try_reserve(view.caller_with_credentials(), began.elapsed() < ROOM_WAIT / 2) {
                Ok(id) => return Ok(Reservation { id, all: self.clone() }),
                Err(limit) if began.elapsed() >= ROOM_WAIT => return Err(Unavailable::at_limit(limit)),
                Err(_) => tokio::time::sleep(ROOM_POLL).await,
            }
        }
    }

    /// Closes the connections that have had no call for this long, unless their servers may hold state.
    pub fn close_unused(&self, time: Duration) {
        self.open.lock().retain(|_, open| open.may_hold_state || !open.is_idle() || open.last_used.elapsed() < time);
    }

    fn try_reserve(&self, caller: Option<&str>, is_patient: bool) -> Result<Uuid, Limit> {
        let mut table = self.open.lock();
        // A caller can make up any number of credentials, and must not take every connection with them.
        let is_own = |open: &Open| caller.is_some() && open.credentials_of.as_deref() == caller;
        let share = self.most.div_ceil(2);
        if table.values().filter(|open| is_own(open)).count() >= share
            && !self.close_one(&mut table, is_own, is_patient)
        {
            return Err(Limit::CallerConnections(share));
        }
        if table.len() >= self.most && !self.close_one(&mut table, |_| true, is_patient) {
            return Err(Limit::McpConnections(self.most));
        }
        let id = Uuid::new_v4();
        let credentials_of = caller.map(String::from);
        table.insert(id, Open { credentials_of, connection: None, last_used: Instant::now(), may_hold_state: false });
        Ok(id)
    }

    /// Closes the idle connection whose loss costs least, and says whether it has. If `is_patient`, no state is given up
    /// while a connection without any may soon be idle.
    fn close_one(&self, table: &mut HashMap<Uuid, Open>, among: impl Fn(&Open) -> bool, is_patient: bool) -> bool {
        let spares_state = is_patient && table.values().any(|open| among(open) && !open.may_hold_state);
        let idle =
            table.iter().filter(|(_, open)| among(open) && open.is_idle() && !(spares_state && open.may_hold_state));
        let cheapest = idle.min_by_key(|(_, open)| (open.may_hold_state, open.last_used)).map(|(id, _)| *id);
        let Some(closed) = cheapest.and_then(|id| table.remove(&id)) else { return false };
        if closed.may_hold_state && self.last_warning.is_due("closing", WARNING_PERIOD) {
            let limit = Limit::McpConnections(self.most);
            warn!(
                "idle MCP connections are being closed, with their servers' state, to keep within {limit}; \
                 raise --max-mcp-connections"
            );
        }
        true
    }
}

impl Open {
    fn is_idle(&self) -> bool {
        let Some((connection, ready)) = &self.connection else { return false };
        Arc::strong_count(connection) == 1 && ready.elapsed() >= SHORTEST_LIFE
    }
}

impl Reservation {
    pub fn fill<T: Send + Sync + 'static>(self, connection: &Arc<T>) -> Pooled<T> {
        if let Some(open) = self.all.open.lock().get_mut(&self.id) {
            open.connection = Some((connection.clone(), Instant::now()));
            open.last_used = Instant::now();
        }
        Pooled { reservation: self, connection: Arc::downgrade(connection) }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.all.open.lock().remove(&self.id);
    }
}

impl<T> Pooled<T> {
    /// The connection stays open while this is held. `None` if it has been closed.
    pub fn get(&self) -> Option<Arc<T>> {
        self.connection.upgrade()
    }

    pub fn note_call(&self, may_leave_state: bool) {
        if let Some(open) = self.reservation.all.open.lock().get_mut(&self.reservation.id) {
            open.last_used = Instant::now();
            open.may_hold_state |= may_leave_state;
        }
    }
}
