//! The weight products.

use crate::DType::{self, *};
use crate::draw::Draw;
use crate::dtype::{FLOATS, SCALES};
use crate::{Array, Case, Size};

/// The size of a block that is its whole axis.
pub const WHOLE: usize = 1 << 20;
const BLOCKS: [[usize; 2]; 10] =
    [[WHOLE, WHOLE], [1, WHOLE], [1, 32], [1, 32], [1, 64], [1, 128], [32, 32], [128, 128], [2, 256], [WHOLE, 32]];

/// How a weight is stored: its dtype, and that of any scales with the rows and columns of their blocks.
#[derive(Debug, Clone, Copy)]
pub struct Storage(pub DType, pub Option<(DType, [usize; 2])>);

impl Storage {
    fn draw(draw: &mut Draw) -> Self {
        let (values, scales): (_, &[_]) = match draw.rng.u8(..6) {
            0 => return Self(draw.pick(FLOATS), None),
            1 | 2 => (F8, SCALES),
            3 => (I8, FLOATS),
            4 => (draw.pick(&[U8, I8]), &[E8M0, U8]),
            _ => (I32, FLOATS),
        };
        Self(values, Some((draw.pick(scales), draw.pick(&BLOCKS))))
    }

    /// Values in an element.
    pub fn packing(self) -> usize {
        match self {
            Self(I32, _) => 8,
            Self(U8 | I8, Some((U8 | E8M0, _))) => 2,
            _ => 1,
        }
    }

    /// A weight of `[.., rows, columns]` values and its scale, whose sums of `depth` products stay near 1 unless the
    /// numbers are integers. Each of the `parts` of the rows has a grid of its own.
    fn fill(self, draw: &mut Draw, shape: &[usize], parts: usize, depth: usize) -> (Array, Option<Array>) {
        let (leading, &[rows, columns]) = shape.split_last_chunk().expect("a matrix");
        let size = if draw.integers { 1.0 } else { 3.0 / (depth.max(1) as f64).sqrt() };
        let stored = [leading, &[rows, columns / self.packing()]].concat();
        let Some((dtype, block)) = self.1 else {
            return (draw.array(self.0, &stored, |draw| size * draw.number()), None);
        };
        let (top, values) = match self.packing() {
            1 => {
                let top = if draw.integers {
                    1.0
                } else if self.0 == F8 {
                    448.0
                } else {
                    129.0
                };
                (top, draw.array(self.0, &stored, |draw| top * draw.number()))
            }
            _ => (4.0, draw.array(self.0, &stored, |draw| self.0.decode(draw.rng.u64(..)))),
        };
        let count = |length: usize, block| if block == WHOLE { 1 } else { length.div_ceil(block) };
        let parts = if block[0] == WHOLE && draw.rng.bool() { 1 } else { parts };
        let mut grid = [leading, &[parts * count(rows / parts, block[0]), count(columns, block[1])]].concat();
        if block == [WHOLE; 2] && draw.rng.bool() {
            grid = vec![1; draw.rng.usize(..4)];
        }
        let scale = draw.array(dtype, &grid, |draw| {
            let factor = if draw.integers { draw.pick(&[0.5, 1.0, 2.0]) } else { 0.4 + 1.7 * draw.rng.f64() };
            let sign = if FLOATS.contains(&dtype) && draw.one_in(8) { -1.0 } else { 1.0 };
            let scale = sign * factor * size / top;
            if dtype == U8 { E8M0.encode(scale) as f64 } else { scale }
        });
        (values, Some(scale))
    }
}

fn bias(draw: &mut Draw, shape: &[usize]) -> Option<Array> {
    let dtype = draw.pick(FLOATS);
    draw.maybe(|draw| draw.floats_of(dtype, shape))
}

/// `leading` are x's axes of tokens. `shape` is the weight's in values, and is rounded up to whole elements.
pub fn linear_of(
    draw: &mut Draw,
    case: &mut Case,
    storage: Storage,
    leading: &[usize],
    shape: &[usize],
    transposed: bool,
) {
    let (stack, &[rows, columns]) = shape.split_last_chunk().expect("a matrix");
    let columns = columns.next_multiple_of(storage.packing());
    let [depth, width] = if transposed { [rows, columns] } else { [columns, rows] };
    let (weight, scale) = storage.fill(draw, &[stack, &[rows, columns]].concat(), 1, depth);
    case.set("x", draw.floats(&[leading, stack, &[depth]].concat()))
        .set("weight", weight)
        .set("scale", scale)
        .set("bias", bias(draw, &[stack, &[width]].concat()))
        .set("transposed", transposed);
}

/// The storages are those of `gate_up` and `down`. The sizes are T, P, E, H and I, the last two rounded up likewise.
pub fn experts_of(draw: &mut Draw, case: &mut Case, storages: [Storage; 2], sizes: [usize; 5], is_silu: bool) {
    let [tokens, slots, count, hidden, width] = sizes;
    let (hidden, width) =
        (hidden.next_multiple_of(storages[0].packing()), width.next_multiple_of(storages[1].packing()));
    let (gate_up, gate_up_scale) =
        storages[0].fill(draw, &[count, 2 * width, hidden], 1 + usize::from(is_silu), hidden);
    let (down, down_scale) = storages[1].fill(draw, &[count, hidden, width], 1, width);
    let id = |_| if count == 0 || draw.one_in(7) { -1 } else { draw.rng.i64(0..count as i64) };
    let (ids, dtype): (Vec<_>, _) = ((0..tokens * slots).map(id).collect(), draw.pick(&[Bf16, F16, F32, F64]));
    case.set("x", draw.floats(&[tokens, hidden]))
        .set("topk_ids", draw.integers(&[tokens, slots], ids))
        .set("topk_weights", draw.floats_of(dtype, &[tokens, slots]))
        .set("gate_up", gate_up)
        .set("gate_up_scale", gate_up_scale)
        .set("gate_up_bias", bias(draw, &[count, 2 * width]))
        .set("down", down)
        .set("down_scale", down_scale)
        .set("down_bias", bias(draw, &[count, hidden]))
        .set("activation", if is_silu { "silu" } else { "swigluoai" })
        .set("has_limit", draw.rng.bool())
        .set("limit", draw.pick(&[0.3, 1.0, 2.0, 7.0]));
    if case.has("grad") {
        let dtype = draw.pick(FLOATS);
        case.set("grad", draw.floats_of(dtype, &[tokens, hidden]));
    }
}

/// Tokens, and a matrix's two sides, for a call in which each token meets `uses` of `count` matrices.
fn sizes(draw: &mut Draw, uses: usize, count: usize) -> [usize; 3] {
    let (work, most_elements) = match draw.size {
        Size::Tiny => (0..3000, 1500),
        Size::Crowded => return [1100, draw.extent(), draw.extent()],
        Size::Edges => (0..300_000, 40_000),
        Size::Large => (6_000_000..8_000_000, 400_000),
    };
    let side = |draw: &mut Draw| match (draw.size, draw.one_in(4)) {
        // Only rows longer than 32 have several scales.
        (Size::Tiny, true) => draw.pick(&[32, 33, 64, 66]),
        (Size::Edges | Size::Large, true) => draw.pick(&[512, 1024]) + draw.pick(&[0, 1, 2, 34]) - 1,
        _ => draw.extent(),
    };
    loop {
        let tokens = if draw.one_in(3) { draw.extent() } else { draw.pick(&[1, 1, 2, 3, 4, 5, 64, 65]) };
        let (rows, columns) = (side(draw), side(draw));
        if work.contains(&(tokens * uses * rows * columns)) && count * rows * columns <= most_elements {
            return [tokens, rows, columns].map(|size| draw.or_empty(size));
        }
    }
}

pub fn linear(draw: &mut Draw, case: &mut Case) {
    let (storage, count, transposed) = (Storage::draw(draw), draw.pick(&[1, 1, 1, 2, 3]), draw.one_in(3));
    let [tokens, rows, columns] = sizes(draw, count, count);
    let shape =
        if count > 1 || draw.one_in(6) { vec![draw.or_empty(count), rows, columns] } else { vec![rows, columns] };
    let leading = match draw.rng.u8(..4) {
        0 if tokens == 1 => vec![],
        1 if tokens.is_multiple_of(2) => vec![2, 1, tokens / 2],
        _ => vec![tokens],
    };
    linear_of(draw, case, storage, &leading, &shape, transposed);
}

pub fn experts(draw: &mut Draw, case: &mut Case) {
    let (storages, is_silu) = ([Storage::draw(draw), Storage::draw(draw)], draw.rng.bool());
    let (slots, count) = (draw.pick(&[1, 2, 2, 3, 5]), draw.pick(&[1, 2, 3, 6]));
    // An expert has three matrices of H by I.
    let [tokens, hidden, width] = sizes(draw, 3 * slots, 3 * count);
    let [slots, count] = [slots, count].map(|size| draw.or_empty(size));
    experts_of(draw, case, storages, [tokens, slots, count, hidden, width], is_silu);
}
