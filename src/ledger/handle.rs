//! The handle of a pause. It names one pause of one run of one caller in one ledger, and cannot be guessed or changed.
//! `docs/ledger.md` describes the format.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use ring::hmac;
use subtle::ConstantTimeEq;
use uuid::Uuid;

use super::{Ledger, Result, migrations::Identity};
use crate::admission::Refusal;

const PREFIX: &str = "pause1.";
const LEDGER_ID_BYTES: usize = 6;
const BODY_BYTES: usize = LEDGER_ID_BYTES + 16 + 3 * size_of::<u32>();
const TAG_BYTES: usize = 14;
const ELSEWHERE: Refusal =
    Refusal::UnknownPause("it is in another ledger than this host's; all hosts that resume it need the same --ledger");

#[derive(Clone, Copy, Debug)]
pub struct Handle {
    pub run: Uuid,
    pub position: Position,
}

/// How far a run had come at a pause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    /// Its steps in the ledger.
    pub steps: i64,
    /// The entries in two lists of its journal.
    pub calls: usize,
    pub releases: usize,
}

impl Handle {
    /// Whether the bytes are meant to be a handle, and not a continuation of an earlier release.
    pub fn is_in(bytes: &[u8]) -> bool {
        bytes.trim_ascii_start().starts_with(PREFIX.as_bytes())
    }
}

impl Ledger {
    pub async fn write_handle(&self, caller: &str, Handle { run, position }: Handle) -> Result<String> {
        let identity = self.database.identity().await?;
        let mut bytes = [&identity.id[..], run.as_bytes()].concat();
        for count in [position.steps as u32, position.calls as u32, position.releases as u32] {
            bytes.extend(count.to_be_bytes());
        }
        bytes.extend(&tag(identity, &bytes, caller).as_ref()[..TAG_BYTES]);
        Ok(format!("{PREFIX}{}", URL_SAFE_NO_PAD.encode(bytes)))
    }

    pub async fn read_handle(&self, caller: &str, text: &[u8]) -> Result<Handle> {
        let damaged = || Refusal::BadContinuation("is damaged; pass it on as it came".into());
        let encoded = text.trim_ascii().strip_prefix(PREFIX.as_bytes()).ok_or_else(damaged)?;
        let mut bytes = [0; BODY_BYTES + TAG_BYTES];
        if URL_SAFE_NO_PAD.decode_slice(encoded, &mut bytes) != Ok(bytes.len()) {
            return Err(damaged());
        }
        if !self.exists() {
            return Err(ELSEWHERE);
        }
        let identity = self.database.identity().await?;
        let (body, given_tag) = bytes.split_at(BODY_BYTES);
        let (run, counts) =
            body.strip_prefix(&identity.id[..]).ok_or(ELSEWHERE)?.split_first_chunk().ok_or(ELSEWHERE)?;
        if !bool::from(tag(identity, body, caller).as_ref()[..TAG_BYTES].ct_eq(given_tag)) {
            return Err(Refusal::UnknownPause("its handle was made for another caller, or has been changed"));
        }
        let ([steps, calls, releases], _) = counts.as_chunks() else { return Err(damaged()) };
        let [steps, calls, releases] = [steps, calls, releases].map(|count| u32::from_be_bytes(*count));
        let position = Position { steps: steps.into(), calls: calls as usize, releases: releases as usize };
        Ok(Handle { run: Uuid::from_bytes(*run), position })
    }
}

fn tag(identity: &Identity, body: &[u8], caller: &str) -> hmac::Tag {
    hmac::sign(&identity.key, &[body, caller.as_bytes()].concat())
}
