//! MCP servers that bend or break the protocol, on both transports.

use cellhost::client::Session;
use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};
use serde_json::{Value, json};

use crate::{
    mcp::{listing, open},
    support::{Files, Log, Server, assert_has, eventually, mcp::FakeMcp, said},
};

/// `ID` stands for the request's id, and `~` for the byte E9.
fn reply(request: &Value, text: &str) -> Vec<u8> {
    text.replace("ID", &request["id"].to_string()).bytes().map(|byte| if byte == b'~' { 0xE9 } else { byte }).collect()
}

fn result(request: &Value, result: &Value) -> Option<Vec<u8>> {
    Some(json!({ "jsonrpc": "2.0", "id": request["id"], "result": result }).to_string().into())
}

/// A call that waits for its deadline fails the test instead.
async fn host_of(entry: Value) -> (Server, Log, Session) {
    let (server, log) = Server::start_logged(&[
        "--mcp-config",
        &listing(&Files::new(), &json!({ "fake": entry })),
        "--mcp-call-timeout=1h",
        "--mcp-start-timeout=1h",
    ])
    .await;
    let session = open(&server.client().await).await;
    (server, log, session)
}

#[tokio::test]
async fn a_reply_ends_its_call_at_once_and_none_reaches_the_log() {
    let fake = FakeMcp::start().await;
    fake.script(|request| Some(reply(request, request["params"]["arguments"]["reply"].as_str()?)));
    let deep = format!(r#"{{"jsonrpc":"2.0","id":ID,"result":{{"x":{}7{}}}}}"#, "[".repeat(130), "]".repeat(130));
    for entry in [fake.stdio(), fake.http()] {
        let (server, log, session) = host_of(entry).await;
        for (reply, expected) in [
            (r#"{"jsonrpc":"2.0","id":ID,"result":{"content":[{"type":"text","text":"caf~"}]}}"#, "caf\u{FFFD}"),
            (r#"{"jsonrpc":"2.0","id":ID,"result":{"structuredContent":[1e999,NaN]}}"#, "[null,null]"),
            (&deep, "[[7]]"),
            ("{\n  \"id\": ID,\n  \"result\": {\n    \"isError\": \"true\"\n  }\n}", "the tool reported an error"),
            (
                r#"{"id":"ID","error":null,"result":{"content":[{"type":"video","text":"PRIVATE"}],"more":1}}"#,
                r#""PRIVATE"}],"more":1"#,
            ),
            (r#"starting...{"jsonrpc":"2.0","id":ID,"result":{"content":"plain"}}"#, r#""text":"plain""#),
            (
                r#"{"jsonrpc":"2.0","id":null,"error":{"code":-32700,"message":"PRIVATE","data":{"why":1}}}"#,
                r#"-32700: PRIVATE {"why":1}"#,
            ),
            (r#"{"jsonrpc":"2.0","id":ID,"result":{"content":[{"PRIVATE"#, "not valid JSON"),
            (r#"{"jsonrpc":"2.0","id":ID,"result":"PRIVATE"}"#, "not an object"),
        ] {
            let source = format!(
                "text(await tools.fake__echo({}).catch(e => e.message + ' ' + JSON.stringify(e.data)))",
                json!({ "reply": reply })
            );
            assert_has(said(&session, &source).await, expected);
        }
        server.stop().await;
        let log = Value::from(log.whole().await).to_string();
        assert!(!log.contains("PRIVATE") && log.matches("unknown type").count() == 1, "{log}");
    }
}

#[tokio::test]
async fn a_log_line_is_no_reply_and_one_line_may_hold_two_messages() {
    let fake = FakeMcp::start().await;
    fake.script(|request| Some(reply(request, request["params"]["arguments"]["reply"].as_str()?)));
    let (_server, _, session) = host_of(fake.stdio()).await;
    let sound = r#"{"jsonrpc":"2.0","id":ID,"result":{"structuredContent":7}}"#;
    for before in ["{\"id\":\"req-7\",\"error\":\"slow\"}\n", r#"{"jsonrpc":"2.0","method":"notifications/message"}"#] {
        let input = json!({ "reply": format!("{before}{sound}") });
        assert_eq!(said(&session, &format!("text((await tools.fake__echo({input})).structuredContent)")).await, "7");
    }
}

#[tokio::test]
async fn a_new_order_of_the_list_gives_no_tool_anothers_name() {
    let (fake, mut names) = (FakeMcp::start().await, vec!["a-b".to_owned(), "a.b".to_owned()]);
    fake.script(move |request| match request["method"].as_str()? {
        "tools/list" => {
            let tools: Value = names.iter().map(|name| json!({ "name": name })).collect();
            names.swap(0, 1);
            names.push(format!("t{}", names.len()));
            result(request, &json!({ "tools": tools, "ttlMs": (names.len() == 3).then_some(1) }))
        }
        "tools/call" => result(request, &json!({ "structuredContent": request["params"]["name"] })),
        _ => None,
    });
    let (_server, _, session) = host_of(fake.stdio()).await;
    eventually(async || said(&session, "text(ALL_TOOLS.length)").await == "3").await;
    assert_eq!(said(&session, "text((await tools.fake__a_b()).structuredContent)").await, "a-b");
}

#[tokio::test]
async fn odd_parts_of_a_list_cost_nothing_and_every_tool_gets_a_name() {
    let fake = FakeMcp::start().await;
    fake.script(|request| match (request["method"].as_str()?, request["params"]["cursor"].as_str()) {
        ("initialize", _) => {
            result(request, &json!({ "serverInfo": { "name": "x" }, "instructions": "Ask before you cancel." }))
        }
        ("tools/list", None) => {
            result(request, &json!({ "tools": [{ "name": "odd" }, 7, { "name": 1 }], "nextCursor": "" }))
        }
        ("tools/list", _) => result(
            request,
            &json!({ "tools": [{ "name": "查询" }, { "name": "取消", "inputSchema": [] }], "nextCursor": "" }),
        ),
        ("tools/call", _) => result(request, &json!({ "structuredContent": request["params"]["name"] })),
        _ => None,
    });
    for entry in [fake.stdio(), fake.http()] {
        let (server, _, session) = host_of(entry).await;
        let source =
            "for (const { name } of ALL_TOOLS) text(name.slice(0, 9) + (await tools[name]()).structuredContent)";
        assert_eq!(said(&session, source).await, "fake__oddodd\nfake____查询\nfake_____取消");
        let described = server
            .client()
            .await
            .describe_tools(cellhost::client::Describe::default().mcp_server("fake"))
            .await
            .unwrap();
        assert_has(&described.description, "> Ask before you cancel.");
        assert_has(&described.description, "fake/取消");
    }
}

#[tokio::test]
async fn a_lost_session_is_opened_and_listed_anew_and_a_list_expires() {
    let fake = FakeMcp::start().await;
    let (mut lists, mut is_refusing) = (0, false);
    fake.script(move |request| match request["method"].as_str()? {
        "tools/list" => {
            lists += 1;
            result(request, &json!({ "tools": [{ "name": "echo" }, { "name": format!("t{lists}") }], "ttlMs": (lists == 3).then_some(1) }))
        }
        _ => {
            let text = request["params"]["arguments"]["reply"].as_str()?;
            is_refusing = !is_refusing || text.contains("400");
            is_refusing.then(|| reply(request, text))
        }
    });
    let (_server, _, session) = host_of(fake.http()).await;
    assert_has(said(&session, "text(await tools.fake__echo({ reply: 'HTTP 404 ' }))").await, "structuredContent");
    assert_eq!(said(&session, "text(ALL_TOOLS[1].name)").await, "fake__t2");
    let refusal = json!({ "reply": r#"HTTP 400 {"jsonrpc":"2.0","id":null,"error":{"code":-32000,"message":"No valid session"}}"# });
    assert_has(said(&session, &format!("await tools.fake__echo({refusal})")).await, "HTTP 400: No valid session");
    eventually(async || said(&session, "text(ALL_TOOLS[1].name)").await == "fake__t4").await;
    assert_eq!(fake.count(r#""method":"initialize""#), 3);
}

#[tokio::test]
async fn a_dropped_subscription_is_opened_again() {
    let fake = FakeMcp::start().await;
    fake.script(|request| match request["method"].as_str()? {
        "initialize" => Some(reply(request, r#"{"jsonrpc":"2.0","id":ID,"error":{"code":-32601,"message":"no"}}"#)),
        "server/discover" | "subscriptions/listen" => result(request, &json!({})),
        _ => None,
    });
    for entry in [fake.stdio(), fake.http()] {
        let (before, _host) = (fake.count("subscriptions/listen"), host_of(entry).await);
        fake.received("subscriptions/listen", before + 2).await;
    }
}

#[tokio::test]
async fn a_server_gets_sigterm_before_it_is_killed() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    let mut entry = fake.stdio();
    entry["args"][1] = format!(
        "(trap 'touch {}; exit' TERM; sleep 60 & wait) <&- >&- & {}",
        files.path("warned"),
        entry["args"][1].as_str().unwrap()
    )
    .into();
    let (server, ..) = host_of(entry).await;
    server.stop().await;
    assert!(std::fs::exists(files.path("warned")).unwrap());
}

#[tokio::test]
async fn an_https_server_is_reached_only_if_its_certificate_is_trusted() {
    let (files, authority, inner) = (Files::new(), crate::support::certificates::Authority::new(), Files::new());
    let (certificate, key) = authority.certify_server(&inner);
    let (_secure, mut log) =
        Server::start_logged(&["--tls-cert", &certificate, "--tls-key", &key, "--mcp-listen=127.0.0.1:0"]).await;
    let servers = listing(&files, &json!({ "inner": { "url": log.url_of("mcp").await + "/mcp" } }));
    for (trusted, expected) in
        [(authority.pem(), "42"), (crate::support::certificates::Authority::new().pem(), "is down")]
    {
        let mut command = crate::support::cellhost();
        let (server, _) =
            Server::spawn_logged(command.env("SSL_CERT_FILE", files.write("ca", trusted)), &["--mcp-config", &servers])
                .await;
        assert_has(
            said(&open(&server.client().await).await, "text(await tools.inner__exec({ source: '6 * 7' }))").await,
            expected,
        );
    }
}

/// Drops a member or an item somewhere in the value, or changes its type.
fn damage(value: &mut Value, random: &mut ChaCha8Rng) {
    // A reply with the id of an earlier call would pass for that call's.
    let others = [json!(null), json!(7000), json!("x"), json!([]), json!({}), json!(true)];
    let (goes_deeper, drops, other) =
        (random.random_bool(0.7), random.random_bool(0.3), others[random.random_range(0..others.len())].clone());
    match value {
        Value::Object(members) if !members.is_empty() => {
            let key = members.keys().nth(random.random_range(0..members.len())).unwrap().clone();
            match (drops, goes_deeper) {
                (true, _) => drop(members.remove(&key)),
                (_, true) => damage(&mut members[&key], random),
                _ => members[&key] = other,
            }
        }
        Value::Array(items) if !items.is_empty() && goes_deeper => damage(&mut items[0], random),
        _ => *value = other,
    }
}

#[tokio::test]
async fn no_damage_to_a_reply_makes_a_call_hang_or_loses_a_sound_tool() {
    for is_http in [false, true] {
        let (fake, mut random) = (FakeMcp::start().await, ChaCha8Rng::seed_from_u64(18));
        fake.script(move |request| {
            let tool = |name: String| json!({ "name": name, "description": "d", "inputSchema": { "type": "object", "required": [] }, "annotations": { "readOnlyHint": true } });
            if request["method"] == "tools/list" {
                let mut tools: Vec<_> = (0..200).map(|n| tool(format!("t{n}"))).collect();
                tools.iter_mut().step_by(2).for_each(|tool| damage(tool, &mut random));
                return result(request, &json!({ "tools": tools }));
            }
            (request["params"]["name"] == "t1").then_some(())?;
            let content = json!({ "content": [{ "type": "text", "text": "é" }], "structuredContent": { "id": 1 }, "isError": false });
            let mut sound = json!({ "jsonrpc": "2.0", "id": request["id"], "result": content });
            let mut bytes = sound.to_string().into_bytes();
            let at = random.random_range(2..bytes.len());
            match random.random_range(0..4) {
                0 => bytes.truncate(at),
                1 => bytes[at - 2] = random.random_range(58..=255),
                _ => bytes = (damage(&mut sound, &mut random), sound.to_string().into_bytes()).1,
            }
            Some(bytes)
        });
        let (_server, _, session) = host_of(if is_http { fake.http() } else { fake.stdio() }).await;
        let source = "let sound = 0, ended = 0; for (let n = 1; n < 200; n += 2) sound += ('fake__t' + n) in tools;
            while (ended < 500) await tools.fake__t1().catch(() => {}).then(() => ended++); text([sound, ended])";
        assert_eq!(said(&session, source).await, "[100,500]");
    }
}

#[tokio::test]
async fn an_event_ends_its_call_however_its_lines_end_though_the_stream_stays_open() {
    use tokio_stream::StreamExt;
    let server = crate::support::web::FakeWeb::start(|seen| {
        let request: Value = serde_json::from_str(&seen.body).unwrap_or_default();
        let event = request["params"]["arguments"]["event"]
            .as_str()
            .unwrap_or("data: {\"id\":ID,\"result\":{\"tools\":[{\"name\":\"t\"}]}}\n\n");
        let body = tokio_stream::once(Ok::<_, std::io::Error>(reply(&request, event))).chain(tokio_stream::pending());
        axum::response::Response::builder()
            .header("content-type", "text/event-stream")
            .body(axum::body::Body::from_stream(body))
            .unwrap()
    });
    let server = server.await;
    let (_host, _, session) = host_of(json!({ "url": server.origin })).await;
    for event in [
        "data: {\"id\":ID,\"result\":{\"n\":7}}\n",
        ": hi\rdata:{\"id\":ID,\rdata:\"result\":{\"n\":7}}\r\r",
        "data:{\"id\":ID,\r\ndata:\"result\":{\"n\":7}}\r\n\r\n",
    ] {
        assert_eq!(said(&session, &format!("text((await tools.fake__t({})).n)", json!({ "event": event }))).await, "7");
    }
}
