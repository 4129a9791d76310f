//! A confined process, as the server sees it.

use std::{convert::Infallible, sync::Arc, time::Duration};

use bytes::BytesMut;
use rustix::{io::Errno, net::RecvFlags};
use serde::de::DeserializeOwned;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::UnixStream,
    time::timeout,
};
use tokio_stream::StreamExt;

use super::{
    account::{Account, CellLimits},
    child::Child,
    frame::{self, Decoded, Failure, FailureKind, FrameError, Input, Report},
    kernel,
    meter::Meter,
};
use crate::queue;

/// The kernel's backstop counts a process's CPU time over all its cells, and allows only so much more.
const REUSE_CPU: Duration = Duration::from_secs(1);

/// Dozing and waking cost a few tenths of a millisecond, which is nothing beside this.
const DOZE_AFTER: Duration = Duration::from_millis(150);

pub struct Worker {
    socket: UnixStream,
    child: Child,
    /// The CPU time of its earlier cells.
    cpu_used: Duration,
    sealed_bytes: usize,
}

/// One cell's run in a worker.
pub struct Assignment {
    pub limits: CellLimits,
    pub meter: Arc<Meter>,
    /// Starts with the job.
    pub inputs: queue::Receiver<Input>,
    /// Whether the meter needs a last look at the memory, which costs as much as a tenth of a short cell.
    pub measures_memory: bool,
}

/// Where a worker's reports go. The process stalls while one is being delivered.
pub trait ReportSink {
    fn deliver(&mut self, report: Report) -> impl Future<Output = ()> + Send;
}

pub enum Ending {
    /// The script ended. With `Some`, its process is ready for another cell.
    Finished(Result<(), Failure>, Option<Worker>),
    /// The process is gone, and with it the end of the script.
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
    pub(super) async fn run(mut self, cell: Assignment, inherited_bytes: usize, sink: &mut impl ReportSink) -> Ending {
        let Assignment { limits, meter, inputs, measures_memory } = cell;
        let inherited_bytes = inherited_bytes.saturating_sub(self.sealed_bytes);
        let account = Arc::new(Account::new(self.child.pid, limits, meter, self.cpu_used, inherited_bytes));
        self.child.monitor.open(account.clone());

        let (reading, writing) = self.socket.split();
        let mut reader = FrameReader::new(reading, limits.frame_bytes);
        let (mut mid_frame, mut if_lost) = (false, None);
        let done = tokio::select! {
            biased;
            never = feed(inputs, writing, &self.child, &mut mid_frame) => match never {},
            done = relay(&mut reader, sink, &mut if_lost) => done,
        };
        let in_step = !mid_frame && reader.buffer.is_empty();

        account.sample_cpu();
        match done {
            Ok((result, reusable)) => {
                if measures_memory {
                    account.sample_memory();
                }
                self.child.monitor.close(self.child.pid);
                self.cpu_used += account.cpu_time();
                let reusable = reusable && in_step && account.is_unmarked() && self.cpu_used < REUSE_CPU;
                Ending::Finished(result, reusable.then_some(self))
            }
            Err(ReadError::Frame(error)) => Ending::Lost(Failure::protocol(error)),
            Err(ReadError::Closed) => Ending::Lost(match account.verdict().cloned().or(if_lost) {
                Some(failure) => failure,
                None => {
                    let cause = self.child.cause_of_death().await;
                    Failure::new(FailureKind::Crashed, format!("the cell's process crashed: {cause}"))
                }
            }),
        }
    }
}

/// Writes inputs for as long as it can. It never ends, since only the reader learns why a process went away.
async fn feed(
    mut inputs: queue::Receiver<Input>,
    mut socket: impl AsyncWrite + Unpin,
    child: &Child,
    mid_frame: &mut bool,
) -> Infallible {
    let mut is_dozing = false;
    loop {
        let input = if is_dozing {
            inputs.next().await
        } else {
            timeout(DOZE_AFTER, inputs.next()).await.unwrap_or(Some(Input::Doze))
        };
        let Some(input) = input else { break };
        is_dozing = input == Input::Doze;
        let mut buffer = Vec::new();
        *mid_frame = true;
        let encoded = frame::encode(&input, &mut buffer);
        drop(input);
        if encoded.is_err() || socket.write_all(&buffer).await.is_err() {
            super::child::kill(child.pid);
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
    if_lost: &mut Option<Failure>,
) -> Result<(Result<(), Failure>, bool), ReadError> {
    loop {
        match reader.next().await? {
            Report::Done { result, reusable } => return Ok((result, reusable)),
            Report::IfLost(failure) => *if_lost = failure,
            report => sink.deliver(report).await,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("the process closed its socket")]
    Closed,
    #[error(transparent)]
    Frame(#[from] FrameError),
}

/// Reads frames with a buffer that stays tiny while a process is quiet, as most are.
pub struct FrameReader<R> {
    socket: R,
    buffer: BytesMut,
    chunk_bytes: usize,
    max_bytes: usize,
}

impl<R: AsyncRead + Unpin> FrameReader<R> {
    const CHUNK_BYTES: std::ops::RangeInclusive<usize> = 256..=64 << 10;

    pub fn new(socket: R, max_bytes: usize) -> Self {
        Self { socket, buffer: BytesMut::new(), chunk_bytes: *Self::CHUNK_BYTES.start(), max_bytes }
    }

    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<T, ReadError> {
        loop {
            let missing = match frame::decode(&mut self.buffer, self.max_bytes)? {
                Decoded::Frame(frame) => return Ok(frame),
                Decoded::Missing(bytes) => bytes,
            };
            if self.buffer.is_empty() {
                self.buffer = BytesMut::new();
            }
            self.buffer.reserve(missing.max(self.chunk_bytes));
            match self.socket.read_buf(&mut self.buffer).await {
                Ok(0) | Err(_) => return Err(ReadError::Closed),
                Ok(read) => self.chunk_bytes = (2 * read).clamp(*Self::CHUNK_BYTES.start(), *Self::CHUNK_BYTES.end()),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use proptest::prelude::*;

    use super::*;
    use crate::session::tests::seeded;

    const MAX_BYTES: usize = 1024;

    /// The reports before the first error, that error, and the room that reading them took.
    fn read_all(bytes: &[u8]) -> (Vec<Report>, ReadError, usize) {
        let (mut reader, mut reports) = (FrameReader::new(bytes, MAX_BYTES), Vec::new());
        loop {
            match reader.next().now_or_never().unwrap() {
                Ok(report) => reports.push(report),
                Err(error) => return (reports, error, reader.buffer.capacity()),
            }
        }
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn garbage_is_refused_without_taking_memory(
            size in prop_oneof![0..64_u32, any::<u32>()],
            body in prop::collection::vec(prop_oneof![0..12_u8, any::<u8>()], 0..64),
        ) {
            let mut bytes = Vec::new();
            frame::encode(&Report::Yield, &mut bytes).unwrap();
            bytes.extend(size.to_le_bytes().iter().chain(&body));
            let (reports, error, room) = read_all(&bytes);
            prop_assert_eq!(&reports[0], &Report::Yield);
            prop_assert!(room <= 2 * MAX_BYTES);
            if size as usize > MAX_BYTES {
                prop_assert!(matches!(error, ReadError::Frame(FrameError::TooLarge(_))));
            }
        }
    }
}
