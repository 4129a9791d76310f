//! A call's input as JSON, and the parts of it that JSON cannot hold.

use cellhost_catalog::{BytesFormat, Place, member_path};
use rquickjs::{Object, Result, Value};
use serde::Deserialize;

use super::validation::input_check;
use crate::{
    cell,
    convert::{portable, stringify, to_json},
    define::define,
    roots, slips,
    values::as_text,
    world,
};

/// Plain JSON of a megabyte of bytes takes twelve, so the inputs of a script that may have bytes go the careful way.
const MAKERS_OF_BYTES: [&str; 5] = ["Uint8Array", "Buffer", "TextEncoder", "zlib", "crypto."];

#[derive(Default)]
pub struct Input {
    pub json: Option<String>,
    pub oddities: Vec<Oddity>,
}

#[derive(Deserialize)]
pub struct Oddity {
    pub path: Path,
    pub kind: OddKind,
    /// The value, in words.
    pub shown: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OddKind {
    /// It would become `null`.
    Lost,
    /// Its place does not take base64.
    Bytes,
    /// A Number that may have lost digits.
    Long,
}

#[derive(Deserialize)]
pub struct Path(Vec<Step>);

#[derive(Deserialize)]
#[serde(untagged)]
enum Step {
    Index(usize),
    Key(String),
}

impl Path {
    pub fn follow<'s>(&self, root: Place<'s>) -> Place<'s> {
        self.0.iter().fold(root, |place, step| match step {
            Step::Index(index) => place.item(*index),
            Step::Key(key) => place.member(key),
        })
    }
}

impl std::fmt::Display for Path {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("input")?;
        self.0.iter().try_for_each(|step| match step {
            Step::Index(index) => write!(f, "[{index}]"),
            Step::Key(key) => f.write_str(&member_path(key)),
        })
    }
}

pub fn install(host: &Object<'_>) -> Result<()> {
    define(host, "bytesFormat", bytes_format)
}

pub fn read(tool: usize, value: &Value<'_>) -> Result<Input> {
    if value.is_undefined() {
        return Ok(Input::default());
    }
    if !cell::rules().catch_slips() {
        return Ok(Input { json: Some(to_json(value)?), oddities: Vec::new() });
    }
    let ctx = value.ctx();
    if !may_have_bytes() {
        let (json, has_odd_numbers) = slips::watch_json(|| stringify(value));
        let json = json?;
        // JSON has these for a promise, an error, a Map, a Set and bytes.
        let is_doubtful =
            |json: &String| ["{}", "{\"0\":", "{\"type\":\"Buffer\""].iter().any(|sign| json.contains(sign));
        if !has_odd_numbers && !json.as_ref().is_some_and(is_doubtful) {
            return Ok(Input { json: Some(portable(ctx, json)?), oddities: Vec::new() });
        }
    }
    let exact: Object<'_> = slips::watch_json(|| roots::prelude(ctx, "exactInput")?.call((tool, value))).0?;
    let oddities = as_text(&exact.get("oddities")?)?.and_then(|json| serde_json::from_str(&json).ok());
    Ok(Input { json: Some(portable(ctx, as_text(&exact.get("json")?)?)?), oddities: oddities.unwrap_or_default() })
}

fn may_have_bytes() -> bool {
    cell::with(|cell| {
        *cell.may_have_bytes.get_or_insert_with(|| MAKERS_OF_BYTES.iter().any(|name| cell.source.code.contains(name)))
    })
}

/// The name of the encoding that the schema asks for at a path, or nothing.
fn bytes_format(tool: usize, path: String) -> String {
    world::lookup(|| {
        let format = || serde_json::from_str::<Path>(&path).ok()?.follow(input_check(tool)?.root()).bytes_format();
        match format() {
            Some(BytesFormat::Base64) => "base64".into(),
            Some(BytesFormat::Base64Url) => "base64url".into(),
            None => String::new(),
        }
    })
}
