//! A turn's wait for the turns before it, which may be on any host.

use tokio::time::timeout;

use super::{
    admission::{Plan, Work},
    own_turn::{Go, OwnTurn},
};
use crate::{
    admission::Refusal,
    agent::{conversation::Conversation, error::AgentError, request::TurnRequest},
};

/// `None` if the turn is interrupted first. Fails with [`Refusal::RunBusy`] if it is no longer this host's.
pub async fn wait(turn: &mut OwnTurn, work: &Work) -> Result<Option<Go>, AgentError> {
    turn.report_start();
    let conversation = &turn.conversation;
    let Conversation { agent, store, key, .. } = conversation;
    let (lease, log) = (&mut turn.saver.lease, &turn.listing.log);
    let mut has_waited_for_codex = false;
    loop {
        let term = store.term();
        if agent.draining.is_cancelled() {
            let has_moved = work.request().is_some_and(TurnRequest::can_move) && lease.hand_over().await.is_ok();
            return Err(if has_moved { Refusal::RunBusy } else { Refusal::Draining }.into());
        }
        let is_first = match lease.is_first().await {
            _ if log.stop.is_cancelled() => return Ok(None),
            Err(Refusal::RunBusy) => return Err(Refusal::RunBusy.into()),
            // When the ledger is back, there is a signal.
            found => found.unwrap_or(false),
        };
        if is_first && (has_waited_for_codex || agent.link.connection().is_some()) {
            break;
        }
        tokio::select! {
            // A crash of Codex ends the running turn. It need not end the whole queue.
            _ = timeout(agent.config.times.rejoin, agent.link.until_up()), if is_first => has_waited_for_codex = true,
            () = turn.signal.next() => {}
            () = store.until_term_is_not(term) => {}
            () = agent.draining.cancelled() => {}
            () = log.stop.cancelled() => {}
        }
    }
    log.note_progress("", 0);
    let standing = lease.leave_queue(key, conversation.policy().budget.is_some()).await?;
    let slot = Plan::new(conversation, work, &standing)?.take_slot(conversation)?;
    Ok(Some(Go { standing, slot }))
}
