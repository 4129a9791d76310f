//! The task that carries one cell's frames between its process and its session.

use std::sync::Arc;

use cellhost_frames::{Input, MIB, Report};
use cellhost_sandbox::{Allowance, Assignment, Ending, Held, ReportSink, Worker};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    task::AbortHandle,
};

use super::Host;
use crate::{calls::CellId, plumbing::queue};

/// How many bytes of calls and notifications may wait for the transport before their cells stall.
const BACKLOG_BYTES: usize = MIB;
/// The fixed size that each call or notification counts for, in addition to its payload.
const EVENT_BYTES: usize = 1024;

/// A call's or notification's share of the backlog. It is dropped when the transport takes the message.
#[derive(Debug)]
pub struct Credit(#[expect(dead_code, reason = "held for its drop")] OwnedSemaphorePermit);

pub enum Signal {
    Report(Held<Report>, Option<Credit>),
    Ended(Ending),
}

/// The channel from the tasks of a session's cells to the session's driver.
#[derive(Clone)]
pub struct ReportChannel {
    signals: mpsc::Sender<Box<(CellId, Signal)>>,
    backlog: Arc<Semaphore>,
}

impl ReportChannel {
    pub fn new() -> (Self, mpsc::Receiver<Box<(CellId, Signal)>>) {
        let (signals, receiver) = mpsc::channel(16);
        (Self { signals, backlog: Arc::new(Semaphore::new(BACKLOG_BYTES)) }, receiver)
    }

    pub fn sink(&self, cell: CellId, streams_output: bool) -> Sink {
        Sink { cell, streams_output, reports: self.clone() }
    }

    async fn signal(&self, cell: CellId, signal: Signal) {
        // If the session is gone, the sending task is about to be aborted, so the error can be ignored.
        _ = self.signals.send(Box::new((cell, signal))).await;
    }
}

/// Dropping it kills the cell's process.
pub struct CellTask {
    inputs: queue::Sender<Held<Input>>,
    /// The allowance that is charged for the inputs that the process has not read yet.
    payer: Allowance,
    task: AbortHandle,
}

impl CellTask {
    pub fn spawn(
        host: Arc<Host>,
        mut sink: Sink,
        used: Option<Worker>,
        (inputs, assignment): (queue::Sender<Held<Input>>, Assignment<queue::Receiver<Held<Input>>>),
    ) -> Self {
        let payer = assignment.meter.held.clone();
        let task = tokio::spawn(async move {
            let ending = host.sandbox.run(used, assignment, &mut sink).await;
            sink.reports.signal(sink.cell, Signal::Ended(ending)).await;
        });
        Self { inputs, payer, task: task.abort_handle() }
    }

    pub fn send(&self, input: Input) -> Result<(), queue::Full> {
        let bytes = input.bytes();
        self.inputs.send(self.payer.hold(input, bytes), bytes)
    }
}

impl Drop for CellTask {
    fn drop(&mut self) {
        self.task.abort();
    }
}

pub struct Sink {
    cell: CellId,
    streams_output: bool,
    reports: ReportChannel,
}

impl ReportSink for Sink {
    async fn deliver(&mut self, report: Held<Report>) {
        let for_the_caller = match &*report {
            Report::Call { input, .. } => Some(input.as_ref().map_or(0, String::len)),
            Report::Notify(text) => Some(text.len()),
            Report::Output(item) if self.streams_output => Some(item.bytes()),
            _ => None,
        };
        let mut credit = None;
        if let Some(bytes) = for_the_caller {
            let share = (bytes + EVENT_BYTES).min(BACKLOG_BYTES) as u32;
            credit = self.reports.backlog.clone().acquire_many_owned(share).await.ok().map(Credit);
        }
        self.reports.signal(self.cell, Signal::Report(report, credit)).await;
    }
}
