//! Drives a session at random, and compares its caller's account with what the allocator says that it holds.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use cellhost_catalog::{Catalog, Definition, Route, Tool, ToolKind};
use cellhost_frames::{CallResult, Content, Report};
use cellhost_sandbox::{Failure, FailureKind};
use proptest::prelude::*;
use uuid::Uuid;

use super::{
    state::{Ended, Session},
    *,
};
use crate::{
    admission::{Callers, Quotas, SessionLimits},
    calls::{CellId, Verdict},
};

/// The tables of a session and of its few cells, which do not grow with what a caller sends.
const FIXED_BYTES: i64 = 128 << 10;

#[derive(Clone, Copy, Debug)]
enum Step {
    Execute,
    Call,
    Answer,
    StoreUnderLongKey,
    OverwriteValue,
    StoreManyKeys,
    Print,
    Finish,
    Throw,
    Collect,
    Abandon,
}

struct Rig {
    session: Session<()>,
    newest: u64,
    calls: Vec<Uuid>,
}

impl Rig {
    fn apply(&mut self, step: Step, back: u64, bytes: usize) {
        let (now, cell) = (Instant::now(), CellId(self.newest.saturating_sub(back)));
        let text = || format!("\"{}\"", "x".repeat(bytes)).as_str().to_owned();
        let store = |key, json| Report::Store { key, json, wants_answer: true };
        let mut report = |report| self.session.handle_report(now, cell, report, &|_| Verdict::Send.into());
        match step {
            Step::Execute => self.execute(bytes),
            Step::Call => report(Report::Call { call: 1, tool: 0, input: Some(text()), undeclared_keys: Vec::new() }),
            Step::Answer => drop(self.calls.pop().map(|call| self.session.settle(now, call, CallResult::Json(text())))),
            Step::StoreUnderLongKey => report(store(text(), "1".into())),
            Step::OverwriteValue => report(store("k".into(), text())),
            Step::StoreManyKeys => (0..bytes / 200).for_each(|key| report(store(key.to_string(), "1".into()))),
            Step::Print => report(Report::Output(Content::Text(text()))),
            Step::Finish => self.session.handle_end(now, cell, Ended::Finished(Ok(()))),
            Step::Throw => {
                self.session.handle_end(now, cell, Ended::Finished(Err(Failure::new(FailureKind::Exception, text()))));
            }
            Step::Collect => {
                let (yield_after, yield_when) = (Duration::ZERO, YieldWhen::default());
                let observation = Observation { observer: (), arrived: now, yield_after, yield_when, budget: None };
                self.session.observe(now, cell, observation).unwrap();
                self.session.yield_now(now, cell);
            }
            Step::Abandon => self.session.abandon(now, cell),
        }
        while self.session.poll_action().is_some() {}
        while let Some(event) = self.session.poll_event() {
            if let Event::Call(call) = event {
                self.calls.push(call.invocation);
            }
        }
    }

    fn execute(&mut self, bytes: usize) {
        let tools = (0..=bytes / 500).map(|index| {
            let tool =
                Tool { name: format!("t{index}"), namespace: None, kind: ToolKind::Function, route: Route::Caller };
            Definition::new(tool, "d".repeat(100), Default::default())
        });
        let request = Execute {
            execution_id: Uuid::new_v4().to_string(),
            source: String::new(),
            catalog: crate::admission::catalogs::share(Catalog::new(tools.collect()), self.session.caller()),
            slot: Default::default(),
            ..Execute::default()
        };
        self.newest = self.session.execute(Instant::now(), request).unwrap().cell.0;
    }
}

fn steps() -> impl Strategy<Value = Vec<(Step, u64, usize)>> {
    const ALL: &[Step] = &[
        Step::Execute,
        Step::Execute,
        Step::Call,
        Step::Answer,
        Step::StoreUnderLongKey,
        Step::OverwriteValue,
        Step::OverwriteValue,
        Step::StoreManyKeys,
        Step::Print,
        Step::Finish,
        Step::Throw,
        Step::Collect,
        Step::Abandon,
    ];
    prop::collection::vec((prop::sample::select(ALL), 0..3_u64, 0..400_000_usize), 0..40)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, ..cellhost_frames::seeded() })]

    #[test]
    fn the_account_follows_the_real_memory(steps in steps()) {
        let quotas = Quotas { memory_bytes: Some(usize::MAX), ..Quotas::default() };
        let caller = Callers::new(quotas, HashMap::new()).named(&Uuid::new_v4().to_string());
        let session = Session::new(caller.clone(), SessionOptions::new(SessionLimits::default()), Store::default());
        let (mut rig, mut real) = (Rig { session, newest: 0, calls: Vec::new() }, 0);
        for (step, back, bytes) in steps {
            real += allocation_counter::measure(|| rig.apply(step, back, bytes)).bytes_current;
            let charged = caller.memory().used() as i64;
            prop_assert!(real <= charged + charged / 4 + FIXED_BYTES, "{real} bytes are held and {charged} charged");
            prop_assert!(charged <= 2 * real + FIXED_BYTES, "{charged} bytes are charged and {real} held");
        }
        drop(rig);
        prop_assert_eq!(caller.memory().used(), 0);
    }
}
