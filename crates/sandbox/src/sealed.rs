//! Moves memory that never changes into file-backed mappings, to make `fork` cheaper.
//!
//! A fork copies a page table entry for each anonymous page, and its exit drops them again. Pages of a file cost
//! nothing until they are read.

use std::{
    fs::File,
    io::{self, Write},
    ptr, slice,
};

use rustix::{
    fs::{MemfdFlags, memfd_create},
    mm::{MapFlags, ProtFlags, mmap},
};

use crate::program;

/// A read-only copy that lasts for ever.
pub fn copy(bytes: &[u8]) -> io::Result<&'static [u8]> {
    // SAFETY: a new mapping overlaps nothing.
    unsafe { map_copy(bytes, ptr::null_mut(), MapFlags::empty()) }
}

/// Replaces the program's relocated tables, in place, with a file-backed copy. They are most of what a fork would copy.
/// Returns their size.
pub fn relocated_tables() -> io::Result<usize> {
    let Some(tables) = program::relocated_pages().filter(|tables| !tables.is_empty()) else { return Ok(0) };
    // SAFETY: the pages are read-only, and one system call replaces them with the same bytes.
    Ok(unsafe { map_copy(tables, tables.as_ptr().cast_mut(), MapFlags::FIXED) }?.len())
}

/// The mapping is private and the file is closed, so no process can change what another reads.
///
/// # Safety
///
/// The caller must ensure that it is safe to replace any memory that the new mapping covers.
unsafe fn map_copy(bytes: &[u8], address: *mut u8, flags: MapFlags) -> io::Result<&'static [u8]> {
    let mut file = File::from(memfd_create(c"cellhost", MemfdFlags::CLOEXEC)?);
    file.write_all(bytes)?;
    // SAFETY: as the caller promises. The file has that many bytes, and the mapping is never removed.
    unsafe {
        let mapped = mmap(address.cast(), bytes.len(), ProtFlags::READ, flags | MapFlags::PRIVATE, &file, 0)?;
        Ok(slice::from_raw_parts(mapped.cast(), bytes.len()))
    }
}
