//! Finds the run that a request names, and takes its lease if the request has anything to do.

use std::time::{Duration, Instant};

use cellhost_frames::CallError;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::{Runs, snapshot::Snapshot};
use crate::{
    admission::{Caller, Refusal, check_id},
    calls::Answer,
    ledger::{self, Handle, Lease, Position, RunState},
    session::{CutOff, TokenBudget},
};

/// The waits between looks at a run whose lease another request holds.
const LEASE_POLL: std::ops::RangeInclusive<Duration> = Duration::from_millis(2)..=Duration::from_millis(250);
pub(super) const UNKNOWN_RUN: Refusal = Refusal::Unknown("run_id");
pub(super) const DELETED: Refusal =
    Refusal::OutOfOrder("the run was deleted while it ran; the calls that it had sent may have taken effect");

/// What a request to resume a run brings.
#[derive(Default)]
pub struct Answers {
    pub answers: Vec<(Uuid, Answer)>,
    /// Declines the other calls of the request's pause.
    pub decline_others: Option<CallError>,
    pub budget: Option<TokenBudget>,
    pub holds_timers: bool,
    pub waits_for_credentials: bool,
}

/// A request to move a run on.
#[derive(Default)]
pub struct Continue {
    pub given: Answers,
    /// The pause that the request's handle names.
    pub pause: Option<Position>,
    /// The response has all the run's output, and not only what came after that pause.
    pub shows_all: bool,
    /// The request is for the run's outcome, and does not end a pause that waits for the caller.
    pub is_passive: bool,
}

/// The right to move a run on.
pub struct Claim {
    pub lease: Lease,
    pub run: ledger::Run,
    pub cut_off: Option<CutOff>,
}

pub enum Claimed {
    Leased(Box<Claim>),
    /// Another request has done what this one asks for.
    Done(Box<ledger::Run>),
}

impl Runs {
    pub(super) async fn find_named(&self, caller: &Caller, run_id: &str) -> Result<Option<ledger::Run>, Refusal> {
        check_id("run_id", run_id)?;
        if run_id.contains('\0') {
            return Err(Refusal::invalid("run_id", "must not hold a NUL character"));
        }
        let ledger = &self.host.ledger;
        if ledger.is_empty_so_far() { Ok(None) } else { ledger.find_run(&ledger.owner(caller), run_id).await }
    }

    /// Takes a handle, or a continuation of an earlier release.
    pub(super) async fn find_paused(
        &self,
        caller: &Caller,
        bytes: Vec<u8>,
    ) -> Result<(ledger::Run, Position), Refusal> {
        let (handle, why_gone) = if bytes.is_empty() {
            return Err(Refusal::invalid("continuation", "is required"));
        } else if Handle::is_in(&bytes) {
            (self.host.ledger.read_handle(caller.name(), &bytes).await?, "it has expired, or its run was deleted")
        } else {
            (Box::pin(self.import(caller, bytes)).await?, "it has been resumed before, and its run has expired")
        };
        let run = self.host.ledger.run_with_id(handle.run).await?.ok_or(Refusal::UnknownPause(why_gone))?;
        if run.owner.caller != caller.name() {
            return Err(Refusal::UnknownPause("its run belongs to another caller"));
        }
        Ok((run, handle.position))
    }

    /// Waits while another request drives the run.
    pub(super) async fn claim(
        &self,
        caller: &Caller,
        mut run: ledger::Run,
        request: &Continue,
        abandoned: &CancellationToken,
    ) -> Result<Claimed, Refusal> {
        let (host, mut pause) = (&self.host, *LEASE_POLL.start());
        let give_up_at = Instant::now() + host.limits.session.wall_time + host.ledger.options.lease;
        loop {
            if !run.is_leased {
                let snapshot = Snapshot::of(&run)?;
                if !request.has_work(&run, &snapshot) {
                    return Ok(Claimed::Done(Box::new(run)));
                }
                if host.draining.is_cancelled() {
                    return Err(Refusal::Draining);
                }
                if let Some(lease) = host.ledger.take_lease(&run, false).await? {
                    return Ok(Claimed::Leased(Box::new(Claim::new(lease, run, &snapshot))));
                }
            }
            host.admit_work(caller)?;
            if abandoned.run_until_cancelled(tokio::time::sleep(pause)).await.is_none() || Instant::now() > give_up_at {
                return Err(Refusal::RunBusy);
            }
            pause = (2 * pause).min(*LEASE_POLL.end());
            run = host.ledger.run_with_id(run.id).await?.ok_or(DELETED)?;
        }
    }
}

impl Claim {
    pub fn new(lease: Lease, run: ledger::Run, snapshot: &Snapshot) -> Self {
        let cut_off = (run.state == RunState::Running).then_some(CutOff { had_stream: snapshot.has_stream });
        Self { lease, run, cut_off }
    }
}

impl Continue {
    fn has_work(&self, run: &ledger::Run, snapshot: &Snapshot) -> bool {
        let answers_open_call = || self.given.answers.iter().any(|(invocation, _)| snapshot.is_open(*invocation));
        match (run.state, snapshot.sleep()) {
            (RunState::Completed | RunState::Failed, _) => false,
            (RunState::Running, _) => true,
            (RunState::Pending, Some(sleep)) => sleep.is_zero(),
            (RunState::Pending, None) if self.is_passive => snapshot.waits_for_credentials(),
            (RunState::Pending, None) => self.pause.is_none_or(|pause| pause.steps == run.steps) || answers_open_call(),
        }
    }
}
