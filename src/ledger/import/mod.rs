//! Unwraps what earlier releases gave their callers to keep: continuations, their seals, and the packages' tokens.
//! `docs/ledger.md` describes the formats. Their bytes are as untrusted as any request's.

mod seal;

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD_INDIFFERENT};
use cellhost_frames::{Content, Detail, Limit};
use serde::Deserialize;
use sha2::{Digest, Sha256};
use uuid::Uuid;

pub use self::seal::{SealOptions, Seals};
use crate::admission::{CONTINUATION_BYTES, Caller, Refusal};

const MAGIC: [u8; 3] = *b"CHC";
const LATEST_VERSION: u8 = 3;
const CHECK_BYTES: usize = 8;
const TOKEN_PREFIX: &[u8] = b"cellhost1.";

pub struct OldPause {
    pub version: u8,
    /// The run's records, as one DEFLATE stream.
    pub packed: Vec<u8>,
    /// Nobody has changed it, so its approvals were really given.
    pub is_sealed: bool,
    /// Only a token has these: the output so far, and the calls that a package held for an approval.
    pub output: Vec<Content>,
    pub asked: Vec<Uuid>,
}

#[derive(Default, Deserialize)]
struct TokenNotes {
    asked: Vec<String>,
    text: Option<String>,
    media: Vec<TokenMedia>,
}

#[derive(Deserialize)]
struct TokenMedia {
    kind: String,
    url: String,
}

pub fn unwrap(bytes: Vec<u8>, caller: &Caller, seals: &Seals) -> Result<OldPause, Refusal> {
    let (notes, continuation) = match bytes.trim_ascii().strip_prefix(TOKEN_PREFIX) {
        Some(token) => read_token(token).ok_or_else(|| bad("is a package's token that has been cut short"))?,
        None => (TokenNotes::default(), bytes),
    };
    let (continuation, is_sealed) = seals.open(caller, continuation)?;
    if continuation.len() > CONTINUATION_BYTES {
        return Err(Refusal::TooLarge { field: "continuation".into(), limit: Limit::Continuation(CONTINUATION_BYTES) });
    }
    let Some(&[version, ref rest @ ..]) = continuation.strip_prefix(&MAGIC) else {
        return Err(bad("is not one that cellhost made; pass the bytes on as they came"));
    };
    if !(1..=LATEST_VERSION).contains(&version) {
        return Err(bad(&format!(
            "has format version {version}, and this host reads only versions up to {LATEST_VERSION}"
        )));
    }
    let intact = rest.split_at_checked(CHECK_BYTES).filter(|(check, packed)| Sha256::digest(packed).starts_with(check));
    let (_, packed) = intact.ok_or_else(|| bad("is damaged: its checksum does not match"))?;

    let media = notes.media.into_iter().map(|TokenMedia { kind, url }| match &*kind {
        "audio" => Content::Audio { url },
        _ => Content::Image { url, detail: Detail::High },
    });
    let output = notes.text.map(Content::Text).into_iter().chain(media).collect();
    let asked = notes.asked.iter().filter_map(|id| id.parse().ok()).collect();
    Ok(OldPause { version, packed: packed.into(), is_sealed, output, asked })
}

fn read_token(token: &[u8]) -> Option<(TokenNotes, Vec<u8>)> {
    let (notes, continuation) = str::from_utf8(token).ok()?.split_once('.')?;
    let [notes, continuation] = [notes, continuation].map(|part| URL_SAFE_NO_PAD_INDIFFERENT.decode(part).ok());
    Some((serde_json::from_slice(&notes?).ok()?, continuation?))
}

fn bad(problem: &str) -> Refusal {
    Refusal::BadContinuation(problem.into())
}
