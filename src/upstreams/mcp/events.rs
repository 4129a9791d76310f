//! Reads a stream of server-sent events, and keeps the place from which it can be resumed.

use std::{io, time::Duration};

use bytes::Bytes;
use cellhost_sandbox::Charge;
use futures_util::{StreamExt, stream::BoxStream};
use hyper::header::HeaderValue;
use tokio_util::io::StreamReader;

use super::{
    lines::{Line, admit_message, next_line},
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
    /// For the event that is being read.
    charge: &'a Charge,
    position: &'a mut Position,
    /// It becomes the position only once its event is whole, or a resumed stream would skip that event.
    event_id: Option<HeaderValue>,
}

impl<'a> Events<'a> {
    pub fn new(response: reqwest::Response, position: &'a mut Position, charge: &'a Charge) -> Self {
        let mut was_return = false;
        let chunks = response.bytes_stream();
        let chunks = chunks.map(move |chunk| Ok(with_line_feeds(chunk.map_err(io::Error::other)?, &mut was_return)));
        let event_id = position.last_event.clone();
        Self { reader: StreamReader::new(chunks.boxed()), charge, position, event_id }
    }

    /// The data of the next event, which may be empty. `None` at the end of the stream.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>, Fault> {
        let mut data = Vec::new();
        loop {
            let read = next_line(&mut self.reader, |bytes| admit_message(self.charge, data.len() + bytes)).await;
            let line = match read.map_err(|_| Fault::Lost("the connection broke".into()))? {
                Some(Line::Whole(line)) => line,
                Some(Line::TooLong(_, limit)) => return Err(Fault::TooLarge(limit)),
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
        Ok(Some(data))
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
