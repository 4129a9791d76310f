//! The audit log: one JSON line for each call, decision, refusal and turn. `docs/approvals.md` has the format.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, Seek, Write},
    os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use anyhow::Context;
use cellhost_sandbox::Held;
use serde::Serialize;
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};
use tokio::sync::{mpsc, oneshot};
use tracing::{error, info};

use crate::{
    admission::Caller,
    plumbing::{heavy, json},
};

const QUEUED_LINES: usize = 16 << 10;
/// How long a call waits for its line. A stuck disk must refuse calls rather than hold them for ever.
const PATIENCE: Duration = Duration::from_secs(10);

/// One line, less its time and its caller.
#[derive(Default, Serialize)]
pub struct Entry<'a> {
    pub event: &'static str,
    #[serde(flatten)]
    pub scope: Option<&'a Scope>,
    /// The named session of a run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub execution: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub invocation: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<&'a str>,
    pub outcome: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration_ms: Option<f64>,
    #[serde(flatten)]
    pub more: serde_json::Map<String, serde_json::Value>,
    #[serde(skip)]
    pub input: Option<&'a str>,
}

/// What a call is part of.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    Session(String),
    Run(String),
    Turn(String),
}

impl Scope {
    pub fn id(&self) -> &str {
        let (Self::Session(id) | Self::Run(id) | Self::Turn(id)) = self;
        id
    }
}

#[derive(Serialize)]
struct Line<'a> {
    time: String,
    caller: &'a str,
    #[serde(flatten)]
    entry: &'a Entry<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    input_sha256: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    input: Option<Box<RawValue>>,
}

type Queued = (Held<Vec<u8>>, Option<oneshot::Sender<()>>);

pub struct Audit {
    lines: mpsc::Sender<Queued>,
    lost: Arc<AtomicU64>,
    keeps_inputs: bool,
}

impl Audit {
    pub fn open(path: &Path, keeps_inputs: bool) -> anyhow::Result<Self> {
        let file = append_to(path).with_context(|| format!("opening the audit log {}", path.display()))?;
        let ((lines, queued), lost) = (mpsc::channel(QUEUED_LINES), Arc::<AtomicU64>::default());
        let writer = Writer { path: path.into(), file, lost: lost.clone(), is_failing: false, has_seen_end: false };
        std::thread::Builder::new().name("cellhost-audit".into()).spawn(move || writer.serve(queued))?;
        Ok(Self { lines, lost, keeps_inputs })
    }

    /// Queues a line. If the writer has fallen too far behind, the line is counted as lost.
    pub fn note(&self, caller: &Caller, entry: &Entry<'_>) {
        if self.lines.try_send((self.line(caller, entry), None)).is_err() {
            self.lost.fetch_add(1, Relaxed);
        }
    }

    /// Says whether the line has been written.
    pub async fn write(&self, caller: &Caller, entry: &Entry<'_>) -> bool {
        self.confirm(self.line(caller, entry)).await
    }

    /// Waits until the lines that are queued have been written.
    pub async fn flush(&self) {
        self.confirm(Held::default()).await;
    }

    async fn confirm(&self, line: Held<Vec<u8>>) -> bool {
        let (receipt, written) = oneshot::channel();
        let confirmed = async { self.lines.send((line, Some(receipt))).await.is_ok() && written.await.is_ok() };
        tokio::time::timeout(PATIENCE, confirmed).await.unwrap_or(false)
    }

    fn line(&self, caller: &Caller, entry: &Entry<'_>) -> Held<Vec<u8>> {
        heavy::run(entry.input.map_or(0, str::len), || {
            // An input may hold line breaks between its tokens.
            let one_line = |input| {
                RawValue::from_string(json::compact(input).unwrap_or_else(|_| serde_json::json!(input).to_string()))
                    .ok()
            };
            let line = Line {
                time: now(),
                caller: caller.name(),
                entry,
                input_sha256: entry.tool.as_ref().map(|_| hex::encode(Sha256::digest(entry.input.unwrap_or_default()))),
                input: entry.input.filter(|_| self.keeps_inputs).and_then(one_line),
            };
            let mut bytes = serde_json::to_vec(&line).unwrap_or_default();
            bytes.push(b'\n');
            let size = bytes.len();
            caller.memory().hold(bytes, size)
        })
    }
}

fn now() -> String {
    humantime::format_rfc3339_millis(SystemTime::now()).to_string()
}

fn append_to(path: &Path) -> io::Result<File> {
    OpenOptions::new().append(true).create(true).mode(0o600).open(path)
}

struct Writer {
    path: PathBuf,
    file: File,
    lost: Arc<AtomicU64>,
    is_failing: bool,
    /// The file is known to end with a whole line.
    has_seen_end: bool,
}

impl Writer {
    fn serve(mut self, mut queued: mpsc::Receiver<Queued>) {
        let mut batch = Vec::new();
        while queued.blocking_recv_many(&mut batch, 256) > 0 {
            let mut written = self.prepare();
            for (line, receipt) in batch.drain(..) {
                written = written.and_then(|()| self.append(&line));
                match (&written, receipt) {
                    (Ok(()), Some(receipt)) => _ = receipt.send(()),
                    (Err(_), _) if !line.is_empty() => _ = self.lost.fetch_add(1, Relaxed),
                    _ => {}
                }
            }
            match (&written, std::mem::replace(&mut self.is_failing, written.is_err())) {
                (Err(cause), false) => error!("cannot write the audit log, so host-run calls are refused: {cause}"),
                (Ok(()), true) => info!("the audit log can be written again"),
                _ => {}
            }
        }
    }

    /// Gets the file ready for further lines, and says in it how many were lost.
    fn prepare(&mut self) -> io::Result<()> {
        // Log rotation renames or removes the file, and expects a new one under the old name.
        let identity = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
        if fs::metadata(&self.path).ok().map(identity) != Some(identity(self.file.metadata()?)) {
            (self.file, self.has_seen_end) = (append_to(&self.path)?, false);
        }
        if !self.has_seen_end && self.ends_in_half_a_line()? {
            self.file.write_all(b"\n")?;
            self.lost.fetch_add(1, Relaxed);
        }
        self.has_seen_end = true;
        if let lines @ 1.. = self.lost.load(Relaxed) {
            let notice = serde_json::json!({ "time": now(), "event": "lost", "lines": lines });
            self.append(format!("{notice}\n").as_bytes())?;
            self.lost.fetch_sub(lines, Relaxed);
        }
        Ok(())
    }

    /// A host that was killed, or whose disk was full, may have left half a line.
    fn ends_in_half_a_line(&self) -> io::Result<bool> {
        let Some(last) = self.file.metadata()?.len().checked_sub(1) else { return Ok(false) };
        // The operator may have let the host write the file, and not read it.
        let (Ok(file), mut byte) = (File::open(&self.path), [0]) else { return Ok(self.is_failing) };
        file.read_exact_at(&mut byte, last).map(|()| byte != *b"\n")
    }

    /// Writes the whole line or, if it can, none of it.
    fn append(&mut self, line: &[u8]) -> io::Result<()> {
        let mut rest = line;
        while !rest.is_empty() {
            match self.file.write(rest) {
                Ok(written @ 1..) => rest = &rest[written..],
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                failed => {
                    self.has_seen_end = rest.len() == line.len() || self.take_back(line.len() - rest.len()).is_ok();
                    return failed.and(Err(io::ErrorKind::WriteZero.into()));
                }
            }
        }
        Ok(())
    }

    /// Removes the last bytes that this host wrote, unless another has written since.
    fn take_back(&mut self, bytes: usize) -> io::Result<()> {
        let end = self.file.stream_position()?;
        if self.file.metadata()?.len() != end {
            return Err(io::ErrorKind::ResourceBusy.into());
        }
        self.file.set_len(end.saturating_sub(bytes as u64))
    }
}
