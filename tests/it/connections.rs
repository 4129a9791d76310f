//! How callers share the host's connections, an API's calls in flight, and memory for answers.

use std::sync::Arc;

use futures_util::future::join_all;
use serde_json::json;
use tokio::sync::Semaphore;

use crate::{
    mcp::{listing, open},
    support::{
        Files, Server, assert_has, eventually,
        mcp::FakeMcp,
        said,
        web::{FakeWeb, api_entry, json_response, response},
    },
};

const STARTS: &str = r#""method":"initialize""#;

#[tokio::test]
async fn idle_sessions_lock_nobody_out_and_connect_again_only_on_use() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    let servers = listing(&files, &json!({ "a": fake.stdio(), "b": fake.stdio(), "c": fake.http() }));
    let users = ["ann", "bob", "cat", "dan", "eve"];
    let tokens = files.write("tokens", users.map(|user| format!("{user} {user}-token\n")).concat());
    let flags = ["--mcp-config", &servers, "--token-file", &tokens, "--allow-mcp=*", "--max-mcp-connections=4"];
    let server = Server::start(&flags).await;
    let mut sessions = Vec::new();
    for user in users {
        sessions.push(open(&server.client_with(&format!("{user}-token")).await).await);
        assert_eq!(said(&sessions[sessions.len() - 1], "ALL_TOOLS.length").await, "15");
        if user == "ann" {
            said(&sessions[0], "store('first', (await tools.a__whoami()).data.connection)").await;
        }
    }
    assert_eq!(fake.count(STARTS), 15);
    // The connection that has had a call is the last to go.
    let source = "[(await tools.a__whoami()).data.connection === load('first'), (await tools.b__echo({ n: 1 })).data]";
    assert_eq!(said(&sessions[0], source).await, r#"[true,{"n":1}]"#);
    assert_eq!(said(&open(&server.client_with("bob-token").await).await, "ALL_TOOLS.length").await, "15");
    assert_eq!(fake.count(STARTS), 16);
}

#[tokio::test]
async fn a_connection_with_an_open_call_is_not_taken() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    let servers = listing(&files, &json!({ "a": fake.stdio(), "b": fake.stdio() }));
    let server = Server::start(&["--mcp-config", &servers, "--max-mcp-connections=1"]).await;
    let client = server.client().await;
    let session = client.session().mcp_server("a").open().await.unwrap();
    let refused = async {
        fake.received("\"hang\"", 1).await;
        client.session().mcp_server("b").open().await.unwrap_err()
    };
    tokio::select! {
        told = said(&session, "await tools.a__hang()") => panic!("{told}"),
        refusal = refused => assert_has(refusal, "MCP connections limit of 1"),
    }
}

#[tokio::test]
async fn a_caller_has_one_share_of_an_api_however_many_credentials_it_brings() {
    let gate = Arc::new(Semaphore::new(0));
    let waiting = gate.clone();
    let api = FakeWeb::start_async(move |seen| {
        let waiting = waiting.clone();
        async move {
            if seen.route() == "GET /slow" {
                _ = waiting.acquire().await;
            }
            json_response(200, "7")
        }
    });
    let (api, files) = (api.await, Files::new());
    let mut entry = api_entry(&files, &api, json!({ "paths": { "/slow": { "get": {} }, "/quick": { "get": {} } } }));
    entry["headers"] = json!({ "X-Key": "${credential:key}" });
    let tokens = files.write("tokens", "ann a\nbob b");
    let flags = ["--mcp-config", &listing(&files, &json!({ "a": entry })), "--token-file", &tokens, "--allow-mcp=*"];
    let server = Server::start(&flags).await;
    let run = async |token, key: &str, source| {
        let session = server.client_with(token).await.session().mcp_server("a").credential("key", key);
        said(&session.open().await.unwrap(), source).await
    };
    let many = "(await Promise.all(Array.from({ length: 16 }, () => tools.a__get_slow()))).length";
    let other = async {
        eventually(async || api.count("GET /slow") >= 16).await;
        assert_eq!(run("b", "key-b", "await tools.a__get_quick()").await, "7");
        assert_eq!(api.count("GET /slow"), 16);
        gate.close();
    };
    let (all, ()) = tokio::join!(join_all(["key-1", "key-2", "key-3", "key-4"].map(|key| run("a", key, many))), other);
    assert_eq!(all, ["16"; 4]);
}

#[tokio::test]
async fn answers_that_arrive_at_once_stay_within_their_callers_quota() {
    let api = FakeWeb::start(|_| response(200, &[("content-type", "application/pdf")], vec![200; 15_000_000]));
    let (api, files) = (api.await, Files::new());
    let servers = listing(&files, &json!({ "a": api_entry(&files, &api, json!({ "paths": { "/": { "get": {} } } })) }));
    files.write("tokens", "ann a");
    let config = files.write("c.toml", "token_file = 'tokens'\nallow_mcp = ['*']\ncallers.ann.max_memory = '48MiB'");
    let server = Server::start(&["--mcp-config", &servers, "--config", &config]).await;
    let session = open(&server.client_with("a").await).await;
    let before = server.mebibytes("VmHWM");
    let source =
        "await Promise.all(Array.from({ length: 16 }, () => tools.a__get().then(() => 1, error => error.message)))";
    assert_has(said(&session, source).await, "memory limit of 48 MiB");
    let growth = server.mebibytes("VmHWM") - before;
    assert!(growth < 64, "{growth} MiB");
}

#[tokio::test]
async fn replies_of_mcp_servers_stay_within_their_callers_quota() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    fake.script(|request| {
        let text = "x".repeat(request["params"]["arguments"]["n"].as_u64()? as usize);
        let id = &request["id"];
        Some(
            format!(r#"{{"jsonrpc":"2.0","id":{id},"result":{{"content":[{{"type":"text","text":"{text}"}}]}}}}"#)
                .into(),
        )
    });
    files.write("tokens", "ann a");
    let config = files.write("c.toml", "token_file = 'tokens'\nallow_mcp = ['*']\ncallers.ann.max_memory = '48MiB'");
    for entry in [fake.stdio(), fake.http()] {
        let servers = listing(&files, &(0..8).map(|number| (format!("s{number}"), entry.clone())).collect());
        let server = Server::start(&["--mcp-config", &servers, "--config", &config]).await;
        let session = open(&server.client_with("a").await).await;
        let before = server.mebibytes("VmHWM");
        let source = "const call = (_, number) => tools[`s${number}__echo`]({ n: 30e6 }).catch(error => error.message);
            [...new Set(await Promise.all(Array.from({ length: 8 }, call)))].join()";
        assert_has(said(&session, source).await, "does not fit in the caller's memory limit of 48 MiB");
        let growth = server.mebibytes("VmHWM") - before;
        assert!(growth < 64, "{entry}: {growth} MiB");
        // A result that the script has dropped takes no room from the next.
        let source = "let sum = 0;
            for (let call = 0; call < 12; call++) sum += (await tools.s0__echo({ n: 5e6 })).content[0].text.length;
            sum";
        assert_eq!(said(&session, source).await, "60000000");
    }
}

#[tokio::test]
async fn an_indented_reply_with_a_line_that_is_too_long_fails_whole() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    fake.script(|request| {
        let text = "x".repeat(request["params"]["arguments"]["n"].as_u64()? as usize);
        let result =
            format!("\"result\": {{\n  \"content\": [\n   {{\"type\": \"text\", \"text\": \"{text}\"}}\n  ]\n }}");
        Some(format!("{{\n \"jsonrpc\": \"2.0\",\n \"id\": {},\n {result}\n}}", request["id"]).into())
    });
    let server = Server::start(&["--mcp-config", &listing(&files, &json!({ "fake": fake.stdio() }))]).await;
    let session = open(&server.client().await).await;
    let call = |size| format!("await tools.fake__echo({{ n: {size} }}).then(r => r.content.length, e => e.message)");
    assert_has(said(&session, &call(65 << 20)).await, "limit of 64 MiB");
    assert_eq!(said(&session, &call(1 << 20)).await, "1");
}
