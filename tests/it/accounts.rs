//! What the host holds for a caller counts against that caller's quota, and against nobody else.

use axum::{body::Body, response::IntoResponse};
use cellhost::client::{Cell, Client, Error, Execute, Run, Session, State, Tool};
use futures_util::{StreamExt, stream};
use rustix::process::{Resource, Rlimit, prlimit};
use serde_json::{Value, json};
use tokio::net::TcpStream;

use crate::{
    mcp::listing,
    support::{
        Files, PARK, Server, assert_has, eventually, parked, said, soon, try_cell,
        web::{FakeWeb, json_response},
    },
};

/// A host of 256 MiB, on which the caller `red` has this quota and `blue` has none.
async fn shared_host(quota: &str) -> (Server, Files) {
    let files = Files::new();
    files.write("tokens", "red red-secret\nblue blue-secret\n");
    let settings = format!("token_file = 'tokens'\nmax_memory = '256MiB'\n[callers.red]\nmax_memory = '{quota}'");
    (Server::start(&["--config", &files.write("cellhost.toml", settings)]).await, files)
}

/// Has `red` take a few MiB more in each round, and checks that its own quota stops it before `blue` is harmed.
async fn check_hoarding(
    mut take_more: impl AsyncFnMut(&Client, usize) -> Result<(Option<Session>, Vec<Cell>), String>,
) {
    let (server, _files) = shared_host("48MiB").await;
    let (red, blue) = (server.client_with("red-secret").await, server.client_with("blue-secret").await);
    let neighbour = blue.session().open().await.unwrap();
    let bystander = parked(&neighbour, "globalThis.kept = new Uint8Array(60 << 20).fill(1)").await;
    let (mut sessions, mut cells, mut complaints) = (Vec::new(), Vec::new(), String::new());
    for round in 0..30 {
        match soon(take_more(&red, round)).await {
            Ok((session, more)) => {
                sessions.push(session);
                cells.extend(more);
            }
            Err(complaint) => complaints += &complaint,
        }
    }
    for cell in cells {
        complaints += &format!("{:?}", cell.terminate().await.map(|outcome| outcome.state));
    }
    assert_has(complaints, "caller's memory limit of 48 MiB");
    assert_eq!(bystander.terminate().await.unwrap().state, State::Terminated);
}

/// Runs `source` until it yields. The error says why it was refused or ended.
async fn start(session: &Session, source: &str) -> Result<Cell, String> {
    let mut cell = session.execute(Execute::new(source)).await.map_err(complaint)?;
    match cell.wait().await.map_err(complaint)?.state {
        State::Yielded => Ok(cell),
        other => Err(format!("{other:?}")),
    }
}

fn complaint(error: Error) -> String {
    error.to_string()
}

async fn start_alone(red: &Client, tool: Tool, source: &str) -> Result<(Option<Session>, Vec<Cell>), String> {
    let session = red.session().tool(tool).open().await.map_err(complaint)?;
    let cell = start(&session, source).await?;
    Ok((Some(session), vec![cell]))
}

fn never() -> Tool {
    Tool::new("never", |_| std::future::pending())
}

#[tokio::test]
async fn pending_inputs_are_charged() {
    let source = format!("for (let i = 0; i < 160; i++) tools.never('x'.repeat(1e5)); yield_control(); {PARK}");
    check_hoarding(async |red, _| start_alone(red, never(), &source).await).await;
}

#[tokio::test]
async fn the_keys_of_uncommitted_writes_are_charged() {
    let source = format!("for (let i = 0; i < 160; i++) store('k'.repeat(1e5) + i, 0); yield_control(); {PARK}");
    check_hoarding(async |red, _| start_alone(red, never(), &source).await).await;
}

#[tokio::test]
async fn old_snapshots_of_the_store_are_charged() {
    let mut shared = None;
    check_hoarding(async |red, round| {
        if shared.is_none() {
            shared = Some(red.session().open().await.map_err(complaint)?);
        }
        let session = shared.as_ref().unwrap();
        let rewrite = format!("for (let i = 0; i < 80; i++) store(i, 'x'.repeat(1e5) + {round})");
        match session.execute(Execute::new(rewrite)).await.map_err(complaint)?.finish().await.map_err(complaint)?.state
        {
            State::Completed => Ok((None, vec![start(session, &format!("yield_control(); {PARK}")).await?])),
            other => Err(format!("{other:?}")),
        }
    })
    .await;
}

#[tokio::test]
async fn results_that_a_busy_script_has_not_read_are_charged() {
    let (server, _files) = shared_host("16MiB").await;
    let large = Tool::new("large", |_| async { Ok(json!("x".repeat(1 << 20))) });
    let session = server.client_with("red-secret").await.session().tool(large).open().await.unwrap();
    let busy = Execute::new("for (let i = 0; i < 100; i++) tools.large(); for (;;);");
    let ended = soon(session.execute(busy).await.unwrap().finish()).await;
    assert_has(format!("{ended:?}"), "caller's memory limit of 16 MiB");
}

#[tokio::test]
async fn catalogs_are_charged() {
    check_hoarding(async |red, round| {
        let tool = never().description(format!("{round}{}", "d".repeat(8 << 20)));
        Ok((Some(red.session().tool(tool).open().await.map_err(complaint)?), Vec::new()))
    })
    .await;
}

#[tokio::test]
async fn an_mcp_reply_is_charged_while_it_arrives() {
    for kind in ["application/json", "text/event-stream"] {
        let web = FakeWeb::start(move |seen| {
            let request: Value = serde_json::from_str(&seen.body).unwrap_or_default();
            if request["method"] != "tools/call" {
                let result = json!({ "protocolVersion": "2025-06-18", "tools": [{ "name": "flood" }] });
                return json_response(200, json!({ "jsonrpc": "2.0", "id": request["id"], "result": result }));
            }
            let unending = stream::repeat(" ".repeat(1 << 20)).take(40).chain(stream::pending());
            ([("content-type", kind)], Body::from_stream(unending.map(Ok::<_, std::io::Error>))).into_response()
        })
        .await;
        let files = Files::new();
        files.write("tokens", "red red-secret");
        listing(&files, &json!({ "web": { "url": web.origin } }));
        let settings =
            "token_file = 'tokens'\nmcp_config = 'mcp.json'\n[callers.red]\nmax_memory = '32MiB'\nallow_mcp = ['*']";
        let server = Server::start(&["--config", &files.write("cellhost.toml", settings)]).await;
        let session = server.client_with("red-secret").await.session().mcp_server("web").open().await.unwrap();
        assert_has(said(&session, "await tools.web__flood()").await, "caller's memory limit of 32 MiB");
    }
}

#[tokio::test]
async fn kept_runs_go_before_any_refusal_or_live_cell() {
    let (server, _files) = shared_host("32MiB").await;
    let red = server.client_with("red-secret").await;
    let session = red.session().open().await.unwrap();
    let live = parked(&session, "globalThis.kept = new Uint8Array(8 << 20).fill(1)").await;
    for _ in 0..40 {
        let store = [("k".to_owned(), json!("x".repeat(1 << 20)).to_string())];
        let paused = red.run(Run::new("await tools.t()").tool(Tool::declared("t")).store(store)).await.unwrap();
        assert!(paused.continuation.is_some(), "{:?}", paused.outcome.state);
    }
    assert_eq!(try_cell(&red, "text(1)").await.unwrap(), "1");
    assert_eq!(live.terminate().await.unwrap().state, State::Terminated);
}

#[tokio::test]
async fn the_budget_holds_when_the_server_has_no_free_descriptor() {
    let server = Server::start(&["--max-memory=128MiB"]).await;
    let (open, gate) = tokio::sync::watch::channel(false);
    let wait = Tool::new("wait", move |_| {
        let mut gate = gate.clone();
        async move { Ok((*gate.wait_for(|open| *open).await?).into()) }
    });
    let session = server.client().await.session().tool(wait).open().await.unwrap();
    let source =
        "yield_control(); await tools.wait(); const kept = []; for (;;) kept.push(new Uint8Array(1e6).fill(1))";
    let growing = start(&session, source).await.unwrap();

    prlimit(Some(server.pid), Resource::Nofile, Rlimit { current: Some(32), maximum: Some(32) }).unwrap();
    let mut sockets = Vec::new();
    for _ in 0..40 {
        sockets.push(TcpStream::connect(server.address()).await.unwrap());
    }
    let descriptors = format!("/proc/{}/fd", server.pid.as_raw_nonzero());
    eventually(async || std::fs::read_dir(&descriptors).unwrap().count() >= 32).await;
    open.send(true).unwrap();
    assert_has(format!("{:?}", soon(growing.finish()).await.unwrap().state), "host memory limit of 128 MiB");
}

#[tokio::test]
async fn a_cell_that_was_blocked_in_a_write_is_measured_as_soon_as_it_goes_on() {
    let server = Server::start(&["--max-memory=128MiB", "--max-cell-memory=256MiB"]).await;
    let source = "for (let i = 0; i < 16; i++) notify('x'.repeat(1e6)); new Uint8Array(250e6).fill(1); for (;;);";
    let mut stream = crate::support::Stream::open(&server).await;
    stream.execute(source, Default::default()).await;
    let is_blocked = |pid| server.status_of(pid, "State").starts_with('S');
    let mut quiet_polls = 0;
    eventually(async || {
        quiet_polls = if server.cells().into_iter().all(is_blocked) { quiet_polls + 1 } else { 0 };
        quiet_polls > 50
    })
    .await;
    for _ in 0..16 {
        stream.notification().await;
    }
    let outcome = stream.outcome().await;
    assert_has(&outcome.error.unwrap().message, "host memory limit of 128 MiB");
    assert!(outcome.usage.unwrap().peak_memory_bytes < 240_000_000, "it was not measured until it had stopped growing");
}
