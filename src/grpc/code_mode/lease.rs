//! The task behind one of Codex's sessions.

use std::{collections::HashMap, pin::pin, sync::Arc, time::Instant};

use cellhost_catalog::Tool;
use cellhost_frames::{CallError, CallResult, Delivery};
use tokio::sync::mpsc;
use tonic::{Code, Status};
use uuid::Uuid;

use super::{
    Reply,
    decode::{Options, Terms},
    encode,
    revisions::Revisions,
    subscriptions::{Filter, Subscriptions},
    waits::{Observer, Waits},
};
use crate::{
    admission::{Caller, Refusal, SharedCatalog, catalogs},
    agent::{CellOwner, script_tools::ScriptTools, tool_results},
    calls::CellId,
    grpc::{codex as pb, codex::session_event::Event as LeaseEvent, replies::Replies, status::status},
    host::{Driver, Host, Outgoing},
    ledger::SessionKey,
    plumbing::heavy,
    session::{Event, Execute, Store},
};

const SUBSCRIPTION_DROPPED: &str = "the tool call failed: its subscription was dropped before it answered";

pub enum Command {
    Execute {
        execute: Execute,
        revision: Option<u64>,
        terms: Terms,
        observer: Observer,
        owner: Option<Arc<CellOwner>>,
        reply: Reply<pb::ExecutionStarted>,
    },
    ExecuteDropped {
        execution_id: String,
        token: Uuid,
    },
    Wait {
        wait_id: String,
        terms: Terms,
        observer: Observer,
    },
    WaitDropped {
        wait_id: String,
        token: Uuid,
    },
    CancelWait {
        wait_id: String,
    },
    YieldExecute(String),
    YieldWait(String),
    Terminate {
        terms: Terms,
        observer: Observer,
    },
    /// The reply is the session's id as the host spells it.
    Subscribe {
        id: Uuid,
        filter: Filter,
        calls: Replies<pb::ToolCall>,
        reply: Reply<String>,
    },
    Unsubscribe(Uuid),
    Complete {
        invocation: Uuid,
        result: CallResult,
        reply: Reply<()>,
    },
    Close(Reply<()>),
}

pub struct Lease {
    id: String,
    options: Options,
    driver: Driver<Observer>,
    events: Replies<pb::SessionEvent>,
    subscriptions: Subscriptions,
    revisions: Revisions,
    waits: Waits,
    /// The `Execute` that started each open cell.
    execute_tokens: HashMap<CellId, Uuid>,
    /// Set if the session belongs to one of this host's conversations, whose turns then hear of its scripts.
    owner: Option<Arc<CellOwner>>,
    /// Holds that conversation's store.
    named_session: Option<Arc<SessionKey>>,
    /// The latest catalog from Codex, the turn's tools at the time, and the catalog that was made of both.
    completed: Option<(SharedCatalog, ScriptTools, SharedCatalog)>,
}

impl Lease {
    pub fn open(
        id: Uuid,
        host: Arc<Host>,
        (caller, owner): (Caller, Option<Arc<CellOwner>>),
        options: Options,
        events: Replies<pb::SessionEvent>,
    ) -> Self {
        let opened = pb::SessionOpened {
            session_id: id.to_string(),
            output_truncation: options.truncates.then_some(pb::OutputTruncation::Server.into()),
            supports_catalog_revision: true,
            supports_tool_catalog_signature: true,
        };
        events.send(pb::SessionEvent { event: Some(LeaseEvent::Opened(opened)) }, None);
        let mut driver = Driver::new(host, caller, options.settings, Store::default());
        if owner.is_some() {
            // The turn puts its calls on record, whether or not a script made them.
            driver.gate().policy = Arc::default();
        }
        let (subscriptions, revisions, waits, execute_tokens) = Default::default();
        Self {
            id: id.to_string(),
            options,
            driver,
            events,
            subscriptions,
            revisions,
            waits,
            execute_tokens,
            named_session: owner.as_ref().and_then(|owner| owner.session.clone()),
            owner,
            completed: None,
        }
    }

    /// Runs until the session is to end, and returns the `CloseSession` that asked for that, if one did.
    pub async fn serve(&mut self, mut commands: mpsc::Receiver<Box<Command>>) -> Option<Reply<()>> {
        let mut closing = pin!(self.driver.host.closing.clone().cancelled_owned());
        loop {
            let reach = |tool: &Tool| self.subscriptions.reach(tool);
            let was_asking = self.driver.session.is_caller_asking();
            let asking_changes = async {
                self.owner
                    .as_ref()?
                    .approvals
                    .subscribe()
                    .wait_for(|count| (*count > 0) != was_asking)
                    .await
                    .ok()
                    .map(drop)
            };
            // Commands are handled first, so that output is never given to an observer that has already left.
            let command = tokio::select! {
                biased;
                () = self.events.closed() => return None,
                command = commands.recv() => Some(*command?),
                Some(()) = asking_changes => {
                    self.driver.session.note_caller_asking(Instant::now(), !was_asking);
                    None
                }
                () = self.driver.advance(&reach) => None,
                () = &mut closing => {
                    self.events.finish(Refusal::Draining.into());
                    return None;
                }
            };
            if let Some(closer) = command.and_then(|command| self.handle(command)) {
                return Some(closer);
            }
            while let Some(outgoing) = self.driver.next_event().await {
                self.deliver(outgoing);
            }
        }
    }

    fn handle(&mut self, command: Command) -> Option<Reply<()>> {
        let (now, session) = (Instant::now(), &mut self.driver.session);
        match command {
            Command::Execute { mut execute, revision, terms, observer, owner, reply } => {
                if let Some(owner) = owner {
                    self.named_session.clone_from(&owner.session);
                    self.owner = Some(owner);
                }
                // A session can outlive the unloading of its conversation. Another host may run the next turn.
                let has_lost_owner = self.owner.take_if(|owner| owner.is_unloaded()).is_some();
                if self.owner.is_some() || session.caller().is_own_codex() {
                    session.change_settings(self.options.for_turns());
                } else if has_lost_owner {
                    session.change_settings(self.options.settings);
                }
                execute.named_session.clone_from(&self.named_session);
                if let Some(owner) = &self.owner {
                    execute.parent = Some(owner.span());
                    owner.note_script(&execute.tool_call_id, &execute.source);
                }
                respond(reply, self.execute(execute, revision, terms, observer));
            }
            Command::ExecuteDropped { execution_id, token } => {
                let cell = session.cell_of(&execution_id)?;
                // The cell may have yielded while the stream was being dropped. That outcome never reached the client
                // either, so abandon the cell even then.
                if self.execute_tokens.get(&cell) == Some(&token) {
                    self.cancel(cell);
                    self.driver.session.abandon(now, cell);
                }
            }
            Command::Wait { wait_id, terms, observer } => self.wait(wait_id, terms, observer),
            Command::WaitDropped { wait_id, token } => {
                let cell = *self.waits.pending.get(&wait_id)?;
                if session.observer(cell)?.token == token {
                    self.cancel(cell);
                }
            }
            Command::CancelWait { wait_id } => match self.waits.pending.get(&wait_id) {
                Some(&cell) => self.cancel(cell),
                None => self.waits.cancelled_early.insert(wait_id),
            },
            Command::YieldWait(wait_id) => match self.waits.pending.get(&wait_id) {
                Some(&cell) => session.yield_now(now, cell),
                None => self.waits.yielded_early.insert(wait_id),
            },
            Command::YieldExecute(execution_id) => match session.cell_of(&execution_id) {
                Some(cell) if session.observer(cell)?.wait_id.is_none() => session.yield_now(now, cell),
                None if !session.knows_execution(&execution_id) => {
                    self.waits.executions_yielded_early.insert(execution_id)
                }
                _ => {}
            },
            Command::Terminate { terms, observer } => {
                session.terminate(
                    now,
                    CellId::parse(&observer.cell_id),
                    observer,
                    terms.arrived,
                    self.options.budget(terms),
                );
            }
            Command::Subscribe { id, filter, calls, reply } => {
                respond(reply, self.subscriptions.add(id, filter, calls).map(|()| self.id.clone()));
            }
            Command::Unsubscribe(id) => {
                // A call that the dropped subscription left unanswered may have run, so it fails and is never sent
                // again.
                for invocation in self.subscriptions.remove(id) {
                    if session
                        .settle(now, invocation, CallError::new(Delivery::Unknown, SUBSCRIPTION_DROPPED).into())
                        .is_ok()
                    {
                        let cancelled = pb::ToolCallCancelled { invocation_id: invocation.to_string() };
                        self.events
                            .send(pb::SessionEvent { event: Some(LeaseEvent::ToolCallCancelled(cancelled)) }, None);
                    }
                }
            }
            Command::Complete { invocation, result, reply } => {
                self.subscriptions.settle(invocation);
                let result = match session.open_call(invocation).filter(|_| session.settings().rules.are_own()) {
                    Some(call) => heavy::run(result.bytes(), || tool_results::unwrap(&call.tool, result)),
                    None => result,
                };
                respond(reply, session.settle(now, invocation, result));
            }
            Command::Close(reply) => return Some(reply),
        }
        None
    }

    fn execute(
        &mut self,
        mut execute: Execute,
        revision: Option<u64>,
        terms: Terms,
        observer: Observer,
    ) -> Result<pb::ExecutionStarted, Refusal> {
        let (now, session) = (Instant::now(), &mut self.driver.session);
        // A refused request must not change the cached catalog.
        session.admits(&execute.execution_id, &execute.source)?;
        execute.catalog = self.revisions.resolve(revision, execute.catalog)?;
        if let Some(tools) = self.owner.as_ref().map(|owner| owner.tools.lock().clone()) {
            session.set_credentials(tools.credentials_by_namespace());
            self.completed.take_if(|(of_codex, known, _)| {
                !(known.has_same_schemas(&tools)
                    && (Arc::ptr_eq(of_codex, &execute.catalog) || ***of_codex == **execute.catalog))
            });
            let (.., completed) = self.completed.get_or_insert_with(|| {
                let completed = catalogs::share(
                    heavy::run(execute.catalog.bytes(), || tools.complete(&execute.catalog)),
                    session.caller(),
                );
                (execute.catalog.clone(), tools, completed)
            });
            execute.catalog = completed.clone();
        }
        let token = observer.token;
        let execution = session.execute_observed(now, execute, self.options.observation(observer, terms))?;
        self.execute_tokens.insert(execution.cell, token);
        if self.waits.executions_yielded_early.contains(&*execution.id) {
            session.yield_now(now, execution.cell);
        }
        Ok(pb::ExecutionStarted { execution_id: execution.id.to_string(), cell_id: execution.cell.to_string() })
    }

    fn wait(&mut self, wait_id: String, terms: Terms, mut observer: Observer) {
        if self.waits.has_seen(&wait_id) {
            return respond(observer.reply, Err(Refusal::IdReused("wait_id")));
        }
        let (now, cell) = (Instant::now(), CellId::parse(&observer.cell_id));
        self.waits.pending.insert(wait_id.clone(), cell);
        observer.wait_id = Some(wait_id.clone());
        if self.waits.cancelled_early.contains(&wait_id) {
            return self.refuse(observer, wait_cancelled());
        }
        match self.driver.session.observe(now, cell, self.options.observation(observer, terms)) {
            Err(refused) => self.refuse(refused.observer, Refusal::AlreadyObserved.into()),
            Ok(()) if self.waits.yielded_early.contains(&wait_id) => self.driver.session.yield_now(now, cell),
            Ok(()) => {}
        }
    }

    fn cancel(&mut self, cell: CellId) {
        if let Some(observer) = self.driver.session.cancel_observation(cell) {
            self.refuse(observer, wait_cancelled());
        }
    }

    fn refuse(&mut self, mut observer: Observer, status: Status) {
        self.waits.finish(&mut observer);
        respond(observer.reply, Err(status));
    }

    fn deliver(&mut self, Outgoing { event, credit }: Outgoing<Observer>) {
        let event = match event {
            Event::Call(call) => {
                self.owner.iter().for_each(|owner| owner.note_call(&call));
                return self.subscriptions.route(&call.tool, call.invocation, encode::call(&self.id, &call), credit);
            }
            Event::Outcome(observer, outcome) => {
                let Some(mut observer) = observer else { return };
                self.waits.finish(&mut observer);
                let execution = outcome.execution.clone();
                let observed =
                    heavy::run(outcome.bytes(), || encode::outcome(observer.cell_id, *outcome, self.options.truncates));
                if let Some((owner, execution)) = self.owner.as_ref().zip(execution) {
                    observed.tell(owner, &execution.tool_call_id);
                }
                return respond(observer.reply, Ok::<_, Status>(observed));
            }
            Event::Output { .. }
            | Event::Load { .. }
            | Event::LoadFinishedCalls { .. }
            | Event::DropFinishedCalls(_)
            | Event::AtRest(_)
            | Event::Interrupted(..)
            | Event::Ended(_) => {
                return;
            }
            Event::CallCancelled { invocation, .. } => {
                self.subscriptions.settle(invocation);
                LeaseEvent::ToolCallCancelled(pb::ToolCallCancelled { invocation_id: invocation.to_string() })
            }
            Event::Notification { execution, id, text } => LeaseEvent::Notification(pb::Notification {
                notification_id: id.to_string(),
                execution_id: execution.id.to_string(),
                cell_id: execution.cell.to_string(),
                call_id: execution.tool_call_id.clone(),
                text,
            }),
            Event::Closed { execution, final_sequence } => {
                self.execute_tokens.remove(&execution.cell);
                LeaseEvent::CellClosed(pb::CellClosed {
                    execution_id: execution.id.to_string(),
                    cell_id: execution.cell.to_string(),
                    final_tool_call_sequence: final_sequence,
                })
            }
        };
        self.events.send(pb::SessionEvent { event: Some(event) }, credit);
    }
}

/// A client that has dropped its RPC needs no reply.
fn respond<T>(reply: Reply<T>, result: Result<T, impl Into<Status>>) {
    _ = reply.send(result.map_err(Into::into));
}

fn wait_cancelled() -> Status {
    status(Code::Cancelled, "WAIT_CANCELLED", "the wait was cancelled")
}
