//! TLS for the host's own HTTP requests: to MCP servers, and to the collector of traces.

use std::sync::Arc;

use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto::ring};
use url::Url;

/// Trusts the machine's CAs, which are read only for an `https://` URL: an image may have none.
pub fn tls(url: &Url) -> anyhow::Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    if url.scheme() == "https" {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    }
    #[allow(deprecated, reason = "it has no post-quantum key exchange, but it is the provider that the client uses")]
    let builder = ClientConfig::builder_with_provider(Arc::new(ring::default_provider()));
    Ok(builder.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth())
}
