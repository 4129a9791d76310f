//! How a cell ends under cellhost's own rules: its work is waited for, and an unhandled rejection fails it.

use cellhost_frames::Fault;
use rquickjs::{Ctx, Object, Persistent, Promise, Result, Value, promise::PromiseState, qjs};

use crate::{cell, channel::finish, define::define, errors, helpers::print, notes};

/// Under Codex's rules a script may leave any number of rejections unhandled, so only this many are kept for the note.
const NOTED_REJECTIONS: usize = 10_000;

/// A prepared source calls the functions in `marks` through `import.meta.cell`.
pub fn install(host: &Object<'_>) -> Result<()> {
    let marks = Object::new(host.ctx().clone())?;
    define(&marks, "keep", keep)?;
    define(&marks, "last", last)?;
    define(&marks, "entry", entry)?;
    define(&marks, "watch", watch)?;
    define(&marks, "dropped", || cell::with(|cell| cell.loose_ends.has_dropped_a_function = true))?;
    define(&marks, "asyncLoop", || cell::with(|cell| cell.loose_ends.has_looped_without_waiting = true))?;
    define(&marks, "asyncTest", |method: String| {
        cell::with(|cell| cell.loose_ends.method_given_async_test = Some(method));
    })?;
    host.set("marks", marks)?;
    define(&host.ctx().globals(), "exit", exit)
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
        if value.as_object().is_some_and(has_methods) {
            cell::with(|cell| cell.loose_ends.has_dropped_a_function = true);
        }
        return last(value);
    }
    let kept = Persistent::save(&value.ctx().clone(), value);
    cell::with(|cell| cell.loose_ends.entry = Some(kept));
}

/// As `{ async run() {…} }` has. Nothing calls those of a default export.
fn has_methods<'js>(object: &Object<'js>) -> bool {
    let mut members = object.values::<Value<'js>>().filter_map(|member| member.map_err(|_| object.ctx().catch()).ok());
    members.any(|member| member.is_function())
}

fn watch(function: Value<'_>, name: String) {
    let kept = Persistent::save(&function.ctx().clone(), function);
    cell::with(|cell| cell.loose_ends.watched_function = Some((name, kept)));
}

fn exit(ctx: Ctx<'_>) {
    let result = if cell::has_own_rules() { throw_unhandled(&ctx) } else { Ok(()) };
    let result = result.map_err(|error| errors::fault(&ctx, Fault::Exception, error));
    notes::send(&ctx, result.is_ok());
    finish(result)
}

/// The engine calls this when a promise without a handler rejects, and again if it gets a handler later.
pub fn track_rejection<'js>(ctx: Ctx<'js>, promise: Value<'js>, _reason: Value<'js>, is_handled: bool) {
    let Some(rejected) = promise.as_promise() else { return };
    let kept = Persistent::save(&ctx, rejected.clone());
    cell::with(|cell| {
        let ends = &mut cell.loose_ends;
        ends.rejections += 1;
        if is_handled {
            ends.unhandled.remove(&address(&promise));
        } else if cell.rules.are_own() || ends.unhandled.len() < NOTED_REJECTIONS {
            ends.unhandled.insert(address(&promise), (ends.rejections, kept));
        }
    });
}

/// Throws the earliest rejection that has no handler.
pub fn throw_unhandled(ctx: &Ctx<'_>) -> Result<()> {
    let earliest = cell::with(|cell| cell.loose_ends.earliest_unhandled());
    earliest.map_or(Ok(()), |promise| settled_value(promise.restore(ctx)?.into_value()).map(drop))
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
    // If the script has handled this rejection, it is no failure. If not, `throw_unhandled` reports it.
    if value.as_promise().is_some_and(|promise| promise.state() == PromiseState::Rejected) {
        return Ok(());
    }
    Some(settled_value(value)?).filter(|value| !value.is_undefined()).map_or(Ok(()), |value| print(&[value]))
}

fn settled_value(value: Value<'_>) -> Result<Value<'_>> {
    value.as_promise().and_then(Promise::result).unwrap_or(Ok(value))
}
