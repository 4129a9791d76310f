//! Checks a caller's JSON Schema in a confined process, since a small schema can take any amount of time and memory.

use std::{sync::Arc, time::Duration};

use cellhost_frames::{Content, Input, LISTED_KEY_BYTES, LISTED_KEYS, Report, SchemaCheck};
use cellhost_sandbox::{Assignment, CellLimits, Ending, Failure, Held, Label, Meter, ReportSink, Worker};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::Host;
use crate::{admission::Caller, plumbing::queue};

/// How long a process waits for the next check.
const KEPT_TIME: Duration = Duration::from_millis(500);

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
    ///
    /// `used` is a process that an earlier check for the same caller has returned.
    pub async fn check_schema(
        &self,
        caller: &Caller,
        check: SchemaCheck,
        used: Option<Worker>,
    ) -> (Result<Vec<String>, Failure>, Option<Worker>) {
        let label = Label { caller: caller.name().into(), execution: "(output schema)".into(), waits_for: None };
        let (meter, input) = (Arc::new(Meter::new(label, caller.memory())), Input::Check(Box::new(check)));
        let ((sender, inputs), bytes) = (queue::bounded(usize::MAX), input.bytes());
        // This cannot fail, because the queue has no limit.
        _ = sender.send(meter.held.hold(input, bytes), bytes);
        let limits = CellLimits::from(&self.limits.session);
        let mut keys = UndeclaredKeys::default();
        match self.sandbox.run(used, Assignment { limits, meter, inputs, measures_memory: false }, &mut keys).await {
            Ending::Finished(result, worker) => (result.map(|()| keys.0), worker),
            Ending::Lost(failure) => (Err(failure), None),
        }
    }
}

/// Runs one caller's checks, one after another. Those that follow each other closely share a process.
pub struct SchemaChecker {
    host: Arc<Host>,
    caller: Caller,
    kept: Arc<Mutex<Option<Worker>>>,
    expiry: Option<AbortOnDropHandle<()>>,
}

impl SchemaChecker {
    pub fn new(host: Arc<Host>, caller: Caller) -> Self {
        Self { host, caller, kept: Arc::default(), expiry: None }
    }

    pub async fn check(&mut self, check: SchemaCheck) -> Result<Vec<String>, Failure> {
        self.expiry.take();
        let used = self.kept.lock().take();
        let (checked, worker) = self.host.check_schema(&self.caller, check, used).await;
        if let Ok(place) = self.host.reuse.take() {
            *self.kept.lock() = worker;
            let kept = self.kept.clone();
            self.expiry = Some(AbortOnDropHandle::new(tokio::spawn(async move {
                tokio::time::sleep(KEPT_TIME).await;
                drop((kept.lock().take(), place));
            })));
        }
        checked
    }
}
