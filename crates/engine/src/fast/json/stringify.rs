//! Writes dense arrays, plain records and primitives as JSON, reading them in place.

use std::slice;

use rquickjs::qjs::{self, JSContext, JSValue};

use super::{MAX_DEPTH, is_plain, plain_prefix};
use crate::fast::{
    buffer::Buffer,
    text::{JS_ViewText, RawText, Text, Unit},
};

/// `JSMembers` in the patches.
#[repr(C)]
struct Members {
    values: *const JSValue,
    count: u32,
    is_array: bool,
}

unsafe extern "C" {
    fn JS_ViewMembers(ctx: *mut JSContext, object: JSValue) -> Members;
    fn JS_ViewKey(ctx: *mut JSContext, record: JSValue, index: u32) -> RawText;
    fn JS_WritesBigInts(ctx: *mut JSContext) -> bool;
}

enum Obstacle {
    /// A character does not fit the units that are being written.
    Wide,
    /// Only the engine's own code can handle the value.
    Unusual,
}

type Written = Result<(), Obstacle>;

/// # Safety
/// `ctx` is a live context, and `value` is one of its values.
pub unsafe fn stringify(ctx: *mut JSContext, value: JSValue, indent: usize) -> Option<JSValue> {
    // SAFETY: as the caller promises.
    unsafe {
        match Writer::<u8>::run(ctx, value, indent) {
            Err(Obstacle::Wide) => Writer::<u16>::run(ctx, value, indent).ok(),
            result => result.ok(),
        }
    }
}

/// Its context is live. No script runs while it exists, so every value that it meets stays alive and unchanged.
struct Writer<U> {
    ctx: *mut JSContext,
    out: Buffer<U>,
    indent: usize,
}

impl<U: Unit> Writer<U> {
    /// # Safety
    /// As for `stringify`.
    unsafe fn run(ctx: *mut JSContext, value: JSValue, indent: usize) -> Result<JSValue, Obstacle> {
        // SAFETY: the buffer does not outlive this call.
        let mut writer = Self { ctx, out: unsafe { Buffer::new(ctx) }, indent };
        writer.value(value, 0)?;
        writer.out.into_string().ok_or(Obstacle::Unusual)
    }

    #[inline]
    fn ascii(&mut self, text: &[u8]) {
        self.out.extend(text, U::from);
    }

    fn value(&mut self, value: JSValue, depth: usize) -> Written {
        // SAFETY: each arm reads the value as the type that its tag names.
        unsafe {
            match qjs::JS_VALUE_GET_NORM_TAG(value) {
                qjs::JS_TAG_STRING => self.quote(JS_ViewText(value).read())?,
                qjs::JS_TAG_INT => self.integer(qjs::JS_VALUE_GET_INT(value)),
                qjs::JS_TAG_BOOL => self.ascii(if qjs::JS_VALUE_GET_BOOL(value) { b"true" } else { b"false" }),
                qjs::JS_TAG_FLOAT64 => self.float(value, qjs::JS_VALUE_GET_FLOAT64(value))?,
                qjs::JS_TAG_BIG_INT | qjs::JS_TAG_SHORT_BIG_INT if JS_WritesBigInts(self.ctx) => {
                    self.converted(value, false)?
                }
                qjs::JS_TAG_NULL => self.ascii(b"null"),
                qjs::JS_TAG_UNDEFINED if depth > 0 => self.ascii(b"null"),
                qjs::JS_TAG_STRING_ROPE => self.converted(value, true)?,
                qjs::JS_TAG_OBJECT if depth < MAX_DEPTH => self.container(value, depth)?,
                _ => return Err(Obstacle::Unusual),
            }
        }
        Ok(())
    }

    fn float(&mut self, value: JSValue, number: f64) -> Written {
        if number.is_nan() || number.abs() >= (1_u64 << f64::MANTISSA_DIGITS) as f64 {
            crate::slips::see_inexact_json(number);
        }
        if number.is_finite() {
            return self.converted(value, false);
        }
        self.ascii(b"null");
        Ok(())
    }

    fn integer(&mut self, number: i32) {
        let (mut digits, mut start, mut rest) = ([b'-'; 11], 11, number.unsigned_abs());
        while rest > 0 || start == digits.len() {
            start -= 1;
            digits[start] = b'0' + (rest % 10) as u8;
            rest /= 10;
        }
        self.ascii(&digits[start - usize::from(number < 0)..]);
    }

    /// Writes a number or a rope, as the flat string that the engine makes of it.
    fn converted(&mut self, value: JSValue, is_quoted: bool) -> Written {
        // SAFETY: converting a primitive runs no script. The result is ours, and is released after its last use.
        unsafe {
            let flat = qjs::JS_ToString(self.ctx, value);
            if qjs::JS_IsException(flat) {
                return Err(Obstacle::Unusual);
            }
            let mut written = Ok(());
            match JS_ViewText(flat).read() {
                Text::Latin1(number) if !is_quoted => self.ascii(number),
                text => written = self.quote(text),
            }
            qjs::JS_FreeValue(self.ctx, flat);
            written
        }
    }

    fn container(&mut self, object: JSValue, depth: usize) -> Written {
        // SAFETY: the value is an object.
        let Members { values, count, is_array } = unsafe { JS_ViewMembers(self.ctx, object) };
        if values.is_null() {
            return Err(Obstacle::Unusual);
        }
        let [opening, closing] = if is_array { *b"[]" } else { *b"{}" };
        let mut is_empty = true;
        self.out.push(opening.into());
        // SAFETY: the engine gave the address and count of the object's values.
        for (index, &value) in (0..).zip(unsafe { slice::from_raw_parts(values, count as usize) }) {
            // SAFETY: this reads only the tag.
            if !is_array && unsafe { qjs::JS_IsUndefined(value) } {
                continue;
            }
            if !std::mem::take(&mut is_empty) {
                self.out.push(b','.into());
            }
            self.new_line(depth + 1);
            if !is_array {
                // SAFETY: the object is a plain record with more than `index` properties.
                self.quote(unsafe { JS_ViewKey(self.ctx, object, index).read() })?;
                self.out.push(b':'.into());
                if self.indent > 0 {
                    self.out.push(b' '.into());
                }
            }
            self.value(value, depth + 1)?;
        }
        if !is_empty {
            self.new_line(depth);
        }
        self.out.push(closing.into());
        Ok(())
    }

    #[inline]
    fn new_line(&mut self, depth: usize) {
        if self.indent > 0 {
            self.out.push(b'\n'.into());
            (0..depth * self.indent).for_each(|_| self.out.push(b' '.into()));
        }
    }

    fn quote(&mut self, text: Text<'_>) -> Written {
        self.out.push(b'"'.into());
        match text {
            Text::Latin1(mut bytes) => loop {
                let (plain, rest) = bytes.split_at(plain_prefix(bytes));
                self.ascii(plain);
                let Some((&special, rest)) = rest.split_first() else { break };
                self.unit(special.into())?;
                bytes = rest;
            },
            Text::Utf16(units) => {
                for decoded in char::decode_utf16(units.iter().copied()) {
                    match decoded {
                        Ok(c) => c.encode_utf16(&mut [0; 2]).iter().try_for_each(|&unit| self.unit(unit))?,
                        Err(lone) => self.hex_escape(lone.unpaired_surrogate()),
                    }
                }
            }
        }
        self.out.push(b'"'.into());
        Ok(())
    }

    #[inline]
    fn unit(&mut self, unit: u16) -> Written {
        if unit >= 0x80 || is_plain(unit) {
            self.out.push(U::new(unit).ok_or(Obstacle::Wide)?);
            return Ok(());
        }
        match unit as u8 {
            b'\n' => self.ascii(b"\\n"),
            b'\r' => self.ascii(b"\\r"),
            b'\t' => self.ascii(b"\\t"),
            0x08 => self.ascii(b"\\b"),
            0x0C => self.ascii(b"\\f"),
            mark @ (b'"' | b'\\') => self.ascii(&[b'\\', mark]),
            _ => self.hex_escape(unit),
        }
        Ok(())
    }

    fn hex_escape(&mut self, unit: u16) {
        self.ascii(b"\\u");
        self.ascii(&[12, 8, 4, 0].map(|shift| b"0123456789abcdef"[usize::from(unit >> shift & 15)]));
    }
}
