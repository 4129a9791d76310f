//! The file that holds one login. Only its owner can read it.

use std::{
    fs::{self, DirBuilder, File, OpenOptions},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use rmcp::transport::auth::{AuthError, CredentialRefreshGuard, CredentialStore, StoredCredentials};
use sha2::{Digest, Sha256};
use url::Url;

/// The name depends on the URL, so that a token never goes to another server that takes over an entry's name.
pub fn path(folder: &Path, url: &Url, caller: &str) -> PathBuf {
    folder.join(format!("{}.json", hex::encode(&Sha256::digest(format!("{url} {caller}"))[..16])))
}

pub struct TokenFile(pub PathBuf);

impl TokenFile {
    fn open_beside(&self, extension: &str) -> io::Result<(File, PathBuf)> {
        self.0.parent().map(|folder| DirBuilder::new().recursive(true).mode(0o700).create(folder)).transpose()?;
        let path = self.0.with_extension(extension);
        Ok((OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&path)?, path))
    }

    fn failed(&self, cause: impl std::fmt::Display) -> AuthError {
        AuthError::CredentialStoreError(format!("cannot use the login in {}: {cause}", self.0.display()))
    }
}

#[tonic::async_trait]
impl CredentialStore for TokenFile {
    async fn load(&self) -> Result<Option<StoredCredentials>, AuthError> {
        match fs::read(&self.0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            read => serde_json::from_slice(&read.map_err(|error| self.failed(error))?)
                .map_err(|_| AuthError::AuthorizationRequired),
        }
    }

    async fn save(&self, credentials: StoredCredentials) -> Result<(), AuthError> {
        let save = || {
            let (mut file, draft) = self.open_beside(&format!("{}.new", uuid::Uuid::new_v4()))?;
            file.write_all(&serde_json::to_vec(&credentials)?)?;
            file.sync_all()?;
            fs::rename(draft, &self.0)
        };
        tokio::task::block_in_place(save).map_err(|error| self.failed(error))
    }

    /// The file stays, so that a caller whose own login is gone does not fall back on the shared one.
    async fn clear(&self) -> Result<(), AuthError> {
        fs::write(&self.0, "null").map_err(|error| self.failed(error))
    }

    /// A refresh token is often good only once, and several hosts may share the file.
    async fn acquire_refresh_guard(&self) -> Result<Option<CredentialRefreshGuard>, AuthError> {
        let (file, _) = self.open_beside("lock").map_err(|error| self.failed(error))?;
        let locked = tokio::task::spawn_blocking(move || file.lock().map(|()| file))
            .await
            .map_err(|error| self.failed(error))?;
        Ok(Some(CredentialRefreshGuard::new(locked.map_err(|error| self.failed(error))?)))
    }
}
