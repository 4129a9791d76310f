//! How the parts of a run's response share one message.

use crate::{
    admission::{CONTINUATION_BYTES, ENVELOPE_BYTES, SessionLimits},
    session::{Call, Event},
};

/// The most that a call takes in a response, besides its input.
const CALL_BYTES: usize = 768;

pub fn continuation_bytes(limits: &SessionLimits) -> usize {
    CONTINUATION_BYTES.min(limits.message_bytes / 4)
}

/// The room in a response for the list of the calls that the host made itself.
fn source_calls_bytes(limits: &SessionLimits) -> usize {
    limits.message_bytes / 16
}

/// As many of the calls that the host made during a request as its response has room for.
pub struct SentCalls {
    pub calls: Vec<Call>,
    room: usize,
}

impl SentCalls {
    pub fn new(limits: &SessionLimits) -> Self {
        Self { calls: Vec::new(), room: source_calls_bytes(limits) }
    }

    pub fn note<O>(&mut self, event: Event<O>) {
        const FRAMING_BYTES: usize = 128;
        if let Event::Call(mut call) = event
            && call.is_with_upstream()
            && self.room >= 2 * CALL_BYTES
        {
            call.input.take_if(|input| input.len() > self.room / 2);
            let names = call.tool.name.len() + call.tool.namespace.as_ref().map_or(0, String::len);
            self.room -= FRAMING_BYTES + names + call.input().map_or(0, str::len);
            self.calls.push(call);
        }
    }
}

/// Lowers the limits so that a response fits in one message. The output shares that message with the store or, at a
/// pause, with the open calls and the continuation.
pub fn fit_one_message(mut limits: SessionLimits, can_pause: bool, has_sources: bool) -> SessionLimits {
    let (message, mut besides_output) = (limits.message_bytes, limits.store_bytes);
    if can_pause {
        limits.pending_bytes = limits.pending_bytes.min(message / 8);
        limits.pending_calls = limits.pending_calls.min(message / 16 / CALL_BYTES);
        besides_output = besides_output.max(continuation_bytes(&limits) + message / 8 + message / 16);
    }
    besides_output += if has_sources { source_calls_bytes(&limits) } else { 0 };
    limits.output_bytes = limits.output_bytes.min(message.saturating_sub(besides_output + ENVELOPE_BYTES));
    limits
}
