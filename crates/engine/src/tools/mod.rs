//! `tools` and `ALL_TOOLS`.

mod calls;
mod discovery;
mod input;
mod validation;

use cellhost_frames::{Answer, Report};
use rquickjs::{Array, Ctx, Object, Result, Value, object::Property};

pub use self::{
    calls::{send_waiting, settle},
    validation::check_literal_inputs,
};
use crate::{cell, channel, define::define, media, roots, throw::throw, values::string, world};

/// Making a function for each of more tools than this would cost more than the rest of a short cell.
const EAGER_TOOLS: usize = 128;

pub fn install(host: &Object<'_>) -> Result<()> {
    calls::install(host)?;
    input::install(host)?;
    define(host, "reuseFinishedCalls", reuse_finished_calls)?;
    define(host, "listTools", list)?;
    define(host, "toolNames", names)?;
    define(host, "toolIndex", index_of)?;
    discovery::install(host)?;
    define(host, "contentBlock", media::content_block)
}

/// Fills the global `tools` with this cell's functions.
pub fn begin(ctx: &Ctx<'_>) -> Result<()> {
    let (names, rules) = cell::with(|cell| (cell.tools.clone(), cell.rules));
    for name in ["searchTools", "describeTool"].into_iter().filter(|_| rules.have_tool_search()) {
        ctx.globals().set(name, roots::host(ctx)?.get::<_, Value<'_>>(name)?)?;
    }
    if rules.are_own() {
        roots::prelude(ctx, "beginOwnRules")?.call::<_, ()>((rules.catch_slips(),))?;
    }
    match names.lines().take(EAGER_TOOLS + 1).count() {
        0 => Ok(()),
        1..=EAGER_TOOLS => roots::prelude(ctx, "defineTools")?.call(()),
        _ => roots::prelude(ctx, "defineToolsOnDemand")?.call(()),
    }
}

fn reuse_finished_calls(ctx: Ctx<'_>) -> Result<()> {
    let refusal = world::lookup(|| match channel::ask(&Report::Reuse) {
        Answer::Reusing(Err(refusal)) => refusal,
        _ => String::new(),
    });
    if refusal.is_empty() { Ok(()) } else { Err(throw(&ctx, &format!("reuseFinishedCalls() failed: {refusal}"))) }
}

fn names(ctx: Ctx<'_>) -> Result<Array<'_>> {
    let (list, names) = (Array::new(ctx)?, cell::with(|cell| cell.tools.clone()));
    names.lines().enumerate().try_for_each(|(index, name)| list.set(index, name))?;
    Ok(list)
}

fn index_of(name: rquickjs::String<'_>) -> Result<Option<usize>> {
    let name = crate::values::lossy(&name)?;
    Ok(cell::with(|cell| cell.tools.lines().position(|known| known == name)))
}

fn list(ctx: Ctx<'_>) -> Result<Array<'_>> {
    let (entries, names) = (Array::new(ctx.clone())?, cell::with(|cell| cell.tools.clone()));
    let Answer::Listings(listings) = channel::ask(&Report::ListTools) else { return Ok(entries) };
    for (index, (name, listing)) in names.lines().zip(listings.iter()).enumerate() {
        let entry = Object::new(ctx.clone())?;
        let signature = listing.signature.as_deref().map(|signature| ("signature", signature));
        for (key, text) in [("name", name), ("description", &listing.description)].into_iter().chain(signature) {
            entry.prop(key, Property::from(string(&ctx, text)?).writable().enumerable().configurable())?;
        }
        entries.set(index, entry)?;
    }
    Ok(entries)
}
