//! What a host does for conversations without a request.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, SystemTime},
};

use tokio::{task::JoinSet, time::sleep};
use tracing::{info, warn};

use super::{
    conversation::Conversation,
    ending::Ending,
    error::{AgentError, ErrorKind, TurnError},
    events::{Status, TurnResult},
    live::{Message, deliver, stored_events},
    record::{self, Record},
    request::TurnRequest,
    running::{self, audit},
    shared::Agent,
    thread::history,
};
use crate::{
    ledger::turns::{End, Letter, Notice, Progress, StoredTurn, TurnStore},
    plumbing::heavy,
};

const EXPIRY_PAUSE: std::ops::RangeInclusive<Duration> = Duration::from_millis(500)..=Duration::from_secs(60);
const RETRY_PAUSE: Duration = Duration::from_secs(2);
const CONFIG_PAUSE: Duration = Duration::from_secs(30);
const LOST: &str = "the host that ran the turn was lost";

/// Goes on until the agent is stopped. The ledger logs its own failures.
pub async fn run(agent: Arc<Agent>, store: Arc<TurnStore>) {
    let mut tasks = JoinSet::new();
    let (renewing, relaying) = (store.clone(), store.clone());
    tasks.spawn(async move { renewing.keep_lease().await });
    tasks.spawn(async move { relaying.relay_signals().await });
    tasks.spawn(take_messages(agent.clone(), store.clone()));
    tasks.spawn(look_for_lost_turns(agent.clone(), store.clone()));
    tasks.spawn(obey_notices(agent.clone(), store.clone()));
    tasks.spawn(delete_expired(agent.clone(), store));
    tasks.spawn(watch_config(agent.clone()));
    agent.stopped.cancelled().await;
}

/// Hands this host's turns what other hosts have sent them.
async fn take_messages(agent: Arc<Agent>, store: Arc<TurnStore>) {
    let (mut signal, mut in_hand, mut replies) = (store.subscribe_to_messages(), HashSet::new(), JoinSet::new());
    loop {
        while let Some(replied) = replies.try_join_next() {
            replied.iter().for_each(|id| _ = in_hand.remove(id));
        }
        let letters =
            if agent.live.count() > 0 { store.messages(&in_hand).await.unwrap_or_default() } else { Vec::new() };
        let known = in_hand.len();
        for Letter { id, turn, message } in letters {
            let message = heavy::run(message.len(), || record::decode::<Message>(&message));
            // A turn that is not here, or not admitted yet, is about to be one or the other.
            let log = agent.live.with_serial(&turn).filter(|log| log.last_sequence() > 0);
            let Some((log, message)) = log.zip(message.ok()) else { continue };
            let store = store.clone();
            in_hand.insert(id.clone());
            replies.spawn(async move {
                if matches!(message, Message::Steer { .. }) {
                    log.note_watched();
                }
                _ = store.reply(&id, &record::encode(&deliver(&log, message).await)).await;
                id
            });
        }
        if in_hand.len() == known {
            _ = tokio::time::timeout(RETRY_PAUSE, signal.next()).await;
        }
    }
}

async fn look_for_lost_turns(agent: Arc<Agent>, store: Arc<TurnStore>) {
    loop {
        for turn in store.doubtful_turns().await.unwrap_or_default() {
            match agent.live.with_serial(&turn.serial) {
                Some(log) if (agent.hooks.find_caller)(&turn.caller).is_none() => log.stop.cancel(),
                Some(_) => {}
                None => _ = settle_lost_turn(&agent, &store, &turn).await,
            }
        }
        sleep(store.search_pause()).await;
    }
}

/// A turn that was only queued runs here, if the ledger has all that it needs. Any other is ended.
async fn settle_lost_turn(agent: &Arc<Agent>, store: &Arc<TurnStore>, turn: &StoredTurn) -> Result<(), AgentError> {
    let (caller, id, has_begun) =
        ((agent.hooks.find_caller)(&turn.caller), turn.id.unwrap_or_default(), turn.began.is_some());
    let texts = if has_begun { None } else { store.texts(&turn.serial).await? };
    let request =
        texts.and_then(|texts| heavy::run(texts.request.len(), || record::decode::<TurnRequest>(&texts.request).ok()));
    if let Some((request, caller)) = request.zip(caller.clone()) {
        agent.host.admit_work(&caller)?;
        agent.connection()?;
        let (key, listing) =
            (store.key(&caller, &request.conversation), agent.live.list(id, turn.serial.clone(), &caller));
        if let Some(lease) = store.take_over(turn, Some(&key)).await? {
            running::carry_on(
                Conversation { agent: agent.clone(), store: store.clone(), caller, key },
                listing,
                lease,
                request,
            );
        }
        return Ok(());
    }

    let Some(mut lease) = store.take_over(turn, None).await? else { return Ok(()) };
    let (mut events, mut read) = (Vec::new(), 1);
    while let Some((_, batches)) = store.events(&turn.serial, read).await?.filter(|(_, batches)| !batches.is_empty()) {
        for (sequence, event) in batches.iter().flat_map(stored_events) {
            events.extend(event.map(|event| (sequence, event)));
            read = sequence;
        }
    }
    let error =
        TurnError { outcome_unknown: has_begun, retryable: !has_begun, ..TurnError::new(ErrorKind::LinkLost, LOST) };
    let mut ending = Ending::new(TurnResult::bare(Status::Failed(error)), events.iter().map(|(_, event)| event));
    if let Ok(call) = record::decode(&turn.next_call) {
        ending.add_next_call(call, &events);
    }
    if has_begun && agent.link.is_attached {
        stop_in_codex(agent, store, turn).await;
    }
    let end = End { ending: record::encode(&ending), has_begun, frees_request: !has_begun, had_thread: has_begun };
    lease.save(&Progress { last_event: turn.last_event, end: Some(end), ..Progress::default() }).await?;
    warn!(turn = %id, caller = turn.caller, "ended a turn whose host was lost");
    if let Some(caller) = caller {
        let took = turn.began.and_then(|began| SystemTime::now().duration_since(began).ok()).unwrap_or_default();
        audit::note_ending(&audit::gate(&agent.host, &caller, id), &turn.conversation, took, &ending.result);
    }
    Ok(())
}

/// If this fails, the conversation's next turn does it.
async fn stop_in_codex(agent: &Agent, store: &TurnStore, turn: &StoredTurn) -> Option<()> {
    let record: Record = record::decode(&store.record_of(turn).await.ok()??).ok()?;
    let patience = agent.config.times.interrupt_grace.min(store.search_pause());
    history::stop_running(&*agent.connection().ok()?, &record.thread.id, patience).await.ok()
}

/// It starts with the oldest notice, since this host may have been down for long.
async fn obey_notices(agent: Arc<Agent>, store: Arc<TurnStore>) {
    let (mut signal, mut last, mut failed) = (store.subscribe_to_notices(), 0, Vec::<Notice>::new());
    loop {
        agent.link.until_up().await;
        let new = store.notices(last).await.unwrap_or_default();
        let (is_up_to_date, newest) = (new.is_empty(), new.last().map_or(last, |notice| notice.number));
        for notice in std::mem::take(&mut failed).into_iter().chain(new) {
            if let Err(error) = agent.obey(&notice).await {
                // Another host with the same home may have it loaded, and then deletes it itself.
                if notice.number > last && !matches!(&error, AgentError::Rpc(error) if error.is_locked()) {
                    warn!(thread = notice.thread.id, "cannot yet delete a thread that is no longer used: {error}");
                }
                failed.push(notice);
            }
        }
        last = newest;
        if is_up_to_date {
            _ = tokio::time::timeout(RETRY_PAUSE, signal.next()).await;
        }
    }
}

async fn delete_expired(agent: Arc<Agent>, store: Arc<TurnStore>) {
    let pause = agent.config.retention.map_or(Duration::MAX, |retention| retention / 20);
    loop {
        match store.delete_expired().await {
            Ok(count @ 1..) => info!(count, "deleted conversations that had outlived the retention time"),
            _ => sleep(pause.clamp(*EXPIRY_PAUSE.start(), *EXPIRY_PAUSE.end())).await,
        }
    }
}

/// Loaded threads go on with a broken config. Reading it has the fault logged before a new thread fails on it.
async fn watch_config(agent: Arc<Agent>) {
    loop {
        sleep(CONFIG_PAUSE).await;
        if let Some(codex) = agent.link.connection() {
            _ = codex.config().await;
        }
    }
}
