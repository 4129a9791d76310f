//! Evaluates the source, then feeds it results and timers until its promise settles.

use rquickjs::{Ctx, Error, Promise, Result, Value};

use super::{cell, channel, errors, heap, source, timers, tools, world};
use crate::sandbox::frame::{Failure, FailureKind, Input, Job, Report};

pub fn run(ctx: &Ctx<'_>, mut job: Job) -> std::result::Result<(), Failure> {
    heap::set_limit(job.memory_bytes);
    let (recording, finds_tools) = (job.recording.take(), job.finds_tools);
    cell::begin(job);
    let failed = |error| errors::failure(ctx, FailureKind::Exception, error);
    world::begin(ctx, recording).and_then(|()| tools::begin(ctx, finds_tools)).map_err(failed)?;
    let module = source::compile(ctx)?;
    cell::with(|cell| cell.compiling = false);
    module.evaluate().and_then(|promise| drive(ctx, &promise)).map_err(failed)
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
            Input::Wake { timer } => timers::fire(ctx, timer).map_err(|error| after_microtasks(ctx, error))?,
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
    while let Err(later) = ctx.drain_jobs() {
        drop(later.into_value(ctx));
    }
    ctx.throw(thrown)
}
