//! Registers cellhost as a client of a provider, as in RFC 7591.

use anyhow::{Context, bail};
use cellhost_frames::text::quote;
use hyper::header::CONTENT_TYPE;
use serde_json::{Value, json};
use url::Url;

use super::{discovery::Provider, http::fetch, login_file::StoredLogin, site::Site};

const ADVICE: &str = "register a client with the provider, and give the entry its oauth.client_id";
const SECRET_IN_BODY: &str = "client_secret_post";

/// Returns a login that has only its client.
pub async fn register(site: &Site, provider: &Provider, redirect: &str, scope: &str) -> anyhow::Result<StoredLogin> {
    let url = provider.metadata.registration_endpoint.as_deref().and_then(|url| Url::parse(url).ok());
    let url = url.with_context(|| match provider.metadata.issuer {
        Some(_) => format!("its provider lets no client register itself; {ADVICE}"),
        None => format!("its provider's metadata is not known; give the entry an oauth.issuer, or {ADVICE}"),
    })?;
    // A program on a user's machine needs no secret, but some providers take no client without one.
    let methods = ["none", "client_secret_basic", SECRET_IN_BODY];
    let method = methods.into_iter().find(|method| provider.lists_auth_method(method)).unwrap_or("none");
    let mut client = json!({
        "client_name": "cellhost",
        "application_type": "native",
        "redirect_uris": [redirect],
        "grant_types": ["authorization_code", "refresh_token"],
        "response_types": ["code"],
        "token_endpoint_auth_method": method,
    });
    if !scope.is_empty() {
        client["scope"] = scope.into();
    }
    let request = site.client_for(&url, true).await?.post(url).header(CONTENT_TYPE, "application/json");
    let answer = fetch(request.body(client.to_string())).await?;

    let registered: Value = serde_json::from_slice(answer.body()).unwrap_or_default();
    let text = |key| registered[key].as_str().filter(|text| !text.is_empty());
    let Some(client_id) = text("client_id").filter(|_| answer.status().is_success()) else {
        let words = quote(text("error_description").or(text("error")).unwrap_or_default());
        bail!("its provider answered the registration with HTTP {} {words}; {ADVICE}", answer.status());
    };
    let named_method = text("token_endpoint_auth_method");
    Ok(StoredLogin {
        client_id: client_id.into(),
        client_secret: text("client_secret").map(String::from),
        secret_in_body: named_method.map_or(provider.wants_secret_in_body(), |method| method == SECRET_IN_BODY),
        ..StoredLogin::default()
    })
}
