//! Codex's wire: what the adapter adds to the session's rules.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tonic::{Code, Streaming, metadata::AsciiMetadataValue, transport::Channel};

use crate::support::{
    PARK, Server, assert_has, eventually, soon,
    wire::{
        self, code_mode_host_client::CodeModeHostClient, execute_event, execution_outcome, session_event::Event,
        wait_response,
    },
};

const ROUTE: &str = "x-code-mode-route";

pub struct Lease {
    rpc: CodeModeHostClient<Channel>,
    id: String,
    pub route: AsciiMetadataValue,
    events: Streaming<wire::SessionEvent>,
}

fn summary(outcome: wire::ExecutionOutcome) -> String {
    let state = match outcome.outcome.unwrap() {
        execution_outcome::Outcome::Yielded(_) => "yielded".into(),
        execution_outcome::Outcome::Terminated(_) => "terminated".into(),
        execution_outcome::Outcome::Completed(end) => {
            end.error_text.map_or("completed".into(), |error| format!("failed({error})"))
        }
    };
    let texts = outcome.content_items.into_iter().filter_map(|content| match content.item? {
        wire::content_item::Item::Text(item) => Some(item.text),
        _ => None,
    });
    [state].into_iter().chain(texts).collect::<Vec<_>>().join(" ")
}

fn tool(name: &str) -> wire::ToolDefinition {
    let tool_name = Some(wire::ToolName { name: name.into(), namespace: None });
    wire::ToolDefinition { name: name.into(), tool_name, kind: wire::ToolKind::Function.into(), ..Default::default() }
}

impl Lease {
    pub async fn open(server: &Server, request: wire::OpenSessionRequest) -> Self {
        Self::open_on(server.channel().await, request).await.unwrap()
    }

    pub async fn open_on(channel: Channel, request: wire::OpenSessionRequest) -> tonic::Result<Self> {
        let mut rpc = CodeModeHostClient::new(channel).max_decoding_message_size(64 << 20);
        let (headers, mut events, _) = rpc.open_session(request).await?.into_parts();
        let Some(Event::Opened(opened)) = events.message().await.unwrap().unwrap().event else { panic!() };
        Ok(Self { rpc, id: opened.session_id, route: headers.get(ROUTE).unwrap().clone(), events })
    }

    /// Runs a cell as Codex does behind a proxy.
    pub async fn run_routed(&mut self, source: &str) -> tonic::Result<String> {
        let mut request = tonic::Request::new(self.request(source));
        request.metadata_mut().insert(ROUTE, self.route.clone());
        let mut events = self.rpc.execute(request).await?.into_inner();
        events.message().await?;
        Ok(outcome(events).await)
    }

    async fn event(&mut self) -> Option<Event> {
        soon(self.events.message()).await.unwrap()?.event
    }

    fn request(&self, source: &str) -> wire::ExecuteRequest {
        wire::ExecuteRequest {
            session_id: self.id.clone(),
            execution_id: uuid::Uuid::new_v4().to_string(),
            tool_call_id: "call".into(),
            source: source.into(),
            enabled_tools: vec![tool("a"), tool("b")],
            yield_time_ms: Some(u64::MAX),
            ..Default::default()
        }
    }

    async fn start(&mut self, request: wire::ExecuteRequest) -> Result<Streaming<wire::ExecuteEvent>, Code> {
        let mut events = self.rpc.execute(request).await.map_err(|status| status.code())?.into_inner();
        assert!(matches!(events.message().await.unwrap().unwrap().event, Some(execute_event::Event::Started(_))));
        Ok(events)
    }

    async fn execute(&mut self, request: wire::ExecuteRequest) -> Result<String, Code> {
        Ok(outcome(self.start(request).await?).await)
    }

    pub async fn run(&mut self, source: &str) -> String {
        self.execute(self.request(source)).await.unwrap()
    }

    async fn wait(&mut self, cell_id: &str, wait_id: &str) -> Result<String, Code> {
        let (session_id, cell_id, wait_id) = (self.id.clone(), cell_id.into(), wait_id.into());
        let request =
            wire::WaitRequest { session_id, cell_id, wait_id, yield_time_ms: u64::MAX, max_output_tokens: None };
        let response = soon(self.rpc.wait(request)).await.map_err(|status| status.code())?;
        let held =
            if response.metadata().contains_key("codex-code-mode-result-buffered-for-ns") { "held " } else { "" };
        Ok(match response.into_inner().state.unwrap() {
            wait_response::State::LiveCell(outcome) => format!("{held}{}", summary(outcome)),
            wait_response::State::MissingCell(outcome) => format!("{held}missing {}", summary(outcome)),
        })
    }

    async fn subscribe(&mut self, name: &str) -> Streaming<wire::ToolCall> {
        let tool_names = vec![wire::ToolName { name: name.into(), namespace: Some("functions".into()) }];
        let request =
            wire::SubscribeToToolCallsRequest { session_id: self.id.clone(), tool_names, heartbeat_interval_s: 0 };
        self.rpc.subscribe_to_tool_calls(request).await.unwrap().into_inner()
    }
}

async fn outcome(mut events: Streaming<wire::ExecuteEvent>) -> String {
    let Some(execute_event::Event::Outcome(outcome)) = soon(events.message()).await.unwrap().unwrap().event else {
        panic!()
    };
    summary(outcome)
}

#[tokio::test]
async fn a_dropped_subscription_rejects_only_its_own_calls() {
    let server = Server::start(&[]).await;
    let mut lease = Lease::open(&server, Default::default()).await;
    assert_has(lease.run("await tools.a()").await, "failed(no code-mode tool subscription");
    let (mut first, mut second) = (lease.subscribe("a").await, lease.subscribe("b").await);
    let source = "for (const r of await Promise.allSettled([tools.a(), tools.b()])) text(r.value ?? typeof r.reason)";
    let events = lease.start(lease.request(source)).await.unwrap();
    first.message().await.unwrap();
    let invocation_id = second.message().await.unwrap().unwrap().invocation_id;
    drop(first);
    let succeeded = wire::ToolCallSucceeded { output_json: "7".into(), result_format: 0 };
    let answer = Some(wire::complete_tool_call_request::Outcome::Succeeded(succeeded));
    let request = wire::CompleteToolCallRequest { session_id: lease.id.clone(), invocation_id, outcome: answer };
    lease.rpc.complete_tool_call(request).await.unwrap();
    assert_eq!(outcome(events).await, "completed string 7");
}

#[tokio::test]
async fn an_unawaited_last_call_is_always_sent() {
    let server = Server::start(&[]).await;
    let mut lease = Lease::open(&server, Default::default()).await;
    let mut calls = lease.subscribe("a").await;
    for _ in 0..30 {
        lease.run("tools.a()").await;
        let invocation_id = soon(calls.message()).await.unwrap().unwrap().invocation_id;
        assert_eq!(lease.event().await, Some(Event::ToolCallCancelled(wire::ToolCallCancelled { invocation_id })));
        assert!(matches!(lease.event().await, Some(Event::CellClosed(closed)) if closed.final_tool_call_sequence == 1));
    }
}

#[tokio::test]
async fn cancels_and_yields_may_overtake_their_requests() {
    use wire::yield_observation_request::Observation;
    let server = Server::start(&[]).await;
    let mut lease = Lease::open(&server, Default::default()).await;
    let request = lease.request(PARK);
    for observation in [Observation::ExecutionId(request.execution_id.clone()), Observation::WaitId("w".into())] {
        let request = wire::YieldObservationRequest { session_id: lease.id.clone(), observation: Some(observation) };
        lease.rpc.yield_observation(request).await.unwrap();
    }
    lease.rpc.cancel_wait(wire::CancelWaitRequest { session_id: lease.id.clone(), wait_id: "c".into() }).await.unwrap();
    assert_eq!(lease.execute(request).await.unwrap(), "yielded");
    assert_eq!(lease.wait("1", "c").await, Err(Code::Cancelled));
    assert_eq!(lease.wait("1", "w").await.unwrap(), "yielded");
    assert_eq!(lease.wait("1", "w").await, Err(Code::AlreadyExists));
    assert_eq!(lease.wait("01", "x").await.unwrap(), "missing failed(exec cell 01 not found)");
    assert_eq!(lease.run("yield_control(); text(1)").await, "yielded");
    assert_eq!(lease.wait("2", "y").await.unwrap(), "held completed 1");
}

#[tokio::test]
async fn the_highest_catalog_revision_is_cached() {
    let server = Server::start(&[]).await;
    let mut lease = Lease::open(&server, Default::default()).await;
    let steps =
        [(2, "", None), (2, "x", Some("x")), (1, "y", Some("y")), (2, "", Some("x")), (2, "z", None), (0, "x", None)];
    for (revision, name, expected) in steps {
        let enabled_tools = [name].into_iter().filter(|name| !name.is_empty()).map(tool).collect();
        let request = wire::ExecuteRequest {
            catalog_revision: Some(revision),
            enabled_tools,
            ..lease.request("text(ALL_TOOLS[0].name)")
        };
        assert_eq!(
            lease.execute(request).await,
            expected.map(|name| format!("completed {name}")).ok_or(Code::FailedPrecondition)
        );
    }
}

#[tokio::test]
async fn limits_end_a_cell_with_an_outcome_that_says_so() {
    let server = Server::start(&["--max-message-size", "1MiB"]).await;
    let limits = wire::CellLimits { max_yield_time_ms: None, max_heap_size_bytes: Some(32 << 20) };
    let mut lease =
        Lease::open(&server, wire::OpenSessionRequest { cell_execution_limits: Some(limits), ..Default::default() })
            .await;
    assert_has(lease.run("new ArrayBuffer(40 << 20)").await, "memory limit of 32 MiB");
    assert_has(
        lease.run("text('kept'); for (;;) text('x'.repeat(999))").await,
        "unread output limit of 512.0 KiB) kept x",
    );
    let cut = lease.run("text('x'.repeat(5e5)); throw 'e'.repeat(5e6)").await;
    assert!(cut.len() < 1 << 20 && cut.contains("cut to fit the message size limit"));

    let truncating = wire::OpenSessionRequest {
        output_truncation: Some(wire::OutputTruncation::Server.into()),
        ..Default::default()
    };
    let mut lease = Lease::open(&server, truncating).await;
    assert_eq!(lease.run("text(1); throw 'e'").await, "failed(e) 1 Script error:\ne");
}

#[tokio::test]
async fn dropping_a_stream_ends_what_it_stands_for() {
    let server = Server::start(&[]).await;
    let mut lease =
        Lease::open(&server, wire::OpenSessionRequest { heartbeat_interval_s: 1, ..Default::default() }).await;
    assert_eq!(lease.event().await, Some(Event::Heartbeat(wire::Empty {})));
    drop(lease.start(lease.request(PARK)).await);
    while !matches!(lease.event().await, Some(Event::CellClosed(_))) {}
    let Lease { mut rpc, id, events, .. } = lease;
    drop(events);
    let probe = wire::CancelWaitRequest { session_id: id, wait_id: "w".into() };
    eventually(async || rpc.cancel_wait(probe.clone()).await.is_err_and(|status| status.code() == Code::NotFound))
        .await;
    let metrics = rpc.get_process_metrics(wire::Empty {}).await.unwrap().into_inner();
    assert_eq!(metrics.process_id as i32, server.pid.as_raw_nonzero().get());
}

#[tokio::test]
async fn only_the_health_probe_speaks_http_1() {
    let server = Server::start(&[]).await;
    for (path, expected) in [("/healthz", "HTTP/1.1 200"), ("/other", "HTTP/1.1 505")] {
        let (mut socket, mut start) = (tokio::net::TcpStream::connect(server.address()).await.unwrap(), [0; 12]);
        socket.write_all(format!("GET {path} HTTP/1.1\r\nHost: x\r\n\r\n").as_bytes()).await.unwrap();
        socket.read_exact(&mut start).await.unwrap();
        assert_eq!(str::from_utf8(&start), Ok(expected));
    }
}
