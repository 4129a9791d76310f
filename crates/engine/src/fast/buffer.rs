//! A vector in the engine's heap, so that it counts toward the cell's memory limit.

use std::{
    ffi::c_void,
    ops::{Deref, DerefMut},
    ptr::NonNull,
    slice,
};

use cellhost_frames::Fault;
use rquickjs::qjs;

use super::text::Unit;

unsafe extern "C" {
    safe static JS_TEXT_HEADER_SIZE: usize;
    fn JS_AdoptText(ctx: *mut qjs::JSContext, block: *mut c_void, len: u32, is_wide: bool) -> qjs::JSValue;
}

/// Its block begins with room for a string's header, so that a buffer of units can become a string without a copy.
pub struct Buffer<T> {
    ctx: *mut qjs::JSContext,
    items: NonNull<T>,
    len: usize,
    capacity: usize,
}

impl<T: Copy> Buffer<T> {
    /// # Safety
    /// The context outlives the buffer.
    pub unsafe fn new(ctx: *mut qjs::JSContext) -> Self {
        const { assert!(align_of::<T>() <= 8, "the engine aligns its blocks to 8 bytes") };
        Self { ctx, items: NonNull::dangling(), len: 0, capacity: 0 }
    }

    #[inline]
    pub fn reserve(&mut self, more: usize) {
        if self.capacity - self.len < more {
            self.grow(more);
        }
    }

    #[cold]
    fn grow(&mut self, more: usize) {
        let capacity = (self.len + more).max(self.capacity + self.capacity / 2).max(96 / size_of::<T>());
        // SAFETY: the block is null or came from this allocator, and the header's size is a multiple of 8.
        unsafe {
            let bytes = JS_TEXT_HEADER_SIZE + capacity * size_of::<T>();
            let block = NonNull::new(qjs::js_realloc(self.ctx, self.block(), bytes as _));
            let block = block.unwrap_or_else(|| crate::channel::finish(Err(Fault::HeapFull)));
            self.items = block.byte_add(JS_TEXT_HEADER_SIZE).cast();
        }
        self.capacity = capacity;
    }

    #[inline]
    pub fn push(&mut self, item: T) {
        self.reserve(1);
        // SAFETY: the room was just reserved.
        unsafe { self.items.add(self.len).write(item) };
        self.len += 1;
    }

    #[inline]
    pub fn extend<S: Copy>(&mut self, source: &[S], convert: impl Fn(S) -> T) {
        self.reserve(source.len());
        // SAFETY: the room was just reserved, and nothing else refers to it.
        let room = unsafe { slice::from_raw_parts_mut(self.items.add(self.len).cast().as_ptr(), source.len()) };
        for (slot, &item) in room.iter_mut().zip(source) {
            *slot = std::mem::MaybeUninit::new(convert(item));
        }
        self.len += source.len();
    }

    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        let last = *self.last()?;
        self.len -= 1;
        Some(last)
    }

    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }
}

impl<U: Unit> Buffer<U> {
    /// `None` if it is empty, or too long for a string.
    pub fn into_string(self) -> Option<qjs::JSValue> {
        let len = u32::try_from(self.len).ok().filter(|len| (1..1 << 30).contains(len))?;
        let buffer = std::mem::ManuallyDrop::new(self);
        // SAFETY: the block holds `len` units after the header, and the string now owns it.
        Some(unsafe { JS_AdoptText(buffer.ctx, buffer.block(), len, U::IS_WIDE) })
    }
}

impl<T> Buffer<T> {
    fn block(&self) -> *mut c_void {
        match self.capacity {
            0 => std::ptr::null_mut(),
            _ => self.items.as_ptr().wrapping_byte_sub(JS_TEXT_HEADER_SIZE).cast(),
        }
    }
}

impl<T> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the first `len` items have been written.
        unsafe { slice::from_raw_parts(self.items.as_ptr(), self.len) }
    }
}

impl<T> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`.
        unsafe { slice::from_raw_parts_mut(self.items.as_ptr(), self.len) }
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        if self.capacity > 0 {
            // SAFETY: the block came from this allocator, and the context is still live.
            unsafe { qjs::js_free(self.ctx, self.block()) };
        }
    }
}
