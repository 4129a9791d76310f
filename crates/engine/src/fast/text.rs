//! The engine's strings, read in place.

use std::{ffi::c_void, slice};

use rquickjs::qjs;

/// `JSText` in the patches.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct RawText {
    pub units: *const c_void,
    len: u32,
    pub is_wide: bool,
}

unsafe extern "C" {
    pub fn JS_ViewText(flat: qjs::JSValue) -> RawText;
}

#[derive(Clone, Copy)]
pub enum Text<'a> {
    Latin1(&'a [u8]),
    Utf16(&'a [u16]),
}

impl RawText {
    /// # Safety
    /// The string lives, unchanged, for `'a`.
    pub unsafe fn read<'a>(self) -> Text<'a> {
        // SAFETY: the engine gave the address and length of a string's units, and the caller promises their life.
        unsafe {
            if self.is_wide {
                Text::Utf16(slice::from_raw_parts(self.units.cast(), self.len as usize))
            } else {
                Text::Latin1(slice::from_raw_parts(self.units.cast(), self.len as usize))
            }
        }
    }
}

/// What a string is made of: Latin-1 or UTF-16.
pub trait Unit: Copy + From<u8> + Into<u16> + PartialEq {
    const IS_WIDE: bool;

    /// `None` if the unit does not fit.
    fn new(unit: u16) -> Option<Self>;

    fn find(units: &[Self], wanted: u8) -> Option<usize>;

    /// The units, if they are bytes.
    fn as_latin1(units: &[Self]) -> Option<&[u8]>;
}

impl Unit for u8 {
    const IS_WIDE: bool = false;

    fn new(unit: u16) -> Option<Self> {
        unit.try_into().ok()
    }

    fn find(units: &[Self], wanted: u8) -> Option<usize> {
        memchr::memchr(wanted, units)
    }

    fn as_latin1(units: &[Self]) -> Option<&[u8]> {
        Some(units)
    }
}

impl Unit for u16 {
    const IS_WIDE: bool = true;

    fn new(unit: u16) -> Option<Self> {
        Some(unit)
    }

    fn find(units: &[Self], wanted: u8) -> Option<usize> {
        // SAFETY: these are the same initialised bytes, with a weaker alignment.
        let bytes = unsafe { slice::from_raw_parts(units.as_ptr().cast(), size_of_val(units)) };
        memchr::memchr_iter(wanted, bytes).map(|at| at / 2).find(|&at| units[at] == u16::from(wanted))
    }

    fn as_latin1(_: &[Self]) -> Option<&[u8]> {
        None
    }
}
