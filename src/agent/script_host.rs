//! Whether Codex runs its scripts on this host, and what the model is told of their rules in either case.

use std::{collections::BTreeSet, time::Duration};

use serde_json::{Value, json};

use super::{cell_owners::CellOwners, codex::Loaded};
use crate::{
    admission::Modules,
    app_server::{Connection, RpcError},
};

/// How long an attached Codex gets to open a session here. It takes a few hundredths of a second.
const PROBE_TIME: Duration = Duration::from_secs(1);
/// Ends the description of each tool if scripts run elsewhere.
const WRAPPED: &str = "\n\nIn a script, this resolves to an MCP result and does not throw: check `isError`, and read \
    the value from `structuredContent`.";

/// No request tells where an attached Codex runs its cells. So a throw-away thread is started that opens its session
/// at once, and this host sees whether one arrives.
pub async fn probe(codex: &Connection, cell_owners: &CellOwners, mut params: Value) -> Result<bool, RpcError> {
    let mut opened = cell_owners.sessions_without_ticket.subscribe();
    params["ephemeral"] = true.into();
    params["config"]["features.code_mode"] = true.into();
    params["config"]["features.code_mode_prewarm"] = true.into();
    let Loaded { thread, .. } = codex.request("thread/start", params).await?;
    let has_arrived = tokio::time::timeout(PROBE_TIME, opened.changed()).await.is_ok();
    codex.tell(&thread.id, "thread/unsubscribe", json!({})).await.map(|()| has_arrived)
}

/// Makes the descriptions of Codex's `dynamicTools` fit the place where scripts run.
pub fn describe_results(tools: &mut [Value], runs_here: bool) {
    for tool in tools {
        if let Some(members) = tool.get_mut("tools").and_then(Value::as_array_mut) {
            describe_results(members, runs_here);
        } else if let Some(Value::String(description)) = tool.get_mut("description") {
            let own_bytes = description.strip_suffix(WRAPPED).unwrap_or(description).len();
            description.replace_range(own_bytes.., if runs_here { "" } else { WRAPPED });
        }
    }
}

pub fn rules_for_model(
    runs_here: bool,
    has_tools: bool,
    mcp_namespaces: &BTreeSet<&str>,
    modules: &Modules,
) -> Option<String> {
    let text = match (runs_here, has_tools) {
        (true, _) => {
            own_rules(mcp_namespaces) + &modules.remark().map(|remark| format!("\n- {remark}")).unwrap_or_default()
        }
        (false, true) => {
            "In an `exec` script, this conversation's own tools resolve to an MCP result and do not throw: \
            check `isError`, and read the value from `structuredContent`."
                .into()
        }
        (false, false) => return None,
    };
    Some(text)
}

fn own_rules(mcp_namespaces: &BTreeSet<&str>) -> String {
    let servers = Vec::from_iter(mcp_namespaces.iter().map(|namespace| format!("`{namespace}__*`"))).join(", ");
    let exception = match &*servers {
        "" => String::new(),
        _ => format!(" Only {servers} resolve to an MCP result, with `content`, and with its JSON in `data`."),
    };
    format!(
        "Scripts for `exec` follow these rules, in place of what its description or earlier scripts suggest:\n\
         - This conversation's own tools resolve to their plain value, with no `structuredContent` around it.{exception} \
         A call that fails or is declined throws an Error. Codex's built-in and `mcp__*` tools are as described.\n\
         - A promise that a top-level statement leaves, such as `main()`, is awaited. An unhandled rejection fails the \
         script. If it prints nothing, its last value is shown.\n\
         - A call throws if its input has an undeclared key. Whole numbers past 2^53 are exact BigInts.\n\
         - `searchTools(query)`, `describeTool(name)`, `console`, `URL`, `Buffer`, `crypto`, `CSV.parse`, \
         `CSV.stringify`, `YAML`, `DOMParser` and the module `node:zlib` exist."
    )
}
