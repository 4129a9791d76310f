//! What a thrown value says: stack traces, and the text of a cell's failure.

mod callee;
mod wording;

use std::{cell::Cell, io};

use rquickjs::{Ctx, Error, Function, Object, Result, Value, qjs};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub use self::wording::nearest_tool;
use super::{
    cell,
    convert::{as_text, coerce, lossy},
    define, modules,
    source::Position,
};
use crate::{
    content::abridge,
    limits::MIB,
    sandbox::frame::{Failure, FailureKind},
};

/// Lets a script recurse about as deep as V8 does.
const SCRIPT_STACK_BYTES: usize = 8 * MIB;
/// For the host's own frames below and above the script's.
const SPARE_STACK_BYTES: usize = 2 * MIB;
/// For making the trace of a stack overflow.
const TRACE_STACK_BYTES: usize = MIB / 4;

thread_local! {
    static SCRIPT_STACK: Cell<usize> = const { Cell::new(0) };
}

/// Lets the real stack grow as far as is needed and allowed, and returns the script's share of it.
pub fn reserve_stack() -> io::Result<usize> {
    let wanted = (SCRIPT_STACK_BYTES + SPARE_STACK_BYTES) as u64;
    let size = getrlimit(Resource::Stack).maximum.map_or(wanted, |maximum| maximum.min(wanted));
    setrlimit(Resource::Stack, Rlimit { current: Some(size), maximum: Some(size) })?;
    SCRIPT_STACK.set((size as usize).saturating_sub(SPARE_STACK_BYTES).max(size as usize / 2));
    Ok(SCRIPT_STACK.get())
}

pub fn install(host: &Object<'_>) -> Result<()> {
    define(host, "traceHook", trace_hook)?;
    define(host, "callees", callees)?;
    define(host, "locate", locate)?;
    define(host, "reword", reword)
}

/// The engine calls this for each new error. Unlike a script's function it is entered without a check
/// of the stack, so it can make room for the prelude even when the error is an overflow.
fn trace_hook<'js>(ctx: Ctx<'js>, error: Value<'js>, sites: Value<'js>) -> Result<Value<'js>> {
    // SAFETY: `ctx` is live, and the real stack is `SPARE_STACK_BYTES` larger than the script's.
    let set_stack_size = |bytes: usize| unsafe {
        qjs::JS_SetMaxStackSize(qjs::JS_GetRuntime(ctx.as_raw().as_ptr()), bytes as _);
    };
    set_stack_size(SCRIPT_STACK.get() + TRACE_STACK_BYTES);
    let trace = modules::prelude(&ctx, "recordTrace").and_then(|record: Function<'js>| record.call((error, sites)));
    set_stack_size(SCRIPT_STACK.get());
    trace
}

fn reword(message: rquickjs::String<'_>) -> Result<Option<String>> {
    Ok(wording::as_v8(&lossy(&message)?))
}

fn callees(line: usize, column: usize) -> Vec<String> {
    cell::with(|cell| callee::candidates(&cell.source.code, line, column))
}

/// The line and column in what the model wrote.
fn locate(line: f64, column: f64) -> Option<String> {
    let position = cell::with(|cell| cell.source.original(Position { line: line as usize, column: column as usize }));
    position.as_ref().map(Position::to_string)
}

/// The value's `stack` if that is a string, else the value as a string, else nothing.
pub fn describe(thrown: &Value<'_>) -> String {
    let stack = thrown.as_object().map_or(Ok(None), |object| as_text(&object.get("stack")?));
    let stack = stack.unwrap_or_else(|_| {
        thrown.ctx().catch();
        None
    });
    stack.or_else(|| coerce(thrown).map_err(|_| thrown.ctx().catch()).ok()).unwrap_or_default()
}

/// Takes the exception that nothing caught.
pub fn failure(ctx: &Ctx<'_>, kind: FailureKind, error: Error) -> Failure {
    if !error.is_exception() {
        return Failure::new(FailureKind::Crashed, format!("the engine failed: {error}"));
    }
    let mut text = describe(&ctx.catch());
    let (tools, payload_bytes) = cell::with(|cell| (cell.tools.clone(), cell.payload_bytes));
    wording::add_hint(&mut text, &tools);
    // The error shares its message with up to half a message of output.
    Failure::new(kind, abridge(text, payload_bytes / 4, "…[cut to fit the message size limit]…"))
}
