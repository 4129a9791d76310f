//! The data: URLs of images and sounds. A script writes them, so they may be malformed.

use base64::{Engine, engine::general_purpose::STANDARD};
use cellhost_frames::Content;
use percent_encoding::percent_decode_str;

/// It takes the place of such an item, because a model's provider would refuse the whole request over it.
pub const MALFORMED: &str = "[left out: a data: URL that is malformed]";

/// The data in base64, and the MIME type.
pub fn parts(url: &str) -> Option<(String, String)> {
    let (header, data) = url.split_once(':')?.1.split_once(',')?;
    let bytes =
        if header.ends_with(";base64") { STANDARD.decode(data).ok()? } else { percent_decode_str(data).collect() };
    let kind = header.split(';').next().filter(|kind| !kind.is_empty() && !bytes.is_empty())?;
    Some((STANDARD.encode(bytes), kind.into()))
}

/// Gives an image or a sound a URL of the form `data:TYPE;base64,DATA`.
pub fn in_base64(mut item: Content) -> Content {
    if let Content::Image { url, .. } | Content::Audio { url } = &mut item {
        let Some((data, kind)) = parts(url) else { return Content::Text(MALFORMED.into()) };
        *url = format!("data:{kind};base64,{data}");
    }
    item
}
