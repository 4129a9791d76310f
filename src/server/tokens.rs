//! Bearer tokens. Only their hashes are kept, and no message quotes a line that may hold one.

use std::{collections::HashSet, path::Path, sync::Arc};

use anyhow::{bail, ensure};
use sha2::{Digest, Sha256};
use subtle::{ConditionallySelectable, ConstantTimeEq};
use tracing::warn;

use crate::{
    admission::{MAX_ID_BYTES, Trust, Validity},
    plumbing::reloading::{self, Reloading},
    plumbing::text_file::{entries, has_bare_carriage_returns, is_sendable, single_token},
};

pub struct Tokens(Vec<(Arc<str>, [u8; 32])>);

impl Tokens {
    /// A file with a caller's name and a token on each line.
    pub fn watch_named(file: &Path) -> anyhow::Result<Reloading<Self>> {
        Reloading::start([file.into()], |[text]| Self::parse_named(&text))
    }

    /// A file that holds one token.
    pub fn watch_single(file: &Path) -> anyhow::Result<Reloading<Self>> {
        Reloading::start([file.into()], |[text]| Ok(Self(vec![("".into(), hash(single_token(&text)?))])))
    }

    fn parse_named(text: &str) -> anyhow::Result<Self> {
        let (mut tokens, mut seen) = (Vec::new(), HashSet::new());
        for (number, line) in entries(text) {
            let words: Vec<_> = line.split_whitespace().take_while(|word| !word.starts_with('#')).collect();
            let [name, token] = words[..] else {
                bail!("line {number}: expected a caller's name, a space and a token")
            };
            ensure!(
                name.len() <= MAX_ID_BYTES && !name.ends_with([':', '=', ',']),
                "line {number}: the name is too long or ends in punctuation"
            );
            ensure!(is_sendable(token), "line {number}: a token must be printable ASCII, without quotes");
            ensure!(seen.insert(token), "line {number}: this token is also on an earlier line");
            tokens.push((name.into(), hash(token)));
        }
        if has_bare_carriage_returns(text) {
            warn!("the token file has carriage returns without line feeds; each is taken as the end of a line");
        }
        if tokens.is_empty() {
            warn!("the token file holds no token, so every bearer token is refused");
        }
        Ok(Self(tokens))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| &**name)
    }

    /// The name of the token's caller, and for how long that holds.
    pub fn identify(tokens: &Reloading<Self>, token: &str) -> Option<(Arc<str>, Validity)> {
        let (reloads, hash) = (reloading::reloads(), hash(token));
        let name = tokens.current().name_of(&hash)?;
        let (tokens, known_as) = (tokens.clone(), name.clone());
        let trust = move || match tokens.current() {
            tokens if tokens.name_of(&hash).is_some_and(|name| name == known_as) => Trust::Holds,
            tokens if tokens.0.iter().any(|(name, _)| *name == known_as) => Trust::Withdrawn,
            _ => Trust::CallerRemoved,
        };
        Some((name, Validity::new(reloads, None, trust)))
    }

    /// Runs in constant time: the time depends neither on the token's position in the file nor on how much of it
    /// matches.
    fn name_of(&self, hash: &[u8; 32]) -> Option<Arc<str>> {
        let mut found = u64::MAX;
        for (index, (_, known)) in (0..).zip(&self.0) {
            found.conditional_assign(&index, known.ct_eq(hash));
        }
        Some(self.0.get(usize::try_from(found).ok()?)?.0.clone())
    }
}

fn hash(token: &str) -> [u8; 32] {
    Sha256::digest(token).into()
}
