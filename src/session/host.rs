//! What all sessions share: the sandbox, and the limits on the host as a whole.

use std::{sync::Arc, time::Instant};

use anyhow::{bail, ensure};

use super::{Driver, Execute, Settings, State, Store};
use crate::{
    content::Content,
    limits::HostLimits,
    quota::{Quota, Slot},
    refusal::Refusal,
    sandbox::{Sandbox, zygote},
};

/// How many processes, over all sessions, may wait for their session's next cell.
const WAITING_FOR_REUSE: usize = 32;

pub struct Host {
    pub limits: HostLimits,
    pub(super) sandbox: Sandbox,
    pub(super) reuse: Quota,
    sessions: Quota,
    cells: Quota,
}

impl Host {
    /// Starts the sandbox and proves it by running one cell.
    pub async fn start(limits: HostLimits, require_seccomp: bool) -> anyhow::Result<Arc<Self>> {
        let (memory_bytes, cpu_time) = (limits.session.memory_bytes, limits.session.cpu_time);
        let settings = zygote::Settings { memory_bytes, cpu_time, require_seccomp };
        let host = Arc::new(Self {
            limits,
            sandbox: Sandbox::start(settings, limits.memory_bytes).await?,
            reuse: Quota::new("waiting processes", WAITING_FOR_REUSE),
            sessions: Quota::new("host's sessions", limits.sessions),
            cells: Quota::new("host's open cells", limits.open_cells),
        });
        host.clone().run_trial_cell().await?;
        Ok(host)
    }

    pub fn admit_session(&self) -> Result<Slot, Refusal> {
        self.admit_work()?;
        self.sessions.take()
    }

    pub fn admit_cell(&self) -> Result<Slot, Refusal> {
        self.admit_work()?;
        self.cells.take()
    }

    /// Refuses anything that would hold more memory while the budget is used up.
    pub fn admit_work(&self) -> Result<(), Refusal> {
        self.sandbox.memory_exhausted().map_or(Ok(()), |limit| Err(Refusal::Exhausted(limit)))
    }

    async fn run_trial_cell(self: Arc<Self>) -> anyhow::Result<()> {
        let settings = Settings::new(self.limits.session);
        let request = Execute {
            execution_id: "trial".into(),
            tool_call_id: String::new(),
            source: "text(6*7)".into(),
            catalog: Arc::default(),
            slot: self.admit_cell()?,
        };
        let mut driver = Driver::<()>::new(self, settings, Store::default());
        driver.session.execute(Instant::now(), request)?;
        driver.session.drain(Instant::now(), None);
        let outcome = driver.next_outcome().await;
        if let State::Finished { result: Err(failure), .. } = outcome.state {
            bail!("the trial cell failed: {}", failure.message);
        }
        let output = outcome.output.render(None);
        ensure!(output == [Content::Text("42".into())], "the trial cell printed {output:?}");
        Ok(())
    }
}
