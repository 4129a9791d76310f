//! Compiles the cell's source and, if that fails, a repaired form of it.

use cellhost_frames::{Fault, Report};
use rquickjs::{Ctx, Promise, Result, Value, qjs};

use crate::{
    cell, channel, errors, modules, roots,
    source::{
        CELL_FILE, Flaw, Lines, Mistake, Position, Prepared, Repair, Source, find_mistake, prepare, python, repair,
        with_real_line_breaks,
    },
    tools,
    values::owned,
};

const SHALLOW_SOURCE_BYTES: usize = 1000;

pub fn compile<'js>(ctx: &Ctx<'js>) -> std::result::Result<Compiled<'js>, Fault> {
    let attempt = |code: &str| compile_cell(ctx, code).map_err(|error| errors::fault(ctx, Fault::Syntax, error));
    if cell::has_own_rules()
        && let Some(prepared) = prepared()?
    {
        let source = checked(prepared)?;
        let code = source.code.clone();
        let as_written = cell::with(|cell| std::mem::replace(&mut cell.source, source));
        match attempt(&code) {
            // The mistake is reported against what the model wrote.
            Err(Fault::Syntax(message)) if is_syntax_error(&message) => cell::with(|cell| cell.source = as_written),
            other => return other,
        }
    }
    let written = cell::with(|cell| cell.source.code.clone());
    let first = match attempt(&written) {
        Err(Fault::Syntax(message)) if is_syntax_error(&message) => message,
        other => return other,
    };
    let lines = Lines::new(&written);
    let frame = |offset| format!("\n    at {CELL_FILE}:{}", lines.position(offset));
    let explained = |mut message: String| {
        if let Some(excerpt) = reported_position(&message).and_then(|position| lines.excerpt(position)) {
            message += &format!("\n\n{excerpt}");
        }
        if written.trim_start().starts_with("```") || written.lines().any(|line| line.trim() == "```") {
            message += "\nSend one script, with no Markdown or prose around it.";
        }
        if cell::has_own_rules() && python::is_likely(&written) {
            message.extend(["\n", python::ADVICE]);
        }
        message
    };
    // oxc recurses without looking at the stack, so deep nesting can end this process.
    channel::send(&Report::IfLost(Some(explained(first.clone()))));
    let stopped_at_return = first.starts_with("SyntaxError: return not in a function");
    let mut message = match repair(&written, stopped_at_return) {
        Repair::Impossible => first,
        Repair::Mistaken(Mistake { message, offset }) => format!("SyntaxError: {message}{}", frame(offset)),
        Repair::Done(source) => {
            let code = source.code.clone();
            cell::with(|cell| cell.source = source);
            match attempt(&code) {
                Err(Fault::Syntax(message)) => message,
                other => {
                    channel::send(&Report::IfLost(None));
                    return other;
                }
            }
        }
    };
    if is_syntax_error(&message) && reported_position(&message).is_none() {
        message.extend(find_mistake(&written).map(|mistake| frame(mistake.offset)));
    }
    Err(Fault::Syntax(explained(message)))
}

/// The source as cellhost's own rules run it, or `None` if it does not parse.
fn prepared() -> std::result::Result<Option<Prepared>, Fault> {
    let (written, tools, rules) = cell::with(|cell| (cell.source.code.clone(), cell.tools.clone(), cell.rules));
    // oxc does not check how deep the stack is, but a short source cannot be nested deep enough to matter.
    let may_overflow = written.len() > SHALLOW_SOURCE_BYTES;
    if may_overflow {
        channel::send(&Report::IfLost(Some("SyntaxError: the source is nested too deeply".into())));
    }
    let mut prepared = prepare(&written, &tools, rules);
    if rules.catch_slips()
        && let Some(repaired) = with_real_line_breaks(&written, !matches!(prepared, Ok(None)))
    {
        let source = Source::new(repaired);
        prepared = prepare(&source.code, &tools, rules);
        cell::with(|cell| cell.source = source);
    }
    if may_overflow {
        channel::send(&Report::IfLost(None));
    }
    if rules.catch_slips() && matches!(prepared, Ok(Some(_))) && python::is_certain(&written) {
        return Err(Fault::Syntax(format!("SyntaxError: {} Nothing was run.", python::ADVICE)));
    }
    prepared.map_err(|(flaw, position)| {
        let problem = match flaw {
            Flaw::MissingTool(name) => format!("tools.{name} is not a function{}", errors::nearest_tool(&name, &tools)),
            Flaw::PromiseAsCondition(callee) => {
                format!("{callee}(…) gives a Promise, which as a condition is always true. Write `await {callee}(…)`.")
            }
        };
        Fault::Syntax(not_run(&format!("TypeError: {problem}"), position))
    })
}

/// Refuses a script whose imports or literal inputs are sure to fail.
fn checked(Prepared { source, calls, imports }: Prepared) -> std::result::Result<Source, Fault> {
    let mut problems = modules::fetch(imports);
    problems.extend(tools::check_literal_inputs(&calls));
    let messages: Vec<_> = problems.into_iter().map(|(problem, position)| not_run(&problem, position)).collect();
    if messages.is_empty() { Ok(source) } else { Err(Fault::Syntax(messages.join("\n"))) }
}

fn not_run(problem: &str, position: Option<Position>) -> String {
    let place = position.map(|at| format!("\n    at {CELL_FILE}:{at}")).unwrap_or_default();
    format!("{problem} Nothing was run.{place}")
}

/// Compiling also fails for an import, or for want of stack.
fn is_syntax_error(message: &str) -> bool {
    message.starts_with("SyntaxError")
}

fn reported_position(error: &str) -> Option<Position> {
    let (line, column) = error.rsplit_once(CELL_FILE)?.1.strip_prefix(':')?.split_once(':')?;
    Some(Position { line: line.parse().ok()?, column: column.parse().ok()? })
}

/// The cell's source, parsed.
pub struct Compiled<'js>(Value<'js>);

fn compile_cell<'js>(ctx: &Ctx<'js>, source: &str) -> Result<Compiled<'js>> {
    if may_read_regexp_statics(source) {
        roots::prelude(ctx, "trackMatches")?.call::<_, ()>(())?;
    }
    modules::compile(ctx, CELL_FILE, source).map(Compiled)
}

fn may_read_regexp_statics(source: &str) -> bool {
    let harmless = ["(", ".escape", ".prototype"];
    source.split("RegExp").skip(1).any(|after| !harmless.iter().any(|usage| after.starts_with(usage)))
}

impl<'js> Compiled<'js> {
    pub fn evaluate(self) -> Result<Promise<'js>> {
        let ctx = self.0.ctx();
        if cell::has_own_rules() {
            // SAFETY: the value is a compiled module of this context, and the reference that is returned is ours.
            let meta = unsafe {
                let module = qjs::JS_VALUE_GET_PTR(self.0.as_raw()).cast();
                owned(ctx, qjs::JS_GetImportMeta(ctx.as_raw().as_ptr(), module))
            };
            let meta = meta?.get::<rquickjs::Object<'js>>()?;
            meta.set("cell", roots::host(ctx)?.get::<_, Value<'js>>("marks")?)?;
            meta.set("main", true)?;
        }
        // SAFETY: `JS_EvalFunction` consumes the reference that is made for it, and returns one that is ours.
        let promise = unsafe {
            let raw = ctx.as_raw().as_ptr();
            owned(ctx, qjs::JS_EvalFunction(raw, qjs::JS_DupValue(raw, self.0.as_raw())))
        };
        promise?.get()
    }
}
