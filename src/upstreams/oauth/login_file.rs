//! The file that holds one login. Only its owner can read it. `docs/oauth.md` describes the format.

use std::{
    collections::BTreeSet,
    fs::{self, DirBuilder, File, OpenOptions},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, ensure};
use cellhost_frames::since_1970;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};
use url::Url;

use super::{site::Site, token_endpoint::Tokens};

const VERSION: u64 = 2;
/// A token is renewed this long before it expires, or halfway through a shorter life.
const RENEWAL_MARGIN: Duration = Duration::from_secs(30);

/// Version 1 has only the first five fields.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct StoredLogin {
    pub client_id: String,
    pub token_response: Option<Tokens>,
    /// Those that were asked for.
    pub granted_scopes: Vec<String>,
    /// In seconds since 1970.
    pub token_received_at: Option<u64>,
    /// The provider's [identity](super::discovery::Provider::identity).
    pub issuer: Option<String>,
    /// Only one that came from a registration. The entry has any other.
    pub client_secret: Option<String>,
    pub secret_in_body: bool,
    /// With it, a renewal depends on no metadata.
    pub refresh_url: Option<String>,
    pub resource: Option<String>,
    /// Those that the server has missed since, for the next login.
    pub wanted_scopes: Vec<String>,
    /// It began as version 1, when all the entries with its URL had one login, whatever their scopes.
    pub serves_any_scopes: bool,
}

impl StoredLogin {
    /// A provider need not send a new refresh token, and the old one then stays good.
    pub fn take_tokens(&mut self, mut tokens: Tokens) {
        let earlier = self.token_response.take().and_then(|earlier| earlier.refresh_token);
        tokens.refresh_token = tokens.refresh_token.filter(|token| !token.is_empty()).or(earlier);
        self.token_response = Some(tokens);
        self.token_received_at = Some(since_1970().as_secs());
    }

    /// The access token, unless it is time to renew it.
    pub fn fresh_token(&self) -> Option<&str> {
        self.token_lasting(RENEWAL_MARGIN)
    }

    pub fn unexpired_token(&self) -> Option<&str> {
        self.token_lasting(Duration::ZERO)
    }

    fn token_lasting(&self, margin: Duration) -> Option<&str> {
        let tokens = self.token_response.as_ref()?;
        let is_over = tokens.expires_in.zip(self.token_received_at).is_some_and(|(life, received)| {
            since_1970().as_secs().saturating_sub(received) >= life - margin.as_secs().min(life / 2)
        });
        (!is_over).then_some(&tokens.access_token)
    }
}

pub struct LoginFile(PathBuf);

impl LoginFile {
    /// The name depends on the URL, so that a token never goes to another server that takes over an entry's name. It
    /// depends on the entry's scopes too, so that an entry for reading does not get the token of one for writing.
    pub fn of(folder: &Path, url: &Url, caller: &str, scopes: &[String]) -> Self {
        let mut hash = Sha256::new_with_prefix(format!("{url} {caller}"));
        for scope in BTreeSet::from_iter(scopes) {
            hash.update(format!("\n{scope}"));
        }
        Self(folder.join(format!("{}.json", hex::encode(&hash.finalize()[..16]))))
    }

    /// The file that has a caller's login to this site, if one has.
    pub fn find(folder: &Path, site: &Site, caller: &str) -> Option<Self> {
        let exact = Self::of(folder, &site.url, caller, &site.options.scopes);
        if exact.0.exists() {
            return Some(exact);
        }
        let shared = (!site.options.scopes.is_empty()).then(|| Self::of(folder, &site.url, caller, &[]))?;
        matches!(shared.read(), Ok(Some(StoredLogin { serves_any_scopes: true, .. })) | Err(_)).then_some(shared)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// `None` if there is no file. One that holds no login gives a login without tokens, so that its caller does not
    /// fall back on the shared one.
    pub fn read(&self) -> anyhow::Result<Option<StoredLogin>> {
        let bytes = match fs::read(&self.0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.with_context(|| self.failure())?,
        };
        let fields: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        let version = fields["version"].as_u64().unwrap_or(1);
        ensure!(version <= VERSION, "{}: its version, {version}, is from a later release", self.failure());
        let mut login = StoredLogin::deserialize(fields).unwrap_or_default();
        login.serves_any_scopes |= version == 1;
        Ok(Some(login))
    }

    /// Hold the [lock](Self::lock) for this.
    pub fn write(&self, login: &StoredLogin) -> anyhow::Result<()> {
        let write = || {
            let mut fields = serde_json::to_value(login)?;
            fields["version"] = VERSION.into();
            let (mut file, draft) = self.open_beside("new")?;
            file.write_all(fields.to_string().as_bytes())?;
            file.sync_all()?;
            fs::rename(draft, &self.0)
        };
        tokio::task::block_in_place(write).with_context(|| self.failure())
    }

    /// A refresh token is often good only once, and several hosts may share the file. Dropping the result unlocks it.
    pub async fn lock(&self) -> anyhow::Result<File> {
        let (file, _) = self.open_beside("lock").with_context(|| self.failure())?;
        tokio::task::spawn_blocking(move || file.lock().map(|()| file)).await?.with_context(|| self.failure())
    }

    fn open_beside(&self, extension: &str) -> io::Result<(File, PathBuf)> {
        if let Some(folder) = self.0.parent() {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        }
        let path = self.0.with_extension(extension);
        Ok((OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&path)?, path))
    }

    fn failure(&self) -> String {
        format!("cannot use the login in {}", self.0.display())
    }
}
