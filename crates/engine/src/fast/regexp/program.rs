//! What the matcher runs, and how it is kept in one block of the engine's heap.

use std::{ffi::c_void, slice};

use rquickjs::qjs;

/// The position of an operation in its program.
pub type Place = u16;
pub type Slot = u8;

#[derive(Clone, Copy)]
pub enum Op {
    /// One character of Latin-1.
    Byte(u8),
    Class(ClassId),
    Run(Run),
    /// Goes to `first` if `guard` allows it, and to `second` otherwise or afterwards.
    Split {
        first: Place,
        second: Place,
        guard: GuardId,
    },
    Jump(Place),
    /// Records the position, for a capture or for `HasAdvanced`.
    Save(Slot),
    Clear {
        first: Slot,
        last: Slot,
    },
    HasAdvanced(Slot),
    SetCount {
        slot: Slot,
        count: u32,
    },
    /// Counts down, and goes to `body` until only `optional` rounds are left. Each of those is a choice.
    Loop {
        slot: Slot,
        optional: u32,
        body: Place,
        is_greedy: bool,
        must_advance: bool,
    },
    TextStart,
    TextEnd,
    LineStart,
    LineEnd,
    WordBoundary {
        is_wanted: bool,
        ignores_case: bool,
    },
    /// The operations up to `after` must match here, or must not. A lookbehind is made of these and `Back`.
    Look {
        is_wanted: bool,
        after: Place,
    },
    Back,
    /// A back reference, with the position of its instruction in the bytecode.
    Reference(u32),
    Match,
}

/// A class that is repeated.
#[derive(Clone, Copy)]
pub struct Run {
    pub class: ClassId,
    pub least: u32,
    pub most: u32,
    pub greed: Greed,
    /// What may follow it.
    pub guard: GuardId,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Greed {
    Lazy,
    Greedy,
    /// Greedy, where giving a character back could never help.
    Possessive,
}

pub type ClassId = u16;
pub type GuardId = u16;

#[derive(Clone, Copy)]
pub struct Class {
    pub latin1: [bool; 256],
    /// Where its instruction is in the bytecode, which answers for the characters beyond Latin-1.
    pub instruction: u32,
    pub may_hold_wide: bool,
    /// If it lacks only one or two characters of Latin-1, those.
    pub lacks: Option<[u8; 2]>,
}

/// The characters with which the rest of a pattern can begin. It may allow too many, but never too few.
#[derive(Clone, Copy, PartialEq)]
pub struct Guard {
    pub latin1: [bool; 256],
    pub wide: bool,
    pub end: bool,
    /// The character, if it allows only one.
    pub only: Option<u8>,
}

/// How to find the positions at which a match can start.
#[derive(Clone, Copy)]
pub enum Start {
    /// Only at the first position that is tried.
    Anchored,
    Line,
    Guarded(GuardId),
}

#[derive(Clone, Copy)]
pub struct Search {
    pub start: Start,
    /// The pattern begins with this class, repeated without limit. If it fails at one position, it also fails at every
    /// later one in the same run of the class.
    pub leading_run: Option<ClassId>,
}

#[derive(Clone, Copy)]
pub struct Program<'a> {
    pub ops: &'a [Op],
    pub classes: &'a [Class],
    pub guards: &'a [Guard],
    pub search: Search,
}

impl Program<'_> {
    /// Copies the program into one block, which begins with a `Program` that points into the rest. Null on failure.
    ///
    /// # Safety
    /// `ctx` is a live context.
    pub unsafe fn store(self, ctx: *mut qjs::JSContext) -> *mut c_void {
        /// Copies `items` to `next`, and moves `next` past them.
        unsafe fn place<'a, T: Copy>(next: &mut *mut c_void, items: &[T]) -> &'a [T] {
            // SAFETY: the caller has made room, aligned for `T`.
            unsafe {
                let start = std::mem::replace(next, next.byte_add(size_of_val(items))).cast::<T>();
                start.copy_from_nonoverlapping(items.as_ptr(), items.len());
                slice::from_raw_parts(start, items.len())
            }
        }
        const { assert!(align_of::<Op>() >= align_of::<Class>() && align_of::<Class>() >= align_of::<Guard>()) };
        let bytes = size_of::<Self>() + size_of_val(self.ops) + size_of_val(self.classes) + size_of_val(self.guards);
        // SAFETY: the block is aligned to 8 bytes and has room for all four parts, which come in order of alignment.
        unsafe {
            let block = qjs::js_malloc_rt(qjs::JS_GetRuntime(ctx), bytes as _);
            if !block.is_null() {
                let next = &mut block.byte_add(size_of::<Self>());
                let (ops, classes) = (place(next, self.ops), place(next, self.classes));
                block.cast::<Self>().write(Self { ops, classes, guards: place(next, self.guards), ..self });
            }
            block
        }
    }

    /// # Safety
    /// `block` came from `store`, and outlives the result.
    pub unsafe fn load<'a>(block: *const c_void) -> &'a Program<'a> {
        // SAFETY: as the caller promises.
        unsafe { &*block.cast() }
    }
}
