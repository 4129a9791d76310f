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
    Image {
        url: String,
        detail: Detail,
    },
    Audio {
        url: String,
    },
    /// What cellhost has to say about the script, as `[Note: …]`. It comes after the script's own output.
    Note(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Detail {
    Auto,
    Low,
    High,
    Original,
}

impl Content {
    pub fn note(text: &str) -> Self {
        Self::Note(format!("[Note: {text}]"))
    }

    /// The size of the text or URL.
    pub fn bytes(&self) -> usize {
        let (Self::Text(payload)
        | Self::Note(payload)
        | Self::Image { url: payload, .. }
        | Self::Audio { url: payload }) = self;
        payload.len()
    }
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
