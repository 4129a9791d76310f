//! The config files of MCP clients, as they are saved.

use std::fs;

use serde_json::{Value, json};

use crate::{
    mcp::open,
    support::{Files, Server, assert_has, cellhost, mcp::FakeMcp, said},
};

/// The tools that a host offers, and its log. Each file is tried as Windows saves it too.
async fn try_file(files: &Files, name: &str, text: &str) -> (String, String) {
    let mut results = Vec::new();
    fs::create_dir_all(std::path::Path::new(&files.path(name)).parent().unwrap()).unwrap();
    for text in [text.to_owned(), format!("\u{FEFF}\n{text}\n\n").replace('\n', "\r\n")] {
        let mut command = cellhost();
        command.envs([("WORD", "sesame"), ("API_KEY", "typed"), ("HOME", "/home/ann")]);
        let (server, log) = Server::spawn_logged(&mut command, &["--mcp-config", &files.write(name, text)]).await;
        let tools = said(&open(&server.client().await).await, "text(ALL_TOOLS.map(tool => tool.name).join())").await;
        server.stop().await;
        results.push((
            tools,
            log.whole().await.iter().filter_map(|entry| entry["message"].as_str()).collect::<Vec<_>>().join("\n"),
        ));
    }
    assert_eq!(results[0].0, results[1].0);
    results.remove(1)
}

fn with(mut entry: Value, more: Value) -> Value {
    more.as_object().unwrap().iter().for_each(|(key, value)| entry[key] = value.clone());
    entry
}

#[tokio::test]
async fn every_clients_guard_is_obeyed_and_one_that_cannot_be_read_leaves_its_server_out() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    let (others, only) = (json!(["whoami", "grow", "hang", "die"]), json!(["echo"]));
    let guards = [
        ("disabledTools", &others),
        ("disabled_tools", &others),
        ("excludeTools", &others),
        ("includeTools", &only),
        ("enabled_tools", &only),
        ("tools", &only),
        ("excludeTools", &json!(7)),
    ];
    let servers: serde_json::Map<_, _> = guards
        .iter()
        .enumerate()
        .map(|(n, (key, list))| (format!("s{n}"), with(fake.http(), json!({ *key: list }))))
        .collect();
    let text =
        json!({ "mcpServers": servers, "mcp": { "excluded": ["s0"] }, "permissions": { "deny": ["mcp__s1__echo"] } });
    let (tools, log) = try_file(&files, "settings.json", &format!("{text:#}")).await;
    assert_eq!(tools, "s2__echo,s3__echo,s4__echo,s5__echo");
    assert_has(log, r#""s6" is left out: "excludeTools" must be a list"#);
}

#[tokio::test]
async fn a_guard_in_one_file_covers_the_servers_of_another() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    let entry = with(fake.http(), json!({ "includeTools": ["echo", "die", "hang"] }));
    let servers =
        files.write("servers.json", json!({ "mcpServers": { "a.1": entry, "b": entry, "c": entry } }).to_string());
    let guards = json!({ "permissions": { "deny": ["mcp__a_1__die", "hang"] }, "excludeMCPServers": ["b"], "allowMCPServers": ["a.1", "b"] });
    let guards = files.write("settings.json", guards.to_string());
    let server = Server::start(&["--mcp-config", &guards, "--mcp-config", &servers]).await;
    assert_eq!(
        said(&open(&server.client().await).await, "text(ALL_TOOLS.map(tool => tool.name).join())").await,
        "a_1__echo"
    );
}

#[tokio::test]
async fn a_server_starts_in_its_workspace_if_its_script_is_there() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    let mut entry = fake.stdio();
    files.write("only-here.sh", entry["args"][1].as_str().unwrap());
    entry["args"] = json!(["only-here.sh"]);
    let (tools, log) = try_file(&files, ".cursor/mcp.json", &json!({ "mcpServers": { "s": entry } }).to_string()).await;
    assert!(tools.starts_with("s__echo,"), "{tools}\n{log}");
}

#[tokio::test]
async fn an_editors_file_has_its_variables_filled_in_and_the_rest_warned_of() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    let mut entry = with(fake.stdio(), json!({ "envFile": "${workspaceFolder}/.env", "timeout": 60, "gallery": true }));
    let port: u16 = entry["env"]["PORT"].as_str().unwrap().parse().unwrap();
    entry["env"] =
        json!({ "PORT": port, "FIRST": "${env:WORD} ${userHome} ${input:api-key} ${input:other}$", "NONE": null });
    entry["args"][1] = format!("SECRET=\"$FIRST $SECOND\"; {}", entry["args"][1].as_str().unwrap()).into();
    files.write(".env", "\u{FEFF}# keys\r\nSECOND=\"from file\"\r\n");
    let text = format!("{{\n// Mine\n\"servers\": {{ \"org/tool\": {entry}, /* off */ \"bad\": 7, }},\n}}");
    let (tools, log) = try_file(&files, ".vscode/mcp.json", &text).await;
    assert!(tools.starts_with("org_tool__echo,"), "{tools}\n{log}");
    assert_eq!(fake.received("secret", 1).await[0]["secret"], "sesame /home/ann typed $ from file");
    for warning in
        ["set the variable OTHER", "60 is taken as seconds", "\"gallery\" has no effect", "\"bad\" is left out"]
    {
        assert_has(&log, warning);
    }
}

#[tokio::test]
async fn codexs_file_works_as_it_is() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    let text = format!(
        "model = 'm'\n[mcp_servers.web]\nurl = '{}'\nbearer_token_env_var = 'WORD'\ntool_timeout_sec = 1.5\nenabled_tools = ['echo', 'die', 'typo']\n[mcp_servers.web.tools.die]\nenabled = false",
        fake.url
    );
    let (tools, log) = try_file(&files, ".codex/config.toml", &text).await;
    assert_eq!(tools, "web__echo");
    assert_has(log, "names the tool \"typo\", which has no effect");
}
