//! The task that carries one cell's frames between its process and its session.

use std::sync::Arc;

use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    task::AbortHandle,
};
use uuid::Uuid;

use super::{events::CellId, host::Host};
use crate::{
    limits::MIB,
    queue,
    sandbox::{
        Assignment, Ending, ReportSink, Worker,
        frame::{CallResult, Input, Report},
    },
};

/// How many bytes of calls and notifications may wait for the transport before their cells stall.
const BACKLOG_BYTES: usize = MIB;
/// What each of them counts for besides its payload.
const EVENT_BYTES: usize = 1024;

/// A call's or notification's share of the backlog. It is dropped when the transport takes the message.
#[derive(Debug)]
pub struct Credit(#[expect(dead_code, reason = "held for its drop")] OwnedSemaphorePermit);

pub enum Signal {
    Report(Report, Option<Credit>),
    Ended(Ending),
    /// An MCP server has answered a call.
    Answered(Uuid, CallResult),
}

/// A session's end of all its links.
#[derive(Clone)]
pub struct Uplink {
    signals: mpsc::Sender<Box<(CellId, Signal)>>,
    backlog: Arc<Semaphore>,
}

impl Uplink {
    pub fn new() -> (Self, mpsc::Receiver<Box<(CellId, Signal)>>) {
        let (signals, receiver) = mpsc::channel(16);
        (Self { signals, backlog: Arc::new(Semaphore::new(BACKLOG_BYTES)) }, receiver)
    }

    pub async fn signal(&self, cell: CellId, signal: Signal) {
        // With the session gone, the sender's task is about to be aborted.
        _ = self.signals.send(Box::new((cell, signal))).await;
    }
}

/// Dropping it kills the cell's process.
pub struct Link {
    pub inputs: queue::Sender<Input>,
    task: AbortHandle,
}

impl Link {
    pub fn spawn(
        host: Arc<Host>,
        uplink: Uplink,
        cell: CellId,
        used: Option<Worker>,
        (inputs, assignment): (queue::Sender<Input>, Assignment),
    ) -> Self {
        let task = tokio::spawn(async move {
            let mut sink = Sink { cell, uplink };
            let ending = host.sandbox.run(used, assignment, &mut sink).await;
            sink.uplink.signal(cell, Signal::Ended(ending)).await;
        });
        Self { inputs, task: task.abort_handle() }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.task.abort();
    }
}

struct Sink {
    cell: CellId,
    uplink: Uplink,
}

impl ReportSink for Sink {
    async fn deliver(&mut self, report: Report) {
        let for_the_caller = match &report {
            Report::Call { input, .. } => Some(input.as_ref().map_or(0, String::len)),
            Report::Notify(text) => Some(text.len()),
            _ => None,
        };
        let mut credit = None;
        if let Some(bytes) = for_the_caller {
            let share = (bytes + EVENT_BYTES).min(BACKLOG_BYTES) as u32;
            credit = self.uplink.backlog.clone().acquire_many_owned(share).await.ok().map(Credit);
        }
        self.uplink.signal(self.cell, Signal::Report(report, credit)).await;
    }
}
