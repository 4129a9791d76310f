//! `CellService`, message by message.

use prost::Message;
use tonic::Code;
use tonic_types::StatusExt;

use crate::support::{
    PARK, Server, Stream, assert_has, eventually, soon,
    v1::{self, session_request::Request},
};

fn plain() -> v1::ExecuteRequest {
    v1::ExecuteRequest::default()
}

fn wait(cell_id: &str) -> Request {
    Request::Wait(v1::WaitRequest { cell_id: cell_id.into(), ..Default::default() })
}

fn open(limits: v1::Limits) -> Request {
    Request::Open(v1::OpenRequest { limits: Some(limits), ..Default::default() })
}

#[tokio::test]
async fn a_cells_events_come_in_order() {
    let server = Server::start(&[]).await;
    let mut stream = Stream::open(&server).await;
    let options = v1::ExecuteRequest { execution_id: "e".into(), tool_call_id: "outer".into(), ..plain() };
    let cell = stream.execute("notify('n'); text(await tools.t({b: 1, a: 2})); tools.t(); exit()", options).await;
    assert_eq!(stream.notification().await.call_id, "outer");
    let first = stream.call().await;
    assert_eq!((first.sequence, first.input_json(), &*first.execution_id), (1, r#"{"b":1,"a":2}"#, "e"));
    stream.answer(&first, "7").await;
    stream.answer(&first, "8").await;
    let unawaited = stream.call().await;
    assert_eq!(
        (&unawaited.input_json, stream.cancelled().await.invocation_id),
        (&None, unawaited.invocation_id.clone())
    );
    let outcome = stream.outcome().await;
    let usage = outcome.usage.unwrap();
    assert!(outcome.summary().starts_with("COMPLETED 7|[Note: ") && usage.tool_calls == 2, "{outcome:?}");
    assert_eq!(Vec::from_iter(outcome.content.iter().map(|content| content.note)), [false, true]);
    assert!(
        outcome.duration.unwrap().encoded_len() > 0
            && usage.cpu_time.unwrap().encoded_len() > 0
            && usage.peak_memory_bytes > 0
    );
    assert_eq!(stream.closed().await.final_tool_call_sequence, 2);

    stream.answer(&unawaited, "9").await;
    stream.send_as("again", Some(wait(&cell))).await;
    assert_eq!((stream.outcome().await.summary(), &*stream.request_id), ("MISSING".into(), "again"));
}

#[tokio::test]
async fn observations_end_when_asked_to() {
    let server = Server::start(&[]).await;
    let mut stream = Stream::open(&server).await;
    let when = |yield_when: v1::YieldWhen| v1::ExecuteRequest { yield_when: yield_when.into(), ..plain() };
    let cell = stream.execute("text(1); for (;;);", when(v1::YieldWhen::Output)).await;
    assert_eq!(stream.outcome().await.summary(), "YIELDED 1");
    stream.send(wait(&cell)).await;
    stream.send(wait(&cell)).await;
    assert_eq!(stream.refused().await.reason, "ALREADY_OBSERVED");
    stream.send(Request::YieldNow(v1::YieldNowRequest { cell_id: cell })).await;
    assert_eq!(stream.outcome().await.summary(), "YIELDED");

    let source = "const call = tools.t(1); await new Promise(r => setTimeout(r, 5)); text('slept'); await call";
    stream.execute(source, when(v1::YieldWhen::Pending)).await;
    let call = stream.call().await;
    let outcome = stream.outcome().await;
    assert_eq!((outcome.summary(), outcome.pending_calls), ("PENDING slept".into(), vec![call]));
}

#[tokio::test]
async fn terminate_shares_the_output_under_each_budget() {
    let server = Server::start(&[]).await;
    let mut stream = Stream::open(&server).await;
    let cell_id =
        stream.execute(&format!("text('abcdefgh'.repeat(500)); store('k', 1); notify(1); {PARK}"), plain()).await;
    stream.notification().await;
    stream.send(Request::Terminate(v1::TerminateRequest { cell_id, max_output_tokens: Some(200) })).await;
    assert_eq!(stream.outcome().await.summary(), format!("TERMINATED {}", "abcdefgh".repeat(500)));
    let cut = stream.outcome().await.summary();
    assert!(cut.starts_with("TERMINATED abc") && cut.ends_with("fgh") && cut.len() < 900, "{cut}");
    stream.closed().await;
    stream.send(Request::ExportStore(v1::ExportStoreRequest {})).await;
    assert!(stream.exported().await.store.is_empty());
}

#[tokio::test]
async fn a_half_close_sees_every_cell_to_its_end() {
    let server = Server::start(&[]).await;
    let mut stream = Stream::open(&server).await;
    let source = "yield_control(); for (const _ of [1, 2]) await tools.t().catch(e => text(e.name)); await new Promise(() => {})";
    stream.execute(source, plain()).await;
    assert_eq!(stream.outcome().await.summary(), "YIELDED");
    stream.call().await;
    stream.half_close();
    stream.cancelled().await;
    let outcome = stream.outcome().await;
    assert_eq!(
        (outcome.summary(), outcome.error.unwrap().kind()),
        ("FAILED ToolError|ToolError".into(), v1::CellErrorKind::Stalled)
    );
    stream.closed().await;
    assert_eq!(stream.next().await, None);
}

#[tokio::test]
async fn bad_requests_are_named_and_the_session_goes_on() {
    let server = Server::start(&["--max-source-size", "1KiB"]).await;
    let mut stream = Stream::open(&server).await;
    stream.send(open(v1::Limits { memory_bytes: Some(0), ..Default::default() })).await;
    assert_has(stream.refused().await.message, "limits.memory_bytes");
    stream.execute("text(await tools.t())", v1::ExecuteRequest { execution_id: "used".into(), ..plain() }).await;
    let call = stream.call().await;

    let execute = |request| Some(Request::Execute(v1::ExecuteRequest { source: Some("1".into()), ..request }));
    let tools = |tools: &[(&str, &str)]| {
        let tool = |&(name, schema): &(&str, &str)| v1::Tool {
            name: name.into(),
            input_schema_json: schema.into(),
            ..Default::default()
        };
        execute(v1::ExecuteRequest { tools: tools.iter().map(tool).collect(), ..plain() })
    };
    let result = |invocation_id: &str, json: &str| {
        let result = Some(v1::tool_result::Result::OutputJson(json.into()));
        Some(Request::ToolResult(v1::ToolResult { invocation_id: invocation_id.into(), result, ..Default::default() }))
    };
    let long_source = v1::ExecuteRequest { source: Some(" ".repeat(1025)), ..plain() };
    let bad = [
        (None, Code::InvalidArgument, "request"),
        (Some(open(Default::default())), Code::FailedPrecondition, "first"),
        (Some(Request::Execute(plain())), Code::InvalidArgument, "source is required"),
        (Some(Request::Execute(long_source)), Code::InvalidArgument, "source limit"),
        (execute(v1::ExecuteRequest { execution_id: "used".into(), ..plain() }), Code::AlreadyExists, "execution_id"),
        (
            execute(v1::ExecuteRequest { tool_call_id: "x".repeat(257), ..plain() }),
            Code::InvalidArgument,
            "tool_call_id",
        ),
        (execute(v1::ExecuteRequest { yield_when: 99, ..plain() }), Code::InvalidArgument, "yield_when"),
        (tools(&[("a", ""), ("", "")]), Code::InvalidArgument, "tools[1].name"),
        (tools(&[("a", "{")]), Code::InvalidArgument, "tools[0].input_schema_json"),
        (tools(&[("a-b", ""), ("a.b", "")]), Code::InvalidArgument, "tools.a_b"),
        (Some(wait("")), Code::InvalidArgument, "cell_id"),
        (result("nope", "1"), Code::InvalidArgument, "invocation_id"),
        (result(&uuid::Uuid::nil().to_string(), "1"), Code::NotFound, "invocation_id"),
        (result(&call.invocation_id, "{"), Code::InvalidArgument, "output_json"),
    ];
    for (request, code, named) in bad {
        stream.send_as(named, request).await;
        let refused = stream.refused().await;
        assert_eq!((Code::from(refused.code), &*stream.request_id), (code, named));
        assert_has(refused.message, named);
    }
    stream.answer(&call, "\"fine\"").await;
    assert_eq!(stream.outcome().await.summary(), "COMPLETED fine");
}

#[tokio::test]
async fn limits_are_clamped_and_enforced_per_session() {
    let server = Server::start(&["--max-cells", "2", "--max-sessions", "2"]).await;
    let (mut small, mut other) = (Stream::open(&server).await, Stream::open(&server).await);
    assert_has(Stream::try_open(&server).await.err().unwrap(), "sessions limit of 2");
    let asked =
        v1::Limits { open_cells: Some(1), pending_calls: Some(1), memory_bytes: Some(u64::MAX), ..Default::default() };
    small.send(open(asked)).await;
    assert_eq!(small.opened().await.limits.unwrap().memory_bytes, Some(512 << 20));

    let source = format!("tools.t(); notify('lost'); tools.t(); yield_control(); {PARK}");
    small.execute(&source, plain()).await;
    small.call().await;
    let outcome = small.outcome().await;
    let usage = outcome.usage.unwrap();
    assert_eq!((usage.tool_calls, usage.dropped_notifications), (1, 1));
    let another = || Request::Execute(v1::ExecuteRequest { source: Some(String::new()), ..plain() });
    small.send(another()).await;
    assert_has(small.refused().await.message, "session's open cells limit of 1");
    other.execute(PARK, plain()).await;
    other.send(another()).await;
    assert_has(other.refused().await.message, "host's open cells limit of 2");
}

#[tokio::test]
async fn a_caller_that_stops_reading_stalls_only_its_own_cells() {
    let server = Server::start(&[]).await;
    let mut deaf = Stream::open(&server).await;
    deaf.execute("for (let i = 0; i < 3000; i++) notify(String(i).padEnd(10000)); text('all')", plain()).await;
    assert_eq!(server.run("text('free')").await.text(), "free");
    for serial in 0..3000 {
        assert_eq!(deaf.notification().await.text.trim(), serial.to_string());
    }
    assert_eq!(deaf.outcome().await.summary(), "COMPLETED all");
}

#[tokio::test]
async fn replies_that_nobody_reads_end_the_stream() {
    let server = Server::start(&[]).await;
    let mut deaf = Stream::open(&server).await;
    let store = [("k".into(), format!("\"{}\"", "x".repeat(8 << 20)))].into();
    deaf.send(Request::Open(v1::OpenRequest { store, ..Default::default() })).await;
    deaf.opened().await;
    deaf.execute(&format!("notify(1); {PARK}"), plain()).await;
    deaf.notification().await;
    // The cell has one process, and two spares are forked in the background.
    eventually(async || server.cells().len() == 3).await;
    for _ in 0..40 {
        deaf.send_as("", Some(Request::ExportStore(v1::ExportStoreRequest {}))).await;
    }
    // The cell's process goes when the session ends.
    eventually(async || server.cells().len() == 2).await;
    let status = loop {
        match soon(deaf.responses.message()).await {
            Ok(response) => assert!(response.is_some()),
            Err(status) => break status,
        }
    };
    assert_eq!(status.code(), Code::ResourceExhausted);
}

#[tokio::test]
async fn run_carries_a_store_in_and_out() {
    let server = Server::start(&[]).await;
    let source = Some("store('n', load('n') + 1); notify(1); yield_control(); text('a'); throw ''".into());
    let response = server
        .call_run(v1::RunRequest { source, store: [("n".into(), "41".into())].into(), ..Default::default() })
        .await
        .unwrap();
    let outcome = response.outcome.unwrap();
    assert_eq!((outcome.summary(), outcome.error.unwrap().message), ("FAILED a".into(), String::new()));
    assert_eq!(response.store["n"], "42");

    let bad =
        v1::RunRequest { source: Some(String::new()), store: [("k".into(), "{".into())].into(), ..Default::default() };
    let info = server.call_run(bad).await.unwrap_err().get_details_error_info().unwrap();
    assert_eq!((&*info.reason, &*info.metadata["field"]), ("INVALID_FIELD", "store[\"k\"]"));
}

#[tokio::test]
async fn run_ends_a_cell_that_never_would() {
    let server = Server::start(&[]).await;
    let limits = Some(v1::Limits { wall_time_ms: Some(30), ..Default::default() });
    let endless = [
        (PARK, limits, v1::CellErrorKind::WallTimeLimit),
        ("await new Promise(() => {})", None, v1::CellErrorKind::Stalled),
    ];
    for (source, limits, kind) in endless {
        let response = server
            .call_run(v1::RunRequest { source: Some(source.into()), limits, ..Default::default() })
            .await
            .unwrap();
        assert_eq!(response.outcome.unwrap().error.unwrap().kind(), kind);
    }
}

#[test]
fn everything_in_the_protos_has_a_comment() {
    let descriptors = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
    let files = prost_types::FileDescriptorSet::decode(&descriptors[..]).unwrap().file;
    let mut checked = 0;
    for file in files.iter().filter(|file| !file.package().starts_with("google")) {
        for place in &file.source_code_info.as_ref().unwrap().location {
            // Messages, enums and services, and their fields, values and methods.
            if let [4..=6, _] | [4..=6, _, 2, _] = place.path[..] {
                assert!(place.leading_comments.is_some(), "{}:{}", file.name(), place.span[0] + 1);
                checked += 1;
            }
        }
    }
    assert!(checked > 300);
}
