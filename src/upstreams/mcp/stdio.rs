//! The stdio transport: one message on each line.

use std::{io::ErrorKind, pin::pin, sync::Arc, time::Duration};

use tokio::{
    io::{AsyncWriteExt, BufReader},
    net::unix::pipe,
    process::ChildStdout,
    sync::{Mutex, mpsc},
    time::{Instant, timeout_at},
};
use tokio_util::sync::CancellationToken;

use super::{
    exchange::Exchange,
    lines::{Line, PIECE_BYTES, admit_message, next_line, skip_line},
    message::{self, Fault, Message},
};
use crate::{
    plumbing::{clock::FOREVER, heavy},
    upstreams::{secrets::Secrets, upstream::Unavailable},
};

/// More than the calls that fit into a pipe, since each of them may have to be cancelled.
const QUEUED_NOTICES: usize = 1024;

/// A server's standard input. Each call writes its own line, so a call that is given up while it waits is never sent.
#[derive(Clone)]
pub struct Input {
    /// `None` once it has been closed.
    pipe: Arc<Mutex<Option<pipe::Sender>>>,
    last_write: Arc<parking_lot::Mutex<Instant>>,
    notices: mpsc::Sender<String>,
    closed: CancellationToken,
}

impl Input {
    /// The pipe is closed when `closed` is cancelled.
    pub fn new(pipe: pipe::Sender, closed: &CancellationToken) -> Self {
        let (notices, mut queued) = mpsc::channel(QUEUED_NOTICES);
        let input = Self {
            pipe: Arc::new(Mutex::new(Some(pipe))),
            last_write: Arc::new(Instant::now().into()),
            notices,
            closed: closed.clone(),
        };
        let writer = input.clone();
        tokio::spawn(async move {
            let writing = async {
                while let Some(line) = queued.recv().await {
                    _ = writer.write(line, FOREVER).await;
                }
            };
            writer.closed.run_until_cancelled(writing).await;
            writer.pipe.lock().await.take();
        });
        input
    }

    /// Sends a message that nobody waits for.
    pub fn post(&self, line: String) {
        // To wait for a server that does not read would keep its replies from being read.
        _ = self.notices.try_send(line);
    }

    /// Returns as soon as the server has the start of the line. It fails, with nothing sent, if the server has read
    /// nothing for `patience`.
    pub async fn write(&self, line: String, patience: Duration) -> Result<(), Fault> {
        let mut since = Instant::now();
        let mut writing = pin!(self.begin_line(line + "\n"));
        loop {
            if let Ok(written) = timeout_at(since + patience, &mut writing).await {
                return written.ok_or(Fault::ConnectionGone);
            }
            let last_write = *self.last_write.lock();
            if last_write <= since {
                let limit = cellhost_frames::Limit::McpCall(patience);
                return Err(Fault::NotSent(Unavailable::with_advice(format!("it has read no input within {limit}"))));
            }
            since = last_write;
        }
    }

    async fn begin_line(&self, line: String) -> Option<()> {
        let mut guard = self.pipe.clone().lock_owned().await;
        let pipe = guard.as_ref()?;
        let written = loop {
            pipe.writable().await.ok()?;
            match pipe.try_write(line.as_bytes()) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                written => break written.ok()?,
            }
        };
        *self.last_write.lock() = Instant::now();
        if written < line.len() {
            // Half a line would spoil the next one, so the rest follows even if the call is given up.
            tokio::spawn(self.closed.clone().run_until_cancelled_owned(async move {
                guard.as_mut()?.write_all(&line.as_bytes()[written..]).await.ok()
            }));
        }
        Some(())
    }
}

/// Hands each message to the exchange, until the output ends.
pub async fn read_output(server: &str, output: ChildStdout, exchange: &Exchange, input: &Input) {
    let mut reader = BufReader::with_capacity(PIECE_BYTES, output);
    let mut has_warned = false;
    // A message that is indented over many lines, against the rules.
    let mut indented = Vec::new();
    let read = |bytes: &[u8]| heavy::run(bytes.len(), || message::read(bytes, &Secrets::default()));
    loop {
        let mut charge = None;
        let admit = |bytes| match indented.len() + bytes {
            // To refuse a message fails every open call, so a small one is always taken.
            ..=PIECE_BYTES => Ok(()),
            bytes => admit_message(charge.get_or_insert_with(|| exchange.payer().charge(0)), bytes),
        };
        let Ok(Some(line)) = next_line(&mut reader, admit).await else { return };
        let messages = match line {
            Line::Whole(line) if line.trim_ascii_end() == b"{" => {
                indented = line;
                continue;
            }
            Line::Whole(line)
                if !indented.is_empty() && line.first().is_some_and(|first| b" \t\"}".contains(first)) =>
            {
                indented.extend(&line);
                if !line.starts_with(b"}") {
                    continue;
                }
                // It may as well be an object that the server has logged, so only a sound reply counts.
                let is_reply = |message: &Message| {
                    matches!(message, Message::Reply { id: Some(_), outcome: Ok(_) | Err(Fault::Error { .. }) })
                };
                read(&std::mem::take(&mut indented)).into_iter().filter(is_reply).collect()
            }
            Line::Whole(line) if line.trim_ascii().is_empty() => continue,
            Line::Whole(line) => read(&line),
            Line::TooLong(start, limit) => {
                drop(charge);
                let Ok(ends) = skip_line(&mut reader, start).await else { return };
                // An indented message could be valid without this line, so all of it is given up.
                let remains = [ends, std::mem::take(&mut indented)];
                let failure_of = |text| message::unreadable(&String::from_utf8_lossy(text), Fault::TooLarge(limit));
                Vec::from_iter(remains.iter().map(Vec::as_slice).find_map(failure_of))
            }
        };
        if messages.is_empty() && !std::mem::replace(&mut has_warned, true) {
            tracing::warn!(server, "an MCP server prints lines that are not JSON-RPC, which are skipped");
        }
        for answer in messages.into_iter().filter_map(|message| exchange.receive(message, None)) {
            input.post(answer.to_string());
        }
    }
}
