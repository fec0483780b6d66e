//! The stack on which a child runs until it executes its program.

use std::{cell::RefCell, ffi::c_void, io, ptr};

use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect, munmap};

/// A multiple of every size of page.
const USABLE_BYTES: usize = 64 << 10;
/// Below the stack. A child that overflows into this dies, and does not write on its parent.
const GUARD_BYTES: usize = 64 << 10;

thread_local! {
    /// Stacks that no child is using. Mapping one costs more than keeping it.
    static SPARE: RefCell<Vec<Stack>> = const { RefCell::new(Vec::new()) };
}

pub(super) struct Stack {
    guard: *mut c_void,
}

impl Stack {
    pub fn take() -> io::Result<Self> {
        if let Some(spare) = SPARE.with_borrow_mut(Vec::pop) {
            return Ok(spare);
        }
        let (length, flags) = (GUARD_BYTES + USABLE_BYTES, MapFlags::PRIVATE | MapFlags::STACK);
        // SAFETY: the mapping is new, so nothing else refers to it.
        unsafe {
            let stack =
                Self { guard: mmap_anonymous(ptr::null_mut(), length, ProtFlags::empty(), flags)? };
            let usable = stack.guard.wrapping_byte_add(GUARD_BYTES);
            mprotect(usable, USABLE_BYTES, MprotectFlags::READ | MprotectFlags::WRITE)?;
            Ok(stack)
        }
    }

    pub fn top(&self) -> *mut c_void {
        self.guard.wrapping_byte_add(GUARD_BYTES + USABLE_BYTES)
    }

    /// Keeps it for the next child.
    pub fn put_back(self) {
        SPARE.with_borrow_mut(|spare| spare.push(self));
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        // SAFETY: the spawner holds a stack for as long as a child runs on it.
        let _ = unsafe { munmap(self.guard, GUARD_BYTES + USABLE_BYTES) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_memory_below_a_stack_cannot_be_touched() {
        let (stack, (_reader, writer)) = (Stack::take().unwrap(), io::pipe().unwrap());
        let is_readable = |depth| {
            let byte = stack.top().wrapping_byte_sub(depth);
            // SAFETY: the kernel checks the address, and only reads from it.
            unsafe { libc::write(std::os::fd::AsRawFd::as_raw_fd(&writer), byte, 1) == 1 }
        };
        assert!(is_readable(1) && is_readable(USABLE_BYTES));
        assert!(!is_readable(USABLE_BYTES + 1) && !is_readable(USABLE_BYTES + GUARD_BYTES));
    }
}
