//! A list of tools, ready for cells.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

use crate::{
    caller::Caller,
    limits::Limit,
    refusal::Refusal,
    sandbox::frame::{Answer, Listing, Schemas},
};

const MAX_TOOLS: usize = 100_000;
const SHARED_CATALOGS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToolKind {
    Function,
    Freeform,
}

/// What a call says about its tool.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tool {
    pub name: String,
    pub namespace: Option<String>,
    pub kind: ToolKind,
    /// The host calls it, on the MCP server that its namespace names.
    pub is_mcp: bool,
}

#[derive(Clone, PartialEq)]
pub struct Definition {
    /// The script's name for the tool, which need not be an identifier yet.
    pub script_name: String,
    pub tool: Tool,
    pub listing: Listing,
    /// `None` on Codex's wire, where nothing reads them.
    pub schemas: Option<Arc<Schemas>>,
}

impl Definition {
    pub fn new(tool: Tool, description: String, schemas: Schemas) -> Self {
        let script_name = tool
            .namespace
            .as_ref()
            .map_or_else(|| tool.name.clone(), |namespace| format!("{namespace}__{}", tool.name));
        Self { script_name, tool, listing: Listing { description, signature: None }, schemas: Some(Arc::new(schemas)) }
    }

    pub fn identifier(&self) -> String {
        identifier(&self.script_name).collect()
    }
}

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
    has_input_schemas: bool,
}

impl Catalog {
    pub fn new(definitions: Vec<Definition>) -> Self {
        let mut identifiers = String::new();
        let (tools, listings, schemas): (_, Vec<_>, Vec<_>) = definitions
            .into_iter()
            .map(|Definition { script_name, tool, listing, schemas }| {
                identifiers.extend(identifier(&script_name).chain(['\n']));
                (Arc::new(tool), listing, schemas)
            })
            .collect();
        let has_input_schemas = schemas.iter().flatten().any(|schemas| schemas.checked_input().is_some());
        Self { tools, identifiers: identifiers.into(), listings: listings.into(), schemas, has_input_schemas }
    }

    /// Makes a catalog of a request's `field`, naming the first tool in it that `define` refuses.
    pub fn build<T>(
        field: &str,
        tools: Vec<T>,
        define: impl Fn(T) -> Result<Definition, Refusal>,
    ) -> Result<Self, Refusal> {
        if tools.len() > MAX_TOOLS {
            return Err(Refusal::TooLarge { field: field.into(), limit: Limit::Count("tool count", MAX_TOOLS) });
        }
        let definitions = tools
            .into_iter()
            .enumerate()
            .map(|(index, tool)| define(tool).map_err(|refusal| refusal.within(format_args!("{field}[{index}]"))));
        definitions.collect::<Result<_, _>>().map(Self::new)
    }

    /// Refuses a catalog in which one tool would hide another.
    pub fn without_collisions(self) -> Result<Self, Refusal> {
        let mut seen = HashMap::new();
        let mut names = self.identifiers.lines().enumerate();
        if let Some((earlier, later, name)) =
            names.find_map(|(index, name)| Some((seen.insert(name, index)?, index, name)))
        {
            let (index, other) = if self.tools[later].is_mcp { (earlier, "an MCP") } else { (later, "an earlier") };
            let problem = format!("collides with {other} tool: scripts would call both as tools.{name}");
            return Err(Refusal::invalid(format!("tools[{index}].name"), problem));
        }
        Ok(self)
    }

    /// An equal catalog that the same caller is using, or else this one. An agent's sessions as a rule
    /// all have the same tools, and each sends them anew.
    pub fn shared(self, caller: &Caller) -> Arc<Self> {
        static LATEST: Mutex<VecDeque<(String, Weak<Catalog>)>> = Mutex::new(VecDeque::new());
        if self.is_empty() {
            return Arc::new(self);
        }
        let candidates: Vec<_> = LATEST
            .lock()
            .iter()
            .filter(|(owner, _)| owner == caller.name())
            .filter_map(|(_, catalog)| catalog.upgrade())
            .collect();
        candidates.into_iter().find(|candidate| **candidate == self).unwrap_or_else(|| {
            let (catalog, mut latest) = (Arc::new(self), LATEST.lock());
            latest.retain(|(_, catalog)| catalog.strong_count() > 0);
            latest.truncate(SHARED_CATALOGS - 1);
            latest.push_front((caller.name().into(), Arc::downgrade(&catalog)));
            catalog
        })
    }

    pub fn is_empty(&self) -> bool {
        self.tools.is_empty()
    }

    pub fn get(&self, index: usize) -> Option<Arc<Tool>> {
        self.tools.get(index).cloned()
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
        let (listing, schemas) = self.listings.get(index).zip(self.schemas.get(index)?.clone())?;
        Some(Answer::Defined { description: listing.description.clone(), schemas })
    }

    pub fn definitions(&self) -> impl Iterator<Item = Definition> {
        let parts = self.identifiers.lines().zip(&self.tools).zip(self.listings.iter().zip(&self.schemas));
        parts.map(|((name, tool), (listing, schemas))| Definition {
            script_name: name.into(),
            tool: Tool::clone(tool),
            listing: listing.clone(),
            schemas: schemas.clone(),
        })
    }

    /// Each tool's identifier, description and schemas.
    pub(super) fn signatures(&self) -> impl Iterator<Item = (&str, &str, &Schemas)> {
        let parts = self.identifiers.lines().zip(self.listings.iter()).zip(&self.schemas);
        parts.filter_map(|((name, listing), schemas)| Some((name, &*listing.description, schemas.as_deref()?)))
    }
}

pub fn is_identifier(name: &str) -> bool {
    !name.is_empty() && identifier(name).eq(name.chars())
}

fn identifier(name: &str) -> impl Iterator<Item = char> {
    name.char_indices().map(|(at, c)| {
        let allowed = c.is_ascii_alphabetic() || c == '$' || (at > 0 && c.is_ascii_digit());
        if allowed { c } else { '_' }
    })
}
