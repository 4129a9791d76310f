//! The native half of the web and Node globals. The modules in `js/web` are loaded on first use, and call it.

mod bytes;
mod encoding;
mod urls;

use hmac::{Hmac, KeyInit, Mac};
use rquickjs::{Ctx, Exception, Object, Promise, Result, Value, convert::List, promise::PromiseState, qjs};
use sha2::Digest;

pub use self::bytes::{Bytes, with_bytes};
use crate::{define::define, values::owned, world};

pub fn install(host: &Object<'_>) -> Result<()> {
    host.set("print", host.ctx().globals().get::<_, Value<'_>>("text")?)?;
    define(host, "peek", peek)?;
    define(host, "digest", digest)?;
    define(host, "hmac", hmac)?;
    define(host, "randomBytes", random_bytes)?;
    encoding::install(host)?;
    urls::install(host)
}

/// A promise's state, and its value or reason.
fn peek<'js>(ctx: Ctx<'js>, promise: Promise<'js>) -> Result<List<(&'static str, Value<'js>)>> {
    let state = match promise.state() {
        PromiseState::Pending => "pending",
        PromiseState::Resolved => "fulfilled",
        PromiseState::Rejected => "rejected",
    };
    // SAFETY: the value is a promise of this context, and the reference that is returned is ours.
    let result = unsafe { owned(&ctx, qjs::JS_PromiseResult(ctx.as_raw().as_ptr(), promise.as_raw())) };
    Ok(List((state, result?)))
}

fn digest<'js>(ctx: Ctx<'js>, algorithm: String, data: Bytes<'js>) -> Result<Option<Bytes<'js>>> {
    let hash = with_bytes(&data, |data| match &*algorithm {
        "SHA-1" => Some(sha1::Sha1::digest(data).to_vec()),
        "SHA-256" => Some(sha2::Sha256::digest(data).to_vec()),
        "SHA-384" => Some(sha2::Sha384::digest(data).to_vec()),
        "SHA-512" => Some(sha2::Sha512::digest(data).to_vec()),
        _ => None,
    });
    hash.map(|hash| Bytes::new_copy(ctx, hash)).transpose()
}

fn hmac<'js>(ctx: Ctx<'js>, algorithm: String, key: Bytes<'js>, data: Bytes<'js>) -> Result<Option<Bytes<'js>>> {
    fn sign<M: Mac + KeyInit>(key: &[u8], data: &[u8]) -> Option<Vec<u8>> {
        Some(M::new_from_slice(key).ok()?.chain_update(data).finalize().into_bytes().to_vec())
    }

    let sign = match &*algorithm {
        "SHA-1" => sign::<Hmac<sha1::Sha1>>,
        "SHA-256" => sign::<Hmac<sha2::Sha256>>,
        "SHA-384" => sign::<Hmac<sha2::Sha384>>,
        "SHA-512" => sign::<Hmac<sha2::Sha512>>,
        _ => return Ok(None),
    };
    let signature = with_bytes(&key, |key| with_bytes(&data, |data| sign(key, data)));
    signature.map(|signature| Bytes::new_copy(ctx, signature)).transpose()
}

fn random_bytes(ctx: Ctx<'_>, count: usize) -> Result<Bytes<'_>> {
    const MOST: usize = 65_536;
    if count > MOST {
        return Err(Exception::throw_range(&ctx, "too many random bytes"));
    }
    let mut bytes = vec![0; count];
    world::fill_random(&mut bytes);
    Bytes::new_copy(ctx, bytes)
}
