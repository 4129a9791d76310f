//! Lines and columns, and the excerpt that shows one.

use std::fmt;

use serde::{Deserialize, Serialize};
use unicode_width::UnicodeWidthChar;

/// The cell's file name in stack traces.
pub const CELL_FILE: &str = "exec_main.mjs";

/// How much of a long line is shown on each side of a position.
const CONTEXT_BYTES: usize = 80;

/// As the engine counts: from 1, and columns in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    pub line: usize,
    pub column: usize,
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.line, self.column)
    }
}

pub struct Lines<'a> {
    text: &'a str,
    starts: Vec<usize>,
}

impl<'a> Lines<'a> {
    pub fn new(text: &'a str) -> Self {
        let breaks = text.match_indices(is_break).filter(|&(at, _)| !text[at..].starts_with("\r\n"));
        Self { text, starts: [0].into_iter().chain(breaks.map(|(at, mark)| at + mark.len())).collect() }
    }

    pub fn count(&self) -> usize {
        self.starts.len()
    }

    pub fn position(&self, offset: usize) -> Position {
        let line = self.starts.partition_point(|&start| start <= offset);
        Position { line, column: offset - self.starts[line - 1] + 1 }
    }

    pub fn line(&self, number: usize) -> Option<&'a str> {
        let start = *self.starts.get(number.checked_sub(1)?)?;
        Some(self.text[start..self.starts.get(number).map_or(self.text.len(), |&end| end)].trim_end_matches(is_break))
    }

    /// The line, and under it a caret. A position past the end of the code points just after it.
    pub fn excerpt(&self, Position { line, column }: Position) -> Option<String> {
        let offset = self.starts.get(line.checked_sub(1)?).map_or(usize::MAX, |start| start + column.saturating_sub(1));
        let Position { line, column } = self.position(offset.min(self.text.trim_end().len()));
        let line = self.line(line)?;
        let (before, after) = line.split_at(line.floor_char_boundary(column - 1));
        let (from, to) = (
            before.ceil_char_boundary(before.len().saturating_sub(CONTEXT_BYTES)),
            after.floor_char_boundary(CONTEXT_BYTES),
        );
        let before = [if from > 0 { "…" } else { "" }, &before[from..]].concat();
        let blank = |c: char| if c == '\t' { "\t".into() } else { " ".repeat(c.width().unwrap_or(0)) };
        let (cut, indent) = (if to < after.len() { "…" } else { "" }, before.chars().map(blank).collect::<String>());
        Some(format!("{before}{}{cut}\n{indent}^", &after[..to]))
    }
}

fn is_break(c: char) -> bool {
    matches!(c, '\n' | '\r' | '\u{2028}' | '\u{2029}')
}
