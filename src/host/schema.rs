//! Checks a caller's JSON Schema in a confined process, since a small schema can take any amount of time and memory.

use std::sync::Arc;

use cellhost_frames::{Content, Input, LISTED_KEY_BYTES, LISTED_KEYS, Report, SchemaCheck};
use cellhost_sandbox::{Assignment, CellLimits, Ending, Failure, Held, Label, Meter, ReportSink};

use super::Host;
use crate::{admission::Caller, plumbing::queue};

#[derive(Default)]
struct UndeclaredKeys(Vec<String>);

impl ReportSink for UndeclaredKeys {
    async fn deliver(&mut self, report: Held<Report>) {
        if let Report::Output(Content::Text(place)) = report.release()
            && place.len() <= LISTED_KEY_BYTES
            && self.0.len() < LISTED_KEYS
        {
            self.0.push(place);
        }
    }
}

impl Host {
    /// The check runs under a cell's limits. A problem with the schema or the instance is returned as a script
    /// exception. Otherwise it returns the places of the undeclared keys in a tool's input.
    pub async fn check_schema(&self, caller: &Caller, check: SchemaCheck) -> Result<Vec<String>, Failure> {
        let label = Label { caller: caller.name().into(), execution: "(output schema)".into(), waits_for: None };
        let (meter, input) = (Arc::new(Meter::new(label, caller.memory())), Input::Check(Box::new(check)));
        let ((sender, inputs), bytes) = (queue::bounded(usize::MAX), input.bytes());
        // This cannot fail, because the queue has no limit.
        _ = sender.send(meter.held.hold(input, bytes), bytes);
        let limits = CellLimits::from(&self.limits.session);
        let mut keys = UndeclaredKeys::default();
        match self.sandbox.run(None, Assignment { limits, meter, inputs, measures_memory: false }, &mut keys).await {
            Ending::Finished(result, _) => result.map(|()| keys.0),
            Ending::Lost(failure) => Err(failure),
        }
    }
}
