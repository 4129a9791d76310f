//! `setTimeout` and `setInterval`.
//!
//! The server keeps the clock for the earliest timer and says when it fires, so its table stays one
//! row a cell however many timers a script sets.

use std::time::Duration;

use cellhost_frames::NextTimer;
use rquickjs::{
    Coerced, Ctx, Function, Object, Persistent, Result, Value,
    function::{Opt, Rest},
};

use crate::{
    cell,
    define::define,
    throw::{throw, throw_instead},
    timer_table::{Callback, Timer},
    values::or_undefined,
    world,
};

const SHORTEST_PERIOD: Duration = Duration::from_millis(1);

pub fn install(globals: &Object<'_>) -> Result<()> {
    define(globals, "setTimeout", set_timeout)?;
    define(globals, "setInterval", set_interval)?;
    define(globals, "clearTimeout", clear)?;
    globals.set("clearInterval", globals.get::<_, Value<'_>>("clearTimeout")?)
}

pub fn next() -> Option<NextTimer> {
    let (due, id) = cell::with(|cell| cell.timers.first())?;
    Some(NextTimer { id, due, delay: due.saturating_sub(world::elapsed_unseen()) })
}

/// A timer that has been cleared meanwhile does nothing.
pub fn fire(ctx: &Ctx<'_>, id: u64) -> Result<()> {
    let Some(timer) = cell::with(|cell| cell.timers.remove(id)) else { return Ok(()) };
    if let Some(period) = timer.period {
        cell::with(|cell| cell.timers.arm(id, world::elapsed().saturating_add(period), timer.clone()));
    }
    timer.callback.restore(ctx)?.call((Rest(timer.arguments.restore(ctx)?),))
}

fn set_timeout<'js>(
    ctx: Ctx<'js>,
    callback: Opt<Value<'js>>,
    delay: Opt<Value<'js>>,
    Rest(arguments): Rest<Value<'js>>,
) -> Result<f64> {
    let (callback, delay) = checked(&ctx, "setTimeout", callback, delay)?;
    // Codex's own host drops the arguments.
    let arguments = if cell::has_own_rules() { arguments } else { Vec::new() };
    Ok(add(delay, Timer { callback, arguments: Persistent::save(&ctx, arguments), period: None }))
}

fn set_interval<'js>(
    ctx: Ctx<'js>,
    callback: Opt<Value<'js>>,
    period: Opt<Value<'js>>,
    Rest(arguments): Rest<Value<'js>>,
) -> Result<f64> {
    let (callback, period) = checked(&ctx, "setInterval", callback, period)?;
    let period = period.max(SHORTEST_PERIOD);
    Ok(add(period, Timer { callback, arguments: Persistent::save(&ctx, arguments), period: Some(period) }))
}

fn checked<'js>(
    ctx: &Ctx<'js>,
    name: &str,
    callback: Opt<Value<'js>>,
    delay: Opt<Value<'js>>,
) -> Result<(Callback, Duration)> {
    let callback: Option<Function<'js>> = callback.0.and_then(Value::into_function);
    let callback = callback.ok_or_else(|| throw(ctx, &format!("{name} expects a function callback")))?;
    let Coerced(millis) = or_undefined(ctx, delay).get::<Coerced<f64>>()?;
    Ok((Persistent::save(ctx, callback), Duration::from_millis(if millis.is_finite() { millis as u64 } else { 0 })))
}

fn add(delay: Duration, timer: Timer) -> f64 {
    cell::with(|cell| {
        cell.timers.made += 1;
        cell.timers.arm(cell.timers.made, world::elapsed().saturating_add(delay), timer);
        cell.timers.made as f64
    })
}

fn clear<'js>(ctx: Ctx<'js>, id: Opt<Value<'js>>) -> Result<()> {
    let id = or_undefined(&ctx, id).get::<Coerced<f64>>();
    let Coerced(id) = id.map_err(|_| throw_instead(&ctx, "clearTimeout expects a numeric timeout id"))?;
    cell::with(|cell| cell.timers.remove(id as u64));
    Ok(())
}
