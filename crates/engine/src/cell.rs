//! The state of the cell that this process is running.

use std::{cell::RefCell, collections::BTreeMap, rc::Rc, sync::Arc};

use cellhost_catalog::{InputCheck, SearchIndex};
use cellhost_frames::{Job, Listing, Schemas, ScriptRules};
use ego_tree::NodeId;
use rquickjs::{Object, Persistent};
use scraper::Html;

use crate::{call_table::Calls, loose_ends::LooseEnds, slip_table::Slips, source::Source, timer_table::Timers};

pub type Searchable = Rc<(SearchIndex, Arc<[Listing]>)>;

#[derive(Default)]
pub struct Cell {
    pub source: Source,
    pub rules: ScriptRules,
    pub tools: Arc<str>,
    pub absent_servers: Vec<(String, String)>,
    pub checks_inputs: bool,
    pub schemas: BTreeMap<usize, Option<Arc<Schemas>>>,
    /// By tool. `None` takes any input.
    pub input_checks: BTreeMap<usize, Option<Rc<InputCheck>>>,
    pub searchable: Option<Searchable>,
    pub memory_bytes: usize,
    pub output_bytes: usize,
    pub payload_bytes: usize,
    pub store_bytes: usize,
    pub store_room: usize,
    /// True until the source has been parsed, which is when static imports are resolved.
    pub compiling: bool,
    pub calls: Calls,
    /// By tool, under cellhost's own rules.
    pub latest_results: BTreeMap<usize, LatestResult>,
    /// What the source mentions, once that has been needed.
    pub may_have_bytes: Option<bool>,
    pub parses_json: bool,
    pub slips: Slips,
    pub module_sources: BTreeMap<String, Rc<str>>,
    /// By module: the exports that the script names, and whether it imports each by that name.
    pub wanted_exports: BTreeMap<String, BTreeMap<String, bool>>,
    /// What `DOMParser` has parsed, by the number that its JavaScript half knows.
    pub documents: BTreeMap<u32, Document>,
    pub loose_ends: LooseEnds,
    pub timers: Timers,
    /// The state of each `TextDecoder` that is in the middle of a stream.
    pub decoders: BTreeMap<u64, encoding_rs::Decoder>,
}

pub struct LatestResult {
    pub shape: String,
    /// An MCP result and the size of its JSON. Its `data` is parsed only if that is needed.
    pub unread: Option<(Persistent<Object<'static>>, usize)>,
}

pub struct Document {
    pub html: Html,
    /// In order, so that a node's number is its place here. The document itself is the first.
    pub ids: Vec<NodeId>,
}

thread_local! {
    static CELL: RefCell<Cell> = RefCell::default();
}

pub fn begin(job: Job) {
    let Job { source, tools, output_bytes, payload_bytes, store_bytes, store_room, checks_inputs, .. } = job;
    CELL.set(Cell {
        source: Source::new(source),
        rules: job.rules,
        memory_bytes: job.memory_bytes,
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
