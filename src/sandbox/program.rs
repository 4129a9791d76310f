//! This program's own file, as the kernel has mapped it.

use std::{fs::File, io, ptr, slice, thread};

use rustix::{
    mm::{MapFlags, ProtFlags, mmap, munmap},
    param::page_size,
};
use tracing::debug;

use crate::limits::MIB;

/// The build aligns the program's segments to this.
const HUGE_PAGE_BYTES: usize = 2 * MIB;
/// Not every C library names it.
const MADV_COLLAPSE: i32 = 25;

fn headers() -> &'static [libc::Elf64_Phdr] {
    // SAFETY: the kernel tells where it mapped the headers, which stay there and have this type on 64 bits.
    unsafe {
        let count = if cfg!(target_pointer_width = "64") { libc::getauxval(libc::AT_PHNUM) as usize } else { 0 };
        slice::from_raw_parts(ptr::with_exposed_provenance(libc::getauxval(libc::AT_PHDR) as usize), count)
    }
}

/// The tables of pointers that the loader has written and then made read-only.
pub fn relocated_pages() -> Option<&'static [u8]> {
    let find = |kind| headers().iter().find(|header| header.p_type == kind);
    let (relro, base) = (find(libc::PT_GNU_RELRO)?, headers().as_ptr().addr() - find(libc::PT_PHDR)?.p_vaddr as usize);
    // The loader protects from the page of the first byte, up to the last boundary.
    let [start, end] =
        [0, relro.p_memsz].map(|at| base + (relro.p_vaddr + at) as usize).map(|at| at - at % page_size());
    // SAFETY: the headers say that these pages are mapped, and nothing writes to them any more.
    Some(unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(start), end - start) })
}

/// Asks the kernel, in the background, to cache the program in huge pages.
///
/// Each fork maps the code that it runs anew, and needs far fewer faults for that. The cache is the machine's, so
/// only the first start does any work. Where the kernel or the file system cannot, nothing changes.
pub fn cache_in_huge_pages() {
    let collapsing = || collapse().unwrap_or_else(|error| debug!("the program stays in small pages: {error}"));
    _ = thread::Builder::new().name("cellhost-cache".into()).spawn(collapsing);
}

fn collapse() -> io::Result<()> {
    let file = File::open("/proc/self/exe")?;
    let loaded = headers().iter().map(|header| (header.p_offset + header.p_filesz) as usize).max().unwrap_or(0);
    let bytes = loaded.next_multiple_of(HUGE_PAGE_BYTES).min(file.metadata()?.len() as usize);
    // SAFETY: a new mapping overlaps nothing, is never read, and is removed again. The advice changes no contents.
    unsafe {
        let mapped = mmap(ptr::null_mut(), bytes, ProtFlags::READ | ProtFlags::EXEC, MapFlags::PRIVATE, &file, 0)?;
        let advised =
            if libc::madvise(mapped, bytes, MADV_COLLAPSE) == 0 { Ok(()) } else { Err(io::Error::last_os_error()) };
        munmap(mapped, bytes)?;
        advised
    }
}
