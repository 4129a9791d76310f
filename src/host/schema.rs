//! Checks a caller's JSON Schema in a confined process, since a small schema can take any amount of time and memory.

use std::sync::Arc;

use cellhost_frames::{Input, Report, SchemaCheck};
use cellhost_sandbox::{Assignment, CellLimits, Ending, Failure, Held, Label, Meter, ReportSink};

use super::Host;
use crate::{admission::Caller, plumbing::queue};

/// Discards reports, because only the result of a schema check matters.
struct Ignored;

impl ReportSink for Ignored {
    async fn deliver(&mut self, _: Held<Report>) {}
}

impl Host {
    /// The check runs under a cell's limits. A problem with the schema or the instance is returned as a script
    /// exception.
    pub async fn check_schema(&self, caller: &Caller, check: SchemaCheck) -> Result<(), Failure> {
        let label = Label { caller: caller.name().into(), execution: "(output schema)".into(), waits_for: None };
        let (meter, input) = (Arc::new(Meter::new(label, caller.memory())), Input::Check(Box::new(check)));
        let ((sender, inputs), bytes) = (queue::bounded(usize::MAX), input.bytes());
        // This cannot fail, because the queue has no limit.
        _ = sender.send(meter.held.hold(input, bytes), bytes);
        let limits = CellLimits::from(&self.limits.session);
        match self.sandbox.run(None, Assignment { limits, meter, inputs, measures_memory: false }, &mut Ignored).await {
            Ending::Finished(result, _) => result,
            Ending::Lost(failure) => Err(failure),
        }
    }
}
