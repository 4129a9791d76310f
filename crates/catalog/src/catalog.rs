//! A list of tools, ready for cells.

use std::{collections::HashMap, sync::Arc};

use cellhost_frames::{Answer, Listing, Marks, Schemas};

use crate::{
    place::Schema,
    pool::PoolUses,
    tool::{Definition, Tool, identifier},
};

/// What a tool takes in memory besides its text.
const TOOL_BYTES: usize = 320;

/// A list of tools, prepared once and shared by every cell that uses it.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Catalog {
    tools: Vec<Arc<Tool>>,
    /// One identifier a line: all that a cell needs in order to start.
    identifiers: Arc<str>,
    /// Sent only to a cell that reads `ALL_TOOLS`.
    listings: Arc<[Listing]>,
    /// Each is sent only to a cell that calls or describes its tool.
    schemas: Vec<Option<Arc<Schemas>>>,
    pooled: Vec<Option<Arc<PoolUses>>>,
    has_input_schemas: bool,
    /// Each description holds its tool's declaration, as those from Codex do.
    has_declaring_descriptions: bool,
    pub notes: Vec<ServerNote>,
}

/// What a model should know of a server besides its tools.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServerNote {
    pub name: String,
    pub instructions: String,
    /// If the server is down, a sentence that says so.
    pub trouble: Option<String>,
}

impl Catalog {
    pub fn new(definitions: Vec<Definition>) -> Self {
        let mut identifiers = String::new();
        let (tools, listings, schemas, pooled): (_, Vec<_>, Vec<_>, _) = definitions
            .into_iter()
            .map(|Definition { script_name, tool, listing, schemas, pooled }| {
                identifiers.extend(identifier(&script_name).chain(['\n']));
                (Arc::new(tool), listing, schemas, pooled)
            })
            .collect();
        let has_input_schemas = schemas.iter().flatten().any(|schemas| schemas.checked_input().is_some());
        Self {
            tools,
            identifiers: identifiers.into(),
            listings: listings.into(),
            schemas,
            pooled,
            has_input_schemas,
            has_declaring_descriptions: false,
            notes: Vec::new(),
        }
    }

    pub fn with_declaring_descriptions(self) -> Self {
        Self { has_declaring_descriptions: true, ..self }
    }

    /// The first two tools that scripts would call by the same name: the index of each, and that name.
    pub fn collision(&self) -> Option<(usize, usize, &str)> {
        let mut seen = HashMap::new();
        self.identifiers.lines().enumerate().find_map(|(index, name)| Some((seen.insert(name, index)?, index, name)))
    }

    pub fn memory_bytes(&self) -> usize {
        let names = self.tools.iter().map(|tool| tool.name.len() + tool.namespace.as_ref().map_or(0, String::len));
        // The host holds the schemas of an API once, for all callers.
        let schemas = self.own_schemas().filter(|schemas| !schemas.is_operation).map(|schemas| schemas.bytes());
        let text: usize = names.chain(schemas).chain(self.listings.iter().map(Listing::bytes)).sum();
        text + self.identifiers.len() + self.tools.len() * TOOL_BYTES
    }

    pub fn is_empty(&self) -> bool {
        self.tools.is_empty() && self.notes.is_empty()
    }

    pub fn get(&self, index: usize) -> Option<Arc<Tool>> {
        self.tools.get(index).cloned()
    }

    /// A caller's own tools come first.
    pub fn has_callers_tools(&self) -> bool {
        self.tools.first().is_some_and(|tool| tool.route == crate::Route::Caller)
    }

    /// Whether some tool's input may have this field, as far as its schema says. `path` leads from the top to the field.
    pub fn may_take(&self, path: &[String]) -> bool {
        (0..self.tools.len()).any(|index| {
            let schema = Schema::parse(self.whole_schemas(index).as_ref().map_or("", |schemas| &schemas.input));
            let mut place = schema.root();
            path.iter().all(|key| {
                let may_have = place.declares(key) || place.takes_any_key();
                place = place.member(key);
                may_have
            })
        })
    }

    pub fn has_operations(&self) -> bool {
        self.own_schemas().any(|schemas| schemas.is_operation)
    }

    pub fn gives_mcp_results(&self, index: usize) -> bool {
        self.schemas.get(index).and_then(Option::as_ref).is_some_and(|schemas| schemas.gives_mcp_result)
    }

    pub fn marks(&self, index: usize) -> Marks {
        self.schemas.get(index).and_then(Option::as_ref).map(|schemas| schemas.marks).unwrap_or_default()
    }

    pub fn identifiers(&self) -> Arc<str> {
        self.identifiers.clone()
    }

    pub fn listings(&self) -> Arc<[Listing]> {
        self.listings.clone()
    }

    pub fn has_input_schemas(&self) -> bool {
        self.has_input_schemas
    }

    pub fn define(&self, index: usize) -> Option<Answer> {
        let description = self.listings.get(index)?.description.clone();
        Some(Answer::Defined {
            description,
            is_declared: self.has_declaring_descriptions,
            schemas: self.whole_schemas(index),
        })
    }

    pub fn definitions(&self) -> impl Iterator<Item = Definition> {
        let parts = self.identifiers.lines().zip(&self.tools).zip(self.listings.iter().zip(&self.schemas));
        parts.zip(&self.pooled).map(|(((name, tool), (listing, schemas)), pooled)| Definition {
            pooled: pooled.clone(),
            script_name: name.into(),
            tool: Tool::clone(tool),
            listing: listing.clone(),
            schemas: schemas.clone(),
        })
    }

    /// Each tool's identifier, description and schemas.
    pub fn signatures(&self) -> impl Iterator<Item = (&str, &str, Arc<Schemas>)> {
        let parts = self.identifiers.lines().zip(self.listings.iter()).enumerate();
        parts.filter_map(|(index, (name, listing))| Some((name, &*listing.description, self.whole_schemas(index)?)))
    }

    /// Each tool's schemas, without the pooled schemas that they refer to.
    pub fn own_schemas(&self) -> impl Iterator<Item = &Arc<Schemas>> {
        self.schemas.iter().flatten()
    }

    /// For each server that is down: its name as scripts spell it, and a sentence that says so.
    pub fn absent_servers(&self) -> Vec<(String, String)> {
        self.notes
            .iter()
            .filter_map(|note| note.trouble.clone().map(|trouble| (identifier(&note.name).collect(), trouble)))
            .collect()
    }

    fn whole_schemas(&self, index: usize) -> Option<Arc<Schemas>> {
        let own = self.schemas.get(index)?.as_ref()?;
        Some(self.pooled.get(index)?.as_ref().map_or_else(|| own.clone(), |pooled| Arc::new(pooled.complete(own))))
    }
}
