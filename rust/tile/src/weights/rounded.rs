//! Fast precision for 4-bit weights: tokens rounded to int8, with a scale for each 8 columns. That is one lane's worth, so
//! no work crosses lanes.

use bytemuck::{Pod, cast_slice};
use mie_core::{WeightFormat, WeightMatrix};
use mie_simd::{Decode, Isa, MAX_LANES, STEP, Vector, dispatch, inlined, prefetch_near};

use super::quad::{QUAD, Quad};
use crate::encoding::E2M1;

/// With more tokens, decoding the weights once for all of them is as fast.
pub const MOST: usize = 8;
const LANE_COLUMNS: usize = 8;
/// The columns in a vector of nibbles.
pub const WIDEST_STEP: usize = LANE_COLUMNS * MAX_LANES;
/// Adding this rounds to an integer in the low bits.
const ROUND: f32 = 12_582_912.0;
/// Columns that are all smaller count as zero, since their scale would be subnormal.
const SMALLEST: f32 = 1e-35;

/// What rounded columns take up. Each vector of nibbles meets four: the even columns, the odd ones, the scales, and what
/// the table's offset adds, negated.
pub const fn slots(columns: usize) -> usize {
    columns / LANE_COLUMNS * 4
}

/// A nibble stands for `unit * (table[nibble] - offset)`, since x86 wants one side of a byte product unsigned.
#[derive(Clone, Copy)]
pub struct Nibbles {
    table: [u8; 16],
    offset: f32,
    unit: f32,
    /// Whether a quad's scales must come as f32.
    pub widens_scales: bool,
}

impl Nibbles {
    #[inline]
    pub fn of(weights: &WeightMatrix) -> Option<Self> {
        let block = 1 << weights.shifts[1];
        match weights.format {
            _ if STEP < block && block < WIDEST_STEP => None,
            WeightFormat::Mxfp4 => Some(Self {
                table: E2M1.map(|value| (2.0 * value + 12.0) as u8),
                offset: 12.0,
                unit: 0.5,
                widens_scales: block > STEP,
            }),
            WeightFormat::Int4 => Some(Self {
                table: std::array::from_fn(|code| code as u8),
                offset: 8.0,
                unit: 1.0,
                widens_scales: true,
            }),
            WeightFormat::Bf16 | WeightFormat::F16 | WeightFormat::F32 | WeightFormat::E4m3 | WeightFormat::Int8 => {
                None
            }
        }
    }

    /// A value that is not finite makes its scale NaN.
    pub fn round(&self, isa: Isa, values: &[f32], out: &mut [f32]) {
        #[inline(always)]
        fn round<S: Decode>(simd: S, nibbles: &Nibbles, values: &[f32], out: &mut [f32]) {
            let (zero, mut lanes) = (simd.splat(0.0), [0.0; MAX_LANES]);
            for (values, out) in values.chunks_exact(LANE_COLUMNS * S::LANES).zip(out.chunks_exact_mut(4 * S::LANES)) {
                let (mut columns, mut top) = ([zero; LANE_COLUMNS], zero);
                for (at, column) in columns.iter_mut().enumerate() {
                    for lane in 0..S::LANES {
                        lanes[lane] = values[lane * LANE_COLUMNS + at];
                    }
                    *column = simd.load(&lanes);
                    top = top.max(column.abs());
                }
                let factor = top.if_less(simd.splat(SMALLEST), zero, simd.splat(127.0) / top);
                let (mut bytes, mut sum) = ([[0; MAX_LANES]; 2], zero);
                for (at, column) in columns.into_iter().enumerate() {
                    let shifted = column.mul_add(factor, simd.splat(ROUND));
                    sum = sum + (shifted - simd.splat(ROUND));
                    shifted.store(&mut lanes);
                    for lane in 0..S::LANES {
                        bytes[at % 2][lane] |= (lanes[lane].to_bits() & 0xff) << (at / 2 * 8);
                    }
                }
                let scale =
                    top.if_less(simd.splat(SMALLEST), zero, top) * simd.splat(nibbles.unit / 127.0) + sum * zero;
                simd.load(cast_slice(&bytes[0])).store(out);
                simd.load(cast_slice(&bytes[1])).store(&mut out[S::LANES..]);
                scale.store(&mut out[2 * S::LANES..]);
                (sum * simd.splat(-nibbles.offset) * scale).store(&mut out[3 * S::LANES..]);
            }
        }
        dispatch!(isa, round(self, values, out));
    }

    /// A quad's products with rounded tokens.
    pub fn dot<const T: usize>(&self, isa: Isa, quad: &Quad, tokens: [&[f32]; T]) -> [[f32; QUAD]; T] {
        #[inline(always)]
        fn dot<S: Decode, const T: usize>(
            simd: S,
            own: &Nibbles,
            quad: &Quad,
            tokens: [&[f32]; T],
        ) -> [[f32; QUAD]; T] {
            let (table, steps) = (own.table, LANE_COLUMNS * S::LANES / STEP);
            if quad.shift > 0 {
                sum(
                    simd,
                    table,
                    quad,
                    tokens,
                    [quad.skipped, quad.shift as usize, 1],
                    inlined!(|own| simd.splat(own[0])),
                )
            } else if own.widens_scales {
                sum(simd, table, quad, tokens, [0, 0, steps], inlined!(|own| simd.load_fourfold(own)))
            } else {
                sum(simd, table, quad, tokens, [0, 0, steps], inlined!(|own| simd.load_fourfold_e8m0(own)))
            }
        }
        dispatch!(isa, dot(self, quad, tokens))
    }
}

/// A vector of nibbles from step `i` on has the `span` scales from number `(skipped + i) >> shift`, which `spread` loads.
#[inline(always)]
fn sum<S: Decode, Scale: Pod, const T: usize>(
    simd: S,
    table: [u8; 16],
    quad: &Quad,
    mut tokens: [&[f32]; T],
    [skipped, shift, span]: [usize; 3],
    spread: impl Fn(&[Scale]) -> S::V,
) -> [[f32; QUAD]; T] {
    let (bytes, steps, slots) = (LANE_COLUMNS / 2 * S::LANES, LANE_COLUMNS * S::LANES / STEP, 4 * S::LANES);
    let (count, ahead) = (tokens[0].len() / slots, quad.ahead);
    assert!(count > 0 && shift < 32 && skipped < 1 << shift);
    let (mut rows, mut scales, blocks) =
        (quad.rows, [&[][..]; QUAD], ((skipped + (count - 1) * steps) >> shift) + span);
    for row in 0..QUAD {
        (rows[row], scales[row]) = (&rows[row][..count * bytes], &cast_slice(quad.scales[row])[..blocks]);
    }
    for token in &mut tokens {
        *token = &token[..count * slots];
    }
    let (mut sums, mut totals) = ([[simd.splat(0.0); QUAD]; T], [[0.0; QUAD]; T]);
    for at in 0..count {
        let block = (skipped + at * steps) >> shift;
        for row in 0..QUAD {
            // SAFETY: the rows were cut to `count` vectors, and the scales to the last one's.
            let (nibbles, own) = unsafe {
                (rows[row].get_unchecked(at * bytes..(at + 1) * bytes), scales[row].get_unchecked(block..block + span))
            };
            prefetch_near(nibbles.as_ptr().addr().wrapping_add_signed(ahead));
            for (sums, token) in sums.iter_mut().zip(tokens) {
                // SAFETY: the tokens were cut likewise.
                let token = unsafe { token.get_unchecked(at * slots..(at + 1) * slots) };
                let dots = simd.dot_nibbles(nibbles, &table, [simd.load(token), simd.load(&token[S::LANES..])]);
                let terms = dots.mul_add(simd.load(&token[2 * S::LANES..]), simd.load(&token[3 * S::LANES..]));
                sums[row] = terms.mul_add(spread(own), sums[row]);
            }
        }
    }
    for (totals, sums) in totals.iter_mut().zip(sums) {
        *totals = simd.sum_four(sums);
    }
    totals
}
