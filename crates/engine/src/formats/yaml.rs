//! `YAML.parse` and `YAML.stringify`. Values pass as JSON, so that whole numbers stay exact as they do there.

use rquickjs::{Ctx, Object, Result, Value};
use serde::{Deserialize, Deserializer};

use super::syntax_error;
use crate::{
    cell,
    define::define,
    slips::{self, Origin},
    values::lossy,
};

/// What a value takes in the engine's heap at the least.
const NODE_BYTES: usize = 16;
const DEEPEST: usize = 120;

pub fn install(host: &Object<'_>) -> Result<()> {
    define(host, "parseYaml", parse)?;
    define(host, "writeYaml", write)
}

/// One document, as JSON.
struct Json(Vec<u8>);

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(yaml: D) -> std::result::Result<Self, D::Error> {
        let mut json = Vec::new();
        serde_transcode::transcode(yaml, &mut serde_json::Serializer::new(&mut json))
            .map_err(serde::de::Error::custom)?;
        Ok(Self(json))
    }
}

/// Returns every document.
fn parse<'js>(ctx: Ctx<'js>, text: rquickjs::String<'js>) -> Result<Value<'js>> {
    // Aliases can make a short text stand for more than any memory holds.
    let bytes = cell::with(|cell| cell.memory_bytes) / 2;
    let nodes = bytes / NODE_BYTES;
    let budget = serde_saphyr::budget! {
        max_events: 2 * nodes, max_nodes: nodes, max_aliases: nodes, max_anchors: nodes, max_merge_keys: nodes,
        max_documents: nodes, max_total_scalar_bytes: bytes, max_depth: DEEPEST, enforce_alias_anchor_ratio: false,
    };
    let options = serde_saphyr::options! {
        budget: budget, with_snippet: false,
        // As in YAML 1.2, `no` and `on` are words. A postcode keeps its zeros.
        strict_booleans: true, leading_zero_numbers_as_strings: true,
        // A tag such as CloudFormation's `!Ref` changes what its value means, and JSON has no place for it.
        reject_unsupported_tags: true,
    };
    let documents: Vec<Json> = serde_saphyr::from_str_multiple_with_options(&lossy(&text)?, options)
        .map_err(|error| syntax_error(&ctx, format!("YAML.parse: {}", without_options(&error.to_string()))))?;
    let documents: Vec<_> = documents.into_iter().map(|Json(json)| json).collect();
    let json = [b"[", &documents.join(&b',')[..], b"]"].concat();
    ctx.json_parse(json).inspect(|value| slips::learn(Origin::Other, value))
}

/// The crate's messages advise options of its own, which a script cannot set.
fn without_options(message: &str) -> String {
    let parts =
        message.split_once(", set ").and_then(|(problem, rest)| Some((problem, rest.split_once(" in Options")?.1)));
    parts.map_or_else(
        || message.into(),
        |(problem, rest)| problem.to_owned() + rest.trim_start_matches(" if acceptable"),
    )
}

fn write(ctx: Ctx<'_>, json: String) -> Result<String> {
    let mut json = serde_json::Deserializer::from_str(&json);
    serde_saphyr::to_string(&serde_transcode::Transcoder::new(&mut json))
        .map_err(|error| syntax_error(&ctx, format!("YAML.stringify: {error}")))
}
