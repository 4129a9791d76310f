//! What all sessions share, and the driver that joins one session to it.

mod cell_task;
mod driver;
mod finished_calls;
mod kept_runs;
mod schema;
mod stores;

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, bail, ensure};
use cellhost_catalog::Description;
use cellhost_frames::{Content, Limit, MIB, ScriptRules};
use cellhost_sandbox::{Allowance, Charge, Meter, Sandbox, zygote};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::kept_runs::KeptRuns;
use crate::{
    admission::{
        Caller, HostLimits, JOURNAL_BYTES, Modules, Quota, Refusal, SharedCatalog, Slot, UNPACKED_CONTINUATION_BYTES,
    },
    calls::CallPolicy,
    ledger::{Ledger, LedgerOptions},
    plumbing::{heavy, json},
    session::{Event, Execute, SessionOptions, State, Store},
    telemetry,
    upstreams::{Credentials, Toolbox, Upstreams, config::UpstreamsConfig},
};

pub use self::{
    cell_task::Credit,
    driver::{Driver, Outgoing},
    schema::SchemaChecker,
    stores::{not_stored, overwritten},
};

/// How many processes, over all sessions, may wait for their session's next cell. A busy session that gets no place
/// pays for a fork with every cell, which triples its cost.
const WAITING_FOR_REUSE: usize = 512;

/// The most memory that the schemas of one request may take once parsed. The schemas of 2,000 real tools take about a
/// tenth of this.
const SCHEMA_TREE_BYTES: usize = 256 * MIB;

/// Messages up to this size may exceed the memory limit a little further, so that a caller who is short of memory can
/// still end its work.
pub const SMALL_BYTES: usize = 16 << 10;
const SMALL_MESSAGES_BYTES: usize = 8 * MIB;

/// How long the sessions of a host that stops have to close.
const CLOSING_TIME: Duration = Duration::from_secs(1);

pub struct Host {
    pub limits: HostLimits,
    pub sandbox: Sandbox,
    pub upstreams: Upstreams,
    pub policy: Arc<CallPolicy>,
    pub ledger: Arc<Ledger>,
    /// What every script can import.
    pub modules: Modules,
    pub kept_runs: KeptRuns,
    /// Cancelled when the host has been told to shut down.
    pub stopping: CancellationToken,
    /// Cancelled when the host starts to refuse new work.
    pub draining: CancellationToken,
    /// Cancelled when the host's sessions must end.
    pub closing: CancellationToken,
    drivers: TaskTracker,
    reuse: Quota,
    pub sessions: Quota,
    pub cells: Quota,
    /// Counts the cells that a shutdown waits for, and does not limit them. It leaves out the cells of the Codex that
    /// this host started, because Codex keeps cells open after their turns.
    callers_cells: Quota,
}

impl Host {
    /// Starts the sandbox, and runs one trial cell to check that it works.
    pub async fn start(
        limits: HostLimits,
        require_seccomp: bool,
        mcp: UpstreamsConfig,
        policy: CallPolicy,
        ledger: LedgerOptions,
        modules: BTreeMap<String, String>,
    ) -> anyhow::Result<Arc<Self>> {
        policy.rules.expect_servers(mcp.servers.keys().map(String::as_str));
        let (memory_bytes, cpu_time) = (limits.session.memory_bytes, limits.session.cpu_time);
        let settings = zygote::ZygoteOptions { memory_bytes, cpu_time, require_seccomp };
        let (draining, closing) = (CancellationToken::new(), CancellationToken::new());
        let host = Arc::new(Self {
            limits,
            modules: Modules::default().with(modules, &Allowance::default())?,
            sandbox: Sandbox::start(settings, limits.memory_bytes, telemetry::count_limit)
                .await
                .context("starting the sandbox")?,
            upstreams: Upstreams::new(mcp, policy.rules.clone()),
            policy: Arc::new(policy),
            kept_runs: KeptRuns::new(&limits, draining.clone()),
            stopping: CancellationToken::new(),
            draining,
            drivers: TaskTracker::new(),
            ledger: Ledger::new(ledger, closing.clone())?,
            closing,
            callers_cells: Quota::counter(),
            reuse: Quota::new(Limit::WaitingProcesses, WAITING_FOR_REUSE),
            sessions: Quota::new(Limit::HostSessions, limits.sessions),
            cells: Quota::new(Limit::HostCells, limits.open_cells),
        });
        host.clone().run_trial_cell().await.context("starting the sandbox")?;
        Ok(host)
    }

    /// Ends the sessions and the MCP servers, and waits for the audit log.
    pub async fn stop(&self) {
        self.stopping.cancel();
        self.draining.cancel();
        self.closing.cancel();
        self.drivers.close();
        _ = tokio::time::timeout(CLOSING_TIME, self.drivers.wait()).await;
        self.upstreams.stop().await;
        _ = tokio::time::timeout(CLOSING_TIME, self.ledger.close()).await;
        if let Some(audit) = &self.policy.audit {
            audit.flush().await;
        }
    }

    pub fn admit_session(&self, caller: &Caller) -> Result<Slot, Refusal> {
        self.admit_work(caller)?;
        Ok(caller.take_session()?.and(self.sessions.take()?))
    }

    pub fn admit_cell(&self, caller: &Caller) -> Result<Slot, Refusal> {
        self.admit_work(caller)?;
        // If forks are failing, evict a kept run. That frees a process and a descriptor for the new cell.
        if let Some(cause) = self.sandbox.starvation().filter(|_| !self.evict_kept_run(|_| true)) {
            return Err(Refusal::Starved(cause));
        }
        let slot = caller.take_cell()?.and(self.cells.take()?);
        Ok(if caller.is_own_codex() { slot } else { slot.and(self.callers_cells.take()?) })
    }

    /// Refuses work that would hold more memory while a budget is used up. Refuses all work during a shutdown.
    pub fn admit_work(&self, caller: &Caller) -> Result<(), Refusal> {
        if self.draining.is_cancelled() && !caller.is_own_codex() {
            return Err(Refusal::Draining);
        }
        self.memory_exhausted(caller, 0).map_or(Ok(()), |limit| Err(Refusal::Exhausted(limit)))
    }

    /// Returns the memory limit that has been reached, if any: the host's budget, or the caller's quota if it is
    /// exceeded by more than `margin`. Kept runs are evicted first, because their callers lose nothing by that.
    pub fn memory_exhausted(&self, caller: &Caller, margin: usize) -> Option<Limit> {
        let quota = caller.memory();
        while quota.overdrawn_by(margin).is_some() && self.evict_kept_run(|meter| meter.caller.id() == quota.id()) {}
        let budget = self.sandbox.memory_exhausted().filter(|_| !self.evict_kept_run(|_| true));
        budget.or_else(|| quota.overdrawn_by(margin))
    }

    /// Charges memory that is about to be taken, and refuses if it would not fit.
    pub fn reserve(&self, caller: &Caller, bytes: usize) -> Result<Charge, Refusal> {
        let charge = caller.memory().charge(bytes);
        if bytes <= MIB {
            return Ok(charge);
        }
        let budget = self.limits.memory_bytes;
        let passes_budget = || self.sandbox.memory_in_use().saturating_add(bytes) > budget;
        while passes_budget() && self.evict_kept_run(|_| true) {}
        let exhausted =
            self.memory_exhausted(caller, 0).or_else(|| passes_budget().then_some(Limit::HostMemory(budget)));
        exhausted.map_or(Ok(charge), |limit| Err(Refusal::Exhausted(limit)))
    }

    /// Sets the charge for data that is still arriving. Such data may take a caller over its quota, but in total by no
    /// more than the largest message.
    pub fn charge_in_transit(&self, caller: &Caller, charge: &Charge, bytes: usize) -> Result<(), Refusal> {
        charge.set(bytes);
        let margin = self.limits.session.message_bytes;
        let exhausted = match bytes {
            ..=SMALL_BYTES => caller.memory().overdrawn_by(margin + SMALL_MESSAGES_BYTES),
            _ => self.memory_exhausted(caller, margin),
        };
        exhausted.map_or(Ok(()), |limit| Err(Refusal::Exhausted(limit)))
    }

    /// Call this before schemas are parsed, since a tree can take a hundred times the memory of its text.
    pub fn reserve_for_schemas(&self, caller: &Caller, tree_bytes: usize) -> Result<Charge, Refusal> {
        if tree_bytes > SCHEMA_TREE_BYTES {
            return Err(Refusal::TooLarge { field: "tools".into(), limit: Limit::ParsedSchemas(SCHEMA_TREE_BYTES) });
        }
        self.reserve(caller, tree_bytes)
    }

    /// Builds the description of `exec` off the runtime. Schemas are parsed one tool at a time, so the memory charge is
    /// that of the largest tool.
    pub async fn describe(
        &self,
        caller: &Caller,
        catalog: SharedCatalog,
        rules: ScriptRules,
        max_tokens: Option<u64>,
        remarks: Vec<String>,
    ) -> Result<Description, Refusal> {
        let trees =
            catalog.own_schemas().map(|schemas| json::tree_bytes(&schemas.input) + json::tree_bytes(&schemas.output));
        let reserved = self.reserve_for_schemas(caller, heavy::run(catalog.bytes(), || trees.max().unwrap_or(0)))?;
        let described =
            heavy::queued(move || (Description::of(&catalog, rules, max_tokens, &remarks), reserved).0).await;
        // The runtime only cancels such work when it shuts down.
        Ok(described.map_err(|_| Refusal::Draining)??)
    }

    /// Starts the MCP servers that a request names.
    ///
    /// Also returns the names of the servers that `*` selected but that failed to start.
    pub async fn connect_upstreams(
        &self,
        caller: &Caller,
        credentials: &Credentials,
        names: &[String],
    ) -> Result<(Option<Toolbox>, Vec<String>), Refusal> {
        let Some(toolbox) = self.toolbox(caller, credentials, names)? else { return Ok((None, Vec::new())) };
        // The future is boxed, because it would otherwise enlarge the calling future of every session.
        let unavailable = Box::pin(toolbox.connect()).await?;
        Ok((Some(toolbox), unavailable))
    }

    /// The servers that a request names, which may not have started yet.
    pub fn toolbox(
        &self,
        caller: &Caller,
        credentials: &Credentials,
        names: &[String],
    ) -> Result<Option<Toolbox>, Refusal> {
        let found = self.upstreams.toolbox(caller, credentials, names);
        if let (Err(Refusal::McpDenied(server)), Some(audit)) = (&found, &self.policy.audit) {
            let tool = Some(format!("{server}/*"));
            let entry = crate::calls::Entry { event: "refusal", outcome: "not_granted", tool, ..Default::default() };
            audit.note(caller, &entry);
        }
        found
    }

    /// Evicts one kept run for which `among` is true. Returns whether there was such a run.
    fn evict_kept_run(&self, among: impl Fn(&Meter) -> bool) -> bool {
        self.kept_runs.take_oldest(among).inspect(|kept| self.sandbox.dismiss(&kept.meter)).is_some()
    }

    /// The size limit of a script's journal, which is in memory while the script runs.
    pub fn journal_bytes(&self, caller: &Caller) -> usize {
        let memory = self.limits.memory_bytes.min(caller.memory().limit().unwrap_or(usize::MAX));
        (memory / 4).clamp(UNPACKED_CONTINUATION_BYTES, JOURNAL_BYTES)
    }

    pub fn callers_cells(&self) -> usize {
        self.callers_cells.in_use()
    }

    async fn run_trial_cell(self: Arc<Self>) -> anyhow::Result<()> {
        let settings = SessionOptions::new(self.limits.session);
        let request = Execute {
            execution_id: "trial".into(),
            source: "text(6*7)".into(),
            slot: self.admit_cell(&Caller::default())?,
            ..Execute::default()
        };
        let mut driver = Driver::<()>::new(self.clone(), Caller::default(), settings, Store::default());
        driver.session.execute(Instant::now(), request)?;
        driver.session.drain(Instant::now(), None);
        let outcome = loop {
            match driver.next_event().await.map(|outgoing| outgoing.event) {
                Some(Event::Outcome(_, outcome)) => break outcome,
                Some(_) => {}
                None => driver.advance(&|_| Ok(())).await,
            }
        };
        if let State::Finished { result: Err(failure), .. } = outcome.state {
            bail!("the trial cell failed: {}", failure.message);
        }
        let output = outcome.output.render(None);
        ensure!(output == [Content::Text("42".into())], "the trial cell printed {output:?}");
        Ok(())
    }
}
