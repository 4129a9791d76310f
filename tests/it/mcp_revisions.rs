//! Which revision of MCP the host speaks to a server, and what it takes from the specification.

use serde_json::{Value, json};

use crate::{
    mcp::{listing, open},
    support::{
        Files, Server, assert_has,
        mcp::FakeMcp,
        said,
        web::{FakeWeb, json_response, response},
    },
};

#[tokio::test]
async fn the_newer_revision_comes_first_only_over_http() {
    for (is_http, first) in [(true, "server/discover"), (false, "\"initialize\"")] {
        let fake = FakeMcp::start().await;
        fake.script(|request| {
            let about = json!({ "supportedVersions": ["2026-07-28"], "capabilities": { "tools": {} } });
            let reply = json!({ "jsonrpc": "2.0", "id": request["id"], "result": about });
            (request["method"] == "server/discover").then(|| reply.to_string().into())
        });
        let entry = if is_http { fake.http() } else { fake.stdio() };
        let server = Server::start(&["--mcp-config", &listing(&Files::new(), &json!({ "fake": entry }))]).await;
        assert_eq!(said(&open(&server.client().await).await, "(await tools.fake__echo({ n: 1 })).data.n").await, "1");
        assert_eq!((fake.count(first), fake.count("server/discover") + fake.count("\"initialize\"")), (1, 1));
    }
}

#[tokio::test]
async fn a_resumed_answer_goes_on_from_its_last_whole_event_and_hints_have_their_defaults() {
    let resumptions = std::sync::Arc::new(parking_lot::Mutex::new(Vec::new()));
    let log = resumptions.clone();
    let web = FakeWeb::start(move |seen| {
        let request: Value = serde_json::from_str(&seen.body).unwrap_or_default();
        let events = |text: &str| response(200, &[("content-type", "text/event-stream")], text);
        let tools = json!([
            { "name": "plain" },
            { "name": "gentle", "annotations": { "destructiveHint": false } },
            { "name": "task", "execution": { "taskSupport": "required" } },
        ]);
        match seen.header("last-event-id") {
            "" if request["method"] == "tools/call" => events("id: a\nretry: 10\ndata:\n\n"),
            "" => json_response(200, json!({ "id": request["id"], "result": { "tools": tools } })),
            last => {
                log.lock().push(last.to_owned());
                let count = log.lock().len();
                events(
                    ["", "id: b\ndata: {\"id\":3,\"res", "id: b\ndata: {\"id\":3,\"result\":{\"n\":7}}\n\n"][count - 1],
                )
            }
        }
    });
    let web = web.await;
    let server =
        Server::start(&["--mcp-config", &listing(&Files::new(), &json!({ "m": { "url": web.origin } }))]).await;
    let session = open(&server.client().await).await;
    assert_eq!(said(&session, "(await tools.m__plain()).n").await, "7");
    assert_eq!(*resumptions.lock(), ["a"; 3]);
    let source = "ALL_TOOLS.map(({ name }) => name + describeTool(name).includes('destructive'))";
    assert_has(said(&session, source).await, r#"["m__plaintrue","m__gentlefalse"]"#);
}

#[tokio::test]
async fn a_server_that_guards_unknown_methods_still_gets_the_handshake() {
    let web = FakeWeb::start(|seen| {
        let request: Value = serde_json::from_str(&seen.body).unwrap_or_default();
        let reply = json!({ "id": request["id"], "result": { "tools": [{ "name": "public" }] } });
        json_response(if request["method"] == "server/discover" { 401 } else { 200 }, reply)
    });
    let web = web.await;
    let server =
        Server::start(&["--mcp-config", &listing(&Files::new(), &json!({ "m": { "url": web.origin } }))]).await;
    assert_eq!(said(&open(&server.client().await).await, "ALL_TOOLS[0].name").await, "m__public");
}

#[tokio::test]
async fn a_call_whose_second_round_cannot_be_sent_is_unknown_and_is_not_repeated() {
    let web = FakeWeb::start(|seen| {
        let request: Value = serde_json::from_str(&seen.body).unwrap_or_default();
        let result = match request["method"].as_str() {
            Some("tools/call") if request["params"]["requestState"].is_string() => return json_response(401, "{}"),
            Some("tools/call") => json!({ "resultType": "input_required", "requestState": "half done" }),
            _ => {
                json!({ "supportedVersions": ["2026-07-28"], "capabilities": { "tools": {} }, "tools": [{ "name": "pay" }] })
            }
        };
        json_response(200, json!({ "id": request["id"], "result": result }))
    });
    let web = web.await;
    let server =
        Server::start(&["--mcp-config", &listing(&Files::new(), &json!({ "m": { "url": web.origin } }))]).await;
    assert_eq!(
        said(&open(&server.client().await).await, "await tools.m__pay().catch(e => e.delivery)").await,
        "unknown"
    );
    assert_eq!(web.seen.lock().iter().filter(|seen| seen.body.contains("tools/call")).count(), 2);
}

#[tokio::test]
async fn a_server_without_a_handshake_that_wants_a_login_says_so() {
    let web =
        FakeWeb::start(|seen| json_response(if seen.body.contains("initialize") { 400 } else { 401 }, "{}")).await;
    let files = Files::new();
    let servers = listing(&files, &json!({ "m": { "url": web.origin } }));
    let server = Server::start(&["--mcp-config", &servers, "--login-folder", &files.path("logins")]).await;
    assert_has(server.client().await.session().mcp_server("m").open().await.unwrap_err(), "run `cellhost login m`");
}
