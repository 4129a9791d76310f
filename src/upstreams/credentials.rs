//! The credentials that a request brings, and the headers and query parameters that name them.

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

    /// Adds each value that it uses to `used`.
    fn fill_in<'a>(&'a self, template: &str, used: &mut Vec<&'a String>) -> Result<String, String> {
        let mut pieces = template.split(PLACEHOLDER);
        let mut text = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            let (name, after) = piece.split_once('}').unwrap_or((piece, ""));
            let value = self.0.get(&name.to_lowercase()).ok_or(name)?;
            text.extend([value, after]);
            used.push(value);
        }
        Ok(text)
    }

    pub fn digest(&self) -> [u8; 32] {
        digest(self.0.iter().flat_map(|(name, value)| [name, value]))
    }
}

/// No name or value holds a line break, so one can stand between them.
fn digest<'a>(texts: impl Iterator<Item = &'a String>) -> [u8; 32] {
    texts.fold(Sha256::new(), |hash, text| hash.chain_update(text).chain_update("\n")).finalize().into()
}

/// What a server's entry adds to each request. A value may hold `${credential:NAME}`.
#[derive(Default)]
pub struct Templates {
    pub headers: Vec<(HeaderName, String)>,
    /// The parameters of the entry's URL that name a credential.
    pub query: Vec<(String, String)>,
    /// The other parameters, which stay in the URL.
    pub fixed_query: Vec<(String, String)>,
}

/// [`Templates`] with a request's credentials in them.
#[derive(Clone, Default)]
pub struct Filled {
    pub headers: HeaderMap,
    pub query: Vec<(String, String)>,
    pub secrets: Secrets,
    /// Tells apart the values that were filled in. `None` if there were none.
    pub identity: Option<[u8; 32]>,
}

impl Filled {
    pub fn is_empty(&self) -> bool {
        self.headers.is_empty() && self.query.is_empty()
    }
}

impl Templates {
    /// Fails with the name of a credential that is missing.
    pub fn fill(&self, credentials: &Credentials) -> Result<Filled, String> {
        let mut filled = Filled::default();
        let mut used = Vec::new();
        for (name, template) in &self.headers {
            let text = credentials.fill_in(template, &mut used)?;
            if ["authorization", "key", "token", "secret", "cookie"].iter().any(|word| name.as_str().contains(word)) {
                filled.secrets.extend(own_key_in(&text));
            }
            // The template and the credentials have both been checked.
            if let Ok(mut value) = HeaderValue::from_str(&text) {
                value.set_sensitive(true);
                filled.headers.insert(name.clone(), value);
            }
        }
        for (name, template) in &self.query {
            filled.query.push((name.clone(), credentials.fill_in(template, &mut used)?));
        }
        let keys = self.fixed_query.iter().filter(|(name, _)| is_name_of_key(name));
        filled.secrets.extend(keys.filter_map(|(_, value)| own_key_in(value)));
        filled.secrets.extend(used.iter().map(|value| value.as_str()));
        filled.identity = (!used.is_empty()).then(|| digest(used.into_iter()));
        Ok(filled)
    }
}

/// The operator's own key in a value such as `Bearer KEY`.
fn own_key_in(value: &str) -> Option<&str> {
    value.rsplit(' ').next().filter(|secret| secret.len() >= 8)
}

/// A parameter such as `projectKey` holds no secret.
fn is_name_of_key(parameter: &str) -> bool {
    let name = parameter.to_lowercase().replace(['_', '-'], "");
    let endings = ["apikey", "accesskey", "subscriptionkey", "token", "secret", "password"];
    name == "key" || endings.iter().any(|ending| name.ends_with(ending))
}
