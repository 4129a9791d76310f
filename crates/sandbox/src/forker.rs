//! The server's side of the zygote: starts it, asks it for forks and replaces it.

use std::{
    env,
    io::{self, IoSlice},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::process::CommandExt,
    },
    process::{Command, Stdio},
    sync::Arc,
    thread,
    time::Duration,
};

use anyhow::{Context, anyhow};
use cellhost_frames::{Hello, Layers};
use rustix::{
    net::{AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType},
    process::Pid,
};
use tokio::{
    net::UnixStream,
    sync::{Mutex, Semaphore, mpsc, oneshot},
    time::timeout,
};
use tracing::warn;

use crate::{
    child::Child,
    frame_reader::{FrameReader, ReadError},
    monitor::Monitor,
    worker::Worker,
    zygote,
};

/// Forks share their zygote's hash seeds and address layout, so the zygote is replaced after this many forks.
const FORKS_PER_ZYGOTE: u32 = 4096;
/// Few enough that the control socket never fills.
const FORKS_IN_FLIGHT: usize = 32;
const FORK_DEADLINE: Duration = Duration::from_secs(20);
const HELLO_BYTES: usize = 4096;
/// All of the environment that a cell gets: its zone and locale.
const INHERITED_VARIABLES: [&str; 5] = ["TZ", "TZDIR", "LC_ALL", "LC_MESSAGES", "LANG"];

struct Zygote {
    control: OwnedFd,
    /// Killed on drop, which happens only after the last fork in flight has finished.
    _child: Child,
}

pub struct Forker {
    monitor: Arc<Monitor>,
    launcher: mpsc::Sender<oneshot::Sender<io::Result<Zygote>>>,
    /// The zygote in use and the number of forks asked of it.
    current: Mutex<Option<(Arc<Zygote>, u32)>>,
    in_flight: Semaphore,
    latest_failure: parking_lot::Mutex<Option<String>>,
}

enum ForkError {
    ZygoteLost,
    Other(anyhow::Error),
}

impl<E: Into<anyhow::Error>> From<E> for ForkError {
    fn from(error: E) -> Self {
        Self::Other(error.into())
    }
}

impl Forker {
    pub fn new(settings: zygote::ZygoteOptions, monitor: Arc<Monitor>) -> io::Result<Self> {
        let (launcher, mut requests) = mpsc::channel::<oneshot::Sender<_>>(1);
        let reaper = monitor.clone();
        // The parent-death signal is sent when the thread that started the zygote exits, and every cell is that
        // thread's child too. That thread must therefore live as long as the sandbox, which no runtime thread is
        // guaranteed to do.
        thread::Builder::new().name("cellhost-parent".into()).spawn(move || {
            while let Some(reply) = requests.blocking_recv() {
                _ = reply.send(launch(&settings, &reaper));
            }
        })?;
        Ok(Self {
            monitor,
            launcher,
            current: Mutex::new(None),
            in_flight: Semaphore::new(FORKS_IN_FLIGHT),
            latest_failure: None.into(),
        })
    }

    /// Makes a confined process. Must be run to its end, or that process would never be reaped.
    pub async fn fork(&self) -> anyhow::Result<(Worker, Layers)> {
        let forked = self.fork_from_any_zygote().await;
        *self.latest_failure.lock() = forked.as_ref().err().map(|error| format!("{error:#}"));
        forked
    }

    pub fn latest_failure(&self) -> Option<String> {
        self.latest_failure.lock().clone()
    }

    async fn fork_from_any_zygote(&self) -> anyhow::Result<(Worker, Layers)> {
        let _turn = self.in_flight.acquire().await?;
        for _ in 0..3 {
            let zygote = self.zygote().await.context("starting the zygote")?;
            match timeout(FORK_DEADLINE, self.fork_from(&zygote)).await {
                Ok(Ok(forked)) => return Ok(forked),
                Ok(Err(ForkError::Other(error))) => return Err(error),
                Ok(Err(ForkError::ZygoteLost)) | Err(_) => {
                    if self.current.lock().await.take_if(|(current, _)| Arc::ptr_eq(current, &zygote)).is_some() {
                        warn!("the zygote does not answer; replacing it");
                    }
                }
            }
        }
        Err(anyhow!("the zygote keeps dying before it forks"))
    }

    async fn zygote(&self) -> anyhow::Result<Arc<Zygote>> {
        let mut current = self.current.lock().await;
        if let Some((zygote, forks)) = &mut *current
            && *forks < FORKS_PER_ZYGOTE
        {
            *forks += 1;
            return Ok(zygote.clone());
        }
        let (reply, launched) = oneshot::channel();
        self.launcher.send(reply).await.map_err(|_| anyhow!("the parent thread is gone"))?;
        let zygote = Arc::new(launched.await??);
        *current = Some((zygote.clone(), 1));
        Ok(zygote)
    }

    async fn fork_from(&self, zygote: &Zygote) -> Result<(Worker, Layers), ForkError> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        send_descriptor(&zygote.control, theirs.as_fd()).map_err(|_| ForkError::ZygoteLost)?;
        drop(theirs);
        ours.set_nonblocking(true)?;
        let mut socket = UnixStream::from_std(ours)?;
        let hello = match FrameReader::new(&mut socket, HELLO_BYTES, Default::default()).next::<Hello>().await {
            Err(ReadError::Closed) => return Err(ForkError::ZygoteLost),
            read => read?.release(),
        };
        let child = hello.pid.and_then(Pid::from_raw).map(|pid| Child::adopt(pid, self.monitor.clone()));
        let layers = hello.confinement.map_err(anyhow::Error::msg)?;
        Ok((Worker::new(socket, child.context("the process gave no id")?, hello.sealed_bytes), layers))
    }
}

fn launch(settings: &zygote::ZygoteOptions, monitor: &Arc<Monitor>) -> io::Result<Zygote> {
    let (control, theirs) =
        rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    // This path names the running program even after its file has been replaced.
    let process = Command::new("/proc/self/exe")
        .arg0("cellhost")
        .args([zygote::ARGUMENT, &serde_json::to_string(settings)?])
        .env_clear()
        .envs(INHERITED_VARIABLES.iter().filter_map(|name| Some((name, env::var_os(name)?))))
        .stdin(theirs)
        .stdout(Stdio::null())
        // Use a separate process group, so that Ctrl-C at a terminal reaches only the server, which decides what
        // happens to the cells.
        .process_group(0)
        .spawn()?;
    Ok(Zygote { control, _child: Child::adopt(Pid::from_child(&process), monitor.clone()) })
}

fn send_descriptor(control: &OwnedFd, descriptor: BorrowedFd<'_>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    let descriptors = [descriptor];
    ancillary.push(SendAncillaryMessage::ScmRights(&descriptors));
    rustix::net::sendmsg(control, &[IoSlice::new(&[0])], &mut ancillary, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)?;
    Ok(())
}
