//! The notes that follow a script's output. Each says what happened and what to write instead, and none changes how
//! the script ends.

use std::collections::BTreeMap;

use cellhost_frames::{Content, Limit, Report, text::abridge};
use rquickjs::{Ctx, Object, Result, Value, qjs};

use crate::{
    cell, channel,
    define::define,
    definitions, roots, slips, source,
    values::{coerce, describe},
};

/// How many tools a note names.
const NAMED_TOOLS: usize = 10;
/// How many of the dropped timers are examined for work.
const EXAMINED_TIMERS: usize = 100;
/// The most that a note quotes of a rejection.
const REASON_BYTES: usize = 300;
/// A longer source could be nested deep enough to overflow the parser's stack, and a note must not end a cell.
const PARSED_BYTES: usize = 8 << 10;

unsafe extern "C" {
    fn JS_IsUncalledFunction(value: qjs::JSValue) -> bool;
}

pub fn install(host: &Object<'_>) -> Result<()> {
    define(host, "noteRace", || cell::with(|cell| cell.loose_ends.timers_before_race = cell.timers.made))?;
    define(host, "noteReadAsMcp", || cell::with(|cell| cell.loose_ends.has_read_plain_result_as_mcp = true))
}

/// Sets up the watches that the cell's source may need.
pub fn begin(ctx: &Ctx<'_>) -> Result<()> {
    let code = cell::with(|cell| cell.source.code.clone());
    if may_race(&code) {
        roots::prelude(ctx, "watchRaces")?.call::<_, ()>(())?;
    }
    if cell::has_own_rules() && can_watch_structured_content(&code) {
        cell::with(|cell| cell.loose_ends.watches_plain_results = true);
    }
    Ok(())
}

fn may_race(code: &str) -> bool {
    [".race(", ".any("].iter().any(|call| code.contains(call))
}

/// The watch is an inherited property, which a script that quotes the name could find with `in`.
fn can_watch_structured_content(code: &str) -> bool {
    let mut rests = code.split("structuredContent").skip(1).peekable();
    rests.peek().is_some() && rests.all(|rest| !rest.starts_with(['"', '\'', '`']))
}

/// Call this with each result that is not an MCP result.
pub fn see_plain_result(value: &Value<'_>) -> Result<()> {
    if cell::with(|cell| cell.loose_ends.watches_plain_results) {
        roots::prelude(value.ctx(), "watchPlainResult")?.call::<_, ()>((value,))?;
    }
    Ok(())
}

pub fn send(ctx: &Ctx<'_>, has_succeeded: bool) {
    let mut notes = Vec::new();
    // A failure says that the work is not done, and under cellhost's own rules it lists the calls.
    if has_succeeded {
        notes.extend([
            printed_promise(),
            refused_calls(),
            uncalled_function(ctx),
            dropped_function(),
            object_as_text(),
            async_test(),
            async_loop(),
            dropped_timers(ctx),
            unhandled_rejection(ctx),
        ]);
    }
    if has_succeeded || !cell::has_own_rules() {
        notes.push(open_calls());
    }
    if has_succeeded && notes.iter().all(Option::is_none) {
        notes.push(only_declarations().or_else(unused_entry));
    }
    notes.extend([plain_result_read_as_mcp(), rounded_number()]);
    for note in notes.into_iter().flatten().chain(slips::notes(ctx, has_succeeded)) {
        channel::send(&Report::Output(Content::note(&note)));
    }
}

fn printed_promise() -> Option<String> {
    cell::with(|cell| cell.loose_ends.has_printed_a_promise)
        .then(|| "A Promise was printed in place of its value: an await is missing.".into())
}

fn refused_calls() -> Option<String> {
    let (count, most) = cell::with(|cell| cell.calls.refusals())?;
    Some(format!("{count} calls were not made: they passed {}.", Limit::ToolCalls(most)))
}

fn uncalled_function(ctx: &Ctx<'_>) -> Option<String> {
    let (name, function) = cell::with(|cell| cell.loose_ends.watched_function.take())?;
    let function = function.restore(ctx).ok()?;
    // SAFETY: this only reads a live value, of any type.
    let is_uncalled = unsafe { JS_IsUncalledFunction(function.as_raw()) };
    is_uncalled.then(|| never_called(&name))
}

fn never_called(name: &str) -> String {
    format!("The function {name} was never called, so its work was not done. Call it and await it.")
}

fn dropped_function() -> Option<String> {
    cell::with(|cell| cell.loose_ends.has_dropped_a_function).then(|| {
        "The script made a function and did not call it, so its work was not done. Call it, as in \
         `await (async () => { … })()`, and give Promise.all the results of calls, not functions."
            .into()
    })
}

/// Under Codex's rules the source is not analysed, so this goes by a script that has left no trace.
fn only_declarations() -> Option<String> {
    let is_suspect = cell::with(|cell| {
        let mentions = |words: &[&str]| words.iter().any(|word| cell.source.code.contains(word));
        let has_acted = cell.loose_ends.has_printed || cell.calls.has_made_any();
        !cell.rules.are_own() && !has_acted && mentions(&["function", "=>"]) && mentions(&["tools.", "text("])
    });
    is_suspect.then(|| {
        "The script printed nothing and called no tool. A function that is only declared or exported does not run: \
         call it and await it, as in `await main()`."
            .into()
    })
}

/// Under Codex's rules, a `main` or a default export that nothing uses. Only a source that may have one is parsed.
fn unused_entry() -> Option<String> {
    let code = cell::with(|cell| cell.source.code.clone());
    let has_entry = ["function main", "main =", "export default"].iter().any(|words| code.contains(words));
    if cell::has_own_rules() || !has_entry || code.len() > PARSED_BYTES {
        return None;
    }
    source::unused_entry(&code).map(|name| never_called(&name))
}

fn object_as_text() -> Option<String> {
    let name = definitions::name(cell::with(|cell| cell.loose_ends.tool_given_object_text)?)?;
    Some(format!(
        "tools.{name} was sent the text \"[object Object]\" or \"[object Promise]\". If you did not mean that, await the \
         value, pick its field or use JSON.stringify."
    ))
}

/// A promise counts as `true`, so the script's result is wrong without any error.
fn async_test() -> Option<String> {
    let method = cell::with(|cell| cell.loose_ends.method_given_async_test.take())?;
    Some(format!(
        "An array's {method} does not wait for an async function, so its result is wrong. Get the values first, with \
         `await Promise.all(list.map(async …))`."
    ))
}

/// If calls are still open, their note says this.
fn async_loop() -> Option<String> {
    cell::with(|cell| cell.loose_ends.has_looped_without_waiting && cell.calls.is_empty()).then(|| {
        "forEach does not wait for an async function, so the code after it ran before the loop's work was done. Write \
         `await Promise.all(list.map(async …))`, or use `for…of`."
            .into()
    })
}

fn open_calls() -> Option<String> {
    let mut counts = BTreeMap::<usize, usize>::new();
    let names = cell::with(|cell| {
        cell.calls.open().for_each(|call| *counts.entry(call.tool).or_default() += 1);
        cell.tools.clone()
    });
    if counts.is_empty() {
        return None;
    }
    let named = counts
        .iter()
        .take(NAMED_TOOLS)
        .filter_map(|(&tool, count)| Some(format!("tools.{} ({count})", names.lines().nth(tool)?)));
    let list = named.chain((counts.len() > NAMED_TOOLS).then(|| "others".into())).collect::<Vec<_>>().join(", ");
    let code = cell::with(|cell| cell.source.code.clone());
    let only_reads =
        || counts.keys().all(|tool| definitions::schemas(*tool).is_some_and(|schemas| schemas.marks.read_only));
    if cell::rules().catch_slips() && may_race(&code) && only_reads() {
        return None;
    }
    let advice = if code.contains("forEach") {
        " You must await every call. In place of forEach, write `await Promise.all(list.map(async …))`."
    } else if may_race(&code) {
        // The loser of a race is left open on purpose.
        ""
    } else {
        " The code that waited for them did not run. You must await every call and every async function, as in \
         `await main()`."
    };
    Some(format!(
        "The script ended while these calls were still open, so they were cancelled and may or may not have taken \
         effect: {list}.{advice}"
    ))
}

/// A timer that only guards other work, as the loser of a race does, is dropped without a word.
fn dropped_timers(ctx: &Ctx<'_>) -> Option<String> {
    let (callbacks, code, raced) = cell::with(|cell| {
        (
            cell.timers.callbacks().take(EXAMINED_TIMERS).collect::<Vec<_>>(),
            cell.source.code.clone(),
            cell.loose_ends.timers_before_race,
        )
    });
    let mentions = |text: &str, words: &[&str]| words.iter().any(|word| text.contains(word));
    let mut holds_work = callbacks.iter().any(|(id, _)| *id > raced) && !mentions(&code, &["AbortC", "AbortS"]);
    for (_, callback) in callbacks {
        let source = callback.restore(ctx).and_then(|callback| coerce(callback.as_value()));
        let source = source.map_err(|_| ctx.catch()).unwrap_or_default();
        holds_work |= mentions(&source, &["text(", "console.", "tools.", "store("]);
    }
    holds_work.then(|| {
        "The script ended before a timer fired, so the code that waited for that timer did not run. You must await \
         it, as in `await new Promise((resolve) => setTimeout(resolve, ms))`."
            .into()
    })
}

/// Under cellhost's own rules, a script that has succeeded has none.
fn unhandled_rejection(ctx: &Ctx<'_>) -> Option<String> {
    let promise = cell::with(|cell| cell.loose_ends.earliest_unhandled())?.restore(ctx).ok()?;
    promise.result::<Value<'_>>()?.err()?;
    let reason = describe(&ctx.catch());
    let reason = abridge(reason.lines().next().unwrap_or_default().into(), REASON_BYTES, "…");
    Some(format!(
        "A promise was rejected and nothing handled it, so the code that waited for it did not run. Await every \
         promise, or catch its error. The first rejection: {reason}"
    ))
}

fn plain_result_read_as_mcp() -> Option<String> {
    cell::with(|cell| cell.loose_ends.has_read_plain_result_as_mcp).then(|| {
        "The script read `.structuredContent` of a result that has none. That tool resolves to its plain value, and \
         throws if it fails, so use the result itself."
            .into()
    })
}

fn rounded_number() -> Option<String> {
    let (written, number) = cell::with(|cell| cell.loose_ends.rounded_number.take())?;
    let advice = if cell::rules().catch_slips() {
        "`BigInt(text)` keeps every digit, and a tool gets those digits."
    } else {
        "Keep such numbers as strings: `JSON.parse(json, (key, value, { source }) => …)` gives the exact digits."
    };
    Some(format!(
        "The whole number {written} has too many digits for a Number, and became {number}. Do not use it as an id, or \
         where its last digits count. {advice}"
    ))
}
