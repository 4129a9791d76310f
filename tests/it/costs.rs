//! A small request has a small cost.

use std::collections::BTreeMap;

use cellhost::client::{Describe, Prompt, Resume, Run, Tool, TurnErrorKind, TurnStatus};
use serde_json::{Map, Value, json};
use tonic::Code;

use crate::support::{
    Files, Server, Stream, assert_has, bearing, eventually,
    fake::Fake,
    run_request, soon, try_cell,
    v1::{self, session_request::Request, session_response::Response},
};

#[tokio::test]
async fn a_costly_output_schema_costs_a_confined_process_and_not_the_server() {
    let fake = Fake::start().await;
    let host = fake.host(&["--max-cell-cpu-time=300ms"]).await;
    let property = |index| (format!("p{index}"), json!({ "pattern": format!("^\\p{{L}}{{1,100}}{index}$") }));
    let schema = json!({ "properties": (0..100).map(property).collect::<Map<_, _>>() });
    let before = host.mebibytes("VmHWM");
    let refusal = soon(host.client().await.run_turn(Prompt::new("hi").output_schema(&schema))).await.err().unwrap();
    assert_has(refusal, "output_schema_json is too costly to compile");
    assert!(host.mebibytes("VmHWM") < before + 32);
}

#[tokio::test]
async fn a_final_text_that_is_costly_to_check_fails_only_its_turn() {
    let mut fake = Fake::start().await;
    let host = fake.host(&["--max-cell-cpu-time=300ms"]).await;
    let rules: Vec<_> = (0..200).map(|least| json!({ "items": { "minimum": -least } })).collect();
    let prompt = Prompt::new("hi").output_schema(&json!({ "allOf": rules }));
    let client = host.client().await;
    let (turn, ()) = tokio::join!(client.run_turn(prompt), fake.accept("A"));
    fake.say("A", &json!(vec![1; 1_000_000]).to_string());
    fake.end("A", "completed");
    let TurnStatus::Failed(error) = soon(turn.unwrap().finish()).await.unwrap().status else { panic!("it passed") };
    assert_eq!(error.kind, TurnErrorKind::InvalidOutput);
    assert_has(error.message, "CPU time limit");
}

#[tokio::test]
async fn a_flood_of_empty_entries_is_refused_before_it_is_decoded() {
    let server = Server::start(&[]).await;
    let (tools, before) = (vec![v1::Tool::default(); 2 << 20], server.mebibytes("VmHWM"));
    let refusal = server.service().await.run(v1::RunRequest { tools: tools.clone(), ..run_request("") }).await;
    assert_has(refusal.unwrap_err().message(), "tool count limit of 100000");

    let mut stream = Stream::open(&server).await;
    assert!(stream.send_as("flood", Some(Request::Open(v1::OpenRequest { tools, ..Default::default() }))).await);
    assert_has(stream.refused().await.message, "tool count limit of 100000");
    assert_eq!(stream.request_id, "flood");
    stream.execute("text(1)", Default::default()).await;
    assert_eq!(stream.outcome().await.summary(), "COMPLETED 1");

    let results = vec![v1::ToolResult::default(); 2 << 20];
    let refusal = server.service().await.resume(v1::ResumeRequest { results, ..Default::default() }).await;
    assert_has(refusal.unwrap_err().message(), "list length limit");
    assert!(server.mebibytes("VmHWM") < before + 8 * 4);
}

#[tokio::test]
async fn unread_exports_do_not_pile_up() {
    let files = Files::new();
    let server = host_with_quota(&files, &[]).await;
    let mut stream = Stream::open_on(server.channel().await, |requests| bearing("secret", requests)).await.unwrap();
    let store: BTreeMap<_, _> = (0..30_000).map(|key| (key.to_string(), json!("x".repeat(99)).to_string())).collect();
    stream.send(Request::Open(v1::OpenRequest { store, ..Default::default() })).await;
    stream.opened().await;
    let before = server.mebibytes("VmHWM");
    for _ in 0..60 {
        stream.send(Request::ExportStore(Default::default())).await;
    }
    // A cell of another session is refused once the unread exports have used up the quota.
    let client = server.client_with("secret").await;
    eventually(async || try_cell(&client, "").await.is_err()).await;
    let mut refusals = 0;
    for _ in 0..60 {
        refusals += usize::from(matches!(stream.next().await, Some(Response::Refused(_))));
    }
    assert!(refusals > 0);
    assert!(server.mebibytes("VmHWM") < before + 100);
}

#[tokio::test]
async fn a_refusal_quotes_only_the_start_of_a_long_text() {
    let server = Server::start(&[]).await;
    let store = BTreeMap::from([("k".repeat(1 << 20), "not JSON".to_owned())]);
    let refusal = server.service().await.run(v1::RunRequest { store, ..run_request("") }).await.unwrap_err();
    assert_eq!(refusal.code(), Code::InvalidArgument);
    assert!(refusal.message().len() < 300, "{:.300}", refusal.message());
    for source in ["store('k'.repeat(1e6), undefined)", "describeTool('k'.repeat(1e6))"] {
        assert!(format!("{:?}", server.run(source).await.state).len() < 1000, "{source}");
    }
}

#[tokio::test]
async fn a_tools_answer_reaches_codex_without_becoming_a_tree() {
    let mut fake = Fake::start().await;
    let host = fake.host(&[]).await;
    let (turn, ()) = tokio::join!(host.run_turn(crate::support::turns::prompt("k", "hi")), fake.accept("A"));
    let call = json!({ "callId": "c", "tool": "t" });
    fake.ask(json!(1), "item/tool/call", "A", call);
    let (mut turn, before) = (turn.unwrap(), host.mebibytes("VmHWM"));
    let output = Some(v1::tool_result::Result::OutputJson(format!("[{}0]", "0,".repeat(2 << 20))));
    let result =
        Some(v1::ToolResult { invocation_id: turn.call().await.invocation_id, result: output, ..Default::default() });
    host.agents()
        .await
        .complete_tool_call(v1::CompleteToolCallRequest { turn_id: turn.turn_id, result })
        .await
        .unwrap();
    assert_eq!(fake.next().await["result"]["structuredContent"][2 << 20], Value::from(0));
    assert!(host.mebibytes("VmHWM") < before + 8 * 4);
}

/// A host on which the caller with the token `secret` has 48 MiB.
async fn host_with_quota(files: &Files, flags: &[&str]) -> Server {
    Server::start(&[&["--token-file", &files.write("t", "red secret"), "--caller-max-memory=48MiB"], flags].concat())
        .await
}

#[tokio::test]
async fn what_would_pass_the_quota_is_refused_before_it_is_built() {
    let files = Files::new();
    let server = host_with_quota(&files, &["--max-message-size=8MiB", "--max-store-size=4MiB"]).await;
    let (client, before) = (server.client_with("secret").await, server.mebibytes("VmHWM"));
    let tool = Tool::declared("t").input_schema(&json!({ "x": vec![[0]; 300_000] }));
    assert_has(client.describe_tools(Describe::default().tool(tool)).await.unwrap_err(), "caller's memory limit");

    let large = Run::new("await tools.t()").tool(Tool::declared("t").description("d".repeat(50 << 20)));
    let other = Server::start(&["--token-file", &files.path("t")]).await;
    let continuation = other.client_with("secret").await.run(large).await.unwrap().continuation.unwrap();
    assert_has(client.resume(Resume::new(continuation)).await.unwrap_err(), "caller's memory limit");
    assert!(server.mebibytes("VmHWM") < before + 64);
}

#[tokio::test]
async fn requests_that_never_finish_are_refused_at_the_quota() {
    let files = Files::new();
    let server = host_with_quota(&files, &["--max-message-size=1MiB"]).await;
    let (service, mut open) = (server.service().await, Vec::new());
    let refusal = loop {
        match service.clone().session(bearing("secret", tokio_stream::pending())).await {
            Ok(stream) => open.push(stream),
            Err(refusal) => break refusal,
        }
        assert!(open.len() < 10_000);
    };
    assert_has(refusal.message(), "caller's memory limit");
}

#[tokio::test]
async fn a_very_deep_folder_is_refused() {
    let fake = Fake::start().await;
    let host = fake.host(&["--allow-folder=/"]).await;
    assert_has(
        host.client().await.run_turn(Prompt::new("hi").cwd("/x".repeat(2000))).await.unwrap_err(),
        "folder depth limit",
    );
}
