//! Reads a process's frames, and charges its caller for them.

use bytes::BytesMut;
use cellhost_frames::{Decoded, FrameError};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::allowance::{Allowance, Charge, Held};

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("the process closed its socket")]
    Closed,
    #[error(transparent)]
    Frame(#[from] FrameError),
}

/// Reads frames with a buffer that stays tiny while a process is quiet, as most are.
pub struct FrameReader<R> {
    socket: R,
    buffer: BytesMut,
    chunk_bytes: usize,
    max_bytes: usize,
    allowance: Allowance,
    buffer_charge: Charge,
}

impl<R: AsyncRead + Unpin> FrameReader<R> {
    const CHUNK_BYTES: std::ops::RangeInclusive<usize> = 256..=64 << 10;

    pub fn new(socket: R, max_bytes: usize, allowance: Allowance) -> Self {
        let (chunk_bytes, buffer_charge) = (*Self::CHUNK_BYTES.start(), allowance.charge(0));
        Self { socket, buffer: BytesMut::new(), chunk_bytes, max_bytes, allowance, buffer_charge }
    }

    /// Whether the buffer holds no partial frame.
    pub fn is_between_frames(&self) -> bool {
        self.buffer.is_empty()
    }

    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Held<T>, ReadError> {
        loop {
            let buffered = self.buffer.len();
            let missing = match cellhost_frames::decode(&mut self.buffer, self.max_bytes)? {
                Decoded::Frame(frame) => {
                    let bytes = buffered - self.buffer.len();
                    if bytes > *Self::CHUNK_BYTES.end() {
                        // Copy the few remaining bytes to a new buffer, to free the memory that the large frame took.
                        self.buffer = BytesMut::from(&self.buffer[..]);
                        self.buffer_charge.set(self.buffer.len());
                    }
                    return Ok(self.allowance.hold(frame, bytes));
                }
                Decoded::Missing(bytes) => bytes,
            };
            if self.buffer.is_empty() {
                self.buffer = BytesMut::new();
            }
            self.buffer.reserve(missing.max(self.chunk_bytes));
            self.buffer_charge.set(self.buffer.capacity());
            match self.socket.read_buf(&mut self.buffer).await {
                Ok(0) | Err(_) => return Err(ReadError::Closed),
                Ok(read) => self.chunk_bytes = (2 * read).clamp(*Self::CHUNK_BYTES.start(), *Self::CHUNK_BYTES.end()),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use cellhost_frames::Report;
    use futures_util::FutureExt;
    use proptest::prelude::*;

    use super::*;

    const MAX_BYTES: usize = 1024;

    /// The reports before the first error, that error, and the room that reading them took.
    fn read_all(bytes: &[u8]) -> (Vec<Report>, ReadError, usize) {
        let (mut reader, mut reports) = (FrameReader::new(bytes, MAX_BYTES, Allowance::default()), Vec::new());
        loop {
            match reader.next::<Report>().now_or_never().unwrap() {
                Ok(report) => reports.push(report.release()),
                Err(error) => return (reports, error, reader.buffer.capacity()),
            }
        }
    }

    proptest! {
        #![proptest_config(cellhost_frames::seeded())]
        #[test]
        fn garbage_is_refused_without_taking_memory(
            size in prop_oneof![0..64_u32, any::<u32>()],
            body in prop::collection::vec(prop_oneof![0..12_u8, any::<u8>()], 0..64),
        ) {
            let mut bytes = Vec::new();
            cellhost_frames::encode(&Report::Yield, &mut bytes).unwrap();
            bytes.extend(size.to_le_bytes().iter().chain(&body));
            let (reports, error, room) = read_all(&bytes);
            prop_assert_eq!(&reports[0], &Report::Yield);
            prop_assert!(room <= 2 * MAX_BYTES);
            if size as usize > MAX_BYTES {
                prop_assert!(matches!(error, ReadError::Frame(FrameError::TooLarge(_))));
            }
        }
    }
}
