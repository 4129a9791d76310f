//! TLS, and the name in a client's certificate.

use std::{path::PathBuf, sync::Arc};

use anyhow::{Context, anyhow};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        RootCertStore, ServerConfig,
        crypto::ring,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
        server::WebPkiClientVerifier,
    },
};
use x509_parser::extensions::GeneralName;

use super::reloading::Reloading;

/// PEM files.
pub struct TlsFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
    pub client_ca: Option<PathBuf>,
}

impl TlsFiles {
    pub(super) fn watch(&self) -> anyhow::Result<Reloading<TlsAcceptor>> {
        let (certificate, key) = (self.certificate.clone(), self.key.clone());
        match self.client_ca.clone() {
            Some(ca) => Reloading::start([certificate, key, ca], |[certificate, key, ca]| {
                acceptor(&certificate, &key, Some(&ca))
            }),
            None => Reloading::start([certificate, key], |[certificate, key]| acceptor(&certificate, &key, None)),
        }
    }
}

fn certificates(pem: &str) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
    found.ok().filter(|found| !found.is_empty()).context("expected a certificate in PEM form")
}

fn acceptor(certificate: &str, key: &str, client_ca: Option<&str>) -> anyhow::Result<TlsAcceptor> {
    #[allow(deprecated, reason = "it has no post-quantum key exchange, but it is the provider that the client uses")]
    let provider = Arc::new(ring::default_provider());
    let verifier = match client_ca {
        None => WebPkiClientVerifier::no_client_auth(),
        Some(pem) => {
            let mut roots = RootCertStore::empty();
            certificates(pem)?.into_iter().try_for_each(|ca| roots.add(ca))?;
            // Probes and callers with tokens have no certificate. Each request is checked by itself.
            WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
                .allow_unauthenticated()
                .build()?
        }
    };
    // The parser's own error could quote a line of the key.
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes())
        .map_err(|_| anyhow!("expected an unencrypted private key in PEM form"))?;
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(verifier)
        .with_single_cert(certificates(certificate)?, key)?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config).into())
}

/// The common name or, without one, the first URI or DNS name.
pub fn name_in(certificate: &CertificateDer<'_>) -> Option<Arc<str>> {
    let (_, certificate) = x509_parser::parse_x509_certificate(certificate).ok()?;
    let common_name = certificate.subject().iter_common_name().find_map(|name| name.as_str().ok());
    let alternatives = certificate.subject_alternative_name().ok().flatten().map(|names| &names.value.general_names);
    let alternatives = alternatives.into_iter().flatten().filter_map(|name| match name {
        GeneralName::URI(name) | GeneralName::DNSName(name) => Some(*name),
        _ => None,
    });
    common_name.into_iter().chain(alternatives).find(|name| !name.is_empty()).map(Into::into)
}
