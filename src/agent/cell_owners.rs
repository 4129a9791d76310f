//! Finds out whose cell Codex is asking to run.
//!
//! Codex's requests to a code-mode host name neither the thread nor the turn, but they repeat the trace id that came
//! with `turn/start`. So each conversation gets a random trace id, which only Codex learns, as its ticket.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use cellhost_frames::text::abridge;
use parking_lot::Mutex;
use tokio::sync::watch;
use uuid::Uuid;

use super::{events::Event, live::TurnLog, script_tools::ScriptTools};
use crate::{admission::Caller, calls::Call, ledger::SessionKey, telemetry::Parent};

/// An event must stay well below the 4 MiB that gRPC clients accept by default.
const SHOWN_BYTES: usize = 256 << 10;

#[derive(Default)]
pub struct CellOwners {
    by_ticket: Mutex<HashMap<Uuid, Arc<CellOwner>>>,
    /// Changes when a session opens without a ticket, as one does that Codex opens ahead of its first cell.
    pub sessions_without_ticket: watch::Sender<()>,
}

/// The conversation for which a cell runs.
pub struct CellOwner {
    /// Pays for the cells.
    pub caller: Caller,
    /// Holds the conversation's store. A turn without a conversation has none.
    pub session: Option<Arc<SessionKey>>,
    turn: Mutex<Option<(Arc<TurnLog>, Parent)>>,
    /// Those of the latest turn.
    pub tools: Mutex<ScriptTools>,
    /// How many approvals the turn waits for. The timers of its scripts stand still meanwhile.
    pub approvals: watch::Sender<usize>,
    has_cells_here: AtomicBool,
    /// Codex has brought this ticket with a script, so its cells have the schemas of the turn's tools.
    checks_inputs: AtomicBool,
    is_unloaded: AtomicBool,
    /// This host has started Codex, and keeps the history in the ledger.
    is_own_codex: bool,
}

/// Keeps an owner findable.
pub(super) struct Ticket {
    id: Uuid,
    pub owner: Arc<CellOwner>,
    cell_owners: Arc<CellOwners>,
}

impl CellOwners {
    pub(super) fn enrol(
        self: &Arc<Self>,
        caller: &Caller,
        session: Option<Arc<SessionKey>>,
        is_own_codex: bool,
    ) -> Ticket {
        let owner = Arc::new(CellOwner {
            caller: caller.in_turns(),
            session,
            turn: Mutex::default(),
            tools: Mutex::default(),
            approvals: watch::Sender::default(),
            checks_inputs: AtomicBool::default(),
            is_unloaded: AtomicBool::default(),
            has_cells_here: is_own_codex.into(),
            is_own_codex,
        });
        let id = Uuid::new_v4();
        self.by_ticket.lock().insert(id, owner.clone());
        Ticket { id, owner, cell_owners: self.clone() }
    }

    pub fn find(&self, traceparent: &str) -> Option<Arc<CellOwner>> {
        self.by_ticket.lock().get(&traceparent.split('-').nth(1)?.parse().ok()?).cloned()
    }
}

impl Ticket {
    pub fn traceparent(&self) -> String {
        format!("00-{}-{:016x}-01", self.id.simple(), Uuid::new_v4().as_u64_pair().1)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.cell_owners.by_ticket.lock().remove(&self.id);
        self.owner.is_unloaded.store(true, Relaxed);
    }
}

/// Stands for one approval that a turn waits for.
pub(super) struct TimerHold<'a>(&'a CellOwner);

impl Drop for TimerHold<'_> {
    fn drop(&mut self) {
        self.0.approvals.send_modify(|count| *count -= 1);
    }
}

impl CellOwner {
    pub(super) fn begin_turn(&self, log: Arc<TurnLog>, span: Parent, tools: ScriptTools) {
        (*self.turn.lock(), *self.tools.lock()) = (Some((log, span)), tools);
    }

    pub(super) fn end_turn(&self) {
        *self.turn.lock() = None;
    }

    pub(super) fn hold_timers(&self) -> TimerHold<'_> {
        self.approvals.send_modify(|count| *count += 1);
        TimerHold(self)
    }

    pub(super) fn checks_inputs(&self) -> bool {
        self.checks_inputs.load(Relaxed)
    }

    pub fn is_unloaded(&self) -> bool {
        self.is_unloaded.load(Relaxed)
    }

    /// The span of the running turn.
    pub fn span(&self) -> Parent {
        self.turn.lock().as_ref().map(|(_, span)| span.clone()).unwrap_or_default()
    }

    /// Whether Codex is known to run the conversation's cells on this host.
    pub fn has_cells_here(&self) -> bool {
        self.has_cells_here.load(Relaxed)
    }

    pub fn note_script(&self, id: &str, source: &str) {
        self.has_cells_here.store(true, Relaxed);
        self.checks_inputs.store(true, Relaxed);
        self.note(Event::Script { id: id.into(), source: shown(source.into()) });
    }

    /// An attached Codex goes on when this host is lost, so its history would have the call a second time.
    pub fn note_call(&self, call: &Call) {
        if !self.is_own_codex || call.marks.read_only {
            return;
        }
        let name = (call.tool.namespace.clone().unwrap_or_default(), call.tool.name.clone());
        if !self.tools.lock().may_write(&name) {
            return;
        }
        if let Some(((log, _), input)) = self.turn.lock().as_ref().zip(call.input()) {
            log.foresee(name, input);
        }
    }

    pub fn note_output(&self, id: &str, text: String, finished: bool, error: String) {
        self.note(Event::ScriptOutput { id: id.into(), text: shown(text), finished, error: shown(error) });
    }

    fn note(&self, event: Event) {
        if let Some((log, _)) = &*self.turn.lock() {
            log.append(event);
        }
    }
}

fn shown(text: String) -> String {
    abridge(text, SHOWN_BYTES, "…")
}
