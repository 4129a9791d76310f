//! Takes scripts through approvals, pauses, replays and crashes in arbitrary orders. The test stands in for the process,
//! the ledger and the caller, and checks that nothing is done twice or without its approval.

use std::{
    collections::{BTreeMap, HashMap, HashSet, VecDeque},
    time::{Duration, Instant},
};

use cellhost_catalog::{Catalog, Definition, Route, Tool, ToolKind};
use cellhost_frames::{CallError, CallResult, Delivery, Input, Marks, Origin, Place, Report, Schemas};
use proptest::{prelude::*, sample::Index};
use uuid::Uuid;

use super::*;
use crate::{
    admission::{SessionLimits, catalogs},
    calls::{Answer, Approval, Call, CallState, CellId, Ruling, Verdict},
};

/// Each tool's route, whether it only reads, and whether it asks.
const TOOLS: [(Route, bool, bool); 6] = [
    (Route::Caller, false, false),
    (Route::Caller, true, false),
    (Route::Caller, false, true),
    (Route::Upstream, false, false),
    (Route::Upstream, true, false),
    (Route::Upstream, false, true),
];
/// A script makes at most this many calls at once, and the session has room for no more than that in all.
const BATCH: usize = 3;
const SCRIPTS: usize = 2;

/// The gate's rules, in brief.
fn judge(call: &Call) -> Ruling {
    let verdict = if call.state == CallState::Sent && !call.marks.read_only {
        Verdict::Refuse(CallError::cut_off("the host stopped"))
    } else if call.marks.ask && call.approval != Approval::Given {
        Verdict::Ask
    } else {
        Verdict::Send
    };
    Ruling { is_read_only: call.marks.read_only, ..verdict.into() }
}

#[derive(Clone, Copy, Debug)]
enum Move {
    /// The process handles its inputs, and then is idle.
    Work,
    Commit,
    Answer(Index, Choice),
    Suspend,
    Resume(PausePolicy),
    Crash,
}

#[derive(Clone, Copy, Debug)]
enum Choice {
    Yes,
    No,
    Ask,
}

/// One script, through all of its lives.
struct Script {
    /// It makes the calls of a batch together, and waits for all of them.
    batches: Vec<Vec<usize>>,
    journal: Journal,
    cut_off: Option<CutOff>,
    life: Option<Life>,
    has_ended: bool,
    /// The calls as the caller or the upstream last saw them.
    seen: BTreeMap<Uuid, Call>,
    /// Answers that wait for the next resumption.
    answers: Vec<(Uuid, Answer)>,
}

/// One cell of a script.
struct Life {
    cell: CellId,
    policy: PausePolicy,
    is_replaying: bool,
    inputs: VecDeque<Input>,
    inputs_handled: u64,
    batches_begun: usize,
    calls_made: u64,
    unsettled: HashSet<u64>,
}

struct Rig {
    session: Session<()>,
    scripts: Vec<Script>,
    lives: usize,
    times_sent: HashMap<Uuid, usize>,
    approved: HashSet<Uuid>,
    /// Declines that the ledger has.
    declined: HashSet<Uuid>,
}

fn new_session() -> Session<()> {
    let limits = SessionLimits { pending_calls: BATCH, ..SessionLimits::default() };
    Session::new(
        Default::default(),
        SessionOptions { can_approve: true, ..SessionOptions::new(limits) },
        Store::default(),
    )
}

impl Rig {
    fn new(programs: Vec<Vec<Vec<usize>>>) -> Self {
        let scripts = programs.into_iter().zip(1..).map(|(batches, number)| {
            let origin =
                Origin { began: Duration::ZERO, seed: [0; 32], place: Place { zone: "".into(), locale: "".into() } };
            let journal = Journal::new(Uuid::from_u128(number), origin);
            Script {
                batches,
                journal,
                cut_off: None,
                life: None,
                has_ended: false,
                seen: BTreeMap::new(),
                answers: Vec::new(),
            }
        });
        let (lives, times_sent, approved, declined) = Default::default();
        Self { session: new_session(), scripts: scripts.collect(), lives, times_sent, approved, declined }
    }

    fn apply(&mut self, index: usize, step: Move) {
        let cell = self.scripts[index].life.as_ref().map(|life| life.cell);
        match (step, cell) {
            (Move::Work, Some(_)) => self.work(index),
            (Move::Commit, Some(cell)) if self.session.needs_commit(cell) => {
                self.commit(index, false);
                self.session.note_committed(cell);
            }
            (Move::Answer(which, choice), _) => self.answer(index, which, choice),
            (Move::Suspend, Some(cell)) => _ = self.session.begin_suspending(Instant::now(), cell),
            (Move::Resume(policy), None) if !self.scripts[index].has_ended => self.begin_life(index, policy),
            (Move::Crash, _) => {
                self.session = new_session();
                self.scripts.iter_mut().for_each(|script| script.life = None);
            }
            _ => {}
        }
        self.audit();
    }

    fn begin_life(&mut self, index: usize, policy: PausePolicy) {
        let tools = TOOLS.iter().enumerate().map(|(number, &(route, read_only, ask))| {
            let tool = Tool { name: format!("t{number}"), namespace: None, kind: ToolKind::Function, route };
            Definition::new(
                tool,
                String::new(),
                Schemas { marks: Marks { read_only, ask, ..Marks::default() }, ..Schemas::default() },
            )
        });
        self.lives += 1;
        let journal = self.scripts[index].journal.clone();
        let is_replaying = journal.pause.is_some();
        let execute = Execute {
            execution_id: self.lives.to_string(),
            catalog: catalogs::share(Catalog::new(tools.collect()), self.session.caller()),
            journal: Some(Box::new(Journaled { journal, policy, most_bytes: usize::MAX, began_with: None })),
            ..Execute::default()
        };
        let cell = self.session.execute(Instant::now(), execute).unwrap().cell;
        self.session.enter_ledger(cell);
        let (inputs, inputs_handled, batches_begun, calls_made, unsettled) = Default::default();
        self.scripts[index].life =
            Some(Life { cell, policy, is_replaying, inputs, inputs_handled, batches_begun, calls_made, unsettled });
    }

    fn work(&mut self, index: usize) {
        let Script { batches, life: Some(life), .. } = &mut self.scripts[index] else { return };
        let now = Instant::now();
        loop {
            if life.unsettled.is_empty() {
                let Some(batch) = batches.get(life.batches_begun) else {
                    return self.session.handle_end(now, life.cell, Ended::Finished(Ok(())));
                };
                life.batches_begun += 1;
                for &tool in batch {
                    life.calls_made += 1;
                    life.unsettled.insert(life.calls_made);
                    self.session.handle_report(
                        now,
                        life.cell,
                        Report::Call { call: life.calls_made, tool, input: None, undeclared_keys: Vec::new() },
                        &judge,
                    );
                }
            }
            let Some(input) = life.inputs.pop_front() else { break };
            life.inputs_handled += 1;
            if let Input::Settle { call, .. } = input {
                assert!(life.unsettled.remove(&call), "a promise settles once");
            }
        }
        self.session.handle_report(
            now,
            life.cell,
            Report::Idle { inputs: life.inputs_handled, next_timer: None },
            &judge,
        );
    }

    /// Answers a call as it was last seen, which may be long ago.
    fn answer(&mut self, index: usize, which: Index, choice: Choice) {
        let script = &mut self.scripts[index];
        let Some(call) = script.seen.values().nth(which.index(script.seen.len().max(1))).cloned() else { return };
        let result = CallResult::Json("1".into());
        let answer = match (call.state, choice) {
            _ if call.is_with_upstream() => {
                // An upstream answers only the host that has called it.
                if script.life.as_ref().is_some_and(|life| !life.is_replaying) {
                    _ = self.session.settle(Instant::now(), call.invocation, result);
                }
                return;
            }
            (CallState::Asking, Choice::No) => Answer::Result(CallError::new(Delivery::Failed, "no").into()),
            (CallState::Asking, _) => Answer::Approve { rest_of_cell: false },
            (_, Choice::Ask) if call.approval != Approval::Given && !call.is_repeated => {
                // The caller has not carried the call out.
                self.times_sent.remove(&call.invocation);
                script.seen.remove(&call.invocation);
                Answer::Ask
            }
            _ => Answer::Result(result),
        };
        if let Answer::Approve { .. } = answer {
            self.approved.insert(call.invocation);
        }
        match &script.life {
            Some(life) if life.policy.has_stream() => {
                _ = self.session.answer(Instant::now(), call.invocation, answer, &judge)
            }
            Some(_) => {}
            None => script.answers.push((call.invocation, answer)),
        }
    }

    fn commit(&mut self, index: usize, is_pause: bool) {
        let script = &mut self.scripts[index];
        let life = script.life.as_ref().unwrap();
        script.journal = Journal { pause: Some(Pause::default()), ..self.session.journal(life.cell).unwrap().clone() };
        script.cut_off = (!is_pause).then_some(CutOff { had_stream: life.policy.has_stream() });
        for step in &script.journal.steps {
            if let Step::Settle { call, result: CallResult::Failed(error) } = step
                && error.message.contains("declined")
            {
                self.declined.insert(script.journal.calls[*call as usize - 1].invocation);
            }
        }
    }

    fn script_of(&self, cell: CellId) -> Option<usize> {
        self.scripts.iter().position(|script| script.life.as_ref().is_some_and(|life| life.cell == cell))
    }

    fn audit(&mut self) {
        loop {
            self.session.send_queued(Instant::now(), &judge);
            while let Some(action) = self.session.poll_action() {
                if let Action::Send(cell, input) = action
                    && let Some(index) = self.script_of(cell)
                {
                    self.scripts[index].life.as_mut().unwrap().inputs.push_back(input);
                }
            }
            match self.session.poll_event() {
                None => return,
                Some(Event::Call(call)) => {
                    let Some(index) = self.script_of(call.execution.cell) else { continue };
                    if call.is_with_upstream() || self.scripts[index].life.as_ref().unwrap().policy.has_stream() {
                        self.see(index, call);
                    }
                }
                Some(Event::AtRest(cell)) => self.handle_rest(self.script_of(cell).unwrap()),
                Some(Event::Ended(ending)) => {
                    assert_eq!(ending.result, Ok(()));
                    let index = self.script_of(ending.cell).unwrap();
                    (self.scripts[index].has_ended, self.scripts[index].life) = (true, None);
                    self.session.abandon(Instant::now(), ending.cell);
                }
                Some(_) => {}
            }
        }
    }

    fn see(&mut self, index: usize, call: Call) {
        let is_carried_out = call.is_with_upstream() || (call.is_with_caller() && !call.is_repeated);
        if is_carried_out {
            assert!(!call.marks.ask || self.approved.contains(&call.invocation), "sent without its approval");
            assert!(!self.declined.contains(&call.invocation), "sent after it was declined");
            let times = self.times_sent.entry(call.invocation).or_default();
            *times += 1;
            assert!(*times == 1 || call.marks.read_only, "sent twice: {call:?}");
        }
        self.scripts[index].seen.insert(call.invocation, call);
    }

    fn handle_rest(&mut self, index: usize) {
        let (now, script) = (Instant::now(), &mut self.scripts[index]);
        let life = script.life.as_mut().unwrap();
        let cell = life.cell;
        if std::mem::take(&mut life.is_replaying) {
            let mut answers = std::mem::take(&mut script.answers);
            answers.retain(|answer| self.session.sift_answers(cell, &mut vec![answer.clone()], None).is_ok());
            self.session.sift_answers(cell, &mut answers, None).unwrap();
            let resume = Resume { answers, cut_off: script.cut_off, repeats_calls: true, ..Resume::default() };
            return self.session.resume(now, cell, resume, &judge);
        }
        let has_stream = life.policy.has_stream();
        self.commit(index, true);
        self.session.note_committed(cell);
        let outcome = self.session.paused_outcome(now, cell).unwrap();
        assert!(!outcome.open_calls().iter().any(Call::is_with_upstream), "a pause has no call under way");
        if !has_stream {
            // A call that waits for room in the session is for a later response.
            for call in outcome.open_calls().iter().filter(|call| call.state != CallState::Deferred) {
                self.see(index, call.clone());
            }
        }
        self.session.finish_pausing(now, cell, outcome, None);
        self.session.give_back(now, cell);
        self.scripts[index].life = None;
    }

    /// Answers every call that is open, until the scripts have ended.
    fn finish(&mut self) {
        for _ in 0..200 {
            for index in 0..self.scripts.len() {
                for step in [Move::Resume(PausePolicy::OnRequest), Move::Work, Move::Commit] {
                    self.apply(index, step);
                }
                let Some(cell) =
                    self.scripts[index].life.as_ref().filter(|life| !life.is_replaying).map(|life| life.cell)
                else {
                    continue;
                };
                for call in Vec::from_iter(self.session.open_calls(cell).cloned()) {
                    match call.state {
                        CallState::Asking => {
                            self.approved.insert(call.invocation);
                            _ = self.session.answer(
                                Instant::now(),
                                call.invocation,
                                Answer::Approve { rest_of_cell: false },
                                &judge,
                            );
                        }
                        CallState::Sent => {
                            _ = self.session.settle(Instant::now(), call.invocation, CallResult::Json("1".into()))
                        }
                        _ => {}
                    }
                    self.audit();
                }
            }
        }
    }
}

fn moves() -> impl Strategy<Value = Vec<(usize, Move)>> {
    use PausePolicy::{ForApprovals, ForCaller, OnRequest};
    let choice = prop_oneof![3 => Just(Choice::Yes), 1 => Just(Choice::No), 1 => Just(Choice::Ask)];
    let step = prop_oneof![
        8 => Just(Move::Work),
        5 => Just(Move::Commit),
        8 => (any::<Index>(), choice).prop_map(|(which, choice)| Move::Answer(which, choice)),
        1 => Just(Move::Suspend),
        5 => prop::sample::select(&[OnRequest, ForApprovals, ForCaller][..]).prop_map(Move::Resume),
        1 => Just(Move::Crash),
    ];
    prop::collection::vec((0..SCRIPTS, step), 0..250)
}

proptest! {
    #![proptest_config(cellhost_frames::seeded())]

    #[test]
    fn nothing_is_done_twice_or_unapproved_and_every_script_ends(
        programs in prop::collection::vec(prop::collection::vec(prop::collection::vec(0..TOOLS.len(), 1..=BATCH), 1..5), SCRIPTS),
        moves in moves(),
    ) {
        let mut rig = Rig::new(programs);
        for (index, step) in moves {
            rig.apply(index, step);
        }
        rig.finish();
        prop_assert!(rig.scripts.iter().all(|script| script.has_ended));
    }
}
