//! A copy of the arena as the zygote left it. Forks share it, since nothing ever writes to it.

use std::{io, slice, sync::OnceLock};

use rustix::mm::{Advice, madvise};

use super::{ARENA_BYTES, HEAP, PAGE_BYTES};

const LINE_BYTES: usize = u64::BITS as usize;
const LARGEST_PAGE_BYTES: usize = 64 << 10;
/// A cell that has changed more than this would save little by dozing, and take long over it.
const LARGEST_DIFFERENCE: usize = 256 << 10;

/// Makes a read-only copy that lasts for ever, and that a fork does not have to copy.
pub type Seal = fn(&[u8]) -> io::Result<&'static [u8]>;

static IMAGE: OnceLock<&[u8]> = OnceLock::new();

fn image() -> &'static [u8] {
    IMAGE.get().copied().unwrap_or_default()
}

/// The pages of the arena that have been in use.
///
/// # Safety
/// The engine is not running, and does not run while the slice is in use.
unsafe fn used_pages<'a>() -> &'a mut [u8] {
    // SAFETY: the arena is mapped and initialised for `ARENA_BYTES`, and the caller promises that it is not in use.
    HEAP.with(|heap| unsafe {
        slice::from_raw_parts_mut(heap.arena.get(), heap.extent.get().next_multiple_of(PAGE_BYTES).min(ARENA_BYTES))
    })
}

/// # Safety
/// The engine is not running.
pub unsafe fn take(seal: Seal) -> io::Result<()> {
    // SAFETY: as the caller promises.
    let image = seal(unsafe { used_pages() })?;
    HEAP.with(|heap| heap.extent.set(IMAGE.get_or_init(|| image).len()));
    Ok(())
}

/// False once a block has spilled out of the arena.
pub fn can_restore() -> bool {
    !HEAP.with(|heap| heap.spilled.get())
}

/// # Safety
/// The engine is not running, and nothing refers to a value that was made after the image was taken.
pub unsafe fn restore() {
    // SAFETY: as the caller promises.
    for (page, original) in unsafe { used_pages() }.chunks_mut(PAGE_BYTES).zip(image().chunks(PAGE_BYTES)) {
        // A page that is left alone stays shared with the zygote.
        if page != original {
            page.copy_from_slice(original);
        }
    }
    HEAP.with(|heap| heap.extent.set(image().len()));
}

/// Gives the arena's pages back to the kernel for the duration of `wait`.
///
/// Reference counts make even a small script touch most pages, but it changes few bytes in them.
/// Keeping only those halves what a parked cell costs.
///
/// # Safety
/// The engine is not running, and `wait` touches none of its values.
pub unsafe fn doze<T>(wait: impl FnOnce() -> T) -> T {
    // SAFETY: as the caller promises.
    let pages = unsafe { used_pages() };
    let Some(difference) = Difference::from_image(pages) else { return wait() };
    // SAFETY: these are whole pages of our own private mapping, which read as zeroes afterwards.
    let released = unsafe { madvise(pages.as_mut_ptr().cast(), pages.len(), Advice::LinuxDontNeed) };
    unmap_program_pages();
    let woken = wait();
    if released.is_ok() {
        pages[..image().len()].copy_from_slice(image());
        difference.apply(pages);
    }
    woken
}

/// The program's code is shared, but the page tables that map it are each process's own. Linux 6.14 and later free
/// them when they become empty.
fn unmap_program_pages() {
    unsafe extern "C" {
        /// The linker puts these at the start of the program and at the end of its code.
        static __executable_start: u8;
        static etext: u8;
    }
    let (start, end) = (&raw const __executable_start, &raw const etext);
    let bytes = (end.addr() - start.addr()) / LARGEST_PAGE_BYTES * LARGEST_PAGE_BYTES;
    // SAFETY: nothing in this range is writable, so the kernel maps the same bytes from the file when they are next
    // used. A failure only leaves the pages mapped.
    _ = unsafe { madvise(start.cast_mut().cast(), bytes, Advice::LinuxDontNeed) };
}

/// The bytes that differ from the image, or from zero beyond it.
struct Difference {
    /// Each line that differs, with a bit for each of its bytes that does.
    lines: Vec<u16>,
    masks: Vec<u64>,
    bytes: Vec<u8>,
}

impl Difference {
    fn from_image(pages: &[u8]) -> Option<Self> {
        let originals = image().chunks(LINE_BYTES).chain(std::iter::repeat(&[0; LINE_BYTES][..]));
        let changed = || {
            (0..=u16::MAX)
                .zip(pages.chunks(LINE_BYTES).zip(originals.clone()))
                .filter(|(_, (line, original))| line != original)
        };
        let mask = |line: &[u8], original: &[u8]| {
            (0..).zip(line.iter().zip(original)).fold(0, |mask, (bit, (a, b))| mask | u64::from(a != b) << bit)
        };
        // Counted first, since a vector that grows would leave its smaller selves behind as touched memory.
        let count = changed().count();
        if count * LINE_BYTES > 2 * LARGEST_DIFFERENCE {
            return None;
        }
        let (mut lines, mut masks) = (Vec::with_capacity(count), Vec::with_capacity(count));
        for (index, (line, original)) in changed() {
            lines.push(index);
            masks.push(mask(line, original));
        }
        let mut bytes = Vec::with_capacity(masks.iter().map(|mask: &u64| mask.count_ones() as usize).sum());
        bytes.extend(positions(&lines, &masks).map(|position| pages[position]));
        (bytes.len() <= LARGEST_DIFFERENCE).then_some(Self { lines, masks, bytes })
    }

    fn apply(&self, pages: &mut [u8]) {
        positions(&self.lines, &self.masks).zip(&self.bytes).for_each(|(position, &byte)| pages[position] = byte);
    }
}

fn positions(lines: &[u16], masks: &[u64]) -> impl Iterator<Item = usize> {
    lines.iter().zip(masks).flat_map(|(&line, &mask)| {
        let remaining =
            std::iter::successors(Some(mask), |mask| Some(mask & mask.wrapping_sub(1))).take_while(|&mask| mask != 0);
        remaining.map(move |mask| usize::from(line) * LINE_BYTES + mask.trailing_zeros() as usize)
    })
}

const _: () = assert!(ARENA_BYTES / LINE_BYTES <= 1 << u16::BITS, "a line's number fits 16 bits");
