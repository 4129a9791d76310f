//! Moves memory that never changes out of the way of `fork`.
//!
//! A fork copies an entry for each anonymous page, and its exit drops them again. Pages of a file cost
//! nothing until they are read.

use std::{fs::File, io, io::Write, ptr, slice};

use rustix::{
    fs::{MemfdFlags, memfd_create},
    mm::{MapFlags, ProtFlags, mmap},
    param::page_size,
};

/// A read-only copy that lasts for ever.
pub fn copy(bytes: &[u8]) -> io::Result<&'static [u8]> {
    // SAFETY: a new mapping overlaps nothing.
    unsafe { map_copy(bytes, ptr::null_mut(), MapFlags::empty()) }
}

/// Does so in place for the program's tables of pointers, which the loader has written and then made
/// read-only. They are most of what a fork would copy. Returns their size.
pub fn relocated_tables() -> io::Result<usize> {
    let Some(tables) = relro_pages().filter(|tables| !tables.is_empty()) else { return Ok(0) };
    // SAFETY: the pages are read-only, and one system call replaces them with the same bytes.
    Ok(unsafe { map_copy(tables, tables.as_ptr().cast_mut(), MapFlags::FIXED) }?.len())
}

/// The mapping is private and the file is closed, so no process can change what another reads.
///
/// # Safety
/// Whatever the mapping replaces may be replaced.
unsafe fn map_copy(bytes: &[u8], address: *mut u8, flags: MapFlags) -> io::Result<&'static [u8]> {
    let mut file = File::from(memfd_create(c"cellhost", MemfdFlags::CLOEXEC)?);
    file.write_all(bytes)?;
    // SAFETY: as the caller promises. The file has that many bytes, and the mapping is never removed.
    unsafe {
        let mapped = mmap(address.cast(), bytes.len(), ProtFlags::READ, flags | MapFlags::PRIVATE, &file, 0)?;
        Ok(slice::from_raw_parts(mapped.cast(), bytes.len()))
    }
}

fn relro_pages() -> Option<&'static [u8]> {
    cfg!(target_pointer_width = "64").then_some(())?;
    // SAFETY: the kernel tells where it mapped the program's headers, and they tell what else is mapped.
    unsafe {
        let (address, count) = (libc::getauxval(libc::AT_PHDR) as usize, libc::getauxval(libc::AT_PHNUM) as usize);
        let headers = slice::from_raw_parts(ptr::with_exposed_provenance::<libc::Elf64_Phdr>(address), count);
        let find = |kind| headers.iter().find(|header| header.p_type == kind);
        let relro = find(libc::PT_GNU_RELRO)?;
        let start = address - find(libc::PT_PHDR)?.p_vaddr as usize + relro.p_vaddr as usize;
        // The loader protects from the page of the first byte, up to the last boundary.
        let [start, end] = [start, start + relro.p_memsz as usize].map(|at| at - at % page_size());
        Some(slice::from_raw_parts(ptr::with_exposed_provenance(start), end - start))
    }
}
