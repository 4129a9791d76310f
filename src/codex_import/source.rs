//! Where an import reads: the files of a home on this machine, which need no Codex, or else an attached Codex.

use std::{
    collections::BTreeSet,
    env, fs, io,
    path::{Path, PathBuf},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::Context;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use sqlx::{ConnectOptions, SqlitePool, pool::PoolOptions, sqlite::SqliteConnectOptions};
use tracing::warn;

use crate::{
    agent::Goal,
    app_server::{Listed, RpcError},
    ledger::turns::Thread,
    rollout::{Disk, HistoryError, path_in_home, places_of, unpack},
};

const THREAD_NAME: &str = "cellhost conversation";

pub enum Source {
    Folder { home: PathBuf, state: SqlitePool, goals: Option<SqlitePool> },
    Codex(Disk),
}

pub struct OldThread {
    pub thread: Thread,
    pub created: SystemTime,
    pub updated: SystemTime,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Attachment {
    pub attachment_type: String,
    pub identity_key: String,
    pub payload: Value,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ListedThread {
    id: String,
    path: PathBuf,
    created_at: u32,
    updated_at: u32,
}

impl Source {
    /// `None` if there is nothing to import.
    pub async fn of_codex(disk: Disk) -> anyhow::Result<Option<Self>> {
        let Some(home) = disk.codex.home().map(|home| home.folder().to_owned()) else { return Ok(None) };
        if disk.is_remote {
            return Ok(Some(Self::Codex(disk)));
        }
        let configured =
            disk.codex.config().await.ok().and_then(|config| config["sqlite_home"].as_str().map(PathBuf::from));
        let databases = configured.or_else(|| env::var_os("CODEX_SQLITE_HOME").map(PathBuf::from));
        Self::of_folder(&home, databases.as_deref().unwrap_or(&home)).await
    }

    /// `None` if Codex has never used the folder.
    pub async fn of_folder(home: &Path, databases: &Path) -> anyhow::Result<Option<Self>> {
        let Some(state) = open(databases, "state_").await? else { return Ok(None) };
        Ok(Some(Self::Folder { home: home.into(), state, goals: open(databases, "goals_").await? }))
    }

    pub fn keeps_histories(&self) -> bool {
        matches!(self, Self::Codex(_))
    }

    /// The threads that may have an attachment of this type.
    pub async fn threads(&self, kind: &str) -> anyhow::Result<Vec<OldThread>> {
        let listed: Vec<ListedThread> = match self {
            Self::Folder { state, .. } => {
                let find = "SELECT json_object('id', id, 'path', rollout_path, 'createdAt', created_at, 'updatedAt', updated_at)
                    FROM threads WHERE id IN (SELECT thread_id FROM thread_attachments WHERE attachment_type = $1) ORDER BY id";
                select(state, find, &[kind]).await?
            }
            Self::Codex(disk) => {
                let query = json!({ "searchTerm": THREAD_NAME, "modelProviders": [], "useStateDbOnly": true, "sortDirection": "asc" });
                list(disk, "thread/list", query).await?
            }
        };
        let time = |seconds: u32| UNIX_EPOCH + Duration::from_secs(seconds.into());
        let threads = listed.into_iter().map(|ListedThread { id, path, created_at, updated_at }| OldThread {
            thread: Thread { id, path: path_in_home(&path) },
            created: time(created_at),
            updated: time(updated_at),
        });
        Ok(threads.collect())
    }

    pub async fn attachments(&self, thread: &str) -> anyhow::Result<Vec<Attachment>> {
        match self {
            Self::Folder { state, .. } => {
                let find = "SELECT json_object('attachmentType', attachment_type, 'identityKey', identity_key, 'payload', json(payload))
                    FROM thread_attachments WHERE thread_id = $1";
                select(state, find, &[thread]).await
            }
            Self::Codex(disk) => Ok(list(disk, "thread/attachment/list", json!({ "threadId": thread })).await?),
        }
    }

    /// The ids of the threads that have an attachment.
    pub async fn owners(&self, kind: &str, key: &str) -> anyhow::Result<Vec<String>> {
        match self {
            Self::Folder { state, .. } => {
                let find = "SELECT json_quote(thread_id) FROM thread_attachments WHERE attachment_type = $1 AND identity_key = $2";
                select(state, find, &[kind, key]).await
            }
            Self::Codex(disk) => {
                let owners = list::<Value>(
                    disk,
                    "thread/attachmentOwner/list",
                    json!({ "attachmentType": kind, "identityKey": key }),
                );
                Ok(owners.await?.iter().filter_map(|owner| owner["threadId"].as_str()).map(Into::into).collect())
            }
        }
    }

    /// The thread and the key of each attachment of this type. Codex lists no thread that has had no turn, so through
    /// it only the given keys are found.
    pub async fn accounts(&self, kind: &str, keys: &BTreeSet<String>) -> anyhow::Result<Vec<(String, String)>> {
        if let Self::Folder { state, .. } = self {
            let find = "SELECT json_array(MIN(thread_id), identity_key) FROM thread_attachments WHERE attachment_type = $1 GROUP BY identity_key";
            return select(state, find, &[kind]).await;
        }
        let mut found = Vec::new();
        for key in keys {
            found.extend(self.owners(kind, key).await?.into_iter().min().map(|thread| (thread, key.clone())));
        }
        Ok(found)
    }

    /// An attached Codex keeps its goals.
    pub async fn goal(&self, thread: &str) -> anyhow::Result<Option<Goal>> {
        let Self::Folder { goals: Some(goals), .. } = self else { return Ok(None) };
        let find = "SELECT json_object('objective', objective, 'status', replace(status, '_limited', 'Limited'),
            'tokenBudget', token_budget, 'tokensUsed', tokens_used) FROM thread_goals WHERE thread_id = $1";
        Ok(select(goals, find, &[thread]).await?.pop())
    }

    /// The whole lines of a thread's file. If it is gone, the conversation still keeps its key and its request ids.
    pub async fn history(&self, thread: &Thread) -> anyhow::Result<Vec<u8>> {
        let found = match self {
            Self::Folder { home, .. } => {
                let path = places_of(&home.join(&thread.path)).into_iter().find(|path| path.is_file());
                let read = |path: PathBuf| unpack(&path, fs::read(&path)?);
                path.map(read).transpose()?.ok_or(HistoryError::Unusable("does not exist"))
            }
            Self::Codex(disk) => match disk.fetch(thread, |_| Ok(Default::default())).await {
                Err(HistoryError::Rpc(error)) => return Err(error.into()),
                fetched => fetched.map(|rollout| rollout.into_bytes()),
            },
        };
        let mut bytes = found
            .inspect_err(|error| warn!(thread = thread.id, "importing a conversation without its turns: {error}"))
            .unwrap_or_default();
        bytes.truncate(memchr::memrchr(b'\n', &bytes).map_or(0, |end| end + 1));
        Ok(bytes)
    }
}

/// Opens the newest version of one of Codex's databases, such as `state_5.sqlite`.
async fn open(folder: &Path, prefix: &str) -> anyhow::Result<Option<SqlitePool>> {
    let names = fs::read_dir(folder)
        .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>());
    let names = names.with_context(|| format!("reading {}", folder.display()))?;
    let versions = names
        .iter()
        .filter_map(|name| name.to_str()?.strip_prefix(prefix)?.strip_suffix(".sqlite")?.parse::<u32>().ok());
    let Some(path) = versions.max().map(|version| folder.join(format!("{prefix}{version}.sqlite"))) else {
        return Ok(None);
    };
    // Without a log beside it, nobody is writing. SQLite then needs no file of its own, so a read-only volume will do.
    let is_at_rest = !Path::new(&format!("{}-wal", path.display())).exists();
    let options =
        SqliteConnectOptions::new().filename(&path).read_only(true).immutable(is_at_rest).disable_statement_logging();
    PoolOptions::new()
        .max_connections(1)
        .connect_with(options)
        .await
        .map(Some)
        .with_context(|| format!("opening {}", path.display()))
}

/// Each row is one JSON text.
async fn select<T: DeserializeOwned>(
    database: &SqlitePool,
    sql: &'static str,
    values: &[&str],
) -> anyhow::Result<Vec<T>> {
    let query = values.iter().fold(sqlx::query_scalar::<_, String>(sql), |query, value| query.bind(*value));
    query.fetch_all(database).await?.iter().map(|json| Ok(serde_json::from_str(json)?)).collect()
}

async fn list<T: DeserializeOwned>(disk: &Disk, method: &str, mut query: Value) -> Result<Vec<T>, RpcError> {
    let mut all = Vec::new();
    query["limit"] = 100.into();
    loop {
        let Listed { data, next_cursor } = disk.codex.request(method, query.clone()).await?;
        all.extend(data);
        match next_cursor.filter(|next| query["cursor"] != *next) {
            Some(next) => query["cursor"] = next.into(),
            None => return Ok(all),
        }
    }
}
