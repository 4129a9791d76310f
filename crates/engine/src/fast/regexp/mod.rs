//! A backtracking matcher for QuickJS's regular expressions.
//!
//! It starts from the engine's bytecode, so syntax, flags and case folding stay the engine's own. It gains by testing
//! characters with tables, by taking a repeated class in one loop, and by not trying what the next character rules out.

mod bytecode;
mod compile;
mod matcher;
mod program;

use std::{
    ffi::{c_int, c_void},
    ptr, slice,
};

use rquickjs::{Ctx, qjs};

use self::{
    bytecode::Bytecode,
    matcher::{Matcher, UNSET},
    program::Program,
};
use super::{
    buffer::Buffer,
    text::{RawText, Text},
};

/// `JSRegExpPaths` in the patches.
#[repr(C)]
struct Paths {
    compile: unsafe extern "C" fn(*mut qjs::JSContext, RawText) -> *mut c_void,
    run: unsafe extern "C" fn(*mut qjs::JSContext, *const c_void, RawText, RawText, u32, *mut *const c_void) -> c_int,
}

unsafe extern "C" {
    fn JS_SetRegExpPaths(ctx: *mut qjs::JSContext, paths: &'static Paths);
}

pub fn install(ctx: &Ctx<'_>) {
    // SAFETY: `ctx` is a live context, in which no script has run.
    unsafe { JS_SetRegExpPaths(ctx.as_raw().as_ptr(), &Paths { compile, run }) }
}

unsafe extern "C" fn compile(ctx: *mut qjs::JSContext, bytecode: RawText) -> *mut c_void {
    // SAFETY: the engine passes a live context, and bytecode that lasts for the call.
    unsafe {
        let Text::Latin1(bytes) = bytecode.read() else { return ptr::null_mut() };
        compile::compile(Bytecode(bytes)).map_or(ptr::null_mut(), |draft| draft.program().store(ctx))
    }
}

unsafe extern "C" fn run(
    ctx: *mut qjs::JSContext,
    program: *const c_void,
    bytecode: RawText,
    subject: RawText,
    start: u32,
    captures: *mut *const c_void,
) -> c_int {
    // SAFETY: the engine passes a program that `compile` made of this bytecode, and room for all of its captures. No
    // script runs meanwhile, so everything lasts for the call.
    unsafe {
        let Text::Latin1(bytes) = bytecode.read() else { return 0 };
        let (program, bytecode, start) = (Program::load(program), Bytecode(bytes), start as usize);
        let (trail, slots) = (Buffer::new(ctx), &mut [UNSET; bytecode::MAX_SLOTS]);
        let is_found = match subject.read() {
            Text::Latin1(text) => Matcher::<_, false> { program, bytecode, text, trail, slots }.search(start),
            Text::Utf16(text) if bytecode.is_unicode() => {
                Matcher::<_, true> { program, bytecode, text, trail, slots }.search(start)
            }
            Text::Utf16(text) => Matcher::<_, false> { program, bytecode, text, trail, slots }.search(start),
        };
        if is_found {
            let address = |slot: u32| subject.units.wrapping_byte_add((slot as usize) << u8::from(subject.is_wide));
            for (capture, &slot) in
                slice::from_raw_parts_mut(captures, bytecode.capture_slots()).iter_mut().zip(&*slots)
            {
                *capture = if slot == UNSET { ptr::null() } else { address(slot) };
            }
        }
        is_found.into()
    }
}
