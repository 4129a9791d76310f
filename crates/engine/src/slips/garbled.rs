//! The strings that a template or `+` has made of NaN, a plain object or a missing field, such as "Hi undefined".

use std::{ptr::NonNull, rc::Rc};

use cellhost_catalog::member_path;
use cellhost_frames::text::quote;
use rquickjs::{Ctx, Object, qjs};
use serde_json::Value;

use crate::{
    cell,
    define::define,
    slip_table::{Cause, Excerpts},
    values::{as_text, owned},
};

const WORDS: [&str; 3] = ["undefined", "NaN", "[object "];
/// This many of the first excerpts are kept, and as many of the latest.
const KEPT: usize = 5000;
/// These three are of `JSGarbleCause` in the patches.
const OF_NAN: i32 = 1;
const OF_OBJECT: i32 = 2;
const OF_FIELD: i32 = 3;

unsafe extern "C" {
    fn JS_FlushGarbled(ctx: *mut qjs::JSContext);
    fn JS_FollowGarbled(ctx: *mut qjs::JSContext, text: qjs::JSValue, cause: i32, field: qjs::JSAtom) -> qjs::JSValue;
}

/// Such a string in a call's input.
pub struct Garble {
    /// Where it is, such as `.lines[2]`.
    path: String,
    excerpt: Rc<str>,
    cause: Cause,
}

pub fn install(host: &Object<'_>) -> rquickjs::Result<()> {
    define(host, "madeOfNaN", made_of_nan)
}

/// Follows a text such as "$NaN", which the engine has not made itself.
fn made_of_nan<'js>(ctx: Ctx<'js>, text: rquickjs::String<'js>) -> rquickjs::Result<rquickjs::Value<'js>> {
    let (raw, no_field) = (ctx.as_raw().as_ptr(), qjs::JS_ATOM_empty_string as qjs::JSAtom);
    // SAFETY: the string is live and of this context. The engine takes the new reference, and gives one back.
    unsafe { owned(&ctx, JS_FollowGarbled(raw, qjs::JS_DupValue(raw, text.as_raw()), OF_NAN, no_field)) }
}

pub unsafe extern "C" fn see(ctx: *mut qjs::JSContext, excerpt: qjs::JSValue, cause: i32, field: qjs::JSAtom) {
    let Some(live) = NonNull::new(ctx) else { return };
    // SAFETY: the engine passes a live context, one of its strings and one of its atoms. Each new reference is ours.
    let texts = unsafe {
        let live = Ctx::from_raw(live);
        [qjs::JS_DupValue(ctx, excerpt), qjs::JS_AtomToString(ctx, field)]
            .map(|text| as_text(&owned(&live, text).ok()?).ok().flatten())
    };
    let [Some(excerpt), Some(field)] = texts else { return };
    let cause = match cause {
        OF_NAN => Cause::NaN,
        OF_OBJECT => Cause::Object,
        OF_FIELD => Cause::Field(field.into()),
        // `String()` has made the same text, and so says that it is meant.
        _ => return cell::with(|cell| _ = cell.slips.garbled.causes.remove(&*excerpt)),
    };
    cell::with(|cell| cell.slips.garbled.add(excerpt.into(), cause));
}

impl Excerpts {
    fn add(&mut self, excerpt: Rc<str>, cause: Cause) {
        if self.causes.insert(excerpt.clone(), cause).is_none() && self.causes.len() > KEPT {
            self.latest.push_back(excerpt);
        }
        if self.latest.len() > KEPT
            && let Some(oldest) = self.latest.pop_front()
        {
            self.causes.remove(&oldest);
        }
    }

    fn find_in(&self, text: &str) -> Option<(&Rc<str>, &Cause)> {
        WORDS.iter().any(|word| text.contains(word)).then_some(())?;
        self.causes.get_key_value(text).or_else(|| {
            // The bare word says nothing about a longer text. The text may also be JSON that holds the string.
            let escaped = |excerpt: &str| Value::from(excerpt).to_string().trim_matches('"').to_owned();
            let is_in =
                |excerpt: &str| text.contains(excerpt) || text.contains('\\') && text.contains(&escaped(excerpt));
            let found = self.causes.iter().filter(|(excerpt, _)| !WORDS.contains(&&***excerpt) && is_in(excerpt));
            found.min_by_key(|(excerpt, _)| *excerpt)
        })
    }

    fn find(&self, value: &Value) -> Option<Garble> {
        let within = |step: String, garble: Garble| Garble { path: step + &garble.path, ..garble };
        match value {
            Value::String(text) => {
                let (excerpt, cause) = self.find_in(text)?;
                Some(Garble { path: String::new(), excerpt: excerpt.clone(), cause: cause.clone() })
            }
            Value::Array(items) => items
                .iter()
                .enumerate()
                .find_map(|(index, item)| self.find(item).map(|found| within(format!("[{index}]"), found))),
            Value::Object(members) => members.iter().find_map(|(key, member)| {
                let found = self.find(member).or_else(|| self.find(&key.as_str().into()))?;
                Some(within(member_path(key), found))
            }),
            _ => None,
        }
    }
}

/// Whether the script has made any such string. Call this before looking for one.
pub fn has_garbled(ctx: &Ctx<'_>) -> bool {
    // SAFETY: `ctx` is a live context.
    unsafe { JS_FlushGarbled(ctx.as_raw().as_ptr()) };
    cell::with(|cell| !cell.slips.garbled.causes.is_empty())
}

pub fn find_garbled(input: &Value) -> Option<Garble> {
    cell::with(|cell| cell.slips.garbled.find(input))
}

pub fn is_garbled(line: &str) -> bool {
    cell::with(|cell| cell.slips.garbled.find_in(line).is_some_and(|(_, cause)| !matches!(cause, Cause::Field(_))))
}

impl Garble {
    pub fn is_of_object(&self) -> bool {
        self.cause == Cause::Object
    }

    pub fn problem(&self) -> String {
        let origin = match &self.cause {
            Cause::NaN => "NaN".into(),
            Cause::Object if self.excerpt.contains("[object Promise]") => "a Promise, so an await is missing".into(),
            Cause::Object => "an object, where one of its fields or JSON.stringify was needed".into(),
            Cause::Field(name) if name.is_empty() => "a field that a tool's result lacks".into(),
            Cause::Field(name) => format!("the field {}, which a tool's result lacks", quote(name)),
        };
        format!(
            "input{} has the text {}, made from {origin}. Correct that. Only if this text is meant, convert the value with String(value)",
            self.path,
            quote(&self.excerpt)
        )
    }
}
