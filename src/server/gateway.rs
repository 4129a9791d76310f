//! The listener for MCP over HTTP: who may call it, and how a client learns where to log in.

use std::{net::SocketAddr, sync::Arc};

use futures_util::StreamExt;
use http_body_util::{BodyStream, StreamBody};
use hyper::{Method, Request, Response, StatusCode, body::Incoming, header};
use serde_json::json;
use tonic::body::Body;
use url::Url;

use super::{credentials::Credentials, tls::ClientCertificate};
use crate::{
    admission::Validity,
    mcp_server::{HttpFront, HttpOptions, plain_response},
};

const METADATA: &str = "/.well-known/oauth-protected-resource";
const EVENT_STREAM: &str = "text/event-stream";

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
    pub async fn serve(&self, certificate: Option<&ClientCertificate>, request: Request<Incoming>) -> Response<Body> {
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
        let is_listening = request.method() == Method::GET;
        match self.credentials.identify(request.headers(), certificate).await {
            Ok((caller, validity)) => {
                let response = Box::pin(self.front.serve(caller, request)).await;
                let is_stream = response.headers().get(header::CONTENT_TYPE).is_some_and(|kind| kind == EVENT_STREAM);
                if is_stream { response.map(|body| until_lapse(body, validity, is_listening)) } else { response }
            }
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

/// Ends a stream with its credential. The answer to one request is let finish though the credential expires meanwhile.
fn until_lapse(body: Body, validity: Validity, is_listening: bool) -> Body {
    let lapse = async move { if is_listening { validity.lapse().await } else { validity.withdrawal().await } };
    Body::new(StreamBody::new(BodyStream::new(body).take_until(lapse)))
}
