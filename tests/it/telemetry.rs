//! Metrics, logs and spans.

use axum::{Router, routing::post};
use serde_json::Value;
use tokio::{net::TcpListener, sync::mpsc};
use tonic::Request;

use crate::support::{
    Server, Stream, assert_has, cellhost,
    codex::Codex,
    eventually,
    fake::Fake,
    http_get, parked,
    turns::{Events, prompt},
};

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const CALLER_SPAN: &str = "00f067aa0ba902b7";

fn traced<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("traceparent", format!("00-{TRACE}-{CALLER_SPAN}-01").parse().unwrap());
    request
}

#[tokio::test]
async fn metrics_count_what_happened_and_logs_quote_none_of_it() {
    let (server, mut log) = Server::start_logged(&["--metrics-listen=127.0.0.1:0", "--max-cell-memory=16MiB"]).await;
    let url = log.url_of("metrics").await;
    for source in ["text(await tools.echo('PRIVATE'))", "await tools.fail('PRIVATE')", "'PRIVATE'.repeat(9e6)"] {
        server.run(source).await;
    }
    let session = server.session().await;
    let cell = parked(&session, "").await;
    eventually(async || http_get(&url, "/metrics").await.contains("cellhost_open_sessions 1\n")).await;
    let metrics = http_get(&url, "/metrics").await;
    for line in [
        r#"cellhost_cells_total{outcome="completed"} 1"#,
        r#"cellhost_cells_total{outcome="exception"} 1"#,
        r#"cellhost_cells_total{outcome="memory_limit"} 1"#,
        r#"cellhost_limits_hit_total{limit="memory"} 1"#,
        r#"cellhost_tool_calls_total{outcome="failed"} 1"#,
        "cellhost_cell_duration_seconds_count 3",
        "cellhost_open_cells 1",
    ] {
        assert!(metrics.lines().any(|found| found == line), "{line} is not in {metrics}");
    }
    assert!(!http_get(&server.url, "/metrics").await.contains("cellhost_"), "only their own listener has them");
    drop(cell);
    server.stop().await;
    for entry in log.whole().await {
        assert!(entry["level"].is_string() && !entry.to_string().contains("PRIVATE"), "{entry}");
    }
}

#[tokio::test]
async fn spans_continue_the_callers_trace() {
    let (collector, (collect, mut batches)) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), mpsc::channel(99));
    let endpoint = format!("http://{}", collector.local_addr().unwrap());
    let routes = Router::new().route("/v1/traces", post(async move |body: String| collect.send(body).await.unwrap()));
    tokio::spawn(axum::serve(collector, routes).into_future());
    let mut fake = Fake::start().await;
    let host = fake.host(&["--otel-trace-exporter", &endpoint]).await;

    let mut stream = Stream::open_on(host.channel().await, traced).await.unwrap();
    stream.execute("await tools.t()", Default::default()).await;
    let call = stream.call().await;
    stream.answer(&call, "1").await;
    stream.outcome().await;
    let mut agents = host.agents().await;
    let (turn, ()) = tokio::join!(agents.run_turn(traced(prompt("", "hi"))), async {
        fake.accept("A").await;
        fake.end("A", "completed");
    });
    Events::new(turn.unwrap().into_inner()).result().await;
    host.stop().await;

    let mut spans = Vec::new();
    while let Ok(batch) = batches.try_recv() {
        let batch: Value = serde_json::from_str(&batch).unwrap();
        spans.extend(batch["resourceSpans"][0]["scopeSpans"][0]["spans"].as_array().unwrap().clone());
    }
    let traced = |name| {
        let found = spans.iter().find(|span| span["name"] == name && span["traceId"] == TRACE);
        found.unwrap_or_else(|| panic!("no {name} in {spans:?}"))
    };
    assert_eq!(traced("cell")["parentSpanId"], CALLER_SPAN);
    assert_eq!(traced("tool_call")["parentSpanId"], traced("cell")["spanId"]);
    assert_eq!(traced("turn")["parentSpanId"], CALLER_SPAN);
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn turns_and_tokens_are_counted_and_prompts_are_not_logged() {
    let codex = Codex::set_up().await;
    let flags = ["--metrics-listen=127.0.0.1:0", "--codex", codex.program.to_str().unwrap()];
    let (host, mut log) = Server::spawn_logged(codex.isolate(&mut cellhost()), &flags).await;
    assert_eq!(host.run_turn(prompt("k", "PRIVATE")).await.unwrap().ending().await, "COMPLETED PRIVATE");
    let metrics = http_get(&log.url_of("metrics").await, "/metrics").await;
    assert_has(&metrics, "cellhost_turns_total{outcome=\"completed\"} 1\n");
    assert_has(&metrics, "cellhost_tokens_total{kind=\"input\"} 20\n");
    host.stop().await;
    assert!(!format!("{:?}", log.whole().await).contains("PRIVATE"));
}
