//! The state of the cell that this process is running.

use std::{cell::RefCell, collections::BTreeMap, rc::Rc, sync::Arc};

use cellhost_catalog::{InputCheck, SearchIndex};
use cellhost_frames::{Job, Listing, ScriptRules};

use crate::{call_table::Calls, loose_ends::LooseEnds, source::Source, timer_table::Timers};

pub type Searchable = Rc<(SearchIndex, Arc<[Listing]>)>;

#[derive(Default)]
pub struct Cell {
    pub source: Source,
    pub rules: ScriptRules,
    pub tools: Arc<str>,
    pub absent_servers: Vec<(String, String)>,
    pub checks_inputs: bool,
    /// By tool. `None` takes any input.
    pub input_checks: BTreeMap<usize, Option<Rc<InputCheck>>>,
    pub searchable: Option<Searchable>,
    pub output_bytes: usize,
    pub payload_bytes: usize,
    pub store_bytes: usize,
    pub store_room: usize,
    /// True until the source has been parsed, which is when static imports are resolved.
    pub compiling: bool,
    pub calls: Calls,
    /// By tool, under cellhost's own rules: the shape of its latest result.
    pub result_shapes: BTreeMap<usize, String>,
    pub loose_ends: LooseEnds,
    pub timers: Timers,
    /// The state of each `TextDecoder` that is in the middle of a stream.
    pub decoders: BTreeMap<u64, encoding_rs::Decoder>,
}

thread_local! {
    static CELL: RefCell<Cell> = RefCell::default();
}

pub fn begin(job: Job) {
    let Job { source, tools, output_bytes, payload_bytes, store_bytes, store_room, checks_inputs, .. } = job;
    CELL.set(Cell {
        source: Source::new(source),
        rules: job.rules,
        absent_servers: job.absent_servers,
        calls: Calls::new(job.call_limits),
        checks_inputs,
        tools,
        output_bytes,
        payload_bytes,
        store_bytes,
        store_room,
        compiling: true,
        ..Cell::default()
    });
}

pub fn rules() -> ScriptRules {
    with(|cell| cell.rules)
}

pub fn has_own_rules() -> bool {
    rules().are_own()
}

pub fn clear() {
    CELL.take();
}

/// `access` must not run any JavaScript, which could come back here.
pub fn with<R>(access: impl FnOnce(&mut Cell) -> R) -> R {
    CELL.with_borrow_mut(access)
}
