//! `DescribeTools`.

use std::collections::HashSet;

use cellhost_catalog::{Definition, Route, exec_input_schema};

use super::decode;
use crate::{
    admission::{Caller, Refusal},
    calls::Gate,
    grpc::v1,
    host::Host,
    plumbing::heavy,
    upstreams::{Credentials, SessionCatalog},
};

pub async fn describe(
    host: &Host,
    caller: Caller,
    request: v1::DescribeToolsRequest,
) -> Result<v1::DescribeToolsResponse, Refusal> {
    host.admit_work(&caller)?;
    let (rules, own) = (decode::rules(request.edition)?, decode::catalog(request.tools, &caller)?);
    let mut toolbox = host.toolbox(&caller, &Credentials::new(request.credentials)?, &request.mcp_servers)?;
    let (mut unlisted, mut unavailable_mcp_servers) = (Vec::new(), Vec::new());
    if let Some(toolbox) = &mut toolbox {
        if request.credentials_come_later {
            unlisted = toolbox.take_unlisted();
        }
        unavailable_mcp_servers = Box::pin(toolbox.connect()).await?;
    }
    let catalog = SessionCatalog::new(own, toolbox.as_ref()).catalog(&caller)?;

    let named: HashSet<_> = request.asking_tools.into_iter().collect();
    let may_ask = |listed: &Definition| match listed.tool.route {
        Route::Caller => listed.marks().ask || named.contains(&listed.tool.name),
        Route::Upstream => Gate::may_ask(&host.policy, &caller, toolbox.as_ref(), listed),
    };
    let identifiers = catalog.identifiers();
    let asking = catalog.definitions().zip(identifiers.lines()).filter(|(listed, _)| may_ask(listed));
    let asking: Vec<_> = heavy::run(catalog.bytes(), || asking.map(|(_, identifier)| identifier).collect());

    let modules = host.modules.with(request.modules, &caller.memory())?;
    let remarks =
        modules.remark().filter(|_| rules.catch_slips()).into_iter().chain(remarks(&asking, &unlisted)).collect();
    let description = host.describe(&caller, catalog, rules, request.max_tokens, remarks).await?;
    Ok(v1::DescribeToolsResponse {
        tokens: description.tokens() as u64,
        description: description.text,
        declarations: description.declarations,
        declares_tools: description.declares_tools && unlisted.is_empty(),
        input_schema_json: exec_input_schema().to_string(),
        unavailable_mcp_servers,
    })
}

fn remarks(asking: &[&str], unlisted: &[String]) -> Vec<String> {
    let mut remarks = Vec::new();
    if !asking.is_empty() {
        let names = asking.join(", ");
        remarks.push(format!("These tools may wait for the user's approval, and throw if it is declined: {names}."));
    }
    if !unlisted.is_empty() {
        let names = unlisted.join(", ");
        remarks.push(format!("These servers have further tools, which searchTools() finds: {names}."));
    }
    remarks
}
