//! The audit log.

use std::fs;

use cellhost::client::Execute;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::{
    approvals::ECHOES,
    mcp::{host_of, listing, open},
    support::{BINARY, Files, Server, Stream, assert_has, eventually, mcp::FakeMcp, said},
};

/// The event, tool and outcome of each line.
fn brief(log: &str) -> Value {
    let lines = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    lines.map(|line| json!([line["event"], line["tool"], line["outcome"]])).collect()
}

#[tokio::test]
async fn the_audit_log_has_every_call_survives_rotation_and_is_required() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    fs::create_dir(files.path("logs")).unwrap();
    let path = files.path("logs/audit");
    let server = host_of(&fake, &["--audit-log", &path, "--ask=fake/grow"]).await;
    let session = open(&server.client().await).await;
    said(&session, "await tools.fake__echo({ n: 1, s: 'PRIVATE' }); await tools.fake__grow()").await;
    let read = || fs::read_to_string(&path).unwrap_or_default();
    eventually(async || read().lines().count() == 3).await;
    let lines: Vec<Value> = read().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(
        brief(&read()),
        json!([
            ["decision", "fake/echo", "allowed"],
            ["call", "fake/echo", "completed"],
            ["refusal", "fake/grow", "cannot_ask"]
        ])
    );
    assert!(
        lines[1]["duration_ms"].is_number() && lines[1]["session"].is_string() && lines[1]["input_sha256"].is_string()
    );
    assert!(lines[2]["rule"] == "--ask fake/grow" && !read().contains("PRIVATE"));

    fs::rename(&path, files.path("rotated")).unwrap();
    said(&session, "await tools.fake__echo()").await;
    eventually(async || read().lines().count() == 2).await;
    fs::remove_dir_all(files.path("logs")).unwrap();
    assert_has(said(&session, "await tools.fake__echo()").await, "cannot write its audit log");
    assert_eq!(fake.count(ECHOES), 2);
}

#[tokio::test]
async fn a_call_that_is_open_when_its_stream_breaks_gets_its_line() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    let server = host_of(&fake, &["--audit-log", &files.path("audit"), "--ask=fake/grow"]).await;
    let mut stream = Stream::open(&server).await;
    stream.execute("await tools.t()", Default::default()).await;
    stream.call().await;
    drop(stream);
    let session = server.client().await.session().mcp_server("fake").can_approve().open().await.unwrap();
    let source = "await Promise.all([tools.fake__grow(), tools.fake__hang()])";
    let cell = session.execute(Execute::new(source)).await.unwrap();
    fake.received("tools/call", 1).await;
    drop((session, cell));
    server.stop().await;
    let lines = brief(&fs::read_to_string(files.path("audit")).unwrap());
    for tool in ["t", "fake/hang", "fake/grow"] {
        let is_its_end = |line: &&Value| **line == json!(["call", tool, "cancelled"]);
        assert_eq!(lines.as_array().unwrap().iter().filter(is_its_end).count(), 1, "{tool} in {lines}");
    }
}

#[tokio::test]
async fn no_line_is_glued_to_half_a_line() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    let server = host_of(&fake, &["--audit-log", &files.write("audit", r#"{"time":"20"#)]).await;
    said(&open(&server.client().await).await, "await tools.fake__echo()").await;
    server.stop().await;
    let log = fs::read_to_string(files.path("audit")).unwrap();
    let expected =
        json!([["lost", null, null], ["decision", "fake/echo", "allowed"], ["call", "fake/echo", "completed"]]);
    assert_eq!(brief(log.strip_prefix("{\"time\":\"20\n").unwrap()), expected);
}

#[tokio::test]
async fn a_limit_on_file_sizes_refuses_calls_and_leaves_whole_lines() {
    const LIMIT: usize = 64 << 20;
    let (fake, files) = (FakeMcp::start().await, Files::new());
    // The limit also binds the engine's files in memory, so it is large and the log is nearly full.
    let path = files.write("audit", "\n".repeat(LIMIT - 1000));
    let mut shell = Command::new("bash");
    shell.args(["-c", &format!(r#"ulimit -f {}; exec "$0" "$@""#, LIMIT >> 10), BINARY, "serve"]).kill_on_drop(true);
    let servers = listing(&files, &json!({ "fake": fake.stdio() }));
    let server =
        Server::spawn(shell.args(["--listen=grpc://127.0.0.1:0", "--mcp-config", &servers, "--audit-log", &path]))
            .await;
    let session = open(&server.client().await).await;
    assert_has(said(&session, "for (;;) await tools.fake__echo()").await, "cannot write its audit log");
    server.stop().await;
    let lines = brief(&fs::read_to_string(path).unwrap()[LIMIT - 1000..]);
    let decisions = lines.as_array().unwrap().iter().filter(|line| line[0] == "decision").count();
    assert!(decisions > 0 && decisions == fake.count(ECHOES), "{lines}");
}
