//! How a product's operands lie in a grid's 32-bit slots. Operators say what they multiply, and never learn how.

use mie_core::{DType, Stacked};
use mie_simd::Isa;

use super::{Product, Transposer};
use crate::grid::Format;
use crate::{Arena, Grid};

/// Makes the two operands of a product of the caller's rows.
#[derive(Debug, Clone, Copy)]
pub struct Packing {
    pub(super) isa: Isa,
    pub(crate) format: Format,
}

impl Packing {
    /// The fastest for two inputs of `dtype`, where the depth is made of rows of `sizes`.
    #[inline]
    pub fn of(isa: Isa, dtype: DType, sizes: &[usize]) -> Self {
        let in_pairs = isa.has_pairs() && dtype == DType::Bf16 && sizes.iter().all(|size| size.is_multiple_of(2));
        Self { isa, format: if in_pairs { Format::Pairs } else { Format::F32 } }
    }

    /// Whether operands stay bf16.
    #[inline]
    pub fn is_narrow(self) -> bool {
        self.format == Format::Pairs
    }

    #[inline]
    pub fn bytes(self, depth: usize) -> usize {
        self.format.slots(depth) * size_of::<f32>()
    }

    /// The left operand.
    pub fn rows<'a>(self, arena: &mut Arena<'a>, rows: usize, depth: usize) -> Grid<'a> {
        Grid::new(arena, rows, self.format.slots(depth)).holding(self.format)
    }

    /// Room for the same rows as f32, for a product with f32 weights. `None` if [`Self::rows`] serves that too.
    pub fn wide_rows<'a>(self, arena: &mut Arena<'a>, rows: usize, columns: usize) -> Option<Grid<'a>> {
        (self.format != Format::F32).then(|| Grid::new(arena, rows, columns))
    }

    /// The right operand, with room for `lanes` of the caller's rows.
    pub fn panels<'a>(self, arena: &mut Arena<'a>, lanes: usize, depth: usize) -> Panels<'a> {
        let grid = Grid::panels(arena, self.isa, lanes.div_ceil(self.isa.panel_width()), self.format.slots(depth));
        Panels { grid: grid.holding(self.format), depth, factor: 1.0 }
    }
}

/// Rows of the caller's, transposed so that each is a lane.
pub struct Panels<'a> {
    grid: Grid<'a>,
    depth: usize,
    /// The part of the scale that the panels do not hold: pairs would have to round it in.
    factor: f32,
}

impl Panels<'_> {
    /// Packs `scale * source` into panel `at`, from element `first` of the depth. All panels in use share one scale.
    #[inline(always)]
    pub fn load<'s>(
        &mut self,
        transposer: &mut Transposer,
        [at, first]: [usize; 2],
        source: impl Into<Stacked<'s>>,
        scale: f32,
    ) {
        let (format, mut panel) = (self.grid.format, self.grid.panel(at, self.depth));
        let packed_scale;
        (packed_scale, self.factor) = if format == Format::F32 { (scale, 1.0) } else { (1.0, scale) };
        transposer.load_scaled(&source.into(), packed_scale, &mut panel.from(format.slots(first), 0));
    }

    pub fn clear(&mut self, at: usize) {
        self.grid.panel(at, self.depth).fill(0.0);
    }

    /// The first `rows` of `left` times the first `lanes` of panel `at`.
    #[inline]
    pub fn product<'p>(&'p self, at: usize, left: &'p Grid, [rows, lanes]: [usize; 2]) -> Product<'p> {
        let right = self.grid.at(at * self.grid.format.slots(self.depth), 0);
        Product { right, factor: self.factor, ..Product::new(left, &self.grid, [rows, self.depth, lanes]) }
    }
}
