//! A server that needs tokens, and what is known beforehand of where to get them.

use url::Url;

/// The `oauth` table of a server's entry.
#[derive(Clone, Default)]
pub struct OAuthOptions {
    pub client_id: Option<String>,
    pub client_secret: Option<String>,
    pub scopes: Vec<String>,
    pub callback_port: u16,
    /// The host gets its tokens with client credentials, and nobody logs in.
    pub is_service: bool,
    /// A named caller without a login of its own uses the operator's.
    pub is_shared: bool,
    pub issuer: Option<Url>,
    pub authorization_url: Option<Url>,
    pub token_url: Option<Url>,
    pub audience: Option<String>,
    pub resource: Resource,
}

/// The parameter `resource` of RFC 8707, which some providers refuse.
#[derive(Clone, Default)]
pub enum Resource {
    #[default]
    Usual,
    LeftOut,
    Named(String),
}

/// What an API's description says of its provider.
#[derive(Clone, Default)]
pub struct SecurityScheme {
    pub authorization_url: Option<Url>,
    pub token_url: Option<Url>,
    pub refresh_url: Option<Url>,
    /// The provider's OpenID Connect metadata.
    pub metadata_url: Option<Url>,
    /// Those that some operation needs, and those that every operation needs.
    pub scopes: Vec<String>,
    pub required_scopes: Vec<String>,
    /// The entry has moved the API to another origin, which may have another provider.
    pub is_in_doubt: bool,
}

#[derive(Clone)]
pub struct Site {
    pub url: Url,
    pub options: OAuthOptions,
    pub is_mcp_server: bool,
    /// Whether a 401 means that a login is missing. An API may as well want a key.
    pub expects_login: bool,
    pub scheme: Option<SecurityScheme>,
}

impl Site {
    pub fn of_mcp_server(url: &Url, options: Option<OAuthOptions>) -> Self {
        let options = options.unwrap_or_default();
        Self { url: url.clone(), options, is_mcp_server: true, expects_login: true, scheme: None }
    }

    pub fn of_api(url: &Url, options: Option<OAuthOptions>, scheme: Option<SecurityScheme>) -> Self {
        let expects_login = options.is_some();
        Self { url: url.clone(), options: options.unwrap_or_default(), is_mcp_server: false, expects_login, scheme }
    }

    /// Whether the operator has written this origin into the entry.
    pub fn names(&self, url: &Url) -> bool {
        let OAuthOptions { issuer, authorization_url, token_url, .. } = &self.options;
        let mut named = [&self.url].into_iter().chain(issuer).chain(authorization_url).chain(token_url);
        named.any(|named| named.origin() == url.origin())
    }

    /// The parameters that say which server a token is for. `usual` is the `resource` that discovery has found.
    pub fn target_parameters<'a>(&'a self, usual: Option<&'a str>) -> Vec<(&'static str, &'a str)> {
        let resource = match &self.options.resource {
            Resource::Usual => usual,
            Resource::LeftOut => None,
            Resource::Named(name) => Some(&**name),
        };
        let audience = self.options.audience.as_deref().map(|audience| ("audience", audience));
        resource.map(|resource| ("resource", resource)).into_iter().chain(audience).collect()
    }
}
