//! A run is one cell without a session. It goes from its start, or from a pause, to the next pause or its end. Between
//! requests it is a continuation that its caller keeps, or a row in the ledger.
//!
//! This module does not know tonic.

mod continuation;
mod durable;
mod error;
mod ledger;
mod plan;
mod request_digest;
mod room;
mod run;
mod seal;
mod suspension;

use std::sync::Arc;

use cellhost_frames::Limit;

use self::run::Run;
pub use self::{
    error::RunError,
    ledger::{Ledger, LedgerOptions, RunState, Summary},
    plan::Plan,
    run::{Answers, Progress, Requester},
    seal::{SealOptions, Seals},
    suspension::{Rested, Suspensions},
};
use crate::{
    admission::{Acceptance, CONTINUATION_BYTES, Caller, Refusal},
    host::{Host, KeptRunKey},
};

pub struct Runs {
    pub host: Arc<Host>,
    pub seals: Seals,
    pub ledger: Option<Arc<Ledger>>,
}

impl Runs {
    pub async fn run(&self, requester: Requester, plan: Plan, mcp_servers: &[String]) -> Result<Progress, RunError> {
        let can_pause = !plan.tools.is_empty() || (plan.can_approve && !mcp_servers.is_empty());
        let acceptance = requester.acceptance.clone();
        let run = Run::begin(&self.host, requester, plan, mcp_servers, can_pause).await?;
        self.go_on(run, &acceptance).await
    }

    pub async fn resume(
        &self,
        requester: Requester,
        continuation: Vec<u8>,
        answers: Answers,
    ) -> Result<Progress, RunError> {
        let continuation = self.unseal(&requester.caller, continuation)?;
        let key = KeptRunKey::new(&requester.caller, &continuation);
        let kept = Run::take_kept(&self.host, &requester.caller, key)?;
        crate::telemetry::count_resume(kept.is_some());
        let mut run = match kept {
            Some(run) => run,
            None => Run::replay(&self.host, &requester, continuation).await?,
        };
        let acceptance = requester.acceptance.clone();
        let ignored = run.resume(requester, answers).await?;
        Ok(Progress { ignored, ..self.go_on(run, &acceptance).await? })
    }

    async fn go_on(&self, run: Run, acceptance: &Acceptance) -> Result<Progress, RunError> {
        acceptance.accept().await;
        let caller = run.driver.session.caller().clone();
        let mut progress = run.go_on().await?;
        if !progress.continuation.is_empty() {
            progress.continuation = self.seals.seal(&caller, progress.continuation)?;
        }
        Ok(progress)
    }

    fn unseal(&self, caller: &Caller, continuation: Vec<u8>) -> Result<Vec<u8>, Refusal> {
        if continuation.is_empty() {
            return Err(Refusal::invalid("continuation", "is required"));
        }
        let continuation = self.seals.open(caller, continuation)?;
        if continuation.len() > CONTINUATION_BYTES {
            return Err(Refusal::TooLarge {
                field: "continuation".into(),
                limit: Limit::Continuation(CONTINUATION_BYTES),
            });
        }
        Ok(continuation)
    }
}
