//! The globals for text, the store and control of the cell.

use cellhost_frames::{
    Answer, Content, Limit, Report, store_cost,
    text::{ends, quote},
};
use rquickjs::{
    Ctx, Object, Result, Value,
    function::{Opt, Rest},
};

use crate::{
    cell, channel,
    convert::{to_json, to_text},
    define::define,
    mcp,
    slips::{self, Origin},
    throw::{throw, throw_instead},
    values::{coerce, or_undefined},
    world,
};

pub fn install(globals: &Object<'_>) -> Result<()> {
    define(globals, "text", text)?;
    define(globals, "notify", notify)?;
    define(globals, "store", store)?;
    define(globals, "load", load)?;
    define(globals, "yield_control", || channel::send(&Report::Yield))
}

/// Sends an item at once, since the script may never pause again.
pub fn emit(item: Content) {
    cell::with(|cell| cell.loose_ends.has_printed = true);
    let limit = cell::with(|cell| cell.output_bytes);
    match item {
        item if item.bytes() <= limit => channel::send(&Report::Output(item)),
        Content::Text(text) => {
            let (head, tail) = ends(&text, limit / 2, limit / 2);
            channel::send(&Report::Output(Content::Text(head.into())));
            channel::send(&Report::Omitted { bytes: text.len() - head.len() - tail.len() });
            channel::send(&Report::Output(Content::Text(tail.into())));
        }
        media => channel::send(&Report::Omitted { bytes: media.bytes() }),
    }
}

/// Why `text` cannot leave the cell in one message, if it cannot.
pub fn too_large(what: &str, text: &str) -> Option<String> {
    let limit = cell::with(|cell| cell.payload_bytes);
    (text.len() > limit)
        .then(world::note_refusal)
        .map(|()| format!("{what} is larger than {}", Limit::MessageSize(limit)))
}

fn text<'js>(ctx: Ctx<'js>, Rest(mut values): Rest<Value<'js>>) -> Result<()> {
    // Codex's own host ignores every argument but the first.
    let count = if cell::has_own_rules() && !is_from_for_each(&values)? { values.len().max(1) } else { 1 };
    values.resize(count, Value::new_undefined(ctx));
    print(&values)
}

/// `list.forEach(text)` passes each item's index and the whole list too.
fn is_from_for_each<'js>(values: &[Value<'js>]) -> Result<bool> {
    let [item, index, list] = values else { return Ok(false) };
    let place = index.as_int().and_then(|index| usize::try_from(index).ok()).zip(list.as_array());
    place.map_or(Ok(false), |(index, list)| Ok(list.get::<Value<'js>>(index)? == *item))
}

/// Prints the values as one item, with spaces between them.
pub fn print(values: &[Value<'_>]) -> Result<()> {
    let mut line = String::new();
    for (index, value) in values.iter().enumerate() {
        let text = to_text(value)?;
        let text = if mcp::is_result(value)? { mcp::without_repeated_content(text) } else { text };
        line = if index == 0 { text } else { line + " " + &text };
    }
    if cell::has_own_rules() && (line.contains("[object Promise]") || line.contains("Promise { <pending>")) {
        cell::with(|cell| cell.loose_ends.has_printed_a_promise = true);
    }
    if let Some(first) = values.first() {
        slips::see_printed(first.ctx(), &line, values.iter().any(|value| value.as_float().is_some_and(f64::is_nan)));
    }
    emit(Content::Text(line));
    Ok(())
}

fn notify<'js>(ctx: Ctx<'js>, value: Opt<Value<'js>>) -> Result<()> {
    let text = to_text(&or_undefined(&ctx, value))?;
    if text.trim().is_empty() {
        return Err(throw(&ctx, "notify expects non-empty text"));
    }
    if let Some(problem) = too_large("the notification", &text) {
        return Err(throw(&ctx, &problem));
    }
    channel::send(&Report::Notify(text));
    Ok(())
}

fn store<'js>(ctx: Ctx<'js>, key: Opt<Value<'js>>, value: Opt<Value<'js>>) -> Result<()> {
    let key = coerce(&or_undefined(&ctx, key)).map_err(|_| throw_instead(&ctx, "store key must be a string"))?;
    let value = or_undefined(&ctx, value);
    if value.is_undefined() {
        return Err(throw(
            &ctx,
            &format!("Unable to store {}. Only plain serializable objects can be stored.", quote(&key)),
        ));
    }
    let json = to_json(&value)?;
    let cost = store_cost(&key, &json);
    // Only the server knows what a write replaces, so it is asked once the room that is certain has gone.
    let (limit, surely_fits) = cell::with(|cell| {
        let surely_fits = cost <= cell.store_room;
        cell.store_room = cell.store_room.saturating_sub(cost);
        (cell.store_bytes, surely_fits)
    });
    let write = Report::Store { key, json, wants_answer: !surely_fits };
    if surely_fits {
        channel::send(&write);
    } else if cost > limit || channel::ask(&write) != (Answer::Stored { fits: true }) {
        world::note_refusal();
        return Err(throw(&ctx, &format!("store failed: the value would pass {}", Limit::Store(limit))));
    }
    Ok(())
}

fn load<'js>(ctx: Ctx<'js>, key: Opt<Value<'js>>) -> Result<Value<'js>> {
    let key = coerce(&or_undefined(&ctx, key)).map_err(|_| throw_instead(&ctx, "load key must be a string"))?;
    let quoted = cellhost_frames::text::quote(&key);
    if key.len() <= cell::with(|cell| cell.store_bytes)
        && let Answer::Loaded(Some(json)) = channel::ask(&Report::Load { key })
    {
        slips::see_json(&json);
        return ctx.json_parse(&*json).inspect(|value| slips::learn(Origin::Other, value));
    }
    cell::with(|cell| cell.loose_ends.missing_key = Some(quoted));
    Ok(Value::new_undefined(ctx))
}
