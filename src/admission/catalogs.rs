//! Checks the tools that a request declares, and charges their catalog to its caller.

use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
};

use cellhost_catalog::{Catalog, Definition, Route, Tool, ToolKind};
use cellhost_frames::{Limit, Marks, Schemas};
use cellhost_sandbox::Held;
use parking_lot::Mutex;

use super::{
    caller::Caller,
    refusal::{Refusal, check_id, check_json, check_optional_id},
};

pub const MAX_TOOLS: usize = 100_000;
/// How many recent catalogs a new one is compared with.
const SHARED_CATALOGS: usize = 16;

/// A catalog that is charged to its caller once, however many cells use it.
pub type SharedCatalog = Arc<Held<Catalog>>;

/// A tool as a request or a continuation declares it. It has not been checked yet.
#[derive(Clone, Default)]
pub struct DeclaredTool {
    /// Empty unless another tool had the usual name.
    pub script_name: String,
    /// An operation of an API, whose description and schemas are left out.
    pub is_operation: bool,
    pub name: String,
    pub namespace: String,
    pub description: String,
    pub kind: Option<ToolKind>,
    pub input_schema_json: String,
    pub output_schema_json: String,
    pub gives_mcp_results: bool,
    pub marks: Marks,
}

impl DeclaredTool {
    pub fn define(self, route: Route) -> Result<Definition, Refusal> {
        check_id("name", &self.name)?;
        check_optional_id("namespace", &self.namespace)?;
        let (input, output) = (self.input_schema_json, self.output_schema_json);
        for (field, schema) in [("input_schema_json", &input), ("output_schema_json", &output)] {
            if !schema.is_empty() {
                check_json(field, schema)?;
            }
        }
        let kind = self.kind.unwrap_or(ToolKind::Function);
        let namespace = Some(self.namespace).filter(|namespace| !namespace.is_empty());
        let gives_mcp_result = (route == Route::Upstream && !self.is_operation) || self.gives_mcp_results;
        let schemas = Schemas {
            input,
            output,
            takes_text: kind == ToolKind::Freeform,
            gives_mcp_result,
            marks: self.marks,
            is_operation: self.is_operation,
        };
        let usual = Definition::new(Tool { name: self.name, namespace, kind, route }, self.description, schemas);
        if self.script_name.len() > 3 * super::MAX_ID_BYTES {
            return Err(Refusal::invalid("script_name", "is too long"));
        }
        Ok(if self.script_name.is_empty() { usual } else { Definition { script_name: self.script_name, ..usual } })
    }
}

impl From<Definition> for DeclaredTool {
    fn from(definition: Definition) -> Self {
        let usual = Definition::new(definition.tool.clone(), String::new(), Schemas::default()).identifier();
        let script_name = Some(definition.identifier()).filter(|name| *name != usual).unwrap_or_default();
        let (tool, listing, schemas) = (definition.tool, definition.listing, definition.schemas.unwrap_or_default());
        if schemas.is_operation {
            let namespace = tool.namespace.unwrap_or_default();
            return Self { script_name, is_operation: true, name: tool.name, namespace, ..Self::default() };
        }
        Self {
            script_name,
            is_operation: false,
            name: tool.name,
            namespace: tool.namespace.unwrap_or_default(),
            description: listing.description,
            kind: Some(tool.kind),
            input_schema_json: schemas.input.clone(),
            output_schema_json: schemas.output.clone(),
            gives_mcp_results: schemas.gives_mcp_result,
            marks: schemas.marks,
        }
    }
}

/// Converts each tool in a request's `field`. A refusal names the tool by its index.
pub fn convert<T, U>(field: &str, tools: Vec<T>, convert: impl Fn(T) -> Result<U, Refusal>) -> Result<Vec<U>, Refusal> {
    if tools.len() > MAX_TOOLS {
        return Err(Refusal::TooLarge { field: field.into(), limit: Limit::ToolCount(MAX_TOOLS) });
    }
    let named = |(index, tool)| convert(tool).map_err(|refusal| refusal.within(format_args!("{field}[{index}]")));
    tools.into_iter().enumerate().map(named).collect()
}

/// Refuses a catalog in which one tool would hide another.
pub fn without_collisions(catalog: Catalog) -> Result<Catalog, Refusal> {
    let Some((earlier, later, name)) = catalog.collision() else { return Ok(catalog) };
    let is_upstreams = catalog.get(later).is_some_and(|tool| tool.route == Route::Upstream);
    let (index, other) = if is_upstreams { (earlier, "an MCP") } else { (later, "an earlier") };
    let problem = format!("collides with {other} tool: scripts would call both as tools.{name}");
    Err(Refusal::invalid(format!("tools[{index}].name"), problem))
}

/// Returns an equal catalog that the caller is already using, if there is one. An agent's sessions usually all
/// have the same tools, and each session sends them again.
pub fn share(catalog: Catalog, caller: &Caller) -> SharedCatalog {
    static LATEST: Mutex<VecDeque<(String, Weak<Held<Catalog>>)>> = Mutex::new(VecDeque::new());
    if catalog.is_empty() {
        return Arc::default();
    }
    let candidates: Vec<_> = LATEST
        .lock()
        .iter()
        .filter(|(owner, _)| owner == caller.name())
        .filter_map(|(_, used)| used.upgrade())
        .collect();
    candidates.into_iter().find(|candidate| ***candidate == catalog).unwrap_or_else(|| {
        let bytes = catalog.memory_bytes();
        let (catalog, mut latest) = (Arc::new(caller.memory().hold(catalog, bytes)), LATEST.lock());
        latest.retain(|(_, catalog)| catalog.strong_count() > 0);
        latest.truncate(SHARED_CATALOGS - 1);
        latest.push_front((caller.name().into(), Arc::downgrade(&catalog)));
        catalog
    })
}
