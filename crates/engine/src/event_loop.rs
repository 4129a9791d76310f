//! Evaluates the source, then feeds it results and timers until its promise settles.

use cellhost_frames::{Fault, Input, Job, Report};
use rquickjs::{Ctx, Error, Promise, Result, Value, qjs};

use crate::{cell, channel, compile::compile, ending, errors, heap, notes, results, slips, timers, tools, world};

/// How many timers may fire, with no call open, before a rejection that still has no handler fails the cell.
const TIMERS_AFTER_A_REJECTION: u32 = 20;

pub fn run(ctx: &Ctx<'_>, mut job: Job) -> std::result::Result<(), Fault> {
    heap::set_limit(job.memory_bytes);
    let recording = job.recording.take();
    cell::begin(job);
    let failed = |error| errors::fault(ctx, Fault::Exception, error);
    world::begin(ctx, recording).map_err(failed)?;
    [tools::begin, slips::begin, results::begin].iter().try_for_each(|begin| begin(ctx)).map_err(failed)?;
    let module = compile(ctx)?;
    cell::with(|cell| cell.compiling = false);
    let evaluated = notes::begin(ctx).and_then(|()| module.evaluate());
    let result = evaluated.and_then(|promise| drive(ctx, &promise)).map_err(failed);
    notes::send(ctx, result.is_ok());
    result
}

fn drive<'js>(ctx: &Ctx<'js>, module: &Promise<'js>) -> Result<()> {
    let mut inputs = 0;
    run_until(ctx, &mut inputs, || Ok(module.result::<Value<'js>>().transpose()?.is_some()))?;
    if !cell::has_own_rules() {
        return Ok(());
    }
    let returned = ending::call_entry(ctx)?;
    run_until(ctx, &mut inputs, || ending::is_all_settled(ctx))?;
    ending::print_result(ctx, returned)?;
    ending::throw_unhandled(ctx)
}

fn run_until(ctx: &Ctx<'_>, inputs: &mut u64, is_done: impl Fn() -> Result<bool>) -> Result<()> {
    let mut fruitless_timers = 0;
    loop {
        run_jobs(ctx)?;
        if is_done()? {
            return Ok(());
        }
        tools::send_waiting(ctx)?;
        // A script may handle a rejection late, after awaiting something else. But if it has nothing left to wait
        // for, or only polls, the rejection is probably why it cannot go on.
        let (has_calls, has_timers, has_unhandled) = cell::with(|cell| {
            let has_unhandled = cell.rules.are_own() && !cell.loose_ends.unhandled.is_empty();
            (!cell.calls.is_empty(), cell.timers.first().is_some(), has_unhandled)
        });
        fruitless_timers = if has_unhandled && !has_calls { fruitless_timers + 1 } else { 0 };
        if fruitless_timers > if has_timers { TIMERS_AFTER_A_REJECTION } else { 0 } {
            ending::throw_unhandled(ctx)?;
        }
        let input = next_input(*inputs);
        *inputs += 1;
        match input {
            Input::Settle { call, result } => tools::settle(ctx, call, result)?,
            Input::Wake { timer } => timers::fire(ctx, timer).map_err(|error| after_microtasks(ctx, error))?,
            Input::Hold { time } => cell::with(|cell| cell.timers.hold(time)),
            Input::Facts(facts) => world::add_facts(facts),
            Input::Run(_) | Input::Check(_) | Input::Answer(_) | Input::Doze => return Err(Error::Unknown),
        }
    }
}

/// Runs microtasks until none is left or one throws.
///
/// rquickjs's own `drain_jobs` keeps each exception in a list outside the heap image. It would free the exception
/// during a later cell, when its memory holds something else.
fn run_jobs(ctx: &Ctx<'_>) -> Result<()> {
    let mut job_context = std::ptr::null_mut();
    loop {
        // SAFETY: `ctx` is live and is the runtime's only context, so a job's exception is left pending in it.
        match unsafe { qjs::JS_ExecutePendingJob(qjs::JS_GetRuntime(ctx.as_raw().as_ptr()), &raw mut job_context) } {
            0 => return Ok(()),
            1.. => {}
            _ => return Err(Error::Exception),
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
    world::flush();
    channel::send(&Report::Idle { inputs, next_timer: timers::next() });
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
    while run_jobs(ctx).is_err() {
        ctx.catch();
    }
    ctx.throw(thrown)
}
