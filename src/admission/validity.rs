//! For how long the credential that let a request in still holds.

use std::{
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use super::refusal::Refusal;
use crate::plumbing::reloading;

const EXPIRED: Refusal = Refusal::CredentialLapsed("has expired");
const WITHDRAWN: Refusal = Refusal::CredentialLapsed("has been withdrawn");
/// The wall clock may be set while a timer runs, so a long wait for an expiry looks at it again.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

/// The default one is of a request that needs no credential.
#[derive(Clone, Default)]
pub struct Validity(Option<Arc<Terms>>);

/// What the operator's present files say of a credential.
#[derive(PartialEq, Eq)]
pub enum Trust {
    Holds,
    /// Its caller may have another.
    Withdrawn,
    /// Its caller has none left.
    CallerRemoved,
}

impl Trust {
    pub fn holds_if(is_trusted: bool) -> Self {
        if is_trusted { Self::Holds } else { Self::Withdrawn }
    }
}

struct Terms {
    expires: Option<SystemTime>,
    trust: Box<dyn Fn() -> Trust + Send + Sync>,
    /// How many reloads had happened when the credential was last found to be trusted.
    trusted_after: AtomicU64,
}

impl Validity {
    /// `trust` is asked again whenever tokens, keys or certificates have been reloaded. `reloads` is their count
    /// from before the credential was first checked.
    pub fn new(reloads: u64, expires: Option<SystemTime>, trust: impl Fn() -> Trust + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(Terms { expires, trust: Box::new(trust), trusted_after: reloads.into() })))
    }

    pub fn can_lapse(&self) -> bool {
        self.0.is_some()
    }

    pub fn check(&self) -> Result<(), Refusal> {
        let Some(terms) = &self.0 else { return Ok(()) };
        if terms.expires.is_some_and(|expires| expires <= SystemTime::now()) {
            return Err(EXPIRED);
        }
        if terms.is_withdrawn() { Err(WITHDRAWN) } else { Ok(()) }
    }

    /// Resolves when the operator withdraws the credential.
    pub async fn withdrawal(&self) -> Refusal {
        self.until(Terms::is_withdrawn).await;
        WITHDRAWN
    }

    /// Resolves when the operator removes the credential's caller, and not when the caller just gets a new one.
    pub async fn removal_of_caller(&self) {
        self.until(|terms| (terms.trust)() == Trust::CallerRemoved).await;
    }

    async fn until(&self, holds: impl Fn(&Terms) -> bool) {
        let (Some(terms), mut reloads) = (&self.0, reloading::watch_reloads()) else { return pending().await };
        while !holds(terms) {
            // The sender is never dropped.
            _ = reloads.changed().await;
        }
    }

    /// Resolves when the credential is withdrawn or expires.
    pub async fn lapse(&self) -> Refusal {
        tokio::select! {
            biased;
            () = self.expiry() => EXPIRED,
            withdrawn = self.withdrawal() => withdrawn,
        }
    }

    async fn expiry(&self) {
        let Some(expires) = self.0.as_ref().and_then(|terms| terms.expires) else { return pending().await };
        while let Ok(left) = expires.duration_since(SystemTime::now()) {
            tokio::time::sleep(left.min(LONGEST_SLEEP)).await;
        }
    }
}

impl Terms {
    fn is_withdrawn(&self) -> bool {
        let reloads = reloading::reloads();
        let is_trusted = self.trusted_after.load(Relaxed) == reloads || (self.trust)() == Trust::Holds;
        if is_trusted {
            self.trusted_after.store(reloads, Relaxed);
        }
        !is_trusted
    }
}
