//! The items that a cell outputs.

use std::{io::Cursor, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde::{Deserialize, Serialize};

pub const BYTES_PER_TOKEN: usize = 4;
/// The longest error text in an outcome whose content has a budget.
pub const BUDGETED_ERROR_BYTES: usize = 64 << 10;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Content {
    Text(String),
    Image { url: String, detail: Detail },
    Audio { url: String },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Detail {
    Auto,
    Low,
    High,
    Original,
}

impl Content {
    /// The size of the text or URL.
    pub fn bytes(&self) -> usize {
        let (Self::Text(payload) | Self::Image { url: payload, .. } | Self::Audio { url: payload }) = self;
        payload.len()
    }
}

pub fn has_scheme(url: &str, scheme: &str) -> bool {
    url.split_once(':').is_some_and(|(found, _)| found.eq_ignore_ascii_case(scheme))
}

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

/// How long the WAV clip in a base64 data URL plays, whatever MIME type the URL states.
pub fn wav_duration(url: &str) -> Option<Duration> {
    let bytes = STANDARD.decode(url.split_once(',')?.1).ok()?;
    let reader = hound::WavReader::new(Cursor::new(&bytes)).ok()?;
    let (spec, declared_frames) = (reader.spec(), reader.duration());
    // Streamed recordings declare more data than they hold.
    let data_bytes = bytes.len() as u64 - reader.into_inner().position();
    let frame_bytes = u64::from(spec.channels) * u64::from(spec.bits_per_sample.div_ceil(8));
    let frames = data_bytes.checked_div(frame_bytes)?.min(declared_frames.into());
    Duration::from_secs(frames).checked_div(spec.sample_rate)
}
