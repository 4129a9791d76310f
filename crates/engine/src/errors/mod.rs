//! What a thrown value says: stack traces, and the text of a cell's failure.

mod advice;
mod callee;
mod wording;

use std::{cell::Cell, io};

use cellhost_frames::{Fault, MIB, text::abridge};
use rquickjs::{Ctx, Error, Function, Object, Result, Value, qjs};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{
    cell,
    define::define,
    results, roots,
    source::Position,
    values::{describe, lossy},
};

pub use self::wording::nearest_tool;

/// Lets a script recurse about as deep as V8 does.
const SCRIPT_STACK_BYTES: usize = 10 * MIB;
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
    define(host, "callee", callee_at)?;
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
    let trace = roots::prelude(&ctx, "recordTrace").and_then(|record: Function<'js>| record.call((error, sites)));
    set_stack_size(SCRIPT_STACK.get());
    trace
}

fn reword(message: rquickjs::String<'_>) -> Result<Option<String>> {
    Ok(wording::as_v8(&lossy(&message)?))
}

fn callee_at(line: usize, column: usize) -> Option<String> {
    cell::with(|cell| callee::at(&cell.source.code, line, column))
}

/// The line and column in what the model wrote.
fn locate(line: f64, column: f64) -> Option<String> {
    let position = cell::with(|cell| cell.source.original(Position { line: line as usize, column: column as usize }));
    position.as_ref().map(Position::to_string)
}

/// Takes the exception that nothing caught.
pub fn fault(ctx: &Ctx<'_>, kind: fn(String) -> Fault, error: Error) -> Fault {
    if !error.is_exception() {
        return Fault::Engine(error.to_string());
    }
    let thrown = ctx.catch();
    let mut text = describe(&thrown);
    if cell::has_own_rules() && thrown.is_object() {
        let details = roots::prelude(ctx, "thrownDetails").and_then(|details| lossy(&details.call((thrown,))?));
        // A value that cannot be printed, such as one with a circle, keeps its plain text.
        let details = details.map_err(|_| ctx.catch()).unwrap_or_default();
        text = match &*text {
            _ if details.is_empty() => text,
            "[object Object]" => format!("Uncaught {details}"),
            _ => format!("{text}\n{details}"),
        };
    }
    let (tools, payload_bytes) = cell::with(|cell| (cell.tools.clone(), cell.payload_bytes));
    wording::add_hint(&mut text, &tools);
    if cell::has_own_rules() {
        results::outline_data(ctx);
        text = cell::with(|cell| advice::explain(text, cell));
    }
    // The error shares its message with up to half a message of output.
    kind(abridge(text, payload_bytes / 4, "…[cut to fit the message size limit]…"))
}
