//! Reads a stream of server-sent events, and keeps the place from which it can be resumed.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use cellhost_frames::Limit;
use futures_util::{StreamExt, stream::BoxStream};
use hyper::header::HeaderValue;
use tokio_util::io::StreamReader;

use super::{
    lines::{Line, MESSAGE_BYTES, MESSAGE_LIMIT, next_line},
    message::Fault,
};
use crate::plumbing::heavy;

/// How far a stream has been read.
#[derive(Default)]
pub struct Position {
    pub last_event: Option<HeaderValue>,
    /// How long the server wants a client to wait before it resumes.
    pub retry: Option<Duration>,
}

pub struct Events<'a> {
    reader: StreamReader<BoxStream<'a, io::Result<Bytes>>, Bytes>,
    /// The bytes that have come since the last event.
    pending_bytes: Arc<AtomicUsize>,
    position: &'a mut Position,
    /// It becomes the position only once its event is whole, or a resumed stream would skip that event.
    event_id: Option<HeaderValue>,
}

#[derive(Debug, thiserror::Error)]
#[error("an event passes {0}")]
struct Oversized(Limit);

impl<'a> Events<'a> {
    /// `admit` is given the size of an event as it grows.
    pub fn new(
        response: reqwest::Response,
        position: &'a mut Position,
        admit: impl Fn(usize) -> Result<(), Limit> + Send + 'a,
    ) -> Self {
        let mut was_return = false;
        let pending_bytes = Arc::<AtomicUsize>::default();
        let counted = pending_bytes.clone();
        let chunks = response.bytes_stream().map(move |chunk| {
            let chunk = chunk.map_err(io::Error::other)?;
            let bytes = counted.fetch_add(chunk.len(), Relaxed) + chunk.len();
            admit(bytes).map_err(|limit| io::Error::other(Oversized(limit)))?;
            Ok(with_line_feeds(chunk, &mut was_return))
        });
        let event_id = position.last_event.clone();
        Self { reader: StreamReader::new(chunks.boxed()), pending_bytes, position, event_id }
    }

    /// The data of the next event, which may be empty. `None` at the end of the stream.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>, Fault> {
        let mut data = Vec::new();
        loop {
            let line = match next_line(&mut self.reader).await.map_err(fault_of)? {
                Some(Line::Whole(line)) if data.len() + line.len() <= MESSAGE_BYTES => line,
                Some(_) => return Err(Fault::TooLarge(MESSAGE_LIMIT)),
                // The last event may lack its blank line. If it was cut off, a stream with ids can give it again.
                None => {
                    let counts = !data.is_empty() && (self.position.last_event.is_none() || is_whole(&data));
                    return Ok(counts.then_some(data));
                }
            };
            let line = line.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&line).trim_ascii_end();
            if line.is_empty() {
                break;
            } else if let Some(piece) = line.strip_prefix(b"data:") {
                let is_first = data.is_empty();
                data.extend_from_slice(piece);
                data.push(b'\n');
                // Some servers send no blank line after an event, and keep the stream open.
                if is_first && is_whole(&data) {
                    break;
                }
            } else if let Some(id) = line.strip_prefix(b"id:") {
                self.event_id = HeaderValue::from_bytes(id.trim_ascii()).ok().filter(|id| !id.is_empty());
            } else if let Some(millis) = line.strip_prefix(b"retry:") {
                let millis = String::from_utf8_lossy(millis).trim().parse::<u32>();
                self.position.retry = millis.ok().map(|millis| Duration::from_millis(millis.into()));
            }
        }
        self.position.last_event.clone_from(&self.event_id);
        self.pending_bytes.store(0, Relaxed);
        Ok(Some(data))
    }
}

fn fault_of(error: io::Error) -> Fault {
    match error.downcast() {
        Ok(Oversized(limit)) => Fault::TooLarge(limit),
        Err(_) => Fault::Lost("the connection broke".into()),
    }
}

/// A line of an event stream may also end in CR or in CRLF.
fn with_line_feeds(chunk: Bytes, was_return: &mut bool) -> Bytes {
    if !*was_return && memchr::memchr(b'\r', &chunk).is_none() {
        return chunk;
    }
    let kept = chunk.iter().filter(|&&byte| !(std::mem::replace(was_return, byte == b'\r') && byte == b'\n'));
    kept.map(|&byte| if byte == b'\r' { b'\n' } else { byte }).collect()
}

fn is_whole(data: &[u8]) -> bool {
    let is_json = || serde_json::from_slice::<serde::de::IgnoredAny>(data).is_ok();
    data.trim_ascii_end().ends_with(b"}") && heavy::run(data.len(), is_json)
}
