//! Reads a run back from the ledger, ready for a replay.

use std::sync::Arc;

use cellhost_engine::place;
use cellhost_frames::Limit;
use cellhost_sandbox::Charge;
use tokio_util::sync::CancellationToken;

use super::{
    Runs,
    claim::{Answers, Claim, Claimed, Continue, DELETED},
    output::{StepOutput, View},
    records::{self, LAST_BLOCK, Opened},
    snapshot::{Snapshot, damaged},
};
use crate::{
    admission::{Caller, JOURNAL_BYTES, Refusal},
    host::Host,
    ledger::{self, Handle},
    plumbing::heavy,
    session::{Execute, Outcome, RunMode, State},
};

/// A run whose lease is held, and the request that is to move it on.
pub struct Restored {
    pub(super) claim: Box<Claim>,
    pub(super) request: Continue,
    pub(super) opened: Opened,
    pub(super) earlier_output: Vec<StepOutput>,
    pub(super) view: View,
    /// For what has been decoded.
    pub(super) charge: Charge,
}

/// What a stream gets for a handle.
pub enum Reopened {
    Restored(Box<Restored>),
    /// Another request has moved the run on, and this is where it stands.
    Done(Box<Outcome>),
}

impl Runs {
    /// Waits while another request drives the run. It is safe to cancel.
    pub async fn reopen(
        &self,
        caller: &Caller,
        continuation: Vec<u8>,
        given: Answers,
        execute: &Execute,
    ) -> Result<Reopened, Refusal> {
        // What an earlier release handed out is of no session.
        let session = execute.named_session.as_ref().filter(|_| Handle::is_in(&continuation));
        let (run, pause) = self.find_paused(caller, continuation).await?;
        if let Some(session) = session
            && Snapshot::of(&run)?.session_id != session.name
        {
            return Err(Refusal::UnknownPause("it is of another session_id"));
        }
        let shows_all = execute.mode != RunMode::Observed;
        let request = Continue { given, pause: Some(pause), shows_all, is_passive: false };
        match self.claim(caller, run, &request, &CancellationToken::new()).await? {
            Claimed::Leased(claim) => Ok(Reopened::Restored(Box::new(self.restore(caller, claim, request).await?))),
            Claimed::Done(run) => {
                let mut outcome = self.look(caller, &run, &request).await?.outcome;
                if let State::Pending(calls) = outcome.state {
                    outcome.state = State::Suspended(calls);
                    outcome.calls_made = Snapshot::of(&run)?.calls_made;
                }
                Ok(Reopened::Done(outcome))
            }
        }
    }

    pub(super) async fn restore(
        &self,
        caller: &Caller,
        claim: Box<Claim>,
        request: Continue,
    ) -> Result<Restored, Refusal> {
        let packed = self.records(&claim.run, 0).await?;
        let (opened, charge) = open(&self.host, caller, packed, (Limit::Journal(JOURNAL_BYTES), JOURNAL_BYTES)).await?;
        let earlier_output = self.outputs(caller, &claim.run, 0).await?;
        let view = self.view(caller, &claim.run, &request).await?;
        Ok(Restored { claim, request, opened, earlier_output, view, charge })
    }

    /// The records of the steps after `after`, as a whole DEFLATE stream.
    pub(super) async fn records(&self, run: &ledger::Run, after: i64) -> Result<Vec<u8>, Refusal> {
        let mut chunks = self.host.ledger.records(run, after).await?.ok_or(DELETED)?;
        chunks.extend(LAST_BLOCK);
        Ok(chunks)
    }

    pub(super) async fn outputs(
        &self,
        caller: &Caller,
        run: &ledger::Run,
        after: i64,
    ) -> Result<Vec<StepOutput>, Refusal> {
        let steps = self.host.ledger.outputs(run, after).await?;
        let charge = self.host.reserve(caller, steps.iter().map(Vec::len).sum())?;
        heavy::run(charge.get(), || steps.into_iter().map(|step| StepOutput::decode(&step).map_err(damaged)).collect())
    }

    pub(super) async fn view(&self, caller: &Caller, run: &ledger::Run, request: &Continue) -> Result<View, Refusal> {
        match request.pause.filter(|_| !request.shows_all) {
            Some(pause) => Ok(View::Since(self.outputs(caller, run, pause.steps).await?)),
            None => Ok(View::Whole),
        }
    }
}

/// Decodes a run's records. The charge stands for what was decoded.
pub(super) async fn open(
    host: &Arc<Host>,
    caller: &Caller,
    packed: Vec<u8>,
    limit: (Limit, usize),
) -> Result<(Opened, Charge), Refusal> {
    // A few bytes can decompress to many megabytes, so they are decoded off the runtime.
    let (admitter, payer) = (host.clone(), caller.clone());
    let open = move || {
        let charge = payer.memory().charge(0);
        let opened = records::open(&packed, limit, &|bytes| admitter.charge_in_transit(&payer, &charge, bytes));
        opened.map(|opened| (opened, charge))
    };
    // The runtime only cancels such work when it shuts down.
    let (opened, charge) = heavy::queued(open).await.map_err(|_| Refusal::Draining)??;
    let zone = &opened.journal.origin.place.zone;
    if !zone.is_empty() && place::zone_named(zone).is_none() {
        return Err(Refusal::BadContinuation(format!(
            "began in the time zone {zone:?}, which this host does not know"
        )));
    }
    Ok((opened, charge))
}
