//! Keeps a quiet stream from looking dead.

use std::time::Duration;

use tokio_stream::StreamExt;

use crate::grpc::replies::ReplyStream;

/// Sends `beat` whenever the stream has been silent for `seconds`; with 0, never.
pub fn when_silent<T: Clone + Send + 'static>(stream: ReplyStream<T>, seconds: u32, beat: T) -> ReplyStream<T> {
    if seconds == 0 {
        return stream;
    }
    let silence = Duration::from_secs(seconds.into());
    Box::pin(futures_util::stream::unfold((stream, beat), move |(mut stream, beat)| async move {
        let next = tokio::time::timeout(silence, stream.next()).await.unwrap_or_else(|_| Some(Ok(beat.clone())));
        Some((next?, (stream, beat)))
    }))
}
