//! Watches a running script for the slips that would give a wrong answer in silence. `patches/rules` is the engine's half.

mod choices;
mod doubts;
mod garbled;
mod guesses;
mod json_numbers;
mod kinds;
mod pages;
mod texts;
mod unread;

use std::{ffi::c_char, rc::Rc};

use rquickjs::{Ctx, Object, Result, qjs};

pub use self::{
    garbled::{Garble, find_garbled, has_garbled},
    json_numbers::{see_inexact_json, watch_json},
    kinds::{is_field_of_a_result, learn},
    pages::see_answer,
    texts::{see_json, see_outgoing},
    unread::see_refusal,
};
pub use crate::slip_table::Origin;
use crate::{cell, definitions, roots, slip_table::Doubt, source::Facts};

/// How many notes about single calls and texts a script gets.
const MOST_NOTES: usize = 5;

/// `JSCellRules` in the patches.
#[repr(C)]
struct CellRules {
    script_file: *const c_char,
    see_inexact_json: extern "C" fn(f64),
    see_garbled_text: unsafe extern "C" fn(*mut qjs::JSContext, qjs::JSValue, i32, qjs::JSAtom),
    see_doubt: unsafe extern "C" fn(*mut qjs::JSContext, Doubt, qjs::JSValue, qjs::JSValue),
}

const RULES: &CellRules = &CellRules {
    script_file: c"exec_main.mjs".as_ptr(),
    see_inexact_json,
    see_garbled_text: garbled::see,
    see_doubt: doubts::see,
};

unsafe extern "C" {
    fn JS_SetCellRules(runtime: *mut qjs::JSRuntime, rules: &'static CellRules);
}

pub fn install(host: &Object<'_>) -> Result<()> {
    garbled::install(host)?;
    kinds::install(host)
}

/// Restoring the heap image switches the rules off again.
pub fn switch_on_rules(ctx: &Ctx<'_>) {
    json_numbers::take_loss();
    // SAFETY: `ctx` is a live context, and the rules live for ever.
    unsafe { JS_SetCellRules(qjs::JS_GetRuntime(ctx.as_raw().as_ptr()), RULES) }
}

pub fn begin(ctx: &Ctx<'_>) -> Result<()> {
    if !cell::rules().catch_slips() {
        return Ok(());
    }
    switch_on_rules(ctx);
    texts::begin();
    // Each global costs time to define, and code that can reach one without naming it is rare.
    let source = cell::with(|cell| cell.source.code.clone());
    let names =
        ["CSV", "YAML", "DOMParser", "require", "import", "reuseFinishedCalls", "globalThis", "eval", "Function"];
    if names.iter().any(|name| source.contains(name)) {
        roots::prelude(ctx, "defineOwnGlobals")?.call::<_, ()>(())?;
    }
    Ok(())
}

pub fn facts() -> Rc<Facts> {
    cell::with(|cell| cell.slips.facts.get_or_insert_with(|| Rc::new(Facts::of(&cell.source.code))).clone())
}

/// The script gets each note once, when it ends.
pub fn add_note(note: String) {
    cell::with(|cell| {
        if cell.slips.notes.len() < MOST_NOTES && !cell.slips.notes.contains(&note) {
            cell.slips.notes.push(note);
        }
    });
}

/// A note that starts with the tool's name.
pub fn add_remark(tool: usize, remark: &str) {
    if let Some(name) = definitions::name(tool) {
        add_note(format!("A call to tools.{name} {remark}"));
    }
}

/// `is_nan` says that one of the printed values was NaN itself.
pub fn see_printed(ctx: &Ctx<'_>, line: &str, is_nan: bool) {
    if cell::rules().catch_slips() {
        texts::see_printed(ctx, line, is_nan);
        unread::see_printed(line);
    }
}

pub fn notes(ctx: &Ctx<'_>, has_succeeded: bool) -> Vec<String> {
    if !cell::rules().catch_slips() {
        return Vec::new();
    }
    if has_succeeded {
        pages::add_notes();
    }
    let mut notes = cell::with(|cell| std::mem::take(&mut cell.slips.notes));
    notes.extend(doubts::notes());
    if has_succeeded {
        notes.extend(guesses::notes(ctx).into_iter().chain(unread::notes()).chain(choices::note()));
        notes.extend(unread::swallowed_refusal());
    }
    if json_numbers::take_loss() && !cell::with(|cell| cell.slips.has_printed_nan) {
        notes.push(
            "The script wrote NaN, Infinity or an invalid Date as JSON, where it became null. A field may be missing, or \
             a text may be no number."
                .into(),
        );
    }
    notes
}
