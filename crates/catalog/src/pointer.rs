//! JSON pointers into a schema.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;
use serde_json::Value;

/// The key that one segment of a JSON pointer stands for.
pub fn pointer_key(segment: &str) -> String {
    segment.replace("~1", "/").replace("~0", "~")
}

/// The JSON pointer in a `$ref`, if it leads to something in `root`.
pub fn local_pointer<'a>(target: &'a str, root: &Value) -> Option<Cow<'a, str>> {
    Some(percent_decode_str(target.strip_prefix('#')?).decode_utf8_lossy())
        .filter(|pointer| root.pointer(pointer).is_some())
}
