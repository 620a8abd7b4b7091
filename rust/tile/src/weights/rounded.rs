//! Fast precision for 4-bit weights: tokens rounded to int8, with a scale for each 8 columns. That is one lane's worth, so
//! no work crosses lanes.

use bytemuck::cast_slice;
use mie_core::{WeightFormat, WeightMatrix};
use mie_simd::{Decode, Isa, MAX_LANES, STEP, Vector, dispatch, prefetch_near};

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
}

impl Nibbles {
    #[inline]
    pub fn of(weights: &WeightMatrix) -> Option<Self> {
        match weights.format {
            _ if (2 * STEP..WIDEST_STEP).contains(&(1 << weights.shifts[1])) => None,
            WeightFormat::Mxfp4 => {
                Some(Self { table: E2M1.map(|value| (2.0 * value + 12.0) as u8), offset: 12.0, unit: 0.5 })
            }
            WeightFormat::Int4 => Some(Self { table: std::array::from_fn(|code| code as u8), offset: 8.0, unit: 1.0 }),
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

    /// A quad's products with one rounded token. Its scales are f32.
    pub fn dot(&self, isa: Isa, quad: &Quad, token: &[f32]) -> [f32; QUAD] {
        #[inline(always)]
        fn dot<S: Decode>(simd: S, table: [u8; 16], quad: &Quad, token: &[f32]) -> [f32; QUAD] {
            if quad.shift == 0 {
                dot_in::<S, true>(simd, table, quad, token)
            } else {
                dot_in::<S, false>(simd, table, quad, token)
            }
        }

        /// `NARROW` blocks are a step wide, and others at least a vector of nibbles.
        #[inline(always)]
        fn dot_in<S: Decode, const NARROW: bool>(simd: S, table: [u8; 16], quad: &Quad, token: &[f32]) -> [f32; QUAD] {
            let (skipped, shift) = if NARROW { (0, 0) } else { (quad.skipped, quad.shift) };
            let (bytes, steps) = (LANE_COLUMNS / 2 * S::LANES, LANE_COLUMNS * S::LANES / STEP);
            let (count, mut sums) = (token.len() / (4 * S::LANES), [simd.splat(0.0); QUAD]);
            let blocks = ((skipped + count * steps - 1) >> shift) + 1;
            let (mut rows, mut scales, ahead) = (quad.rows, [&[][..]; QUAD], quad.ahead);
            for row in 0..QUAD {
                (rows[row], scales[row]) =
                    (&rows[row][..count * bytes], &cast_slice::<u8, f32>(quad.scales[row])[..blocks]);
            }
            for (at, token) in token.chunks_exact(4 * S::LANES).enumerate() {
                let factors = [simd.load(token), simd.load(&token[S::LANES..])];
                let (scale, excess) = (simd.load(&token[2 * S::LANES..]), simd.load(&token[3 * S::LANES..]));
                let block = (skipped + at * steps) >> shift;
                for row in 0..QUAD {
                    // SAFETY: the rows were cut to `count` vectors, and the scales to the block of the last one's last step.
                    let (nibbles, own) = unsafe {
                        let own = scales[row].get_unchecked(block..block + if NARROW { steps } else { 1 });
                        (rows[row].get_unchecked(at * bytes..(at + 1) * bytes), own)
                    };
                    prefetch_near(nibbles.as_ptr().addr().wrapping_add_signed(ahead));
                    let terms = simd.dot_nibbles(nibbles, &table, factors).mul_add(scale, excess);
                    sums[row] =
                        terms.mul_add(if NARROW { simd.load_fourfold(own) } else { simd.splat(own[0]) }, sums[row]);
                }
            }
            simd.sum_four(sums)
        }
        assert!(quad.skipped < 1 << quad.shift && !token.is_empty());
        dispatch!(isa, dot(self.table, quad, token))
    }
}
