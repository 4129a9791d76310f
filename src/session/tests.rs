//! Drives the tables through arbitrary orders of events, and checks every output against the rules.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::{Duration, Instant},
};

use cellhost_catalog::{Catalog, Definition, Route, Tool, ToolKind};
use cellhost_frames::{CallResult, Content, Input, Limit, NextTimer, Origin, Place, Report, ScriptRules};
use cellhost_sandbox::{Failure, FailureKind};
use proptest::prelude::*;
use uuid::Uuid;

use super::*;
use crate::{
    admission::{Quota, Refusal, SessionLimits},
    calls::{Answer, Call, CellId, Execution, Ruling, Verdict},
    plumbing::recent::REMEMBERED_IDS,
};

const PENDING_LIMIT: usize = 3;
const CELL_LIMIT: usize = 4;

fn send(_: &Call) -> Ruling {
    Verdict::Send.into()
}

fn one() -> Answer {
    Answer::Result(CallResult::Json("1".into()))
}

#[derive(Clone, Debug)]
enum Step {
    Execute,
    /// Starts a cell with a journal, which pauses when it waits for its caller alone.
    ExecutePausing,
    Resume(prop::sample::Index),
    /// A call that the host runs itself.
    CallUpstream,
    Observe {
        millis: u64,
        output: bool,
        pending: bool,
    },
    Cancel,
    YieldNow,
    Terminate,
    Abandon,
    Answer(prop::sample::Index),
    Print,
    Call,
    Notify,
    Store,
    Idle {
        timer: bool,
    },
    Finish {
        fails: bool,
    },
    Crash,
    Pass {
        millis: u64,
    },
}

fn steps() -> impl Strategy<Value = Vec<(u64, Step)>> {
    let step = prop_oneof![
        2 => Just(Step::Execute),
        2 => Just(Step::ExecutePausing),
        3 => any::<prop::sample::Index>().prop_map(Step::Resume),
        2 => Just(Step::CallUpstream),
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
    // The number picks a cell, counting back from one past the newest, so that most steps hit a live cell.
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
    can_pause: bool,
    paused: bool,
    calls: u64,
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
    for_upstreams: HashSet<Uuid>,
    committed: HashSet<String>,
    outcomes: Vec<State>,
}

impl Rig {
    /// Under Codex's rules a call past the session's limit is refused. `pause_tests` has the queue of cellhost's own.
    fn new() -> Self {
        let limits = SessionLimits { pending_calls: PENDING_LIMIT, open_cells: CELL_LIMIT, ..SessionLimits::default() };
        let options = SessionOptions { fails_stalled: true, ..SessionOptions::under(ScriptRules::Codex, limits) };
        Self {
            session: Session::new(Default::default(), options, Store::default()),
            now: Instant::now(),
            slots: Quota::new(Limit::HostCells, CELL_LIMIT + 1),
            serial: 0,
            cells: BTreeMap::new(),
            owed: HashSet::new(),
            issued: Vec::new(),
            unanswered: HashMap::new(),
            for_upstreams: HashSet::new(),
            committed: HashSet::new(),
            outcomes: Vec::new(),
        }
    }

    fn execute(&mut self, execution_id: &str) -> Result<CellId, Refusal> {
        self.execute_with(execution_id, None)
    }

    fn execute_with(&mut self, execution_id: &str, journal: Option<Journal>) -> Result<CellId, Refusal> {
        let tools = [("t", Route::Caller), ("s", Route::Upstream)].map(|(name, route)| {
            let tool = Tool { name: name.into(), namespace: None, kind: ToolKind::Function, route };
            Definition::new(tool, String::new(), Default::default())
        });
        let catalog = Catalog::new(tools.into());
        let request = Execute {
            journal: journal.map(|journal| {
                Box::new(Journaled {
                    journal,
                    policy: PausePolicy::ForCaller,
                    most_bytes: usize::MAX,
                    began_with: None,
                })
            }),
            execution_id: execution_id.into(),
            catalog: crate::admission::catalogs::share(catalog, self.session.caller()),
            slot: self.slots.take().expect("closed cells return their slots"),
            ..Execute::default()
        };
        self.session.execute(self.now, request).map(|execution| execution.cell)
    }

    fn report(&mut self, cell: CellId, report: Report) {
        self.session.handle_report(self.now, cell, report, &send);
    }

    fn apply(&mut self, cell: CellId, step: Step) {
        self.serial += 1;
        let (now, serial) = (self.now, self.serial);
        let open_cells = self.cells.values().filter(|seen| !seen.closed).count();
        let paused: Vec<_> = self.cells.iter().filter(|(_, seen)| seen.paused).map(|(cell, _)| *cell).collect();
        let mut unknown = Seen::default();
        let seen = self.cells.get_mut(&cell).unwrap_or(&mut unknown);
        let mut notifications = 0;
        match step {
            Step::Execute => assert_eq!(self.execute(&serial.to_string()).is_ok(), open_cells < CELL_LIMIT),
            Step::ExecutePausing => {
                let place = Place { zone: String::new(), locale: String::new() };
                let origin = Origin { began: Duration::ZERO, seed: [0; 32], place };
                let journal = Journal::new(Uuid::from_u128(serial.into()), origin);
                if let Ok(cell) = self.execute_with(&serial.to_string(), Some(journal)) {
                    self.audit();
                    self.cells.get_mut(&cell).unwrap().can_pause = true;
                }
            }
            Step::Resume(index) if seen.paused => {
                seen.paused = false;
                let open: Vec<_> = self.issued.iter().filter(|id| self.unanswered.get(id) == Some(&cell)).collect();
                let answered: Vec<_> = open[..index.index(open.len() + 1)].iter().map(|&&id| id).collect();
                self.unanswered.retain(|id, _| !answered.contains(id));
                let answers = answered.into_iter().map(|id| (id, one())).collect();
                self.session.resume(now, cell, Resume { answers, ..Resume::default() }, &send);
            }
            Step::Resume(_) => {}
            // The process of a paused cell is idle, so it reports nothing.
            Step::Print | Step::Call | Step::CallUpstream | Step::Notify | Step::Store if seen.paused => {}
            Step::Observe { pending: true, .. } if seen.paused => {}
            Step::Observe { millis, output, pending } => {
                let (yield_after, yield_when) =
                    (Duration::from_millis(millis), YieldWhen { output, pending, asking: false });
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
                self.session.abandon(now, cell);
            }
            Step::Answer(_) if self.issued.is_empty() => {
                assert!(self.session.answer(now, Uuid::nil(), one(), &send).is_err());
            }
            // A paused cell gets its answers with `resume`.
            Step::Answer(index)
                if self.unanswered.get(index.get(&self.issued)).is_some_and(|cell| paused.contains(cell)) => {}
            Step::Answer(index) => {
                let invocation = *index.get(&self.issued);
                let is_the_hosts =
                    self.unanswered.remove(&invocation).is_some() && self.for_upstreams.contains(&invocation);
                let by_caller = self.session.answer(now, invocation, one(), &send);
                assert_eq!(by_caller.is_err(), is_the_hosts, "a caller cannot answer a call that the host runs");
                assert_eq!(self.session.settle(now, invocation, CallResult::Json("1".into())), Ok(()));
            }
            Step::Print => {
                let text = seen.printed.to_string();
                seen.printed += u32::from(seen.running);
                self.report(cell, Report::Output(Content::Text(text)));
            }
            Step::Call | Step::CallUpstream => {
                seen.calls += 1;
                let (call, tool) = (seen.calls, usize::from(matches!(step, Step::CallUpstream)));
                seen.unsettled.insert(call);
                self.report(cell, Report::Call { call, tool, input: None, undeclared_keys: Vec::new() });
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
                Action::Record(..) => {}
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
                    self.for_upstreams.extend((call.tool.route == Route::Upstream).then_some(call.invocation));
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
                Event::AtRest(cell) => {
                    let outcome = self.session.paused_outcome(self.now, cell).unwrap();
                    self.session.finish_pausing(self.now, cell, outcome, None);
                }
                Event::Ended(ending) => assert!(self.cells[&ending.cell].can_pause),
                other @ (Event::Output { .. }
                | Event::Load { .. }
                | Event::Interrupted(..)
                | Event::LoadFinishedCalls { .. }
                | Event::DropFinishedCalls(_)) => panic!("{other:?}"),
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
            assert!(calls.iter().all(|call| call.tool.route == Route::Caller), "no host-run call is left open");
            let seen = self.open(&execution);
            assert!(!seen.can_pause || !std::mem::replace(&mut seen.paused, true), "a pause is announced once");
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
    #![proptest_config(cellhost_frames::seeded())]

    #[test]
    fn any_order_of_events_keeps_the_rules(steps in steps()) {
        let mut rig = Rig::new();
        for (back, step) in steps {
            rig.apply(CellId((rig.cells.len() as u64 + 1).saturating_sub(back)), step);
        }
        rig.session.drain(rig.now, None);
        rig.audit();
        prop_assert!(rig.unanswered.iter().all(|(id, cell)| rig.for_upstreams.contains(id) || rig.cells[cell].paused));
        rig.apply(CellId(0), Step::Pass { millis: 300_000 });

        prop_assert!(rig.session.is_drained() && rig.session.poll_timeout().is_none());
        prop_assert!(rig.owed.is_empty() && rig.cells.values().all(|seen| seen.closed));
        prop_assert_eq!(rig.session.store().export::<HashMap<_, _>>().into_keys().collect::<HashSet<_>>(), rig.committed);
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
        rig.session.abandon(rig.now, cell);
    }
    assert_eq!(rig.execute("1"), Err(Refusal::IdReused("execution_id")));
    assert!(rig.execute("0").is_ok());
}

#[test]
fn a_lying_process_ends_only_its_own_cell() {
    let lies = [
        Report::Call { call: 1, tool: 9, input: None, undeclared_keys: Vec::new() },
        Report::Call { call: 1, tool: 0, input: Some("{".into()), undeclared_keys: Vec::new() },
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
        assert_eq!(rig.session.store().bytes(), 0);
    }
}
