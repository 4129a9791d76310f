//! A running cell and its one observer.

use std::{fmt, sync::Arc};

use tokio_util::sync::CancellationToken;

use super::{
    Error, Observation, Outcome, State,
    connection::{Connection, Reply, terminate},
    pb::{self, session_request::Request},
};

/// A cell that the host has accepted. Dropping it before its final outcome terminates it.
#[must_use = "dropping a cell terminates it"]
pub struct Cell {
    connection: Arc<Connection>,
    id: String,
    observation: Observation,
    /// The observation that has been sent to the host and not answered yet. It is kept when `wait` is cancelled, so
    /// that no output is lost.
    pending: Option<Reply<Outcome>>,
    /// An outcome that has arrived and has not been returned yet.
    arrived: Option<Outcome>,
    closed: bool,
    retired: CancellationToken,
}

/// A cell that has become a continuation.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Suspended {
    /// For [`Resume::new`](super::Resume::new), in any session or as a run.
    pub continuation: Vec<u8>,
    /// The calls that are still open.
    pub calls: Vec<super::PendingCall>,
    /// The output that has not been returned yet.
    pub content: Vec<super::Content>,
}

impl Cell {
    pub(super) fn new(
        connection: Arc<Connection>,
        id: String,
        observation: Observation,
        first_outcome: Reply<Outcome>,
        retired: CancellationToken,
    ) -> Self {
        Self { connection, id, observation, pending: Some(first_outcome), arrived: None, closed: false, retired }
    }

    /// The host's short id for the cell.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Changes how the cell is observed, from the next observation that begins.
    pub fn set_observation(&mut self, observation: Observation) {
        self.observation = observation;
    }

    /// Waits for the cell's next outcome. A final outcome is returned only after the cell's notifications have been
    /// handled.
    ///
    /// This is cancel-safe: the next call continues the same observation.
    pub async fn wait(&mut self) -> Result<Outcome, Error> {
        if self.pending.is_none() && self.arrived.is_none() {
            let Observation { yield_time_ms, max_output_tokens, .. } = self.observation;
            let yield_when = self.observation.yield_when();
            let wait = pb::WaitRequest { cell_id: self.id.clone(), yield_time_ms, max_output_tokens, yield_when };
            self.pending = Some(self.connection.reserve(Request::Wait(wait)).await?.observe());
        }
        if let Some(pending) = &mut self.pending {
            let outcome = self.connection.receive(pending).await;
            self.pending = None;
            self.closed |= self.arrived.insert(outcome?).state.is_final();
        }
        if self.closed {
            self.retired.cancelled().await;
        }
        self.arrived.take().ok_or_else(|| Error::Protocol("an observation ended without an outcome".into()))
    }

    /// Waits for the cell's end, and returns its final outcome with all the output not yet returned.
    pub async fn finish(mut self) -> Result<Outcome, Error> {
        let mut earlier = Vec::new();
        loop {
            let outcome = self.wait().await?.after(earlier);
            if outcome.state.is_final() {
                return Ok(outcome);
            }
            earlier = outcome.content;
            // Turn off early outcomes, because a pending cell would answer each new observation at once.
            self.observation = self.observation.without_early_ends();
        }
    }

    /// Lets the host make a call that a pending outcome lists as needing an approval, or declines it.
    pub async fn decide(&self, invocation_id: impl Into<String>, decision: super::Decision) -> Result<(), Error> {
        self.connection
            .reserve(Request::ToolResult(decision.answer(invocation_id.into())))
            .await
            .map(|turn| turn.send(None))
    }

    /// Turns a suspendable cell into a continuation, once the calls that the host is making for it have ended. After
    /// an error, the cell goes on.
    pub async fn suspend(&mut self) -> Result<Suspended, Error> {
        let request =
            pb::SuspendRequest { cell_id: self.id.clone(), max_output_tokens: self.observation.max_output_tokens };
        let (replier, mut reply) = tokio::sync::oneshot::channel();
        self.connection
            .reserve(Request::Suspend(request))
            .await?
            .send(Some(super::connection::Waiter::Suspension(replier)));
        let pb::CellSuspended { continuation, outcome } = self.connection.receive(&mut reply).await?;
        self.closed = true;
        let mut outcome = outcome.unwrap_or_default();
        let calls = std::mem::take(&mut outcome.pending_calls).into_iter().map(super::PendingCall::from_wire).collect();
        let mut content = match self.pending.take() {
            Some(mut pending) => self.connection.receive(&mut pending).await?.content,
            None => Vec::new(),
        };
        content.extend(Outcome::from_wire(outcome).into_iter().flat_map(|outcome| outcome.content));
        Ok(Suspended { continuation, calls, content })
    }

    /// Stops the cell and returns the output not yet returned, or its result if it had finished.
    pub async fn terminate(mut self) -> Result<Outcome, Error> {
        let request = terminate(self.id.clone(), self.observation.max_output_tokens);
        let mut reply = self.connection.reserve(request).await?.observe();
        self.closed = true;
        let last = self.connection.receive(&mut reply).await?;
        self.retired.cancelled().await;
        let unreturned = match &mut self.pending {
            Some(pending) => Some(self.connection.receive(pending).await?),
            None => self.arrived.take(),
        };
        Ok(match unreturned {
            // A terminated observation carries the same output as the reply to `terminate`, so use only that reply.
            None | Some(Outcome { state: State::Terminated, .. }) => last,
            Some(earlier) if earlier.state.is_final() => earlier,
            Some(earlier) => last.after(earlier.content),
        })
    }
}

impl Drop for Cell {
    fn drop(&mut self) {
        if !self.closed {
            self.connection.send_detached(terminate(self.id.clone(), Some(0)));
        }
    }
}

impl fmt::Debug for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cell").field("id", &self.id).finish_non_exhaustive()
    }
}
