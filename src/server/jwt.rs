//! Tokens that the operator's identity provider has signed.

use std::{
    sync::Arc,
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, anyhow, ensure};
use cellhost_frames::MIB;
use jsonwebtoken::{Algorithm, DecodingKey, DecodingKeyKind, Validation, errors::ErrorKind, jwk::Jwk};
use parking_lot::RwLock;
use serde_json::Value;
use tokio::sync::Mutex;
use tracing::warn;

use crate::{
    admission::{MAX_ID_BYTES, Trust, Validity},
    plumbing::{http_client, reloading, text_file},
};

/// Keys are read again after this long, so that a key that was withdrawn stops working.
const KEYS_LIFETIME: Duration = Duration::from_secs(5 * 60);
/// Anyone can send a token with an unknown key, so that causes at most one fetch in this time.
const FETCH_PAUSE: Duration = Duration::from_secs(5);

/// How far the provider's clock may be from the host's.
const CLOCK_SKEW: Duration = Duration::from_secs(30);

/// RFC 7518 asks for at least 2048 bits.
const SHORTEST_RSA_BYTES: usize = 256;

#[derive(Clone)]
pub struct JwtOptions {
    pub issuer: String,
    pub audience: String,
    /// A file or a URL. Without it, the issuer's metadata says where the keys are.
    pub keys: Option<String>,
    pub caller_claim: String,
}

type Keys = Vec<(Jwk, DecodingKey)>;

pub struct Jwts {
    options: JwtOptions,
    keys: RwLock<Arc<Keys>>,
    fetched: Mutex<Option<Instant>>,
}

impl Jwts {
    pub fn new(options: JwtOptions) -> Arc<Self> {
        let jwts = Arc::new(Self { options, keys: RwLock::default(), fetched: Mutex::default() });
        let weak = Arc::downgrade(&jwts);
        tokio::spawn(async move {
            while let Some(jwts) = weak.upgrade() {
                jwts.renew_keys().await;
                drop(jwts);
                tokio::time::sleep(KEYS_LIFETIME).await;
            }
        });
        jwts
    }

    /// Returns the caller's name and for how long that holds, or what is wrong with the token.
    pub async fn identify(self: &Arc<Self>, token: &str) -> Result<(Arc<str>, Validity), &'static str> {
        let reloads = reloading::reloads();
        let header = jsonwebtoken::decode_header(token).map_err(|_| "this bearer token is not known")?;
        let candidates = |keys: &Keys| -> Vec<_> {
            keys.iter().filter(|(jwk, _)| header.kid.is_none() || jwk.common.key_id == header.kid).cloned().collect()
        };
        if candidates(&self.keys.read().clone()).is_empty() {
            self.renew_keys().await;
        }
        let mut rules = Validation::new(header.alg);
        rules.set_issuer(&[&self.options.issuer]);
        rules.set_audience(&[&self.options.audience]);
        rules.set_required_spec_claims(&["exp", "iss", "aud"]);
        (rules.validate_nbf, rules.leeway) = (true, CLOCK_SKEW.as_secs());
        for (jwk, key) in candidates(&self.keys.read().clone()) {
            if !is_meant_for(&jwk, header.alg) {
                continue;
            }
            let claims = match jsonwebtoken::decode::<Value>(token, &key, &rules)
                .map_err(jsonwebtoken::errors::Error::into_kind)
            {
                Ok(data) => data.claims,
                Err(ErrorKind::ExpiredSignature) => return Err("this token has expired"),
                Err(ErrorKind::ImmatureSignature) => return Err("this token is not valid yet"),
                Err(ErrorKind::InvalidIssuer) => return Err("this token is from another issuer"),
                Err(ErrorKind::InvalidAudience) => return Err("this token is for another audience"),
                Err(ErrorKind::MissingRequiredClaim(_)) => return Err("this token lacks exp, iss or aud"),
                Err(_) => continue,
            };
            if !claims["cnf"].is_null() {
                return Err("this token is bound to a key (cnf), and the host cannot check that its sender holds it");
            }
            let name = claims[&self.options.caller_claim]
                .as_str()
                .filter(|name| (1..=MAX_ID_BYTES).contains(&name.len()) && !name.contains(char::is_control));
            let name = name.ok_or("this token lacks the claim that names its caller")?;
            let jwts = self.clone();
            let trust = move || Trust::holds_if(jwts.keys.read().iter().any(|(known, _)| *known == jwk));
            return Ok((name.into(), Validity::new(reloads, expiry_in(&claims), trust)));
        }
        Err("this token is not signed by a key of the identity provider")
    }

    /// If that fails, the keys that are known stay in force.
    async fn renew_keys(&self) {
        let mut fetched = self.fetched.lock().await;
        if fetched.is_none_or(|at| at.elapsed() >= FETCH_PAUSE) {
            *fetched = Some(Instant::now());
            match self.options.fetch_keys().await {
                Ok(keys) => {
                    *self.keys.write() = Arc::new(keys);
                    reloading::count_reload();
                }
                Err(error) => warn!("cannot read the identity provider's keys: {error:#}"),
            }
            *fetched = Some(Instant::now());
        }
    }
}

impl JwtOptions {
    pub async fn fetch_keys(&self) -> anyhow::Result<Keys> {
        let place = match &self.keys {
            Some(place) => place.clone(),
            None => {
                let metadata =
                    read(&format!("{}/.well-known/openid-configuration", self.issuer.trim_end_matches('/'))).await?;
                metadata["jwks_uri"]
                    .as_str()
                    .filter(|url| url.contains("://"))
                    .context("the issuer's metadata has no jwks_uri; give --jwt-keys")?
                    .into()
            }
        };
        let set = read(&place).await?;
        let keys: Keys = set["keys"].as_array().into_iter().flatten().filter_map(signing_key).collect();
        ensure!(!keys.is_empty(), "{place} has no key for signatures: RSA of 2048 bits or more, EC or Ed25519");
        Ok(keys)
    }
}

fn signing_key(listed: &Value) -> Option<(Jwk, DecodingKey)> {
    // A shared secret is no use here: whoever can read the set could sign with it.
    if listed["kty"] == "oct" || listed["use"] == "enc" {
        return None;
    }
    let jwk: Jwk = serde_json::from_value(listed.clone()).ok()?;
    let key = DecodingKey::from_jwk(&jwk).ok()?;
    let is_weak = matches!(key.kind(), DecodingKeyKind::RsaModulusExponent { n, .. } if n.len() < SHORTEST_RSA_BYTES);
    (!is_weak).then_some((jwk, key))
}

/// A key that names an algorithm checks no other.
fn is_meant_for(jwk: &Jwk, algorithm: Algorithm) -> bool {
    jwk.common.key_algorithm.is_none_or(|named| named.to_string().parse().ok() == Some(algorithm))
}

/// A token that was let in only for the skew of the clocks lasts until that has passed.
fn expiry_in(claims: &Value) -> Option<SystemTime> {
    let expiry = UNIX_EPOCH.checked_add(Duration::try_from_secs_f64(claims["exp"].as_f64()?).ok()?)?;
    Some(if expiry > SystemTime::now() { expiry } else { expiry + CLOCK_SKEW })
}

async fn read(place: &str) -> anyhow::Result<Value> {
    let text = if place.contains("://") {
        let url = place.parse().with_context(|| format!("{place} is no URL"))?;
        let client = http_client::builder_for(&url)?.timeout(FETCH_PAUSE).build()?;
        let response =
            client.get(url).send().await.map_err(|error| anyhow!("{place}: {}", http_client::cause(&error)))?;
        ensure!(response.status().is_success(), "{place} answered HTTP {}", response.status());
        String::from_utf8(
            http_client::read_small_body(response, MIB)
                .await
                .ok()
                .with_context(|| format!("{place}: its answer broke off, or is larger than 1 MiB"))?,
        )?
    } else {
        text_file::read(place.as_ref())?
    };
    serde_json::from_str(&text).with_context(|| format!("{place} is not JSON"))
}
