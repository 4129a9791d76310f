//! The process's socket to the server. If the server goes away, the process quits.

use std::{
    cell::RefCell,
    collections::VecDeque,
    fs::File,
    io::{self, ErrorKind, Read, Write},
    sync::OnceLock,
};

use bytes::BytesMut;
use cellhost_frames::{Answer, Decoded, Fault, Input, Report};

/// Small, because every byte that a parked cell has touched counts.
const READ_BYTES: usize = 1024;

static SOCKET: OnceLock<File> = OnceLock::new();

thread_local! {
    static UNDECODED: RefCell<BytesMut> = RefCell::default();
    /// Inputs that were ahead of an answer. The server bounds them, as the script's unread results.
    static SET_ASIDE: RefCell<VecDeque<Input>> = RefCell::default();
}

/// Has the C library register the thread's variables.
pub fn prepare() {
    UNDECODED.take();
    SET_ASIDE.take();
}

pub fn open(socket: File) {
    SOCKET.get_or_init(|| socket);
}

fn socket() -> &'static File {
    SOCKET.get().unwrap_or_else(|| quit())
}

pub fn send(report: &Report) {
    let mut buffer = Vec::new();
    if cellhost_frames::encode(report, &mut buffer).is_err() || socket().write_all(&buffer).is_err() {
        quit();
    }
}

/// Sends a report and waits to be killed, so that the server can still ask the kernel about this process.
fn send_last(report: &Report) -> ! {
    send(report);
    let mut ignored = [0; READ_BYTES];
    while matches!(socket().read(&mut ignored), Ok(1..)) {}
    quit()
}

/// Sends a report that the server answers, and waits for that answer.
pub fn ask(question: &Report) -> Answer {
    send(question);
    loop {
        match read() {
            Input::Answer(answer) => return answer,
            other => SET_ASIDE.with_borrow_mut(|inputs| inputs.push_back(other)),
        }
    }
}

/// The next input, if it has arrived already.
pub fn poll() -> Option<Input> {
    SET_ASIDE.with_borrow_mut(VecDeque::pop_front).or_else(|| decode().ok())
}

pub fn receive() -> Input {
    poll().unwrap_or_else(read)
}

/// The next frame, or how many bytes it lacks.
fn decode() -> Result<Input, usize> {
    UNDECODED.with_borrow_mut(|buffer| match cellhost_frames::decode(buffer, usize::MAX) {
        Ok(Decoded::Frame(input)) => {
            if buffer.is_empty() {
                *buffer = BytesMut::new();
            }
            Ok(input)
        }
        Ok(Decoded::Missing(bytes)) => Err(bytes),
        Err(_) => quit(),
    })
}

fn read() -> Input {
    loop {
        match decode() {
            Ok(input) => return input,
            Err(missing) => UNDECODED.with_borrow_mut(|buffer| fill(buffer, missing)).unwrap_or_else(|_| quit()),
        }
    }
}

fn fill(buffer: &mut BytesMut, missing: usize) -> io::Result<()> {
    let (mut filled, needed) = (buffer.len(), buffer.len() + missing);
    buffer.resize(needed + READ_BYTES, 0);
    while filled < needed {
        match socket().read(&mut buffer[filled..])? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            read => filled += read,
        }
    }
    buffer.truncate(filled);
    Ok(())
}

/// Ends the cell from anywhere, with nothing else running: no `catch`, `finally` or microtask.
pub fn finish(result: Result<(), Fault>) -> ! {
    send_last(&Report::Done { result, reusable: false })
}

/// Leaves the process without running any clean-up, which the system call filter would not allow.
pub fn quit() -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(0) }
}
