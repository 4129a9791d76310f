//! Turns on real Codex, with the mock model.

use std::process::Stdio;

use cellhost::client::{Prompt, Sandbox, Tool, TurnErrorKind, TurnResult, TurnStatus, Watch};
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::{
    net::{TcpListener, UnixStream},
    process::Command,
};
use tonic::Code;

use crate::support::{
    Server, assert_has, assert_refused, cellhost,
    codex::Codex,
    eventually, finish, free_port, soon,
    turns::{prompt, result_of, script},
    v1,
};

async fn run(host: &Server, prompt: Prompt) -> TurnResult {
    result_of(&host.client().await, prompt).await
}

fn hang() -> Value {
    json!([{ "hang": true }])
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn a_conversation_and_its_request_ids_outlive_the_host() {
    let codex = Codex::set_up().await;
    let host = codex.host(&[]).await;
    let first = || Prompt::new("one").conversation("k").request_id("r").instructions("MARKER");
    let result = run(&host, first()).await;
    assert_eq!((&*result.text, &*result.model, result.usage.unwrap().input), ("one", "mock", 20));
    host.kill().await;

    let host = codex.host(&[]).await;
    assert_eq!(run(&host, first()).await.text, "one");
    let (status, output, _) =
        finish(cellhost().args(["ask", "--server", &host.url, "--conversation", "k", "two"]), "").await;
    assert_eq!((status, &*output), (0, "one+two\n"));
    assert_eq!(run(&host, Prompt::new("three").conversation("k").model("other")).await.usage.unwrap().input, 20);
    let requests = codex.model.requests(3).await;
    assert_eq!((requests.len(), &requests[2]["model"]), (3, &json!("other")));
    assert_has(&requests[1], "MARKER");
    let offered: Vec<_> =
        requests[1]["tools"].as_array().unwrap().iter().filter_map(|tool| tool["name"].as_str()).collect();
    assert!(
        offered.contains(&"exec")
            && !offered.iter().any(|name| name.contains("command") || name.contains("agent") || name.contains("goal")),
        "{offered:?}"
    );

    let tools = vec![v1::Tool { name: "new".into(), ..Default::default() }];
    assert_has(
        host.run_turn(v1::RunTurnRequest { tools, ..prompt("k", "x") }).await.err().unwrap(),
        "tools cannot change",
    );
    let (mut agents, conversation) = (host.agents().await, String::from("k"));
    let list = v1::ListTurnsRequest { conversation: conversation.clone(), page_size: 2, page_token: String::new() };
    let page = agents.list_turns(list.clone()).await.unwrap().into_inner();
    assert_eq!(page.turns.iter().map(|turn| &*turn.prompt).collect::<Vec<_>>(), ["three", "two"]);
    let last = agents
        .list_turns(v1::ListTurnsRequest { page_token: page.next_page_token, ..list })
        .await
        .unwrap()
        .into_inner();
    assert_eq!(last.turns[0].result.as_ref().unwrap().text, "one");

    agents.close_conversation(v1::CloseConversationRequest { conversation: conversation.clone() }).await.unwrap();
    let described = host.describe("k").await.unwrap();
    assert_eq!((described.loaded, &*described.settings.unwrap().model), (false, "other"));
    let compacted = agents
        .compact_conversation(v1::CompactConversationRequest { conversation: conversation.clone() })
        .await
        .unwrap();
    assert_eq!(compacted.into_inner().result.unwrap().status(), v1::TurnStatus::Completed);
    agents.delete_conversation(v1::DeleteConversationRequest { conversation }).await.unwrap();
    assert_eq!(host.describe("k").await.unwrap_err().code(), Code::NotFound);
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn request_ids_are_remembered_after_a_hundred_turns() {
    let codex = Codex::set_up().await;
    let turn =
        |serial: usize| script(json!([{ "say": serial.to_string() }])).conversation("k").request_id(serial.to_string());
    let host = codex.host(&[]).await;
    for serial in 0..105 {
        assert_eq!(run(&host, turn(serial)).await.status, TurnStatus::Completed);
    }
    host.kill().await;
    assert_eq!(run(&codex.host(&[]).await, turn(0)).await.text, "0");
    assert_eq!(codex.model.requests(0).await.len(), 105);
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn tools_work_for_the_model_and_for_its_cells() {
    let codex = Codex::set_up().await;
    let host = codex.host(&[]).await;
    let with_tools = |step| {
        let echo = Tool::new("echo", |call| async { Ok(call.input.unwrap()["v"].take()) });
        script(json!([step])).tool(echo).tool(Tool::new("fail", |_| async { Err("boom".into()) }).namespace("ns"))
    };
    assert_eq!(run(&host, with_tools(json!({ "call": "echo", "with": { "v": { "a": 1 } } }))).await.text, r#"{"a":1}"#);
    let source = "for (const v of [{a: 1}, [2], 's']) text(await tools.echo({v})); await tools.ns__fail({})";
    let text = run(&host, with_tools(json!({ "exec": source }))).await.text;
    for part in ["{\"a\":1}\n[2]\ns\n", "Script failed", "ToolError: boom"] {
        assert_has(&text, part);
    }
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn results_are_checked_and_typed() {
    let codex = Codex::set_up().await;
    let host = codex.host(&[]).await;
    let schema = json!({ "type": "object", "properties": { "n": { "type": "integer" } } });
    let saying = |text: &str| script(json!([{ "say": text, "answered_by": "safer" }])).output_schema(&schema);
    let good = run(&host, saying(r#"{"n":1}"#)).await;
    assert_eq!((good.output, &*good.model), (Some(json!({ "n": 1 })), "safer"));
    let failing = [
        (saying(r#"{"n":"x"}"#), TurnErrorKind::InvalidOutput),
        (script(json!([{ "fail": "cyber_policy" }])), TurnErrorKind::SafetyRefusal),
        (script(json!([{ "fail": "context_length_exceeded" }])), TurnErrorKind::ContextWindow),
        (script(json!([{ "fail": "rate_limit_exceeded" }])), TurnErrorKind::RateLimit),
    ];
    for (prompt, kind) in failing {
        let TurnStatus::Failed(error) = run(&host, prompt).await.status else { panic!("{kind:?}") };
        assert_eq!((error.kind, error.message.contains("SECRET")), (kind, false));
    }
    let gif = b"GIF89a\x01\0\x01\0\x80\0\0\0\0\0\xff\xff\xff,\0\0\0\0\x01\0\x01\0\0\x02\x02D\x01\0;";
    run(&host, Prompt::new("look").web_search(true).image("image/gif", gif)).await;
    let request = codex.model.requests(6).await.pop().unwrap();
    assert!(
        request["tools"].to_string().contains("web_search") && request["input"].to_string().contains("input_image")
    );
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn turns_are_steered_and_interrupted() {
    let codex = Codex::set_up().await;
    let host = codex.host(&[]).await;
    let client = host.client().await;
    let turn = client.run_turn(script(hang()).conversation("k")).await.unwrap();
    codex.model.requests(1).await;
    assert!(soon(turn.control().steer(json!([{ "hang": 2 }]).to_string())).await.unwrap());
    codex.model.requests(2).await;
    let joined = run(&host, script(json!([{ "say": "steered" }])).conversation("k").steer_if_busy()).await;
    assert_eq!((&*joined.text, &*turn.finish().await.unwrap().text), ("steered", "steered"));

    let turn = client.run_turn(script(json!([{ "hang": 3 }])).conversation("k")).await.unwrap();
    let control = turn.control();
    control.interrupt().await.unwrap();
    assert_eq!(soon(turn.finish()).await.unwrap().status, TurnStatus::Canceled);
    control.interrupt().await.unwrap();
    drop(client.run_turn(script(json!([{ "hang": 4 }])).conversation("k")).await);
    eventually(async || host.describe("k").await.unwrap().running_turn_id.is_empty()).await;
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn an_approval_decides_whether_a_command_runs() {
    let (codex, folder) = (Codex::set_up().await, tempfile::tempdir().unwrap());
    let path = folder.path().to_str().unwrap();
    let host = codex.host(&["--allow-folder", path, "--allow-tool", "shell", "--allow-approvals"]).await;
    let command = json!({ "cmd": "touch made", "login": false, "sandbox_permissions": "require_escalated", "justification": "why" });
    for approve in [false, true] {
        let prompt = script(json!([{ "call": "exec_command", "with": command }]))
            .cwd(path)
            .shell(true)
            .sandbox(Sandbox::ReadOnly);
        let result = run(
            &host,
            prompt.on_approval(move |approval| async move { approve && approval.command.unwrap().contains("touch") }),
        )
        .await;
        assert_eq!(
            (result.status, folder.path().join("made").exists()),
            (TurnStatus::Completed, approve),
            "{}",
            result.text
        );
    }
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn a_killed_codex_fails_its_turn_and_comes_back() {
    let codex = Codex::set_up().await;
    let host = codex.host(&[]).await;
    let events = host.run_turn(prompt("k", hang())).await.unwrap();
    codex.model.requests(1).await;
    host.signal(host.children("codex")[0], Signal::KILL);
    assert_eq!(events.ending().await, "FAILED LINK_LOST unknown");
    eventually(async || host.client().await.list_models().await.is_ok()).await;
    assert!(run(&host, Prompt::new("after").conversation("k")).await.text.ends_with("]+after"));
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn an_attached_turn_is_rejoined_after_a_drop() {
    let codex = Codex::set_up().await;
    let (_app_server, socket) = codex.listen();
    let direct = Server::start(&["--app-server", &format!("unix://{}", socket.display())]).await;
    direct.until_agent_is(true).await;
    assert_eq!(run(&direct, Prompt::new("over a socket")).await.text, "over a socket");

    let relay = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let connect = async || {
        let (mut near, mut far) = (relay.accept().await.unwrap().0, UnixStream::connect(&socket).await.unwrap());
        tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await }).abort_handle()
    };
    let url = format!("ws://{}", relay.local_addr().unwrap());
    let flags = ["--app-server", &url];
    let (host, link) = tokio::join!(Server::start(&flags), connect());
    let tools = vec![v1::Tool { name: "t".into(), ..Default::default() }];
    let mut events =
        host.run_turn(v1::RunTurnRequest { tools, ..prompt("k", json!([{ "call": "t", "with": {} }])) }).await.unwrap();
    let call = events.call().await;
    link.abort();
    host.until_agent_is(false).await;
    let result = v1::ToolResult {
        invocation_id: call.invocation_id,
        result: Some(v1::tool_result::Result::OutputJson("[7]".into())),
        ..Default::default()
    };
    host.agents()
        .await
        .complete_tool_call(v1::CompleteToolCallRequest { turn_id: events.turn_id.clone(), result: Some(result) })
        .await
        .unwrap();
    connect().await;
    assert_eq!(events.ending().await, "COMPLETED [7]");
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn an_attached_app_server_gets_its_token() {
    let codex = Codex::set_up().await;
    let url = format!("ws://127.0.0.1:{}", free_port());
    let [theirs, ours] = ["theirs", "ours"].map(|name| codex.home.path().join(name).to_str().unwrap().to_owned());
    std::fs::write(&theirs, "open-sesame").unwrap();
    std::fs::write(&ours, "\u{FEFF}open-sesame\r\n\r\n").unwrap();
    let mut command = Command::new(&codex.program);
    codex.isolate(&mut command).args([
        "app-server",
        "--listen",
        &url,
        "--ws-auth",
        "capability-token",
        "--ws-token-file",
        &theirs,
    ]);
    let _app_server = command.stdin(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    Server::start(&["--app-server", &url, "--app-server-token-file", &ours]).await.until_agent_is(true).await;
    let stranger = Server::start(&["--app-server", &url]).await;
    assert_eq!(stranger.run_turn(prompt("", "hi")).await.err().unwrap().code(), Code::Unavailable);
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn the_client_reads_and_manages_a_conversation() {
    let codex = Codex::set_up().await;
    let host = codex.host(&[]).await;
    let client = host.client().await;
    for text in ["one", "two"] {
        run(&host, Prompt::new(text).conversation("k").instructions("MARKER")).await;
    }
    let described = client.get_conversation("k").await.unwrap();
    assert_eq!((described.loaded, &*described.instructions, described.running_turn_id), (true, "MARKER", None));
    let newest = client.list_turns("k", 1, None).await.unwrap();
    let oldest = client.list_turns("k", 1, newest.next_page_token.as_deref()).await.unwrap();
    assert_eq!([&newest.turns[0].prompt, &oldest.turns[0].prompt], ["two", "one"]);

    assert_eq!(soon(client.compact_conversation("k")).await.unwrap().status, TurnStatus::Completed);
    client.close_conversation("k").await.unwrap();
    assert!(!client.get_conversation("k").await.unwrap().loaded);
    client.delete_conversation("k").await.unwrap();
    assert_refused(client.get_conversation("k").await.unwrap_err(), cellhost::client::Code::NOT_FOUND);
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn the_client_picks_up_a_turn_and_answers_its_open_call() {
    let codex = Codex::set_up().await;
    let host = codex.host(&[]).await;
    let (called, mut calls) = tokio::sync::mpsc::channel(1);
    let silent = Tool::new("ask", move |_| {
        called.try_send(()).unwrap();
        std::future::pending()
    });
    let prompt = script(json!([{ "call": "ask", "with": {} }])).tool(silent).detach();
    let mut first = host.client().await.run_turn(prompt).await.unwrap();
    tokio::select! {
        _ = calls.recv() => {}
        () = async { while first.next().await.is_ok() {} } => panic!("the turn ended"),
    }
    let watch = Watch::new(first.control().id()).after(first.sequence());
    drop(first);
    let answering = watch.tool(Tool::new("ask", |_| async { Ok("answered".into()) }));
    let second = host.client().await.watch_turn(answering).await.unwrap();
    assert_has(soon(second.finish()).await.unwrap().text, "answered");
}
