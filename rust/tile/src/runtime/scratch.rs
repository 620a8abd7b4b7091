//! A call's working memory: one fallible allocation, kept by the calling thread because fresh pages are slow.

use std::cell::Cell;

use bytemuck::Pod;
use mie_core::{Error, Result, try_collect, try_with_capacity};
use mie_simd::CACHE_LINE_BYTES;

use super::Threads;

/// An allocation larger than both of these is returned after the call.
const KEPT_BYTES: usize = 64 << 20;
const KEPT_BYTES_PER_THREAD: usize = 4 << 20;

thread_local! {
    static KEPT: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// Its contents are whatever earlier calls left.
pub struct Scratch {
    bytes: Vec<u8>,
    /// Takes its place, if it was too small.
    larger: Vec<u8>,
    most_kept: usize,
}

impl Scratch {
    pub fn take(threads: &Threads) -> Self {
        let bytes = KEPT.try_with(Cell::take).unwrap_or_default();
        Self { bytes, larger: Vec::new(), most_kept: KEPT_BYTES.max(threads.count() * KEPT_BYTES_PER_THREAD) }
    }

    /// If the memory runs out, `layout` gets empty slices from there on, which tells its size. It then runs again.
    pub fn carve<'a, T>(&'a mut self, layout: impl Fn(&mut Arena<'a>) -> Result<T>) -> Result<T> {
        let mut arena = Arena::over(&mut self.bytes);
        let carved = layout(&mut arena);
        if arena.free.is_some() {
            return carved;
        }
        drop(carved?);
        let bytes = arena.bytes.saturating_add(CACHE_LINE_BYTES);
        self.larger = bytemuck::allocation::try_zeroed_vec(bytes).map_err(|()| Error::OutOfMemory { bytes })?;
        layout(&mut Arena::over(&mut self.larger))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let bytes = if (1..=self.most_kept).contains(&self.larger.len()) { &mut self.larger } else { &mut self.bytes };
        if bytes.len() <= self.most_kept {
            // A thread that is shutting down keeps nothing.
            let _ = KEPT.try_with(|kept| kept.set(std::mem::take(bytes)));
        }
    }
}

pub struct Arena<'a> {
    free: Option<&'a mut [u8]>,
    bytes: usize,
}

impl<'a> Arena<'a> {
    fn over(bytes: &'a mut [u8]) -> Self {
        let skipped = bytes.as_ptr().addr().wrapping_neg() % CACHE_LINE_BYTES;
        Self { free: bytes.get_mut(skipped..), bytes: 0 }
    }

    /// The bytes that `layout` would carve.
    pub fn measure<T>(layout: impl FnOnce(&mut Self) -> T) -> usize {
        let mut arena = Self { free: None, bytes: 0 };
        layout(&mut arena);
        arena.bytes
    }

    /// A slice with as many elements as `sizes` multiply to. It starts on a cache line of its own.
    pub fn slice<T: Pod>(&mut self, sizes: &[usize]) -> &'a mut [T] {
        let bytes = sizes.iter().fold(size_of::<T>(), |bytes, &size| bytes.saturating_mul(size));
        let padded = bytes.checked_next_multiple_of(CACHE_LINE_BYTES).unwrap_or(usize::MAX);
        self.bytes = self.bytes.saturating_add(padded);
        let Some((taken, rest)) = self.free.take().and_then(|free| free.split_at_mut_checked(padded)) else {
            return &mut [];
        };
        self.free = Some(rest);
        bytemuck::cast_slice_mut(&mut taken[..bytes])
    }

    /// `count` of one size. Only one is made to learn it, as setting up many workers is work that they cannot share.
    pub fn alike<T>(&mut self, count: usize, mut layout: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        if self.free.is_some() || count == 0 {
            return try_collect((0..count).map(|_| layout(self)));
        }
        let before = self.bytes;
        layout(self)?;
        self.bytes = before.saturating_add((self.bytes - before).saturating_mul(count));
        Ok(Vec::new())
    }

    /// [`Self::alike`], but only the first is made here. [`Threads::run_deferred`] leaves the others to their threads.
    pub fn deferred<T>(
        &mut self,
        count: usize,
        layout: impl Fn(&mut Self) -> Result<T>,
    ) -> Result<Vec<Deferred<'a, T>>> {
        let (before, mut all) = (self.bytes, Vec::new());
        if count == 0 {
            return Ok(all);
        }
        let (first, bytes) = (layout(self)?, self.bytes - before);
        let mut others = self.slice::<u8>(&[count - 1, bytes]);
        if self.free.is_some() {
            all = try_with_capacity(count)?;
            all.push(Deferred { memory: None, made: Some(first) });
            all.extend((1..count).map(|_| Deferred { memory: others.split_off_mut(..bytes), made: None }));
        }
        Ok(all)
    }

    /// `count` of whatever `layout` carves, given its number.
    pub fn each<T>(&mut self, count: usize, mut layout: impl FnMut(&mut Self, usize) -> T) -> Result<Vec<T>> {
        try_collect((0..count).map(|at| Ok(layout(self, at))))
    }
}

/// A worker, or its memory.
pub struct Deferred<'a, T> {
    memory: Option<&'a mut [u8]>,
    made: Option<T>,
}

impl<'a, T> Deferred<'a, T> {
    /// `None` if memory has run out.
    pub(super) fn get(&mut self, layout: impl Fn(&mut Arena<'a>) -> Result<T>) -> Option<&mut T> {
        if let Some(memory) = self.memory.take() {
            self.made = layout(&mut Arena { free: Some(memory), bytes: 0 }).ok();
        }
        self.made.as_mut()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_are_aligned_and_memory_is_reused() {
        let addresses = || {
            let mut scratch = Scratch::take(&Threads::new(1, None));
            let (a, b) = scratch.carve(|arena| Ok((arena.slice::<u16>(&[3]), arena.slice::<f32>(&[5, 7])))).unwrap();
            assert_eq!((a.len(), b.len()), (3, 35));
            [a.as_ptr().addr(), b.as_ptr().addr()]
        };
        let first = addresses();
        assert_eq!(first.map(|address| address % CACHE_LINE_BYTES), [0, 0]);
        assert_eq!(addresses(), first);
    }

    #[test]
    fn an_impossible_size_is_an_error() {
        let mut scratch = Scratch::take(&Threads::new(1, None));
        let result = scratch.carve(|arena| Ok(arena.slice::<f32>(&[1 << 40, 1 << 40]).len()));
        assert!(matches!(result, Err(Error::OutOfMemory { .. })));
    }
}
