//! Memory that an agent shares with its first shepherd, which is a standalone job's only one.
//!
//! Output passes through it much faster than through their socket. It is a ring with one writer and
//! one reader. The socket still says how much there is to take, and carries what does not fit.
#![allow(unsafe_code)]

use std::{
    ptr::{self, NonNull},
    sync::atomic::{AtomicU64, Ordering},
};

use bytes::Bytes;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

const CAPACITY: usize = 2 << 20;

#[repr(C)]
struct Shared {
    /// How many bytes the reader has ever taken.
    taken: AtomicU64,
    bytes: [u8; CAPACITY],
}

/// One end of the ring. Its memory lasts as long as the process.
#[derive(Debug)]
pub(super) struct SharedBuffer {
    shared: NonNull<Shared>,
    /// How many bytes this end has ever put or taken.
    position: u64,
}

// SAFETY: the mapping belongs to no thread, and each end is used through `&mut` only.
unsafe impl Send for SharedBuffer {}

impl SharedBuffer {
    /// The writing and the reading end. They stay connected across a fork.
    pub fn pair() -> Option<(Self, Self)> {
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED);
        // SAFETY: the kernel chooses the address, and all zeros are a valid `Shared`.
        let address =
            unsafe { mmap_anonymous(ptr::null_mut(), size_of::<Shared>(), access, flags) };
        let shared = NonNull::new(address.ok()?.cast())?;
        Some((Self { shared, position: 0 }, Self { shared, position: 0 }))
    }

    /// Adds `bytes`, and says whether there was room.
    pub fn put(&mut self, bytes: &[u8]) -> bool {
        let waiting = self.position.saturating_sub(self.taken().load(Ordering::Acquire));
        if waiting + bytes.len() as u64 > CAPACITY as u64 {
            return false;
        }
        let mut rest = bytes;
        while !rest.is_empty() {
            let (place, length) = self.advance(rest.len());
            // SAFETY: the place is within the ring, and the reader has finished with it.
            unsafe { ptr::copy_nonoverlapping(rest.as_ptr(), place, length) };
            rest = &rest[length..];
        }
        true
    }

    /// Takes `length` bytes that the writer has said it has put.
    pub fn take(&mut self, length: usize) -> Bytes {
        let length = length.min(CAPACITY);
        let mut bytes = Vec::with_capacity(length);
        while bytes.len() < length {
            let (place, length) = self.advance(length - bytes.len());
            // SAFETY: the place is within the ring, and the writer leaves it alone until `taken`
            // has passed it.
            bytes.extend_from_slice(unsafe { std::slice::from_raw_parts(place, length) });
        }
        self.taken().store(self.position, Ordering::Release);
        bytes.into()
    }

    /// Moves past up to `length` bytes, as far as the ring's end, and says where those are.
    fn advance(&mut self, length: usize) -> (*mut u8, usize) {
        let start = (self.position % CAPACITY as u64) as usize;
        let length = length.min(CAPACITY - start);
        self.position += length as u64;
        // SAFETY: `start` is within the mapped array.
        (unsafe { (&raw mut (*self.shared.as_ptr()).bytes).cast::<u8>().add(start) }, length)
    }

    fn taken(&self) -> &AtomicU64 {
        // SAFETY: the mapping is never removed, and this field is only used atomically.
        unsafe { &(*self.shared.as_ptr()).taken }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_pass_whole_around_the_ring_and_are_never_overwritten() {
        let (mut writer, mut reader) = SharedBuffer::pair().unwrap();
        let piece = |number: usize| Vec::from_iter((number..).take(700_001).map(|it| it as u8));
        assert!(writer.put(&piece(0)));
        for number in 1..10 {
            assert!(writer.put(&piece(number)));
            assert!(!writer.put(&piece(99)));
            assert!(reader.take(700_001) == piece(number - 1));
        }
    }
}
