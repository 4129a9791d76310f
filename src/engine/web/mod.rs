//! The native half of the web and Node globals. The modules in `js/web` are loaded on first use, and call it.

mod encoding;
mod urls;

use rquickjs::{Ctx, Exception, Object, Promise, Result, TypedArray, Value, convert::List, promise::PromiseState, qjs};
use sha2::Digest;

pub use self::encoding::Decoders;
use super::{define, modules::owned, world};

type Bytes<'js> = TypedArray<'js, u8>;

pub fn install(host: &Object<'_>) -> Result<()> {
    host.set("print", host.ctx().globals().get::<_, Value<'_>>("text")?)?;
    define(host, "peek", peek)?;
    define(host, "digest", digest)?;
    define(host, "randomBytes", random_bytes)?;
    encoding::install(host)?;
    urls::install(host)
}

/// `read` must not run any JavaScript.
fn with_bytes<R>(array: &Bytes<'_>, read: impl FnOnce(&[u8]) -> R) -> R {
    // SAFETY: only a script could change or detach the buffer, and none runs while the slice is in use.
    read(unsafe { array.as_bytes() }.unwrap_or_default())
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

fn random_bytes(ctx: Ctx<'_>, count: usize) -> Result<Bytes<'_>> {
    const MOST: usize = 65_536;
    if count > MOST {
        return Err(Exception::throw_range(&ctx, "too many random bytes"));
    }
    let mut bytes = vec![0; count];
    world::fill_random(&mut bytes);
    Bytes::new_copy(ctx, bytes)
}
