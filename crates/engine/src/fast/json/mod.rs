//! `JSON.parse` and `JSON.stringify` for plain data. Neither runs any script, so either can give up at any point.

mod parse;
mod stringify;

use std::slice;

use rquickjs::{Ctx, qjs};

/// Deeper values are left to the engine, which watches the stack and detects cycles.
const MAX_DEPTH: usize = 64;

/// `JSJSONPaths` in the patches.
#[repr(C)]
struct Paths {
    parse: unsafe extern "C" fn(*mut qjs::JSContext, *const u8, usize) -> qjs::JSValue,
    stringify: unsafe extern "C" fn(*mut qjs::JSContext, qjs::JSValue, u32) -> qjs::JSValue,
}

unsafe extern "C" {
    fn JS_SetJSONPaths(runtime: *mut qjs::JSRuntime, paths: &'static Paths);
}

pub fn install(ctx: &Ctx<'_>) {
    // SAFETY: `ctx` is a live context.
    unsafe { JS_SetJSONPaths(qjs::JS_GetRuntime(ctx.as_raw().as_ptr()), &Paths { parse, stringify }) }
}

unsafe extern "C" fn parse(ctx: *mut qjs::JSContext, json: *const u8, len: usize) -> qjs::JSValue {
    // SAFETY: the engine passes a live context and `len` bytes that last for the call.
    unsafe { parse::parse(ctx, slice::from_raw_parts(json, len)) }.unwrap_or(qjs::JS_UNINITIALIZED)
}

unsafe extern "C" fn stringify(ctx: *mut qjs::JSContext, value: qjs::JSValue, indent: u32) -> qjs::JSValue {
    // SAFETY: the engine passes a live context and one of its values.
    unsafe { stringify::stringify(ctx, value, indent as usize) }.unwrap_or(qjs::JS_UNINITIALIZED)
}

/// How many bytes at the start are ASCII that a JSON string holds as it is.
#[inline]
fn plain_prefix(bytes: &[u8]) -> usize {
    const ONES: u64 = u64::MAX / 255;
    let (words, rest) = bytes.as_chunks::<8>();
    for (index, word) in words.iter().enumerate() {
        let word = u64::from_le_bytes(*word);
        let [quotes, backslashes] = [b'"', b'\\'].map(|byte| (word ^ (ONES * u64::from(byte))).wrapping_sub(ONES));
        // Each subtraction sets the top bit of the first byte that it is meant to find, and of no ASCII byte before it.
        let special = (word | word.wrapping_sub(ONES * 0x20) | quotes | backslashes) & (ONES << 7);
        if special != 0 {
            return 8 * index + special.trailing_zeros() as usize / 8;
        }
    }
    8 * words.len() + rest.iter().take_while(|&&byte| is_plain(byte.into())).count()
}

fn is_plain(unit: u16) -> bool {
    (0x20..0x80).contains(&unit) && unit != u16::from(b'"') && unit != u16::from(b'\\')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_plain_prefix_ends_at_the_first_special_byte() {
        for byte in 0..=u8::MAX {
            for at in 0..19 {
                let mut bytes = *b" !#[]~\x7f !#[]~\x7f !#[]";
                bytes[at] = byte;
                assert_eq!(plain_prefix(&bytes), if is_plain(byte.into()) { 19 } else { at }, "{byte} at {at}");
            }
        }
    }
}
