//! A user's login in a browser.

use std::{collections::HashMap, path::Path};

use anyhow::{Context, bail, ensure};
use oauth2::{CsrfToken, PkceCodeChallenge, PkceCodeVerifier};
use url::Url;

use super::{
    discovery::Provider,
    login_file::{LoginFile, StoredLogin},
    registration::register,
    scopes,
    site::Site,
    token_endpoint::TokenEndpoint,
};
use crate::plumbing::http_client::is_web;

const OFFLINE: &str = "offline_access";

pub struct LoginFlow {
    site: Site,
    provider: Provider,
    /// It has no tokens yet.
    login: StoredLogin,
    redirect: String,
    state: CsrfToken,
    verifier: PkceCodeVerifier,
    page: Url,
    pub file: LoginFile,
}

impl LoginFlow {
    /// Finds the provider, and registers with it unless the entry has a client id.
    pub async fn begin(site: Site, (folder, caller): (&Path, &str), redirect: &str) -> anyhow::Result<Self> {
        let provider = site.find_provider().await?;
        let metadata = &provider.metadata;
        let page = Url::parse(&metadata.authorization_endpoint).ok();
        let mut page = page.filter(is_web).context("its provider has no page for logins")?;
        let takes_pkce =
            metadata.code_challenge_methods_supported.as_ref().is_none_or(|all| all.contains(&"S256".into()));
        ensure!(takes_pkce, "its provider does not offer PKCE with S256");

        let file = LoginFile::of(folder, &site.url, caller, &site.options.scopes);
        let scopes = scopes_to_ask_for(&site, &provider, file.read()?);
        let scope = scopes.join(" ");
        let client = match &site.options.client_id {
            Some(id) => StoredLogin {
                client_id: id.clone(),
                secret_in_body: provider.wants_secret_in_body(),
                ..StoredLogin::default()
            },
            None => register(&site, &provider, redirect, &scope).await?,
        };
        let state = CsrfToken::new_random();
        let (challenge, verifier) = PkceCodeChallenge::new_random_sha256();
        let mut parameters = vec![
            ("response_type", "code"),
            ("client_id", &client.client_id),
            ("redirect_uri", redirect),
            ("state", state.secret()),
            ("code_challenge", challenge.as_str()),
            ("code_challenge_method", "S256"),
        ];
        parameters.extend(site.target_parameters(provider.resource.as_deref()));
        if !scopes.is_empty() {
            parameters.push(("scope", &scope));
        }
        let nonce = CsrfToken::new_random();
        if scopes.iter().any(|scope| scope == "openid") {
            // Some providers insist on one. The host reads no ID token, so there is nothing to check it in.
            parameters.push(("nonce", nonce.secret()));
        }
        if scopes.iter().any(|scope| scope == OFFLINE) {
            // OpenID Connect gives no refresh token without it.
            parameters.push(("prompt", "consent"));
        }
        page.query_pairs_mut().extend_pairs(parameters);

        let refresh_url = provider.refresh_url.as_ref().map_or(&*metadata.token_endpoint, Url::as_str);
        let login = StoredLogin {
            granted_scopes: scopes,
            issuer: Some(provider.identity().into()),
            refresh_url: Some(refresh_url.into()),
            resource: provider.resource.clone(),
            ..client
        };
        Ok(Self { site, provider, login, redirect: redirect.into(), state, verifier, page, file })
    }

    /// The page that the user must open.
    pub fn page(&self) -> &str {
        self.page.as_str()
    }

    /// Takes the address to which the browser was sent back, and saves the tokens. Returns whether they will
    /// expire with no way to renew them.
    pub async fn finish(&self, address: &str) -> anyhow::Result<bool> {
        let code = self.code_in(&Url::parse(address)?)?;
        let mut login = self.login.clone();
        let mut endpoint = TokenEndpoint {
            site: &self.site,
            url: &self.provider.metadata.token_endpoint,
            client_id: &self.login.client_id,
            client_secret: self.login.client_secret.as_deref().or(self.site.options.client_secret.as_deref()),
            secret_in_body: self.login.secret_in_body,
        };
        let mut parameters = vec![
            ("grant_type", "authorization_code"),
            ("code", &code),
            ("redirect_uri", &self.redirect),
            ("code_verifier", self.verifier.secret()),
        ];
        parameters.extend(self.site.target_parameters(self.provider.resource.as_deref()));
        let tokens = endpoint.request(&parameters).await?;
        let will_lapse = tokens.expires_in.is_some() && tokens.refresh_token.is_none();
        login.take_tokens(tokens);
        login.secret_in_body = endpoint.secret_in_body;
        let _lock = self.file.lock().await?;
        self.file.write(&login)?;
        Ok(will_lapse)
    }

    fn code_in(&self, address: &Url) -> anyhow::Result<String> {
        let mut fields: HashMap<_, _> = address.query_pairs().into_owned().collect();
        if let Some(error) = fields.get("error") {
            bail!("the provider answered {error:?}");
        }
        ensure!(fields.get("state") == Some(self.state.secret()), "that address belongs to another login");
        // RFC 9207: a code from another provider must not be sent to this one.
        let metadata = &self.provider.metadata;
        let promise = metadata.additional_fields.get("authorization_response_iss_parameter_supported");
        match (&metadata.issuer, fields.get("iss")) {
            (Some(issuer), Some(sender)) => ensure!(issuer == sender, "the answer is from {sender:?}, not {issuer:?}"),
            (_, None) => ensure!(promise != Some(&true.into()), "the answer does not say which provider it is from"),
            (None, Some(_)) => {}
        }
        fields.remove("code").context("that address has no code")
    }
}

fn scopes_to_ask_for(site: &Site, provider: &Provider, earlier: Option<StoredLogin>) -> Vec<String> {
    let mut all = site.options.scopes.clone();
    if all.is_empty() {
        all.clone_from(&provider.scopes);
        let earlier = earlier.filter(|earlier| earlier.issuer.as_deref() == Some(provider.identity()));
        if let Some(earlier) = earlier.filter(|earlier| !earlier.wanted_scopes.is_empty()) {
            scopes::add(&mut all, &earlier.granted_scopes);
            scopes::add(&mut all, &earlier.wanted_scopes);
        }
    }
    // A provider of OpenID Connect may refuse a login without any scope.
    if all.is_empty() && !site.is_mcp_server && provider.offers_scope("openid") {
        all.push("openid".into());
    }
    if !all.is_empty() && provider.offers_scope(OFFLINE) {
        scopes::add(&mut all, &[OFFLINE.into()]);
    }
    all
}
