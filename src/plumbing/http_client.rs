//! What the host's own HTTP requests share.

use std::sync::{Arc, LazyLock};

use tokio_rustls::rustls::{
    ClientConfig, RootCertStore,
    crypto::ring,
    pki_types::{CertificateDer, pem::PemObject},
};

/// Trusts the CAs in `own_cas`, a PEM text, and the machine's CAs. Reading the machine's CAs takes time, so they are
/// left out unless `needs_roots`.
pub fn tls(needs_roots: bool, own_cas: Option<&str>) -> anyhow::Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    for ca in CertificateDer::pem_slice_iter(own_cas.unwrap_or_default().as_bytes()) {
        roots.add(ca?)?;
    }
    if needs_roots {
        static MACHINES: LazyLock<Vec<CertificateDer<'_>>> =
            LazyLock::new(|| rustls_native_certs::load_native_certs().certs);
        roots.add_parsable_certificates(MACHINES.iter().cloned());
    }
    #[allow(deprecated, reason = "it has no post-quantum key exchange, but it is the provider that the client uses")]
    let builder = ClientConfig::builder_with_provider(Arc::new(ring::default_provider()));
    Ok(builder.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth())
}

/// For libraries that build HTTP clients of their own.
pub fn install_default_provider() {
    #[allow(deprecated, reason = "as above")]
    let provider = ring::default_provider();
    // It fails only if one is installed already.
    _ = provider.install_default();
}

/// Why a request failed, in words that hold neither its URL nor any data.
pub fn cause(error: &reqwest::Error) -> String {
    let deepest = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source()).skip(1).last();
    match deepest {
        // These come from the resolver, the socket or TLS, before anything was sent.
        Some(cause) if error.is_connect() => format!("cannot connect: {cause}"),
        _ if error.is_timeout() => "it did not answer in time".into(),
        _ if error.is_builder() => "the request cannot be written".into(),
        _ => "the connection broke".into(),
    }
}

pub enum BodyError {
    TooLarge,
    Broken(String),
}

/// Reads a body for as long as `fits` accepts its size.
pub async fn read_body(mut response: reqwest::Response, fits: impl Fn(usize) -> bool) -> Result<Vec<u8>, BodyError> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(|error| BodyError::Broken(cause(&error)))? {
        if !fits(body.len() + chunk.len()) {
            return Err(BodyError::TooLarge);
        }
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}
