//! The task behind one `Session` stream.

mod scripts;

use std::{pin::pin, sync::Arc, time::Instant};

use bytes::{BufMut, Bytes};
use futures_util::stream::unfold;
use http_body_util::StreamBody;
use hyper::body::Frame;
use prost::Message;
use tokio::task::JoinSet;
use tokio_stream::StreamExt;
use tonic::{Status, body::Body};

use self::scripts::{Observer, Reopening, ReplyKind, observation};
use super::{decode, encode};
use crate::{
    admission::{Caller, Refusal, Slot, check_optional_id},
    calls::Scope,
    grpc::{
        intake::{HEADER_BYTES, Intake, Received},
        lists::next_field,
        outflow::{self, trailers},
        replies::{self, Replies},
        v1::{self, session_request::Request, session_response::Response},
    },
    host::{Driver, Outgoing},
    ledger::SessionKey,
    plumbing::heavy,
    runs::{Runner, RunnerEvent, Runs},
    session::{DEFAULT_BUDGET, Event, Outcome, SessionOptions, Store, media},
    telemetry::Parent,
    upstreams::{Credentials, SessionCatalog},
};

struct Stream {
    runs: Arc<Runs>,
    runner: Runner<Observer>,
    /// Each reply is already encoded, with its gRPC header.
    replies: Replies<Bytes>,
    tools: SessionCatalog,
    named_session: Option<Arc<SessionKey>>,
    /// The requests that wait for a paused run. Another cell of this very stream may be driving it.
    reopenings: JoinSet<Reopening>,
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
    let host = runs.host.clone();
    let runner =
        Runner::new(Driver::new(host.clone(), caller, SessionOptions::new(host.limits.session), Store::default()));
    let (tools, named_session, reopenings) = Default::default();
    let mut stream = Stream { runs, runner, replies, tools, named_session, reopenings, may_open: true, parent };
    stream.converse(&mut requests).await;
    Box::pin(stream.runner.hand_back()).await;
}

/// Reads the `request_id` from the first bytes of a request that was not decoded. Encoders write that field first,
/// because it has the lowest field number.
fn request_id_in(mut start: &[u8]) -> String {
    let id = next_field(&mut start).filter(|&(number, _)| number == 1);
    id.and_then(|(_, id)| str::from_utf8(id).ok()).unwrap_or_default().into()
}

impl Stream {
    async fn converse(&mut self, requests: &mut Intake) {
        let mut closing = pin!(self.runs.host.closing.clone().cancelled_owned());
        let mut half_closed = false;
        while !(self.runner.driver.session.is_drained() && self.reopenings.is_empty()) {
            tokio::select! {
                biased;
                () = self.replies.closed() => return,
                request = requests.next(), if !half_closed => match request {
                    Ok(Some(Received::Message(message))) => {
                        let bytes = message.bytes();
                        let decode = |bytes: Bytes| v1::SessionRequest::decode(bytes.slice(HEADER_BYTES..));
                        // Release the message's memory charge. The parts of the request that are kept get their own
                        // charges.
                        match heavy::run(bytes, || message.map(decode)).release() {
                            Ok(request) => Box::pin(heavy::drive(bytes, self.handle(request))).await,
                            Err(error) => return self.replies.fail(Status::internal(error.to_string())),
                        }
                    }
                    Ok(Some(Received::Refused { refusal, start })) => self.refuse(request_id_in(&start), refusal),
                    Ok(None) => {
                        half_closed = true;
                        self.runner.driver.session.drain(Instant::now(), Some(DEFAULT_BUDGET));
                    }
                    Err(status) => return self.replies.fail(status),
                },
                Some(Ok(reopening)) = self.reopenings.join_next() => self.finish_reopening(reopening),
                () = self.runner.driver.advance(&|_| Ok(())) => {}
                () = &mut closing => return self.replies.finish(Refusal::Draining.into()),
            }
            while let Some(event) = self.runner.next_event().await {
                match event {
                    RunnerEvent::Session(outgoing) => heavy::run(outgoing.event.bytes(), || self.deliver(outgoing)),
                    RunnerEvent::Refused(observer, error) => {
                        self.refuse(observer.map(|observer| observer.request_id).unwrap_or_default(), error);
                    }
                    RunnerEvent::CannotPause(_) => {}
                }
            }
            // Reading a request stream never yields to the runtime by itself, so yield here to let the replies be sent.
            tokio::task::consume_budget().await;
        }
    }

    async fn handle(&mut self, v1::SessionRequest { request_id, request }: v1::SessionRequest) {
        if let Err(refusal) = check_optional_id("request_id", &request_id) {
            return self.refuse(String::new(), refusal);
        }
        match self.carry_out(&request_id, request).await {
            Ok(reply) => {
                self.may_open = false;
                reply.into_iter().for_each(|reply| self.reply(request_id.clone(), reply));
            }
            Err(refusal) => self.refuse(request_id, refusal),
        }
    }

    /// Returns the reply, if the request has one that is known at once.
    async fn carry_out(&mut self, request_id: &str, request: Option<Request>) -> Result<Option<Response>, Refusal> {
        let (now, session) = (Instant::now(), &mut self.runner.driver.session);
        match request
            .ok_or_else(|| Refusal::invalid("request", "is required, and must be of a kind that this host knows"))?
        {
            Request::Open(open) => return Box::pin(self.open(open)).await.map(Some),
            Request::Execute(execute) => return self.execute(request_id, execute).map(Some),
            Request::RunScript(script) => return self.run_script(request_id, script),
            Request::ExportStore(_) => Box::pin(self.export_store(request_id)).await?,
            Request::Wait(v1::WaitRequest { cell_id, yield_time_ms, max_output_tokens, yield_when }) => {
                let cell = decode::cell_id(&cell_id)?;
                let mut observation = observation(request_id, yield_time_ms, max_output_tokens, yield_when)?;
                observation.observer.cell_id = cell_id;
                session.observe(now, cell, observation).map_err(|_| Refusal::AlreadyObserved)?;
            }
            Request::YieldNow(request) => session.yield_now(now, decode::cell_id(&request.cell_id)?),
            Request::Terminate(v1::TerminateRequest { cell_id, max_output_tokens }) => {
                let (cell, budget) = (decode::cell_id(&cell_id)?, decode::budget(max_output_tokens));
                session.terminate(
                    now,
                    cell,
                    Observer { cell_id, ..Observer::of(request_id, ReplyKind::Outcome) },
                    now,
                    Some(budget),
                );
            }
            Request::ToolResult(result) => {
                let (invocation, answer) = decode::tool_result(result)?;
                self.runner.driver.answer(invocation, answer)?;
            }
            Request::Suspend(v1::SuspendRequest { cell_id, max_output_tokens }) => {
                let asker = Observer::of(request_id, ReplyKind::Suspended);
                self.runner.suspend(decode::cell_id(&cell_id)?, asker, decode::budget(max_output_tokens))?;
            }
            Request::Resume(resume) => self.resume(request_id, resume)?,
        }
        Ok(None)
    }

    /// A caller that is short of memory can still export its store, but cannot pile up unread copies of it.
    async fn export_store(&mut self, request_id: &str) -> Result<(), Refusal> {
        let Driver { host, session, .. } = &mut self.runner.driver;
        if let Some(limit) = self.replies.is_lagging().then(|| host.memory_exhausted(session.caller(), 0)).flatten() {
            return Err(Refusal::Exhausted(limit));
        }
        let copy = session.caller().memory().charge(session.store().bytes());
        let store = match &self.named_session {
            Some(named) => host.ledger.load_all(named).await?,
            None => session.store().export(),
        };
        copy.set(store.iter().map(|(key, json)| key.len() + json.len()).sum());
        heavy::run(copy.get(), || self.reply(request_id.into(), Response::StoreExported(v1::StoreExported { store })));
        Ok(())
    }

    /// Waiting here for MCP servers to start holds up nothing else, because no cell is open yet.
    async fn open(&mut self, request: v1::OpenRequest) -> Result<Response, Refusal> {
        if !self.may_open {
            return Err(Refusal::OutOfOrder("open must be the first request of a session"));
        }
        let (host, caller) = (self.runs.host.clone(), self.runner.driver.session.caller().clone());
        host.admit_work(&caller)?;
        let limits = decode::limits(request.limits).grant(&host.limits)?;
        let defaults = SessionOptions::under(decode::rules(request.edition)?, limits);
        let own = decode::catalog(request.tools, &caller)?;
        let (toolbox, unavailable) =
            host.connect_upstreams(&caller, &Credentials::new(request.credentials)?, &request.mcp_servers).await?;
        let (store, named_session) =
            host.open_store(&caller, &request.session_id, request.store, limits.store_bytes).await?;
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
        let mut driver = Driver::new(host, caller, settings, store).with_toolbox(toolbox);
        driver.add_modules(request.modules)?;
        if let Some(named) = &named_session {
            driver.gate().scope = Scope::Session(named.name.clone());
        }
        let session_id = driver.dispatcher.gate.scope.id().into();
        self.tools = tools;
        self.named_session = named_session;
        self.runner = Runner::new(driver);
        Ok(Response::Opened(encode::opened(&settings.limits, unavailable, session_id)))
    }

    fn deliver(&self, Outgoing { event, credit }: Outgoing<Observer>) {
        let mut request_id = String::new();
        let response = match event {
            // The caller has been told of this call, and has nothing more to do for it.
            Event::Call(call) if call.is_repeated && !call.needs_the_caller() => return,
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
            Event::Output { execution, item } => Response::Output(v1::Printed {
                execution_id: execution.id.to_string(),
                cell_id: execution.cell.to_string(),
                content: Some(encode::content(media::in_base64(item))),
            }),
            Event::Outcome(observer, outcome) => {
                let observer = observer.unwrap_or_default();
                request_id = observer.request_id;
                self.outcome_reply(observer.reply, observer.cell_id, *outcome)
            }
            Event::Closed { execution, final_sequence } => Response::CellClosed(v1::CellClosed {
                execution_id: execution.id.to_string(),
                cell_id: execution.cell.to_string(),
                final_tool_call_sequence: final_sequence,
            }),
            Event::Load { .. }
            | Event::LoadFinishedCalls { .. }
            | Event::DropFinishedCalls(_)
            | Event::AtRest(_)
            | Event::Interrupted(..)
            | Event::Ended(_) => return,
        };
        self.replies.send(framed(request_id, response), credit);
    }

    fn outcome_reply(&self, kind: ReplyKind, asked_cell_id: String, mut outcome: Outcome) -> Response {
        let limits = &self.runner.driver.session.settings().limits;
        if let ReplyKind::ScriptResult { has_stored } = kind {
            outcome.stored.retain(|_| has_stored);
            return Response::ScriptResult(encode::script_result(outcome, limits));
        }
        let cell_id = if outcome.execution.is_some() { encode::cell_id(&outcome) } else { asked_cell_id };
        let continuation = encode::take_handle(&mut outcome);
        let outcome = encode::outcome(cell_id, outcome, limits);
        match kind {
            ReplyKind::Suspended => Response::Suspended(v1::CellSuspended { continuation, outcome: Some(outcome) }),
            _ => Response::Outcome(v1::Outcome { continuation, ..outcome }),
        }
    }

    fn reply(&self, request_id: String, response: Response) {
        self.replies.send(framed(request_id, response), None);
    }

    fn refuse(&self, request_id: String, refusal: impl Into<v1::Refused>) {
        self.reply(request_id, Response::Refused(refusal.into()));
    }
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
