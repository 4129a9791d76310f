//! A response stream that its session can always write to without waiting.

use std::pin::Pin;

use prost::Message;
use tokio_stream::{Stream, StreamExt};
use tonic::Status;

use crate::{
    limits::{Limit, MIB},
    queue,
    refusal::Refusal,
    session::Credit,
};

/// Calls and notifications stall their cells long before this. Only replies to requests can fill it.
const QUEUE_BYTES: usize = 256 * MIB;
/// What the smallest message counts for, which makes the limit one of 65,536 messages too.
const SMALLEST_BYTES: usize = 4096;

pub type ReplyStream<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

/// Dropping it ends the stream with OK, after what is queued.
pub struct Replies<T>(queue::Sender<Queued<T>>);

type Queued<T> = Box<(Result<T, Status>, Option<Credit>)>;

pub fn channel<T: Message + 'static>() -> (Replies<T>, ReplyStream<T>) {
    let (sender, receiver) = queue::bounded(QUEUE_BYTES);
    (Replies(sender), Box::pin(receiver.map(|reply| reply.0)))
}

impl<T: Message> Replies<T> {
    /// Ends the stream if the caller has fallen too far behind.
    pub fn send(&self, message: T, credit: Option<Credit>) {
        let bytes = message.encoded_len().max(SMALLEST_BYTES);
        if self.0.send(Box::new((Ok(message), credit)), bytes).is_err() {
            self.fail(Refusal::Exhausted(Limit::Bytes("unread replies", QUEUE_BYTES)).into());
        }
    }

    /// Ends the stream with `status`, after what is queued.
    pub fn finish(&self, status: Status) {
        // If the queue is full, the stream ends without it.
        _ = self.0.send(Box::new((Err(status), None)), 0);
    }

    /// Ends the stream at once with `status`.
    pub fn fail(&self, status: Status) {
        self.0.abort(Box::new((Err(status), None)));
    }

    /// Resolves when nothing more can be sent.
    pub async fn closed(&self) {
        self.0.closed().await;
    }
}
