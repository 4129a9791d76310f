//! A user's login in a browser.

use std::path::{Path, PathBuf};

use rmcp::transport::auth::{AuthorizationRequest, AuthorizationSession};
use url::Url;

use super::{
    OAuthOptions, new_manager,
    token_file::{self, TokenFile},
};

pub struct LoginFlow {
    session: AuthorizationSession,
    pub file: PathBuf,
}

impl LoginFlow {
    /// Finds the authorization server, and registers with it unless the entry has a client id.
    pub async fn begin(
        url: &Url,
        options: &OAuthOptions,
        (folder, caller): (&Path, &str),
        redirect: &str,
    ) -> anyhow::Result<Self> {
        let (mut manager, file) = (new_manager(url).await?, token_file::path(folder, url, caller));
        manager.set_metadata(manager.resolve_metadata().await?.metadata);
        manager.set_credential_store(TokenFile(file.clone()));
        let request =
            AuthorizationRequest::new(redirect).with_client_name("cellhost").with_scopes(options.scopes.clone());
        let request = options.client_id.iter().fold(request, AuthorizationRequest::with_preregistered_client);
        let request = options.client_secret.iter().fold(request, AuthorizationRequest::with_client_secret);
        Ok(Self { session: AuthorizationSession::new(manager, request).await.map_err(|(_, error)| error)?, file })
    }

    /// The page that the user must open.
    pub fn page(&self) -> &str {
        self.session.get_authorization_url()
    }

    /// Takes the address to which the browser was sent back, and saves the tokens.
    pub async fn finish(&self, address: &str) -> anyhow::Result<()> {
        if let Some((_, error)) = Url::parse(address)?.query_pairs().find(|(name, _)| name == "error") {
            anyhow::bail!("the authorization server answered {error:?}");
        }
        Ok(self.session.handle_callback_url(address).await.map(drop)?)
    }
}
