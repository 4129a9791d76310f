use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Streaming, transport::Channel};

use super::{
    Server, soon,
    v1::{self, cell_service_client::CellServiceClient, session_request::Request, session_response::Response},
};

type Requests = ReceiverStream<v1::SessionRequest>;

/// A `Session` stream, message by message.
pub struct Stream {
    requests: Option<mpsc::Sender<v1::SessionRequest>>,
    pub responses: Streaming<v1::SessionResponse>,
    /// That of the latest response.
    pub request_id: String,
}

macro_rules! expecting {
    ($($method:ident: $variant:ident => $message:ident),* $(,)?) => {$(
        pub async fn $method(&mut self) -> v1::$message {
            match self.next().await {
                Some(Response::$variant(message)) => message,
                other => panic!("expected {}, got {other:?}", stringify!($variant)),
            }
        }
    )*};
}

impl Stream {
    pub async fn open(server: &Server) -> Self {
        Self::try_open(server).await.unwrap()
    }

    pub async fn try_open(server: &Server) -> tonic::Result<Self> {
        Self::open_on(server.channel().await, tonic::Request::new).await
    }

    pub async fn open_on(
        channel: Channel,
        with_headers: fn(Requests) -> tonic::Request<Requests>,
    ) -> tonic::Result<Self> {
        let (requests, queued) = mpsc::channel(16);
        let mut service = CellServiceClient::new(channel).max_decoding_message_size(64 << 20);
        let responses = service.session(with_headers(ReceiverStream::new(queued))).await?.into_inner();
        Ok(Self { requests: Some(requests), responses, request_id: String::new() })
    }

    /// Says whether the stream still takes requests.
    pub async fn send_as(&self, request_id: &str, request: Option<Request>) -> bool {
        let request = v1::SessionRequest { request_id: request_id.into(), request };
        self.requests.as_ref().unwrap().send(request).await.is_ok()
    }

    pub async fn send(&self, request: Request) {
        assert!(self.send_as("", Some(request)).await);
    }

    /// Starts a cell with the tool `t`, and returns its id.
    pub async fn execute(&mut self, source: &str, options: v1::ExecuteRequest) -> String {
        let tools = vec![v1::Tool { name: "t".into(), ..Default::default() }];
        // On a busy machine the default would pass, and put an outcome where the test expects none.
        let yield_time_ms = options.yield_time_ms.or(Some(u64::MAX));
        self.send(Request::Execute(v1::ExecuteRequest {
            source: Some(source.into()),
            tools,
            yield_time_ms,
            ..options
        }))
        .await;
        self.started().await.cell_id
    }

    pub async fn answer(&self, call: &v1::ToolCall, json: &str) {
        let (invocation_id, result) =
            (call.invocation_id.clone(), Some(v1::tool_result::Result::OutputJson(json.into())));
        self.send(Request::ToolResult(v1::ToolResult { invocation_id, result, ..Default::default() })).await;
    }

    pub fn half_close(&mut self) {
        self.requests = None;
    }

    pub async fn next(&mut self) -> Option<Response> {
        let response = soon(self.responses.message()).await.unwrap()?;
        self.request_id = response.request_id;
        response.response
    }

    expecting! {
        opened: Opened => SessionOpened,
        started: Started => CellStarted,
        call: ToolCall => ToolCall,
        cancelled: ToolCallCancelled => ToolCallCancelled,
        notification: Notification => Notification,
        outcome: Outcome => Outcome,
        closed: CellClosed => CellClosed,
        exported: StoreExported => StoreExported,
        refused: Refused => Refused,
        script_result: ScriptResult => ScriptResult,
    }
}

impl v1::Outcome {
    /// The state and the texts, as in `COMPLETED a|b`.
    pub fn summary(&self) -> String {
        let text = |content: &v1::Content| match &content.item {
            Some(v1::content::Item::Text(text)) => text.clone(),
            other => format!("{other:?}"),
        };
        let texts: Vec<_> = self.content.iter().map(text).collect();
        format!("{} {}", self.state().as_str_name().trim_start_matches("CELL_STATE_"), texts.join("|"))
            .trim_end()
            .into()
    }
}
