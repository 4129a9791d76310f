//! Opens a sealed continuation, which is encrypted and bound to its caller and an expiry.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, ensure};
use cellhost_frames::since_1970;
use ring::{
    aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce},
    hkdf::{HKDF_SHA256, Salt},
};
use sha2::{Digest, Sha256};

use crate::{
    admission::{Caller, Refusal},
    plumbing::{heavy, reloading::Reloading, text_file},
};

const MAGIC: [u8; 3] = *b"CHS";
const VERSION: u8 = 1;
const KEY_ID_BYTES: usize = 4;
const SALT_BYTES: usize = 16;
const HEADER_BYTES: usize = MAGIC.len() + 1 + KEY_ID_BYTES + size_of::<u64>() + SALT_BYTES;
const FORGED: Refusal = Refusal::BadSeal("was changed, or was sealed for another caller");

#[derive(Default)]
pub struct SealOptions {
    pub key_file: Option<PathBuf>,
    pub is_required: bool,
}

pub struct Seals {
    keys: Option<Reloading<Vec<Key>>>,
    is_required: bool,
}

struct Key([u8; 32]);

impl Key {
    fn has_id(&self, id: &[u8]) -> bool {
        self.id() == id
    }

    fn id(&self) -> Vec<u8> {
        Sha256::new_with_prefix("cellhost key id").chain_update(self.0).finalize()[..KEY_ID_BYTES].into()
    }

    /// Each continuation has a key of its own, so the nonce can be fixed.
    fn cipher(&self, salt: &[u8]) -> Result<(LessSafeKey, Nonce), Refusal> {
        let secret = Salt::new(HKDF_SHA256, salt).extract(&self.0);
        let key = secret.expand(&[b"cellhost continuation"], &CHACHA20_POLY1305).map_err(|_| FORGED)?;
        Ok((LessSafeKey::new(key.into()), Nonce::assume_unique_for_key([0; 12])))
    }
}

fn parse_keys([text]: [String; 1]) -> anyhow::Result<Vec<Key>> {
    let keys = text_file::entries(&text).map(|(number, line)| {
        let key = hex::FromHex::from_hex(line).ok().map(Key);
        key.with_context(|| format!("line {number}: expected 64 hex digits, as `openssl rand -hex 32` prints them"))
    });
    let keys: Vec<_> = keys.collect::<Result<_, _>>()?;
    ensure!(!keys.is_empty(), "it holds no key");
    Ok(keys)
}

impl Seals {
    pub fn load(SealOptions { key_file, is_required }: SealOptions) -> anyhow::Result<Self> {
        ensure!(key_file.is_some() || !is_required, "--require-sealed needs --continuation-key-file");
        Ok(Self { keys: key_file.map(|file| Reloading::start([file], parse_keys)).transpose()?, is_required })
    }

    /// Returns the continuation, and whether it was sealed.
    pub(super) fn open(&self, caller: &Caller, mut sealed: Vec<u8>) -> Result<(Vec<u8>, bool), Refusal> {
        let Some(rest) = sealed.strip_prefix(&MAGIC) else {
            let refusal = Refusal::BadSeal("is not sealed, and this host takes only sealed continuations");
            return if self.is_required { Err(refusal) } else { Ok((sealed, false)) };
        };
        let [VERSION, rest @ ..] = rest else { return Err(Refusal::BadSeal("has a seal of a later release")) };
        let (key_id, rest) = rest.split_at_checked(KEY_ID_BYTES).ok_or(FORGED)?;
        let (&expiry, rest) = rest.split_first_chunk().ok_or(FORGED)?;
        let keys = self.keys.as_ref().map(Reloading::current).unwrap_or_default();
        let key = keys.iter().find(|key| key.has_id(key_id));
        let key = key.ok_or(Refusal::BadSeal("was sealed with a key that this host does not have"))?;
        let (cipher, nonce) = key.cipher(rest.get(..SALT_BYTES).ok_or(FORGED)?)?;
        let bound = bound_to(&sealed[..HEADER_BYTES], caller);
        let opened = heavy::run(sealed.len(), || {
            cipher.open_within(nonce, bound, &mut sealed, HEADER_BYTES..).map(|body| body.len())
        });
        sealed.truncate(opened.map_err(|_| FORGED)?);
        if since_1970() > Duration::from_millis(u64::from_be_bytes(expiry)) {
            Err(Refusal::Expired)
        } else {
            Ok((sealed, true))
        }
    }
}

fn bound_to(header: &[u8], caller: &Caller) -> Aad<Vec<u8>> {
    Aad::from([header, caller.name().as_bytes()].concat())
}
