//! Requests to a provider. A server chooses where they go, so only origins that the operator named may be private.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, anyhow, bail};
use cellhost_frames::MIB;
use oauth2::{HttpRequest, HttpResponse};
use reqwest::{Client, RequestBuilder, redirect::Policy};
use rmcp::transport::{
    OAuthAddressPolicy,
    auth::{OAuthHttpClient, OAuthHttpClientFuture, OAuthHttpRequest},
};
use url::Url;

use super::site::Site;
use crate::plumbing::http_client::{self, BodyError};

const REQUEST_TIME: Duration = Duration::from_secs(30);
const MOST_REDIRECTS: usize = 5;

impl Site {
    /// A client for one URL. It follows only redirects that keep the origin and the method, and only if asked to.
    pub(super) async fn client_for(&self, url: &Url, follows_redirects: bool) -> anyhow::Result<Client> {
        let origin = url.origin();
        let redirects = Policy::custom(move |attempt| {
            let is_harmless = attempt.url().origin() == origin && matches!(attempt.status().as_u16(), 307 | 308);
            if follows_redirects && is_harmless && attempt.previous().len() <= MOST_REDIRECTS {
                attempt.follow()
            } else {
                attempt.stop()
            }
        });
        let mut builder = http_client::builder_for(url)?.timeout(REQUEST_TIME).redirect(redirects);
        if !self.names(url) {
            let allowed = self.allowed_addresses(url).await?;
            // A second lookup could give another answer.
            builder = builder.resolve_to_addrs(url.host_str().unwrap_or_default(), &allowed);
        }
        Ok(builder.build()?)
    }

    /// There are none if only a proxy can resolve the name.
    async fn allowed_addresses(&self, url: &Url) -> anyhow::Result<Vec<SocketAddr>> {
        let policy = OAuthAddressPolicy::new(&self.url);
        let mut found = Vec::new();
        if let Some(name) = url.domain() {
            found.extend(tokio::net::lookup_host((name, 0)).await.into_iter().flatten());
        }
        let allowed: Vec<_> = found.iter().filter(|address| policy.allows_resolved_ip(address.ip())).copied().collect();
        if !policy.allows_url(url) || (allowed.is_empty() && !found.is_empty()) {
            let origin = url.origin().ascii_serialization();
            bail!(
                "its provider at {origin} has a private address; if you trust it, name it in the entry's oauth.issuer"
            );
        }
        Ok(allowed)
    }

    /// The library follows redirects itself.
    async fn execute_for_discovery(&self, request: HttpRequest) -> anyhow::Result<HttpResponse> {
        let request = reqwest::Request::try_from(request)?;
        let client = self.client_for(request.url(), false).await?;
        fetch(RequestBuilder::from_parts(client, request)).await
    }
}

pub async fn fetch(request: RequestBuilder) -> anyhow::Result<HttpResponse> {
    let (client, request) = request.build_split();
    let request = request.context("a request to its provider cannot be written")?;
    let origin = request.url().origin().ascii_serialization();
    let mut response =
        client.execute(request).await.map_err(|error| anyhow!("{origin}: {}", http_client::cause(&error)))?;
    let mut whole = HttpResponse::default();
    *whole.status_mut() = response.status();
    *whole.headers_mut() = std::mem::take(response.headers_mut());
    // A probe of an MCP server may open a stream that never ends.
    if !http_client::is_event_stream(whole.headers()) {
        *whole.body_mut() = http_client::read_small_body(response, MIB).await.map_err(|error| match error {
            BodyError::TooLarge(()) => anyhow!("{origin}: its answer is larger than 1 MiB"),
            BodyError::Broken(cause) => anyhow!("{origin}: {cause}"),
        })?;
    }
    Ok(whole)
}

impl OAuthHttpClient for Site {
    fn execute(&self, request: OAuthHttpRequest) -> OAuthHttpClientFuture<'_> {
        Box::pin(async move { Ok(self.execute_for_discovery(request.request).await?) })
    }
}
