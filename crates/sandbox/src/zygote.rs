//! The process that every cell is a fork of.
//!
//! It is single-threaded and holds a ready engine. Its standard input is a socket on which each
//! message carries one descriptor; it answers by forking a confined process that serves it.

use std::{
    fs::{self, File},
    io::{self, IoSliceMut, Write},
    mem::MaybeUninit,
    os::fd::{OwnedFd, RawFd},
    time::Duration,
};

use anyhow::{Context, ensure};
use cellhost_frames::{Hello, Layers};
use rustix::{
    net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg},
    process::{Pid, Signal, getpid, getppid, set_parent_process_death_signal},
};
use seccompiler::BpfProgram;
use serde::{Deserialize, Serialize};

use crate::{confine, sealed};

/// The first argument of a zygote; the second is its [`ZygoteOptions`] as JSON.
pub const ARGUMENT: &str = "__zygote";

/// Sealing starts only after this many forks. It costs about as much as it saves over that many, and a host that Codex
/// starts may need only one fork.
const FORKS_WORTH_SEALING: u32 = 8;

const CONTROL: RawFd = 0;
/// Where a cell's socket lands, since it is the lowest free descriptor.
const CELL_SOCKET: RawFd = 1;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ZygoteOptions {
    /// The highest limits that any cell may have.
    pub memory_bytes: usize,
    pub cpu_time: Duration,
    pub require_seccomp: bool,
}

struct Confinement {
    settings: ZygoteOptions,
    server: Option<Pid>,
    landlock: bool,
    filter: BpfProgram,
}

/// `prepare` runs once, before the first fork. The function that it returns runs in each fork, on that fork's socket.
pub fn main<Serve: Fn(File)>(settings: &str, prepare: impl FnOnce() -> anyhow::Result<Serve>) -> anyhow::Result<()> {
    let settings: ZygoteOptions = serde_json::from_str(settings)?;
    let server = getppid();
    set_parent_process_death_signal(Some(Signal::KILL))?;
    rustix::thread::set_name(c"cellhost-zygote")?;
    ignore_requests_to_stop();
    let inherited = open_descriptors()?;
    let filter = confine::seccomp_filter(CELL_SOCKET)?;
    let serve = prepare()?;
    confine::limit_zygote(settings.memory_bytes)?;
    let confinement = Confinement { settings, server, landlock: confine::landlock()?, filter };
    for descriptor in inherited.into_iter().filter(|&descriptor| descriptor != CONTROL) {
        // SAFETY: nothing in this process owns these descriptors or uses them afterwards.
        unsafe { libc::close(descriptor) };
    }

    // A failure is ignored here. If seccomp is unavailable, each cell reports that when its own filter fails.
    _ = seccompiler::apply_filter(&confine::zygote_filter(CELL_SOCKET)?);

    let (mut forks, mut sealed_bytes) = (0, 0);
    while let Some(socket) = receive_socket()? {
        forks += 1;
        if forks == FORKS_WORTH_SEALING {
            // If sealing fails, forks still work as before.
            sealed_bytes = sealed::relocated_tables().unwrap_or(0);
        }
        let mut socket = File::from(socket);
        match fork_sibling() {
            Ok(Fork::Parent) => {}
            Ok(Fork::Child) => {
                let pid = Some(getpid().as_raw_nonzero().get());
                let confinement = confinement.enter().map_err(|error| format!("{error:#}"));
                let confined = confinement.is_ok();
                if greet(&mut socket, &Hello { pid, confinement, sealed_bytes }).is_ok() && confined {
                    serve(socket);
                }
                // SAFETY: `_exit` has no preconditions. It runs no clean-up, which the filter would not allow.
                unsafe { libc::_exit(0) };
            }
            // If the greeting cannot be sent, the server is no longer waiting for this process and does not need the
            // reason.
            Err(error) => {
                _ = greet(&mut socket, &Hello { pid: None, confinement: Err(format!("fork: {error}")), sealed_bytes })
            }
        }
    }
    Ok(())
}

impl Confinement {
    fn enter(&self) -> anyhow::Result<Layers> {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        ensure!(getppid() == self.server, "the server is gone");
        rustix::thread::set_name(c"cellhost-cell")?;
        // SAFETY: only the zygote reads the control socket, and this process never returns to its loop.
        unsafe { libc::close(CONTROL) };
        confine::limit_cell(self.settings.cpu_time)?;
        let seccomp = match seccompiler::apply_filter(&self.filter) {
            Err(error) if self.settings.require_seccomp => {
                return Err(error).context("seccomp is not available (--allow-no-seccomp runs cells without it)");
            }
            applied => applied.is_ok(),
        };
        Ok(Layers { landlock: self.landlock, seccomp })
    }
}

/// systemd and a terminal signal every process of the host at once. Only the server may act on that, so that running
/// cells get their grace period. Cells inherit this, and die with the server.
fn ignore_requests_to_stop() {
    for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGHUP] {
        // SAFETY: ignoring a signal installs no handler.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
}

fn greet(socket: &mut File, hello: &Hello) -> anyhow::Result<()> {
    let mut buffer = Vec::new();
    cellhost_frames::encode(hello, &mut buffer)?;
    Ok(socket.write_all(&buffer)?)
}

fn open_descriptors() -> anyhow::Result<Vec<RawFd>> {
    let entries = fs::read_dir("/proc/self/fd").context("listing /proc/self/fd")?;
    entries.map(|entry| Ok(entry?.file_name().to_string_lossy().parse()?)).collect()
}

/// The next socket to fork for, or `None` once the server has let go of this zygote.
fn receive_socket() -> io::Result<Option<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    rustix::io::retry_on_intr(|| {
        recvmsg(rustix::stdio::stdin(), &mut [IoSliceMut::new(&mut [0])], &mut ancillary, RecvFlags::empty())
    })?;
    Ok(ancillary.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    }))
}

enum Fork {
    Parent,
    Child,
}

/// Forks a child of the server's, which therefore outlives this zygote and is reaped by the server.
fn fork_sibling() -> io::Result<Fork> {
    let flags = libc::c_long::from(libc::CLONE_PARENT | libc::SIGCHLD);
    // SAFETY: with no new stack and nothing shared, `clone` is `fork`. This process has one thread, so
    // no lock is held and libc's fork handlers, which the raw call skips, would have nothing to do.
    match unsafe { libc::syscall(libc::SYS_clone, flags, 0_usize, 0_usize, 0_usize, 0_usize) } {
        -1 => Err(io::Error::last_os_error()),
        0 => Ok(Fork::Child),
        _ => Ok(Fork::Parent),
    }
}
