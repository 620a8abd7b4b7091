//! Whether two views that interleave in one buffer share a byte.

use crate::{Tensor, limits};

/// The bytes `start + i * step + ..` of a view, with every step positive.
#[derive(Clone, Copy)]
struct Lattice<'s> {
    start: i128,
    /// Each step in bytes and its count, the widest last.
    axes: &'s [(i128, i128)],
    element: i128,
}

impl Lattice<'_> {
    fn extent(&self) -> i128 {
        self.element + self.axes.iter().map(|(step, count)| step * (count - 1)).sum::<i128>()
    }

    fn widest_step(&self) -> i128 {
        self.axes.last().map_or(0, |&(step, _)| step)
    }

    /// One of the pieces that repeat every `step` bytes, moved to `start`.
    fn piece(self, step: i128, start: i128) -> Self {
        Self { start, axes: &self.axes[..self.axes.len() - usize::from(self.widest_step() == step)], ..self }
    }

    /// Views that repeat with one period are apart if they are so within it.
    fn may_meet(self, other: Self) -> bool {
        if self.start >= other.start + other.extent() || other.start >= self.start + self.extent() {
            return false;
        }
        let step = self.widest_step().max(other.widest_step());
        if step == 0 {
            return true;
        }
        let (ours, shift) = (self.piece(step, 0), (other.start - self.start).rem_euclid(step));
        let theirs = [shift, shift - step].map(|start| other.piece(step, start));
        ours.extent().max(theirs[0].extent()) > step || theirs.into_iter().any(|theirs| ours.may_meet(theirs))
    }
}

impl<Access: Copy> Tensor<'_, Access> {
    fn lattice<'s>(&self, room: &'s mut [(i128, i128); limits::RANK]) -> Lattice<'s> {
        let element = self.dtype().size() as i128;
        let long = self.strides().iter().zip(self.shape().iter()).filter(|&(&stride, &size)| size > 1 && stride != 0);
        let axes = long.map(|(&stride, &size)| (stride.unsigned_abs() as i128 * element, size as i128));
        let count = room.iter_mut().zip(axes).map(|(slot, axis)| *slot = axis).count();
        room[..count].sort_unstable();
        Lattice { start: self.address_range().start as i128, axes: &room[..count], element }
    }

    /// False only if the views share no byte. It is exact for parts of the same rows or pages.
    pub fn may_overlap(&self, other: &Self) -> bool {
        let [mut ours, mut theirs] = [[(0, 0); limits::RANK]; 2];
        !self.is_empty() && !other.is_empty() && self.lattice(&mut ours).may_meet(other.lattice(&mut theirs))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use crate::{DType, Device, Tensor};

    /// A view of two axes, and its bytes.
    fn view(start: i64, dtype: DType, shape: [i64; 2], strides: [i64; 2]) -> (Tensor<'static>, HashSet<i64>) {
        let (size, data) = (dtype.size() as i64, std::ptr::without_provenance_mut(4096 + start as usize));
        let elements = (0..shape[0] * shape[1]).map(|at| at / shape[1] * strides[0] + at % shape[1] * strides[1]);
        let bytes = elements.flat_map(|element| (0..size).map(move |byte| start + element * size + byte));
        // SAFETY: a view on the meta device is never read.
        (unsafe { Tensor::from_raw("x", data, dtype, Device::Meta, &shape, Some(&strides)) }.unwrap(), bytes.collect())
    }

    #[test]
    fn views_that_share_a_byte_are_suspected() {
        for strides in [[8, 1], [-8, 1], [8, 2], [1, 8], [6, 1], [16, 1]] {
            let (first, ours) = view(0, DType::U8, [3, 3], strides);
            for (start, steps) in (0..40).step_by(2).flat_map(|start| [[4, 1], [3, 1], [-4, 2]].map(|s| (start, s))) {
                let (second, theirs) = view(start, DType::F16, [3, 2], steps);
                assert!(first.may_overlap(&second) || ours.is_disjoint(&theirs), "{strides:?} {start} {steps:?}");
            }
        }
    }

    #[test]
    fn parts_of_the_same_rows_are_told_apart_exactly() {
        let (values, ours) = view(0, DType::U8, [4, 8], [16, 1]);
        for start in (0..16).step_by(4) {
            let (scales, theirs) = view(start, DType::F32, [4, 2], [4, 1]);
            assert_eq!(values.may_overlap(&scales), !ours.is_disjoint(&theirs), "{start}");
            assert_eq!(scales.may_overlap(&values), !ours.is_disjoint(&theirs), "{start}");
        }
    }
}
