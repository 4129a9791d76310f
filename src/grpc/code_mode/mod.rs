//! `codex.code_mode.v1.CodeModeHost`: finds the session that an RPC names and passes it to that session's task.

mod decode;
mod encode;
mod heartbeat;
mod lease;
mod revisions;
mod route;
mod subscriptions;
mod waits;

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Instant, SystemTime},
};

use cellhost_sandbox::kernel;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::StreamExt;
use tonic::{Code, Request, Response, Status};
use uuid::Uuid;

use self::lease::{Command, Lease};
use super::{
    codex as pb,
    codex::code_mode_host_server::CodeModeHost,
    origin, parse_uuid,
    replies::{self, ReplyStream},
    status::status,
};
use crate::{
    admission::{Caller, Refusal, check_id},
    agent::{CellOwner, CellOwners},
    host::Host,
};

pub use self::route::check_route;

const HELD_HEADER: &str = "codex-code-mode-result-buffered-for-ns";

type Sessions = Arc<Mutex<HashMap<Uuid, Handle>>>;
type Reply<T> = oneshot::Sender<Result<T, Status>>;

pub struct CodeMode {
    host: Arc<Host>,
    cell_owners: Arc<CellOwners>,
    sessions: Sessions,
    started: SystemTime,
}

#[derive(Clone)]
struct Handle {
    /// The channel to the session's task.
    commands: mpsc::Sender<Box<Command>>,
    /// Set if the session belongs to one of this host's conversations.
    payer: Option<Caller>,
}

impl Handle {
    async fn ask<T>(&self, command: impl FnOnce(Reply<T>) -> Command) -> Result<T, Status> {
        let (reply, answer) = oneshot::channel();
        self.tell(command(reply)).await?;
        answer.await.map_err(|_| session_closed())?
    }

    async fn tell(&self, command: Command) -> Result<(), Status> {
        self.commands.send(Box::new(command)).await.map_err(|_| session_closed())
    }

    fn on_drop(&self, command: Command) -> OnDrop {
        OnDrop(Some((self.clone(), Box::new(command))))
    }
}

/// Tells a session that the client has dropped a request or stream.
struct OnDrop(Option<(Handle, Box<Command>)>);

impl OnDrop {
    fn disarm(mut self) {
        self.0 = None;
    }
}

impl Drop for OnDrop {
    fn drop(&mut self) {
        if let Some((Handle { commands, .. }, command)) = self.0.take()
            && let Err(mpsc::error::TrySendError::Full(command)) = commands.try_send(command)
        {
            tokio::spawn(async move { commands.send(command).await.is_ok() });
        }
    }
}

fn session_closed() -> Status {
    status(Code::Cancelled, "SESSION_CLOSED", "the session has closed")
}

fn done((): ()) -> Response<pb::Empty> {
    Response::new(pb::Empty {})
}

impl CodeMode {
    pub fn new(host: Arc<Host>, cell_owners: Arc<CellOwners>) -> Self {
        Self { host, cell_owners, sessions: Sessions::default(), started: SystemTime::now() }
    }

    fn owner_of<T>(&self, request: &Request<T>) -> Option<Arc<CellOwner>> {
        self.cell_owners.find(request.metadata().get("traceparent")?.to_str().ok()?)
    }

    fn find(&self, session_id: &str) -> Result<Handle, Refusal> {
        self.sessions.lock().get(&parse_uuid("session_id", session_id)?).cloned().ok_or(Refusal::Unknown("session_id"))
    }
}

#[tonic::async_trait]
impl CodeModeHost for CodeMode {
    type OpenSessionStream = ReplyStream<pb::SessionEvent>;
    type ExecuteStream = ReplyStream<pb::ExecuteEvent>;
    type SubscribeToToolCallsStream = ReplyStream<pb::ToolCall>;

    async fn open_session(
        &self,
        request: Request<pb::OpenSessionRequest>,
    ) -> Result<Response<Self::OpenSessionStream>, Status> {
        let (owner, (caller, _), request) = (self.owner_of(&request), origin(&request), request.into_inner());
        if owner.is_none() {
            self.cell_owners.sessions_without_ticket.send_replace(());
        }
        let payer = owner.as_ref().map(|owner| owner.caller.clone());
        let caller = payer.clone().unwrap_or(caller);
        let options = decode::options(&request, &self.host.limits)?;
        let slot = self.host.admit_session(&caller)?;
        let (events, stream) = replies::channel(caller.memory());
        let (commands, inbox) = mpsc::channel(64);
        let (id, sessions) = (Uuid::new_v4(), self.sessions.clone());
        sessions.lock().insert(id, Handle { commands, payer });
        let mut lease = Box::new(Lease::open(id, self.host.clone(), (caller, owner), options, events));
        tokio::spawn(async move {
            let closer = lease.serve(inbox).await;
            sessions.lock().remove(&id);
            drop((lease, slot));
            closer.map(|reply| reply.send(Ok(())));
        });
        let beat = pb::SessionEvent { event: Some(pb::session_event::Event::Heartbeat(pb::Empty {})) };
        Ok(route::hand_out(Response::new(heartbeat::when_silent(stream, request.heartbeat_interval_s, beat))))
    }

    async fn close_session(&self, request: Request<pb::CloseSessionRequest>) -> Result<Response<pb::Empty>, Status> {
        self.find(&request.get_ref().session_id)?.ask(Command::Close).await.map(done)
    }

    async fn execute(&self, request: Request<pb::ExecuteRequest>) -> Result<Response<Self::ExecuteStream>, Status> {
        use pb::execute_event::Event;
        let (arrived, owner, (caller, parent)) = (Instant::now(), self.owner_of(&request), origin(&request));
        let request = request.into_inner();
        let session = self.find(&request.session_id)?;
        let origin = (session.payer.clone().unwrap_or(caller), parent);
        let (execute, revision, terms) = decode::execute(request, origin, arrived, &self.host)?;
        let (outcome_reply, outcome) = oneshot::channel();
        let (token, execution_id) = (Uuid::new_v4(), execute.execution_id.clone());
        let abandon = session.on_drop(Command::ExecuteDropped { execution_id, token });
        let observer = waits::Observer::new(token, outcome_reply);
        let started =
            session.ask(|reply| Command::Execute { execute, revision, terms, observer, owner, reply }).await?;

        let outcome = futures_util::stream::once(async move {
            // If the session ends first, the stream ends OK without an outcome.
            let observed = outcome.await.ok()?;
            abandon.disarm();
            Some(observed.map(|observed| Event::Outcome(observed.outcome)))
        });
        let events = tokio_stream::once(Ok(Event::Started(started))).chain(outcome.filter_map(|event| event));
        Ok(Response::new(Box::pin(events.map(|event| event.map(|event| pb::ExecuteEvent { event: Some(event) })))))
    }

    async fn wait(&self, request: Request<pb::WaitRequest>) -> Result<Response<pb::WaitResponse>, Status> {
        let pb::WaitRequest { session_id, cell_id, wait_id, yield_time_ms, max_output_tokens } = request.into_inner();
        let terms = decode::Terms { arrived: Instant::now(), yield_time_ms, max_output_tokens };
        let session = self.find(&session_id)?;
        check_id("cell_id", &cell_id)?;
        check_id("wait_id", &wait_id)?;
        let token = Uuid::new_v4();
        let cancel = session.on_drop(Command::WaitDropped { wait_id: wait_id.clone(), token });
        let observer = |reply| waits::Observer { cell_id, ..waits::Observer::new(token, reply) };
        let observed = session.ask(|reply| Command::Wait { wait_id, terms, observer: observer(reply) }).await;
        cancel.disarm();
        observed.map(wait_response)
    }

    async fn terminate(&self, request: Request<pb::TerminateRequest>) -> Result<Response<pb::WaitResponse>, Status> {
        let pb::TerminateRequest { session_id, cell_id, max_output_tokens } = request.into_inner();
        let terms = decode::Terms { arrived: Instant::now(), yield_time_ms: 0, max_output_tokens };
        let session = self.find(&session_id)?;
        check_id("cell_id", &cell_id)?;
        let observer = |reply| waits::Observer { cell_id, ..waits::Observer::new(Uuid::nil(), reply) };
        session.ask(|reply| Command::Terminate { terms, observer: observer(reply) }).await.map(wait_response)
    }

    async fn cancel_wait(&self, request: Request<pb::CancelWaitRequest>) -> Result<Response<pb::Empty>, Status> {
        let pb::CancelWaitRequest { session_id, wait_id } = request.into_inner();
        let session = self.find(&session_id)?;
        check_id("wait_id", &wait_id)?;
        // A session handles its commands in order, so the cancellation takes effect before any later `Wait` on the
        // cell.
        session.tell(Command::CancelWait { wait_id }).await.map(done)
    }

    async fn yield_observation(
        &self,
        request: Request<pb::YieldObservationRequest>,
    ) -> Result<Response<pb::Empty>, Status> {
        use pb::yield_observation_request::Observation;
        let request = request.into_inner();
        let session = self.find(&request.session_id)?;
        let command =
            match request.observation.ok_or_else(|| Refusal::invalid("execution_id", "or wait_id is required"))? {
                Observation::ExecutionId(id) => check_id("execution_id", &id).map(|()| Command::YieldExecute(id))?,
                Observation::WaitId(id) => check_id("wait_id", &id).map(|()| Command::YieldWait(id))?,
            };
        session.tell(command).await.map(done)
    }

    async fn subscribe_to_tool_calls(
        &self,
        request: Request<pb::SubscribeToToolCallsRequest>,
    ) -> Result<Response<Self::SubscribeToToolCallsStream>, Status> {
        let request = request.into_inner();
        let session = self.find(&request.session_id)?;
        let filter = subscriptions::Filter::new(request.tool_names)?;
        let (calls, stream) = replies::channel(Default::default());
        let id = Uuid::new_v4();
        let unsubscribe = session.on_drop(Command::Unsubscribe(id));
        let session_id = session.ask(|reply| Command::Subscribe { id, filter, calls, reply }).await?;
        let stream = stream.map(move |call| {
            let _lives_with_the_stream = &unsubscribe;
            call
        });
        let beat = pb::ToolCall { session_id, heartbeat: Some(pb::Empty {}), ..Default::default() };
        Ok(Response::new(heartbeat::when_silent(Box::pin(stream), request.heartbeat_interval_s, beat)))
    }

    async fn complete_tool_call(
        &self,
        request: Request<pb::CompleteToolCallRequest>,
    ) -> Result<Response<pb::Empty>, Status> {
        let request = request.into_inner();
        let session = self.find(&request.session_id)?;
        let invocation = parse_uuid("invocation_id", &request.invocation_id)?;
        let result = decode::call_result(request.outcome)?;
        session.ask(|reply| Command::Complete { invocation, result, reply }).await.map(done)
    }

    async fn acknowledge_notification(
        &self,
        request: Request<pb::AcknowledgeNotificationRequest>,
    ) -> Result<Response<pb::Empty>, Status> {
        self.find(&request.get_ref().session_id)?;
        parse_uuid("notification_id", &request.get_ref().notification_id)?;
        Ok(done(()))
    }

    async fn get_process_metrics(&self, _: Request<pb::Empty>) -> Result<Response<pb::ProcessMetrics>, Status> {
        let pid = rustix::process::getpid();
        Ok(Response::new(pb::ProcessMetrics {
            process_id: std::process::id(),
            process_start_time_seconds: self
                .started
                .duration_since(SystemTime::UNIX_EPOCH)
                .unwrap_or_default()
                .as_secs_f64(),
            cpu_seconds_total: kernel::cpu_time(pid).unwrap_or_default().as_secs_f64(),
            resident_memory_bytes: kernel::memory(pid).unwrap_or_default().resident as u64,
        }))
    }
}

fn wait_response(encode::Observed { outcome, missing, held }: encode::Observed) -> Response<pb::WaitResponse> {
    use pb::wait_response::State;
    let state = if missing { State::MissingCell(outcome) } else { State::LiveCell(outcome) };
    let mut response = Response::new(pb::WaitResponse { state: Some(state) });
    if let Some(held) = held {
        response.metadata_mut().insert(HELD_HEADER, encode::nanos(held).into());
    }
    response
}
