//! The state of the cell that this process is running.

use std::{cell::RefCell, collections::BTreeMap, sync::Arc};

use rquickjs::{Function, Object, Persistent};

use super::{source::Source, timers::Timers, tools::Validators, web::Decoders};
use crate::sandbox::frame::{HostErrors, Job};

pub type Callback = Persistent<Function<'static>>;

pub struct OpenCall {
    pub resolve: Callback,
    pub reject: Callback,
    /// Lets a failure point at the line that made the call.
    pub site: Option<Persistent<Object<'static>>>,
}

#[derive(Default)]
pub struct Cell {
    pub source: Source,
    pub tools: Arc<str>,
    pub throws_strings: bool,
    pub checks_inputs: bool,
    pub validators: Validators,
    pub output_bytes: usize,
    pub payload_bytes: usize,
    pub store_bytes: usize,
    pub store_room: usize,
    /// True until the source has been parsed, which is when static imports are resolved.
    pub compiling: bool,
    pub calls_made: u64,
    pub calls: BTreeMap<u64, OpenCall>,
    pub timers: Timers,
    pub decoders: Decoders,
}

thread_local! {
    static CELL: RefCell<Cell> = RefCell::default();
}

pub fn begin(job: Job) {
    let Job { source, tools, host_errors, output_bytes, payload_bytes, store_bytes, store_room, checks_inputs, .. } =
        job;
    CELL.set(Cell {
        source: Source::new(source),
        checks_inputs,
        tools,
        throws_strings: host_errors == HostErrors::Strings,
        output_bytes,
        payload_bytes,
        store_bytes,
        store_room,
        compiling: true,
        ..Cell::default()
    });
}

pub fn clear() {
    CELL.take();
}

/// `access` must not run any JavaScript, which could come back here.
pub fn with<R>(access: impl FnOnce(&mut Cell) -> R) -> R {
    CELL.with_borrow_mut(access)
}
