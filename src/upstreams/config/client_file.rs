//! Finds the servers in the config file of an MCP client.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use serde_json::{Value, json};

use super::{entry::Entry, fields::scalar, guard::FileLists};
use crate::plumbing::text_file;

/// Where the clients keep their servers.
const LISTS: [&str; 5] = ["/mcpServers", "/servers", "/mcp/servers", "/mcp.servers", "/mcp_servers"];
const DISABLED_SERVERS: [&str; 4] =
    ["/mcp/excluded", "/excludeMCPServers", "/disabledMcpServers", "/disabledMcpjsonServers"];
const ALLOWED_SERVERS: [&str; 2] = ["/mcp/allowed", "/allowMCPServers"];
const DISABLED_TOOLS: [&str; 3] = ["/excludeTools", "/tools/exclude", "/permissions/deny"];
const ASKED_TOOLS: [&str; 1] = ["/permissions/ask"];
const APPROVED_TOOLS: [&str; 2] = ["/permissions/allow", "/tools/allowed"];

struct ClientFile {
    entries: Vec<Entry>,
    disabled_servers: Vec<String>,
    /// An empty list allows all.
    allowed_servers: Vec<String>,
    tools: FileLists,
}

/// Adds the files' servers to `entries`. What one file turns off is off in all, since a client such as Claude Code keeps
/// its servers in one file and its permissions in another.
pub fn read_client_files(paths: &[PathBuf], entries: &mut Vec<Entry>) -> anyhow::Result<()> {
    let mut files = paths.iter().map(|path| read_client_file(path)).collect::<anyhow::Result<Vec<_>>>()?;
    let has_servers: Vec<_> = files.iter().map(|file| !file.entries.is_empty()).collect();
    files.iter_mut().for_each(|file| entries.append(&mut file.entries));
    for ((path, file), has_servers) in paths.iter().zip(&files).zip(has_servers) {
        for entry in &mut *entries {
            // A guard that does not name this server is meant for the file's own servers, if it has any.
            let is_meant = entry.file == *path || !has_servers;
            let is_allowed = file.allowed_servers.is_empty() || file.allowed_servers.contains(&entry.name);
            if file.disabled_servers.contains(&entry.name) || (is_meant && !is_allowed) {
                entry.value = json!({ "disabled": true });
            }
            let of_server = |tools: &[String], takes_bare_names: bool| -> Vec<String> {
                let own = tools.iter().filter_map(|tool| {
                    let named = without_server(tool, &entry.name);
                    named.or(takes_bare_names.then_some(tool))
                });
                own.map(String::from).collect()
            };
            entry.lists.denied.extend(of_server(&file.tools.denied, is_meant));
            entry.lists.asked.extend(of_server(&file.tools.asked, is_meant));
            entry
                .lists
                .expected
                .extend([&file.tools.denied, &file.tools.asked].map(|tools| of_server(tools, false)).concat());
            // A bare name, such as `Write`, approves one of the client's own tools, and not a server's namesake.
            entry.lists.approved.extend(of_server(&file.tools.approved, false));
        }
        // It may be meant for a server that only the client has, so this is no error.
        for tool in file.tools.denied.iter().chain(&file.tools.asked).filter(|tool| tool.starts_with("mcp__")) {
            if entries.iter().all(|entry| without_server(tool, &entry.name).is_none()) {
                tracing::warn!("{}: {tool:?} has no effect: no such server is listed", path.display());
            }
        }
    }
    Ok(())
}

/// Reads JSON with comments or, if the file's name says so, Codex's TOML.
fn read_client_file(file: &Path) -> anyhow::Result<ClientFile> {
    let text = text_file::read(file)?;
    let root: Value = match file.extension().is_some_and(|extension| extension == "toml") {
        // The parser's own message would quote the line, which may hold a key.
        true => toml::from_str(&text).map_err(|error| {
            let line =
                1 + text.bytes().take(error.span().unwrap_or_default().start).filter(|&byte| byte == b'\n').count();
            anyhow::anyhow!("reading {} as TOML: line {line}: {}", file.display(), error.message())
        })?,
        false => jsonc_parser::parse_to_serde_value(&text, &Default::default())
            .with_context(|| format!("reading {} as JSON", file.display()))?,
    };
    // Claude Code also keeps servers for each project, which come before those for all projects.
    let project = std::env::current_dir().ok().and_then(|folder| root["projects"].get(folder.to_str()?));
    let scopes: Vec<_> = [&root].into_iter().chain(project).collect();
    let found = |pointers: &[&str]| -> Vec<&Value> {
        scopes.iter().flat_map(|scope| pointers.iter().filter_map(|pointer| scope.pointer(pointer))).collect()
    };
    let names = |pointers: &[&str]| -> Vec<String> {
        found(pointers).into_iter().filter_map(Value::as_array).flatten().filter_map(scalar).collect()
    };

    let lists: Vec<_> = found(&LISTS).into_iter().filter_map(Value::as_object).collect();
    let (disabled_servers, allowed_servers) = (names(&DISABLED_SERVERS), names(&ALLOWED_SERVERS));
    let tools = FileLists {
        denied: names(&DISABLED_TOOLS),
        asked: names(&ASKED_TOOLS),
        approved: names(&APPROVED_TOOLS),
        expected: Vec::new(),
    };
    let guards =
        [&DISABLED_SERVERS[..], &ALLOWED_SERVERS, &DISABLED_TOOLS, &APPROVED_TOOLS, &["/permissions"]].concat();
    ensure!(
        !(lists.is_empty() && found(&guards).is_empty()),
        "{} lists no servers under \"mcpServers\", \"servers\" or \"mcp_servers\"",
        file.display()
    );
    let servers: serde_json::Map<_, _> =
        lists.into_iter().flatten().map(|(name, entry)| (name.clone(), entry.clone())).collect();
    let defaults = root["inputs"].as_array().or(root["mcp"]["inputs"].as_array()).into_iter().flatten();
    let inputs: HashMap<_, _> =
        defaults.filter_map(|input| scalar(&input["id"]).zip(scalar(&input["default"]))).collect();

    let entries = servers.into_iter().map(|(name, value)| Entry {
        name,
        value,
        file: file.into(),
        lines: HashMap::new(),
        is_strict: false,
        inputs: inputs.clone(),
        lists: FileLists::default(),
    });
    Ok(ClientFile { entries: entries.collect(), disabled_servers, allowed_servers, tools })
}

/// Clients put the server's name before a tool's in several ways.
fn without_server<'a>(tool: &'a str, server: &str) -> Option<&'a str> {
    let plain_name = server.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
    [server, &plain_name].into_iter().find_map(|server| {
        let prefixes = [format!("mcp__{server}__"), format!("mcp_{server}_"), format!("{server}__")];
        let whole = (tool == format!("mcp__{server}") || tool == "mcp__*").then_some("*");
        whole.or_else(|| prefixes.iter().find_map(|prefix| tool.strip_prefix(prefix)))
    })
}
