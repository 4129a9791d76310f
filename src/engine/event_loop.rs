//! Evaluates the source, then feeds it results and timers until its promise settles.

use std::time::Duration;

use rquickjs::{Coerced, Ctx, Error, Object, Persistent, Promise, Result, Value, function::Opt};

use super::{
    cell, channel,
    convert::{or_undefined, throw, throw_instead},
    define, errors, heap, modules, tools, world,
};
use crate::sandbox::frame::{Failure, FailureKind, Input, Job, Report};

pub fn install(globals: &Object<'_>) -> Result<()> {
    define(globals, "setTimeout", set_timeout)?;
    define(globals, "clearTimeout", clear_timeout)
}

pub fn run(ctx: &Ctx<'_>, job: Job) -> std::result::Result<(), Failure> {
    heap::set_limit(job.memory_bytes);
    world::begin();
    cell::begin(job);
    let failed = |kind| move |error| errors::failure(ctx, kind, error);
    let module = tools::begin(ctx).and_then(|()| modules::compile_cell(ctx)).map_err(failed(FailureKind::Syntax))?;
    module.evaluate().and_then(|promise| drive(ctx, &promise)).map_err(failed(FailureKind::Exception))
}

fn drive<'js>(ctx: &Ctx<'js>, module: &Promise<'js>) -> Result<()> {
    let mut inputs = 0;
    loop {
        ctx.drain_jobs()
            .map_err(|error| error.into_value(ctx).map_or_else(|error| error, |thrown| ctx.throw(thrown)))?;
        if let Some(result) = module.result::<Value<'js>>() {
            return result.map(drop);
        }
        let input = next_input(inputs);
        inputs += 1;
        match input {
            Input::Settle { call, result } => tools::settle(ctx, call, result)?,
            Input::Wake { timer } => {
                if let Some(callback) = remove_timer(timer) {
                    callback.restore(ctx)?.call::<_, ()>(()).map_err(|error| after_microtasks(ctx, error))?;
                }
            }
            Input::Run(_) | Input::Answer(_) | Input::Doze => return Err(Error::Unknown),
        }
    }
}

fn next_input(inputs: u64) -> Input {
    let mut may_doze = false;
    while let Some(input) = channel::poll() {
        match input {
            Input::Doze => may_doze = true,
            input => return input,
        }
    }
    channel::send(&Report::Idle { inputs, next_timer: next_timer() });
    loop {
        // SAFETY: no script is running between inputs, and receiving one touches no value of the engine's.
        match if may_doze { unsafe { heap::image::doze(channel::receive) } } else { channel::receive() } {
            Input::Doze => may_doze = true,
            input => return input,
        }
    }
}

/// What is queued still runs before an exception ends the cell.
fn after_microtasks(ctx: &Ctx<'_>, error: Error) -> Error {
    if !error.is_exception() {
        return error;
    }
    let thrown = ctx.catch();
    while let Err(later) = ctx.drain_jobs() {
        drop(later.into_value(ctx));
    }
    ctx.throw(thrown)
}

/// The server keeps the clock for the earliest timer and says when it fires, so its table stays
/// one row a cell however many timers a script sets.
fn next_timer() -> Option<(u64, Duration)> {
    let (due, timer) = cell::with(|cell| cell.timers_by_time.first().copied())?;
    Some((timer, due.saturating_sub(world::elapsed())))
}

fn remove_timer(timer: u64) -> Option<cell::Callback> {
    cell::with(|cell| {
        let (due, callback) = cell.timers.remove(&timer)?;
        cell.timers_by_time.remove(&(due, timer));
        Some(callback)
    })
}

fn set_timeout<'js>(ctx: Ctx<'js>, callback: Opt<Value<'js>>, delay: Opt<Value<'js>>) -> Result<f64> {
    let callback = callback.0.and_then(Value::into_function);
    let callback = callback.ok_or_else(|| throw(&ctx, "setTimeout expects a function callback"))?;
    let Coerced(millis) = or_undefined(&ctx, delay).get::<Coerced<f64>>()?;
    let due =
        world::elapsed().saturating_add(Duration::from_millis(if millis.is_finite() { millis as u64 } else { 0 }));
    let callback = Persistent::save(&ctx, callback);
    Ok(cell::with(|cell| {
        cell.timers_made += 1;
        cell.timers.insert(cell.timers_made, (due, callback));
        cell.timers_by_time.insert((due, cell.timers_made));
        cell.timers_made as f64
    }))
}

fn clear_timeout<'js>(ctx: Ctx<'js>, timer: Opt<Value<'js>>) -> Result<()> {
    let timer = or_undefined(&ctx, timer).get::<Coerced<f64>>();
    let Coerced(timer) = timer.map_err(|_| throw_instead(&ctx, "clearTimeout expects a numeric timeout id"))?;
    remove_timer(timer as u64);
    Ok(())
}
