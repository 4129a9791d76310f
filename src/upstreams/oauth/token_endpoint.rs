//! Asks a provider for tokens. It takes more than RFC 6749 allows, since real providers send more.

use anyhow::{Context, anyhow};
use hyper::{
    StatusCode,
    header::{ACCEPT, CONTENT_TYPE},
};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use url::{Url, form_urlencoded};

use super::{http::fetch, site::Site};

/// The errors with which providers say that they did not find the client's secret where they look for it.
const CLIENT_UNKNOWN: [&str; 3] = ["invalid_client", "unauthorized_client", "invalid_request"];
const ERROR_BYTES: usize = 40;

/// It has no `Debug`, so that no log gets it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Tokens {
    pub access_token: String,
    #[serde(default, deserialize_with = "seconds")]
    pub expires_in: Option<u64>,
    pub refresh_token: Option<String>,
}

/// Some providers write the number as a string.
fn seconds<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    let value = Value::deserialize(deserializer)?;
    let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok());
    Ok(number.filter(|seconds| *seconds > 0.0).map(|seconds| seconds.ceil() as u64))
}

pub struct TokenEndpoint<'a> {
    pub site: &'a Site,
    pub url: &'a str,
    pub client_id: &'a str,
    pub client_secret: Option<&'a str>,
    pub secret_in_body: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("its provider gave no token: it answered HTTP {status} {code}")]
pub struct TokenRefusal {
    status: StatusCode,
    /// Such as `invalid_grant`. The provider's other words may quote a secret, so they are not kept.
    code: String,
}

impl TokenRefusal {
    pub fn is_of_the_client(&self) -> bool {
        let is_bare_refusal = self.status == StatusCode::FORBIDDEN && self.code.is_empty();
        self.status == StatusCode::UNAUTHORIZED || is_bare_refusal || CLIENT_UNKNOWN.contains(&&*self.code)
    }

    /// Not every provider gives the code.
    pub fn is_of_the_grant(&self) -> bool {
        self.code == "invalid_grant" || (self.code.is_empty() && self.status == StatusCode::BAD_REQUEST)
    }
}

impl TokenEndpoint<'_> {
    /// If the provider does not take the secret in the header, it gets it once in the body. `secret_in_body` then
    /// stays set.
    pub async fn request(&mut self, parameters: &[(&str, &str)]) -> anyhow::Result<Tokens> {
        let first = self.post(parameters).await;
        let refusal = first.as_ref().err().and_then(|error| error.downcast_ref::<TokenRefusal>());
        if self.secret_in_body || self.client_secret.is_none() || !refusal.is_some_and(TokenRefusal::is_of_the_client) {
            return first;
        }
        self.secret_in_body = true;
        self.post(parameters).await
    }

    async fn post(&self, parameters: &[(&str, &str)]) -> anyhow::Result<Tokens> {
        let url: Url = self.url.parse().context("its provider has no URL for tokens")?;
        let mut request = self.site.client_for(&url, false).await?.post(url);
        let mut fields = parameters.to_vec();
        match self.client_secret {
            Some(secret) if !self.secret_in_body => {
                let encode = |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
                request = request.basic_auth(encode(self.client_id), Some(encode(secret)));
            }
            Some(secret) => fields.extend([("client_id", self.client_id), ("client_secret", secret)]),
            None => fields.push(("client_id", self.client_id)),
        }
        let form = form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
        let request = request.header(CONTENT_TYPE, "application/x-www-form-urlencoded").body(form);
        let answer = fetch(request.header(ACCEPT, "application/json")).await?;

        let fields: Value = serde_json::from_slice(answer.body()).unwrap_or_default();
        if answer.status().is_success() && fields["error"].is_null() {
            return Tokens::deserialize(fields).map_err(|_| anyhow!("its provider's answer holds no token"));
        }
        let is_code =
            |code: &&str| code.len() <= ERROR_BYTES && code.chars().all(|c| c.is_ascii_lowercase() || c == '_');
        let code = fields["error"].as_str().filter(is_code).unwrap_or_default().into();
        Err(TokenRefusal { status: answer.status(), code }.into())
    }
}
