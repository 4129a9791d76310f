//! Puts a continuation of an earlier release into the ledger, once. It is then a pause like any other.

use std::collections::HashSet;

use cellhost_frames::Limit;

use super::{
    Runs,
    output::RunOutput,
    records::{JournalWriter, Opened},
    restore::open,
    snapshot::Snapshot,
};
use crate::{
    admission::{Caller, Refusal, UNPACKED_CONTINUATION_BYTES},
    calls::CallState,
    ledger::{self, Handle, NewRun, Position, RunState, import::OldPause},
    plumbing::heavy,
    session::{DEFAULT_BUDGET, Journal, Step, Usage},
};

impl Runs {
    /// The handle of the pause, whether this use of the continuation is the first or not.
    pub(super) async fn import(&self, caller: &Caller, bytes: Vec<u8>) -> Result<Handle, Refusal> {
        let (host, ledger) = (&self.host, &self.host.ledger);
        host.admit_work(caller)?;
        let OldPause { version, packed, is_sealed, output, asked } =
            heavy::run(bytes.len(), || ledger::import::unwrap(bytes, caller, &self.seals))?;
        let limit = (Limit::UnpackedContinuation(UNPACKED_CONTINUATION_BYTES), UNPACKED_CONTINUATION_BYTES);
        let (Opened { plan, mut journal, spent, weight }, _charge) = open(host, caller, packed, limit).await?;
        let pause = journal.pause.filter(|_| version > 1 || !journal.calls.is_empty());
        let pause = pause.ok_or_else(|| Refusal::BadContinuation("is damaged: it has no call".into()))?;
        if !is_sealed {
            forget_unused_approvals(&mut journal);
        }
        let asked: HashSet<_> = asked.into_iter().collect();
        for call in journal.calls.iter_mut().filter(|call| asked.contains(&call.invocation)) {
            call.state = CallState::Asking;
        }
        let position = Position { steps: 1, calls: journal.calls.len(), releases: journal.releases.len() };
        let handle = Handle { run: journal.run, position };
        if ledger.run_with_id(journal.run).await?.is_some() {
            return Ok(handle);
        }

        let owner = ledger.owner(caller);
        ledger.check_room_for_run(&owner).await?;
        let commit = heavy::run(weight, || {
            let budget = plan.max_output_tokens.map_or(DEFAULT_BUDGET, Into::into);
            let mut printed = RunOutput::new(plan.rules, budget, host.limits.session.output_bytes);
            let mut writer = JournalWriter::default();
            writer.note_plan(&plan, &journal);
            writer.catch_up(&journal);
            writer.note_pause(pause, spent);
            let step = ledger::Step { records: writer.take_chunk(), output: printed.add(output.into_iter().collect()) };
            Snapshot::new(&printed, Usage::default()).to_commit(RunState::Pending, step)
        });
        ledger.create_run(NewRun { id: journal.run, owner, name: None, is_import: true }, &commit).await?;
        Ok(handle)
    }
}

/// Whoever held the continuation could have written these approvals into it. A call with a result is never sent again,
/// so its approval can stay, but it covers no other call.
fn forget_unused_approvals(journal: &mut Journal) {
    let settled = journal.steps.iter().filter_map(|step| match step {
        Step::Settle { call, .. } => Some(*call),
        Step::Wake { .. } | Step::Hold { .. } => None,
    });
    let settled: HashSet<_> = settled.collect();
    journal.releases.retain(|release| settled.contains(&release.call));
    for release in &mut journal.releases {
        release.rest_of_cell = false;
    }
}
