//! Translates the engine's bytecode into a program for the matcher.

use std::array;

use super::{
    bytecode::{Bytecode, Instruction, MAX_SLOTS, code::*},
    program::{Class, ClassId, Greed, Guard, GuardId, Op, Place, Program, Run, Search, Slot, Start},
};

/// These bound the time and memory that compiling takes, and how deep the matcher recurses.
const MAX_INSTRUCTIONS: usize = 4096;
const MAX_LOOKAROUNDS: usize = 64;
/// The count that the engine gives a repetition with no limit.
const UNLIMITED: u32 = i32::MAX.cast_unsigned();

pub struct Draft<'a> {
    bytecode: Bytecode<'a>,
    ops: Vec<Op>,
    classes: Vec<Class>,
    guards: Vec<Guard>,
    search: Search,
    /// What each character of Latin-1 is compared as when case is ignored.
    folded: Option<[u32; 256]>,
}

/// `None` for a very large pattern.
pub fn compile(bytecode: Bytecode<'_>) -> Option<Draft<'_>> {
    let (mut instructions, mut body) = (Vec::new(), bytecode.body());
    while !body.is_empty() {
        let instruction = bytecode.at(body.start).filter(|_| instructions.len() < MAX_INSTRUCTIONS)?;
        instructions.push(instruction);
        body.start = instruction.end();
    }
    let lookarounds = instructions.iter().filter(|found| matches!(found.code, LOOKAHEAD | NEGATIVE_LOOKAHEAD)).count();
    if bytecode.slots() > MAX_SLOTS || lookarounds > MAX_LOOKAROUNDS {
        return None;
    }

    let (mut groups, mut rest) = (Vec::new(), &instructions[..]);
    while let Some(&first) = rest.first() {
        let repetition = repetition(rest);
        rest = &rest[repetition.as_ref().map_or(1, |repetition| repetition.instructions)..];
        groups.push((first, repetition));
    }
    let place = |start| groups.binary_search_by_key(&start, |(first, _)| first.start).ok().map(|index| index as Place);
    let search = Search { start: Start::Anchored, leading_run: None };
    let mut draft = Draft { bytecode, ops: Vec::new(), classes: Vec::new(), guards: Vec::new(), search, folded: None };
    for (first, repetition) in &groups {
        let op = match *repetition {
            Some(Repetition { class, least, most, is_greedy, .. }) => {
                let greed = if is_greedy { Greed::Greedy } else { Greed::Lazy };
                Op::Run(Run { class: draft.class(class), least, most, greed, guard: 0 })
            }
            None => draft.translate(*first, place)?,
        };
        draft.ops.push(op);
    }
    draft.add_guards();
    draft.plan_search();
    Some(draft)
}

struct Repetition<'a> {
    class: Instruction<'a>,
    least: u32,
    most: u32,
    is_greedy: bool,
    instructions: usize,
}

/// Recognises the instructions that the engine emits for a class with a quantifier.
fn repetition<'a>(instructions: &[Instruction<'a>]) -> Option<Repetition<'a>> {
    let is_split = |found: Instruction<'_>| matches!(found.code, SPLIT_GOTO_FIRST | SPLIT_NEXT_FIRST);
    let (class, least, most, is_greedy, instructions) = match *instructions {
        // x+
        [class, split, ..] if class.is_class() && is_split(split) && split.target() == class.start => {
            (class, 1, UNLIMITED, split.code == SPLIT_GOTO_FIRST, 2)
        }
        // x?
        [split, class, ..] if is_split(split) && class.is_class() && split.target() == class.end() => {
            (class, 0, 1, split.code == SPLIT_NEXT_FIRST, 2)
        }
        // x*
        [split, class, jump, ..]
            if is_split(split)
                && class.is_class()
                && jump.code == GOTO
                && (split.target(), jump.target()) == (jump.end(), split.start) =>
        {
            (class, 0, UNLIMITED, split.code == SPLIT_NEXT_FIRST, 3)
        }
        // x{n} and x{n,m}
        [set, class, end, ..] if set.code == SET_I32 && class.is_class() => {
            let least = match end.code {
                LOOP => set.count(),
                LOOP_SPLIT_GOTO_FIRST | LOOP_SPLIT_NEXT_FIRST => set.count().saturating_sub(end.count()).max(1),
                _ => return None,
            };
            (end.target() == class.start).then_some((
                class,
                least,
                set.count(),
                end.code != LOOP_SPLIT_NEXT_FIRST,
                3,
            ))?
        }
        _ => return None,
    };
    Some(Repetition { class, least, most, is_greedy, instructions })
}

impl Draft<'_> {
    pub fn program(&self) -> Program<'_> {
        Program { ops: &self.ops, classes: &self.classes, guards: &self.guards, search: self.search }
    }

    fn translate(&mut self, found: Instruction<'_>, place: impl Fn(usize) -> Option<Place>) -> Option<Op> {
        let (code, operands) = (found.code, found.operands);
        let register = || self.bytecode.capture_slots() as Slot + operands[0];
        let target = || place(found.target());
        Some(match code {
            CHAR if !found.may_hold_wide() => Op::Byte(u16::from_ne_bytes([operands[0], operands[1]]) as u8),
            _ if found.is_class() => Op::Class(self.class(found)),
            SPLIT_GOTO_FIRST => Op::Split { first: target()?, second: place(found.end())?, guard: 0 },
            SPLIT_NEXT_FIRST => Op::Split { first: place(found.end())?, second: target()?, guard: 0 },
            GOTO => Op::Jump(target()?),
            SAVE_START => Op::Save(2 * operands[0]),
            SAVE_END => Op::Save(2 * operands[0] + 1),
            SAVE_RESET => Op::Clear { first: 2 * operands[0], last: 2 * operands[1] + 1 },
            SET_CHAR_POS => Op::Save(register()),
            CHECK_ADVANCE => Op::HasAdvanced(register()),
            SET_I32 => Op::SetCount { slot: register(), count: found.count() },
            LOOP..=LOOP_CHECK_NEXT_FIRST => Op::Loop {
                slot: register(),
                optional: if code == LOOP { 0 } else { found.count() },
                body: target()?,
                is_greedy: matches!(code, LOOP_SPLIT_GOTO_FIRST | LOOP_CHECK_GOTO_FIRST),
                must_advance: matches!(code, LOOP_CHECK_GOTO_FIRST | LOOP_CHECK_NEXT_FIRST),
            },
            LINE_START => Op::TextStart,
            LINE_END => Op::TextEnd,
            LINE_START_M => Op::LineStart,
            LINE_END_M => Op::LineEnd,
            WORD_BOUNDARY..=NOT_WORD_BOUNDARY_I => Op::WordBoundary {
                is_wanted: matches!(code, WORD_BOUNDARY | WORD_BOUNDARY_I),
                ignores_case: matches!(code, WORD_BOUNDARY_I | NOT_WORD_BOUNDARY_I),
            },
            LOOKAHEAD | NEGATIVE_LOOKAHEAD => Op::Look { is_wanted: code == LOOKAHEAD, after: target()? },
            PREV => Op::Back,
            REFERENCE..=BACKWARD_REFERENCE_I => Op::Reference(found.start as u32),
            MATCH | LOOKAHEAD_MATCH | NEGATIVE_LOOKAHEAD_MATCH => Op::Match,
            _ => return None,
        })
    }

    fn class(&mut self, found: Instruction<'_>) -> ClassId {
        let bytecode = self.bytecode;
        let is_same = |class: &Class| {
            let known = bytecode.at(class.instruction as usize);
            known.is_some_and(|known| (known.code, known.operands) == (found.code, found.operands))
        };
        let index = self.classes.iter().position(is_same).unwrap_or_else(|| {
            let latin1 = if found.ignores_case() {
                self.folded.get_or_insert_with(|| array::from_fn(|c| bytecode.fold(c as u32))).map(|c| found.holds(c))
            } else {
                array::from_fn(|c| found.holds(c as u32))
            };
            let mut lacking = (0..=u8::MAX).filter(|&c| !latin1[usize::from(c)]);
            let lacks = lacking.next().map(|first| [first, lacking.next().unwrap_or(first)]);
            let lacks = lacks.filter(|_| lacking.next().is_none());
            let (instruction, may_hold_wide) = (found.start as u32, found.may_hold_wide());
            self.classes.push(Class { latin1, instruction, may_hold_wide, lacks });
            self.classes.len() - 1
        });
        index as ClassId
    }

    fn add_guards(&mut self) {
        for index in 0..self.ops.len() {
            match self.ops[index] {
                Op::Split { first, second, .. } => {
                    self.ops[index] = Op::Split { first, second, guard: self.guard(first.into()) };
                }
                Op::Run(mut run) => {
                    run.guard = self.guard(index + 1);
                    if run.greed == Greed::Greedy && !self.may_give_back(run, index) {
                        run.greed = Greed::Possessive;
                    }
                    self.ops[index] = Op::Run(run);
                }
                _ => {}
            }
        }
    }

    fn may_give_back(&self, run: Run, index: usize) -> bool {
        let (class, guard) = (&self.classes[usize::from(run.class)], &self.guards[usize::from(run.guard)]);
        let overlaps =
            (class.may_hold_wide && guard.wide) || class.latin1.iter().zip(guard.latin1).any(|(&a, b)| a && b);
        overlaps && run.least < run.most && !matches!(self.first_test(index + 1), Some(Op::Match))
    }

    /// The first operation from `index` on that does more than record a position.
    fn first_test(&self, index: usize) -> Option<Op> {
        self.ops[index..].iter().copied().find(|op| !matches!(op, Op::Save(_)))
    }

    /// Collects the characters that can be consumed first on any path from `from`.
    fn guard(&mut self, from: usize) -> GuardId {
        let mut guard = Guard { latin1: [false; 256], wide: false, end: false, only: None };
        let (mut pending, mut is_seen) = (vec![from], vec![false; self.ops.len()]);
        while let Some(index) = pending.pop() {
            if std::mem::replace(&mut is_seen[index], true) {
                continue;
            }
            match self.ops[index] {
                Op::Byte(byte) => guard.latin1[usize::from(byte)] = true,
                op @ (Op::Class(class) | Op::Run(Run { class, .. })) => {
                    let class = &self.classes[usize::from(class)];
                    guard.latin1.iter_mut().zip(&class.latin1).for_each(|(allowed, held)| *allowed |= held);
                    guard.wide |= class.may_hold_wide;
                    pending.extend(matches!(op, Op::Run(Run { least: 0, .. })).then_some(index + 1));
                }
                Op::Split { first, second, .. } => pending.extend([first, second].map(usize::from)),
                Op::Jump(next) | Op::Look { after: next, .. } => pending.push(next.into()),
                Op::Loop { body, .. } => pending.extend([body.into(), index + 1]),
                Op::TextEnd => guard.end = true,
                Op::Back | Op::Reference(_) | Op::Match => {
                    guard = Guard { latin1: [true; 256], wide: true, end: true, only: None };
                    break;
                }
                _ => pending.push(index + 1),
            }
        }
        let mut allowed = (0..=u8::MAX).filter(|&c| guard.latin1[usize::from(c)]);
        guard.only = allowed.next().filter(|_| allowed.next().is_none() && !guard.wide && !guard.end);
        let index = self.guards.iter().position(|known| *known == guard).unwrap_or_else(|| {
            self.guards.push(guard);
            self.guards.len() - 1
        });
        index as GuardId
    }

    fn plan_search(&mut self) {
        self.search.start = match self.first_test(0) {
            _ if self.bytecode.is_sticky() => Start::Anchored,
            Some(Op::TextStart) => Start::Anchored,
            Some(Op::LineStart) => Start::Line,
            _ => Start::Guarded(self.guard(0)),
        };
        // With a back reference, where the run began can decide whether the rest matches.
        let has_reference = self.ops.iter().any(|op| matches!(op, Op::Reference(_)));
        if let (Some(Op::Run(Run { class, most: UNLIMITED, .. })), false) = (self.first_test(0), has_reference) {
            self.search.leading_run = Some(class);
        }
    }
}
