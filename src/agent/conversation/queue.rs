//! The turns that wait for a conversation's running turn to end.

use std::sync::Arc;

use cellhost_frames::Limit;
use cellhost_sandbox::Held;
use futures_util::future::select_all;
use uuid::Uuid;

use super::{record, start::Started, task::ConversationTask};
use crate::{
    admission::Refusal,
    agent::{
        error::{AgentError, TurnError},
        events::{Event, Status, TurnResult},
        request::TurnRequest,
        turn_log::TurnLog,
    },
    plumbing::heavy,
};

const QUEUED_TURNS: usize = 32;

pub struct Queued {
    pub log: Arc<TurnLog>,
    request: Held<Arc<TurnRequest>>,
}

/// Waits until one of the turns is interrupted, and returns its place. `None` if there are none.
pub async fn interrupted(queue: impl Iterator<Item = &Queued>) -> Option<usize> {
    let stops: Vec<_> = queue.map(|queued| Box::pin(queued.log.stop.cancelled())).collect();
    if stops.is_empty() { None } else { Some(select_all(stops).await.1) }
}

impl ConversationTask {
    /// A turn that already has a log has waited before, and goes back to the front.
    pub(super) fn enqueue(
        &mut self,
        id: Uuid,
        request: &Arc<TurnRequest>,
        log: Option<&Arc<TurnLog>>,
    ) -> Result<Started, AgentError> {
        let held = self.caller.memory().hold(request.clone(), request.input.bytes());
        if let Some(log) = log {
            self.queue.push_front(Queued { log: log.clone(), request: held });
            return Ok(Started::Turn(log.read_after(0)));
        }
        if self.queue.len() >= QUEUED_TURNS {
            return Err(Refusal::Exhausted(Limit::QueuedTurns(QUEUED_TURNS)).into());
        }
        self.agent.host.admit_work(&self.caller)?;
        let log = TurnLog::new(id, &self.caller, self.key.clone(), true);
        self.agent.logs.insert(id, log.clone());
        self.queue.push_back(Queued { log: log.clone(), request: held });
        Ok(Started::Turn(log.hold(request.detach)))
    }

    /// Starts or ends the first turn of the queue. Returns false if there is none.
    pub(super) async fn start_queued(&mut self) -> bool {
        let Some(Queued { log, request }) = self.queue.pop_front() else { return false };
        if log.stop.is_cancelled() {
            self.end_unstarted(&log, Status::Canceled);
        } else if let Err(error) = heavy::drive(request.charge.get(), self.run(log.id, &request, Some(&log))).await {
            // Nothing ran, so the request may be sent again.
            self.agent.logs.remove(log.id);
            self.end_unstarted(
                &log,
                Status::Failed(TurnError::of_refusal(&error, self.agent.config.shows_upstream_text)),
            );
        }
        true
    }

    pub(super) fn drop_queued(&mut self, place: usize) {
        if let Some(Queued { log, .. }) = self.queue.remove(place) {
            self.end_unstarted(&log, Status::Canceled);
        }
    }

    fn end_unstarted(&self, log: &TurnLog, status: Status) {
        let result = TurnResult { usage: Some(Default::default()), ..TurnResult::bare(status) };
        record::note_ending(&self.gate(log.id), log, &result);
        log.append(Event::Result(result));
        self.agent.logs.finish(log.id);
    }
}
