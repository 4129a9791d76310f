//! An operator's mistake is named.

use cellhost::client::Client;
use rustix::process::Signal;
use serde_json::json;

use crate::support::{
    Files, Server, assert_has, cellhost, certificates::Authority, codex::Codex, eventually, fake::Fake, finish,
    try_cell, turns::prompt,
};

#[tokio::test]
async fn the_doctor_loads_what_a_server_loads() {
    let (files, authority) = (Files::new(), Authority::new());
    let (certificate, _) = authority.certify_server(&files);
    let other_key = files.write("other.pem", authority.certify("other").1);
    let (expired, its_key) = authority.certify_until("server", 2020);
    let (expired, its_key) = (files.write("old.pem", expired), files.write("old-key.pem", its_key));
    let mistakes: [(&[&str], _); 6] = [
        (&["--token-file", &files.write("empty", "# nobody")], "holds no token"),
        (&["--token-file", &files.path("absent")], "absent"),
        (&["--admin-token-file", &files.write("two", "a\nb")], "one line"),
        (&["--tls-cert", &certificate, "--tls-key", &other_key], "does not belong to the certificate"),
        (&["--tls-cert", &expired, "--tls-key", &its_key], "expired on"),
        (&["--listen=grpc://0.0.0.0:0"], "--allow-unauthenticated"),
    ];
    for (flags, words) in mistakes {
        let (status, report, _) = finish(cellhost().arg("doctor").args(flags), "").await;
        assert_eq!(status, 1, "{report}");
        assert_has(report, words);
    }
}

#[tokio::test]
async fn the_doctor_says_when_codexs_sandbox_cannot_start() {
    let (mut fake, mut doctor) = (Fake::start().await, cellhost());
    fake.books.lock().taken_over.insert("command/exec");
    fake.as_codex_of(doctor.args(["doctor", "--allow-tool=shell"]));
    let ((status, report, _), ()) = tokio::join!(finish(&mut doctor, ""), async {
        let trial = fake.expect("command/exec").await;
        fake.reply(&trial, json!({ "exitCode": 1, "stderr": "bwrap: No permissions to create a new namespace" }));
    });
    assert_eq!(status, 1);
    assert_has(&report, "No permissions to create a new namespace");
    assert_has(&report, "seccomp profile");
}

#[tokio::test]
async fn settings_without_effect_are_warned_of_and_the_host_still_starts() {
    let files = Files::new();
    files.write("tokens", "red red-secret\rblue blue-secret\r");
    let config = files.write("a.toml", "token_file = 'tokens'\n[callers.rde]\nmax_memory = 48");
    let mut command = cellhost();
    command
        .env("CELLHOST_MAX_CELS", "1")
        .env("CELLHOST_PORT", "tcp://10.0.0.1:50051")
        .env("CELLHOST_SERVICE_HOST", "h");
    let (server, mut log) = Server::spawn_logged(&mut command, &["--config", &config]).await;
    assert_has(log.find("CELLHOST_MAX_CELS").await, "the nearest setting is CELLHOST_MAX_CELLS");
    assert_has(log.find("[callers.rde]").await, "the nearest is red");
    log.find("carriage returns").await;
    log.find("too small for a cell").await;
    assert_eq!(try_cell(&server.client_with("blue-secret").await, "text(1)").await.unwrap(), "1");
    server.stop().await;
    let whole = format!("{:?}", log.whole().await);
    assert!(!whole.contains("CELLHOST_PORT") && !whole.contains("CELLHOST_SERVICE_HOST"));
}

#[tokio::test]
async fn a_misspelt_level_does_not_silence_the_log() {
    for level in ["warning", "verbose"] {
        let (_, _, log) = finish(cellhost().env("CELLHOST_TYPO", "1").args(["doctor", "--log", level]), "").await;
        assert_has(&log, "is not a level");
        assert_has(&log, "CELLHOST_TYPO");
    }
}

#[tokio::test]
async fn a_refused_client_certificate_is_logged() {
    let (files, authority) = (Files::new(), Authority::new());
    let ((certificate, key), ca) = (authority.certify_server(&files), files.write("ca.pem", authority.pem()));
    let (server, mut log) =
        Server::start_logged(&["--tls-cert", &certificate, "--tls-key", &key, "--tls-client-ca", &ca]).await;
    let (expired, key) = authority.certify_until("red", 2020);
    let client = Client::builder(&server.url).ca_certificate(authority.pem()).identity(expired, key);
    assert!(async { try_cell(&client.connect().await?, "").await }.await.is_err());
    let entry = log.find("refused a client certificate").await;
    assert_eq!(entry["level"], "WARN");
    assert_has(entry, "expired");
}

#[tokio::test]
async fn sighup_reloads_credentials() {
    let files = Files::new();
    let (server, mut log) = Server::start_logged(&["--token-file", &files.write("tokens", "red old")]).await;
    files.write("tokens", "red new");
    server.signal(server.pid, Signal::HUP);
    log.find("SIGHUP").await;
    let client = server.client_with("new").await;
    eventually(async || try_cell(&client, "").await.is_ok()).await;
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn what_keeps_codex_from_running_turns_is_named() {
    let codex = Codex::set_up().await;
    let flags = ["--codex", codex.program.to_str().unwrap()];
    let doctor = async |home: &std::path::Path| {
        let (status, report, _) = finish(
            codex.isolate(&mut cellhost()).env("CODEX_HOME", home).arg("doctor").args(flags).arg("--allow-tool=shell"),
            "",
        )
        .await;
        format!("status {status}\n{report}")
    };
    let home = codex.home.path();
    assert_has(doctor(home).await, "status 0");
    assert_has(doctor(&home.join("absent")).await, "CODEX_HOME");

    codex.edit_config(|config| config.replace("name = 'mock',", "name = 'mock', env_key = 'MOCK_KEY',"));
    let report = doctor(home).await;
    assert!(report.starts_with("status 1") && report.contains("MOCK_KEY"), "{report}");
    let (host, mut log) = Server::spawn_logged(codex.isolate(&mut cellhost()), &flags).await;
    assert_eq!(host.run_turn(prompt("", "hi")).await.unwrap().ending().await, "FAILED UNAUTHORIZED");
    assert_has(log.find("a turn failed").await, "MOCK_KEY");
    host.stop().await;

    codex.edit_config(|config| format!("{config}\nmodel = ["));
    let report = doctor(home).await;
    assert!(report.starts_with("status 1") && report.contains("config"), "{report}");
}

#[tokio::test]
async fn the_doctor_fails_for_a_guard_that_matches_no_tool() {
    let (fake, files) = (crate::support::mcp::FakeMcp::start().await, Files::new());
    for (key, names, flag, complaint) in [
        ("disabledTools", ["echo"], "--deny=fake/echo", None),
        ("alwaysAllow", ["gone"], "--allow=fake/gone", None),
        ("disabledTools", ["ECHO"], "--ask=writes", Some("names the tool \"ECHO\"")),
        ("includeTools", ["eco"], "--ask=writes", Some("names the tool \"eco\"")),
        ("disabledTools", ["echo"], "--deny=fake/DIE", Some("guards nothing")),
        ("disabledTools", ["echo"], "--ask=fak/*", Some("guards nothing")),
    ] {
        let mut entry = fake.stdio();
        entry[key] = json!(names);
        let servers = crate::mcp::listing(&files, &json!({ "fake": entry }));
        let (status, report, _) = finish(cellhost().args(["doctor", flag, "--mcp-config", &servers]), "").await;
        assert_eq!(status, i32::from(complaint.is_some()), "{report}");
        assert_has(report, complaint.unwrap_or("fake/whoami: allow"));
    }
}

#[tokio::test]
async fn the_doctor_fails_for_a_permission_or_a_condition_that_names_what_no_tool_has() {
    let files = Files::new();
    let body = json!({ "content": { "application/json": { "schema": { "$ref": "#/$defs/Payment" } } } });
    let description = json!({
        "openapi": "3.1.0", "paths": { "/pay": { "post": { "requestBody": body } } },
        "$defs": { "Payment": { "properties": { "amount": {} } } },
    });
    let entry = json!({ "openapi": files.write("api.json", description.to_string()), "url": "http://127.0.0.1:1" });
    let servers = crate::mcp::listing(&files, &json!({ "a": entry }));
    for (when, denied, complaint) in [
        ("input.body.amount.cents > 1 && tool == 'a/post_pay' && 'force' in input", "Bash", None),
        ("has(input.body.amout)", "mcp__other__x", Some("declares input.body.amout")),
        ("has(input.amount)", "Bash", Some("declares input.amount")),
        ("tool == 'a__post_pay'", "Bash", Some("tool is never")),
        ("true", "mcp__a__post_py", Some("names the tool \"post_py\"")),
    ] {
        let config = files.write("c.toml", format!("[[rules]]\ntools = 'a/*'\nwhen = \"{when}\"\nthen = 'deny'"));
        let permissions = files.write("settings.json", json!({ "permissions": { "deny": [denied] } }).to_string());
        let flags = ["doctor", "--config", &config, "--mcp-config", &servers, "--mcp-config", &permissions];
        let (status, report, _) = finish(cellhost().args(flags), "").await;
        assert_eq!(status, i32::from(complaint.is_some()), "{report}");
        assert_has(report, complaint.unwrap_or("a: 1 tools"));
    }
}
