//! Converts slices of any length with kernels that take whole vectors.

use mie_simd::Simd;

use super::element::MAX_STEP;

/// Calls `convert` on steps of `VECTORS` whole vectors that cover slices as long as `to`. The last step may overlap the
/// one before.
#[inline(always)]
pub(super) fn by_vectors<S: Simd, A: Copy + Default, B: Copy + Default, const N: usize, const VECTORS: usize>(
    from: [&[A]; N],
    to: &mut [B],
    convert: impl Fn([&[A]; N], &mut [B]),
) {
    const UNROLL: usize = 4;
    let (count, step) = (to.len(), VECTORS * S::LANES);
    assert!(from.iter().all(|from| from.len() >= count));
    if count < step {
        let (mut padded, mut converted) = ([[A::default(); MAX_STEP]; N], [B::default(); MAX_STEP]);
        padded.iter_mut().zip(from).for_each(|(padded, from)| padded[..count].copy_from_slice(&from[..count]));
        convert(padded.each_ref().map(|padded| &padded[..]), &mut converted);
        return to.copy_from_slice(&converted[..count]);
    }
    let (mut done, unrolled) = (0, count - count % (UNROLL * S::LANES));
    while done < unrolled {
        for at in 0..UNROLL / VECTORS {
            // SAFETY: these vectors end at or before `unrolled`.
            unsafe { convert_at(from, to, done + at * step, step, &convert) };
        }
        done += UNROLL * S::LANES;
    }
    while done < count {
        // SAFETY: this step ends at or before `count`.
        unsafe { convert_at(from, to, done.min(count - step), step, &convert) };
        done += step;
    }
}

/// [`by_vectors`] in a kernel over `S`, with an inlined closure.
macro_rules! by_steps {
    ($vectors:literal, $from:expr, $to:expr, $($convert:tt)+) => {
        $crate::encoding::steps::by_vectors::<S, _, _, _, $vectors>($from, $to, mie_simd::inlined!($($convert)+))
    };
}
pub(super) use by_steps;

/// # Safety
/// Every slice has `step` elements from `at`.
#[inline(always)]
unsafe fn convert_at<A, B, const N: usize>(
    mut from: [&[A]; N],
    to: &mut [B],
    at: usize,
    step: usize,
    convert: &impl Fn([&[A]; N], &mut [B]),
) {
    // SAFETY: the caller's promise.
    unsafe {
        for from in &mut from {
            *from = from.get_unchecked(at..at + step);
        }
        convert(from, to.get_unchecked_mut(at..at + step));
    }
}
