//! The task behind one `Session` stream.

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use tonic::Streaming;

use super::{decode, encode};
use crate::{
    caller::Caller,
    grpc::{
        DEFAULT_YIELD_MS,
        replies::Replies,
        v1::{self, session_request::Request, session_response::Response},
    },
    quota::Slot,
    refusal::{Refusal, check_optional_id},
    session::{DEFAULT_BUDGET, Delivery, Driver, Event, Execute, Host, Observation, Settings, Store},
    telemetry::Parent,
    tools::mcp::Offer,
};

/// The request that an outcome answers.
#[derive(Debug)]
struct Observer {
    request_id: String,
    /// As the caller spelled it, since a missing cell has no id of its own.
    cell_id: String,
}

struct Stream {
    driver: Driver<Observer>,
    replies: Replies<v1::SessionResponse>,
    tools: Offer,
    may_open: bool,
    parent: Parent,
}

pub async fn serve(
    host: Arc<Host>,
    (caller, parent): (Caller, Parent),
    _slot: Slot,
    mut requests: Streaming<v1::SessionRequest>,
    replies: Replies<v1::SessionResponse>,
) {
    let settings = Settings::new(host.limits.session);
    let mut closing = pin!(host.closing.clone().cancelled_owned());
    let driver = Driver::new(host, caller, settings, Store::default());
    let mut stream = Stream { driver, replies, tools: Offer::default(), may_open: true, parent };
    let mut half_closed = false;
    while !stream.driver.session.is_drained() {
        tokio::select! {
            biased;
            () = stream.replies.closed() => return,
            request = requests.message(), if !half_closed => match request {
                Ok(Some(request)) => stream.handle(request).await,
                Ok(None) => {
                    half_closed = true;
                    stream.driver.session.drain(Instant::now(), Some(DEFAULT_BUDGET));
                }
                Err(status) => return stream.replies.fail(status),
            },
            () = stream.driver.advance(&|_| Ok(())) => {}
            () = &mut closing => return stream.replies.finish(Refusal::Draining.into()),
        }
        while let Some(delivery) = stream.driver.poll_event() {
            stream.deliver(delivery);
        }
        // Reading a request stream never yields by itself, and the replies need their turn.
        tokio::task::consume_budget().await;
    }
}

impl Stream {
    async fn handle(&mut self, v1::SessionRequest { request_id, request }: v1::SessionRequest) {
        if let Err(refusal) = check_optional_id("request_id", &request_id) {
            return self.reply(String::new(), Response::Refused(refusal.into()));
        }
        match self.carry_out(&request_id, request).await {
            Ok(reply) => {
                self.may_open = false;
                reply.into_iter().for_each(|reply| self.reply(request_id.clone(), reply));
            }
            Err(refusal) => self.reply(request_id, Response::Refused(refusal.into())),
        }
    }

    /// Returns the reply, if the request has one that is known at once.
    async fn carry_out(&mut self, request_id: &str, request: Option<Request>) -> Result<Option<Response>, Refusal> {
        let (now, session) = (Instant::now(), &mut self.driver.session);
        match request
            .ok_or_else(|| Refusal::invalid("request", "is required, and must be of a kind that this host knows"))?
        {
            // Boxed, so that an idle session is no larger for it.
            Request::Open(open) => return Box::pin(self.open(open)).await.map(Some),
            Request::Execute(execute) => return self.execute(request_id, execute).map(Some),
            Request::ExportStore(_) => {
                return Ok(Some(Response::StoreExported(v1::StoreExported {
                    store: session.store().export().collect(),
                })));
            }
            Request::Wait(v1::WaitRequest { cell_id, yield_time_ms, max_output_tokens, yield_when }) => {
                let cell = decode::cell_id(&cell_id)?;
                let mut observation = observation(request_id, yield_time_ms, max_output_tokens, yield_when)?;
                observation.observer.cell_id = cell_id;
                session.observe(now, cell, observation).map_err(|_| Refusal::AlreadyObserved)?;
            }
            Request::YieldNow(request) => session.yield_now(now, decode::cell_id(&request.cell_id)?),
            Request::Terminate(v1::TerminateRequest { cell_id, max_output_tokens }) => {
                let (cell, budget) = (decode::cell_id(&cell_id)?, decode::budget(max_output_tokens));
                session.terminate(now, cell, Observer { request_id: request_id.into(), cell_id }, now, Some(budget));
            }
            Request::ToolResult(result) => {
                let (invocation, result) = decode::tool_result(result)?;
                session.complete(invocation, result)?;
            }
        }
        Ok(None)
    }

    /// No cell is open yet, so nothing waits while MCP servers start.
    async fn open(&mut self, request: v1::OpenRequest) -> Result<Response, Refusal> {
        if !self.may_open {
            return Err(Refusal::OutOfOrder("open must be the first request of a session"));
        }
        let (host, caller) = (self.driver.host.clone(), self.driver.session.caller().clone());
        host.admit_work(&caller)?;
        let limits = decode::limits(request.limits, &host.limits)?;
        let store = Store::import(request.store, limits.store_bytes)?;
        let own = decode::catalog(request.tools, &caller)?;
        let (toolbox, unavailable) = host.mcp.connect(&caller, &request.mcp_servers).await?;
        let mut tools = Offer::new(own, toolbox.as_ref());
        tools.catalog(&caller)?;
        let settings = Settings {
            fails_stalled: request.fail_stalled_cells,
            checks_inputs: !request.skip_input_validation,
            ..Settings::new(limits)
        };
        (self.tools, self.driver) = (tools, Driver::new(host, caller, settings, store).with_toolbox(toolbox));
        Ok(Response::Opened(encode::opened(&limits, unavailable)))
    }

    fn execute(&mut self, request_id: &str, request: v1::ExecuteRequest) -> Result<Response, Refusal> {
        let observation =
            observation(request_id, request.yield_time_ms, request.max_output_tokens, request.yield_when)?;
        check_optional_id("execution_id", &request.execution_id)?;
        check_optional_id("tool_call_id", &request.tool_call_id)?;
        let catalog = match (request.no_tools, request.tools.is_empty()) {
            (true, false) => return Err(Refusal::invalid("no_tools", "cannot be set together with tools")),
            (true, true) => Arc::default(),
            (false, true) => self.tools.catalog(self.driver.session.caller())?,
            (false, false) => decode::catalog(request.tools, self.driver.session.caller())?,
        };
        let execute = Execute {
            execution_id: Some(request.execution_id)
                .filter(|id| !id.is_empty())
                .unwrap_or_else(decode::new_execution_id),
            tool_call_id: request.tool_call_id,
            source: decode::source(request.source)?,
            catalog,
            slot: self.driver.host.admit_cell(self.driver.session.caller())?,
            parent: Some(self.parent.clone()),
            journal: None,
        };
        let execution = self.driver.session.execute_observed(observation.arrived, execute, observation)?;
        Ok(Response::Started(v1::CellStarted {
            execution_id: execution.id.to_string(),
            cell_id: execution.cell.to_string(),
        }))
    }

    fn deliver(&self, Delivery { event, credit }: Delivery<Observer>) {
        let mut request_id = String::new();
        let response = match event {
            Event::Call(call) => Response::ToolCall(encode::call(&call)),
            Event::CallCancelled { execution, invocation } => Response::ToolCallCancelled(v1::ToolCallCancelled {
                invocation_id: invocation.to_string(),
                execution_id: execution.id.to_string(),
                cell_id: execution.cell.to_string(),
            }),
            Event::Notification { execution, id, text } => Response::Notification(v1::Notification {
                notification_id: id.to_string(),
                execution_id: execution.id.to_string(),
                cell_id: execution.cell.to_string(),
                call_id: execution.tool_call_id.clone(),
                text,
            }),
            Event::Outcome(observer, outcome) => {
                let mut cell_id = outcome.execution.as_ref().map(|execution| execution.cell.to_string());
                if let Some(observer) = observer {
                    (request_id, cell_id) = (observer.request_id, cell_id.or(Some(observer.cell_id)));
                }
                let limits = &self.driver.session.settings().limits;
                Response::Outcome(encode::outcome(cell_id.unwrap_or_default(), *outcome, limits))
            }
            Event::Closed { execution, final_sequence } => Response::CellClosed(v1::CellClosed {
                execution_id: execution.id.to_string(),
                cell_id: execution.cell.to_string(),
                final_tool_call_sequence: final_sequence,
            }),
        };
        self.replies.send(v1::SessionResponse { request_id, response: Some(response) }, credit);
    }

    fn reply(&self, request_id: String, response: Response) {
        self.replies.send(v1::SessionResponse { request_id, response: Some(response) }, None);
    }
}

fn observation(
    request_id: &str,
    yield_time_ms: Option<u64>,
    max_output_tokens: Option<u64>,
    yield_when: i32,
) -> Result<Observation<Observer>, Refusal> {
    Ok(Observation {
        observer: Observer { request_id: request_id.into(), cell_id: String::new() },
        arrived: Instant::now(),
        yield_after: Duration::from_millis(yield_time_ms.unwrap_or(DEFAULT_YIELD_MS)),
        yield_when: decode::yield_when(yield_when)?,
        budget: Some(decode::budget(max_output_tokens)),
    })
}
