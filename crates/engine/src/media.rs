//! The globals for images, audio and MCP content blocks.

use std::time::Duration;

use cellhost_frames::{Content, Detail, wav_duration};
use rquickjs::{Ctx, Function, Object, Result, Symbol, Value, function::Opt};
use serde_json::Value as Json;

use crate::{
    convert::to_json,
    define::define,
    helpers::emit,
    roots,
    throw::throw,
    values::{as_text, or_undefined},
};

const SHORTEST_CLIP: Duration = Duration::from_millis(25);
const CLIP_TOO_SHORT: &str = "Audio output omitted because the clip is shorter than 25 ms; use a longer clip.";
const KNOWN_BLOCKS: [&str; 5] = ["text", "image", "audio", "resource", "resource_link"];
const NOT_A_BLOCK: &str = "content expects one MCP ContentBlock";

/// What went wrong, in the words that the script gets.
type Checked<T> = std::result::Result<T, String>;

#[derive(Clone, Copy, PartialEq)]
enum Medium {
    Image,
    Audio,
}

pub fn install(globals: &Object<'_>) -> Result<()> {
    define(globals, "image", image)?;
    define(globals, "audio", audio)?;
    define(globals, "generatedImage", generated_image)?;
    define(globals, "content", content)
}

fn image<'js>(ctx: Ctx<'js>, source: Opt<Value<'js>>, detail: Opt<Value<'js>>) -> Result<()> {
    let asked = detail_argument(&or_undefined(&ctx, detail))?;
    output(Medium::Image, &or_undefined(&ctx, source), asked)
}

fn audio<'js>(ctx: Ctx<'js>, source: Opt<Value<'js>>) -> Result<()> {
    output(Medium::Audio, &or_undefined(&ctx, source), None)
}

fn generated_image<'js>(ctx: Ctx<'js>, result: Opt<Value<'js>>) -> Result<()> {
    let result = or_undefined(&ctx, result);
    let object =
        result.as_object().ok_or_else(|| throw(&ctx, "generatedImage expects an image generation result object"))?;
    let hint: Value<'js> = object.get("output_hint")?;
    if !hint.is_undefined() && !hint.is_string() {
        return Err(throw(&ctx, "generatedImage output_hint must be a string when provided"));
    }
    output(Medium::Image, &result, None)?;
    as_text(&hint)?.map(Content::Text).into_iter().for_each(emit);
    Ok(())
}

fn content<'js>(ctx: Ctx<'js>, blocks: Opt<Value<'js>>) -> Result<()> {
    let blocks = or_undefined(&ctx, blocks);
    match blocks.as_object() {
        Some(object) if object.get::<_, Value<'js>>(Symbol::iterator(ctx.clone()))?.is_function() => {
            roots::prelude(&ctx, "forEachBlock")?.call((blocks,))
        }
        _ => content_block(blocks),
    }
}

pub fn content_block(block: Value<'_>) -> Result<()> {
    let ctx = block.ctx();
    if !block.is_object() || block.get::<Function<'_>>().is_ok() {
        return Err(throw(ctx, NOT_A_BLOCK));
    }
    let json = to_json(&block)?;
    let block: Json = serde_json::from_str(&json).unwrap_or_default();
    let has = |pointer| block.pointer(pointer).is_some_and(Json::is_string);
    let item = match block["type"].as_str() {
        Some("text") => block["text"].as_str().map(|text| Content::Text(text.into())).ok_or(NOT_A_BLOCK.into()),
        Some("image") if has("/data") => item(Medium::Image, block_url(&block), block_detail(&block)),
        Some("audio") if has("/data") => item(Medium::Audio, block_url(&block), None),
        Some("resource") if has("/resource/uri") && (has("/resource/text") || has("/resource/blob")) => {
            Ok(Content::Text(json))
        }
        Some("resource_link") if has("/uri") && has("/name") => Ok(Content::Text(json)),
        // A server may know kinds of block that this host does not.
        Some(kind) if crate::cell::has_own_rules() && !KNOWN_BLOCKS.contains(&kind) => Ok(Content::Text(json)),
        _ => Err(NOT_A_BLOCK.into()),
    };
    item.map(emit).map_err(|problem| throw(ctx, &problem))
}

impl Medium {
    fn name(self) -> &'static str {
        if self == Self::Image { "image" } else { "audio" }
    }

    fn bad_shape(self) -> String {
        let (name, detail) = (self.name(), if self == Self::Image { " and optional detail" } else { "" });
        format!(
            "{name} expects a non-empty {name} URL string, an object with {name}_url{detail}, or a raw MCP {name} block"
        )
    }
}

fn output(medium: Medium, source: &Value<'_>, asked_detail: Option<String>) -> Result<()> {
    let source_parts = read_source(medium, source)?;
    let item = source_parts.and_then(|(url, detail)| item(medium, url, asked_detail.or(detail)));
    item.map(emit).map_err(|problem| throw(source.ctx(), &problem))
}

/// The URL and detail in any of the three forms of a source.
fn read_source(medium: Medium, source: &Value<'_>) -> Result<Checked<(String, Option<String>)>> {
    let Some(object) = source.as_object().filter(|object| !object.is_array()) else {
        return Ok(as_text(source)?.map(|url| (url, None)).ok_or_else(|| medium.bad_shape()));
    };
    let name = medium.name();
    let url: Value<'_> = object.get(format!("{name}_url"))?;
    if !url.is_undefined() {
        let Some(url) = as_text(&url)? else { return Ok(Err(medium.bad_shape())) };
        let detail = if medium == Medium::Image { detail_argument(&object.get("detail")?)? } else { None };
        return Ok(Ok((url, detail)));
    }
    let block: Json = serde_json::from_str(&to_json(source)?).unwrap_or_default();
    Ok(match block["type"].as_str() {
        None => Err(medium.bad_shape()),
        Some(other) if other != name => Err(format!("{name} only accepts MCP {name} blocks, got \"{other}\"")),
        Some(_) if block["data"].as_str().is_none_or(str::is_empty) => Err(format!("{name} expected MCP {name} data")),
        Some(_) => Ok((block_url(&block), block_detail(&block))),
    })
}

fn block_url(block: &Json) -> String {
    let data = block["data"].as_str().unwrap_or_default();
    if has_scheme(data, "data") {
        return data.into();
    }
    let mime_type = block.get("mimeType").or(block.get("mime_type")).and_then(Json::as_str);
    format!("data:{};base64,{data}", mime_type.filter(|name| !name.is_empty()).unwrap_or("application/octet-stream"))
}

fn block_detail(block: &Json) -> Option<String> {
    block["_meta"]["codex/imageDetail"].as_str().filter(|name| parse_detail(name).is_some()).map(Into::into)
}

fn detail_argument(detail: &Value<'_>) -> Result<Option<String>> {
    if detail.is_string() || detail.is_undefined() || detail.is_null() {
        return as_text(detail);
    }
    Err(throw(detail.ctx(), "image detail must be a string when provided"))
}

fn parse_detail(name: &str) -> Option<Detail> {
    match name {
        "auto" => Some(Detail::Auto),
        "low" => Some(Detail::Low),
        "high" => Some(Detail::High),
        "original" => Some(Detail::Original),
        _ => None,
    }
}

fn item(medium: Medium, url: String, detail: Option<String>) -> Checked<Content> {
    if url.is_empty() {
        return Err(medium.bad_shape());
    }
    if !has_scheme(&url, "data") {
        let problem = if medium == Medium::Image && (has_scheme(&url, "http") || has_scheme(&url, "https")) {
            "remote image URLs are not supported in tool outputs".into()
        } else {
            format!("invalid {} output", medium.name())
        };
        return Err(format!("Tool call failed: {problem}. Pass a base64 data URI instead"));
    }
    Ok(match medium {
        Medium::Image => {
            let detail = detail.map_or(Some(Detail::High), |name| parse_detail(&name.to_ascii_lowercase()));
            Content::Image { url, detail: detail.ok_or("image detail must be one of: auto, low, high, original")? }
        }
        Medium::Audio if wav_duration(&url).is_some_and(|length| length < SHORTEST_CLIP) => {
            Content::Text(CLIP_TOO_SHORT.into())
        }
        Medium::Audio => Content::Audio { url },
    })
}

fn has_scheme(url: &str, scheme: &str) -> bool {
    url.split_once(':').is_some_and(|(found, _)| found.eq_ignore_ascii_case(scheme))
}
