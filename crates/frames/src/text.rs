//! Cuts text to a size without splitting a character.

/// The first `head` and last `tail` bytes of `text`, each shrunk to whole characters.
pub fn ends(text: &str, head: usize, tail: usize) -> (&str, &str) {
    let tail_start = text.ceil_char_boundary(text.len().saturating_sub(tail));
    (&text[..text.floor_char_boundary(head)], &text[tail_start..])
}

/// Cuts `text` to at most `bytes` by putting `marker` in place of its middle.
pub fn abridge(text: String, bytes: usize, marker: &str) -> String {
    if text.len() <= bytes {
        return text;
    }
    let kept = bytes.saturating_sub(marker.len());
    let (head, tail) = ends(&text, kept / 2, kept - kept / 2);
    [head, marker, tail].concat()
}

/// A user's text as a message may quote it: escaped, and short. A precision, as in `{:.100?}`, cuts nothing.
pub fn quote(text: &str) -> String {
    const QUOTED_BYTES: usize = 100;
    let start = &text[..text.floor_char_boundary(QUOTED_BYTES)];
    format!("{start:?}{}", if start.len() < text.len() { "…" } else { "" })
}

/// Escapes, as JSON does, each character that a terminal or a dialog would hide or obey. Others choose such text.
pub fn visible(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if matches!(c, '"' | '\'' | '\\') || c.escape_debug().len() == 1 {
            shown.push(c);
        } else {
            shown.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
        }
    }
    shown
}
