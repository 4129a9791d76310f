//! The requests about turns. Each works on any host, whichever one holds the turn.

use std::sync::Arc;

use cellhost_frames::Limit;
use uuid::Uuid;

use super::{
    ending::Ending,
    error::AgentError,
    events::TurnResult,
    live::{Message, Reader, Reply, TurnHandle, WAITING_STEERS},
    record,
    request::{IfBusy, Input, TurnRequest},
    running::{self, Started, Work},
    shared::Agent,
    turn::Answer,
};
use crate::{
    admission::{Acceptance, Caller, Refusal},
    app_server::RpcError,
    ledger::turns::{StoredTurn, TurnStore},
};

impl Agent {
    pub async fn run_turn(self: &Arc<Self>, caller: &Caller, request: TurnRequest) -> Result<Reader, AgentError> {
        if let Some(schema) = &request.output_schema {
            schema.compile(&self.host, caller).await?;
        }
        let conversation = self.conversation(caller, &request.conversation).await?;
        let id = match &*request.request_id {
            "" => Uuid::new_v4(),
            request_id => conversation.key.turn_id(request_id),
        };
        // A queued turn outlives its host, so its admission is an effect already.
        if request.if_busy == IfBusy::Queue && request.can_move() && !self.draining.is_cancelled() {
            request.acceptance.accept().await;
        }
        let request = Arc::new(request);
        loop {
            let (turn, is_repeat) = match running::start(conversation.clone(), id, Work::Asked(request.clone())).await?
            {
                Started::Own(reader) => return Ok(reader),
                Started::Repeat(turn) => (self.handle(&conversation.store, turn), true),
                Started::Steers(turn) => (self.handle(&conversation.store, turn), false),
            };
            match is_repeat {
                true if turn.id == id => return Ok(Reader::holding(turn, request.detach).await.of_a_repeat()),
                true if turn.has_ended => return Ok(Reader::after(turn, 0).of_a_repeat()),
                _ => request.acceptance.accept().await,
            }
            match steer(caller, &turn, id, request.input.clone()).await? {
                Some(_) if is_repeat => return Ok(Reader::after(turn, 0).of_a_repeat()),
                Some(after) => return Ok(Reader::joining(turn, after)),
                // The running turn ended, or is ending, without the input. The input then gets its own turn.
                None => _ = Reader::after(turn, 0).result().await?,
            }
        }
    }

    pub async fn compact(
        self: &Arc<Self>,
        caller: &Caller,
        name: &str,
        acceptance: Acceptance,
    ) -> Result<TurnResult, AgentError> {
        match running::start(self.conversation(caller, name).await?, Uuid::new_v4(), Work::Compaction(acceptance))
            .await?
        {
            Started::Own(reader) => reader.result().await,
            Started::Repeat(_) | Started::Steers(_) => Err(AgentError::Busy),
        }
    }

    pub async fn watch(self: &Arc<Self>, caller: &Caller, turn: Uuid, after: u64) -> Result<Reader, AgentError> {
        Ok(Reader::after(self.find_turn(caller, turn).await?, after))
    }

    /// Returns whether the model got the input.
    pub async fn steer(
        self: &Arc<Self>,
        caller: &Caller,
        turn: Uuid,
        input: Input,
        acceptance: &Acceptance,
    ) -> Result<bool, AgentError> {
        let turn = self.find_turn(caller, turn).await?;
        acceptance.accept().await;
        Ok(steer(caller, &turn, Uuid::new_v4(), input).await?.is_some())
    }

    pub async fn interrupt(self: &Arc<Self>, caller: &Caller, turn: Uuid) -> Result<(), AgentError> {
        self.find_turn(caller, turn).await?.send(Message::Interrupt, 0).await.map(drop)
    }

    pub async fn answer(
        self: &Arc<Self>,
        caller: &Caller,
        turn: Uuid,
        question: Uuid,
        answer: Answer,
    ) -> Result<(), AgentError> {
        let (field, bytes) =
            if let Answer::Tool(result) = &answer { ("invocation_id", result.bytes()) } else { ("approval_id", 0) };
        let _charge = caller.memory().charge(bytes);
        match self.find_turn(caller, turn).await?.send(Message::Answer { question, answer }, bytes).await? {
            Some(Reply::UnknownQuestion) => Err(Refusal::Unknown(field).into()),
            _ => Ok(()),
        }
    }

    async fn find_turn(self: &Arc<Self>, caller: &Caller, id: Uuid) -> Result<TurnHandle, AgentError> {
        let store = self.store().await?;
        if let Some(log) = self.live.with_id(id).filter(|log| log.caller == caller.name()) {
            return Ok(TurnHandle::of(store, log));
        }
        Ok(self.handle(store, store.turn_of_request(caller, id).await?.ok_or(Refusal::Unknown("turn_id"))?))
    }

    fn handle(&self, store: &Arc<TurnStore>, turn: StoredTurn) -> TurnHandle {
        // If this host has lost the turn, it may not know so yet.
        let log = self.live.with_serial(&turn.serial).filter(|_| turn.host == store.host);
        TurnHandle {
            store: store.clone(),
            id: turn.id.unwrap_or_default(),
            serial: turn.serial,
            log,
            has_ended: turn.ended.is_some(),
        }
    }
}

/// If the model got the input, returns the turn's last event before it.
async fn steer(caller: &Caller, turn: &TurnHandle, id: Uuid, input: Input) -> Result<Option<u64>, AgentError> {
    let (bytes, lost) = (input.bytes(), || Err(RpcError::Unknown("the turn was lost").into()));
    let _charge = caller.memory().charge(bytes);
    match turn.send(Message::Steer { id, input }, bytes).await? {
        Some(Reply::Delivered(after)) => Ok(Some(after)),
        Some(Reply::InDoubt) => lost(),
        Some(Reply::TooManySteers) => Err(Refusal::Exhausted(Limit::WaitingSteers(WAITING_STEERS)).into()),
        Some(_) => Ok(None),
        // The turn ended before its reply came. The ledger has the request only if the model may have got the input.
        None => {
            let steered = turn.store.turn_of_request(caller, id).await?.filter(|steered| steered.serial == turn.serial);
            let Some((steered, texts)) = steered.zip(turn.store.texts(&turn.serial).await?) else { return Ok(None) };
            if record::decode::<Ending>(&texts.ending)?.result.is_in_doubt() {
                lost()
            } else {
                Ok(Some(steered.last_event))
            }
        }
    }
}
