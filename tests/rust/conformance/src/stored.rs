//! Rows that are quantised, in parts or packed, as references read them and generators make them.

use std::cell::Cell;
use std::rc::Rc;

use mie_ops::MIE_LAYOUT_PA_BSND;

use crate::DType::{self, *};
use crate::dtype::{FLOATS, QUANTISED, SCALES};
use crate::{Array, Case};

/// The first byte of a part in its row, its elements and their dtype.
pub type Part = (usize, usize, DType);

#[derive(Clone, Copy)]
pub struct Packing {
    pub width: usize,
    /// In a page, the bytes of every row from here on follow all the earlier ones.
    pub split: usize,
    /// Values, scales and rope.
    pub parts: [Part; 3],
}

impl Packing {
    pub fn named(name: &str, buffer: DType, activations: DType) -> Self {
        let (width, split, parts) = match &*name.to_lowercase() {
            "index_fp8" => (132, 128, [(0, 128, F8), (128, 1, F32), (0, 0, Bf16)]),
            "mla_fp8" => (656, 656, [(0, 512, F8), (512, 4, F32), (528, 64, Bf16)]),
            "npu_mla" => {
                assert!(QUANTISED.contains(&buffer) && activations.size() == 2);
                (656, 656, [(0, 512, buffer), (640, 4, F32), (512, 64, activations)])
            }
            "v4_fp8" => (584, 576, [(0, 448, F8), (576, 7, E8M0), (448, 64, Bf16)]),
            "npu_v4" => (608, 608, [(128, 448, F8), (576, 7, Bf16), (0, 64, Bf16)]),
            "v41_fp8" => (528, 528, [(0, 512, F8), (512, 16, E8M0), (0, 0, Bf16)]),
            _ => panic!("{name} is no format"),
        };
        Self { width, split, parts }
    }

    /// `mla_fp8` for a model without RoPE, whose rows may leave out the rope's bytes.
    pub fn without_rope(self, width: usize) -> Self {
        assert!([528, 656].contains(&width));
        Self { width, split: width, parts: [self.parts[0], self.parts[1], (528, 0, Bf16)] }
    }

    /// The token and the byte of a `[.., page, 1, width]` buffer that hold a byte of a token's row.
    pub fn place(&self, page: usize, token: usize, byte: usize) -> [usize; 2] {
        let rest = self.width - self.split;
        let at = if byte < self.split {
            token * self.split + byte
        } else {
            page * self.split + token * rest + byte - self.split
        };
        [at / self.width, at % self.width]
    }
}

/// A cache as `[items, tokens, heads, size]` views.
#[derive(Clone)]
pub struct Stored {
    /// The whole buffer, if it is packed.
    pub rows: Array,
    pub scale: Option<Array>,
    pub rope: Option<Array>,
    pub packing: Option<Packing>,
    /// Whether a scale that was read is so large that f32 may overflow where f64 does not.
    pub is_wild: Rc<Cell<bool>>,
}

/// A scale for each tile of `rows`, with that axis.
pub fn by_tile(scale: &Array, rows: &Array) -> Array {
    let last = rows.shape().len() - 1;
    let scale = if scale.of(SCALES).shape().len() == last { scale.with_axis(last) } else { scale.clone() };
    assert!(scale.shape().len() == last + 1 && scale.shape()[..last] == rows.shape()[..last]);
    assert!(scale.shape()[last] > 0 && rows.shape()[last].is_multiple_of(scale.shape()[last]));
    scale
}

pub fn scale_value(dtype: DType, value: f64) -> f64 {
    if dtype == U8 { E8M0.decode(value as u64) } else { value }
}

impl Stored {
    pub fn plain(rows: Array) -> Self {
        Self { rows, scale: None, rope: None, packing: None, is_wild: Rc::default() }
    }

    /// From the arguments of those names, where the operator has them. `formats` are those that it takes.
    pub fn new(
        case: &Case,
        [rows, scale, rope, format]: [&str; 4],
        formats: &[&str],
        layout: i64,
        activations: DType,
    ) -> Self {
        let (given, scale, rope) = (case.tensor(rows), case.optional(scale), case.optional(rope));
        let (plain, format) =
            (Self::plain(given.as_bsnd(layout, 0)), if case.has(format) { case.text(format) } else { "" });
        if !format.is_empty() {
            let mut packing = Packing::named(format, given.of(&[U8, I8, F8]).dtype, activations);
            let channels = |name| case.optional(name).map_or(0, |rows| rows.shape()[rows.shape().len() - 1]);
            let has_rope = if case.has("x") { channels("x") > 512 } else { channels("query_rope") > 0 };
            if format.eq_ignore_ascii_case("mla_fp8") && !has_rope {
                packing = packing.without_rope(plain.rows.shape()[3]);
            }
            assert!(formats.contains(&&*format.to_lowercase()) && scale.or(rope).is_none());
            assert!(
                plain.rows.shape()[2..] == [1, packing.width]
                    && (packing.split == packing.width || layout == MIE_LAYOUT_PA_BSND)
            );
            return Self { packing: Some(packing), ..plain };
        }
        given.of(if scale.is_some() { QUANTISED } else { FLOATS });
        let rope = rope.map(|rope| rope.of(FLOATS).as_bsnd(layout, 0));
        assert!(rope.iter().all(|rope| rope.shape()[..3] == plain.rows.shape()[..3]));
        Self { scale: scale.map(|scale| by_tile(scale, given).as_bsnd(layout, 0)), rope, ..plain }
    }

    pub fn is_quantised(&self) -> bool {
        self.scale.is_some() || self.packing.is_some()
    }

    /// The elements and dtype of the values, the scales and the rope.
    pub fn parts(&self) -> [(usize, DType); 3] {
        let views = [Some(&self.rows), self.scale.as_ref(), self.rope.as_ref()];
        let apart = views.map(|view| view.map_or((0, F32), |view| (view.shape()[3], view.dtype)));
        self.packing.map_or(apart, |packing| packing.parts.map(|(_, count, dtype)| (count, dtype)))
    }

    fn part(&self, part: usize, index @ &[item, token, _]: &[usize; 3]) -> Vec<f64> {
        let Some(packing) = &self.packing else {
            let view = [Some(&self.rows), self.scale.as_ref(), self.rope.as_ref()][part];
            let value = |view: &Array, value| if part == 1 { scale_value(view.dtype, value) } else { value };
            return view.map_or(Vec::new(), |view| view.row(index).into_iter().map(|raw| value(view, raw)).collect());
        };
        let (start, count, dtype) = packing.parts[part];
        let byte = |byte| {
            let [token, byte] = packing.place(self.rows.shape()[1], token, byte);
            self.rows.dtype.encode(self.rows.at(&[item, token, 0, byte])) as u8
        };
        dtype.to_values(&(start..start + count * dtype.size()).map(byte).collect::<Vec<_>>())
    }

    fn watched(&self, values: Vec<f64>) -> Vec<f64> {
        self.is_wild.set(self.is_wild.get() || (self.is_quantised() && values.iter().any(|value| value.abs() > 1e12)));
        values
    }

    pub fn codes(&self, index: &[usize; 3]) -> Vec<f64> {
        self.part(0, index)
    }

    pub fn scales(&self, index: &[usize; 3]) -> Vec<f64> {
        self.watched(self.part(1, index))
    }

    /// Without the rope.
    pub fn values(&self, index: &[usize; 3]) -> Vec<f64> {
        let (mut values, scales) = (self.codes(index), self.scales(index));
        let tile = values.len() / scales.len().max(1);
        values.chunks_mut(tile).zip(scales).for_each(|(tile, scale)| tile.iter_mut().for_each(|value| *value *= scale));
        values
    }

    pub fn row(&self, index: &[usize; 3]) -> Vec<f64> {
        [self.values(index), self.watched(self.part(2, index))].concat()
    }
}
