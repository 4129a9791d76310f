//! MCP's lines of JSON, as they come from a process.

use std::io;

use bytes::{Bytes, BytesMut};
use tokio::io::AsyncRead;
use tokio_util::{
    codec::{Decoder, FramedRead},
    io::StreamReader,
};

const ESCAPE_BYTES: usize = r"\ud83d".len();

/// Turns each escape of a lone surrogate into that of U+FFFD.
///
/// Node writes one when a string was cut inside an emoji. rmcp would drop that line, and its request would time out.
pub fn well_formed(reader: impl AsyncRead + Unpin) -> impl AsyncRead + Unpin {
    StreamReader::new(FramedRead::new(reader, Mender))
}

struct Mender;

impl Decoder for Mender {
    type Item = Bytes;
    type Error = io::Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> io::Result<Option<Bytes>> {
        let mut at = 0;
        while let Some(offset) = buffer.get(at..).and_then(|rest| memchr::memchr(b'\\', rest)) {
            at += offset;
            let escapes = &buffer[at..];
            if escapes.len() < 2 * ESCAPE_BYTES && !escapes.contains(&b'\n') {
                return Ok((at > 0).then(|| buffer.split_to(at).freeze()));
            }
            at += match (unit(escapes), escapes.get(ESCAPE_BYTES..).and_then(unit)) {
                (Some(0xD800..0xDC00), Some(0xDC00..0xE000)) => 2 * ESCAPE_BYTES,
                (Some(0xD800..0xE000), _) => {
                    buffer[at..at + ESCAPE_BYTES].copy_from_slice(br"\ufffd");
                    ESCAPE_BYTES
                }
                _ => 2,
            };
        }
        Ok((!buffer.is_empty()).then(|| buffer.split().freeze()))
    }
}

fn unit(escape: &[u8]) -> Option<u16> {
    u16::from_str_radix(str::from_utf8(escape.strip_prefix(br"\u")?.get(..4)?).ok()?, 16).ok()
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;

    use super::*;

    #[tokio::test]
    async fn only_lone_surrogates_change_wherever_the_line_is_cut() {
        let line = concat!(r#""\ud83d\uDE00 \\ud83d \ude00\ud83d\ud83d\ude00 \uD83D""#, "\n");
        for cut in 0..line.len() {
            let (mut read, (first, second)) = (String::new(), line.as_bytes().split_at(cut));
            well_formed(first.chain(second)).read_to_string(&mut read).await.unwrap();
            assert_eq!(read.trim_end(), r#""\ud83d\uDE00 \\ud83d \ufffd\ufffd\ud83d\ude00 \ufffd""#);
        }
    }
}
