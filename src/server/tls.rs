//! TLS, and the name in a client's certificate.

use std::{path::PathBuf, sync::Arc};

use anyhow::{Context, anyhow};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        RootCertStore, ServerConfig,
        crypto::ring,
        pki_types::{CertificateDer, PrivateKeyDer, UnixTime, pem::PemObject},
        server::{WebPkiClientVerifier, danger::ClientCertVerifier},
    },
};
use x509_parser::{certificate::X509Certificate, extensions::GeneralName, time::ASN1Time};

use crate::{
    admission::{Trust, Validity},
    plumbing::{reloading::Reloading, text_file},
};

pub struct Tls {
    pub acceptor: TlsAcceptor,
    verifier: Arc<dyn ClientCertVerifier>,
}

/// The certificate that a connection's client has shown.
#[derive(Clone)]
pub struct ClientCertificate {
    pub name: Arc<str>,
    pub validity: Validity,
}

/// PEM files.
pub struct TlsFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
    pub client_ca: Option<PathBuf>,
}

impl TlsFiles {
    /// Loads the files as a listener would, and says what would make clients refuse them.
    pub(super) fn inspect(&self) -> anyhow::Result<Vec<String>> {
        let (chain, key) = (text_file::read(&self.certificate)?, text_file::read(&self.key)?);
        let ca = self.client_ca.as_deref().map(text_file::read).transpose()?;
        let name = self.certificate.display();
        acceptor(&chain, &key, ca.as_deref()).with_context(|| format!("{name}, {}", self.key.display()))?;
        let of_ca = self.client_ca.as_ref().zip(ca.as_deref().and_then(all_expired));
        let problems = out_of_date(&chain).map(|problem| (&self.certificate, problem)).into_iter().chain(of_ca);
        Ok(problems.map(|(file, problem)| format!("{}: {problem}", file.display())).collect())
    }

    pub(super) fn watch(&self) -> anyhow::Result<Reloading<Tls>> {
        let (certificate, key) = (self.certificate.clone(), self.key.clone());
        match self.client_ca.clone() {
            Some(ca) => Reloading::start([certificate, key, ca], |[certificate, key, ca]| {
                watched_acceptor(&certificate, &key, Some(&ca))
            }),
            None => {
                Reloading::start([certificate, key], |[certificate, key]| watched_acceptor(&certificate, &key, None))
            }
        }
    }
}

fn certificates(pem: &str) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
    found.ok().filter(|found| !found.is_empty()).context("expected a certificate in PEM form")
}

/// Checks the dates of the server's own certificate only. If a certificate further up the chain has expired, clients
/// may find another path to a trusted root.
fn out_of_date(chain: &str) -> Option<String> {
    let chain = certificates(chain).ok()?;
    let (_, certificate) = x509_parser::parse_x509_certificate(chain.first()?).ok()?;
    let x509_parser::certificate::Validity { not_before, not_after } = certificate.validity();
    let has_expired = *not_after < ASN1Time::now();
    (!certificate.validity().is_valid()).then(|| match has_expired {
        true => format!("the certificate expired on {not_after}, so clients will refuse it"),
        false => format!("the certificate is not valid before {not_before}, so clients will refuse it"),
    })
}

/// A file of CAs may keep old ones beside those in use.
fn all_expired(cas: &str) -> Option<String> {
    let expiry = |ca: &CertificateDer<'_>| Some(x509_parser::parse_x509_certificate(ca).ok()?.1.validity().not_after);
    let last = certificates(cas).ok()?.iter().filter_map(expiry).max()?;
    (last < ASN1Time::now()).then(|| format!("the clients' CA expired on {last}"))
}

fn watched_acceptor(certificate: &str, key: &str, client_ca: Option<&str>) -> anyhow::Result<Tls> {
    out_of_date(certificate)
        .into_iter()
        .chain(client_ca.and_then(all_expired))
        .for_each(|problem| tracing::warn!("TLS: {problem}"));
    acceptor(certificate, key, client_ca)
}

fn acceptor(certificate: &str, key: &str, client_ca: Option<&str>) -> anyhow::Result<Tls> {
    #[allow(deprecated, reason = "it has no post-quantum key exchange, but it is the provider that the client uses")]
    let provider = Arc::new(ring::default_provider());
    let verifier = match client_ca {
        None => WebPkiClientVerifier::no_client_auth(),
        Some(pem) => {
            let mut roots = RootCertStore::empty();
            certificates(pem)?.into_iter().try_for_each(|ca| roots.add(ca))?;
            // A client certificate is optional, because probes and callers with tokens have none. Each request is
            // authenticated separately.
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
        .with_client_cert_verifier(verifier.clone())
        .with_single_cert(certificates(certificate)?, key)
        .context("the private key does not belong to the certificate, or one of them is of a kind that cannot be used, such as X.509 version 1")?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Tls { acceptor: Arc::new(config).into(), verifier })
}

impl ClientCertificate {
    /// `None` if the certificate names no caller. `reloads` is their count from before the handshake.
    pub fn new(chain: &[CertificateDer<'static>], tls: Reloading<Tls>, reloads: u64) -> Option<Self> {
        let (own, intermediates) = chain.split_first()?;
        let (_, parsed) = x509_parser::parse_x509_certificate(own).ok()?;
        let (name, expires) = (name_in(&parsed)?, parsed.validity().not_after.to_datetime().into());
        let (own, intermediates) = (own.clone(), intermediates.to_vec());
        let trust = move || {
            Trust::holds_if(tls.current().verifier.verify_client_cert(&own, &intermediates, UnixTime::now()).is_ok())
        };
        Some(Self { name, validity: Validity::new(reloads, Some(expires), trust) })
    }
}

/// The common name or, without one, the first URI or DNS name.
fn name_in(certificate: &X509Certificate<'_>) -> Option<Arc<str>> {
    let common_name = certificate.subject().iter_common_name().find_map(|name| name.as_str().ok());
    let alternatives = certificate.subject_alternative_name().ok().flatten().map(|names| &names.value.general_names);
    let alternatives = alternatives.into_iter().flatten().filter_map(|name| match name {
        GeneralName::URI(name) | GeneralName::DNSName(name) => Some(*name),
        _ => None,
    });
    common_name.into_iter().chain(alternatives).find(|name| !name.is_empty()).map(Into::into)
}
