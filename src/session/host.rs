//! What all sessions share: the sandbox, and the limits on the host as a whole.

use std::{sync::Arc, time::Instant};

use anyhow::{bail, ensure};
use tokio_util::sync::CancellationToken;

use super::{Driver, Execute, Settings, State, Store};
use crate::{
    caller::Caller,
    content::Content,
    limits::HostLimits,
    quota::{Quota, Slot},
    refusal::Refusal,
    sandbox::{Sandbox, zygote},
    tools::mcp,
};

/// How many processes, over all sessions, may wait for their session's next cell.
const WAITING_FOR_REUSE: usize = 32;

pub struct Host {
    pub limits: HostLimits,
    pub sandbox: Sandbox,
    pub mcp: mcp::Hub,
    /// New work is refused.
    pub draining: CancellationToken,
    /// Sessions end.
    pub closing: CancellationToken,
    pub(super) reuse: Quota,
    pub sessions: Quota,
    pub cells: Quota,
    /// Counts, without limiting them, the cells that a shutdown waits for. Its own Codex keeps cells
    /// open after their turns.
    callers_cells: Quota,
}

impl Host {
    /// Starts the sandbox and proves it by running one cell.
    pub async fn start(limits: HostLimits, require_seccomp: bool, mcp: mcp::Config) -> anyhow::Result<Arc<Self>> {
        let (memory_bytes, cpu_time) = (limits.session.memory_bytes, limits.session.cpu_time);
        let settings = zygote::Settings { memory_bytes, cpu_time, require_seccomp };
        let host = Arc::new(Self {
            limits,
            sandbox: Sandbox::start(settings, limits.memory_bytes).await?,
            mcp: mcp::Hub::new(mcp),
            draining: CancellationToken::new(),
            closing: CancellationToken::new(),
            callers_cells: Quota::new("", usize::MAX),
            reuse: Quota::new("waiting processes", WAITING_FOR_REUSE),
            sessions: Quota::new("host's sessions", limits.sessions),
            cells: Quota::new("host's open cells", limits.open_cells),
        });
        host.clone().run_trial_cell().await?;
        Ok(host)
    }

    pub fn admit_session(&self, caller: &Caller) -> Result<Slot, Refusal> {
        self.admit_work(caller)?;
        Ok(caller.take_session()?.and(self.sessions.take()?))
    }

    pub fn admit_cell(&self, caller: &Caller) -> Result<Slot, Refusal> {
        self.admit_work(caller)?;
        self.sandbox.starvation().map_or(Ok(()), |cause| Err(Refusal::Starved(cause)))?;
        let slot = caller.take_cell()?.and(self.cells.take()?);
        Ok(if caller.is_own_codex() { slot } else { slot.and(self.callers_cells.take()?) })
    }

    /// Refuses anything that would hold more memory while a budget is used up, and all during a shutdown.
    pub fn admit_work(&self, caller: &Caller) -> Result<(), Refusal> {
        if self.draining.is_cancelled() && !caller.is_own_codex() {
            return Err(Refusal::Draining);
        }
        let exhausted = self.sandbox.memory_exhausted().or_else(|| caller.memory()?.exhausted());
        exhausted.map_or(Ok(()), |limit| Err(Refusal::Exhausted(limit)))
    }

    pub fn callers_cells(&self) -> usize {
        self.callers_cells.in_use()
    }

    async fn run_trial_cell(self: Arc<Self>) -> anyhow::Result<()> {
        let settings = Settings::new(self.limits.session);
        let request = Execute {
            execution_id: "trial".into(),
            tool_call_id: String::new(),
            source: "text(6*7)".into(),
            catalog: Arc::default(),
            slot: self.admit_cell(&Caller::default())?,
            parent: None,
            journal: None,
        };
        let mut driver = Driver::<()>::new(self.clone(), Caller::default(), settings, Store::default());
        driver.session.execute(Instant::now(), request)?;
        driver.session.drain(Instant::now(), None);
        let outcome = driver.next_outcome(drop).await;
        if let State::Finished { result: Err(failure), .. } = outcome.state {
            bail!("the trial cell failed: {}", failure.message);
        }
        let output = outcome.output.render(None);
        ensure!(output == [Content::Text("42".into())], "the trial cell printed {output:?}");
        if let Some(worker) = driver.into_used_worker() {
            self.sandbox.take_back(worker);
        }
        Ok(())
    }
}
