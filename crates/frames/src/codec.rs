//! A frame as bytes: a little-endian length, then postcard.

use bytes::{Buf, BytesMut};
use serde::{Serialize, de::DeserializeOwned};

const HEADER_BYTES: usize = 4;

#[derive(Debug, thiserror::Error)]
pub enum FrameError {
    #[error("a frame of {0} bytes is too large")]
    TooLarge(usize),
    #[error("a frame is malformed ({0})")]
    Malformed(#[from] postcard::Error),
}

/// Appends one frame to `buffer`.
pub fn encode(frame: &impl Serialize, buffer: &mut Vec<u8>) -> Result<(), FrameError> {
    let size = postcard::serialize_with_flavor(frame, postcard::ser_flavors::Size::default())?;
    let header = u32::try_from(size).map_err(|_| FrameError::TooLarge(size))?;
    buffer.reserve(HEADER_BYTES + size);
    buffer.extend(header.to_le_bytes());
    postcard::to_io(frame, buffer)?;
    Ok(())
}

pub enum Decoded<T> {
    Frame(T),
    /// At least this many more bytes are needed.
    Missing(usize),
}

/// Takes one frame off the front of `buffer`, if it is all there.
pub fn decode<T: DeserializeOwned>(buffer: &mut BytesMut, max_bytes: usize) -> Result<Decoded<T>, FrameError> {
    let Some((header, rest)) = buffer.split_first_chunk::<HEADER_BYTES>() else {
        return Ok(Decoded::Missing(HEADER_BYTES - buffer.len()));
    };
    let size = u32::from_le_bytes(*header) as usize;
    if size > max_bytes {
        return Err(FrameError::TooLarge(size));
    }
    let Some(body) = rest.get(..size) else {
        return Ok(Decoded::Missing(size - rest.len()));
    };
    let frame = postcard::from_bytes(body)?;
    buffer.advance(HEADER_BYTES + size);
    Ok(Decoded::Frame(frame))
}
