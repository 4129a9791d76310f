//! Reads what a model wrote, and repairs it: a Markdown fence, TypeScript, a top-level `return`. It does not use the engine.

mod calls;
mod conditions;
mod escapes;
mod facts;
mod fence;
mod guards;
mod imports;
mod lines;
mod literal;
mod mapped;
mod marks;
mod missing_tools;
pub mod python;
mod returns;
mod survey;
mod typescript;

use std::cell::LazyCell;

use cellhost_frames::ScriptRules;
use oxc::{allocator::Allocator, ast::ast::Program, span::SourceType};

use self::missing_tools::ToolUses;
pub use self::{
    calls::LiteralCall,
    escapes::with_real_line_breaks,
    facts::Facts,
    imports::Import,
    lines::{CELL_FILE, Lines, Position},
    mapped::Source,
    typescript::{Mistake, find_mistake},
};

/// What is wrong with a script that must not begin.
pub enum Flaw {
    /// The script calls this tool, and the cell does not have it.
    MissingTool(String),
    /// A call of this function is a condition, although it gives a promise.
    PromiseAsCondition(String),
}

pub struct Prepared {
    pub source: Source,
    /// Each has its place in what the model wrote.
    pub calls: Vec<(LiteralCall, Option<Position>)>,
    pub imports: Vec<(Import, Option<Position>)>,
}

/// Makes a source ready for cellhost's own rules. `tools` has one name a line. Returns `None` if the source does not parse.
pub fn prepare(written: &str, tools: &str, rules: ScriptRules) -> Result<Option<Prepared>, (Flaw, Option<Position>)> {
    let arena = Allocator::default();
    let Some((program, moved)) = as_javascript(&arena, written) else { return Ok(None) };
    let stripped = Source { moved, ..Source::default() };
    let lines = LazyCell::new(|| Lines::new(program.source_text));
    let locate = |offset| stripped.original(lines.position(offset));

    let uses = ToolUses::of(&program);
    if let Some((name, offset)) = uses.first_missing(tools) {
        return Err((Flaw::MissingTool(name), locate(offset)));
    }
    let (mut calls, mut imports) = (Vec::new(), Vec::new());
    if rules.catch_slips() {
        if let Some((name, offset)) = conditions::first_promise(&program, &uses) {
            return Err((Flaw::PromiseAsCondition(name), locate(offset)));
        }
        let sites = guards::find_sites(&program);
        calls.extend(calls::unguarded(&sites, &uses).map(|(call, offset)| (call, locate(offset))));
        imports.extend(imports::find(&program, &sites).into_iter().map(|(import, offset)| (import, locate(offset))));
    }

    let (code, inserted) = marks::insert(&program, rules);
    let wrapped = || returns::wrap(&typescript::parse(&arena, &code, SourceType::mjs()).ok()?);
    let source = if returns::is_in(&program) { wrapped() } else { Some(Source::of(code)) };
    let source = source.map(|source| Source { moved: stripped.moved, inserted, ..source });
    Ok(source.map(|source| Prepared { source, calls, imports }))
}

/// Whether the text is JavaScript or TypeScript.
pub fn parses(written: &str) -> bool {
    as_javascript(&Allocator::default(), &fence::blank(written.into())).is_some()
}

/// The name of a `main` or default function that nothing in the source can call.
pub fn unused_entry(code: &str) -> Option<String> {
    let arena = Allocator::default();
    let program = typescript::parse(&arena, code, SourceType::mjs()).ok()?;
    let survey = survey::Survey::of(&program);
    let named = survey.default_function().or(survey.main_function()).filter(|name| !survey.may_call(name));
    named.or(survey.exports_nameless_function.then_some("that is the default export")).map(Into::into)
}

/// The program without its types and, if it had any, where its tokens have moved to.
fn as_javascript<'a>(arena: &'a Allocator, written: &'a str) -> Option<(Program<'a>, Option<Moves>)> {
    let as_written = typescript::parse(arena, written, SourceType::mjs());
    match as_written {
        Ok(program) if !typescript::has_type_arguments(arena, written) => return Some((program, None)),
        // A whole source such as `async function () {…}` is no statement until its function has a name.
        Err(Mistake { message, offset }) if message.contains("function name") && !written[..offset].contains('{') => {
            let (before, after) = written.split_at(offset);
            if before.trim_end().ends_with("function") && after.starts_with('(') {
                return as_javascript(arena, arena.alloc_str(&format!("{} ${after}", before.trim_end())));
            }
        }
        _ => {}
    }
    let (code, moved) = typescript::strip(arena, written).ok()?;
    Some((typescript::parse(arena, arena.alloc_str(&code), SourceType::mjs()).ok()?, Some(moved)))
}

type Moves = Vec<(Position, Position)>;

pub enum Repair {
    Done(Source),
    /// With types and a `return` allowed, the source is good as far as this.
    Mistaken(Mistake),
    Impossible,
}

pub fn repair(written: &str, stopped_at_return: bool) -> Repair {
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
    let source = wrapped.unwrap_or_else(|| Source::of(code.clone()));
    Repair::Done(Source { moved: Some(moved), ..source })
}
