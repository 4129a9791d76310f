//! A call to an API or an MCP server is sent once, and what the script is told of it is true.

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::{
    mcp::{listing, open},
    support::{
        Files, Server, assert_has, eventually,
        mcp::FakeMcp,
        said,
        web::{FakeWeb, api_entry, json_response, response},
    },
};

/// Gives the deliveries of these calls, and counts each.
fn tally(count: usize, call: &str) -> String {
    format!(
        "const ended = await Promise.all(Array.from({{ length: {count} }}, (_, n) => {call}.then(() => 'done', e => e.delivery)));
         const counts = {{}}; for (const word of ended) counts[word] = (counts[word] ?? 0) + 1; counts"
    )
}

#[tokio::test]
async fn a_write_that_is_answered_by_303_has_succeeded_whatever_follows() {
    let api = FakeWeb::start(|seen| match seen.route() {
        "POST /token" => json_response(200, json!({ "access_token": uuid::Uuid::new_v4() })),
        "POST /pay" => response(seen.field("status").parse().unwrap(), &[("location", &seen.field("to"))], ""),
        route => json_response(route.trim_start_matches("GET /").parse().unwrap(), "7"),
    });
    let (api, files) = (api.await, Files::new());
    let parameters = json!([{ "name": "status", "in": "query" }, { "name": "to", "in": "query" }]);
    let mut entry = api_entry(&files, &api, json!({ "paths": { "/pay": { "post": { "parameters": parameters } } } }));
    let token_url = format!("{}/token", api.origin);
    entry["oauth"] =
        json!({ "grant": "client_credentials", "client_id": "c", "client_secret": "s", "token_url": token_url });
    let server = Server::start(&["--mcp-config", &listing(&files, &json!({ "a": entry }))]).await;
    let session = open(&server.client().await).await;
    let unread = "[303,null]\n[Note: A call to tools.a__post_pay has succeeded";
    for (status, to, expected) in [
        (303, "/200", "[200,7]"),
        (303, "/401", unread),
        (303, "/404", unread),
        (303, "/504", unread),
        (303, "http://127.0.0.1:1/", unread),
        (302, "/200", "unknown"),
        (301, "/200", "failed"),
    ] {
        let before = api.count("POST /pay");
        let source = format!(
            "await tools.a__post_pay({{ status: {status}, to: '{to}' }}, {{ response: true }}).then(r => [r.status, r.body], e => e.delivery)"
        );
        let told = said(&session, &source).await;
        assert!(told.starts_with(expected), "{status} {to}: {told}");
        assert_eq!(api.count("POST /pay"), before + 1);
    }
}

#[tokio::test]
async fn time_in_the_hosts_queue_is_not_the_servers_silence() {
    let silent = FakeWeb::start_async(async |seen| {
        let request: Value = serde_json::from_str(&seen.body).unwrap_or_default();
        if seen.route() == "POST /pay" || request["method"] == "tools/call" {
            std::future::pending::<()>().await;
        }
        json_response(200, json!({ "id": request["id"], "result": { "tools": [{ "name": "pay" }] } }))
    });
    let (silent, files) = (silent.await, Files::new());
    let api = api_entry(&files, &silent, json!({ "paths": { "/pay": { "post": {} } } }));
    let servers = listing(&files, &json!({ "a": api, "m": { "url": silent.origin } }));
    let server = Server::start(&["--mcp-config", &servers, "--mcp-call-timeout=2s"]).await;
    let session = open(&server.client().await).await;
    let (to_api, to_mcp) = (tally(20, "tools.a__post_pay()"), tally(70, "tools.m__pay()"));
    let told = tokio::join!(said(&session, &to_api), said(&session, &to_mcp));
    assert_eq!(<[String; 2]>::from(told), [r#"{"unknown":20}"#, r#"{"unknown":70}"#]);
    let calls = silent.seen.lock().iter().filter(|seen| seen.body.contains("tools/call")).count();
    assert_eq!((silent.count("POST /pay"), calls), (20, 70));
}

#[tokio::test]
async fn no_call_is_repeated_when_its_connection_breaks() {
    let (listener, files) = (tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(), Files::new());
    let description = json!({ "openapi": "3.1.0", "paths": { "/": { "get": {}, "post": {} } } }).to_string();
    let entry = json!({ "openapi": files.write("api.json", description), "url": format!("http://{}", listener.local_addr().unwrap()) });
    let server = Server::start(&["--mcp-config", &listing(&files, &json!({ "a": entry }))]).await;
    let session = open(&server.client().await).await;
    let mut methods = String::new();
    let hanging_up = async {
        loop {
            methods
                .push(tokio::io::AsyncReadExt::read_u8(&mut listener.accept().await.unwrap().0).await.unwrap().into());
        }
    };
    tokio::select! {
        told = said(&session, "for (const call of [tools.a__get, tools.a__post]) await call().catch(e => text(e.delivery))") => {
            assert_eq!(told, "unknown\nunknown");
        }
        _ = hanging_up => {}
    }
    assert_eq!(methods, "GP");
}

/// An entry whose server writes the id of one of its processes to a file.
fn with_pid_file(fake: &FakeMcp, files: &Files, bridge: impl Fn(&str) -> String) -> String {
    let mut entry = fake.stdio();
    entry["args"][1] = bridge(entry["args"][1].as_str().unwrap()).into();
    entry["env"]["PID_FILE"] = files.path("pid").into();
    listing(files, &json!({ "fake": entry }))
}

fn signal(files: &Files, signal: Signal) {
    let pid = std::fs::read_to_string(files.path("pid")).unwrap().trim().parse().unwrap();
    kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
}

#[tokio::test]
async fn a_call_that_waits_for_a_stalled_server_is_never_sent_after_its_report() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    let servers = with_pid_file(&fake, &files, |bridge| bridge.replace("& exec", "& echo $! >$PID_FILE; exec"));
    let server = Server::start(&["--mcp-config", &servers, "--mcp-call-timeout=2s"]).await;
    let session = open(&server.client().await).await;
    signal(&files, Signal::STOP);
    let counts: Value =
        serde_json::from_str(&said(&session, &tally(40, "tools.fake__echo({ n, pad: 'x'.repeat(30000) })")).await)
            .unwrap();
    signal(&files, Signal::CONT);
    eventually(async || said(&session, "(await tools.fake__whoami()).data.connection").await == "1").await;
    let sent = fake.count("\"pad\"");
    assert_eq!(counts, json!({ "unknown": sent, "not_sent": 40 - sent }));
    assert_eq!(fake.received("notifications/cancelled", sent).await.len(), sent);
}

#[tokio::test]
async fn a_servers_death_is_noticed_though_a_helper_has_its_pipes() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    let servers = with_pid_file(&fake, &files, |bridge| format!("echo $$ >$PID_FILE; sleep 600 <&0 & {bridge}"));
    let server = Server::start(&["--mcp-config", &servers, "--mcp-call-timeout=1h"]).await;
    let session = open(&server.client().await).await;
    let killing = async {
        fake.received("\"hang\"", 1).await;
        signal(&files, Signal::KILL);
    };
    let source = tally(1, "tools.fake__hang()");
    assert_eq!(tokio::join!(said(&session, &source), killing).0, r#"{"unknown":1}"#);
    assert_has(said(&session, "(await tools.fake__whoami()).data.connection").await, "2\n[Note: ");
}

#[tokio::test]
async fn a_server_outlives_the_launcher_that_put_it_in_the_background() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    let servers = with_pid_file(&fake, &files, |bridge| format!("(sleep 0.5; {bridge}) <&0 &"));
    let server = Server::start(&["--mcp-config", &servers]).await;
    let session = open(&server.client().await).await;
    assert_eq!(said(&session, "(await tools.fake__whoami()).data.connection").await, "1");
}

#[tokio::test]
async fn a_reply_that_cannot_be_read_fails_every_open_call_at_once() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    fake.script(|request| Some(request["params"]["arguments"]["line"].as_str()?.into()));
    let servers = listing(&files, &json!({ "fake": fake.stdio() }));
    let server = Server::start(&["--mcp-config", &servers, "--mcp-call-timeout=1h"]).await;
    let session = open(&server.client().await).await;
    for line in [
        r#"{"jsonrpc":"2.0","id":1,"result":{"content":[{"#,
        r#"{"jsonrpc":"2.0","id":null,"error":{"code":-32700,"message":"no"}}"#,
    ] {
        let call = format!("(n < 2 ? tools.fake__hang() : tools.fake__hang({}))", json!({ "line": line }));
        // The lines of one script's calls are written in any order.
        let call = format!("new Promise(resolve => setTimeout(resolve, n < 2 ? 0 : 200)).then(() => {call})");
        assert_eq!(said(&session, &tally(3, &call)).await, r#"{"unknown":3}"#);
    }
    for line in ["{'jsonrpc': '2.0', 'id': 1}", "{ level: 'info' }", r#"{"level":"info"} started"#, "[1, 2", "ready"] {
        let source = format!(
            "const stop = new AbortController(), open = tools.fake__hang({}, stop).catch(error => error.name);
             await tools.fake__echo(); await tools.fake__echo(); stop.abort(); await open",
            json!({ "line": line })
        );
        assert_eq!(said(&session, &source).await, "AbortError", "{line}");
    }
}
