//! Gets what a model wrote to compile: without its Markdown fence and, if that fails, repaired.

mod fence;
mod lines;
mod returns;
mod typescript;

use std::rc::Rc;

use oxc::{allocator::Allocator, span::SourceType};
use rquickjs::Ctx;

pub use self::lines::Position;
use self::{lines::Lines, typescript::Mistake};
use super::{
    cell, channel, errors,
    modules::{self, CELL_FILE, Compiled},
};
use crate::sandbox::frame::{Failure, FailureKind, Report};

/// The cell's text as the engine has it, and the way back to what the model wrote.
#[derive(Default)]
pub struct Source {
    pub code: Rc<String>,
    /// The code is wrapped in a function, whose head takes the first line and whose end takes the last.
    wrapped_lines: Option<usize>,
    /// With types stripped: where each token now starts, in order, and where it did before.
    moved: Option<Vec<(Position, Position)>>,
}

impl Source {
    pub fn new(text: String) -> Self {
        Self { code: Rc::new(fence::blank(text)), ..Self::default() }
    }

    /// `None` if the model wrote nothing there.
    pub fn original(&self, mut position: Position) -> Option<Position> {
        if let Some(lines) = self.wrapped_lines {
            position.line = position.line.checked_sub(1).filter(|line| (1..=lines).contains(line))?;
        }
        let Some(moved) = &self.moved else { return Some(position) };
        let after = moved.partition_point(|&(now, _)| now <= position);
        // A position in a line's indentation belongs to its first token.
        let nearest = [after.checked_sub(1), Some(after)].into_iter().flatten().filter_map(|index| moved.get(index));
        nearest.clone().find(|(now, _)| now.line == position.line).or(nearest.clone().next()).map(|&(_, before)| before)
    }
}

enum Repair {
    Done(Source),
    /// With types and a `return` allowed, the source is good as far as this.
    Mistaken(Mistake),
    Impossible,
}

pub fn compile<'js>(ctx: &Ctx<'js>) -> Result<Compiled<'js>, Failure> {
    let written = cell::with(|cell| cell.source.code.clone());
    let attempt =
        |code: &str| modules::compile_cell(ctx, code).map_err(|error| errors::failure(ctx, FailureKind::Syntax, error));
    let first = match attempt(&written) {
        Ok(compiled) => return Ok(compiled),
        Err(failure) if !is_syntax_error(&failure) => return Err(failure),
        Err(failure) => failure,
    };
    let lines = Lines::new(&written);
    let frame = |offset| format!("\n    at {CELL_FILE}:{}", lines.position(offset));
    let explained = |mut failure: Failure| {
        if let Some(excerpt) = reported_position(&failure.message).and_then(|position| lines.excerpt(position)) {
            failure.message += &format!("\n\n{excerpt}");
        }
        if written.trim_start().starts_with("```") || written.lines().any(|line| line.trim() == "```") {
            failure.message += "\nSend one script, with no Markdown or prose around it.";
        }
        failure
    };
    // oxc recurses without looking at the stack, so deep nesting can end this process.
    channel::send(&Report::IfLost(Some(explained(first.clone()))));
    let stopped_at_return = first.message.starts_with("SyntaxError: return not in a function");
    let mut failure = match repair(&written, stopped_at_return) {
        Repair::Impossible => first,
        Repair::Mistaken(Mistake { message, offset }) => {
            Failure::new(FailureKind::Syntax, format!("SyntaxError: {message}{}", frame(offset)))
        }
        Repair::Done(source) => {
            let code = source.code.clone();
            cell::with(|cell| cell.source = source);
            match attempt(&code) {
                Ok(compiled) => {
                    channel::send(&Report::IfLost(None));
                    return Ok(compiled);
                }
                Err(failure) => failure,
            }
        }
    };
    if is_syntax_error(&failure) && reported_position(&failure.message).is_none() {
        failure.message.extend(typescript::find_mistake(&written).map(|mistake| frame(mistake.offset)));
    }
    Err(explained(failure))
}

/// Compiling also fails for an import, or for want of stack.
fn is_syntax_error(failure: &Failure) -> bool {
    failure.message.starts_with("SyntaxError")
}

fn reported_position(error: &str) -> Option<Position> {
    let (line, column) = error.rsplit_once(CELL_FILE)?.1.strip_prefix(':')?.split_once(':')?;
    Some(Position { line: line.parse().ok()?, column: column.parse().ok()? })
}

fn repair(written: &str, stopped_at_return: bool) -> Repair {
    // JavaScript goes first, since TypeScript reads `a < b > (c)` as a call.
    let arena = Allocator::default();
    let stop = match typescript::parse(&arena, written, SourceType::mjs()) {
        Ok(program) => return returns::wrap(&program).map_or(Repair::Impossible, Repair::Done),
        Err(mistake) => mistake.offset,
    };
    let (code, moved) = match typescript::strip(&arena, written) {
        Ok(stripped) => stripped,
        Err(mistake) if mistake.offset > stop || stopped_at_return => return Repair::Mistaken(mistake),
        Err(_) => return Repair::Impossible,
    };
    let wrapped = typescript::parse(&arena, &code, SourceType::mjs()).ok().and_then(|program| returns::wrap(&program));
    let source = wrapped.unwrap_or_else(|| Source { code: Rc::new(code.clone()), ..Source::default() });
    Repair::Done(Source { moved: Some(moved), ..source })
}
