//! Reads and writes rollouts, which are on another machine if the app-server is attached.

use std::{
    io,
    path::{Path, PathBuf},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use cellhost_frames::{Limit, MIB};
use cellhost_sandbox::Charge;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};
use tokio::{
    fs,
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
};
use tracing::warn;

use crate::{
    admission::{Caller, Refusal},
    agent::{codex::ThreadInfo, error::AgentError},
    app_server::Connection,
    host::Host,
    plumbing::heavy,
};

const LOCAL_BYTES: usize = 1024 * MIB;
/// The file must fit one of Codex's messages after base64 encoding.
const REMOTE_BYTES: usize = 44 * MIB;
/// The first line holds a thread's tools, which came in one of Codex's messages.
const FIRST_LINE_BYTES: u64 = 64 * MIB as u64;
/// The file itself, and a copy or a transcript of it.
const COPIES_IN_MEMORY: usize = 3;

pub struct Rollout {
    pub(super) thread: String,
    pub(super) path: PathBuf,
    pub(super) text: String,
    pub(super) charge: Charge,
}

/// The way to Codex's files, on behalf of one caller.
pub struct Disk<'a> {
    pub codex: &'a Connection,
    pub host: &'a Host,
    pub caller: &'a Caller,
    pub is_remote: bool,
}

impl Disk<'_> {
    pub async fn read(&self, thread: &str) -> Result<Rollout, AgentError> {
        let path = self.path_of(thread).await?;
        let (bytes, charge) = if self.is_remote { self.fetch(&path).await? } else { self.load(&path).await? };
        Ok(rollout(thread, path, bytes, charge))
    }

    /// Reads at least the first line.
    pub async fn read_start(&self, thread: &str) -> Result<Rollout, AgentError> {
        if self.is_remote {
            return self.read(thread).await;
        }
        let (path, mut bytes) = (self.path_of(thread).await?, Vec::new());
        let file = fs::File::open(&path).await.map_err(unreadable)?;
        BufReader::new(file.take(FIRST_LINE_BYTES)).read_until(b'\n', &mut bytes).await.map_err(unreadable)?;
        let charge = self.reserve(bytes.len(), LOCAL_BYTES)?;
        Ok(rollout(thread, path, bytes, charge))
    }

    pub(super) async fn write(&self, path: &Path, text: &str) -> Result<(), AgentError> {
        if self.is_remote {
            let params = json!({ "path": path.to_string_lossy(), "dataBase64": STANDARD.encode(text) });
            return Ok(self.codex.request::<IgnoredAny>("fs/writeFile", params).await.map(drop)?);
        }
        let written = async {
            let mut file = fs::OpenOptions::new().write(true).create_new(true).mode(0o600).open(path).await?;
            file.write_all(text.as_bytes()).await?;
            file.flush().await?;
            // The original may be deleted next, so the copy must survive a loss of power.
            file.sync_all().await?;
            fs::File::open(path.parent().unwrap_or(path)).await?.sync_all().await
        };
        written.await.map_err(|error: io::Error| {
            warn!("cannot write {}: {error}", path.display());
            AgentError::History("could not be copied; the host's log has the cause")
        })
    }

    async fn path_of(&self, thread: &str) -> Result<PathBuf, AgentError> {
        ThreadInfo::read(self.codex, thread).await?.path.ok_or(AgentError::History("does not exist"))
    }

    async fn load(&self, path: &Path) -> Result<(Vec<u8>, Charge), AgentError> {
        let size = fs::metadata(path).await.map_err(unreadable)?.len();
        let charge = self.reserve(size.try_into().unwrap_or(usize::MAX), LOCAL_BYTES)?;
        Ok((fs::read(path).await.map_err(unreadable)?, charge))
    }

    async fn fetch(&self, path: &Path) -> Result<(Vec<u8>, Charge), AgentError> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Content {
            data_base64: String,
        }
        let query = json!({ "path": path.to_string_lossy() });
        // The size comes first, because a message that is too large would break the link for every caller.
        let size = self.codex.request::<Value>("fs/getMetadata", query.clone()).await?["sizeBytes"].as_u64();
        let size = size.ok_or(AgentError::History("has a size that this Codex does not tell"))?;
        let charge = self.reserve(size.try_into().unwrap_or(usize::MAX), REMOTE_BYTES)?;
        let Content { data_base64 } = self.codex.request("fs/readFile", query).await?;
        let bytes = heavy::run(data_base64.len(), || STANDARD.decode(&data_base64));
        Ok((bytes.map_err(|error| unreadable(io::Error::other(error)))?, charge))
    }

    fn reserve(&self, size: usize, most: usize) -> Result<Charge, Refusal> {
        if size > most {
            return Err(Refusal::Exhausted(Limit::History(most)));
        }
        self.host.reserve(self.caller, COPIES_IN_MEMORY * size)
    }
}

fn rollout(thread: &str, path: PathBuf, bytes: Vec<u8>, charge: Charge) -> Rollout {
    // A line that is torn may end in the middle of a character.
    let text = String::from_utf8(bytes).unwrap_or_else(|torn| String::from_utf8_lossy(torn.as_bytes()).into_owned());
    Rollout { thread: thread.into(), path, text, charge }
}

fn unreadable(error: io::Error) -> AgentError {
    warn!("cannot read a thread's history in Codex's home: {error}");
    AgentError::History("could not be read; the host's log has the cause")
}
