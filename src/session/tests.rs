//! Drives the tables through arbitrary orders of events, and holds all that comes out against the rules.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use proptest::{prelude::*, test_runner::RngSeed};
use uuid::Uuid;

use super::{
    events::{Action, Execution},
    state::{Ended, Session},
    *,
};
use crate::{
    content::Content,
    limits::SessionLimits,
    quota::Quota,
    recent::REMEMBERED_IDS,
    refusal::Refusal,
    sandbox::frame::{CallResult, Failure, FailureKind, Input, NextTimer, Report},
    tools::{Catalog, Definition, Tool, ToolKind},
};

const PENDING_LIMIT: usize = 3;
const CELL_LIMIT: usize = 4;

pub fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() }
}

#[derive(Clone, Debug)]
enum Step {
    Execute,
    Observe { millis: u64, output: bool, pending: bool },
    Cancel,
    YieldNow,
    Terminate,
    Abandon,
    Answer(prop::sample::Index),
    Print,
    Call,
    Notify,
    Store,
    Idle { timer: bool },
    Finish { fails: bool },
    Crash,
    Pass { millis: u64 },
}

fn steps() -> impl Strategy<Value = Vec<(u64, Step)>> {
    let step = prop_oneof![
        3 => Just(Step::Execute),
        4 => (0..50_u64, any::<[bool; 2]>()).prop_map(|(millis, [output, pending])| Step::Observe { millis, output, pending }),
        2 => Just(Step::Cancel),
        1 => Just(Step::YieldNow),
        1 => Just(Step::Terminate),
        1 => Just(Step::Abandon),
        3 => any::<prop::sample::Index>().prop_map(Step::Answer),
        5 => Just(Step::Print),
        5 => Just(Step::Call),
        2 => Just(Step::Notify),
        2 => Just(Step::Store),
        3 => any::<bool>().prop_map(|timer| Step::Idle { timer }),
        2 => any::<bool>().prop_map(|fails| Step::Finish { fails }),
        1 => Just(Step::Crash),
        2 => (0..40_u64).prop_map(|millis| Step::Pass { millis }),
    ];
    // The number counts back from one past the newest cell, so most steps hit a live one.
    prop::collection::vec((0..5_u64, step), 0..150)
}

/// What an outsider can tell of one cell.
#[derive(Default)]
struct Seen {
    running: bool,
    closed: bool,
    abandoned: bool,
    observer: Option<u32>,
    printed: u32,
    delivered: u32,
    sequence: u64,
    inputs: u64,
    unsettled: HashSet<u64>,
    stored: bool,
}

struct Rig {
    session: Session<u32>,
    now: Instant,
    slots: Quota,
    serial: u32,
    cells: BTreeMap<CellId, Seen>,
    /// Observers that are owed exactly one outcome.
    owed: HashSet<u32>,
    issued: Vec<Uuid>,
    unanswered: HashMap<Uuid, CellId>,
    committed: HashSet<String>,
    outcomes: Vec<State>,
}

impl Rig {
    fn new() -> Self {
        let limits = SessionLimits { pending_calls: PENDING_LIMIT, open_cells: CELL_LIMIT, ..SessionLimits::default() };
        Self {
            session: Session::new(Default::default(), Settings::new(limits), Store::default()),
            now: Instant::now(),
            slots: Quota::new("cells", CELL_LIMIT + 1),
            serial: 0,
            cells: BTreeMap::new(),
            owed: HashSet::new(),
            issued: Vec::new(),
            unanswered: HashMap::new(),
            committed: HashSet::new(),
            outcomes: Vec::new(),
        }
    }

    fn execute(&mut self, execution_id: &str) -> Result<CellId, Refusal> {
        let tool = Tool { name: "t".into(), namespace: None, kind: ToolKind::Function, is_mcp: false };
        let catalog = Catalog::new(vec![Definition::new(tool, String::new(), Default::default())]);
        let request = Execute {
            journal: None,
            execution_id: execution_id.into(),
            tool_call_id: String::new(),
            source: String::new(),
            catalog: Arc::new(catalog),
            slot: self.slots.take().expect("closed cells return their slots"),
            parent: None,
        };
        self.session.execute(self.now, request).map(|execution| execution.cell)
    }

    fn report(&mut self, cell: CellId, report: Report) {
        self.session.handle_report(self.now, cell, report, &|_| Ok(()));
    }

    fn apply(&mut self, cell: CellId, step: Step) {
        self.serial += 1;
        let (now, serial) = (self.now, self.serial);
        let open_cells = self.cells.values().filter(|seen| !seen.closed).count();
        let mut unknown = Seen::default();
        let seen = self.cells.get_mut(&cell).unwrap_or(&mut unknown);
        let mut notifications = 0;
        match step {
            Step::Execute => assert_eq!(self.execute(&serial.to_string()).is_ok(), open_cells < CELL_LIMIT),
            Step::Observe { millis, output, pending } => {
                let (yield_after, yield_when) = (Duration::from_millis(millis), YieldWhen { output, pending });
                let observation = Observation { observer: serial, arrived: now, yield_after, yield_when, budget: None };
                let accepted = self.session.observe(now, cell, observation).is_ok();
                assert_eq!(accepted, seen.observer.is_none(), "a cell has one observer");
                if accepted {
                    self.owed.insert(serial);
                    seen.observer = (!seen.closed).then_some(serial);
                }
            }
            Step::Cancel => {
                assert_eq!(self.session.cancel_observation(cell), seen.observer);
                seen.observer.take().map(|observer| self.owed.remove(&observer));
            }
            Step::YieldNow => self.session.yield_now(now, cell),
            Step::Terminate => {
                self.owed.insert(serial);
                self.session.terminate(now, cell, serial, now, None);
            }
            Step::Abandon => {
                seen.abandoned = true;
                seen.observer.take().map(|observer| self.owed.remove(&observer));
                self.session.abandon(cell);
            }
            Step::Answer(_) if self.issued.is_empty() => {
                assert!(self.session.complete(Uuid::nil(), CallResult::TooManyPending).is_err());
            }
            Step::Answer(index) => {
                let invocation = *index.get(&self.issued);
                self.unanswered.remove(&invocation);
                assert_eq!(self.session.complete(invocation, CallResult::Json("1".into())), Ok(()));
            }
            Step::Print => {
                let text = seen.printed.to_string();
                seen.printed += u32::from(seen.running);
                self.report(cell, Report::Output(Content::Text(text)));
            }
            Step::Call => {
                seen.unsettled.insert(serial.into());
                self.report(cell, Report::Call { call: serial.into(), tool: 0, input: None });
            }
            Step::Notify => {
                notifications = usize::from(seen.running && self.unanswered.len() < PENDING_LIMIT);
                self.report(cell, Report::Notify("n".into()));
            }
            Step::Store => {
                seen.stored |= seen.running;
                self.report(cell, Report::Store { key: cell.to_string(), json: "1".into(), wants_answer: false });
            }
            Step::Idle { timer } => {
                let inputs = seen.inputs;
                self.report(
                    cell,
                    Report::Idle {
                        inputs,
                        next_timer: timer.then_some(NextTimer {
                            id: 1,
                            due: Duration::ZERO,
                            delay: Duration::from_millis(9),
                        }),
                    },
                );
            }
            Step::Finish { fails } => {
                if seen.running && seen.stored {
                    self.committed.insert(cell.to_string());
                }
                let result = if fails { Err(Failure::new(FailureKind::Exception, "")) } else { Ok(()) };
                self.session.handle_end(now, cell, Ended::Finished(result));
            }
            Step::Crash => self.session.handle_end(now, cell, Ended::Aborted(Failure::protocol("crash"))),
            Step::Pass { millis } => {
                self.now += Duration::from_millis(millis);
                self.session.handle_timeout(self.now);
            }
        }
        assert_eq!(self.audit(), notifications, "notifications share the limit of calls");
    }

    /// Checks all that the session has put out, and counts its notifications.
    fn audit(&mut self) -> usize {
        while let Some(action) = self.session.poll_action() {
            match action {
                Action::Start(cell, ..) => {
                    assert!(self.cells.insert(cell, Seen { running: true, ..Seen::default() }).is_none());
                }
                Action::Send(cell, input) => {
                    let seen = self.cells.get_mut(&cell).unwrap();
                    assert!(seen.running);
                    seen.inputs += 1;
                    if let Input::Settle { call, .. } = input {
                        assert!(seen.unsettled.remove(&call), "a promise settles once");
                    }
                }
                Action::Stop(cell) => assert!(std::mem::take(&mut self.cells.get_mut(&cell).unwrap().running)),
            }
        }
        let (mut notifications, mut terminated) = (0, None);
        while let Some(event) = self.session.poll_event() {
            match event {
                Event::Call(call) => {
                    let seen = self.open(&call.execution);
                    seen.sequence += 1;
                    assert_eq!(call.sequence, seen.sequence);
                    self.issued.push(call.invocation);
                    assert!(self.unanswered.insert(call.invocation, call.execution.cell).is_none());
                    assert!(self.unanswered.len() <= PENDING_LIMIT);
                }
                Event::CallCancelled { execution, invocation } => {
                    self.open(&execution);
                    assert_eq!(self.unanswered.remove(&invocation), Some(execution.cell), "cancelled once, if open");
                }
                Event::Notification { execution, .. } => {
                    self.open(&execution);
                    notifications += 1;
                }
                Event::Outcome(observer, outcome) => self.audit_outcome(observer, *outcome, &mut terminated),
                Event::Closed { execution, final_sequence } => {
                    let seen = self.open(&execution);
                    seen.closed = true;
                    assert_eq!((final_sequence, seen.running, seen.observer), (seen.sequence, false, None));
                    assert!(seen.abandoned || seen.delivered == seen.printed, "no output is lost");
                    assert!(!self.unanswered.values().any(|&cell| cell == execution.cell));
                }
            }
        }
        notifications
    }

    fn audit_outcome(&mut self, observer: Option<u32>, outcome: Outcome, terminated: &mut Option<Vec<Content>>) {
        assert!(observer.is_none_or(|observer| self.owed.remove(&observer)), "one outcome for each observer");
        assert_eq!(matches!(outcome.state, State::Missing), outcome.execution.is_none());
        self.outcomes.push(outcome.state.clone());
        let Some(execution) = outcome.execution else { return };
        if let State::Pending(calls) = &outcome.state {
            let open = self.unanswered.values().filter(|&&cell| cell == execution.cell).count();
            assert!(!calls.is_empty() && calls.len() == open);
        }
        let seen = self.open(&execution);
        seen.observer.take_if(|waiting| Some(*waiting) == observer);
        let items = outcome.output.render(None);
        if let Some(first) = terminated {
            return assert_eq!(&items, first, "terminate gives the observer the same output");
        }
        for item in &items {
            assert_eq!(item, &Content::Text(seen.delivered.to_string()), "output comes once, in order");
            seen.delivered += 1;
        }
        *terminated = matches!(outcome.state, State::Terminated).then_some(items);
    }

    fn open(&mut self, execution: &Execution) -> &mut Seen {
        self.cells.get_mut(&execution.cell).filter(|seen| !seen.closed).expect("nothing follows a cell's closing")
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_order_of_events_keeps_the_rules(steps in steps()) {
        let mut rig = Rig::new();
        for (back, step) in steps {
            rig.apply(CellId((rig.cells.len() as u64 + 1).saturating_sub(back)), step);
        }
        rig.session.drain(rig.now, None);
        rig.audit();
        prop_assert!(rig.unanswered.is_empty());
        rig.apply(CellId(0), Step::Pass { millis: 300_000 });

        prop_assert!(rig.session.is_drained() && rig.session.poll_timeout().is_none());
        prop_assert!(rig.owed.is_empty() && rig.cells.values().all(|seen| seen.closed));
        prop_assert_eq!(rig.session.store().export().map(|(key, _)| key).collect::<HashSet<_>>(), rig.committed);
    }
}

#[test]
fn an_unobserved_result_is_held_with_its_wait() {
    let mut rig = Rig::new();
    let observe = Step::Observe { millis: 0, output: false, pending: false };
    for step in [Step::Execute, Step::Finish { fails: true }, Step::Pass { millis: 70 }, observe.clone(), observe] {
        rig.apply(CellId(1), step);
    }
    let [State::Finished { result: Err(failure), held }, State::Missing] = &rig.outcomes[..] else {
        panic!("{:?}", rig.outcomes)
    };
    assert_eq!((failure.message.as_str(), *held), ("", Duration::from_millis(70)));
}

#[test]
fn the_newest_finished_executions_are_remembered() {
    let mut rig = Rig::new();
    for serial in 0..=REMEMBERED_IDS {
        let cell = rig.execute(&serial.to_string()).unwrap();
        rig.session.abandon(cell);
    }
    assert_eq!(rig.execute("1"), Err(Refusal::IdReused("execution_id")));
    assert!(rig.execute("0").is_ok());
}

#[test]
fn a_lying_process_ends_only_its_own_cell() {
    let lies = [
        Report::Call { call: 1, tool: 9, input: None },
        Report::Call { call: 1, tool: 0, input: Some("{".into()) },
        Report::Store { key: "k".into(), json: "nope".into(), wants_answer: true },
        Report::Store { key: "k".repeat(33 << 20), json: "1".into(), wants_answer: false },
    ];
    for lie in lies {
        let mut rig = Rig::new();
        rig.apply(CellId(0), Step::Execute);
        rig.apply(CellId(0), Step::Execute);
        rig.report(CellId(1), lie);
        rig.audit();
        assert_eq!(rig.cells.values().map(|seen| seen.running).collect::<Vec<_>>(), [false, true]);
        assert_eq!(rig.session.store().export().count(), 0);
    }
}
