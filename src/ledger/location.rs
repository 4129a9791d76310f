//! Where the ledger is.

use std::{
    env, fs,
    os::unix::fs::MetadataExt,
    path::{self, Path, PathBuf},
};

use anyhow::bail;
use sha2::{Digest, Sha256};
use sqlx::postgres::PgConnectOptions;

use super::postgres_url;

/// Each is set by a platform whose disks do not outlive a restart.
const PLATFORM_VARIABLES: [&str; 4] = ["KUBERNETES_SERVICE_HOST", "K_SERVICE", "AWS_LAMBDA_FUNCTION_NAME", "DYNO"];
/// Only cellhost's container image has this file.
const IMAGE_MARK: &str = "/etc/cellhost-image";
const DEFAULT_FILE: &str = "cellhost/ledger.db";

#[derive(Clone)]
pub enum Location {
    /// A file's name or a `postgres://` URL.
    Given(String),
    /// Under the user's state folder.
    Default,
    InCodexHome(PathBuf),
    /// It ends with the process.
    Memory,
}

pub(super) enum Place {
    /// `folder` stands for the working folder, in a file that unrelated programs share.
    File {
        path: PathBuf,
        folder: Option<String>,
    },
    Postgres(Box<PgConnectOptions>),
    Memory,
    /// Says why there is none.
    Nowhere(String),
}

impl Location {
    pub fn is_given(&self) -> bool {
        matches!(self, Self::Given(_))
    }

    /// The files that hold tool data, or will.
    pub fn files(&self) -> Vec<PathBuf> {
        let Some(file) = self.file() else { return Vec::new() };
        match self {
            Self::Given(_) => ["", "-wal", "-shm"].map(|ending| format!("{}{ending}", file.display()).into()).into(),
            Self::Default => Vec::from_iter(file.parent().map(Into::into)),
            // All of Codex's home is private already.
            Self::InCodexHome(_) | Self::Memory => Vec::new(),
        }
    }

    fn file(&self) -> Option<PathBuf> {
        match self {
            Self::Given(location) if location.contains("://") => None,
            Self::Memory => None,
            Self::Given(file) => Some(file.into()),
            Self::InCodexHome(home) => Some(home.join(DEFAULT_FILE)),
            Self::Default => {
                // The XDG specification says to ignore a relative path.
                let state = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
                Some(state.or_else(|| Some(env::home_dir()?.join(".local/state")))?.join(DEFAULT_FILE))
            }
        }
    }

    pub(super) fn resolve(&self) -> anyhow::Result<Place> {
        if let Self::Memory = self {
            return Ok(Place::Memory);
        }
        if let Self::Given(location) = self {
            match location.split_once("://") {
                Some(("postgres" | "postgresql", _)) => {
                    return Ok(Place::Postgres(Box::new(postgres_url::options(location)?)));
                }
                None if !location.is_empty() => {}
                _ => bail!("expected the name of an SQLite file, or a postgres:// URL"),
            }
        }
        let Some(file) = self.file() else { return Ok(Place::Nowhere("there is no home folder".into())) };
        let path = path::absolute(file)?;
        if !self.is_given()
            && let Some(reason) = why_it_would_not_last(&path)
        {
            return Ok(Place::Nowhere(reason));
        }
        let folder = (Self::Default.file().as_ref() == Some(&path)).then(working_folder);
        Ok(Place::File { path, folder })
    }
}

fn working_folder() -> String {
    let folder = env::current_dir().unwrap_or_default();
    hex::encode(&Sha256::digest(folder.as_os_str().as_encoded_bytes())[..8])
}

/// A refusal now is better than an approval that is lost later.
fn why_it_would_not_last(file: &Path) -> Option<String> {
    if let Some(variable) = PLATFORM_VARIABLES.into_iter().find(|variable| env::var_os(variable).is_some()) {
        return Some(format!("its default file would not outlive a restart where {variable} is set"));
    }
    fs::metadata(IMAGE_MARK).ok()?;
    let disk = file.ancestors().find_map(|folder| fs::metadata(folder).ok())?;
    (disk.dev() == fs::metadata("/").ok()?.dev()).then(|| "the container has no volume for its default file".into())
}
