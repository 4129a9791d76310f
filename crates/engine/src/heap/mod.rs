//! The engine's memory: its limit, its collection schedule, and the image that makes a used process new.
//!
//! Blocks come from one arena, which also holds its own bookkeeping, so that copying the arena's
//! first pages back restores the whole engine. What does not fit there spills to `malloc`, and
//! a process that has spilled is not reused.

pub mod image;

use std::{
    cell::Cell,
    io,
    ptr::{self, null_mut},
};

use cellhost_frames::{Fault, MIB};
use dlmalloc::Dlmalloc;
use rquickjs::{Ctx, qjs};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

const ARENA_BYTES: usize = 4 * MIB;
const PAGE_BYTES: usize = 4096;
/// Each block starts with its size. QuickJS needs no more alignment than that leaves.
const HEADER_BYTES: usize = size_of::<usize>();
/// How far past a block the arena's bookkeeping may write.
const TRAILER_BYTES: usize = 64;
/// Reference counts free most garbage at once; only cycles wait for a collection.
const FIRST_COLLECTION_BYTES: usize = 32 * MIB;

struct Heap {
    arena: Cell<*mut u8>,
    /// How much of the arena has ever been in use.
    extent: Cell<usize>,
    spilled: Cell<bool>,
    /// The cell's blocks, less those of the image that it has freed.
    live_bytes: Cell<isize>,
    limit: Cell<usize>,
    runtime: Cell<*mut qjs::JSRuntime>,
    /// The threshold that was last set here. Any other was set by a collection.
    threshold: Cell<usize>,
}

thread_local! {
    static HEAP: Heap = const {
        Heap {
            arena: Cell::new(null_mut()),
            extent: Cell::new(0),
            spilled: Cell::new(false),
            live_bytes: Cell::new(0),
            limit: Cell::new(usize::MAX),
            runtime: Cell::new(null_mut()),
            threshold: Cell::new(0),
        }
    };
}

/// Gives dlmalloc the rest of the arena, once.
struct Region(Cell<(usize, usize)>);

// SAFETY: the region is mapped for the life of the process, is handed out once, and is never taken back.
unsafe impl dlmalloc::Allocator for Region {
    fn alloc(&self, wanted: usize) -> (*mut u8, usize, u32) {
        let (address, size) = if wanted <= self.0.get().1 { self.0.take() } else { (0, 0) };
        (ptr::with_exposed_provenance_mut(address), size, 0)
    }

    fn remap(&self, _: *mut u8, _: usize, _: usize, _: bool) -> *mut u8 {
        null_mut()
    }

    fn free_part(&self, _: *mut u8, _: usize, _: usize) -> bool {
        false
    }

    fn free(&self, _: *mut u8, _: usize) -> bool {
        false
    }

    fn can_release_part(&self, _: u32) -> bool {
        false
    }

    fn allocates_zeros(&self) -> bool {
        false
    }

    fn page_size(&self) -> usize {
        PAGE_BYTES
    }
}

impl Heap {
    fn bookkeeping(&self) -> *mut Dlmalloc<Region> {
        self.arena.get().cast()
    }

    fn in_arena(&self, block: *mut u8) -> bool {
        block.addr().wrapping_sub(self.arena.get().addr()) < ARENA_BYTES
    }

    /// Ends the cell if it may not grow by `bytes`. The engine's own failure would be catchable.
    fn charge(&self, bytes: usize) {
        let live = self.live_bytes.get().saturating_add_unsigned(bytes);
        if live.max(0).unsigned_abs() > self.limit.get() {
            self.exhausted();
        }
        self.live_bytes.set(live);
        self.follow_collections();
    }

    fn exhausted(&self) -> ! {
        crate::channel::finish(Err(Fault::HeapFull))
    }

    /// QuickJS does not collect before it fails, so the next collection must come before the limit.
    fn follow_collections(&self) {
        if self.runtime.get().is_null() {
            return;
        }
        // SAFETY: the runtime lives as long as the process, and this only reads one of its fields.
        let threshold = unsafe { qjs::JS_GetGCThreshold(self.runtime.get()) } as usize;
        if threshold != self.threshold.get() {
            self.schedule_collection(threshold / 3 * 2);
        }
    }

    fn schedule_collection(&self, survivors: usize) {
        let limit = self.limit.get();
        let most = (limit.saturating_sub(survivors) / 2).max(limit / 32);
        let threshold = survivors + (2 * survivors).max(FIRST_COLLECTION_BYTES).min(most);
        self.threshold.set(threshold);
        // SAFETY: as above; this only writes one field.
        unsafe { qjs::JS_SetGCThreshold(self.runtime.get(), threshold as _) };
    }

    fn allocate(&self, size: usize, zeroed: bool) -> *mut u8 {
        self.charge(size);
        let total = size.saturating_add(HEADER_BYTES);
        // SAFETY: the bookkeeping was set up with the allocator and is used by this thread alone. Each
        // block is `total` bytes long, so the zeroes and the header stay inside it.
        unsafe {
            let mut block = if total < ARENA_BYTES / 2 { (*self.bookkeeping()).c_malloc(total) } else { null_mut() };
            if block.is_null() {
                self.spilled.set(true);
                block = if zeroed { libc::calloc(1, total) } else { libc::malloc(total) }.cast();
            } else if zeroed {
                block.write_bytes(0, total);
            }
            self.hand_out(block, size)
        }
    }

    /// # Safety
    /// `block` is null, or has room for a header and `size` bytes.
    unsafe fn hand_out(&self, block: *mut u8, size: usize) -> *mut u8 {
        if block.is_null() {
            self.exhausted();
        }
        if self.in_arena(block) {
            let end = block.addr() - self.arena.get().addr() + HEADER_BYTES + size + TRAILER_BYTES;
            self.extent.set(self.extent.get().max(end));
        }
        // SAFETY: the caller promises the room, and both allocators align for a `usize`.
        unsafe {
            block.cast::<usize>().write(size);
            block.add(HEADER_BYTES)
        }
    }
}

/// There is at most one in a process.
pub struct Allocator(());

impl Allocator {
    pub fn new() -> io::Result<Self> {
        let (protection, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
        let reserved = size_of::<Dlmalloc<Region>>().next_multiple_of(64);
        // SAFETY: a new mapping overlaps nothing, and is page-aligned and larger than the bookkeeping.
        unsafe {
            let arena = mmap_anonymous(null_mut(), ARENA_BYTES, protection, flags)?.cast::<u8>();
            let region = Region(Cell::new((arena.expose_provenance() + reserved, ARENA_BYTES - reserved)));
            arena.cast::<Dlmalloc<Region>>().write(Dlmalloc::new_with_allocator(region));
            HEAP.with(|heap| heap.arena.set(arena));
        }
        Ok(Self(()))
    }
}

// SAFETY: every pointer returned has `size` usable bytes, 8-aligned, behind a header that holds that
// size. A block goes back to the allocator that its address shows it came from.
unsafe impl rquickjs::allocator::Allocator for Allocator {
    fn alloc(&mut self, size: usize) -> *mut u8 {
        HEAP.with(|heap| heap.allocate(size, false))
    }

    fn calloc(&mut self, count: usize, size: usize) -> *mut u8 {
        HEAP.with(|heap| heap.allocate(count.saturating_mul(size), true))
    }

    unsafe fn dealloc(&mut self, pointer: *mut u8) {
        // SAFETY: the caller promises that `pointer` came from `hand_out`.
        HEAP.with(|heap| unsafe {
            heap.live_bytes.set(heap.live_bytes.get().saturating_sub_unsigned(Self::usable_size(pointer)));
            let block = pointer.sub(HEADER_BYTES);
            if heap.in_arena(block) { (*heap.bookkeeping()).c_free(block) } else { libc::free(block.cast()) }
        });
    }

    unsafe fn realloc(&mut self, pointer: *mut u8, size: usize) -> *mut u8 {
        if pointer.is_null() {
            return self.alloc(size);
        }
        // SAFETY: the caller promises that `pointer` came from `hand_out`. The copy is no longer than
        // either block, and the old one is freed only after it.
        HEAP.with(|heap| unsafe {
            let (old_size, block) = (Self::usable_size(pointer), pointer.sub(HEADER_BYTES));
            if heap.in_arena(block) {
                let moved = heap.allocate(size, false);
                moved.copy_from_nonoverlapping(pointer, old_size.min(size));
                self.dealloc(pointer);
                return moved;
            }
            heap.live_bytes.set(heap.live_bytes.get().saturating_sub_unsigned(old_size));
            heap.charge(size);
            heap.hand_out(libc::realloc(block.cast(), size.saturating_add(HEADER_BYTES)).cast(), size)
        })
    }

    unsafe fn usable_size(pointer: *mut u8) -> usize {
        // SAFETY: the caller promises that `pointer` came from `hand_out`, which put the size before it.
        if pointer.is_null() { 0 } else { unsafe { pointer.sub(HEADER_BYTES).cast::<usize>().read() } }
    }
}

/// Tells the allocator whose collections to schedule.
pub fn attach(ctx: &Ctx<'_>) {
    // SAFETY: `ctx` is a live context.
    HEAP.with(|heap| heap.runtime.set(unsafe { qjs::JS_GetRuntime(ctx.as_raw().as_ptr()) }));
}

/// Starts the account of a new cell.
pub fn set_limit(bytes: usize) {
    HEAP.with(|heap| {
        heap.live_bytes.set(0);
        heap.limit.set(bytes);
        heap.schedule_collection(heap.extent.get());
    });
}
