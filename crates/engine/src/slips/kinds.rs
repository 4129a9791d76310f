//! The engine's record of which fields the values from outside have. A *kind* stands for the objects at one place in them.

use rquickjs::{Array, Ctx, Object, Result, Value, qjs};

use crate::{
    cell,
    define::define,
    slip_table::Origin,
    values::{lossy, owned},
};

/// These four are as in the patches.
pub const PROMISES: usize = 1;
pub const SETTLED: usize = 2;
const GUESSED: i32 = -1;
const MOST_FIELDS: usize = 512;

unsafe extern "C" {
    fn JS_LearnKinds(ctx: *mut qjs::JSContext, value: qjs::JSValue, kind: u32) -> u32;
    fn JS_GetKinds(runtime: *mut qjs::JSRuntime) -> qjs::JSValue;
    fn JS_HasGuesses(runtime: *mut qjs::JSRuntime) -> bool;
}

#[derive(Default)]
pub struct Kind {
    /// Each has the kind of its objects, or 0.
    pub fields: Vec<(String, usize)>,
    /// The kind of an array's items or a dictionary's values, or 0. `None` if the objects are neither.
    pub items: Option<usize>,
    /// The fields that the script has read, and that no object has had.
    pub guesses: Vec<String>,
}

impl Kind {
    pub fn has(&self, name: &str) -> bool {
        self.fields.iter().any(|(field, _)| field == name)
    }
}

pub fn install(host: &Object<'_>) -> Result<()> {
    define(host, "learnText", |tool: usize, parsed: Value<'_>| learn(Origin::Text(tool), &parsed))
}

/// `value` has just been parsed, so that it has only data properties.
pub fn learn(origin: Origin, value: &Value<'_>) {
    if !cell::rules().catch_slips() || !value.is_object() {
        return;
    }
    let known = cell::with(|cell| cell.slips.kinds.iter().find(|(known, _)| *known == origin).map(|(_, kind)| *kind));
    // SAFETY: the value is live and of its context. Only the host's own code calls this, with values that it has parsed.
    let kind = unsafe { JS_LearnKinds(value.ctx().as_raw().as_ptr(), value.as_raw(), known.unwrap_or(0)) };
    if let (Some(tool), Some(result)) = (origin.tool(), value.as_object().filter(|_| !value.is_array())) {
        let structured = matches!(origin, Origin::McpResult(_)).then(|| result.get("structuredContent").ok()).flatten();
        _ = super::unread::see_result(tool, structured.as_ref().unwrap_or(result)).map_err(|_| value.ctx().catch());
    }
    if known.is_none() {
        cell::with(|cell| cell.slips.kinds.push((origin, kind)));
    }
}

pub fn has_guesses(ctx: &Ctx<'_>) -> bool {
    // SAFETY: `ctx` is a live context.
    unsafe { JS_HasGuesses(qjs::JS_GetRuntime(ctx.as_raw().as_ptr())) }
}

fn table<'js>(ctx: &Ctx<'js>) -> Result<Option<Array<'js>>> {
    // SAFETY: `ctx` is a live context, and the reference that is returned is ours.
    unsafe { owned(ctx, JS_GetKinds(qjs::JS_GetRuntime(ctx.as_raw().as_ptr()))) }?.get()
}

pub fn is_field_of_a_result(ctx: &Ctx<'_>, name: &str) -> bool {
    let has_field = |kind: Object<'_>| kind.get::<_, Option<i32>>(name).is_ok_and(|entry| entry > Some(GUESSED));
    table(ctx).ok().flatten().is_some_and(|kinds| kinds.iter().flatten().any(has_field))
}

/// Every kind, by its number.
pub fn all(ctx: &Ctx<'_>) -> Result<Vec<Kind>> {
    table(ctx)?.iter().flat_map(Array::iter::<Object<'_>>).map(|entries| read(&entries?)).collect()
}

fn read(entries: &Object<'_>) -> Result<Kind> {
    let mut kind = Kind::default();
    for entry in entries.props::<rquickjs::String<'_>, i32>() {
        let (name, entry) = entry?;
        match lossy(&name)? {
            name if entry == GUESSED => kind.guesses.push(name),
            name if name.is_empty() => kind.items = Some(entry as usize),
            name => kind.fields.push((name, entry as usize)),
        }
    }
    // A field that there was no room for may exist.
    if kind.fields.len() + kind.guesses.len() + 1 >= MOST_FIELDS {
        kind.guesses.clear();
    }
    Ok(kind)
}
