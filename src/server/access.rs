//! Who may call, and how much each may use.

use std::{collections::HashMap, net::SocketAddr, path::PathBuf};

use anyhow::ensure;
use cellhost_frames::{Limit, MIB};
use tracing::warn;

use super::{Address, TlsFiles, credentials::Credentials};
use crate::admission::{Callers, Quotas};

#[derive(Default)]
pub struct Access {
    pub allow_unauthenticated: bool,
    pub tls: Option<TlsFiles>,
    pub token_file: Option<PathBuf>,
    pub jwt: Option<super::JwtOptions>,
    pub admin_token_file: Option<PathBuf>,
    pub code_mode_address: Option<SocketAddr>,
    pub code_mode_tls: Option<TlsFiles>,
    pub quotas: Quotas,
    pub quotas_by_caller: HashMap<String, Quotas>,
}

impl Access {
    pub fn has_credentials(&self) -> bool {
        self.token_file.is_some() || self.jwt.is_some() || self.takes_certificates()
    }

    pub(super) fn takes_certificates(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.client_ca.is_some())
    }

    /// Checks the settings without starting a server. Fails if a server would not start with them. Otherwise returns
    /// the problems that would keep callers from reaching it.
    pub fn inspect(&self, address: &Address) -> anyhow::Result<Vec<String>> {
        let no_token = self.load(address)?.admits_nobody(self).then(|| "the token file holds no token".into());
        let problems = [&self.tls, &self.code_mode_tls].into_iter().flatten().map(TlsFiles::inspect);
        Ok(problems.collect::<anyhow::Result<Vec<_>>>()?.concat().into_iter().chain(no_token).collect())
    }

    pub fn warn_of_odd_quotas(&self, host_bytes: usize) {
        for bytes in self.quotas_by_caller.values().chain([&self.quotas]).filter_map(|quotas| quotas.memory_bytes) {
            let quota = Limit::CallerMemory(bytes);
            if bytes < MIB {
                warn!("{quota} is too small for a cell; a size without a unit is in bytes");
            } else if bytes > host_bytes {
                warn!("{quota} has no effect: it is above {}", Limit::HostMemory(host_bytes));
            }
        }
    }

    pub(super) fn load(&self, address: &Address) -> anyhow::Result<Credentials> {
        if let Address::Tcp(address) = address {
            self.check_guarded(*address)?;
        }
        if let Some(address) = self.code_mode_address {
            self.check_exposure(address, false, "Codex cannot send credentials, so ")?;
        }
        Credentials::load(self, Callers::new(self.quotas, self.quotas_by_caller.clone()))
    }

    pub fn check_guarded(&self, address: SocketAddr) -> anyhow::Result<()> {
        self.check_exposure(address, self.has_credentials(), "give --token-file or --tls-client-ca, or ")
    }

    fn check_exposure(&self, address: SocketAddr, is_guarded: bool, remedy: &str) -> anyhow::Result<()> {
        ensure!(
            is_guarded || self.allow_unauthenticated || address.ip().to_canonical().is_loopback(),
            "{address} is not a loopback address, and whoever reaches it could run code here; \
             {remedy}pass --allow-unauthenticated if the network keeps strangers out"
        );
        Ok(())
    }
}
