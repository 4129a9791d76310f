//! A cell's unanswered calls, and the queue of those that wait for their turn to be sent.

use std::collections::{BTreeMap, VecDeque};

use cellhost_frames::CallLimits;
use rquickjs::{Object, Persistent};

use crate::timer_table::Callback;

/// A waiting call's input is kept in the engine's heap, so that it counts towards the cell's memory limit.
pub type WaitingInput = Option<Persistent<rquickjs::String<'static>>>;

pub struct OpenCall {
    pub tool: usize,
    pub input_bytes: usize,
    pub is_sent: bool,
    /// The script has passed `{ response: true }`.
    pub wants_response: bool,
    pub resolve: Callback,
    pub reject: Callback,
    /// Lets a failure point at the line that made the call.
    pub site: Option<Persistent<Object<'static>>>,
    /// Only while the call waits to be sent.
    pub undeclared_keys: Vec<String>,
}

#[derive(Default)]
pub struct Calls {
    limits: CallLimits,
    made: u64,
    open: BTreeMap<u64, OpenCall>,
    /// It may still list calls that were aborted while they waited.
    waiting: VecDeque<(u64, WaitingInput)>,
    sent: usize,
    sent_bytes: usize,
    /// How many calls the limit on their total has refused.
    refused: usize,
}

impl Calls {
    pub fn new(limits: CallLimits) -> Self {
        Self { limits, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub fn has_made_any(&self) -> bool {
        self.made > 0
    }

    pub fn open(&self) -> impl Iterator<Item = &OpenCall> {
        self.open.values()
    }

    /// Returns the limit if it refuses another call.
    pub fn refuse_if_spent(&mut self) -> Option<usize> {
        self.limits.total.filter(|&most| self.made >= most as u64).inspect(|_| self.refused += 1)
    }

    /// How many calls were refused, and the limit that refused them.
    pub fn refusals(&self) -> Option<(usize, usize)> {
        Some(self.refused).filter(|&count| count > 0).zip(self.limits.total)
    }

    pub fn can_send_at_once(&self, input_bytes: usize) -> bool {
        self.waiting.is_empty() && self.has_room(input_bytes)
    }

    /// Returns the call's number.
    pub fn insert(&mut self, call: OpenCall, input: WaitingInput) -> u64 {
        self.made += 1;
        if call.is_sent {
            (self.sent, self.sent_bytes) = (self.sent + 1, self.sent_bytes + call.input_bytes);
        } else {
            self.waiting.push_back((self.made, input));
        }
        self.open.insert(self.made, call);
        self.made
    }

    pub fn remove(&mut self, number: u64) -> Option<OpenCall> {
        let call = self.open.remove(&number)?;
        if call.is_sent {
            (self.sent, self.sent_bytes) = (self.sent - 1, self.sent_bytes - call.input_bytes);
        }
        Some(call)
    }

    /// The number, tool, input and undeclared keys of the oldest waiting call, if there is room to send it now.
    pub fn next_to_send(&mut self) -> Option<(u64, usize, WaitingInput, Vec<String>)> {
        while self.waiting.pop_front_if(|(number, _)| !self.open.contains_key(number)).is_some() {}
        let input_bytes = self.open.get(&self.waiting.front()?.0)?.input_bytes;
        self.has_room(input_bytes).then_some(())?;
        let (number, input) = self.waiting.pop_front()?;
        let call = self.open.get_mut(&number)?;
        (call.is_sent, self.sent, self.sent_bytes) = (true, self.sent + 1, self.sent_bytes + input_bytes);
        Some((number, call.tool, input, std::mem::take(&mut call.undeclared_keys)))
    }

    /// A call that is too large even alone is sent, so that the server refuses it.
    fn has_room(&self, input_bytes: usize) -> bool {
        let fits = |most| self.sent < most && self.sent_bytes + input_bytes <= self.limits.concurrent_bytes;
        self.sent == 0 || self.limits.concurrent.is_none_or(fits)
    }
}
