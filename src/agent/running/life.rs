//! The task of one turn. When the turn has ended, it looks after the thread until another turn wants it.

use std::sync::Arc;

use tokio::sync::oneshot;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tracing::debug;
use uuid::Uuid;

use super::{
    admission::Work,
    own_turn::{Go, OwnTurn, Started},
    queue,
};
use crate::{
    admission::Refusal,
    agent::{conversation::Conversation, error::AgentError, live::Listing, request::TurnRequest, thread::Seat},
    ledger::turns::TurnLease,
    plumbing::heavy,
};

/// The turn has a task of its own, so a request that is dropped leaves no turn behind that nobody ends.
pub async fn start(conversation: Conversation, id: Uuid, work: Work) -> Result<Started, AgentError> {
    let (reply, started) = oneshot::channel();
    tokio::spawn(heavy::drive(work.bytes(), async move {
        match OwnTurn::admit(conversation, id, &work).await {
            Ok((mut turn, go)) => {
                let is_detached = work.request().is_some_and(|request| request.detach);
                turn.report_to(reply, is_detached).await;
                tokio::spawn(live(turn, work, go));
            }
            Err(other) => _ = reply.send(other),
        }
    }));
    started.await.map_err(|_| AgentError::Unavailable)?
}

/// Runs a queued turn that another host has left.
pub fn carry_on(conversation: Conversation, listing: Listing, lease: TurnLease, request: TurnRequest) {
    listing.note_admitted(true);
    // Its readers have told the other host of themselves.
    listing.log.note_watched();
    listing.log.hold(Uuid::nil(), true);
    let signal = conversation.store.subscribe(&conversation.key.id);
    let turn = OwnTurn::new(conversation, listing, lease, signal, None);
    tokio::spawn(live(turn, Work::Asked(Arc::new(request)), None));
}

/// Looks after an idle thread, and runs the turns that Codex begins on it by itself.
pub async fn rest(conversation: Conversation, mut seat: Seat) {
    while let Some(started) = seat.rest(conversation.agent.config.times.idle).await {
        let Some(thread) = seat.thread.as_ref() else { return };
        let work = Work::Adopted(started, thread.record.thread.id.clone(), thread.revision);
        if let Ok((turn, Some(go))) = OwnTurn::admit(conversation.clone(), Uuid::new_v4(), &work).await {
            debug!("adopting a turn that Codex began by itself");
            turn.run(&mut seat, work, go).await;
        } else {
            seat.give_up(conversation.agent.link.is_attached).await;
        }
    }
}

async fn live(mut turn: OwnTurn, work: Work, go: Option<Go>) {
    let conversation = turn.conversation.clone();
    let log = turn.listing.log.clone();
    let input = log.memory.charge(work.request().map_or(0, |request| request.input.bytes()));
    let guard = work.request().and_then(|request| stop_at_removal_of_caller(request, &log.stop));
    let go = match go {
        Some(go) => go,
        None => match queue::wait(&mut turn, &work).await {
            Ok(Some(go)) => go,
            Ok(None) => return turn.end_unstarted(None).await,
            Err(AgentError::Refused(Refusal::RunBusy)) => return,
            Err(error) => return turn.end_unstarted(Some(error)).await,
        },
    };
    let is_kept = conversation.key.is_kept();
    let mut seat = conversation.agent.seats.take(if is_kept { &conversation.key.id } else { &log.serial }).await;
    turn.run(&mut seat, work, go).await;
    drop((log, input, guard));
    if is_kept {
        rest(conversation, seat).await;
    } else {
        seat.clear().await;
    }
}

/// Only a detached turn needs this. Any other ends with its stream, and that with its credential.
fn stop_at_removal_of_caller(request: &TurnRequest, stop: &CancellationToken) -> Option<AbortOnDropHandle<()>> {
    if !request.detach || !request.validity.can_lapse() {
        return None;
    }
    let (validity, stop) = (request.validity.clone(), stop.clone());
    Some(AbortOnDropHandle::new(tokio::spawn(async move {
        validity.removal_of_caller().await;
        stop.cancel();
    })))
}
