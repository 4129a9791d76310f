//! What is kept of each tool's latest result, so that a failure can show its shape.

mod shape;

use rquickjs::{Ctx, Object, Persistent, Result, Value};

use self::shape::shape;
use crate::{
    cell::{self, LatestResult},
    roots,
    slips::{self, Origin},
};

/// An MCP result that is larger is kept only until the next one comes.
const KEPT_BYTES: usize = 64 << 10;

pub fn begin(ctx: &Ctx<'_>) -> Result<()> {
    let parses_json = cell::with(|cell| {
        cell.parses_json =
            cell.rules.catch_slips() && !cell.tools.is_empty() && cell.source.code.contains("JSON.parse");
        cell.parses_json
    });
    if parses_json { roots::prelude(ctx, "watchParsing")?.call(()) } else { Ok(()) }
}

pub fn let_go_of_large() {
    cell::with(|cell| {
        for latest in cell.latest_results.values_mut() {
            latest.unread.take_if(|(_, bytes)| *bytes > KEPT_BYTES);
        }
    });
}

pub fn see_plain(tool: usize, value: &Value<'_>) -> Result<()> {
    slips::learn(Origin::Result(tool), value);
    if parses_json() {
        roots::prelude(value.ctx(), "watchTexts")?.call::<_, ()>((tool, value))?;
    }
    keep(tool, value, None)
}

/// The script gets the latest plain result as the `body` of a response.
pub fn see_response(tool: usize) {
    cell::with(|cell| {
        if let Some(latest) = cell.latest_results.get_mut(&tool) {
            latest.shape = format!("{{status, headers, body: {}, next}}", latest.shape);
        }
    });
}

pub fn see_mcp(tool: usize, value: &Value<'_>, json_bytes: usize) -> Result<()> {
    let Some(result) = value.as_object().filter(|_| cell::rules().catch_slips()) else {
        return keep(tool, value, None);
    };
    keep(tool, value, Some((Persistent::save(value.ctx(), result.clone()), json_bytes)))?;
    slips::learn(Origin::McpResult(tool), value);
    roots::prelude(value.ctx(), "defineData")?.call((tool, value, parses_json()))
}

fn parses_json() -> bool {
    cell::with(|cell| cell.parses_json)
}

fn keep(tool: usize, value: &Value<'_>, unread: Option<(Persistent<Object<'static>>, usize)>) -> Result<()> {
    if cell::has_own_rules() {
        let latest = LatestResult { shape: shape(value)?, unread };
        cell::with(|cell| cell.latest_results.insert(tool, latest));
    }
    Ok(())
}

/// Adds the shape of `data` to that of each MCP result whose JSON is in its text.
pub fn outline_data(ctx: &Ctx<'_>) {
    let unread: Vec<_> = cell::with(|cell| {
        cell.latest_results.iter_mut().filter_map(|(tool, latest)| Some((*tool, latest.unread.take()?.0))).collect()
    });
    for (tool, result) in unread {
        let outline = || {
            let result = result.restore(ctx)?;
            let data: Value<'_> = result.get("data")?;
            (data.is_object() && !result.contains_key("structuredContent")?).then(|| shape(&data)).transpose()
        };
        // The script may have changed the result into something that cannot be read.
        if let Ok(Some(outline)) = outline().map_err(|_| ctx.catch()) {
            let addition = format!(", and its `.data` the shape {outline}");
            cell::with(|cell| _ = cell.latest_results.entry(tool).and_modify(|latest| latest.shape += &addition));
        }
    }
}
