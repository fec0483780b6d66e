//! The C library's allocator, except in a server.
//!
//! A third of a busy server's time would go to that one, so it uses mimalloc. But mimalloc spreads
//! a small heap over many pages, and faulting those in would add a tenth to a launch.
#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use mimalloc::MiMalloc;
use rustix::process::{Resource, getrlimit};

struct Allocator {
    serving: AtomicBool,
}

#[global_allocator]
static ALLOCATOR: Allocator = Allocator { serving: AtomicBool::new(false) };

/// mimalloc reserves addresses a gigabyte at a time, and glibc 64 MiB for each thread. Under a
/// lower `ulimit -v` than this, they could leave none for a thread's stack.
const AMPLE_ADDRESS_SPACE: u64 = 16 << 30;

/// Takes all further memory from mimalloc, if there is room. Call it before starting a thread.
pub fn favour_throughput() {
    if getrlimit(Resource::As).current.is_none_or(|bytes| bytes >= AMPLE_ADDRESS_SPACE) {
        ALLOCATOR.serving.store(true, Relaxed);
    } else {
        // SAFETY: this only sets a number in the C library's allocator.
        #[cfg(target_env = "gnu")]
        unsafe {
            libc::mallopt(libc::M_ARENA_MAX, 1)
        };
    }
}

/// Has the C library keep freed buffers for reuse. Output passes through buffers of up to a
/// megabyte, and giving each back to the kernel would cost a page fault for every 4 KiB.
pub fn keep_freed_buffers() {
    // SAFETY: these only set two of the allocator's thresholds.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 16 << 20);
    }
}

impl Allocator {
    fn current(&self) -> &'static dyn GlobalAlloc {
        if self.serving.load(Relaxed) { &MiMalloc } else { &System }
    }

    fn owner(&self, block: *mut u8) -> &'static dyn GlobalAlloc {
        // SAFETY: this only looks the address up, and any address will do.
        let is_mimalloc = || unsafe { libmimalloc_sys::mi_any_heap_contains(block.cast()) };
        if self.serving.load(Relaxed) && is_mimalloc() { &MiMalloc } else { &System }
    }
}

/// Rust aborts when memory is refused, and would not say that a limit may be why.
fn checked(block: *mut u8) -> *mut u8 {
    if block.is_null() {
        let message = b"forte: out of memory; see `ulimit -v` and `ulimit -d`\n";
        let _ = rustix::io::write(rustix::stdio::stderr(), message);
    }
    block
}

// SAFETY: both are allocators, and each block goes back to the one that it came from.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on, here and below.
        checked(unsafe { self.current().alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        checked(unsafe { self.current().alloc_zeroed(layout) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { self.owner(block).dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above.
        checked(unsafe { self.owner(block).realloc(block, layout, size) })
    }
}
