//! The functions of `node:zlib`.

use std::io::Read;

use cellhost_frames::Limit;
use flate2::{Compression, bufread};
use rquickjs::{Ctx, Exception, Object, Result};

use crate::{
    cell,
    define::define,
    web::{Bytes, with_bytes},
    world,
};

pub fn install(host: &Object<'_>) -> Result<()> {
    define(host, "zlib", convert)
}

/// `method` is Node's name for it, without `Sync`.
fn convert<'js>(ctx: Ctx<'js>, method: String, data: Bytes<'js>, level: u32) -> Result<Bytes<'js>> {
    let (limit, level) = (cell::with(|cell| cell.memory_bytes), Compression::new(level.min(9)));
    let mut converted = Vec::new();
    let read = with_bytes(&data, |data| {
        let reader: Box<dyn Read> = match &*method {
            "gzip" => Box::new(bufread::GzEncoder::new(data, level)),
            "deflate" => Box::new(bufread::ZlibEncoder::new(data, level)),
            "deflateRaw" => Box::new(bufread::DeflateEncoder::new(data, level)),
            "inflate" => Box::new(bufread::ZlibDecoder::new(data)),
            "inflateRaw" => Box::new(bufread::DeflateDecoder::new(data)),
            _ => Box::new(bufread::MultiGzDecoder::new(data)),
        };
        // The bytes are in memory twice while they are handed over.
        reader.take(limit as u64 / 2 + 1).read_to_end(&mut converted)
    });
    if read.map_err(|error| Exception::throw_type(&ctx, &format!("{method}Sync: {error}")))? > limit / 2 {
        world::note_refusal();
        return Err(Exception::throw_range(
            &ctx,
            &format!("{method}Sync: the result would pass half of {}", Limit::CellMemory(limit)),
        ));
    }
    Bytes::new_copy(ctx, converted)
}
