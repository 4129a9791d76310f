//! Output stays within its limit while it is unread, and within its budget when it is delivered.

#![no_main]

#[path = "../src/session/budget.rs"]
mod budget;
#[path = "../src/session/output.rs"]
mod output;

use base64::{Engine, engine::general_purpose::STANDARD};
use cellhost_frames::{Content, Detail};
use output::{OutputBuffer, Overflow};

/// Room for the host's own remarks on what it cut.
const NOTICE_BYTES: usize = 400;

libfuzzer_sys::fuzz_target!(|input: (u16, u8, Vec<(u8, &[u8])>)| {
    let (limit, tokens, items) = (usize::from(input.0), input.1, input.2);
    let (mut unread, count) = (OutputBuffer::default(), items.len());
    for (kind, bytes) in items {
        let text = String::from_utf8_lossy(bytes).into_owned();
        let item = match kind {
            0 => Content::Image { url: text, detail: Detail::High },
            1 => Content::Audio { url: format!("data:audio/wav;base64,{}", STANDARD.encode(bytes)) },
            _ => Content::Text(text),
        };
        unread.push(item, limit, Overflow::DropMiddle).unwrap();
        assert!(unread.bytes() <= limit);
    }
    let delivered = unread.render(Some(u64::from(tokens).into()));
    let text_bytes: usize = delivered.iter().filter(|item| matches!(item, Content::Text(_))).map(Content::bytes).sum();
    assert!(text_bytes <= 4 * usize::from(tokens) + NOTICE_BYTES, "{text_bytes} bytes from {count} items");
});
