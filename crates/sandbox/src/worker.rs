//! A confined process, as the server sees it.

use std::{convert::Infallible, sync::Arc, time::Duration};

use cellhost_frames::{Input, Report};
use rustix::{io::Errno, net::RecvFlags};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    net::UnixStream,
    time::timeout,
};
use tokio_stream::{Stream, StreamExt};

use crate::{
    account::{Account, CellLimits},
    allowance::{Allowance, Held},
    child::Child,
    failure::Failure,
    frame_reader::{FrameReader, ReadError},
    kernel,
    meter::Meter,
    testimony::Testimony,
};

/// The most CPU time that a process may have used and still be reused. The kernel's CPU limit covers all the cells of a
/// process, and leaves only so much room for earlier cells.
const REUSE_CPU: Duration = Duration::from_secs(1);

/// Dozing and waking cost a few tenths of a millisecond, which is negligible compared with this delay.
const DOZE_AFTER: Duration = Duration::from_millis(150);

pub struct Worker {
    socket: UnixStream,
    child: Child,
    /// The CPU time of its earlier cells.
    cpu_used: Duration,
    sealed_bytes: usize,
}

/// One cell's run in a worker.
pub struct Assignment<Inputs> {
    pub limits: CellLimits,
    pub meter: Arc<Meter>,
    /// The inputs for the process. The first input is the job.
    pub inputs: Inputs,
    /// Whether to take a final memory sample for the meter. That can cost a tenth of the time of a short cell.
    pub measures_memory: bool,
}

/// Where a worker's reports go. The process stalls while one is being delivered.
pub trait ReportSink {
    fn deliver(&mut self, report: Held<Report>) -> impl Future<Output = ()> + Send;
}

pub enum Ending {
    /// The script ended. With `Some`, its process is ready for another cell.
    Finished(Result<(), Failure>, Option<Worker>),
    /// The process died before it reported how the script ended.
    Lost(Failure),
}

impl Worker {
    pub(super) fn new(socket: UnixStream, child: Child, sealed_bytes: usize) -> Self {
        Self { socket, child, sealed_bytes, cpu_used: Duration::ZERO }
    }

    /// Whether a waiting process is still there and silent.
    pub fn is_ready(&self) -> bool {
        rustix::net::recv(&self.socket, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT) == Err(Errno::AGAIN)
    }

    pub(super) fn anonymous_bytes(&self) -> usize {
        kernel::memory(self.child.pid).unwrap_or_default().anonymous
    }

    /// Runs one cell. Dropping the future kills the process.
    pub(super) async fn run(
        mut self,
        cell: Assignment<impl Stream<Item = Held<Input>> + Unpin>,
        inherited_bytes: usize,
        sink: &mut impl ReportSink,
    ) -> Ending {
        let Assignment { limits, meter, inputs, measures_memory } = cell;
        let inherited_bytes = inherited_bytes.saturating_sub(self.sealed_bytes);
        let account = Arc::new(Account::new(self.child.pid, limits, meter, self.cpu_used, inherited_bytes));
        self.child.monitor.open(account.clone());

        let (reading, writing) = self.socket.split();
        let mut reader = FrameReader::new(reading, limits.frame_bytes, account.meter.held.clone());
        let (mut mid_frame, mut testimony) = (false, Testimony::default());
        let done = tokio::select! {
            biased;
            never = feed(inputs, writing, &self.child, &mut mid_frame) => match never {},
            done = relay(&mut reader, sink, &self.child, &mut testimony) => done,
        };
        let in_step = !mid_frame && reader.is_between_frames();

        account.sample_cpu();
        match done {
            Ok((result, reusable)) => {
                if measures_memory {
                    account.sample_memory();
                }
                self.child.monitor.close(self.child.pid);
                self.cpu_used += account.cpu_time();
                let reusable = reusable && in_step && account.is_unmarked() && self.cpu_used < REUSE_CPU;
                let result = result.map_err(|fault| testimony.judge(fault, limits.memory_bytes));
                Ending::Finished(result, reusable.then_some(self))
            }
            Err(ReadError::Frame(error)) => Ending::Lost(Failure::protocol(error)),
            Err(ReadError::Closed) => Ending::Lost(match account.verdict() {
                Some(failure) => failure.clone(),
                None => {
                    let death = self.child.cause_of_death().await;
                    testimony.when_lost().filter(|_| !death.is_external).unwrap_or(death)
                }
            }),
        }
    }
}

/// Writes inputs for as long as it can. It never ends, since only the reader learns why a process went away.
async fn feed(
    mut inputs: impl Stream<Item = Held<Input>> + Unpin,
    mut socket: impl AsyncWrite + Unpin,
    child: &Child,
    mid_frame: &mut bool,
) -> Infallible {
    let mut is_dozing = false;
    loop {
        let input = if is_dozing {
            inputs.next().await
        } else {
            let doze = |_| Some(Allowance::default().hold(Input::Doze, 0));
            timeout(DOZE_AFTER, inputs.next()).await.unwrap_or_else(doze)
        };
        let Some(input) = input else { break };
        is_dozing = *input == Input::Doze;
        *mid_frame = true;
        let mut encoded = Ok(());
        let buffer = input.map(|input| {
            let mut buffer = Vec::new();
            encoded = cellhost_frames::encode(&input, &mut buffer);
            buffer
        });
        if encoded.is_err() || socket.write_all(&buffer).await.is_err() {
            kernel::kill(child.pid);
            break;
        }
        *mid_frame = false;
        child.monitor.activate(child.pid);
    }
    std::future::pending().await
}

async fn relay(
    reader: &mut FrameReader<impl AsyncRead + Unpin>,
    sink: &mut impl ReportSink,
    child: &Child,
    testimony: &mut Testimony,
) -> Result<(Result<(), cellhost_frames::Fault>, bool), ReadError> {
    loop {
        let report = reader.next::<Report>().await?;
        match &*report {
            Report::Done { result, reusable } => return Ok((result.clone(), *reusable)),
            Report::IfLost(syntax_error) => testimony.note_if_lost(syntax_error.clone()),
            _ => {
                // The process may have been blocked in a write until now, in which case the monitor has marked it as
                // parked.
                child.monitor.activate(child.pid);
                testimony.note_action();
                sink.deliver(report).await;
            }
        }
    }
}
