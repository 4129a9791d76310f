//! The credentials that a request brings, and the headers that name them.

use std::{collections::BTreeMap, sync::Arc};

use cellhost_frames::Limit;
use hyper::{
    HeaderMap,
    header::{HeaderName, HeaderValue},
};
use sha2::{Digest, Sha256};

use super::secrets::Secrets;
use crate::admission::{Refusal, check_id};

pub const PLACEHOLDER: &str = "${credential:";
const MOST_CREDENTIALS: usize = 64;
const CREDENTIAL_BYTES: usize = 16 << 10;

/// Values by name. Names are in lower case, because HTTP headers carry them. It has no `Debug`, so that no log gets it.
#[derive(Clone, Default)]
pub struct Credentials(Arc<BTreeMap<String, String>>);

impl Credentials {
    /// An empty value counts as missing.
    pub fn new(given: impl IntoIterator<Item = (String, String)>) -> Result<Self, Refusal> {
        let mut all = BTreeMap::new();
        for (name, value) in given {
            check_id("credentials", &name)?;
            // A value that was read from a file often ends in a line break.
            let (field, value) = (format!("credentials[{name:?}]"), value.trim());
            if all.len() >= MOST_CREDENTIALS {
                return Err(Refusal::TooLarge {
                    field: "credentials".into(),
                    limit: Limit::Credentials(MOST_CREDENTIALS),
                });
            } else if value.len() > CREDENTIAL_BYTES {
                return Err(Refusal::TooLarge { field, limit: Limit::Credential(CREDENTIAL_BYTES) });
            } else if HeaderValue::from_str(value).is_err() {
                return Err(Refusal::invalid(field, "must be one line of text"));
            } else if !value.is_empty() && all.insert(name.to_lowercase(), value.into()).is_some() {
                return Err(Refusal::invalid(field, "is given twice"));
            }
        }
        Ok(Self(Arc::new(all)))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn digest(&self) -> [u8; 32] {
        digest(self.0.iter().flat_map(|(name, value)| [name, value]))
    }
}

/// No name or value holds a line break, so one can stand between them.
fn digest<'a>(texts: impl Iterator<Item = &'a String>) -> [u8; 32] {
    texts.fold(Sha256::new(), |hash, text| hash.chain_update(text).chain_update("\n")).finalize().into()
}

/// The headers of a server's entry. Their values may hold `${credential:NAME}`.
#[derive(Default)]
pub struct Headers(pub Vec<(HeaderName, String)>);

#[derive(Clone, Default)]
pub struct FilledHeaders {
    pub map: HeaderMap,
    pub secrets: Secrets,
    /// Tells apart the values that were filled in. `None` if there were none.
    pub identity: Option<[u8; 32]>,
}

impl Headers {
    /// Fails with the name of a credential that is missing.
    pub fn fill(&self, credentials: &Credentials) -> Result<FilledHeaders, String> {
        let (mut filled, mut used) = (FilledHeaders::default(), Vec::new());
        for (header, template) in &self.0 {
            let mut pieces = template.split(PLACEHOLDER);
            let mut text = pieces.next().unwrap_or_default().to_owned();
            for piece in pieces {
                let (name, after) = piece.split_once('}').unwrap_or((piece, ""));
                let value = credentials.0.get(&name.to_lowercase()).ok_or(name)?;
                text.extend([value, after]);
                used.push(value);
            }
            if ["authorization", "key", "token", "secret", "cookie"].iter().any(|word| header.as_str().contains(word)) {
                filled.secrets.extend(text.rsplit(' ').next().filter(|secret| secret.len() >= 8));
            }
            // The template and the credentials have both been checked.
            filled.map.extend(
                HeaderValue::from_str(&text).map(|mut value| (value.set_sensitive(true), (header.clone(), value)).1),
            );
        }
        filled.secrets.extend(used.iter().map(|value| value.as_str()));
        filled.identity = (!used.is_empty()).then(|| digest(used.into_iter()));
        Ok(filled)
    }
}
