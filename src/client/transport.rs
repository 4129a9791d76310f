//! How a client connects to its server, and the credentials and headers that it sends.

use std::{fmt, time::Duration};

use tonic::{
    Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity},
};

use super::{Client, Error, ToolError};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The keep-alive interval. A server that has vanished is noticed within twice this time.
const KEEP_ALIVE: Duration = Duration::from_secs(30);

pub(super) type Transport = InterceptedService<Channel, Headers>;

/// Sent with every request.
#[derive(Clone, Default)]
pub(super) struct Headers(Vec<(&'static str, AsciiMetadataValue)>);

impl Interceptor for Headers {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        for (name, value) in &self.0 {
            request.metadata_mut().insert(*name, value.clone());
        }
        Ok(request)
    }
}

/// A client that has not connected yet.
#[must_use]
pub struct ClientBuilder {
    url: String,
    headers: Vec<(&'static str, String)>,
    ca: Option<Certificate>,
    identity: Option<Identity>,
}

impl ClientBuilder {
    pub(super) fn new(url: &str) -> Self {
        Self { url: url.into(), headers: Vec::new(), ca: None, identity: None }
    }

    /// The token by which the server knows this caller.
    pub fn bearer_token(mut self, token: impl AsRef<str>) -> Self {
        self.headers.push(("authorization", format!("Bearer {}", token.as_ref())));
        self
    }

    /// Trusts this CA, in PEM form, in place of the machine's.
    pub fn ca_certificate(self, pem: impl AsRef<[u8]>) -> Self {
        Self { ca: Some(Certificate::from_pem(pem)), ..self }
    }

    /// A client certificate and its key, in PEM form.
    pub fn identity(self, certificate: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> Self {
        Self { identity: Some(Identity::from_pem(certificate, key)), ..self }
    }

    /// Connects.
    pub async fn connect(self) -> Result<Client, Error> {
        let url = self.url.clone();
        self.open().await.map(|transport| Client { transport }).map_err(|source| Error::Connect { url, source })
    }

    async fn open(self) -> Result<Transport, ToolError> {
        let mut headers = Headers::default();
        for (name, text) in self.headers {
            let mut value: AsciiMetadataValue =
                text.parse().map_err(|_| format!("the {name} header must be one line of text"))?;
            value.set_sensitive(true);
            headers.0.push((name, value));
        }
        // Accept `grpc://` too, because users are likely to pass the server's `--listen` value.
        let url =
            self.url.strip_prefix("grpc://").map_or_else(|| self.url.clone(), |address| format!("http://{address}"));
        let url =
            url.strip_prefix("grpc+").filter(|url| url.starts_with("unix://")).map_or_else(|| url.clone(), Into::into);
        let mut endpoint = Endpoint::from_shared(url)?.connect_timeout(CONNECT_TIMEOUT);
        endpoint = endpoint.http2_keep_alive_interval(KEEP_ALIVE).keep_alive_timeout(KEEP_ALIVE);
        if endpoint.uri().scheme_str() == Some("https") {
            let tls = self.ca.map_or_else(
                || ClientTlsConfig::new().with_native_roots(),
                |ca| ClientTlsConfig::new().ca_certificate(ca),
            );
            endpoint = endpoint.tls_config(self.identity.into_iter().fold(tls, ClientTlsConfig::identity))?;
        } else if self.ca.is_some() || self.identity.is_some() {
            return Err("certificates need an https:// URL".into());
        }
        Ok(InterceptedService::new(endpoint.connect().await?, headers))
    }
}

impl fmt::Debug for ClientBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientBuilder").field("url", &self.url).finish_non_exhaustive()
    }
}
