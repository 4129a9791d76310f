//! What crosses the border between the server and a cell's process. It depends on no other part of cellhost.

mod call_result;
mod codec;
mod content;
mod hello;
mod input;
mod limit;
mod recording;
mod report;
mod rules;
pub mod text;
mod tool;

pub use self::{
    call_result::{CallError, CallResult, Delivery, HttpHead},
    codec::{Decoded, FrameError, decode, encode},
    content::{BUDGETED_ERROR_BYTES, BYTES_PER_TOKEN, Content, Detail, wav_duration},
    hello::{Hello, Layers},
    input::{Answer, CallLimits, Input, Job, SchemaCheck},
    limit::{Amount, Limit, LimitOf, MIB},
    recording::{Fact, Origin, Place, Recording, since_1970},
    report::{Fault, LISTED_KEY_BYTES, LISTED_KEYS, NextTimer, Report, store_cost},
    rules::{ScriptRules, UnknownEdition},
    tool::{Listing, Marks, Schemas},
};

/// The settings of every property test in the workspace. The seed is fixed, so that a failure can be repeated.
#[cfg(feature = "proptest")]
pub fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}
