//! Buffers that touch a guard page, so that one byte too far is a segmentation fault.

use std::cell::RefCell;
use std::{ptr, slice};

/// Bytes checked for stray writes on the side that touches no guard page.
const MARGIN: usize = 64;
/// What a buffer and its margin hold at first. In no dtype is it near a plausible result.
const UNWRITTEN: u8 = 0x5a;

/// Usable pages between two that fault.
struct Mapping {
    start: *mut u8,
    bytes: usize,
}

fn page_size() -> usize {
    // SAFETY: a query without pointers.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

impl Mapping {
    fn new(bytes: usize) -> Self {
        let (page, flags) = (page_size(), libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a fresh mapping, of which the middle is then opened.
        unsafe {
            let whole = libc::mmap(ptr::null_mut(), bytes + 2 * page, libc::PROT_NONE, flags, -1, 0);
            assert_ne!(whole, libc::MAP_FAILED);
            assert_eq!(libc::mprotect(whole.add(page), bytes, libc::PROT_READ | libc::PROT_WRITE), 0);
            Self { start: whole.add(page).cast(), bytes }
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping made by `new`, which nothing refers to any more.
        unsafe { libc::munmap(self.start.sub(page_size()).cast(), self.bytes + 2 * page_size()) };
    }
}

thread_local! {
    /// Mappings to reuse, by the logarithm of their size: system calls would be most of a fuzzed call's time.
    static SPARE: RefCell<[Vec<Mapping>; 48]> = const { RefCell::new([const { Vec::new() }; 48]) };
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Guard {
    Before,
    After,
}

pub struct Guarded {
    mapping: Option<Mapping>,
    start: *mut u8,
    len: usize,
    margin: *mut u8,
}

impl Guarded {
    pub fn unwritten(len: usize, guard: Guard) -> Self {
        let bytes = (len + MARGIN).max(page_size()).next_power_of_two();
        let spare = SPARE.with_borrow_mut(|spare| spare[bytes.ilog2() as usize].pop());
        let mapping = spare.unwrap_or_else(|| Mapping::new(bytes));
        let (start, margin) = if guard == Guard::After { (bytes - len, bytes - len - MARGIN) } else { (0, len) };
        let (start, margin) = (mapping.start.wrapping_add(start), mapping.start.wrapping_add(margin));
        // SAFETY: the buffer and its margin are adjacent, and inside the mapping.
        unsafe { start.min(margin).write_bytes(UNWRITTEN, len + MARGIN) };
        Self { mapping: Some(mapping), start, len, margin }
    }

    pub fn copy_of<T: Copy>(items: &[T], guard: Guard) -> Self {
        let buffer = Self::unwritten(size_of_val(items), guard);
        // SAFETY: the buffer has that size, and is aligned since one of its ends is at a page boundary.
        unsafe { buffer.start::<T>().copy_from_nonoverlapping(items.as_ptr(), items.len()) };
        buffer
    }

    pub fn start<T>(&self) -> *mut T {
        self.start.cast()
    }

    /// The contents, once the margin is found intact.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: both lie inside the mapping, and no call is running.
        let (margin, bytes) =
            unsafe { (slice::from_raw_parts(self.margin, MARGIN), slice::from_raw_parts(self.start, self.len)) };
        assert!(margin == [UNWRITTEN; MARGIN], "memory beside a buffer was written");
        bytes
    }

    pub fn reset(&self) {
        // SAFETY: the buffer lies inside the mapping, and no call is running.
        unsafe { self.start.write_bytes(UNWRITTEN, self.len) };
    }

    pub fn restore(&self, bytes: &[u8]) {
        // SAFETY: the buffer lies inside the mapping, and no call is running.
        unsafe { slice::from_raw_parts_mut(self.start, self.len) }.copy_from_slice(bytes);
    }

    pub fn is_unwritten(&self) -> bool {
        self.bytes().iter().all(|&byte| byte == UNWRITTEN)
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        if let Some(mapping) = self.mapping.take() {
            SPARE.with_borrow_mut(|spare| spare[mapping.bytes.ilog2() as usize].push(mapping));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The kernel reads on a pipe's behalf, and reports a fault instead of raising one.
    fn is_readable(address: *const u8) -> bool {
        let (_reader, writer) = std::io::pipe().unwrap();
        // SAFETY: `write` checks the address itself.
        unsafe { libc::write(std::os::fd::AsRawFd::as_raw_fd(&writer), address.cast(), 1) == 1 }
    }

    #[test]
    fn the_byte_beside_a_buffer_faults() {
        for len in [1, 100, 4096, 70_000] {
            let [after, before] = [Guard::After, Guard::Before].map(|guard| Guarded::unwritten(len, guard));
            let readable = |buffer: &Guarded, at: isize| is_readable(buffer.start::<u8>().wrapping_offset(at));
            assert!(readable(&after, len as isize - 1) && !readable(&after, len as isize));
            assert!(readable(&before, 0) && !readable(&before, -1));
        }
    }
}
