//! A response stream that its session can always write to without waiting.

use std::pin::Pin;

use cellhost_frames::{Limit, MIB};
use cellhost_sandbox::{Allowance, Held};
use prost::Message;
use tokio_stream::{Stream, StreamExt};
use tonic::Status;

use crate::{admission::Refusal, host::Credit, plumbing::queue};

/// The size limit of the queue. Calls and notifications stall their cells long before it is reached, so only replies to
/// requests can fill the queue.
const QUEUE_BYTES: usize = 256 * MIB;
/// Each message counts as at least this size, which also limits the queue to 65,536 messages.
const SMALLEST_BYTES: usize = 4096;

/// A stream with more than this unread is not keeping up.
const LAG_BYTES: usize = 256 << 10;
/// How far a caller may exceed its quota before a stream that is not keeping up is ended. One large reply always fits.
const OVERDRAFT_BYTES: usize = 64 * MIB;

pub type ReplyStream<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

/// Dropping it ends the stream with OK, after what is queued.
pub struct Replies<T> {
    queue: queue::Sender<Queued<T>>,
    caller: Allowance,
    /// The memory of the unread replies. It also counts towards `caller`.
    unread: Allowance,
}

type Queued<T> = Box<Held<(Result<T, Status>, Option<Credit>)>>;

pub fn channel<T: Message + 'static>(caller: Allowance) -> (Replies<T>, ReplyStream<T>) {
    let (queue, receiver) = queue::bounded::<Queued<T>>(QUEUE_BYTES);
    (Replies { queue, unread: caller.part(), caller }, Box::pin(receiver.map(|reply| reply.release().0)))
}

impl<T: Message> Replies<T> {
    /// Queues a message. If the caller has fallen too far behind, ends the stream instead.
    pub fn send(&self, message: T, credit: Option<Credit>) {
        if let Some(limit) = self.caller.overdrawn_by(OVERDRAFT_BYTES).filter(|_| self.is_lagging()) {
            return self.fail(Refusal::Exhausted(limit).into());
        }
        let bytes = message.encoded_len();
        if self.queue.send(self.hold(Ok(message), credit, bytes), bytes.max(SMALLEST_BYTES)).is_err() {
            self.fail(Refusal::Exhausted(Limit::UnreadReplies(QUEUE_BYTES)).into());
        }
    }

    pub fn is_lagging(&self) -> bool {
        self.unread.used() > LAG_BYTES
    }

    /// Ends the stream with `status`, after what is queued.
    pub fn finish(&self, status: Status) {
        // If the queue is full, the stream ends without this status.
        _ = self.queue.send(self.hold(Err(status), None, 0), 0);
    }

    /// Ends the stream at once with `status`.
    pub fn fail(&self, status: Status) {
        self.queue.abort(self.hold(Err(status), None, 0));
    }

    fn hold(&self, reply: Result<T, Status>, credit: Option<Credit>, bytes: usize) -> Queued<T> {
        Box::new(self.unread.hold((reply, credit), bytes + size_of::<Result<T, Status>>()))
    }

    /// Resolves when nothing more can be sent.
    pub async fn closed(&self) {
        self.queue.closed().await;
    }
}
