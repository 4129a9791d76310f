//! Decides whether a turn may run, queue or steer, and has the ledger admit it.

use std::{sync::Arc, time::SystemTime};

use cellhost_frames::Limit;
use parking_lot::Mutex;

use crate::{
    admission::{Acceptance, Refusal, Slot},
    agent::{
        budget::Account,
        conversation::Conversation,
        error::AgentError,
        live::Listing,
        policy::{ConversationSettings, RequestedSettings},
        record::{self, Record},
        request::{IfBusy, TurnRequest},
        turn::Origin,
    },
    app_server::Incoming,
    ledger::turns::{Admission, NewTurn, Place, Standing, StoredTurn},
};

const QUEUED_TURNS: usize = 32;

pub enum Work {
    Asked(Arc<TurnRequest>),
    Compaction(Acceptance),
    /// Codex has begun it by itself, with this message, on a thread that has this id and this revision.
    Adopted(Incoming, String, Option<i64>),
}

/// What a turn runs on.
pub struct Plan {
    /// The conversation's record and its revision, unless it is new.
    pub stored: Option<(Record, i64)>,
    pub settings: ConversationSettings,
    /// The thread must be replaced by one with other settings or tools.
    pub is_change: bool,
    pub account: Option<Account>,
}

pub enum NotAdmitted {
    /// The request may steer this turn.
    Steers(Box<StoredTurn>),
    Refused(AgentError),
}

impl<E: Into<AgentError>> From<E> for NotAdmitted {
    fn from(error: E) -> Self {
        Self::Refused(error.into())
    }
}

impl Work {
    pub fn request(&self) -> Option<&TurnRequest> {
        if let Self::Asked(request) = self { Some(request) } else { None }
    }

    pub fn bytes(&self) -> usize {
        self.request().map_or(0, |request| request.charge.get())
    }

    pub fn origin(&self) -> Origin {
        match self {
            Self::Asked(_) => Origin::Asked,
            Self::Compaction(_) => Origin::Compaction,
            Self::Adopted(..) => Origin::Adopted,
        }
    }
}

impl Plan {
    pub fn new(conversation: &Conversation, work: &Work, standing: &Standing) -> Result<Self, AgentError> {
        let stored = standing.conversation.as_ref();
        let stored = stored
            .map(|stored| record::decode::<Record>(&stored.record).map(|record| (record, stored.revision)))
            .transpose()?;
        let (policy, record) = (conversation.policy(), stored.as_ref().map(|(record, _)| record));
        let (unchanged, request) = (RequestedSettings::default(), work.request());
        let wanted = request.map_or(&unchanged, |request| &request.settings);
        let settings = policy.settle(record.map(|record| &record.settings), wanted)?;
        let difference = record.zip(request).and_then(|(record, request)| {
            let has_other_tools = request.tools.as_ref().is_some_and(|tools| tools.fingerprint() != record.tools);
            record.settings.first_difference(&settings).or(has_other_tools.then_some("tools"))
        });
        if let Some(field) = difference.filter(|_| request.is_some_and(|request| !request.updates)) {
            return Err(AgentError::Fixed(field));
        }
        let account = policy.budget.map(|budget| Account::new(budget, standing.tokens));
        Ok(Self { stored, settings, is_change: difference.is_some(), account })
    }

    /// The last checks of a turn whose time has come.
    pub fn take_slot(&self, conversation: &Conversation) -> Result<Slot, AgentError> {
        let slot = conversation.agent.admit_turn(&conversation.caller)?;
        self.account.as_ref().map(|account| account.check(SystemTime::now())).transpose()?;
        conversation.agent.connection().map(|_| slot)
    }
}

/// Also returns the slot of a turn that may run at once.
pub async fn admit(
    conversation: &Conversation,
    listing: &Listing,
    work: &Work,
) -> Result<(Admission<NotAdmitted>, Option<Slot>), Refusal> {
    let Conversation { store, caller, key, .. } = conversation;
    let (request, slot) = (work.request(), Mutex::new(None));
    let full = store.ledger.exhausted_bytes(&store.ledger.owner(caller)).await?;
    let digest = request.filter(|request| !request.request_id.is_empty()).map(|request| request.input.digest());
    let new = NewTurn {
        serial: &listing.log.serial,
        id: listing.log.id,
        is_asked: request.is_some(),
        input_sha256: digest.as_deref(),
        prompt: request.map_or("", |request| request.input.text()),
        request: &|| request.filter(|request| request.can_move()).map(record::encode).unwrap_or_default(),
        counts_tokens: conversation.policy().budget.is_some(),
    };
    let decide = |standing: &Standing| {
        slot.lock().take();
        let taken = decide(conversation, work, standing)?;
        full.map_or(Ok(()), |limit| Err(Refusal::Exhausted(limit)))?;
        let place = if taken.is_some() { Place::First } else { Place::InQueue };
        *slot.lock() = taken;
        Ok(place)
    };
    let admission = store.admit(key, &new, decide).await?;
    Ok((admission, slot.into_inner()))
}

/// `None` puts the turn in the queue.
fn decide(conversation: &Conversation, work: &Work, standing: &Standing) -> Result<Option<Slot>, NotAdmitted> {
    let (agent, plan) = (&conversation.agent, Plan::new(conversation, work, standing)?);
    let (request, first) = match (work, standing.unfinished.first()) {
        (Work::Asked(request), Some(first)) => (request, first),
        (_, Some(_)) => return Err(AgentError::Busy.into()),
        (Work::Compaction(_), None) if plan.stored.is_none() => return Err(Refusal::Unknown("conversation").into()),
        (Work::Adopted(_, thread, revision), None) => {
            plan.stored
                .filter(|(record, stored)| record.thread.id == *thread && Some(*stored) == *revision)
                .ok_or(AgentError::Busy)?;
            // It has begun already, so it takes nothing from its caller's quota.
            return Ok(Some(agent.turns.take()?));
        }
        (_, None) => return Ok(Some(plan.take_slot(conversation)?)),
    };
    match request.if_busy {
        IfBusy::Queue if standing.unfinished.len() > QUEUED_TURNS => {
            Err(Refusal::Exhausted(Limit::QueuedTurns(QUEUED_TURNS)).into())
        }
        IfBusy::Queue => Ok(agent.host.admit_work(&conversation.caller).map(|()| None)?),
        IfBusy::Steer if !plan.is_change && request.output_schema.is_none() => {
            Err(NotAdmitted::Steers(Box::new(first.clone())))
        }
        IfBusy::Steer | IfBusy::Reject => Err(AgentError::Busy.into()),
    }
}
