//! A script's `Uint8Array`.

use rquickjs::TypedArray;

pub type Bytes<'js> = TypedArray<'js, u8>;

/// `read` must not run any JavaScript.
pub fn with_bytes<R>(array: &Bytes<'_>, read: impl FnOnce(&[u8]) -> R) -> R {
    // SAFETY: only a script could change or detach the buffer, and none runs while the slice is in use.
    read(unsafe { array.as_bytes() }.unwrap_or_default())
}
