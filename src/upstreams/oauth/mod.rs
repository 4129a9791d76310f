//! OAuth tokens for a server: those of a user who has logged in, or a service's own.

mod flow;
mod token_file;

use std::{
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use rmcp::transport::auth::{
    AuthError, AuthorizationManager, AuthorizationMetadata, ClientCredentialsConfig, OAuthClientConfig,
};
use tokio::sync::Mutex;
use url::Url;

pub use self::flow::LoginFlow;
use self::token_file::TokenFile;
use super::upstream::Unavailable;
use crate::plumbing::http_client;

/// The `oauth` table of a server's entry.
#[derive(Clone, Default)]
pub struct OAuthOptions {
    pub client_id: Option<String>,
    pub client_secret: Option<String>,
    pub scopes: Vec<String>,
    pub callback_port: u16,
    /// The host gets its tokens with client credentials, and nobody logs in.
    pub is_service: bool,
    /// Spares a service the search for the authorization server.
    pub token_url: Option<String>,
    /// A named caller without a login of its own uses the operator's.
    pub is_shared: bool,
}

pub struct Login {
    server: String,
    caller: String,
    url: Url,
    options: OAuthOptions,
    own_file: PathBuf,
    /// The operator's login, if the entry shares it.
    shared_file: Option<PathBuf>,
    manager: Mutex<Option<AuthorizationManager>>,
    had_own_login: AtomicBool,
}

impl Login {
    pub fn new(server: &str, url: &Url, options: OAuthOptions, folder: &Path, caller: &str) -> Self {
        Self {
            server: server.into(),
            caller: caller.into(),
            url: url.clone(),
            own_file: token_file::path(folder, url, caller),
            shared_file: options.is_shared.then(|| token_file::path(folder, url, "")),
            options,
            manager: Mutex::default(),
            had_own_login: false.into(),
        }
    }

    /// `None` if nobody has logged in, since the server may need no login. `rejected` is a token that it turned down.
    pub async fn token(&self, rejected: Option<&str>) -> Result<Option<String>, Unavailable> {
        let mut known = self.manager.lock().await;
        // The caller may have logged in since the shared login was loaded.
        let has_own_login = self.own_file.exists();
        if self.had_own_login.swap(has_own_login, Relaxed) != has_own_login {
            *known = None;
        }
        if let Some(manager) = &*known {
            match self.token_of(manager, rejected).await {
                // A service gets a new token, and a user may have logged in again.
                Err(AuthError::AuthorizationRequired) => *known = None,
                token => return token.map(Some).map_err(|error| self.explain(&error)),
            }
        }
        let token = async {
            let Some(manager) = Box::pin(self.connect()).await? else { return Ok(None) };
            self.token_of(known.insert(manager), rejected.filter(|_| !self.options.is_service)).await.map(Some)
        };
        token.await.map_err(|error| self.explain(&error))
    }

    pub fn needed(&self) -> Unavailable {
        if self.options.is_service {
            return Unavailable::with_advice("it does not accept the host's client credentials".into());
        }
        let is_own = !self.caller.is_empty() && (self.shared_file.is_none() || self.own_file.exists());
        let owner = if is_own { format!(" --caller {}", shell_word(&self.caller)) } else { String::new() };
        Unavailable::with_advice(format!(
            "it needs a login, or its login has expired; run `cellhost login {}{owner}` on the host, with the host's --config or --mcp-config",
            shell_word(&self.server)
        ))
    }

    async fn token_of(&self, manager: &AuthorizationManager, rejected: Option<&str>) -> Result<String, AuthError> {
        let token = manager.get_access_token().await?;
        if rejected != Some(&token) {
            return Ok(token);
        }
        manager.refresh_token().await?;
        manager.get_access_token().await
    }

    async fn connect(&self) -> Result<Option<AuthorizationManager>, AuthError> {
        let OAuthOptions { client_id, client_secret, scopes, token_url, .. } = self.options.clone();
        if self.options.is_service {
            let mut manager = new_manager(&self.url).await?;
            let mut metadata = AuthorizationMetadata::default();
            match token_url {
                Some(url) => (metadata.authorization_endpoint, metadata.token_endpoint) = (url.clone(), url),
                None => metadata = manager.resolve_metadata().await?.metadata,
            }
            manager.set_metadata(metadata);
            let (client_id, client_secret) = (client_id.unwrap_or_default(), client_secret.unwrap_or_default());
            let config = ClientCredentialsConfig::ClientSecret {
                client_id,
                client_secret,
                scopes,
                resource: Some(self.url.to_string()),
            };
            manager.configure_client_credentials(&config)?;
            manager.exchange_client_credentials(&config).await?;
            return Ok(Some(manager));
        }
        let Some(file) = [&self.own_file].into_iter().chain(&self.shared_file).find(|file| file.exists()) else {
            return Ok(None);
        };
        let mut manager = new_manager(&self.url).await?;
        manager.set_credential_store(TokenFile(file.clone()));
        if !manager.initialize_from_store().await? {
            return Err(AuthError::AuthorizationRequired);
        }
        if let Some((id, secret)) = client_id.zip(client_secret) {
            manager.configure_client(OAuthClientConfig::new(id, self.url.as_str()).with_client_secret(secret))?;
        }
        Ok(Some(manager))
    }

    /// The library's own text may quote a response with tokens in it.
    fn explain(&self, error: &AuthError) -> Unavailable {
        let cause = match error {
            AuthError::AuthorizationRequired | AuthError::TokenRefreshRejected(_) | AuthError::TokenExpired => {
                return self.needed();
            }
            AuthError::CredentialStoreError(cause) => cause,
            AuthError::ClientCredentialsError(_) => "the authorization server gave no token for the client credentials",
            AuthError::TokenRefreshFailed(_) => "the authorization server did not renew the token",
            _ => "its authorization server cannot be found or reached",
        };
        Unavailable { quotation: Some(error.to_string()), ..Unavailable::because(cause) }
    }
}

fn shell_word(text: &str) -> String {
    let is_plain = text.chars().all(|c| c.is_alphanumeric() || "-_./@".contains(c));
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

async fn new_manager(url: &Url) -> Result<AuthorizationManager, AuthError> {
    http_client::install_default_provider();
    AuthorizationManager::new(url.clone()).await
}
