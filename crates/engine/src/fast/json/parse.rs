//! Builds the engine's values from JSON text. Each array and object is allocated once, at its final size.

use rquickjs::qjs::{self, JSAtom, JSContext, JSValue};

use super::{MAX_DEPTH, plain_prefix};
use crate::fast::{buffer::Buffer, text::Unit};

const KNOWN_KEYS: usize = 128;
/// A shorter text has too few keys to pay for the table of known ones.
const KNOWN_KEYS_FROM_BYTES: usize = 512;
/// The members of larger containers go into the container in batches, so that they are not held twice.
const BATCH: usize = 1024;

unsafe extern "C" {
    fn JS_NewLatin1(ctx: *mut JSContext, bytes: *const u8, len: u32) -> JSValue;
    fn JS_NewRecord(ctx: *mut JSContext, count: u32, keys: *const JSAtom, values: *const JSValue) -> JSValue;
    fn JS_ReadJSONNumber(ctx: *mut JSContext, text: *const u8, len: usize) -> JSValue;
}

/// `None` for anything but valid JSON in valid UTF-8.
///
/// # Safety
/// `ctx` is a live context.
pub unsafe fn parse(ctx: *mut JSContext, json: &[u8]) -> Option<JSValue> {
    // SAFETY: the parser does not outlive this call.
    let (values, keys, mut known) = unsafe { (Buffer::new(ctx), Buffer::new(ctx), Buffer::new(ctx)) };
    if json.len() >= KNOWN_KEYS_FROM_BYTES {
        known.extend(&[(); KNOWN_KEYS], |()| None);
    }
    let mut parser = Parser { ctx, rest: json, values, keys, known };
    parser.value(0)?;
    parser.skip_space();
    if parser.rest.is_empty() { parser.values.pop() } else { None }
}

/// Its context is live, and it owns a reference to every value and atom in its buffers.
struct Parser<'a> {
    ctx: *mut JSContext,
    rest: &'a [u8],
    /// The members of the containers that are open.
    values: Buffer<JSValue>,
    keys: Buffer<JSAtom>,
    known: Buffer<Option<(&'a [u8], JSAtom)>>,
}

impl<'a> Parser<'a> {
    #[inline]
    fn skip_space(&mut self) {
        while let [b' ' | b'\n' | b'\r' | b'\t', rest @ ..] = self.rest {
            self.rest = rest;
        }
    }

    #[inline]
    fn next_token(&mut self) -> Option<u8> {
        self.skip_space();
        self.rest.split_off_first().copied()
    }

    #[inline]
    fn takes(&mut self, token: u8) -> bool {
        self.skip_space();
        self.rest.strip_prefix(&[token]).inspect(|rest| self.rest = rest).is_some()
    }

    /// Pushes the next value.
    fn value(&mut self, depth: usize) -> Option<()> {
        self.skip_space();
        let (value, rest) = match self.rest {
            [b'"', rest @ ..] => self.string(rest)?,
            [b'[' | b'{', ..] if depth == MAX_DEPTH => return None,
            [opening @ (b'[' | b'{'), rest @ ..] => {
                self.rest = rest;
                return self.container(*opening == b'{', depth + 1);
            }
            [b't', b'r', b'u', b'e', rest @ ..] => (qjs::JS_TRUE, rest),
            [b'f', b'a', b'l', b's', b'e', rest @ ..] => (qjs::JS_FALSE, rest),
            [b'n', b'u', b'l', b'l', rest @ ..] => (qjs::JS_NULL, rest),
            text => number(self.ctx, text)?,
        };
        self.rest = rest;
        self.values.push(succeeded(value)?);
        Some(())
    }

    fn container(&mut self, is_object: bool, depth: usize) -> Option<()> {
        let closing = if is_object { b'}' } else { b']' };
        let (mut count, mut stored) = (0, 0);
        let mut is_open = !self.takes(closing);
        loop {
            while is_open && count < BATCH {
                if is_object {
                    self.key()?;
                }
                self.value(depth)?;
                count += 1;
                is_open = self.next_token().filter(|&token| token == b',' || token == closing)? == b',';
            }
            if stored == 0 {
                self.create(is_object, count)?;
            } else {
                self.append(is_object, count, stored)?;
            }
            if !is_open {
                return Some(());
            }
            stored += std::mem::take(&mut count);
        }
    }

    /// Replaces the last `count` members with a container that holds them.
    fn create(&mut self, is_object: bool, count: usize) -> Option<()> {
        let first = self.values.len() - count;
        let values = self.values[first..].as_ptr();
        // SAFETY: both functions take over the `count` values, which the parser then forgets.
        let container = unsafe {
            if is_object {
                JS_NewRecord(self.ctx, count as u32, self.keys[self.keys.len() - count..].as_ptr(), values)
            } else {
                qjs::JS_NewArrayFrom(self.ctx, count as _, values)
            }
        };
        self.values.truncate(first);
        self.drop_keys(if is_object { count } else { 0 });
        self.values.push(succeeded(container)?);
        Some(())
    }

    /// Moves the last `count` members into the container before them, which has `stored` members.
    fn append(&mut self, is_object: bool, count: usize, stored: usize) -> Option<()> {
        let (first, flags) = (self.values.len() - count, qjs::JS_PROP_C_W_E as _);
        let (container, mut has_failed) = (self.values[first - 1], false);
        for (index, &value) in self.values[first..].iter().enumerate() {
            // SAFETY: both functions take over the value, which the parser then forgets.
            has_failed |= unsafe {
                if is_object {
                    let key = self.keys[self.keys.len() - count + index];
                    qjs::JS_DefinePropertyValue(self.ctx, container, key, value, flags) < 0
                } else {
                    qjs::JS_DefinePropertyValueUint32(self.ctx, container, (stored + index) as u32, value, flags) < 0
                }
            };
        }
        self.values.truncate(first);
        self.drop_keys(if is_object { count } else { 0 });
        (!has_failed).then_some(())
    }

    fn drop_keys(&mut self, count: usize) {
        let first = self.keys.len() - count;
        // SAFETY: the parser owns these references, and forgets them.
        self.keys[first..].iter().for_each(|&key| unsafe { qjs::JS_FreeAtom(self.ctx, key) });
        self.keys.truncate(first);
    }

    /// Pushes the next key, and passes its colon.
    fn key(&mut self) -> Option<()> {
        self.takes(b'"').then_some(())?;
        let (name, after) = self.rest.split_at(plain_prefix(self.rest));
        let slot = match (name, after) {
            (&[first, .., last], [b'"', ..]) => {
                let middle = name[name.len() / 2];
                let hash = u32::from_le_bytes([first, middle, last, name.len() as u8]).wrapping_mul(0x9e37_79b1);
                Some((hash >> 16) as usize % KNOWN_KEYS).filter(|_| !self.known.is_empty())
            }
            _ => None,
        };
        if let Some((_, atom)) = slot.and_then(|slot| self.known[slot]).filter(|&(known, _)| known == name) {
            self.rest = &after[1..];
            // SAFETY: the parser holds a reference to the atom.
            self.keys.push(unsafe { qjs::JS_DupAtom(self.ctx, atom) });
        } else {
            let (text, rest) = self.string(self.rest)?;
            // SAFETY: the string is ours, and is released once its atom exists. The table gets a reference of its own.
            unsafe {
                let atom = qjs::JS_ValueToAtom(self.ctx, succeeded(text)?);
                qjs::JS_FreeValue(self.ctx, text);
                self.keys.push(Some(atom).filter(|&atom| atom != qjs::JS_ATOM_NULL)?);
                let evicted = slot.and_then(|slot| self.known[slot].replace((name, qjs::JS_DupAtom(self.ctx, atom))));
                evicted.inspect(|&(_, atom)| qjs::JS_FreeAtom(self.ctx, atom));
            }
            self.rest = rest;
        }
        self.takes(b':').then_some(())
    }

    /// `text` follows the opening quote. Returns the string, and what follows its closing quote.
    #[inline]
    fn string(&self, text: &'a [u8]) -> Option<(JSValue, &'a [u8])> {
        match text.split_at(plain_prefix(text)) {
            // SAFETY: the bytes are ASCII, and few enough for a string.
            (plain, [b'"', rest @ ..]) if plain.len() < 1 << 30 => unsafe {
                Some((JS_NewLatin1(self.ctx, plain.as_ptr(), plain.len() as u32), rest))
            },
            _ => self.escaped_string(text),
        }
    }

    fn escaped_string(&self, text: &'a [u8]) -> Option<(JSValue, &'a [u8])> {
        let mut end = 0;
        loop {
            end += memchr::memchr2(b'"', b'\\', text.get(end..)?)?;
            if text[end] == b'"' {
                break;
            }
            end += 2;
        }
        let content = &text[..end];
        // In UTF-8, a character beyond Latin-1 begins with 0xC4 or more. Otherwise only an escape can be one.
        let may_be_narrow = content.iter().fold(0, |largest, &byte| largest.max(byte)) < 0xC4;
        let narrow = may_be_narrow.then(|| self.decode::<u8>(content)).flatten();
        Some((narrow.or_else(|| self.decode::<u16>(content))?, &text[end + 1..]))
    }

    /// `None` also if a character does not fit `U`.
    fn decode<U: Unit>(&self, mut content: &[u8]) -> Option<JSValue> {
        // SAFETY: the buffer does not outlive this call.
        let mut units = unsafe { Buffer::<U>::new(self.ctx) };
        // Each byte that does not continue a character gives at most one unit, or two if it begins four bytes.
        let most = content.chunks(100).map(|chunk| {
            usize::from(chunk.iter().map(|&byte| u8::from(byte & 0xC0 != 0x80) + u8::from(byte >= 0xF0)).sum::<u8>())
        });
        units.reserve(most.sum::<usize>() + 1);
        loop {
            let (plain, rest) = content.split_at(plain_prefix(content));
            units.extend(plain, U::from);
            content = match rest {
                [] => return units.into_string(),
                [b'\\', b'u', rest @ ..] => {
                    let (digits, rest) = rest.split_first_chunk::<4>()?;
                    let unit =
                        digits.iter().try_fold(0, |unit, &digit| Some(unit * 16 + char::from(digit).to_digit(16)?));
                    units.push(U::new(unit? as u16)?);
                    rest
                }
                [b'\\', escape, rest @ ..] => {
                    units.push(U::from(unescape(*escape)?));
                    rest
                }
                _ => {
                    let (foreign, rest) = rest.split_at(rest.iter().take_while(|byte| !byte.is_ascii()).count());
                    for unit in str::from_utf8(foreign).ok().filter(|text| !text.is_empty())?.encode_utf16() {
                        units.push(U::new(unit)?);
                    }
                    rest
                }
            };
        }
    }
}

impl Drop for Parser<'_> {
    fn drop(&mut self) {
        self.drop_keys(self.keys.len());
        // SAFETY: the parser owns these references.
        unsafe {
            self.values.iter().for_each(|&value| qjs::JS_FreeValue(self.ctx, value));
            self.known.iter().flatten().for_each(|&(_, atom)| qjs::JS_FreeAtom(self.ctx, atom));
        }
    }
}

fn succeeded(value: JSValue) -> Option<JSValue> {
    // SAFETY: this reads only the tag.
    (!unsafe { qjs::JS_IsException(value) }).then_some(value)
}

fn unescape(escape: u8) -> Option<u8> {
    match escape {
        b'"' | b'\\' | b'/' => Some(escape),
        b'n' => Some(b'\n'),
        b'r' => Some(b'\r'),
        b't' => Some(b'\t'),
        b'b' => Some(0x08),
        b'f' => Some(0x0C),
        _ => None,
    }
}

/// Returns the number at the start, and what follows it.
fn number(ctx: *mut JSContext, text: &[u8]) -> Option<(JSValue, &[u8])> {
    fn digits(text: &[u8]) -> Option<(&[u8], &[u8])> {
        Some(text.split_at(text.iter().take_while(|byte| byte.is_ascii_digit()).count()))
            .filter(|(digits, _)| !digits.is_empty())
    }
    let (whole, mut rest) = digits(text.strip_prefix(b"-").unwrap_or(text))?;
    if whole.len() > 1 && whole[0] == b'0' {
        return None;
    }
    if whole.len() < 10 && !matches!(rest, [b'.' | b'e' | b'E', ..]) && !text.starts_with(b"-0") {
        let magnitude = whole.iter().fold(0, |sum, digit| sum * 10 + i32::from(digit - b'0'));
        return Some((qjs::JS_MKVAL(qjs::JS_TAG_INT, if text[0] == b'-' { -magnitude } else { magnitude }), rest));
    }
    if let [b'.', fraction @ ..] = rest {
        rest = digits(fraction)?.1;
    }
    if let [b'e' | b'E', b'+' | b'-', exponent @ ..] | [b'e' | b'E', exponent @ ..] = rest {
        rest = digits(exponent)?.1;
    }
    let written = &text[..text.len() - rest.len()];
    if whole.len() > f64::DIGITS as usize {
        // SAFETY: the parser's context is live, and the bytes are a valid number.
        return Some((unsafe { JS_ReadJSONNumber(ctx, written.as_ptr(), written.len()) }, rest));
    }
    let number = str::from_utf8(written).ok()?.parse().ok()?;
    Some((qjs::JSValue { u: qjs::JSValueUnion { float64: number }, tag: qjs::JS_TAG_FLOAT64.into() }, rest))
}
