//! Reads a server's list of tools, and keeps every tool that can be called.

use std::{collections::HashSet, time::Duration};

use cellhost_catalog::{Definition, Route, Tool, ToolKind};
use cellhost_frames::{Limit, MIB, Marks, Schemas, text::quote};
use serde_json::{Value, json};

use super::{connection::Connection, headers::can_mirror, message::Fault};
use crate::{
    admission::{MAX_ID_BYTES, MAX_TOOLS},
    plumbing::{heavy, loose_json::Members},
    upstreams::upstream::Unavailable,
};

const MOST_PAGES: usize = 10_000;
/// Over all its pages.
const LIST_BYTES: usize = 64 * MIB;

#[derive(Default)]
pub struct Listing {
    pub tools: Vec<Definition>,
    /// How long the server says that the list stays true.
    pub lifetime: Option<Duration>,
    /// What was odd, in words that hold no tool data.
    pub oddities: Vec<String>,
    server: String,
    mirrors_arguments: bool,
    names: HashSet<String>,
}

impl Listing {
    pub async fn fetch(connection: &Connection) -> Result<Self, Unavailable> {
        let mut listing = Self {
            server: connection.link.server.clone(),
            mirrors_arguments: connection.is_stateless(),
            ..Self::default()
        };
        let (mut params, mut cursors, mut bytes) = (json!({}), HashSet::new(), 0);
        // Asking a server that has declared no tools does no harm, but it may well not answer.
        let patience = (!connection.declares_tools).then_some(Duration::from_secs(2));
        for _ in 0..MOST_PAGES {
            let mut request = connection.request("tools/list", &params);
            request.patience = patience.unwrap_or(request.patience);
            let page = connection.link.request(request).await.and_then(|page| {
                bytes += page.len();
                heavy::run(page.len(), || listing.add_page(&page))
            });
            let cursor = match page {
                _ if bytes > LIST_BYTES => {
                    return Err(Unavailable::because(format!(
                        "its tools are larger than {}",
                        Limit::McpToolList(LIST_BYTES)
                    )));
                }
                _ if listing.names.len() > MAX_TOOLS => {
                    return Err(Unavailable::because(format!("its tools pass {}", Limit::ToolCount(MAX_TOOLS))));
                }
                Ok(cursor) => cursor,
                Err(_) if !connection.declares_tools && connection.is_usable() => None,
                Err(fault) if cursors.is_empty() || !connection.is_usable() => return Err(fault.into()),
                Err(fault) => {
                    listing.oddities.push(format!(
                        "only the first pages of its tools could be read: {}",
                        Unavailable::from(fault).cause
                    ));
                    None
                }
            };
            match cursor.filter(|cursor| cursors.insert(cursor.to_string())) {
                Some(cursor) => params = json!({ "cursor": cursor }),
                None => return Ok(listing),
            }
        }
        Err(Unavailable::because(format!("its list of tools passes {}", Limit::McpPages(MOST_PAGES))))
    }

    /// Returns the cursor of the next page. A page that only repeats earlier tools is the last.
    fn add_page(&mut self, page: &str) -> Result<Option<Value>, Fault> {
        let page = Members::parse(page).unwrap_or_default();
        let entries = page.list("tools").ok_or(Fault::Damaged("its list of tools is not a list"))?;
        let lifetime = page.get::<f64>("ttlMs").and_then(|millis| Duration::try_from_secs_f64(millis / 1e3).ok());
        self.lifetime = self.lifetime.into_iter().chain(lifetime).min();
        let (mut repeated, before) = (Vec::new(), self.names.len());
        for entry in entries.iter().take(MAX_TOOLS + 1) {
            let entry = Members::parse(entry.get()).unwrap_or_default();
            match entry.get::<String>("name").filter(|name| (1..=MAX_ID_BYTES).contains(&name.len())) {
                Some(name) if self.names.insert(name.clone()) => self.add_tool(name, &entry),
                Some(name) => repeated.push(name),
                None => self
                    .oddities
                    .push(format!("a tool is left out, because it has no name of 1 to {MAX_ID_BYTES} bytes")),
            }
        }
        if !repeated.is_empty() && self.names.len() == before {
            return Ok(None);
        }
        self.oddities.extend(
            repeated.iter().map(|name| format!("it lists the tool {} twice, and the first stands", quote(name))),
        );
        Ok(page.get::<Value>("nextCursor").filter(|cursor| cursor.is_string() || cursor.is_number()))
    }

    fn add_tool(&mut self, name: String, entry: &Members<'_>) {
        let schema = |key| entry.raw(key).filter(|json| json.starts_with('{'));
        let task_support = entry.object("execution").and_then(|execution| execution.get::<String>("taskSupport"));
        if task_support.as_deref() == Some("required") {
            return self
                .oddities
                .push(format!("the tool {} is left out, because it runs only as a task", quote(&name)));
        }
        if self.mirrors_arguments && !can_mirror(schema("inputSchema").unwrap_or_default()) {
            return self.oddities.push(format!("the tool {} is left out, because of its x-mcp-header", quote(&name)));
        }
        if schema("inputSchema").is_none() {
            self.oddities.push(format!("the tool {} has no input schema, so it takes any object", quote(&name)));
        }
        let hints = entry.object("annotations").unwrap_or_default();
        let hint = |key| hints.get(key) == Some(true);
        let schemas = Schemas {
            input: schema("inputSchema").unwrap_or(r#"{"type":"object"}"#).into(),
            output: schema("outputSchema").unwrap_or_default().into(),
            gives_mcp_result: true,
            marks: Marks {
                ask: false,
                read_only: hint("readOnlyHint"),
                destructive: !hint("readOnlyHint") && hints.get("destructiveHint") != Some(false),
                idempotent: hint("idempotentHint"),
            },
            ..Schemas::default()
        };
        let texts = [entry.get::<String>("description"), entry.get("title"), hints.get("title")];
        let description = texts.into_iter().flatten().find(|text| !text.is_empty()).unwrap_or_default();
        self.tools.push(Definition::new(
            Tool { name, namespace: Some(self.server.clone()), kind: ToolKind::Function, route: Route::Upstream },
            description,
            schemas,
        ));
    }
}
