//! The Hadamard transform of a row of f32. Nothing is fused, so every instruction set gives the same bits.

/// Elements of a fixed array, which the compiler turns into vectors.
const RUN: usize = 16;

/// The orthonormal transform of a row whose length is a power of two.
#[inline(always)]
pub fn hadamard(row: &mut [f32]) {
    #[inline(always)]
    fn within<const DISTANCE: usize>(run: [f32; RUN]) -> [f32; RUN] {
        let mut result = [0.0; RUN];
        for (at, result) in result.iter_mut().enumerate() {
            *result = run[at ^ DISTANCE] + run[at] * if at & DISTANCE == 0 { 1.0 } else { -1.0 };
        }
        result
    }
    let (size, factor) = (row.len(), (row.len() as f64).sqrt().recip() as f32);
    for run in row.as_chunks_mut().0 {
        *run = within::<8>(within::<4>(within::<2>(within::<1>(*run))));
    }
    let mut distance = if size < RUN { 1 } else { RUN };
    while distance < size {
        for block in row.chunks_exact_mut(2 * distance) {
            let (low, high) = block.split_at_mut(distance);
            low.iter_mut().zip(high).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
        }
        distance *= 2;
    }
    row.iter_mut().for_each(|value| *value *= factor);
}
