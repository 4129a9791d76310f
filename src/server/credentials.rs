//! Decides who is calling.

use hyper::{HeaderMap, header::AUTHORIZATION};
use tonic::{Code, Status};

use super::{Access, reloading::Reloading, tokens::Tokens};
use crate::{
    caller::{Caller, Callers},
    grpc::status,
};

pub enum Gate {
    /// Everyone who reaches the listener is this caller.
    Open(Caller),
    Checked(Credentials),
}

pub struct Credentials {
    are_required: bool,
    tokens: Option<Reloading<Tokens>>,
    admin_tokens: Option<Reloading<Tokens>>,
    callers: Callers,
}

impl Credentials {
    pub fn load(access: &Access, callers: Callers) -> anyhow::Result<Self> {
        Ok(Self {
            are_required: access.has_credentials(),
            tokens: access.token_file.as_deref().map(Tokens::watch_named).transpose()?,
            admin_tokens: access.admin_token_file.as_deref().map(Tokens::watch_single).transpose()?,
            callers,
        })
    }
}

impl Gate {
    pub fn admit(&self, path: &str, headers: &HeaderMap, certified_as: Option<&str>) -> Result<Caller, Status> {
        let credentials = match self {
            Self::Open(caller) => return Ok(caller.clone()),
            Self::Checked(credentials) => credentials,
        };
        let token = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let token = token.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token.trim());
        let name_in = |tokens: &Option<Reloading<Tokens>>| tokens.as_ref()?.current().name_of(token?);
        let refused = |message| status(Code::Unauthenticated, "BAD_CREDENTIALS", message);
        match path.split('/').nth(1).unwrap_or_default() {
            "cellhost.v1.AdminService" if credentials.admin_tokens.is_none() => Err(status(
                Code::FailedPrecondition,
                "NO_ADMIN_TOKEN",
                "this host has no admin service; start it with --admin-token-file",
            )),
            "cellhost.v1.AdminService" => name_in(&credentials.admin_tokens)
                .map(|_| Caller::default())
                .ok_or_else(|| refused("this needs the admin token")),
            // Probes have no credentials, and reflection serves only the published protos.
            "grpc.health.v1.Health"
            | "grpc.reflection.v1.ServerReflection"
            | "grpc.reflection.v1alpha.ServerReflection" => Ok(Caller::default()),
            _ if !credentials.are_required => Ok(Caller::default()),
            // A wrong token is refused even with a good certificate, which may be a proxy's.
            _ if token.is_some() && credentials.tokens.is_some() => name_in(&credentials.tokens)
                .map(|name| credentials.callers.named(&name))
                .ok_or_else(|| refused("this bearer token is not known")),
            _ => certified_as
                .map(|name| credentials.callers.named(name))
                .ok_or_else(|| refused("this needs a bearer token or a client certificate")),
        }
    }
}
