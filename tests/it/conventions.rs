//! What gRPC's and OpenTelemetry's conventions ask of a server.

use axum::{body::Bytes, http::HeaderMap};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tokio::net::TcpStream;
use tonic::{Code, codec::CompressionEncoding::Gzip};
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};

use crate::support::{
    PARK, Server, assert_has, cellhost, eventually, run_request, soon, try_cell,
    v1::{self, session_request::Request, session_response::Response},
    web::FakeWeb,
};

#[tokio::test]
async fn gzip_is_accepted_up_to_the_message_size() {
    let server = Server::start(&["--max-message-size=1MiB"]).await;
    let mut service = server.service().await.send_compressed(Gzip);
    let outcome = service.run(run_request("text(1)")).await.unwrap().into_inner().outcome;
    assert_eq!(outcome.unwrap().summary(), "COMPLETED 1");

    let execute = Request::Execute(v1::ExecuteRequest { source: Some(String::new()), ..Default::default() });
    let requests = tokio_stream::once(v1::SessionRequest { request: Some(execute), ..Default::default() });
    let first = service.session(requests).await.unwrap().into_inner().message().await.unwrap().unwrap();
    assert!(matches!(first.response, Some(Response::Started(_))));

    let before = server.mebibytes("VmHWM");
    let refusal = service.run(run_request(&" ".repeat(32 << 20))).await.unwrap_err();
    assert_has(refusal.message(), "message size limit of 1 MiB");
    assert!(server.mebibytes("VmHWM") < before + 16);
}

/// tonic's client would enforce the deadline itself, so this speaks HTTP/2 directly.
async fn send_with_timeout(server: &Server, method: &str, message: impl Message) -> hyper::Response<Incoming> {
    send(server, method, message, "200m").await
}

async fn send(server: &Server, method: &str, message: impl Message, timeout: &str) -> hyper::Response<Incoming> {
    let socket = TokioIo::new(TcpStream::connect(server.address()).await.unwrap());
    let (mut sender, connection) = hyper::client::conn::http2::handshake(TokioExecutor::new(), socket).await.unwrap();
    tokio::spawn(connection);
    let framed = [&[0][..], &(message.encoded_len() as u32).to_be_bytes(), &message.encode_to_vec()].concat();
    let request = hyper::Request::post(format!("{}/cellhost.v1.CellService/{method}", server.url))
        .header("content-type", "application/grpc")
        .header("grpc-timeout", timeout);
    soon(sender.send_request(request.body(Full::new(Bytes::from(framed))).unwrap())).await.unwrap()
}

async fn status_of(response: hyper::Response<Incoming>) -> String {
    let (head, body) = response.into_parts();
    let trailers = soon(body.collect()).await.unwrap().trailers().cloned();
    trailers.unwrap_or(head.headers)["grpc-status"].to_str().unwrap().into()
}

#[tokio::test]
async fn a_deadline_ends_the_request_and_its_work() {
    let (server, exceeded) =
        (Server::start(&["--max-cells=1", "--max-sessions=1"]).await, (Code::DeadlineExceeded as i32).to_string());
    let (client, execute) = (
        server.client().await,
        v1::ExecuteRequest { source: Some("for (;;) notify('x'.repeat(1e6))".into()), ..Default::default() },
    );
    assert_eq!(status_of(send_with_timeout(&server, "Run", run_request(PARK)).await).await, exceeded);
    eventually(async || try_cell(&client, "").await.is_ok()).await;
    let request = v1::SessionRequest { request: Some(Request::Execute(execute)), ..Default::default() };
    // The session of the cell above may still hold the only slot. A refusal has its status in the headers.
    let admitted = async {
        loop {
            let response = send_with_timeout(&server, "Session", request.clone()).await;
            if !response.headers().contains_key("grpc-status") {
                break response;
            }
        }
    };
    let unread = soon(admitted).await;
    eventually(async || try_cell(&client, "").await.is_ok()).await;
    assert_eq!(status_of(unread).await, exceeded);
}

#[tokio::test]
async fn headers_come_before_the_work_and_after_the_refusals() {
    let server = Server::start(&[]).await;
    let client = server.client().await;
    let paused = client.run(crate::runs::run_of(&format!("await tools.t(); {PARK}"))).await.unwrap();
    let result = v1::ToolResult {
        invocation_id: crate::runs::calls(&paused)[0].invocation_id.clone(),
        result: Some(v1::tool_result::Result::OutputJson("1".into())),
        ..Default::default()
    };
    let resume =
        v1::ResumeRequest { continuation: paused.continuation.unwrap(), results: vec![result], ..Default::default() };
    // These scripts never end, so only early headers can come without a status.
    for accepted in [send(&server, "Run", run_request(PARK), "1H").await, send(&server, "Resume", resume, "1H").await] {
        assert!(!accepted.headers().contains_key("grpc-status"), "{accepted:?}");
    }
    let unknown_server = v1::RunRequest { mcp_servers: vec!["none".into()], ..run_request("") };
    assert!(send(&server, "Run", unknown_server, "1H").await.headers().contains_key("grpc-status"));
}

#[tokio::test]
async fn watching_the_health_of_an_unknown_service_says_so() {
    let server = Server::start(&[]).await;
    let (mut health, request) =
        (HealthClient::new(server.channel().await), HealthCheckRequest { service: "no".into() });
    let mut watched = health.watch(request.clone()).await.unwrap().into_inner();
    assert_eq!(watched.message().await.unwrap().unwrap().status(), ServingStatus::ServiceUnknown);
    assert_eq!(health.check(request).await.unwrap_err().code(), Code::NotFound);
}

/// What a collector gets from a host with these variables, for one traced run.
async fn exported(variables: &[(&str, &str)]) -> Option<(HeaderMap, String)> {
    let collector = FakeWeb::start(|_| Default::default()).await;
    let mut command = cellhost();
    command.env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.origin).envs(variables.iter().copied());
    let server = Server::spawn(command.args(["serve", "--listen=grpc://127.0.0.1:0"])).await;
    let mut request = tonic::Request::new(run_request(""));
    let headers = request.metadata_mut();
    headers.insert("traceparent", "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01".parse().unwrap());
    headers.insert("tracestate", "vendor=its-state".parse().unwrap());
    server.service().await.run(request).await.unwrap();
    server.stop().await;
    let first = collector.seen.lock().iter().find(|seen| seen.line == "POST /v1/traces").cloned();
    first.map(|seen| (seen.headers, seen.body))
}

#[tokio::test]
async fn the_standard_variables_set_up_traces() {
    let named = [("OTEL_SERVICE_NAME", "my-cells"), ("OTEL_EXPORTER_OTLP_HEADERS", "x-key=sesame")];
    let (headers, body) = exported(&named).await.unwrap();
    assert!(headers["content-type"] == "application/x-protobuf" && headers["x-key"] == "sesame", "{headers:?}");
    assert_has(&body, "my-cells");
    assert_has(&body, "vendor=its-state");

    let (headers, _) = exported(&[("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")]).await.unwrap();
    assert_eq!(headers["content-type"], "application/json");
    for off in [("OTEL_SDK_DISABLED", "true"), ("OTEL_TRACES_EXPORTER", "none"), ("OTEL_TRACES_SAMPLER", "always_off")]
    {
        assert!(exported(&[off]).await.is_none(), "{off:?}");
    }
}
