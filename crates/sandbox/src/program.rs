//! This program's own file, as the kernel has mapped it.

use std::{ptr, slice};

use rustix::param::page_size;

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
