//! `searchTools` and `describeTool`. They run here, so that the cell pays for them.

use std::rc::Rc;

use cellhost_catalog::{Detail, SearchIndex, declare_operation, declare_tools, summary};
use cellhost_frames::{
    Answer, Report,
    text::{abridge, quote},
};
use rquickjs::{Coerced, Ctx, Object, Result, Value, function::Opt};
use serde_json::json;

use crate::{
    cell::{self, Searchable},
    channel,
    define::define,
    errors,
    throw::throw,
    values::{as_text, or_undefined},
    world,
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
        let (Some(known), names) = (searchable(), cell::with(|cell| cell.tools.clone())) else { return "[]".into() };
        let ((index, listings), names) = (&*known, names.lines().collect::<Vec<_>>());
        let named = names.iter().position(|name| *name == query.trim().trim_start_matches("tools."));
        let found = named.into_iter().chain(index.search(&query).into_iter().filter(|&tool| Some(tool) != named));
        let entry = |tool: usize| {
            Some(json!({ "name": names.get(tool)?, "description": summary(&listings.get(tool)?.description) }))
        };
        found.take(limit).filter_map(entry).collect::<serde_json::Value>().to_string()
    }))
}

/// The index is built at a cell's first search.
fn searchable() -> Option<Searchable> {
    cell::with(|cell| cell.searchable.clone()).or_else(|| {
        let Answer::Listings(listings) = channel::ask(&Report::ListTools) else { return None };
        let names = cell::with(|cell| cell.tools.clone());
        let index = SearchIndex::new(names.lines().zip(listings.iter().map(|listing| &*listing.description)));
        Some(cell::with(|cell| cell.searchable.insert(Rc::new((index, listings))).clone()))
    })
}

fn describe_tool<'js>(ctx: Ctx<'js>, name: Opt<Value<'js>>) -> Result<String> {
    let name = as_text(&or_undefined(&ctx, name))?.ok_or_else(|| throw(&ctx, "describeTool expects a tool's name"))?;
    let (name, names) = (name.strip_prefix("tools.").unwrap_or(&name), cell::with(|cell| cell.tools.clone()));
    let Some(tool) = names.lines().position(|known| known == name) else {
        return Err(throw(&ctx, &format!("there is no tool {}{}", quote(name), errors::nearest_tool(name, &names))));
    };
    Ok(world::lookup(|| {
        let Answer::Defined { description, is_declared, schemas } = channel::ask(&Report::Define { tool }) else {
            return String::new();
        };
        let Some(schemas) = schemas.filter(|_| !is_declared) else {
            return abridge(description, DECLARATION_BYTES, "…");
        };
        if schemas.is_operation {
            return declare_operation(name, &description, &schemas);
        }
        let declare =
            |detail| declare_tools([(name, &*description, &*schemas)], cell::rules(), detail, DECLARATION_BYTES);
        declare(Detail::Full).or_else(|| declare(Detail::Brief)).unwrap_or_else(|| {
            abridge(format!("tools.{name}: {description}\nInput: {}", schemas.input), DECLARATION_BYTES, "…")
        })
    }))
}
