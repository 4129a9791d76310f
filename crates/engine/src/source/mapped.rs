//! A cell's code, and the way back from a position in it to what the model wrote.

use std::rc::Rc;

use super::{fence, lines::Position};

/// The cell's text as the engine has it, and the way back to what the model wrote.
#[derive(Default)]
pub struct Source {
    pub code: Rc<String>,
    /// The code is wrapped in a function, whose head takes the first line and whose end takes the last.
    pub(super) wrapped_lines: Option<usize>,
    /// With types stripped: where each token now starts, in order, and where it did before.
    pub(super) moved: Option<Vec<(Position, Position)>>,
    /// Where marks have been inserted into a line, in order, and how many bytes.
    pub(super) inserted: Vec<(Position, usize)>,
}

impl Source {
    pub fn new(text: String) -> Self {
        Self::of(fence::blank(text))
    }

    pub(super) fn of(code: String) -> Self {
        Self { code: Rc::new(code), ..Self::default() }
    }

    /// `None` if the model wrote nothing there.
    pub fn original(&self, mut position: Position) -> Option<Position> {
        if let Some(lines) = self.wrapped_lines {
            position.line = position.line.checked_sub(1).filter(|line| (1..=lines).contains(line))?;
        }
        let on_this_line = self.inserted.partition_point(|(at, _)| at.line < position.line);
        let earlier = self.inserted[on_this_line..].iter().take_while(|(at, _)| *at < position);
        position.column -= earlier.map(|&(at, bytes)| bytes.min(position.column - at.column)).sum::<usize>();
        let Some(moved) = &self.moved else { return Some(position) };
        let after = moved.partition_point(|&(now, _)| now <= position);
        // A position in a line's indentation belongs to its first token.
        let nearest = [after.checked_sub(1), Some(after)].into_iter().flatten().filter_map(|index| moved.get(index));
        nearest.clone().find(|(now, _)| now.line == position.line).or(nearest.clone().next()).map(|&(_, before)| before)
    }
}
