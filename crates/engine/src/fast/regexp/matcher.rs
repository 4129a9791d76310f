//! Runs a program against a text.

use super::{
    bytecode::{Bytecode, MAX_SLOTS, code, ends_line},
    program::{Class, Greed, Guard, Op, Place, Program, Run, Slot, Start},
};
use crate::fast::{buffer::Buffer, text::Unit};

pub const UNSET: u32 = u32::MAX;

/// What to do when the path that is being tried fails.
#[derive(Clone, Copy)]
pub enum Retreat {
    Restore {
        slot: Slot,
        value: u32,
    },
    Resume {
        op: Place,
        at: u32,
    },
    /// The greedy run `op` ends at `at`, and may shrink as far as `floor`.
    GiveBack {
        op: Place,
        at: u32,
        floor: u32,
    },
    /// The lazy run `op` ends at `at`, and may take `left` more characters.
    TakeMore {
        op: Place,
        at: u32,
        left: u32,
    },
    /// A lookaround began here.
    Fence,
}

/// With `PAIRS`, a surrogate pair is one character.
pub struct Matcher<'a, U, const PAIRS: bool> {
    pub program: &'a Program<'a>,
    pub bytecode: Bytecode<'a>,
    pub text: &'a [U],
    pub trail: Buffer<Retreat>,
    /// The captures, and then the registers of loops.
    pub slots: &'a mut [u32; MAX_SLOTS],
}

impl<'a, U: Unit, const PAIRS: bool> Matcher<'a, U, PAIRS> {
    /// Looks for the first match at or after `from`, and leaves its captures in `slots`.
    pub fn search(&mut self, from: usize) -> bool {
        let (search, captures) = (self.program.search, self.bytecode.capture_slots());
        let mut at = if self.splits_pair(from) { from - 1 } else { from };
        loop {
            let start = match search.start {
                Start::Anchored => return self.run(0, at),
                Start::Line => self.next_line(at),
                Start::Guarded(guard) => self.next_allowed(self.guard(guard), at),
            };
            let Some(start) = start else { return false };
            if self.run(0, start) {
                return true;
            }
            if captures > 2 {
                self.slots[..captures].fill(UNSET);
            }
            let failed = search.leading_run.map_or(start, |class| self.take(self.class(class), start, u32::MAX).0);
            let Some((_, next)) = self.char_at(failed) else { return false };
            at = next;
        }
    }

    fn class(&self, id: u16) -> &'a Class {
        &self.program.classes[usize::from(id)]
    }

    fn guard(&self, id: u16) -> &'a Guard {
        &self.program.guards[usize::from(id)]
    }

    #[inline(always)]
    fn unit(&self, at: usize) -> Option<u32> {
        self.text.get(at).map(|&unit| u32::from(unit.into()))
    }

    #[inline(always)]
    fn unit_before(&self, at: usize) -> Option<u32> {
        self.unit(at.wrapping_sub(1))
    }

    #[inline(always)]
    fn splits_pair(&self, at: usize) -> bool {
        PAIRS && matches!((self.unit_before(at), self.unit(at)), (Some(0xD800..=0xDBFF), Some(0xDC00..=0xDFFF)))
    }

    /// The character at a position, and the position after it.
    #[inline(always)]
    fn char_at(&self, at: usize) -> Option<(u32, usize)> {
        let unit = self.unit(at)?;
        if self.splits_pair(at + 1) {
            return Some((0x10000 + ((unit & 0x3FF) << 10) + (self.unit(at + 1)? & 0x3FF), at + 2));
        }
        Some((unit, at + 1))
    }

    #[inline(always)]
    fn back(&self, at: usize) -> usize {
        at - 1 - usize::from(self.splits_pair(at - 1))
    }

    /// The position after the character at `at`, if the class holds that character.
    #[inline(always)]
    fn step(&self, class: &Class, at: usize) -> Option<usize> {
        match class.latin1.get(self.unit(at)? as usize) {
            Some(&is_held) => is_held.then_some(at + 1),
            None if class.may_hold_wide => self.step_wide(class, at),
            None => None,
        }
    }

    #[inline(never)]
    fn step_wide(&self, class: &Class, at: usize) -> Option<usize> {
        let ((c, next), instruction) = (self.char_at(at)?, self.bytecode.at(class.instruction as usize)?);
        instruction.holds(if instruction.ignores_case() { self.bytecode.fold(c) } else { c }).then_some(next)
    }

    /// Takes up to `most` characters of a class. Returns the position after them, and how many they are.
    #[inline(always)]
    fn take(&self, class: &Class, from: usize, most: u32) -> (usize, u32) {
        let (mut at, mut count) = (from, 0);
        if PAIRS {
            while let Some(next) = self.step(class, at).filter(|_| count < most) {
                (at, count) = (next, count + 1);
            }
            return (at, count);
        }
        let end = self.text.len().min(from + most as usize);
        if let (Some(bytes), Some([one, other])) = (U::as_latin1(&self.text[from..end]), class.lacks) {
            at += memchr::memchr2(one, other, bytes).unwrap_or(bytes.len());
        } else {
            while at < end && self.step(class, at).is_some() {
                at += 1;
            }
        }
        (at, (at - from) as u32)
    }

    #[inline(always)]
    fn allows(&self, guard: &Guard, at: usize) -> bool {
        self.unit(at).map_or(guard.end, |unit| *guard.latin1.get(unit as usize).unwrap_or(&guard.wide))
    }

    #[inline(always)]
    fn next_allowed(&self, guard: &Guard, from: usize) -> Option<usize> {
        match guard.only {
            Some(byte) => U::find(&self.text[from..], byte).map(|distance| from + distance),
            None => (from..self.text.len() + 1).find(|&at| self.allows(guard, at)),
        }
    }

    fn next_line(&self, from: usize) -> Option<usize> {
        let Some(before) = from.checked_sub(1) else { return Some(0) };
        let rest = &self.text[before..];
        let distance = match U::as_latin1(rest) {
            Some(bytes) => memchr::memchr2(b'\n', b'\r', bytes),
            None => rest.iter().position(|&unit| ends_line(u32::from(unit.into()))),
        };
        distance.map(|distance| from + distance)
    }

    #[inline(always)]
    fn set(&mut self, slot: Slot, value: u32) {
        let value = std::mem::replace(&mut self.slots[usize::from(slot) % MAX_SLOTS], value);
        // With nothing to go back to, a failure ends the attempt, and the next one starts afresh.
        if !self.trail.is_empty() {
            self.trail.push(Retreat::Restore { slot, value });
        }
    }

    /// Whether the operations from `op` reach a `Match`. A failure unwinds the trail as far as the latest fence.
    fn run(&mut self, mut op: Place, mut at: usize) -> bool {
        let ops = self.program.ops;
        loop {
            let here = op;
            op += 1;
            let stays = |holds: bool| holds.then_some(at);
            let next = match ops[usize::from(here)] {
                Op::Byte(byte) => (self.text.get(at) == Some(&byte.into())).then_some(at + 1),
                Op::Class(class) => self.step(self.class(class), at),
                Op::Run(ref run) => self.begin_run(here, run, at),
                Op::Split { first, second, guard } => {
                    op = second;
                    if self.allows(self.guard(guard), at) {
                        self.trail.push(Retreat::Resume { op: second, at: at as u32 });
                        op = first;
                    }
                    continue;
                }
                Op::Jump(target) => {
                    op = target;
                    continue;
                }
                Op::Save(slot) => {
                    self.set(slot, at as u32);
                    continue;
                }
                Op::Clear { first, last } => {
                    (first..=last).for_each(|slot| self.set(slot, UNSET));
                    continue;
                }
                Op::SetCount { slot, count } => {
                    self.set(slot, count);
                    continue;
                }
                Op::HasAdvanced(slot) => stays(self.slots[usize::from(slot)] != at as u32),
                Op::Loop { slot, optional, body, is_greedy, must_advance } => {
                    let left = self.slots[usize::from(slot)].wrapping_sub(1);
                    self.set(slot, left);
                    let is_stuck = must_advance && left < optional && self.slots[usize::from(slot) + 1] == at as u32;
                    if left > optional {
                        op = body;
                    } else if left > 0 && !is_stuck {
                        let later = if is_greedy { std::mem::replace(&mut op, body) } else { body };
                        self.trail.push(Retreat::Resume { op: later, at: at as u32 });
                    }
                    stays(!is_stuck)
                }
                Op::TextStart => stays(at == 0),
                Op::TextEnd => stays(at == self.text.len()),
                Op::LineStart => stays(self.unit_before(at).is_none_or(ends_line)),
                Op::LineEnd => stays(self.unit(at).is_none_or(ends_line)),
                Op::WordBoundary { is_wanted, ignores_case } => {
                    let is_word = |unit: Option<u32>| unit.is_some_and(|unit| is_word(unit, ignores_case));
                    stays((is_word(self.unit_before(at)) != is_word(self.unit(at))) == is_wanted)
                }
                Op::Look { is_wanted, after } => stays(self.look(std::mem::replace(&mut op, after), at) == is_wanted),
                Op::Back => (at > 0).then(|| self.back(at)),
                Op::Reference(instruction) => self.repeat_capture(instruction as usize, at),
                Op::Match => return true,
            };
            match next.map(|at| (op, at)).or_else(|| self.retreat()) {
                Some(state) => (op, at) = state,
                None => return false,
            }
        }
    }

    /// Matches what a group has captured. Several groups can share a name, and the first that has captured counts.
    #[inline(never)]
    fn repeat_capture(&self, instruction: usize, mut at: usize) -> Option<usize> {
        let reference = self.bytecode.at(instruction)?;
        let mut spans = reference.operands[1..].iter().filter_map(|&group| self.slots.chunks(2).nth(group.into()));
        let Some(span) = spans.find(|span| !span.contains(&UNSET)) else { return Some(at) };
        let (mut start, mut end) = (span[0] as usize, span[1] as usize);
        let compared = |c: u32| if reference.ignores_case() { self.bytecode.fold(c) } else { c };
        while start < end {
            let (captured, found);
            if matches!(reference.code, code::REFERENCE | code::REFERENCE_I) {
                ((captured, start), (found, at)) = (self.char_at(start)?, self.char_at(at)?);
            } else {
                (end, at) = (self.back(end), (at > 0).then(|| self.back(at))?);
                (captured, found) = (self.char_at(end)?.0, self.char_at(at)?.0);
            }
            if compared(captured) != compared(found) {
                return None;
            }
        }
        Some(at)
    }

    /// A lookaround is never re-entered, so its choices are dropped. Its changes to the slots can still be undone.
    #[inline(never)]
    fn look(&mut self, op: Place, at: usize) -> bool {
        let fence = self.trail.len();
        self.trail.push(Retreat::Fence);
        let (is_found, mut kept) = (self.run(op, at), fence);
        for index in fence..self.trail.len() {
            if let restore @ Retreat::Restore { .. } = self.trail[index] {
                self.trail[kept] = restore;
                kept += 1;
            }
        }
        self.trail.truncate(kept);
        is_found
    }

    /// The next path to try.
    #[inline(always)]
    fn retreat(&mut self) -> Option<(Place, usize)> {
        loop {
            let retreat = self.trail.pop()?;
            let (op, at) = match retreat {
                Retreat::Fence => return None,
                Retreat::Resume { op, at } => return Some((op, at as usize)),
                Retreat::Restore { slot, value } => {
                    self.slots[usize::from(slot) % MAX_SLOTS] = value;
                    continue;
                }
                Retreat::GiveBack { op, at, .. } | Retreat::TakeMore { op, at, .. } => (op, at as usize),
            };
            let end = match (retreat, &self.program.ops[usize::from(op)]) {
                (Retreat::GiveBack { floor, .. }, Op::Run(run)) => self.shrink(op, run, self.back(at), floor as usize),
                (Retreat::TakeMore { left, .. }, Op::Run(run)) => {
                    self.step(self.class(run.class), at).and_then(|at| self.extend(op, run, at, left - 1))
                }
                _ => None,
            };
            if let Some(end) = end {
                return Some((op + 1, end));
            }
        }
    }

    /// Where the run ends on its first try.
    #[inline(always)]
    fn begin_run(&mut self, op: Place, run: &Run, from: usize) -> Option<usize> {
        let class = self.class(run.class);
        let (at, count) = self.take(class, from, if run.greed == Greed::Lazy { run.least } else { run.most });
        match run.greed {
            _ if count < run.least => None,
            Greed::Possessive => Some(at),
            Greed::Greedy => {
                let floor = if PAIRS { self.take(class, from, run.least).0 } else { from + run.least as usize };
                self.shrink(op, run, at, floor)
            }
            Greed::Lazy => self.extend(op, run, at, run.most - run.least),
        }
    }

    /// The last position from `at` down to `floor` at which the rest of the pattern could go on.
    #[inline(always)]
    fn shrink(&mut self, op: Place, run: &Run, mut at: usize, floor: usize) -> Option<usize> {
        let guard = self.guard(run.guard);
        while !self.allows(guard, at) {
            at = (at > floor).then(|| self.back(at))?;
        }
        if at > floor {
            self.trail.push(Retreat::GiveBack { op, at: at as u32, floor: floor as u32 });
        }
        Some(at)
    }

    /// The first position from `at` on at which the rest of the pattern could go on.
    #[inline(always)]
    fn extend(&mut self, op: Place, run: &Run, mut at: usize, mut left: u32) -> Option<usize> {
        let (class, guard) = (self.class(run.class), self.guard(run.guard));
        while !self.allows(guard, at) {
            (left, at) = (left.checked_sub(1)?, self.step(class, at)?);
        }
        if left > 0 {
            self.trail.push(Retreat::TakeMore { op, at: at as u32, left });
        }
        Some(at)
    }
}

fn is_word(unit: u32, ignores_case: bool) -> bool {
    match u8::try_from(unit) {
        Ok(byte) => byte.is_ascii_alphanumeric() || byte == b'_',
        // The long s and the Kelvin sign fold to ASCII letters.
        Err(_) => ignores_case && matches!(unit, 0x17F | 0x212A),
    }
}
