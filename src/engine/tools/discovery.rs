//! `searchTools` and `describeTool`. They run here, so that the cell pays for them.

use rquickjs::{Coerced, Ctx, Object, Result, Value, function::Opt};
use serde_json::json;

use crate::{
    content::abridge,
    engine::{
        cell, channel,
        convert::{as_text, or_undefined, throw},
        define, errors, world,
    },
    sandbox::frame::{Answer, Report},
    tools::{Declarations, Detail, search, summary},
};

const DEFAULT_RESULTS: usize = 10;
const MOST_RESULTS: usize = 100;
/// Fits the smallest frame that a host can be set to.
const DECLARATION_BYTES: usize = 256 << 10;

pub fn install(host: &Object<'_>) -> Result<()> {
    define(host, "searchTools", search_tools)?;
    define(host, "describeTool", describe_tool)
}

fn search_tools<'js>(ctx: Ctx<'js>, query: Opt<Value<'js>>, limit: Opt<Value<'js>>) -> Result<Value<'js>> {
    let query = as_text(&or_undefined(&ctx, query))?;
    let query = query.ok_or_else(|| throw(&ctx, "searchTools expects a string of keywords"))?;
    // Models also write `{ limit: 5 }`.
    let limit = or_undefined(&ctx, limit);
    let Coerced(limit) =
        limit.as_object().map_or(Ok(limit.clone()), |options| options.get("limit"))?.get::<Coerced<f64>>()?;
    let limit = if limit >= 1.0 { MOST_RESULTS.min(limit as usize) } else { DEFAULT_RESULTS };
    ctx.json_parse(world::lookup(|| {
        let Answer::Listings(listings) = channel::ask(&Report::ListTools) else { return "[]".into() };
        let names = cell::with(|cell| cell.tools.clone());
        let tools: Vec<_> = names.lines().zip(listings.iter().map(|listing| &*listing.description)).collect();
        let found = search(&tools, &query).take(limit);
        found
            .map(|(name, about)| json!({ "name": name, "description": summary(about) }))
            .collect::<serde_json::Value>()
            .to_string()
    }))
}

fn describe_tool<'js>(ctx: Ctx<'js>, name: Opt<Value<'js>>) -> Result<String> {
    let name = as_text(&or_undefined(&ctx, name))?.ok_or_else(|| throw(&ctx, "describeTool expects a tool's name"))?;
    let (name, names) = (name.strip_prefix("tools.").unwrap_or(&name), cell::with(|cell| cell.tools.clone()));
    let Some(tool) = names.lines().position(|known| known == name) else {
        return Err(throw(&ctx, &format!("there is no tool {name:.120?}{}", errors::nearest_tool(name, &names))));
    };
    Ok(world::lookup(|| {
        let Answer::Defined { description, schemas } = channel::ask(&Report::Define { tool }) else {
            return String::new();
        };
        let declare = |detail| Declarations::of([(name, &*description, &*schemas)], detail, DECLARATION_BYTES);
        declare(Detail::Full).or_else(|| declare(Detail::Brief)).unwrap_or_else(|| {
            abridge(format!("tools.{name}: {description}\nInput: {}", schemas.input), DECLARATION_BYTES, "…")
        })
    }))
}
