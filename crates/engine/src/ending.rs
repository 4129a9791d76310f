//! How a cell ends in edition 2: its work is waited for, and whatever is dropped is reported.

use std::collections::BTreeMap;

use cellhost_frames::{Content, Edition, Fault, Limit};
use rquickjs::{Ctx, Object, Persistent, Promise, Result, Value, promise::PromiseState, qjs};

use crate::{
    cell,
    channel::finish,
    define::define,
    errors,
    helpers::{emit, print},
    values::coerce,
};

/// How many tools a note names.
const NAMED_TOOLS: usize = 10;
/// How many of the dropped timers are examined for work.
const EXAMINED_TIMERS: usize = 100;

/// A prepared source calls the functions in `marks` through `import.meta.cell`.
pub fn install(host: &Object<'_>) -> Result<()> {
    let marks = Object::new(host.ctx().clone())?;
    define(&marks, "keep", keep)?;
    define(&marks, "last", last)?;
    define(&marks, "entry", entry)?;
    define(&marks, "uncalled", |name: String| cell::with(|cell| cell.loose_ends.uncalled_function = Some(name)))?;
    define(&marks, "asyncTest", |method: String| {
        cell::with(|cell| cell.loose_ends.method_given_async_test = Some(method));
    })?;
    host.set("marks", marks)?;
    define(host, "noteRace", || cell::with(|cell| cell.loose_ends.timers_before_race = cell.timers.made))?;
    define(&host.ctx().globals(), "exit", exit)
}

pub fn may_race(code: &str) -> bool {
    [".race(", ".any("].iter().any(|call| code.contains(call))
}

fn address(promise: &Value<'_>) -> usize {
    // SAFETY: this only reads the bits of a live value.
    unsafe { qjs::JS_VALUE_GET_PTR(promise.as_raw()) }.addr()
}

fn keep(value: Value<'_>) -> Value<'_> {
    if let Some(promise) = value.as_promise() {
        let kept = Persistent::save(value.ctx(), promise.clone());
        cell::with(|cell| cell.loose_ends.awaited.insert(address(&value), kept));
    }
    value
}

fn last(value: Value<'_>) {
    let kept = Persistent::save(&value.ctx().clone(), keep(value));
    cell::with(|cell| cell.loose_ends.last_value = Some(kept));
}

fn entry(value: Value<'_>) {
    if !value.is_function() {
        return last(value);
    }
    let kept = Persistent::save(&value.ctx().clone(), value);
    cell::with(|cell| cell.loose_ends.entry = Some(kept));
}

fn exit(ctx: Ctx<'_>) {
    let result = if cell::edition() == Edition::One { Ok(()) } else { conclude(&ctx) };
    finish(result.map_err(|error| errors::fault(&ctx, Fault::Exception, error)))
}

/// The engine calls this when a promise without a handler rejects, and again if it gets a handler later.
pub fn track_rejection<'js>(ctx: Ctx<'js>, promise: Value<'js>, _reason: Value<'js>, is_handled: bool) {
    let Some(rejected) = promise.as_promise().filter(|_| cell::edition() == Edition::Two) else { return };
    let kept = Persistent::save(&ctx, rejected.clone());
    cell::with(|cell| {
        let ends = &mut cell.loose_ends;
        ends.rejections += 1;
        if is_handled {
            ends.unhandled.remove(&address(&promise));
        } else {
            ends.unhandled.insert(address(&promise), (ends.rejections, kept));
        }
    });
}

/// Throws the earliest rejection that has no handler.
pub fn throw_unhandled(ctx: &Ctx<'_>) -> Result<()> {
    let earliest = cell::with(|cell| cell.loose_ends.unhandled.values().min_by_key(|(order, _)| order).cloned());
    earliest.map_or(Ok(()), |(_, promise)| settled_value(promise.restore(ctx)?.into_value()).map(drop))
}

/// Calls the source's function, if it has one, and returns what that returned.
pub fn call_entry<'js>(ctx: &Ctx<'js>) -> Result<Option<Value<'js>>> {
    let Some(entry) = cell::with(|cell| cell.loose_ends.entry.take()) else { return Ok(None) };
    entry.restore(ctx)?.get::<rquickjs::Function<'js>>()?.call(()).map(keep).map(Some)
}

/// Whether all that the top-level statements yielded has settled. It throws as soon as one of those has failed.
pub fn is_all_settled(ctx: &Ctx<'_>) -> Result<bool> {
    let failed = cell::with(|cell| {
        let ends = &cell.loose_ends;
        ends.unhandled.keys().find_map(|address| ends.awaited.get(address)).cloned()
    });
    if let Some(failed) = failed {
        settled_value(failed.restore(ctx)?.into_value())?;
    }
    while let Some((address, promise)) = cell::with(|cell| cell.loose_ends.awaited.pop_first()) {
        if promise.clone().restore(ctx)?.state() == PromiseState::Pending {
            cell::with(|cell| cell.loose_ends.awaited.insert(address, promise));
            return Ok(false);
        }
    }
    Ok(true)
}

/// Prints what the source's function returned or, if nothing has been printed, the value of the last expression.
pub fn print_result<'js>(ctx: &Ctx<'js>, returned: Option<Value<'js>>) -> Result<()> {
    let last = cell::with(|cell| cell.loose_ends.last_value.take().filter(|_| !cell.loose_ends.has_printed));
    let Some(value) = returned.or(last.map(|last| last.restore(ctx)).transpose()?) else { return Ok(()) };
    // If the script has handled this rejection, it is no failure. If not, `conclude` reports it.
    if value.as_promise().is_some_and(|promise| promise.state() == PromiseState::Rejected) {
        return Ok(());
    }
    Some(settled_value(value)?).filter(|value| !value.is_undefined()).map_or(Ok(()), |value| print(&[value]))
}

fn settled_value(value: Value<'_>) -> Result<Value<'_>> {
    value.as_promise().and_then(Promise::result).unwrap_or(Ok(value))
}

/// Fails for an unhandled rejection, and otherwise tells the model what work was not done.
pub fn conclude(ctx: &Ctx<'_>) -> Result<()> {
    throw_unhandled(ctx)?;
    let (refusals, has_printed_a_promise) =
        cell::with(|cell| (cell.calls.refusals(), cell.loose_ends.has_printed_a_promise));
    let notes = [
        has_printed_a_promise.then(|| "A Promise was printed in place of its value: an await is missing.".into()),
        refusals.map(|(count, most)| format!("{count} calls were not made: they passed {}.", Limit::ToolCalls(most))),
        cell::with(|cell| cell.loose_ends.uncalled_function.take())
            .map(|name| format!("The function {name} was never called, so its work was not done.")),
        object_text_note(),
        async_test_note(),
        open_calls_note(),
        dropped_timers_note(ctx)?,
    ];
    notes.into_iter().flatten().for_each(|note| emit(Content::Text(format!("[{note}]"))));
    Ok(())
}

fn object_text_note() -> Option<String> {
    let name = cell::with(|cell| cell.tools.lines().nth(cell.loose_ends.tool_given_object_text?).map(String::from))?;
    Some(format!(
        "tools.{name} was sent the text \"[object Object]\" or \"[object Promise]\". If you did not mean that, await the \
         value, pick its field or use JSON.stringify."
    ))
}

/// A promise counts as `true`, so the script's result is wrong without any error.
fn async_test_note() -> Option<String> {
    let method = cell::with(|cell| cell.loose_ends.method_given_async_test.take())?;
    Some(format!(
        "An array's {method} does not wait for an async function, so its result is wrong. Get the values first, with \
         `await Promise.all(list.map(async …))`."
    ))
}

fn open_calls_note() -> Option<String> {
    let mut counts = BTreeMap::<usize, usize>::new();
    let names = cell::with(|cell| {
        cell.calls.open().for_each(|call| *counts.entry(call.tool).or_default() += 1);
        cell.tools.clone()
    });
    if counts.is_empty() {
        return None;
    }
    let named = counts
        .iter()
        .take(NAMED_TOOLS)
        .filter_map(|(&tool, count)| Some(format!("tools.{} ({count})", names.lines().nth(tool)?)));
    let list = named.chain((counts.len() > NAMED_TOOLS).then(|| "others".into())).collect::<Vec<_>>().join(", ");
    // The loser of a race is left open on purpose.
    let is_raced = cell::with(|cell| may_race(&cell.source.code));
    let advice = " You must await every call. In place of forEach, write `await Promise.all(list.map(async …))`.";
    let advice = if is_raced && cell::with(|cell| !cell.source.code.contains("forEach")) { "" } else { advice };
    Some(format!(
        "The script ended while these calls were still open, so they were cancelled and may or may not have taken \
         effect: {list}.{advice}"
    ))
}

/// A timer that only guards other work, as the loser of a race does, is dropped without a word.
fn dropped_timers_note(ctx: &Ctx<'_>) -> Result<Option<String>> {
    let (callbacks, code, raced) = cell::with(|cell| {
        (
            cell.timers.callbacks().take(EXAMINED_TIMERS).collect::<Vec<_>>(),
            cell.source.code.clone(),
            cell.loose_ends.timers_before_race,
        )
    });
    let mentions = |text: &str, words: &[&str]| words.iter().any(|word| text.contains(word));
    let mut holds_work = callbacks.iter().any(|(id, _)| *id > raced) && !mentions(&code, &["AbortC", "AbortS"]);
    for (_, callback) in callbacks {
        holds_work |= mentions(&coerce(callback.restore(ctx)?.as_value())?, &["text(", "console.", "tools.", "store("]);
    }
    Ok(holds_work.then(|| {
        "The script ended before a timer fired, so the code that waited for that timer did not run. You must await \
         it, as in `await new Promise((resolve) => setTimeout(resolve, ms))`."
            .into()
    }))
}
