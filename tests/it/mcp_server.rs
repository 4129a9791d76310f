//! `cellhost mcp`, and real MCP peers.

use std::process::Stdio;

use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    net::TcpListener,
    process::Command,
};

use crate::{
    mcp::listing,
    support::{
        BINARY, Files, Server, assert_has, conversation::Conversation, finish, mcp::FakeMcp, quoted_after, said, soon,
    },
};

#[tokio::test]
async fn exec_and_wait_run_cells_over_the_listed_servers() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    // A file that lists `cellhost mcp` itself must not start it without end.
    let itself = json!({ "command": BINARY, "args": ["mcp", "--mcp-config", files.path("mcp.json")] });
    let mut mcp = Conversation::open(&listing(&files, &json!({ "fake": fake.stdio(), "itself": itself }))).await;
    let mut tools = mcp.ask("tools/list", json!({})).await;
    assert_eq!([&tools["tools"][0]["name"], &tools["tools"][1]["name"]], ["exec", "wait"]);
    let description = tools["tools"][0]["description"].take();
    assert_has(&description, "fake__echo(input?: { n?: number; [key: string]: unknown }): Promise<McpResult>");
    assert!(!description.to_string().contains("itself__"));

    let source =
        "store('n', (await tools.fake__echo({ n: 7 })).structuredContent.n); image('data:image/png;base64,AAAA')";
    assert_eq!(
        mcp.call("exec", json!({ "source": source })).await["content"],
        json!([{ "type": "image", "data": "AAAA", "mimeType": "image/png" }])
    );
    let yielded = mcp.call("exec", json!({ "source": "yield_control(); text(load('n')); null.x" })).await;
    let cell_id = |result: &Value| quoted_after(&result.to_string(), r#"Call wait with cell_id \""#).to_owned();
    let failed = mcp.call("wait", json!({ "cell_id": cell_id(&yielded) })).await;
    assert_eq!([&failed["content"][0]["text"], &failed["isError"]], [&json!("7"), &json!(true)]);
    let spinning = mcp.call("exec", json!({ "source": "for (;;);", "yield_time_ms": 0 })).await;
    assert_has(mcp.call("wait", json!({ "cell_id": cell_id(&spinning), "terminate": true })).await, "was stopped");
    assert_has(mcp.call("exec", json!({ "code": "1" })).await, "missing field `source`");

    let hang = json!({ "name": "exec", "arguments": { "source": "await tools.fake__hang()" } });
    mcp.send(json!({ "id": 9, "method": "tools/call", "params": hang })).await;
    fake.received("\"hang\"", 1).await;
    mcp.send(json!({ "method": "notifications/cancelled", "params": { "requestId": 9 } })).await;
    fake.received("notifications/cancelled", 1).await;

    let grow = json!({ "name": "exec", "arguments": { "source": "await tools.fake__grow()" } });
    mcp.send(json!({ "id": 10, "method": "tools/call", "params": grow })).await;
    while mcp.next().await["method"] != "notifications/tools/list_changed" {}
    drop(mcp.process.stdin.take());
    assert!(soon(mcp.process.wait()).await.unwrap().success());
    fake.received("closed", 1).await;
}

#[tokio::test]
#[ignore = "needs Node and the packages in .ci"]
async fn the_official_client_runs_one_cell_across_two_real_servers() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/.ci/mcp-trial.mjs");
    let (status, output, errors) = finish(Command::new("node").args([script, BINARY]), "").await;
    assert_eq!(status, 0, "{errors}");
    let report: Value = serde_json::from_str(&output).unwrap();
    assert_eq!(report["codeMode"]["answer"], "The sum of 2380 and 2400 is 4780.");
    assert_eq!(report["direct"]["answer"], report["codeMode"]["answer"]);
    assert!(report["codeMode"]["resultBytes"].as_u64() < report["direct"]["resultBytes"].as_u64());
}

#[tokio::test]
#[ignore = "needs Node and the packages in .ci"]
async fn a_real_http_server_is_called_again_after_its_restart() {
    let port = TcpListener::bind("127.0.0.1:0").await.unwrap().local_addr().unwrap().port();
    let start = async || {
        let mut command = Command::new("mcp-server-everything");
        command.arg("streamableHttp").env("PORT", port.to_string()).stdout(Stdio::null()).stderr(Stdio::piped());
        let mut process = command.kill_on_drop(true).spawn().unwrap();
        let mut lines = BufReader::new(process.stderr.as_mut().unwrap()).lines();
        while !soon(lines.next_line()).await.unwrap().unwrap().contains("listening") {}
        process
    };
    let (mut everything, files) = (start().await, Files::new());
    let entry = json!({ "type": "http", "url": format!("http://127.0.0.1:{port}/mcp") });
    let server = Server::start(&["--mcp-config", &listing(&files, &json!({ "web": entry }))]).await;
    let session = server.client().await.session().mcp_server("web").open().await.unwrap();
    let source = "content((await tools.web__get_sum({ a: 1, b: 2 })).content)";
    assert_eq!(said(&session, source).await, "The sum of 1 and 2 is 3.");
    everything.kill().await.unwrap();
    assert_has(said(&session, source).await, "the MCP server web");
    let _everything = start().await;
    assert_has(said(&session, source).await, "The sum of 1 and 2 is 3.\n[Note: The server \"web\" had restarted");
}

#[tokio::test]
async fn parallel_calls_make_one_question_and_a_client_that_cannot_ask_gets_a_reason() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    let flags = ["--mcp-config", &listing(&files, &json!({ "fake": fake.stdio() })), "--ask=writes"];
    let mut mcp = Conversation::open_with(&flags, json!({ "elicitation": {} })).await;
    let source = "await Promise.all(Array.from({ length: 50 }, (_, n) => tools.fake__echo({ n, s: '\\u202e' }))); await tools.fake__echo({ n: 50 })";
    mcp.send(
        json!({ "id": 1, "method": "tools/call", "params": { "name": "exec", "arguments": { "source": source } } }),
    )
    .await;
    for (shown, action) in [(r#"fake/echo {"n":49,"s":"\u202e"}"#, "accept"), (r#"fake/echo {"n":50}"#, "decline")] {
        let question = mcp.next().await;
        assert_has(question["params"]["message"].as_str().unwrap(), shown);
        mcp.send(json!({ "id": question["id"], "result": { "action": action, "content": {} } })).await;
    }
    assert_has(mcp.next().await, "the user said no");
    assert_has(
        Conversation::open_with(&flags, json!({})).await.call("exec", json!({ "source": source })).await,
        "does not support elicitation",
    );
    assert_eq!(fake.count(r#""name":"echo""#), 50);
}

#[tokio::test]
async fn progress_is_not_overtaken_by_a_question_or_the_result() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    let flags = ["--mcp-config", &listing(&files, &json!({ "fake": fake.stdio() })), "--ask=writes"];
    let mut mcp = Conversation::open_with(&flags, json!({ "elicitation": {} })).await;
    let source = "notify('one'); notify('two'); await tools.fake__echo(); notify('three'); text('done')";
    let exec = json!({ "name": "exec", "arguments": { "source": source }, "_meta": { "progressToken": "p" } });
    let progress = |count: f64, message| json!({ "progressToken": "p", "progress": count, "message": message });
    mcp.send(json!({ "id": 1, "method": "tools/call", "params": exec })).await;
    assert_eq!(mcp.next().await["params"], progress(1.0, "one"));
    assert_eq!(mcp.next().await["params"], progress(2.0, "two"));
    let question = mcp.next().await;
    assert_eq!(question["method"], "elicitation/create");
    mcp.send(json!({ "id": question["id"], "result": { "action": "accept", "content": {} } })).await;
    assert_eq!(mcp.next().await["params"], progress(3.0, "three"));
    assert_eq!(mcp.next().await["result"]["content"][0]["text"], "done");
}

#[tokio::test]
async fn a_cancelled_call_withdraws_its_question() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    let flags = ["--mcp-config", &listing(&files, &json!({ "fake": fake.stdio() })), "--ask=writes"];
    let mut mcp = Conversation::open_with(&flags, json!({ "elicitation": {} })).await;
    let exec = json!({ "name": "exec", "arguments": { "source": "await tools.fake__echo()" } });
    mcp.send(json!({ "id": 1, "method": "tools/call", "params": exec })).await;
    let question = mcp.next().await;
    mcp.send(json!({ "method": "notifications/cancelled", "params": { "requestId": 1 } })).await;
    let withdrawal = mcp.next().await;
    assert_eq!(withdrawal["method"], "notifications/cancelled");
    assert_eq!(withdrawal["params"]["requestId"], question["id"]);
}

#[tokio::test]
async fn a_mute_server_holds_nothing_up_and_is_announced_when_it_comes() {
    let (fake, late, files) = (FakeMcp::start().await, FakeMcp::start().await, Files::new());
    let (mut entry, gate) = (late.stdio(), files.path("gate"));
    entry["args"][1] =
        format!("until [ -e {gate} ]; do sleep 0.01; done; {}", entry["args"][1].as_str().unwrap()).into();
    let servers = listing(&files, &json!({ "fake": fake.stdio(), "late": entry, "down": { "command": "false" } }));
    let mut mcp = Conversation::open_with(&["--mcp-config", &servers, "--mcp-start-timeout=1h"], json!({})).await;
    let tools = mcp.ask("tools/list", json!({})).await;
    for part in ["fake__echo", "is still starting", "is down"] {
        assert_has(&tools, part);
    }
    let failed = mcp.call("exec", json!({ "source": "await tools.down__echo()" })).await.to_string();
    assert!(failed.contains("is down") && !failed.contains("Did you mean"), "{failed}");
    files.write("gate", "");
    assert_eq!(mcp.next().await["method"], "notifications/tools/list_changed");
}
