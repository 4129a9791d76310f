//! What runs inside a cell's process: QuickJS and the globals. It knows neither tokio, tonic nor the sandbox.
//!
//! The zygote builds one realm and takes an image of its heap. A process runs a cell in that realm,
//! and may then restore the image and run another, which finds no trace of the first.
//!
//! State outside the image is not restored, so each piece of it has a rule:
//!
//! - `cell` is cleared before the image is restored, because it holds values of the engine's.
//! - `world` and the heap's account are set anew when a cell begins.
//! - The objects in `roots`, and the closures behind Rust functions, are made before the image is taken.
//! - The cached collator and number formatter depend on nothing but the options that they are filed under.
//! - rquickjs keeps the exceptions of failed jobs, so `event_loop` runs jobs without it.

#![allow(unsafe_code, reason = "it owns QuickJS's heap")]

mod call_table;
mod cell;
mod channel;
mod compile;
mod convert;
mod date_parse;
mod define;
mod definitions;
mod ending;
mod errors;
mod event_loop;
#[cfg(not(feature = "stock"))]
mod fast;
mod formats;
mod heap;
mod helpers;
mod intl;
mod loose_ends;
mod math;
mod mcp;
mod media;
mod modules;
mod notes;
pub mod place;
mod results;
mod roots;
mod rounding;
mod slip_table;
mod slips;
mod source;
mod throw;
mod timer_table;
mod timers;
mod tools;
mod values;
mod web;
mod world;

use std::fs::File;

use anyhow::anyhow;
use cellhost_frames::{Content, Fault, Input, Job, Report};
use rquickjs::{CatchResultExt, Context, Ctx, Object, Runtime};

use self::{
    channel::finish,
    heap::image::{self, Seal},
};

pub struct Engine {
    context: Context,
}

impl Engine {
    pub fn new(seal: Seal) -> anyhow::Result<Self> {
        let stack_bytes = errors::reserve_stack()?;
        let runtime = Runtime::new_with_alloc(heap::Allocator::new()?)?;
        runtime.set_max_stack_size(stack_bytes);
        runtime.set_loader(modules::Imports, modules::Imports);
        runtime.set_host_promise_rejection_tracker(Some(Box::new(ending::track_rejection)));
        let context = Context::full(&runtime)?;
        context.with(|ctx| {
            heap::attach(&ctx);
            install(&ctx).catch(&ctx).map_err(|error| anyhow!("building the realm: {error}"))
        })?;
        runtime.run_gc();
        // SAFETY: no call into the engine is under way.
        unsafe { image::take(seal) }?;
        // What is done here is not done again in each fork.
        cell::clear();
        channel::prepare();
        std::panic::set_hook(Box::new(|panic| finish(Err(Fault::Engine(panic.to_string())))));
        Ok(Self { context })
    }

    /// Runs the cells that the server sends, for as long as this process is as good as new.
    pub fn serve(&self, socket: File) {
        channel::open(socket);
        let (mut job, mut is_first) = (next_script(), true);
        loop {
            let result = self.context.with(|ctx| event_loop::run(&ctx, *job));
            if !image::can_restore() {
                finish(result);
            }
            channel::send(&Report::Done { result, reusable: true });
            cell::clear();
            // Many sessions have one cell, so only a process that has been reused gets ready in advance.
            let awaited = std::mem::take(&mut is_first).then(next_script);
            // SAFETY: `run` has returned and the cell's state is dropped, so the only values that Rust
            // still holds were made before the image was taken.
            unsafe { image::restore() };
            job = awaited.unwrap_or_else(next_script);
        }
    }
}

/// Skips what was still on its way to the previous cell. It does schema checks meanwhile, which leave the engine as it is.
fn next_script() -> Box<Job> {
    loop {
        match channel::receive() {
            Input::Run(job) => return job,
            Input::Check(check) => {
                let print = |place| channel::send(&Report::Output(Content::Text(place)));
                let checked = cellhost_catalog::check_schema(*check).map_err(Fault::Exception);
                let result = checked.map(|undeclared| undeclared.into_iter().for_each(print));
                channel::send(&Report::Done { result, reusable: true });
            }
            _ => {}
        }
    }
}

/// Gives a realm that is no cell's all that cellhost changes in the engine itself. The example `patched` uses it.
pub fn patch_realm(ctx: &Ctx<'_>, has_own_rules: bool) -> rquickjs::Result<()> {
    #[cfg(not(feature = "stock"))]
    fast::install(ctx);
    if has_own_rules {
        slips::switch_on_rules(ctx);
        let learn = |parsed: rquickjs::Value<'_>| slips::learn(slips::Origin::Other, &parsed);
        ctx.globals().set("takeAsResult", rquickjs::Function::new(ctx.clone(), learn)?)?;
    }
    Ok(())
}

fn install(ctx: &Ctx<'_>) -> rquickjs::Result<()> {
    #[cfg(not(feature = "stock"))]
    fast::install(ctx);
    let host = Object::new(ctx.clone())?;
    helpers::install(&ctx.globals())?;
    media::install(&ctx.globals())?;
    timers::install(&ctx.globals())?;
    web::install(&host)?;
    errors::install(&host)?;
    ending::install(&host)?;
    notes::install(&host)?;
    tools::install(&host)?;
    world::install(&host)?;
    intl::install(&host)?;
    slips::install(&host)?;
    formats::install(&host)?;
    modules::install(&host)?;
    rounding::install();
    math::install(&ctx.globals().get("Math")?)?;
    date_parse::install(&host)?;
    modules::run_prelude(host)
}
