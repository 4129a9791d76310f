//! What the host's own HTTP requests share.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use tokio_rustls::rustls::{
    ClientConfig, RootCertStore,
    crypto::ring,
    pki_types::{CertificateDer, pem::PemObject},
};
use url::{Host, Url};

/// A request that fails this way is known not to have been sent, which its own deadline could not tell.
const CONNECT_TIME: Duration = Duration::from_secs(15);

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

pub fn is_web(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https")
}

/// Whether a URL is on this machine. A proxy would take that for its own, so no request to it goes through one.
pub fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name.trim_end_matches('.').rsplit('.').next() == Some("localhost"),
        Some(Host::Ipv4(address)) => address.is_loopback() || address.is_unspecified(),
        Some(Host::Ipv6(address)) => address.to_canonical().is_loopback() || address.is_unspecified(),
        None => false,
    }
}

/// Begins a client for `url`, and for other URLs that are as much [on loopback](is_loopback) as it is.
pub fn builder_for(url: &Url) -> anyhow::Result<reqwest::ClientBuilder> {
    static TLS: LazyLock<anyhow::Result<ClientConfig>> = LazyLock::new(|| tls(true, None));
    let tls = TLS.as_ref().map_err(|error| anyhow::anyhow!("{error:#}"))?;
    let builder = reqwest::Client::builder()
        .connect_timeout(CONNECT_TIME)
        .referer(false)
        .user_agent(concat!("cellhost/", env!("CARGO_PKG_VERSION")))
        .tls_backend_preconfigured(tls.clone());
    Ok(if is_loopback(url) { builder.no_proxy() } else { builder })
}

/// Why a request failed, in words that hold neither its URL nor any data.
pub fn cause(error: &reqwest::Error) -> String {
    let deepest = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source()).skip(1).last();
    match deepest {
        // These come from the resolver, the socket or TLS, before anything was sent.
        Some(cause) if error.is_connect() => format!("cannot connect: {cause}"),
        _ if error.is_timeout() => "it did not answer in time".into(),
        _ if error.is_builder() => "the request cannot be written".into(),
        _ if error.is_decode() => "its answer broke off, or cannot be unpacked".into(),
        _ => "the connection broke".into(),
    }
}

pub fn media_type(headers: &hyper::HeaderMap) -> Option<data_url::mime::Mime> {
    String::from_utf8_lossy(headers.get(hyper::header::CONTENT_TYPE)?.as_bytes()).parse().ok()
}

pub fn is_event_stream(headers: &hyper::HeaderMap) -> bool {
    media_type(headers).is_some_and(|kind| kind.matches("text", "event-stream"))
}

pub enum BodyError<E> {
    TooLarge(E),
    Broken(String),
}

/// Reads a body for as long as `admit` accepts its size. A size that is announced is put to it before any byte is read.
pub async fn read_body<E>(
    mut response: reqwest::Response,
    admit: impl Fn(usize) -> Result<(), E>,
) -> Result<Vec<u8>, BodyError<E>> {
    let announced = response.content_length().map_or(0, |bytes| usize::try_from(bytes).unwrap_or(usize::MAX));
    admit(announced).map_err(BodyError::TooLarge)?;
    let mut body = Vec::with_capacity(announced);
    while let Some(chunk) = response.chunk().await.map_err(|error| BodyError::Broken(cause(&error)))? {
        admit(announced.max(body.len() + chunk.len())).map_err(BodyError::TooLarge)?;
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}

/// Reads a body of at most `most` bytes.
pub async fn read_small_body(response: reqwest::Response, most: usize) -> Result<Vec<u8>, BodyError<()>> {
    read_body(response, |bytes| if bytes <= most { Ok(()) } else { Err(()) }).await
}
