//! The listener for MCP over HTTP: who may call it, and how a client learns where to log in.

use std::{net::SocketAddr, sync::Arc};

use hyper::{Method, Request, Response, StatusCode, body::Incoming, header};
use serde_json::json;
use tonic::body::Body;
use url::Url;

use super::credentials::Credentials;
use crate::mcp_server::{HttpFront, HttpOptions, plain_response};

const METADATA: &str = "/.well-known/oauth-protected-resource";

pub struct GatewayConfig {
    pub address: SocketAddr,
    /// The URL that clients use, if that is not the listener's own.
    pub public_url: Option<Url>,
    pub http: HttpOptions,
}

pub struct Gateway {
    pub front: Arc<HttpFront>,
    pub credentials: Arc<Credentials>,
    pub url: Url,
    /// The identity provider whose tokens are accepted.
    pub issuer: Option<String>,
}

impl Gateway {
    pub async fn serve(&self, certified_as: Option<&str>, request: Request<Incoming>) -> Response<Body> {
        let path = request.uri().path().trim_end_matches('/');
        if let Some(issuer) =
            self.issuer.as_ref().filter(|_| request.method() == Method::GET && path.starts_with(METADATA))
        {
            let metadata = json!({ "resource": self.url.as_str(), "authorization_servers": [issuer], "bearer_methods_supported": ["header"] });
            let mut response = plain_response(StatusCode::OK, "");
            *response.body_mut() = Body::new(metadata.to_string());
            return response;
        } else if path != "/mcp" {
            return plain_response(StatusCode::NOT_FOUND, "MCP is served at /mcp");
        }
        match self.credentials.identify(request.headers(), certified_as).await {
            Ok(caller) => Box::pin(self.front.serve(caller, request)).await,
            Err(problem) => {
                let metadata = format!(
                    " resource_metadata=\"{}{METADATA}{}\"",
                    self.url.origin().ascii_serialization(),
                    self.url.path()
                );
                let challenge =
                    format!("Bearer{}", if self.issuer.is_some() { &metadata } else { " realm=\"cellhost\"" });
                let mut response = plain_response(StatusCode::UNAUTHORIZED, problem);
                response
                    .headers_mut()
                    .extend(challenge.parse().map(|value: header::HeaderValue| (header::WWW_AUTHENTICATE, value)));
                response
            }
        }
    }
}
