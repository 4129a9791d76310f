//! The history files in Codex's home, which is on another machine if the app-server is attached.

use std::{
    fs::{self, DirBuilder, File, OpenOptions},
    io::{self, Read, Write},
    os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use cellhost_frames::{Limit, MIB};
use cellhost_sandbox::Charge;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};
use tracing::warn;

use super::{
    error::{HistoryError, MISSING},
    lines::Rollout,
};
use crate::{
    admission::Refusal,
    app_server::{Connection, RpcError},
    ledger::turns::{ConversationKey, Thread, TurnStore},
    plumbing::heavy,
};

/// The file must fit one of Codex's messages after base64 encoding.
const REMOTE_BYTES: usize = 44 * MIB;
const FOLDER: &str = "sessions";
/// Codex may compress the file of a thread that is not loaded, and then gives its name this ending.
pub const COMPRESSED: &str = ".zst";
/// Codex unloads a thread a few milliseconds after its last subscriber has left.
const UNLOADING_POLLS: [Duration; 4] = [Duration::from_millis(2); 4];

pub struct Disk {
    pub codex: Arc<Connection>,
    pub is_remote: bool,
}

/// The file of a loaded thread, and how much of it the ledger has.
pub struct HistoryFile {
    path: PathBuf,
    saved: u64,
}

impl HistoryFile {
    /// The whole lines that are new, and their place in the file.
    pub fn read_new(&self) -> Result<(u64, Vec<u8>), HistoryError> {
        let read = || {
            let file = File::open(&self.path)?;
            let new =
                file.metadata()?.len().checked_sub(self.saved).ok_or_else(|| io::Error::other("it has shrunk"))?;
            let mut bytes = vec![0; new as usize];
            heavy::run(bytes.len(), || file.read_exact_at(&mut bytes, self.saved))?;
            bytes.truncate(memchr::memrchr(b'\n', &bytes).map_or(0, |end| end + 1));
            Ok((self.saved, bytes))
        };
        read().map_err(|error| unusable(&self.path, &error))
    }

    pub fn note_saved(&mut self, bytes: usize) {
        self.saved += bytes as u64;
    }
}

impl Disk {
    /// `None` if the history stays in Codex.
    pub fn follow(&self, thread: &Thread, saved: u64) -> Option<HistoryFile> {
        self.path_of(thread).filter(|_| !self.is_remote).map(|path| HistoryFile { path, saved })
    }

    /// Makes the file begin with all that the ledger has, and returns the size of that. A file that has more keeps it:
    /// a turn that was lost here may have got further than its last save.
    pub async fn catch_up(
        &self,
        store: &TurnStore,
        key: &ConversationKey,
        thread: &Thread,
    ) -> Result<u64, HistoryError> {
        let path = self.path_of(thread).ok_or(MISSING)?;
        let failed = |error| unusable(&path, &error);
        let (mut saved, mut size) = (0, fs::metadata(&path).map_or(0, |file| file.len()));
        let mut may_grow = size == 0 && !compressed(&path).exists();
        loop {
            let part = store.history(key, &thread.id, saved).await?.ok_or(MISSING)?;
            if part.is_empty() {
                return if size > 0 || saved > 0 { Ok(saved) } else { Err(MISSING) };
            }
            let mut known = vec![0; part.len().min(size.saturating_sub(saved) as usize)];
            if !known.is_empty() {
                File::open(&path).and_then(|file| file.read_exact_at(&mut known, saved)).map_err(failed)?;
            }
            let missing = part.strip_prefix(&known[..]);
            // Codex indexes only what is new, but does not read a file again while it has the thread loaded.
            may_grow =
                may_grow || missing.is_some_and(|new| !new.is_empty()) && size > 0 && self.is_unloaded(thread).await;
            match missing {
                Some([]) => {}
                Some(new) if may_grow => append(&path, new).map_err(failed)?,
                _ => {
                    self.delete(thread).await?;
                    (saved, size, may_grow) = (0, 0, true);
                    continue;
                }
            }
            saved += part.len() as u64;
        }
    }

    async fn is_unloaded(&self, thread: &Thread) -> bool {
        for pause in UNLOADING_POLLS {
            let read = self.codex.request::<Value>("thread/read", json!({ "threadId": thread.id })).await;
            if read.is_ok_and(|read| read["thread"]["status"]["type"] == "notLoaded") {
                return true;
            }
            tokio::time::sleep(pause).await;
        }
        false
    }

    /// Writes the file of a new thread.
    pub async fn write(&self, thread: &Thread, text: &str) -> Result<(), HistoryError> {
        let path = self.path_of(thread).ok_or(MISSING)?;
        if !self.is_remote {
            return append(&path, text.as_bytes()).map_err(|error| unusable(&path, &error));
        }
        let params = json!({ "path": path.to_string_lossy(), "dataBase64": STANDARD.encode(text) });
        Ok(self.codex.request::<IgnoredAny>("fs/writeFile", params).await.map(drop)?)
    }

    /// Deletes a thread, if this Codex has it.
    pub async fn delete(&self, thread: &Thread) -> Result<(), HistoryError> {
        let Some((path, _)) = self.find(thread).await? else { return Ok(()) };
        match self.codex.tell(&thread.id, "thread/delete", json!({})).await {
            Err(error) if !error.says("no rollout found") => return Err(error.into()),
            _ if self.is_remote => return Ok(()),
            _ => {}
        }
        // Codex does not find a file whose first line is torn.
        fs::remove_file(&path).or_else(|error| if path.exists() { Err(unusable(&path, &error)) } else { Ok(()) })
    }

    /// Reads a thread's file through Codex. `reserve` gets its size.
    pub async fn fetch(
        &self,
        thread: &Thread,
        reserve: impl Fn(usize) -> Result<Charge, Refusal>,
    ) -> Result<Rollout, HistoryError> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Content {
            data_base64: String,
        }
        // The size comes first, because a message that is too large would break the link for every caller.
        let (path, size) = self.find(thread).await?.ok_or(MISSING)?;
        if size > REMOTE_BYTES as u64 {
            return Err(Refusal::Exhausted(Limit::History(REMOTE_BYTES)).into());
        }
        let _charge = reserve(size as usize)?;
        let Content { data_base64 } =
            self.codex.request("fs/readFile", json!({ "path": path.to_string_lossy() })).await?;
        let decode = || unpack(&path, STANDARD.decode(&data_base64).map_err(io::Error::other)?);
        let bytes = heavy::run(data_base64.len(), decode).map_err(|error| unusable(&path, &error))?;
        drop(_charge);
        let charge = reserve(bytes.len())?;
        Ok(Rollout::new(thread.clone(), bytes, charge))
    }

    /// The thread's file and its size, if there is one.
    async fn find(&self, thread: &Thread) -> Result<Option<(PathBuf, u64)>, RpcError> {
        for path in self.path_of(thread).into_iter().flat_map(|path| places_of(&path)) {
            let size = if self.is_remote {
                match self.codex.request::<Value>("fs/getMetadata", json!({ "path": path.to_string_lossy() })).await {
                    Err(RpcError::Rejected(_)) => None,
                    found => found?["sizeBytes"].as_u64(),
                }
            } else {
                fs::metadata(&path).ok().map(|file| file.len())
            };
            if let Some(size) = size {
                return Ok(Some((path, size)));
            }
        }
        Ok(None)
    }

    fn path_of(&self, thread: &Thread) -> Option<PathBuf> {
        Some(self.codex.home()?.folder().join(&thread.path)).filter(|_| !thread.path.is_empty())
    }
}

/// The path that a thread's file has in any home, while it is neither archived nor compressed.
pub fn path_in_home(path: &Path) -> String {
    let path = path.to_string_lossy();
    let inner = path.rsplit_once(&format!("{FOLDER}/")).map_or("", |(_, inner)| inner.trim_end_matches(COMPRESSED));
    if inner.is_empty() { String::new() } else { format!("{FOLDER}/{inner}") }
}

/// Where Codex may keep a file that belongs at this path.
pub fn places_of(path: &Path) -> Vec<PathBuf> {
    let home = path.ancestors().find(|folder| folder.ends_with(FOLDER)).and_then(Path::parent);
    let archived = home.zip(path.file_name()).map(|(home, name)| home.join("archived_sessions").join(name));
    [path.to_owned()].into_iter().chain(archived).flat_map(|path| [path.clone(), compressed(&path)]).collect()
}

/// The text of a file that has these bytes.
pub fn unpack(path: &Path, bytes: Vec<u8>) -> io::Result<Vec<u8>> {
    if !path.to_string_lossy().ends_with(COMPRESSED) {
        return Ok(bytes);
    }
    let mut text = Vec::new();
    ruzstd::decoding::StreamingDecoder::new(&bytes[..]).map_err(io::Error::other)?.read_to_end(&mut text)?;
    Ok(text)
}

fn compressed(path: &Path) -> PathBuf {
    format!("{}{COMPRESSED}", path.display()).into()
}

fn append(path: &Path, bytes: &[u8]) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))?;
    let mut file = OpenOptions::new().append(true).create(true).mode(0o600).open(path)?;
    heavy::run(bytes.len(), || file.write_all(bytes))
}

fn unusable(path: &Path, error: &io::Error) -> HistoryError {
    warn!("cannot use {}: {error}", path.display());
    HistoryError::Unusable("could not be read or written; the host's log has the cause")
}
