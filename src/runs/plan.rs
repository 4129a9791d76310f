//! What a run was asked to do.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use cellhost_catalog::{Catalog, Definition, Route};
use cellhost_frames::ScriptRules;

use crate::{
    admission::{AskedLimits, DeclaredTool, Refusal, SessionLimits, catalogs},
    session::SessionOptions,
};

/// A plan that is read from a continuation is as untrusted as a request, and gets the same checks.
#[derive(Default)]
pub struct Plan {
    pub source: String,
    pub rules: ScriptRules,
    pub tools: Vec<DeclaredTool>,
    /// The tools of the run's MCP servers, as they were listed when it began.
    pub upstream_tools: Vec<DeclaredTool>,
    pub store: BTreeMap<String, String>,
    pub modules: BTreeMap<String, String>,
    pub limits: AskedLimits,
    pub max_output_tokens: Option<u64>,
    pub skip_input_validation: bool,
    pub can_approve: bool,
    /// Empty unless the run is in a named session.
    pub session_id: String,
}

impl Plan {
    pub fn options(&self, limits: SessionLimits) -> SessionOptions {
        let defaults = SessionOptions::under(self.rules, limits);
        let checks_inputs = defaults.checks_inputs && !self.skip_input_validation;
        SessionOptions { checks_inputs, can_approve: self.can_approve, ..defaults }
    }

    /// The servers whose tools the run has.
    pub fn servers(&self) -> BTreeSet<&str> {
        self.upstream_tools.iter().map(|tool| &*tool.namespace).collect()
    }

    /// About the size of its text.
    pub fn bytes(&self) -> usize {
        let tool =
            |tool: &DeclaredTool| tool.description.len() + tool.input_schema_json.len() + tool.output_schema_json.len();
        let store = self.store.iter().chain(&self.modules).map(|(key, value)| key.len() + value.len());
        self.source.len() + self.tools.iter().chain(&self.upstream_tools).map(tool).chain(store).sum::<usize>()
    }
}

/// A tool in a continuation grants nothing: the dispatcher checks each call against the caller's rights.
///
/// An operation of an API is stored by name alone, and gets the rest from `offered`.
pub fn catalog(
    tools: Vec<DeclaredTool>,
    upstream_tools: Vec<DeclaredTool>,
    offered: &[Arc<[Definition]>],
) -> Result<Catalog, Refusal> {
    let routed = |tools: Vec<_>, route| tools.into_iter().map(move |tool| (tool, route));
    let all = routed(tools, Route::Caller).chain(routed(upstream_tools, Route::Upstream)).collect();
    let mut definitions = catalogs::convert("tools", all, |(tool, route): (DeclaredTool, _)| tool.define(route))?;
    let present: HashMap<_, _> = offered
        .iter()
        .flat_map(|list| list.iter())
        .filter(|listed| listed.pooled.is_some())
        .map(|listed| ((&listed.tool.namespace, &listed.tool.name), listed))
        .collect();
    for stored in definitions.iter_mut().filter(|stored| stored.tool.route == Route::Upstream) {
        if let Some(listed) =
            present.get(&(&stored.tool.namespace, &stored.tool.name)).map(|listed| Definition::clone(listed))
        {
            *stored = Definition { script_name: std::mem::take(&mut stored.script_name), ..listed };
        }
    }
    catalogs::without_collisions(Catalog::new(definitions))
}
