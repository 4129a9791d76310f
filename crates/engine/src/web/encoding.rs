//! Between text and bytes.

use encoding_rs::{DecoderResult, Encoding};
use rquickjs::{Ctx, Object, Result};

use super::bytes::{Bytes, with_bytes};
use crate::{cell, define::define, values::lossy};

pub fn install(host: &Object<'_>) -> Result<()> {
    define(host, "encodeUtf8", encode)?;
    define(host, "encodingName", |label: rquickjs::String<'_>| {
        let encoding = Encoding::for_label_no_replacement(lossy(&label)?.as_bytes());
        Result::Ok(encoding.map(|encoding| encoding.name().to_lowercase()))
    })?;
    define(host, "decode", decode)
}

fn encode<'js>(ctx: Ctx<'js>, text: rquickjs::String<'js>) -> Result<Bytes<'js>> {
    Bytes::new_copy(ctx, lossy(&text)?)
}

/// `None` if the bytes are malformed and the decoder is fatal.
fn decode(bytes: Bytes<'_>, decoder: Object<'_>, is_last: bool) -> Result<Option<String>> {
    let (id, is_fatal, keeps_bom): (u64, bool, bool) =
        (decoder.get("id")?, decoder.get("fatal")?, decoder.get("ignoreBOM")?);
    let encoding = Encoding::for_label(decoder.get::<_, String>("encoding")?.as_bytes()).unwrap_or(encoding_rs::UTF_8);
    let mut decoder = cell::with(|cell| cell.decoders.remove(&id)).unwrap_or_else(|| {
        if keeps_bom { encoding.new_decoder_without_bom_handling() } else { encoding.new_decoder_with_bom_removal() }
    });
    let text = with_bytes(&bytes, |bytes| {
        let mut text = String::with_capacity(decoder.max_utf8_buffer_length(bytes.len())?);
        if is_fatal {
            let (result, _) = decoder.decode_to_string_without_replacement(bytes, &mut text, is_last);
            return (result == DecoderResult::InputEmpty).then_some(text);
        }
        // With that capacity it reads everything.
        _ = decoder.decode_to_string(bytes, &mut text, is_last);
        Some(text)
    });
    if !is_last && text.is_some() {
        cell::with(|cell| cell.decoders.insert(id, decoder));
    }
    Ok(text)
}
