//! How the parts of a run's response share one message.

use crate::{
    admission::{ENVELOPE_BYTES, SessionLimits},
    calls::Call,
};

/// The most that a call takes in a response, besides its input.
const CALL_BYTES: usize = 768;

/// The room in a response for the list of the calls that the host made itself.
fn upstream_calls_bytes(limits: &SessionLimits) -> usize {
    limits.message_bytes / 16
}

/// As many of the calls that the host made during a request as its response has room for.
pub struct SentCalls {
    pub calls: Vec<Call>,
    room: usize,
}

impl SentCalls {
    pub fn new(limits: &SessionLimits) -> Self {
        Self { calls: Vec::new(), room: upstream_calls_bytes(limits) }
    }

    pub fn join(limits: &SessionLimits, earlier: Vec<Call>, later: Vec<Call>) -> Vec<Call> {
        let mut all = Self::new(limits);
        earlier.into_iter().chain(later).for_each(|call| all.note(call));
        all.calls
    }

    pub fn note(&mut self, mut call: Call) {
        const FRAMING_BYTES: usize = 128;
        if call.is_with_upstream() && self.room >= 2 * CALL_BYTES {
            call.input.take_if(|input| input.len() > self.room / 2);
            let names = call.tool.name.len() + call.tool.namespace.as_ref().map_or(0, String::len);
            self.room -= FRAMING_BYTES + names + call.input().map_or(0, str::len);
            self.calls.push(Call { is_repeated: false, ..call });
        }
    }
}

/// Lowers the limits so that a response fits in one message. The output shares that message with the store or, at a
/// pause, with the open calls.
pub fn fit_one_message(mut limits: SessionLimits, can_pause: bool, has_upstreams: bool) -> SessionLimits {
    let (message, mut besides_output) = (limits.message_bytes, limits.store_bytes);
    if can_pause {
        limits.pending_bytes = limits.pending_bytes.min(message / 8);
        limits.pending_calls = limits.pending_calls.min(message / 16 / CALL_BYTES);
        besides_output = besides_output.max(message / 8 + message / 16);
    }
    besides_output += if has_upstreams { upstream_calls_bytes(&limits) } else { 0 };
    limits.output_bytes = limits.output_bytes.min(message.saturating_sub(besides_output + ENVELOPE_BYTES));
    limits
}
