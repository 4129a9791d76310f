//! Finds a server's provider: in its entry, in an API's description, or from the server itself.

use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use hyper::header::{ACCEPT, CONTENT_TYPE};
use rmcp::transport::auth::{AuthError, AuthorizationManager, AuthorizationMetadata, WWWAuthenticateParams};
use serde_json::{Map, Value};
use url::Url;

use super::{
    http::fetch,
    scopes::challenge_in,
    site::{SecurityScheme, Site},
};

/// It changes nothing, and a server that lets anyone shake hands still guards it.
const PROBE: &str = r#"{"jsonrpc":"2.0","id":0,"method":"tools/list","params":{}}"#;
const NO_PROVIDER: &str = "neither its description nor the API says where to get a token; give its entry an \
                           oauth.issuer, or an oauth.token_url and, for a login, an oauth.authorization_url";

#[derive(Clone, Default)]
pub struct Provider {
    pub metadata: AuthorizationMetadata,
    pub refresh_url: Option<Url>,
    /// The server's name for itself, if a request for a token should have it.
    pub resource: Option<String>,
    /// Those that the server offers to a user.
    pub scopes: Vec<String>,
    /// Those without which no call works. A service asks for no others, since its client may not be allowed them.
    pub required_scopes: Vec<String>,
}

impl Site {
    pub(super) async fn find_provider(&self) -> anyhow::Result<Provider> {
        let options = &self.options;
        let is_spelled_out = options.token_url.is_some() && (options.is_service || options.authorization_url.is_some());
        let mut provider = match (&options.issuer, &self.scheme) {
            _ if is_spelled_out => Provider { resource: Some(self.url.to_string()), ..Provider::default() },
            (Some(issuer), _) if !self.is_mcp_server => {
                Provider { metadata: self.metadata_of_issuer(issuer).await?, ..Provider::default() }
            }
            (None, Some(scheme)) if !scheme.is_in_doubt => self.described_provider(scheme).await?,
            (None, Some(scheme)) => match self.ask_the_server(false).await {
                Ok(provider) => provider,
                Err(_) => self.described_provider(scheme).await?,
            },
            // MCP's revision of 2025-03-26 lets a client guess the paths.
            _ => self.ask_the_server(self.is_mcp_server).await?,
        };
        if let Some(url) = &options.authorization_url {
            provider.metadata.authorization_endpoint = url.to_string();
        }
        if let Some(url) = &options.token_url {
            provider.metadata.token_endpoint = url.to_string();
            provider.refresh_url = None;
        }
        if let Some(scheme) = self.scheme.as_ref().filter(|_| provider.scopes.is_empty()) {
            provider.scopes.clone_from(&scheme.scopes);
            provider.required_scopes.clone_from(&scheme.required_scopes);
        }
        Ok(provider)
    }

    /// The provider that a login file of version 1 has its tokens from.
    pub(super) async fn provider_as_in_version_1(&self) -> anyhow::Result<Provider> {
        self.ask_the_server(true).await
    }

    /// A description knows nothing of `resource`, so its provider is not sent one.
    async fn described_provider(&self, scheme: &SecurityScheme) -> anyhow::Result<Provider> {
        let mut metadata = AuthorizationMetadata::default();
        if let Some(url) = &scheme.metadata_url {
            metadata = self.metadata_at(url).await?.with_context(|| format!("{url} has no provider's metadata"))?;
        }
        if let Some(url) = &scheme.authorization_url {
            metadata.authorization_endpoint = url.to_string();
        }
        if let Some(url) = &scheme.token_url {
            metadata.token_endpoint = url.to_string();
        }
        Ok(Provider { metadata, refresh_url: scheme.refresh_url.clone(), ..Provider::default() })
    }

    /// Follows RFC 9728, from the server's challenge to its metadata and on to the provider's.
    async fn ask_the_server(&self, may_guess: bool) -> anyhow::Result<Provider> {
        let mut manager =
            AuthorizationManager::new_with_oauth_http_client(self.url.clone(), Arc::new(self.clone())).await?;
        let challenge = if self.is_mcp_server { self.challenge().await } else { None };
        let found = manager.resolve_metadata_from_challenge(challenge.as_deref()).await;
        let metadata = match (&self.options.issuer, found) {
            (Some(issuer), _) => self.metadata_of_issuer(issuer).await?,
            (None, Ok(found)) if found.source.is_discovered() || may_guess => found.metadata,
            (None, Ok(_)) => bail!(NO_PROVIDER),
            // The library passes over every private address that is written as one, also the server's own.
            (None, Err(AuthError::AuthorizationServersUnavailable { authorization_servers, .. })) => {
                let issuer = authorization_servers.iter().find_map(|issuer| issuer.parse().ok());
                self.metadata_of_issuer(&issuer.context("it names no provider that has a URL")?).await?
            }
            (None, Err(error)) => return Err(error.into()),
        };
        manager.set_metadata(metadata.clone());
        let scopes = manager.select_initial_scopes(&[]).await;
        let resource = resource_known_to(manager).await.unwrap_or_else(|| self.url.to_string());
        let challenged = challenge.and_then(|challenge| WWWAuthenticateParams::parse(&challenge, &self.url).scope);
        let required_scopes = challenged.unwrap_or_default().split_whitespace().map(String::from).collect();
        Ok(Provider { metadata, refresh_url: None, resource: Some(resource), scopes, required_scopes })
    }

    /// Many MCP servers give their challenge only to a POST.
    async fn challenge(&self) -> Option<String> {
        let request = self.client_for(&self.url, true).await.ok()?.post(self.url.clone()).body(PROBE);
        let request = request.header(CONTENT_TYPE, "application/json");
        let response = request.header(ACCEPT, "application/json, text/event-stream").send().await.ok()?;
        challenge_in(response.headers())
    }

    /// Looks in the places of RFC 8414 and of OpenID Connect.
    async fn metadata_of_issuer(&self, issuer: &Url) -> anyhow::Result<AuthorizationMetadata> {
        let path = issuer.path().trim_end_matches('/');
        for place in [
            format!("/.well-known/oauth-authorization-server{path}"),
            format!("/.well-known/openid-configuration{path}"),
            format!("{path}/.well-known/openid-configuration"),
        ] {
            let mut url = issuer.clone();
            url.set_path(&place);
            if let Some(metadata) = self.metadata_at(&url).await? {
                let named = metadata.issuer.as_deref().unwrap_or_default();
                let is_same = Url::parse(named)
                    .is_ok_and(|named| named.origin() == issuer.origin() && named.path().trim_end_matches('/') == path);
                ensure!(is_same, "the metadata of the provider {issuer} is that of {named:?}");
                return Ok(metadata);
            }
        }
        bail!("the provider {issuer} publishes no metadata")
    }

    async fn metadata_at(&self, url: &Url) -> anyhow::Result<Option<AuthorizationMetadata>> {
        let answer = fetch(self.client_for(url, true).await?.get(url.clone())).await?;
        let fields = serde_json::from_slice::<Map<_, _>>(answer.body()).ok().filter(|_| answer.status().is_success());
        Ok(fields.and_then(|mut fields| {
            // A provider that serves only services has none.
            fields.entry("authorization_endpoint").or_insert("".into());
            serde_json::from_value(Value::Object(fields)).ok()
        }))
    }
}

/// The library shows the `resource` that it has found only in the address of a login page.
async fn resource_known_to(mut manager: AuthorizationManager) -> Option<String> {
    manager.configure_client_id("cellhost").ok()?;
    let page = Url::parse(&manager.get_authorization_url(&[]).await.ok()?).ok()?;
    page.query_pairs().find(|(name, _)| name == "resource").map(|(_, resource)| resource.into())
}

impl Provider {
    /// Tells this provider from others. An issuer's name is not always known.
    pub fn identity(&self) -> &str {
        self.metadata.issuer.as_deref().unwrap_or(&self.metadata.token_endpoint)
    }

    pub fn offers_scope(&self, scope: &str) -> bool {
        self.metadata.scopes_supported.iter().flatten().any(|offered| offered == scope)
    }

    /// Basic is what every provider must take, so the body is used only if the provider says that it does not.
    pub fn wants_secret_in_body(&self) -> bool {
        self.lists_auth_method("client_secret_post") && !self.lists_auth_method("client_secret_basic")
    }

    pub fn lists_auth_method(&self, method: &str) -> bool {
        let methods = self.metadata.additional_fields.get("token_endpoint_auth_methods_supported");
        methods.and_then(Value::as_array).is_some_and(|all| all.iter().any(|listed| listed == method))
    }
}
