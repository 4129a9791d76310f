//! The tools of the host's MCP servers and APIs, as Codex is told of them. Each server is one namespace.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use cellhost_catalog::{Tool, identifier};
use cellhost_frames::{Answer, Limit, MIB, Schemas};
use cellhost_sandbox::Charge;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::tools::{NAME_CHARACTERS, NAMESPACE_CHARACTERS, ToolName, is_like_mcp, is_reserved_namespace};
use crate::{
    admission::{Caller, Refusal, SharedCatalog},
    host::Host,
    plumbing::{digest::digest, heavy, json},
};

/// With more tools than this, the model is shown only their namespaces, and looks the tools up.
const SHOWN_TOOLS: usize = 64;
/// The declarations must fit one of Codex's messages.
const DECLARATION_BYTES: usize = 24 * MIB;

#[derive(Default)]
pub struct HostedTools {
    pub catalog: SharedCatalog,
    /// Each tool's place in the catalog.
    places: HashMap<ToolName, usize>,
    /// By server.
    namespaces: BTreeMap<String, String>,
    pub mark: HostedMark,
}

/// What a conversation stores about these tools, to notice a change and to tell them from the caller's own.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostedMark {
    fingerprint: String,
    pub namespaces: Vec<String>,
}

impl HostedMark {
    pub fn is_empty(&self) -> bool {
        self.namespaces.is_empty()
    }
}

impl HostedTools {
    pub fn new(catalog: SharedCatalog) -> Self {
        let (mut places, mut hash) = (HashMap::new(), Sha256::new());
        let (mut namespaces, mut taken) = (BTreeMap::<String, String>::new(), HashSet::new());
        for (place, definition) in catalog.definitions().enumerate() {
            let server = definition.tool.namespace.clone().unwrap_or_default();
            let namespace = namespaces.entry(server).or_insert_with_key(|server| {
                let is_free = |name: &str| !is_reserved_namespace(name) && taken.insert(name.to_owned());
                name_for_codex(server, NAMESPACE_CHARACTERS, is_free)
            });
            let is_free = |name: &str| !places.contains_key(&(namespace.clone(), name.to_owned()));
            let name = name_for_codex(&definition.tool.name, NAME_CHARACTERS, is_free);
            let schema = definition.schemas.as_ref().map_or("", |schemas| &schemas.input);
            hash.update(digest(&[namespace, &name, &definition.listing.description, schema]));
            places.insert((namespace.clone(), name), place);
        }
        let fingerprint = if places.is_empty() { String::new() } else { hex::encode(hash.finalize()) };
        let mark = HostedMark { fingerprint, namespaces: namespaces.values().cloned().collect() };
        Self { catalog, places, namespaces, mark }
    }

    /// The namespaces whose tools give MCP results, and not plain values.
    pub fn mcp_namespaces(&self) -> BTreeSet<&str> {
        let of_mcp = self.places.iter().filter(|(_, place)| self.catalog.gives_mcp_results(**place));
        of_mcp.map(|((namespace, _), _)| &**namespace).collect()
    }

    pub fn place(&self, name: &ToolName) -> Option<usize> {
        self.places.get(name).copied()
    }

    pub fn namespace_of(&self, server: &str) -> Option<&str> {
        self.namespaces.get(server).map(String::as_str)
    }

    pub fn tool(&self, name: &ToolName) -> Option<Arc<Tool>> {
        self.catalog.get(*self.places.get(name)?)
    }

    pub fn schemas(&self, name: &ToolName) -> Option<Arc<Schemas>> {
        self.define(*self.places.get(name)?).map(|(_, schemas)| schemas)
    }

    fn define(&self, place: usize) -> Option<(String, Arc<Schemas>)> {
        let Answer::Defined { description, schemas, .. } = self.catalog.define(place)? else { return None };
        Some((description, schemas?))
    }

    /// Codex's `dynamicTools`, and the charge for their memory.
    pub fn declare(&self, host: &Host, caller: &Caller) -> Result<(Vec<Value>, Charge), Refusal> {
        heavy::run(self.catalog.bytes(), || {
            let (mut defined, mut bytes, mut tree_bytes) = (Vec::new(), 0, 0);
            for (name, &place) in BTreeMap::from_iter(&self.places) {
                let Some((description, schemas)) = self.define(place) else { continue };
                bytes += description.len() + schemas.input.len();
                if bytes > DECLARATION_BYTES {
                    let limit = Limit::McpToolList(DECLARATION_BYTES);
                    return Err(Refusal::TooLarge { field: "settings.mcp_servers".into(), limit });
                }
                tree_bytes += json::tree_bytes(&schemas.input);
                defined.push((name, description, schemas));
            }
            let charge = host.reserve_for_schemas(caller, tree_bytes)?;
            let namespaces = defined.chunk_by(|(one, ..), (other, ..)| one.0 == other.0).filter_map(|tools| {
                let ((namespace, _), ..) = tools.first()?;
                let tools = tools.iter().map(|((_, name), text, schemas)| self.declare_one(name, text, schemas));
                let (description, tools) = (self.describe(namespace), Value::from_iter(tools));
                Some(json!({ "type": "namespace", "name": namespace, "description": description, "tools": tools }))
            });
            Ok((namespaces.collect(), charge))
        })
    }

    fn declare_one(&self, name: &str, description: &str, schemas: &Schemas) -> Value {
        let mut schema = serde_json::from_str(&schemas.input)
            .ok()
            .filter(|schema: &Value| schema.is_object() && schema["type"] != "null");
        schema.iter_mut().for_each(super::loose_schema::loosen);
        json!({
            "type": "function",
            "name": name,
            "description": description,
            "inputSchema": schema.unwrap_or_else(|| json!({ "type": "object" })),
            "deferLoading": self.defers(),
        })
    }

    fn describe(&self, namespace: &str) -> String {
        let hint = if self.defers() { " Look them up in ALL_TOOLS, or with a tool search." } else { "" };
        format!("The tools of {namespace}.{hint}")
    }

    fn defers(&self) -> bool {
        self.places.len() > SHOWN_TOOLS
    }
}

/// The name as scripts spell it, if Codex accepts that. Otherwise it gets an ending that depends on the listed name.
fn name_for_codex(listed: &str, longest: usize, mut is_free: impl FnMut(&str) -> bool) -> String {
    let plain: String = identifier(listed).map(|c| if c == '$' { '_' } else { c }).collect();
    let plain = if is_like_mcp(&plain) { format!("_{plain}") } else { plain };
    if (1..=longest).contains(&plain.len()) && is_free(&plain) {
        return plain;
    }
    let ending = hex::encode(&Sha256::digest(listed)[..4]);
    format!("{}_{ending}", &plain[..plain.len().min(longest - ending.len() - 1)])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_listed_name_becomes_one_that_codex_accepts() {
        let name = |listed| name_for_codex(listed, 16, |name| !is_reserved_namespace(name));
        assert_eq!(["issues/create", "mcp", "a$b"].map(name), ["issues_create", "_mcp", "a_b"]);
        let [reserved, long, longer] = ["browser", "a-name-that-is-too-long", "a-name-that-is-too-long-2"].map(name);
        assert!(reserved.starts_with("browser_") && long.len() == 16 && long != longer, "{reserved} {long} {longer}");
    }
}
