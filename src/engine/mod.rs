//! What runs inside a cell's process: QuickJS and the globals. It knows neither tokio nor tonic.
//!
//! The zygote builds one realm and takes an image of its heap. A process runs a cell in that realm,
//! and may then restore the image and run another, which finds no trace of the first.

mod cell;
mod channel;
mod convert;
mod date_parse;
mod errors;
mod event_loop;
mod heap;
mod helpers;
mod intl;
mod math;
mod mcp;
mod media;
mod modules;
mod source;
mod timers;
mod tools;
mod web;
mod world;

use std::fs::File;

use anyhow::anyhow;
use rquickjs::{CatchResultExt, Context, Ctx, Function, Object, Runtime, Value, function::IntoJsFunc};

use self::heap::image;
use crate::sandbox::frame::{Failure, FailureKind, Report};

pub struct Engine {
    context: Context,
}

impl Engine {
    pub fn new() -> anyhow::Result<Self> {
        let stack_bytes = errors::reserve_stack()?;
        let runtime = Runtime::new_with_alloc(heap::Allocator::new()?)?;
        runtime.set_max_stack_size(stack_bytes);
        runtime.set_loader(modules::Imports, modules::Imports);
        let context = Context::full(&runtime)?;
        context.with(|ctx| {
            heap::attach(&ctx);
            install(&ctx).catch(&ctx).map_err(|error| anyhow!("building the realm: {error}"))
        })?;
        runtime.run_gc();
        // SAFETY: no call into the engine is under way.
        unsafe { image::take() }?;
        // What is done here is not done again in each fork.
        cell::clear();
        channel::prepare();
        std::panic::set_hook(Box::new(|panic| {
            finish(Err(Failure::new(FailureKind::Crashed, format!("the engine failed: {panic}"))));
        }));
        Ok(Self { context })
    }

    /// Runs the cells that the server sends, for as long as this process is as good as new.
    pub fn serve(&self, socket: File) {
        channel::open(socket);
        let (mut job, mut is_first) = (channel::next_job(), true);
        loop {
            let result = self.context.with(|ctx| event_loop::run(&ctx, *job));
            if !image::can_restore() {
                finish(result);
            }
            channel::send(&Report::Done { result, reusable: true });
            cell::clear();
            // Many sessions have one cell, so only a process that has been reused gets ready in advance.
            let awaited = std::mem::take(&mut is_first).then(channel::next_job);
            // SAFETY: `run` has returned and the cell's state is dropped, so the only values that Rust
            // still holds were made before the image was taken.
            unsafe { image::restore() };
            job = awaited.unwrap_or_else(channel::next_job);
        }
    }
}

fn install(ctx: &Ctx<'_>) -> rquickjs::Result<()> {
    let host = Object::new(ctx.clone())?;
    helpers::install(&ctx.globals())?;
    media::install(&ctx.globals())?;
    timers::install(&ctx.globals())?;
    web::install(&host)?;
    errors::install(&host)?;
    tools::install(&host)?;
    world::install(&host)?;
    intl::install(&host)?;
    math::install(&ctx.globals().get("Math")?)?;
    date_parse::install(&host)?;
    modules::run_prelude(host)
}

/// Makes a Rust function a property of `target`.
fn define<'js, P>(target: &Object<'js>, name: &str, function: impl IntoJsFunc<'js, P> + 'js) -> rquickjs::Result<()> {
    let function = Function::new(target.ctx().clone(), function)?.with_name(name)?;
    // Its closure is outside the heap image, so a script that deletes the property must not free it.
    keep_forever(function.as_value());
    target.set(name, function)
}

fn keep_forever(value: &Value<'_>) {
    std::mem::forget(value.clone());
}

/// Ends the cell from anywhere, with nothing else running: no `catch`, `finally` or microtask.
fn finish(result: Result<(), Failure>) -> ! {
    channel::send_last(&Report::Done { result, reusable: false })
}

/// Leaves the process without running any clean-up, which the system call filter would not allow.
pub fn quit() -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(0) }
}
