//! The task behind one `Session` stream.

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::{BufMut, Bytes};
use futures_util::stream::unfold;
use http_body_util::StreamBody;
use hyper::body::Frame;
use prost::Message;
use tokio_stream::StreamExt;
use tonic::{Status, body::Body};

use super::{decode, encode};
use crate::{
    admission::{Caller, Refusal, Slot, check_optional_id},
    grpc::{
        DEFAULT_YIELD_MS,
        intake::{HEADER_BYTES, Intake, Received},
        lists::next_field,
        outflow::{self, trailers},
        replies::{self, Replies},
        v1::{self, session_request::Request, session_response::Response},
    },
    host::{Delivery, Driver},
    plumbing::heavy,
    runs::{Rested, Runs, Suspensions},
    session::{DEFAULT_BUDGET, Event, Execute, Execution, Observation, SessionOptions, Store},
    upstreams::SessionCatalog,
    telemetry::Parent,
};

/// The request that an outcome answers.
#[derive(Debug)]
struct Observer {
    request_id: String,
    /// The cell id as the caller wrote it. The outcome for a missing cell has no id of its own to echo.
    cell_id: String,
}

struct Stream {
    driver: Driver<Observer>,
    /// Each reply is already encoded, with its gRPC header.
    replies: Replies<Bytes>,
    tools: SessionCatalog,
    suspensions: Suspensions,
    may_open: bool,
    parent: Parent,
}

pub fn open_session(
    runs: Arc<Runs>,
    origin: (Caller, Parent),
    requests: Intake,
) -> Result<hyper::Response<Body>, Status> {
    let slot = runs.host.admit_session(&origin.0)?;
    let (replies, queued) = replies::channel(origin.0.memory());
    tokio::spawn(serve(runs, origin, slot, Box::new(requests), replies));
    let frames = unfold(Some(queued), async |queued| {
        let mut queued = queued?;
        Some(match queued.next().await.unwrap_or_else(|| Err(Status::ok(""))) {
            Ok(message) => (Ok(Frame::data(message)), Some(queued)),
            Err(status) => (trailers(&status), None),
        })
    });
    Ok(outflow::response(Body::new(StreamBody::new(frames))))
}

async fn serve(
    runs: Arc<Runs>,
    (caller, parent): (Caller, Parent),
    _slot: Slot,
    mut requests: Box<Intake>,
    replies: Replies<Bytes>,
) {
    // The response's headers leave before any cell starts. `admission/acceptance.rs` says why.
    tokio::task::yield_now().await;
    let (host, suspensions) = (runs.host.clone(), Suspensions::new(runs));
    let settings = SessionOptions::new(host.limits.session);
    let mut closing = pin!(host.closing.clone().cancelled_owned());
    let driver = Driver::new(host, caller, settings, Store::default());
    let mut stream = Stream { driver, replies, tools: SessionCatalog::default(), suspensions, may_open: true, parent };
    let mut half_closed = false;
    while !stream.driver.session.is_drained() {
        tokio::select! {
            biased;
            () = stream.replies.closed() => return,
            request = requests.next(), if !half_closed => match request {
                Ok(Some(Received::Message(message))) => {
                    let bytes = message.bytes();
                    let decoded = heavy::run(bytes, || message.map(|bytes| v1::SessionRequest::decode(bytes.slice(HEADER_BYTES..))));
                    // Release the message's memory charge. The parts of the request that are kept get their own
                    // charges.
                    match decoded.release() {
                        Ok(request) => Box::pin(heavy::drive(bytes, stream.handle(request))).await,
                        Err(error) => return stream.replies.fail(Status::internal(error.to_string())),
                    }
                }
                Ok(Some(Received::Refused { refusal, start })) => {
                    stream.reply(request_id_in(&start), Response::Refused(refusal.into()));
                }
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
            heavy::run(delivery.event.bytes(), || stream.deliver(delivery));
        }
        // Reading a request stream never yields to the runtime by itself, so yield here to let the replies be sent.
        tokio::task::consume_budget().await;
    }
}

/// Reads the `request_id` from the first bytes of a request that was not decoded. Encoders write that field first,
/// because it has the lowest field number.
fn request_id_in(mut start: &[u8]) -> String {
    let id = next_field(&mut start).filter(|&(number, _)| number == 1);
    id.and_then(|(_, id)| str::from_utf8(id).ok()).unwrap_or_default().into()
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
            Request::Open(open) => return Box::pin(self.open(open)).await.map(Some),
            Request::Execute(execute) => return self.execute(request_id, execute).map(Some),
            Request::ExportStore(_) => self.export_store(request_id)?,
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
                let (invocation, answer) = decode::tool_result(result)?;
                self.driver.answer(invocation, answer)?;
            }
            Request::Suspend(v1::SuspendRequest { cell_id, max_output_tokens }) => {
                self.suspensions.suspend(
                    session,
                    decode::cell_id(&cell_id)?,
                    request_id,
                    decode::budget(max_output_tokens),
                )?;
            }
            Request::Resume(resume) => return Box::pin(self.resume(request_id, resume)).await.map(Some),
        }
        Ok(None)
    }

    /// A caller that is short of memory can still export its store, but cannot pile up unread copies of it.
    fn export_store(&self, request_id: &str) -> Result<(), Refusal> {
        let Driver { host, session, .. } = &self.driver;
        if let Some(limit) = self.replies.is_lagging().then(|| host.memory_exhausted(session.caller(), 0)).flatten() {
            return Err(Refusal::Exhausted(limit));
        }
        let store = session.store();
        let _copy = session.caller().memory().charge(store.bytes());
        heavy::run(store.memory_bytes(), || {
            self.reply(request_id.into(), Response::StoreExported(v1::StoreExported { store: store.export() }));
        });
        Ok(())
    }

    /// Waiting here for MCP servers to start holds up nothing else, because no cell is open yet.
    async fn open(&mut self, request: v1::OpenRequest) -> Result<Response, Refusal> {
        if !self.may_open {
            return Err(Refusal::OutOfOrder("open must be the first request of a session"));
        }
        let (host, caller) = (self.driver.host.clone(), self.driver.session.caller().clone());
        host.admit_work(&caller)?;
        let limits = decode::limits(request.limits).grant(&host.limits)?;
        let defaults = SessionOptions::under(decode::rules(request.edition)?, limits);
        let store = host.import_store(&caller, request.store, limits.store_bytes)?;
        let own = decode::catalog(request.tools, &caller)?;
        let (toolbox, unavailable) = host
            .connect_upstreams(&caller, &crate::upstreams::Credentials::new(request.credentials)?, &request.mcp_servers)
            .await?;
        let mut tools = SessionCatalog::new(own, toolbox.as_ref());
        tools.catalog(&caller)?;
        // Check again, because the store and the tools are now charged and may have put the caller over its quota.
        host.admit_work(&caller)?;
        let settings = SessionOptions {
            fails_stalled: request.fail_stalled_cells || defaults.fails_stalled,
            checks_inputs: defaults.checks_inputs && !request.skip_input_validation,
            can_approve: request.can_approve,
            ..defaults
        };
        (self.tools, self.driver) = (tools, Driver::new(host, caller, settings, store).with_toolbox(toolbox));
        Ok(Response::Opened(encode::opened(
            &settings.limits,
            unavailable,
            self.driver.dispatcher.gate.scope.id().into(),
        )))
    }

    fn execute(&mut self, request_id: &str, request: v1::ExecuteRequest) -> Result<Response, Refusal> {
        let observation =
            observation(request_id, request.yield_time_ms, request.max_output_tokens, request.yield_when)?;
        check_optional_id("tool_call_id", &request.tool_call_id)?;
        let catalog = match (request.no_tools, request.tools.is_empty()) {
            (true, false) => return Err(Refusal::invalid("no_tools", "cannot be set together with tools")),
            (true, true) => Arc::default(),
            (false, true) => self.tools.catalog(self.driver.session.caller())?,
            (false, false) => decode::catalog(request.tools, self.driver.session.caller())?,
        };
        let execute = Execute {
            tool_call_id: request.tool_call_id,
            source: decode::source(request.source)?,
            catalog,
            ..self.admit(request.execution_id)?
        };
        let execution = if request.suspendable {
            self.suspensions.execute(&mut self.driver.session, execute, observation)?
        } else {
            self.driver.session.execute_observed(observation.arrived, execute, observation)?
        };
        Ok(started(&execution))
    }

    async fn resume(&mut self, request_id: &str, request: v1::ResumeCellRequest) -> Result<Response, Refusal> {
        let observation =
            observation(request_id, request.yield_time_ms, request.max_output_tokens, request.yield_when)?;
        let (brought, execute) =
            ((request.continuation, decode::tool_results(request.results)?), self.admit(request.execution_id)?);
        Ok(started(&*self.suspensions.resume(&mut self.driver, brought, execute, observation).await?))
    }

    /// A cell that has its id and its slot, and no script yet.
    fn admit(&self, execution_id: String) -> Result<Execute, Refusal> {
        check_optional_id("execution_id", &execution_id)?;
        Ok(Execute {
            execution_id: if execution_id.is_empty() { decode::new_execution_id() } else { execution_id },
            tool_call_id: String::new(),
            source: String::new(),
            catalog: Arc::default(),
            slot: self.driver.host.admit_cell(self.driver.session.caller())?,
            parent: Some(self.parent.clone()),
            journal: None,
        })
    }

    fn tell_of_rest(&self, rested: Rested) {
        match rested {
            Rested::Refused { request_id, refusal } => self.reply(request_id, Response::Refused(refusal.into())),
            Rested::Suspended { request_id, continuation, outcome } => {
                let mut limits = self.driver.session.settings().limits;
                limits.message_bytes = limits.message_bytes.saturating_sub(continuation.len());
                let cell_id = outcome.execution.as_ref().map(|execution| execution.cell.to_string());
                let outcome = Some(encode::outcome(cell_id.unwrap_or_default(), *outcome, &limits));
                self.reply(request_id, Response::Suspended(v1::CellSuspended { continuation, outcome }));
            }
        }
    }

    fn deliver(&mut self, Delivery { event, credit }: Delivery<Observer>) {
        let mut request_id = String::new();
        if let Event::Closed { execution, .. } = &event {
            self.suspensions.handle_closed(execution.cell);
        }
        let response = match event {
            // The caller has been told of this call, and has nothing more to do for it.
            Event::Call(call) if call.is_repeated && !call.needs_the_caller() => return,
            Event::Call(call) => Response::ToolCall(v1::ToolCall { repeated: call.is_repeated, ..encode::call(&call) }),
            Event::AtRest(cell) => {
                return self
                    .suspensions
                    .handle_rest(&mut self.driver, cell)
                    .into_iter()
                    .for_each(|rested| self.tell_of_rest(rested));
            }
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
        self.replies.send(framed(request_id, response), credit);
    }

    fn reply(&self, request_id: String, response: Response) {
        self.replies.send(framed(request_id, response), None);
    }
}

fn started(execution: &Execution) -> Response {
    Response::Started(v1::CellStarted { execution_id: execution.id.to_string(), cell_id: execution.cell.to_string() })
}

fn framed(request_id: String, response: Response) -> Bytes {
    let message = v1::SessionResponse { request_id, response: Some(response) };
    let length = message.encoded_len();
    let mut frame = Vec::with_capacity(HEADER_BYTES + length);
    frame.put_u8(0);
    frame.put_u32(length as u32);
    // Encoding into a `Vec` cannot fail.
    _ = message.encode(&mut frame);
    frame.into()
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
