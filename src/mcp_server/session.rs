//! The task behind the MCP client's session.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use serde::Deserialize;
use tokio::sync::{mpsc, oneshot};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use uuid::Uuid;

use crate::{
    caller::Caller,
    refusal::Refusal,
    session::{CellId, DEFAULT_BUDGET, Driver, Event, Execute, Host, Observation, Outcome, Settings, Store, YieldWhen},
    telemetry::Parent,
    tools::mcp::{Offer, Toolbox},
};

/// Half of the time after which the usual client gives up on a call.
pub const DEFAULT_YIELD_MS: u64 = 30_000;
const QUEUED_COMMANDS: usize = 64;

pub enum Command {
    Exec(Exec),
    Wait(Wait),
}

#[derive(Deserialize)]
pub struct Exec {
    source: String,
    #[serde(flatten)]
    terms: Terms,
}

#[derive(Deserialize)]
pub struct Wait {
    /// Models also send it as a number.
    cell_id: serde_json::Value,
    terminate: Option<bool>,
    #[serde(flatten)]
    terms: Terms,
}

/// To JSON Schema, `1000.0` is an integer.
#[derive(Deserialize)]
struct Terms {
    yield_time_ms: Option<f64>,
    max_output_tokens: Option<f64>,
}

type Observer = oneshot::Sender<Box<Outcome>>;

enum Message {
    Command(Command, Observer, oneshot::Sender<Result<CellId, Refusal>>),
    /// The client no longer waits. Only a script that it has heard of goes on.
    Cancelled {
        cell: CellId,
        ends_cell: bool,
    },
}

pub struct Handle {
    messages: mpsc::Sender<Message>,
    _task: AbortOnDropHandle<()>,
}

impl Handle {
    pub fn spawn(host: Arc<Host>, toolbox: Option<Toolbox>) -> Self {
        let (messages, received) = mpsc::channel(QUEUED_COMMANDS);
        Self { messages, _task: AbortOnDropHandle::new(tokio::spawn(serve(host, toolbox, received))) }
    }

    pub async fn carry_out(&self, command: Command, cancelled: CancellationToken) -> Result<Box<Outcome>, String> {
        const ENDED: &str = "the session has ended";
        let ((observer, outcome), (reply, accepted)) = (oneshot::channel(), oneshot::channel());
        let ends_cell = matches!(command, Command::Exec(_));
        self.messages.send(Message::Command(command, observer, reply)).await.map_err(|_| ENDED)?;
        let cell = accepted.await.map_err(|_| ENDED)?.map_err(|refusal| refusal.to_string())?;
        if let Some(outcome) = cancelled.run_until_cancelled(outcome).await {
            return Ok(outcome.map_err(|_| ENDED)?);
        }
        self.messages.send(Message::Cancelled { cell, ends_cell }).await.map_err(|_| ENDED)?;
        Err("cancelled".into())
    }
}

async fn serve(host: Arc<Host>, toolbox: Option<Toolbox>, mut messages: mpsc::Receiver<Message>) {
    let mut tools = Offer::of_started(toolbox.as_ref()).await;
    let settings = Settings { fails_stalled: true, reports_memory: false, ..Settings::new(host.limits.session) };
    let mut driver = Driver::<Observer>::new(host, Caller::default(), settings, Store::default()).with_toolbox(toolbox);
    loop {
        tokio::select! {
            biased;
            message = messages.recv() => match message {
                None => return,
                Some(Message::Command(command, observer, reply)) => _ = reply.send(start(&mut driver, &mut tools, command, observer)),
                Some(Message::Cancelled { cell, ends_cell: true }) => driver.session.abandon(cell),
                Some(Message::Cancelled { cell, .. }) => {
                    if driver.session.observer(cell).is_some_and(Observer::is_closed) {
                        driver.session.cancel_observation(cell);
                    }
                }
            },
            () = driver.advance(&|_| Ok(())) => {}
        }
        while let Some(delivery) = driver.poll_event() {
            if let Event::Outcome(Some(observer), outcome) = delivery.event {
                _ = observer.send(outcome);
            }
        }
    }
}

fn start(
    driver: &mut Driver<Observer>,
    tools: &mut Offer,
    command: Command,
    observer: Observer,
) -> Result<CellId, Refusal> {
    let (Command::Exec(Exec { terms, .. }) | Command::Wait(Wait { terms, .. })) = &command;
    let (now, caller) = (Instant::now(), Caller::default());
    let observation = Observation {
        observer,
        arrived: now,
        yield_after: Duration::from_millis(terms.yield_time_ms.map_or(DEFAULT_YIELD_MS, |millis| millis as u64)),
        yield_when: YieldWhen::default(),
        budget: Some(terms.max_output_tokens.map_or(DEFAULT_BUDGET, |tokens| (tokens as u64).into())),
    };
    match command {
        Command::Exec(Exec { source, .. }) => {
            let execute = Execute {
                execution_id: Uuid::new_v4().to_string(),
                tool_call_id: String::new(),
                source,
                catalog: tools.catalog(&caller)?,
                slot: driver.host.admit_cell(&caller)?,
                parent: Some(Parent::default()),
                journal: None,
            };
            Ok(driver.session.execute_observed(now, execute, observation)?.cell)
        }
        Command::Wait(Wait { cell_id, terminate, .. }) => {
            let cell = CellId::parse(cell_id.to_string().trim_matches('"'));
            if terminate == Some(true) {
                driver.session.terminate(now, cell, observation.observer, now, observation.budget);
            } else {
                driver.session.observe(now, cell, observation).map_err(|_| Refusal::AlreadyObserved)?;
            }
            Ok(cell)
        }
    }
}
