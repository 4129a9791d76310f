//! Reads the bytecode that QuickJS's `libregexp.c` compiles a pattern to. `libregexp-opcode.h` lists its opcodes.

/// The most captures and registers that the matcher has room for.
pub const MAX_SLOTS: usize = 64;
const HEADER_BYTES: usize = 8;
/// A pattern that is not sticky begins with a loop over the starting positions.
const SEARCH_LOOP_BYTES: usize = 11;

unsafe extern "C" {
    safe fn lre_canonicalize(c: u32, is_unicode: bool) -> u32;
    safe fn lre_is_space_non_ascii(c: u32) -> i32;
}

/// The opcodes, in the engine's order.
#[allow(dead_code, reason = "some are matched only as part of a range")]
pub mod code {
    macro_rules! numbered {
        ($number:expr;) => {};
        ($number:expr; $name:ident $($rest:ident)*) => {
            pub const $name: u8 = $number;
            numbered!($number + 1; $($rest)*);
        };
    }
    numbered! { 1;
        CHAR CHAR_I CHAR32 CHAR32_I DOT ANY SPACE NOT_SPACE LINE_START LINE_START_M LINE_END LINE_END_M
        GOTO SPLIT_GOTO_FIRST SPLIT_NEXT_FIRST MATCH LOOKAHEAD_MATCH NEGATIVE_LOOKAHEAD_MATCH
        SAVE_START SAVE_END SAVE_RESET LOOP LOOP_SPLIT_GOTO_FIRST LOOP_SPLIT_NEXT_FIRST
        LOOP_CHECK_GOTO_FIRST LOOP_CHECK_NEXT_FIRST SET_I32 WORD_BOUNDARY WORD_BOUNDARY_I NOT_WORD_BOUNDARY
        NOT_WORD_BOUNDARY_I REFERENCE REFERENCE_I BACKWARD_REFERENCE BACKWARD_REFERENCE_I RANGE RANGE_I RANGE32 RANGE32_I
        LOOKAHEAD NEGATIVE_LOOKAHEAD SET_CHAR_POS CHECK_ADVANCE PREV
    }
}

use code::*;

#[derive(Clone, Copy)]
pub struct Bytecode<'a>(pub &'a [u8]);

/// One opcode with its operands.
#[derive(Clone, Copy)]
pub struct Instruction<'a> {
    pub start: usize,
    pub code: u8,
    pub operands: &'a [u8],
}

impl<'a> Bytecode<'a> {
    pub fn is_sticky(self) -> bool {
        self.0[0] & 0x20 != 0
    }

    /// Whether it has the flag `u` or `v`.
    pub fn is_unicode(self) -> bool {
        u16::from_ne_bytes([self.0[0], self.0[1]]) & 0x110 != 0
    }

    pub fn capture_slots(self) -> usize {
        2 * usize::from(self.0[2])
    }

    pub fn slots(self) -> usize {
        self.capture_slots() + usize::from(self.0[3])
    }

    /// Where the pattern's own instructions are.
    pub fn body(self) -> std::ops::Range<usize> {
        HEADER_BYTES + if self.is_sticky() { 0 } else { SEARCH_LOOP_BYTES }..HEADER_BYTES + word(self.0, 4) as usize
    }

    /// `None` for an opcode that is not known here.
    pub fn at(self, start: usize) -> Option<Instruction<'a>> {
        let (&code, rest) = self.0.get(start..)?.split_first()?;
        let size = match code {
            DOT..=LINE_END_M | MATCH..=NEGATIVE_LOOKAHEAD_MATCH | WORD_BOUNDARY..=NOT_WORD_BOUNDARY_I | PREV => 0,
            SAVE_START | SAVE_END | SET_CHAR_POS | CHECK_ADVANCE => 1,
            CHAR | CHAR_I | SAVE_RESET => 2,
            CHAR32 | CHAR32_I | GOTO..=SPLIT_NEXT_FIRST | LOOKAHEAD | NEGATIVE_LOOKAHEAD => 4,
            LOOP | SET_I32 => 5,
            LOOP_SPLIT_GOTO_FIRST..=LOOP_CHECK_NEXT_FIRST => 9,
            REFERENCE..=BACKWARD_REFERENCE_I => 1 + usize::from(*rest.first()?),
            RANGE | RANGE_I => 2 + 4 * half(rest, 0) as usize,
            RANGE32 | RANGE32_I => 2 + 8 * half(rest, 0) as usize,
            _ => return None,
        };
        Some(Instruction { start, code, operands: rest.get(..size)? })
    }

    /// What `c` is compared as when case is ignored.
    pub fn fold(self, c: u32) -> u32 {
        lre_canonicalize(c, self.is_unicode())
    }
}

impl Instruction<'_> {
    pub fn end(self) -> usize {
        self.start + 1 + self.operands.len()
    }

    /// Where it jumps to. The distance is always the last operand.
    pub fn target(self) -> usize {
        self.end().wrapping_add_signed(word(self.operands, self.operands.len() - 4).cast_signed() as isize)
    }

    /// The number after a register.
    pub fn count(self) -> u32 {
        word(self.operands, 1)
    }

    /// Whether it consumes one character.
    pub fn is_class(self) -> bool {
        matches!(self.code, CHAR..=NOT_SPACE | RANGE..=RANGE32_I)
    }

    pub fn ignores_case(self) -> bool {
        matches!(self.code, CHAR_I | CHAR32_I | RANGE_I | RANGE32_I | REFERENCE_I | BACKWARD_REFERENCE_I)
    }

    /// Whether the class holds `c`, which is already folded if the class ignores case.
    pub fn holds(self, c: u32) -> bool {
        let is_space = || matches!(c, 0x09..=0x0D | 0x20 | 0xA0) || (c > 0xFF && lre_is_space_non_ascii(c) != 0);
        match self.code {
            CHAR | CHAR_I => c == half(self.operands, 0),
            CHAR32 | CHAR32_I => c == word(self.operands, 0),
            DOT => !ends_line(c),
            SPACE => is_space(),
            NOT_SPACE => !is_space(),
            // In these ranges, 0xFFFF also stands for everything above it.
            RANGE | RANGE_I => in_ranges::<4>(&self.operands[2..], c.min(0xFFFF), half),
            RANGE32 | RANGE32_I => in_ranges::<8>(&self.operands[2..], c, word),
            _ => true,
        }
    }

    /// False only if the class surely holds nothing beyond Latin-1.
    pub fn may_hold_wide(self) -> bool {
        match self.code {
            CHAR | RANGE => half(self.operands, self.operands.len() - 2) > 0xFF,
            _ => true,
        }
    }
}

fn in_ranges<const BYTES: usize>(ranges: &[u8], c: u32, read: impl Fn(&[u8], usize) -> u32) -> bool {
    let ranges = ranges.as_chunks::<BYTES>().0;
    ranges.get(ranges.partition_point(|range| read(range, BYTES / 2) < c)).is_some_and(|range| read(range, 0) <= c)
}

pub fn ends_line(c: u32) -> bool {
    matches!(c, 0x0A | 0x0D | 0x2028 | 0x2029)
}

fn half(bytes: &[u8], at: usize) -> u32 {
    u16::from_ne_bytes([bytes[at], bytes[at + 1]]).into()
}

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_ne_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
}
