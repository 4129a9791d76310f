//! Reads lines of bounded length, whatever bytes they hold.

use std::io;

use cellhost_frames::{Limit, MIB};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};

pub const MESSAGE_BYTES: usize = 64 * MIB;
pub const MESSAGE_LIMIT: Limit = Limit::McpMessage(MESSAGE_BYTES);
/// Its ends tell a reply from other text.
const END_BYTES: usize = 256;

pub enum Line {
    Whole(Vec<u8>),
    /// The two ends of a line that was longer than [`MESSAGE_BYTES`].
    TooLong(Vec<u8>),
}

/// `None` at the end of the input.
pub async fn next_line(reader: &mut (impl AsyncBufRead + Unpin)) -> io::Result<Option<Line>> {
    let mut line = Vec::new();
    if reader.take(MESSAGE_BYTES as u64 + 1).read_until(b'\n', &mut line).await? <= MESSAGE_BYTES {
        return Ok((!line.is_empty()).then_some(Line::Whole(line)));
    }
    loop {
        line.drain(END_BYTES..line.len() - END_BYTES);
        if line.ends_with(b"\n") || reader.take(MIB as u64).read_until(b'\n', &mut line).await? == 0 {
            return Ok(Some(Line::TooLong(line)));
        }
    }
}
