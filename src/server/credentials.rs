//! Decides who is calling.

use std::sync::Arc;

use hyper::{HeaderMap, header::AUTHORIZATION};
use tonic::{Code, Status};
use tracing::warn;

use super::{Access, jwt::Jwts, tls::ClientCertificate, tokens::Tokens};
use crate::{
    admission::{Caller, Callers, Quotas, Validity},
    grpc::status,
    plumbing::reloading::Reloading,
};

pub enum Gate {
    /// Everyone who reaches the listener is this caller.
    Open(Caller),
    Checked(Arc<Credentials>),
}

pub struct Credentials {
    are_required: bool,
    tokens: Option<Reloading<Tokens>>,
    admin_tokens: Option<Reloading<Tokens>>,
    jwts: Option<Arc<Jwts>>,
    takes_certificates: bool,
    callers: Callers,
}

impl Credentials {
    pub fn load(access: &Access, callers: Callers) -> anyhow::Result<Self> {
        let credentials = Self {
            are_required: access.has_credentials(),
            jwts: access.jwt.clone().map(Jwts::new),
            tokens: access.token_file.as_deref().map(Tokens::watch_named).transpose()?,
            admin_tokens: access.admin_token_file.as_deref().map(Tokens::watch_single).transpose()?,
            takes_certificates: access.takes_certificates(),
            callers,
        };
        credentials.warn_of_idle_settings(access);
        Ok(credentials)
    }

    /// The caller of a request to any service but the admin's and for how long its credential holds, or why the
    /// request is refused.
    pub async fn identify(
        &self,
        headers: &HeaderMap,
        certificate: Option<&ClientCertificate>,
    ) -> Result<(Caller, Validity), &'static str> {
        if !self.are_required {
            return Ok(Default::default());
        }
        // A wrong token is refused even with a good certificate, which may be a proxy's.
        let Some(token) = bearer_token(headers).filter(|_| self.tokens.is_some() || self.jwts.is_some()) else {
            let certificate = certificate.ok_or("this needs a bearer token or a client certificate")?;
            // The connection may be far older than this request.
            certificate.validity.check().map_err(|_| "this client certificate has expired or is no longer trusted")?;
            return Ok((self.callers.named(&certificate.name), certificate.validity.clone()));
        };
        let (name, validity) =
            match (self.tokens.as_ref().and_then(|tokens| Tokens::identify(tokens, token)), &self.jwts) {
                (Some(known), _) => known,
                (None, Some(jwts)) => Box::pin(jwts.identify(token)).await?,
                (None, None) => return Err("this bearer token is not known"),
            };
        Ok((self.callers.named(&name), validity))
    }

    /// The caller with this name, for work that goes on without a request. `None` if no request could come from it.
    pub fn still_allowed(&self, name: &str) -> Option<Caller> {
        if !self.are_required {
            return name.is_empty().then(Caller::default);
        }
        // A client certificate or a JWT can carry any name.
        let takes_any_name = self.jwts.is_some() || self.takes_certificates;
        let has_token = self.tokens.as_ref().is_some_and(|tokens| tokens.current().names().any(|known| known == name));
        (has_token || (takes_any_name && !name.is_empty())).then(|| self.callers.named(name))
    }

    pub fn admits_nobody(&self, access: &Access) -> bool {
        let takes_certificates = access.takes_certificates();
        !takes_certificates
            && self.jwts.is_none()
            && self.tokens.as_ref().is_some_and(|tokens| tokens.current().names().next().is_none())
    }

    fn warn_of_idle_settings(&self, access: &Access) {
        if !self.are_required && access.quotas != Quotas::default() {
            warn!("the --caller-max-* settings have no effect without --token-file or --tls-client-ca");
        }
        // A client certificate or a JWT can carry any name, so the configured names cannot be checked.
        if self.jwts.is_some() || access.takes_certificates() {
            return;
        }
        let tokens = self.tokens.as_ref().map(Reloading::current);
        let names = || tokens.iter().flat_map(|tokens| tokens.names());
        for name in access.quotas_by_caller.keys().filter(|name| !names().any(|known| known == *name)) {
            match names().min_by_key(|known| strsim::damerau_levenshtein(known, name)) {
                Some(nearest) => {
                    warn!("[callers.{name}] has no effect: no token has that name; the nearest is {nearest}")
                }
                None => warn!("[callers.{name}] has no effect: no token has that name"),
            }
        }
    }
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

impl Gate {
    pub async fn admit(
        &self,
        path: &str,
        headers: &HeaderMap,
        certificate: Option<&ClientCertificate>,
    ) -> Result<(Caller, Validity), Status> {
        let credentials = match self {
            Self::Open(caller) => return Ok((caller.clone(), Validity::default())),
            Self::Checked(credentials) => credentials,
        };
        let as_admin = || Tokens::identify(credentials.admin_tokens.as_ref()?, bearer_token(headers)?);
        let refused = |message| status(Code::Unauthenticated, "BAD_CREDENTIALS", message);
        match path.split('/').nth(1).unwrap_or_default() {
            "cellhost.v1.AdminService" if credentials.admin_tokens.is_none() => Err(status(
                Code::FailedPrecondition,
                "NO_ADMIN_TOKEN",
                "this host has no admin service; start it with --admin-token-file",
            )),
            "cellhost.v1.AdminService" => as_admin()
                .map(|(_, validity)| (Caller::default(), validity))
                .ok_or_else(|| refused("this needs the admin token")),
            // Probes have no credentials, and reflection serves only the published protos.
            "grpc.health.v1.Health"
            | "grpc.reflection.v1.ServerReflection"
            | "grpc.reflection.v1alpha.ServerReflection" => Ok(Default::default()),
            _ => credentials.identify(headers, certificate).await.map_err(refused),
        }
    }
}
