//! What must be looked at when a cell ends.

use std::collections::BTreeMap;

use rquickjs::{Persistent, Promise, Value};

pub type KeptPromise = Persistent<Promise<'static>>;

/// Promises are filed under their address, which cannot be reused while the table holds them.
#[derive(Default)]
pub struct LooseEnds {
    /// What top-level statements have yielded. The cell waits for them.
    pub awaited: BTreeMap<usize, KeptPromise>,
    /// Rejected promises without a handler, each with its place in the order of rejections.
    pub unhandled: BTreeMap<usize, (u64, KeptPromise)>,
    pub rejections: u64,
    /// The function that the source consists of, or its default export.
    pub entry: Option<Persistent<Value<'static>>>,
    pub last_value: Option<Persistent<Value<'static>>>,
    /// A function that looks like the script's work, and that the script must call itself.
    pub watched_function: Option<(String, Persistent<Value<'static>>)>,
    /// An array's method, such as `filter`, that was passed an async function.
    pub method_given_async_test: Option<String>,
    /// How many timers had been set when the latest race began. Only those can have lost a race.
    pub timers_before_race: u64,
    /// A statement was only a function, or `Promise.all` was given functions in place of promises.
    pub has_dropped_a_function: bool,
    /// `forEach` was given an async function that waits for something.
    pub has_looped_without_waiting: bool,
    pub has_printed: bool,
    pub has_printed_a_promise: bool,
    /// The first tool whose input held an object that had been turned into text by mistake.
    pub tool_given_object_text: Option<usize>,
    /// The start of the latest key for which `load` found nothing.
    pub missing_key: Option<String>,
    /// The first whole number that lost digits, as it was written and as the script got it.
    pub rounded_number: Option<(String, f64)>,
    pub watches_plain_results: bool,
    pub has_read_plain_result_as_mcp: bool,
}

impl LooseEnds {
    pub fn earliest_unhandled(&self) -> Option<KeptPromise> {
        self.unhandled.values().min_by_key(|(order, _)| order).map(|(_, promise)| promise.clone())
    }
}
