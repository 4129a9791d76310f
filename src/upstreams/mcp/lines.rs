//! Reads lines of bounded length, whatever bytes they hold.

use std::io;

use cellhost_frames::{Limit, MIB};
use cellhost_sandbox::Charge;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};

use crate::upstreams::web::charge_for_answer;

const MESSAGE_BYTES: usize = 64 * MIB;
/// A line's size is checked after each piece.
pub const PIECE_BYTES: usize = 64 << 10;
/// Its ends tell a reply from other text.
const END_BYTES: usize = 256;

pub enum Line {
    Whole(Vec<u8>),
    /// As much of a line as had been read when it passed the limit.
    TooLong(Vec<u8>, Limit),
}

/// Charges for a message that has grown to this size, unless it is too large.
pub fn admit_message(charge: &Charge, bytes: usize) -> Result<(), Limit> {
    if bytes <= MESSAGE_BYTES { charge_for_answer(charge, bytes) } else { Err(Limit::McpMessage(MESSAGE_BYTES)) }
}

/// Reads a line for as long as `admit` accepts its size. `None` at the end of the input.
pub async fn next_line(
    reader: &mut (impl AsyncBufRead + Unpin),
    mut admit: impl FnMut(usize) -> Result<(), Limit>,
) -> io::Result<Option<Line>> {
    let mut line = Vec::new();
    while !line.ends_with(b"\n") && read_piece(reader, &mut line).await? > 0 {
        if let Err(limit) = admit(line.len()) {
            return Ok(Some(Line::TooLong(line, limit)));
        }
    }
    Ok((!line.is_empty()).then_some(Line::Whole(line)))
}

/// Reads the rest of a line that is too long, and returns only its two ends.
pub async fn skip_line(reader: &mut (impl AsyncBufRead + Unpin), mut line: Vec<u8>) -> io::Result<Vec<u8>> {
    loop {
        if line.len() > 2 * END_BYTES {
            line = [&line[..END_BYTES], &line[line.len() - END_BYTES..]].concat();
        }
        if line.ends_with(b"\n") || read_piece(reader, &mut line).await? == 0 {
            return Ok(line);
        }
    }
}

async fn read_piece(reader: &mut (impl AsyncBufRead + Unpin), line: &mut Vec<u8>) -> io::Result<usize> {
    reader.take(PIECE_BYTES as u64).read_until(b'\n', line).await
}
