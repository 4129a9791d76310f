//! `tools` and `ALL_TOOLS`.

mod dialects;
mod discovery;
mod validation;

use rquickjs::{Array, Ctx, Error, Function, Object, Persistent, Promise, Result, Value, object::Property};

pub use self::validation::Validators;
use super::{
    cell::{self, OpenCall},
    channel,
    convert::{call_site, host_error, string, to_json},
    define,
    helpers::too_large,
    mcp, media, modules,
};
use crate::sandbox::frame::{Answer, CallResult, Report};

const TOO_MANY_PENDING: &str = "code-mode session has too many pending delegate calls";

pub fn install(host: &Object<'_>) -> Result<()> {
    define(host, "call", call)?;
    define(host, "listTools", list)?;
    discovery::install(host)?;
    define(host, "contentBlock", media::content_block)
}

/// Fills the global `tools` with this cell's functions.
pub fn begin(ctx: &Ctx<'_>, finds_tools: bool) -> Result<()> {
    for name in ["searchTools", "describeTool"].into_iter().filter(|_| finds_tools) {
        ctx.globals().set(name, modules::host(ctx)?.get::<_, Value<'_>>(name)?)?;
    }
    let names = cell::with(|cell| cell.tools.clone());
    if names.is_empty() { Ok(()) } else { modules::prelude(ctx, "defineTools")?.call((names.trim_end(),)) }
}

fn call<'js>(ctx: Ctx<'js>, tool: usize, input: Value<'js>) -> Result<Promise<'js>> {
    let input = (!input.is_undefined()).then(|| to_json(&input)).transpose()?;
    let ((promise, resolve, reject), site) = (ctx.promise()?, call_site(&ctx)?);
    let problem = input.as_deref().and_then(|json| too_large("the tool call failed: its input", json));
    if let Some(problem) = problem.or_else(|| validation::refusal(tool, input.as_deref())) {
        reject.call::<_, ()>((host_error(&ctx, site, &problem)?,))?;
        return Ok(promise);
    }
    let [resolve, reject] = [resolve, reject].map(|settler| Persistent::save(&ctx, settler));
    let open = OpenCall { resolve, reject, site: site.map(|site| Persistent::save(&ctx, site)) };
    let call = cell::with(|cell| {
        cell.calls_made += 1;
        cell.calls.insert(cell.calls_made, open);
        cell.calls_made
    });
    channel::send(&Report::Call { call, tool, input });
    Ok(promise)
}

pub fn settle<'js>(ctx: &Ctx<'js>, call: u64, result: CallResult) -> Result<()> {
    let Some(OpenCall { resolve, reject, site }) = cell::with(|cell| cell.calls.remove(&call)) else { return Ok(()) };
    let site = site.map(|site| site.restore(ctx)).transpose()?;
    let value = match result {
        CallResult::Json(json) => ctx.json_parse(json),
        CallResult::McpJson(json) => ctx.json_parse(json).and_then(|value| mcp::mark_result(&value).map(|()| value)),
        CallResult::Error(message) => Err(ctx.throw(host_error(ctx, site, &message)?)),
        CallResult::TooManyPending => Err(ctx.throw(host_error(ctx, site, TOO_MANY_PENDING)?)),
    };
    let (settler, value): (Function<'js>, _) = match value {
        Ok(value) => (resolve.restore(ctx)?, value),
        // Valid JSON can still be nested too deep for the engine.
        Err(Error::Exception) => (reject.restore(ctx)?, ctx.catch()),
        Err(error) => return Err(error),
    };
    settler.call((value,))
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
