//! Rows as engines keep them: values, their scales and a rope, apart or packed into one buffer, in order or in pages.

use std::fmt;
use std::ops::{Deref, Range};

use crate::check::{BatchSize, named, shape_of};
use crate::totals::spans_from_lengths;
use crate::{DType, Layout, Read, Result, Span, Tensor, ensure, invalid, limits, try_collect};

/// `[items, tokens, heads, size]` views that stand for the row `rows[d] * scale[d / tile]`, followed by `rope`.
#[derive(Debug, Clone, Copy)]
pub struct Parts<'a, Access = Read> {
    pub rows: Tensor<'a, Access>,
    /// Present exactly if `rows` is quantised. Its last axis counts tiles.
    pub scale: Option<Tensor<'a, Access>>,
    pub rope: Option<Tensor<'a, Access>>,
}

impl<'a, Access: Copy> Parts<'a, Access> {
    pub fn plain(rows: Tensor<'a, Access>) -> Self {
        Self { rows, scale: None, rope: None }
    }

    /// Channels in a row, the rope's included.
    pub fn width(&self) -> usize {
        self.rows.size(3) + self.rope.as_ref().map_or(0, |rope| rope.size(3))
    }
}

/// The order of a packed cache's bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    IndexFp8,
    MlaFp8,
    NpuMla,
    V4Fp8,
    NpuV4,
    V41Fp8,
}

/// One part's first byte in a row, its elements, and their dtype unless the call's tensors decide that.
type Field = (usize, usize, Option<DType>);

struct Packing {
    name: &'static str,
    /// Bytes per token.
    width: usize,
    /// A page holds this much of every row, and only then the rest of every row.
    first_region: usize,
    values: Field,
    scale: Field,
    rope: Option<Field>,
}

impl Format {
    pub const ALL: &[Self] = &[Self::IndexFp8, Self::MlaFp8, Self::NpuMla, Self::V4Fp8, Self::NpuV4, Self::V41Fp8];

    fn packing(self) -> Packing {
        let [e4m3, e8m0, bf16, f32] = [DType::F8E4M3, DType::E8M0, DType::Bf16, DType::F32].map(Some);
        let (name, width, first_region, values, scale, rope) = match self {
            Self::IndexFp8 => ("index_fp8", 132, 128, (0, 128, e4m3), (128, 1, f32), None),
            Self::MlaFp8 => ("mla_fp8", 656, 656, (0, 512, e4m3), (512, 4, f32), Some((528, 64, bf16))),
            Self::NpuMla => ("npu_mla", 656, 656, (0, 512, None), (640, 4, f32), Some((512, 64, None))),
            Self::V4Fp8 => ("v4_fp8", 584, 576, (0, 448, e4m3), (576, 7, e8m0), Some((448, 64, bf16))),
            Self::NpuV4 => ("npu_v4", 608, 608, (128, 448, e4m3), (576, 7, bf16), Some((0, 64, bf16))),
            Self::V41Fp8 => ("v41_fp8", 528, 528, (0, 512, e4m3), (512, 16, e8m0), None),
        };
        Packing { name, width, first_region, values, scale, rope }
    }

    /// The empty name is no format.
    pub(crate) fn named(argument: &str, name: &str, options: &[Self]) -> Result<Option<Self>> {
        if name.is_empty() {
            return Ok(None);
        }
        named(argument, name, options).map(Some).map_err(|error| error.hint("or empty, for rows that are not packed"))
    }

    /// Takes an `[items, tokens, 1, bytes]` view apart.
    #[inline(always)]
    fn parts<'a, Access: Copy>(
        self,
        buffer: Tensor<'a, Access>,
        layout: Layout,
        activations: &Tensor,
    ) -> Result<Parts<'a, Access>> {
        let (Packing { width, first_region, values, scale, rope, .. }, name) = (self.packing(), buffer.name());
        let own_dtypes = [DType::U8, DType::I8, DType::F8E4M3];
        buffer.expect_dtype(if values.2.is_some() { &own_dtypes } else { &own_dtypes[1..] })?;
        buffer.expect_size(2, "head count", 1..=1)?;
        // A model without RoPE may leave out the bytes of the rope.
        let (width, first_region, rope) = match rope {
            Some((start, ..)) if self == Self::MlaFp8 && buffer.size(3) == start => (start, start, None),
            _ => (width, first_region, rope),
        };
        buffer.expect_size(3, "row size", width..=width)?;
        if rope.is_some_and(|(.., dtype)| dtype.is_none()) {
            activations.expect_dtype(&[DType::Bf16, DType::F16])?;
        }
        let (by_page, strides) = (first_region < width, buffer.strides());
        ensure!(
            !by_page || layout == Layout::PaBsnd,
            "{name} is not paged, but must be, as its scales follow each page"
        );
        ensure!(
            strides[3] == 1 && (!by_page || strides[1] == width as isize),
            "{name} steps by {} bytes along a row and {} between rows, but each {} must be contiguous",
            strides[3],
            strides[1],
            if by_page { "page" } else { "row" }
        );
        let field = |(start, count, dtype): Field, given: DType| {
            let (offset, pitch) = match start.checked_sub(first_region) {
                _ if !by_page => (start, None),
                Some(later) => (buffer.size(1) * first_region + later, Some(width - first_region)),
                None => (start, Some(first_region)),
            };
            buffer.reinterpret(offset, pitch, dtype.unwrap_or(given), count)
        };
        Ok(Parts {
            rows: field(values, buffer.dtype())?,
            scale: Some(field(scale, DType::F32)?),
            rope: if let Some(rope) = rope { Some(field(rope, activations.dtype())?) } else { None },
        })
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.packing().name)
    }
}

/// The arguments that give one cache, some with their names.
pub(crate) struct Given<'a, 'b, Access = Read> {
    pub rows: &'b Tensor<'a, Access>,
    pub scale: (&'static str, Option<Tensor<'a, Access>>),
    pub rope: Option<Tensor<'a, Access>>,
    pub format: (&'static str, Option<Format>),
}

impl<'a, Access: Copy> Given<'a, '_, Access> {
    /// `rows` is known to fit `layout`. Rows that are not quantised may have any of `floats`.
    pub fn check(&self, layout: Layout, activations: &Tensor, floats: &[DType]) -> Result<Parts<'a, Access>> {
        let Self { rows, scale: (scale_name, ref scale), ref rope, format: (format_name, format) } = *self;
        let (name, dtype, view) = (rows.name(), rows.dtype(), layout.view(*rows, 0));
        if let Some(format) = format {
            let parts = match scale.as_ref().or(rope.as_ref()) {
                Some(extra) => Err(invalid!("{} is given, but must not be, as {name} holds it", extra.name())),
                None => format.parts(view, layout, activations),
            };
            return parts.map_err(|error| error.hint(format_args!("{format_name} is {format}")));
        }
        let is_quantised = DType::QUANTISED.contains(&dtype);
        let packed = format_args!("for a packed cache, name its {format_name}");
        ensure!(
            dtype != DType::U8,
            "{name} has dtype uint8, but without a format it must hold floats, int8 or float8_e4m3fn; {packed}"
        );
        ensure!(
            !is_quantised || scale.is_some(),
            "{name} has dtype {dtype}, but {scale_name} is missing, which quantised rows need; {packed}"
        );
        match floats {
            _ if is_quantised => {}
            [_] => rows.expect_dtype_of(activations)?,
            _ if floats.contains(&dtype) => {}
            _ => rows.expect_dtype(&[floats, DType::QUANTISED].concat())?,
        }
        ensure!(
            is_quantised || scale.is_none(),
            "{scale_name} is given, but {name} has dtype {dtype}, and only int8 and float8_e4m3fn take a scale"
        );
        let rope = rope.map(|rope| rope.expect_dtype(DType::FLOATS).and_then(|()| beside(rope, rows, layout, 0)));
        Ok(Parts {
            rows: view,
            scale: scale.map(|scale| check_scale(scale, rows, layout)).transpose()?,
            // A model without rope splits off no channels, and that is the same as passing none.
            rope: rope.transpose()?.filter(|rope| rope.size(3) > 0),
        })
    }
}

/// Checks a tensor that differs from `like` in its head size at most, and gives its view.
pub(crate) fn beside<'a, Access: Copy>(
    tensor: Tensor<'a, Access>,
    like: &Tensor<Access>,
    layout: Layout,
    least_size: usize,
) -> Result<Tensor<'a, Access>> {
    let view = layout.checked_view(tensor, 0)?;
    tensor.expect_shape(&like.shape().with(like.rank() - 1, tensor.last_size()), shape_of(like))?;
    view.expect_size(3, "head size", least_size..=limits::HEAD_SIZE)?;
    Ok(view)
}

/// The axis of tiles may be absent, for one.
pub(crate) fn check_scale<'a, Access: Copy>(
    scale: Tensor<'a, Access>,
    rows: &Tensor<Access>,
    layout: Layout,
) -> Result<Tensor<'a, Access>> {
    scale.expect_dtype(&[DType::F32, DType::F16, DType::Bf16, DType::E8M0, DType::U8])?;
    let (last, size) = (rows.rank() - 1, rows.last_size());
    let tiles = if scale.rank() > last { scale.last_size() } else { 1 };
    let shape = rows.shape().with(last, tiles);
    scale.expect_shape(&shape[..last + usize::from(scale.rank() > last)], shape_of(rows))?;
    ensure!(
        tiles > 0 && size.is_multiple_of(tiles),
        "{} has {tiles} tiles, but must have a divisor of the head size of {}, {size}",
        scale.name(),
        rows.name()
    );
    let view = layout.view(if scale.rank() > last { scale } else { scale.unsqueeze(last) }, 0);
    Ok(if view.dtype() == DType::U8 { view.bytes_as(DType::E8M0) } else { view })
}

/// Keys or values, stored in order or in pages.
#[derive(Debug, Clone, Copy)]
pub struct Cache<'a> {
    /// Each `[items or pages, tokens, heads, size]`.
    pub parts: Parts<'a>,
    /// `[B, pages per sequence]`
    pub table: Option<Tensor<'a>>,
}

impl<'a> Deref for Cache<'a> {
    type Target = Parts<'a>;

    fn deref(&self) -> &Parts<'a> {
        &self.parts
    }
}

impl<'a> Cache<'a> {
    pub(crate) fn unpaged(parts: Parts<'a>) -> Self {
        Self { parts, table: None }
    }

    pub(crate) fn paged(parts: Parts<'a>, table: Tensor<'a>, batch: BatchSize) -> Result<Self> {
        table.expect_table(batch).map(|()| Self { parts, table: Some(table) })
    }

    /// The most tokens that one sequence can have.
    pub fn capacity(&self) -> usize {
        self.table.map_or(1, |table| table.size(1)).saturating_mul(self.rows.size(1))
    }

    /// Spans from one length per sequence, or else of whole items.
    pub(crate) fn spans(&self, lengths: Option<&Tensor>) -> Result<Vec<Span>> {
        let Some(lengths) = lengths else {
            return try_collect((0..self.rows.size(0)).map(|item| Ok(Span { item, start: 0, len: self.rows.size(1) })));
        };
        let bound = self.table.unwrap_or(self.rows).name();
        spans_from_lengths(lengths.name(), lengths.line(0).ints(0), self.capacity(), bound)
    }

    /// Checks the table entries through which `positions` are read, and no others.
    pub(crate) fn check_pages(&self, span: &Span, positions: Range<usize>) -> Result<()> {
        let Some(table) = self.table.as_ref().filter(|_| !positions.is_empty()) else { return Ok(()) };
        let (entries, pages, page_size) = (table.matrix(&[]), self.rows.size(0), self.rows.size(1));
        let entries = entries.slice_rows(span.item..span.item + 1).slice_columns(0..positions.end.div_ceil(page_size));
        if let Some(entry) = entries.find_outside(positions.start / page_size, 0..pages as i64) {
            let (name, item, cache, page) = (table.name(), span.item, self.rows.name(), entries.int(0, entry));
            return Err(invalid!("{name}[{item}][{entry}] is {page}, but {cache} has {pages} blocks"));
        }
        Ok(())
    }

    /// Refuses a length that runs on into a table's unused entries, which are all alike. A row that names one block
    /// throughout is an engine's warm-up. `lengths` names the argument.
    pub(crate) fn check_extent(&self, span: &Span, lengths: &str) -> Result<()> {
        let Some(table) = self.table.as_ref().filter(|_| span.len > 0) else { return Ok(()) };
        let (item, last) = (span.item, (span.len - 1) / self.rows.size(1));
        let entries = table.matrix(&[]).slice_rows(item..item + 1);
        let block = entries.int(0, last);
        if !(0..self.rows.size(0) as i64).contains(&block) || entries.find_outside(0, block..block + 1).is_none() {
            return Ok(());
        }
        let Some(earlier) = entries.ints(0).take(last).position(|entry| entry == block) else { return Ok(()) };
        Err(invalid!(
            "{lengths}[{item}] gives {} rows, but {}[{item}] has block {block} both at entry {earlier} and at entry \
             {last}, where they end; a length must not reach a table's unused entries",
            span.len,
            table.name()
        ))
    }

    /// Gives the item of `rows`, and the token in it, of a position.
    #[inline]
    pub fn locator(&self, span: Span) -> impl Fn(usize) -> [usize; 2] + use<'a> {
        // Both are below 2^31, and a narrow division is quicker.
        let (table, page_size) = (self.table.as_ref().map(|table| table.matrix(&[])), self.rows.size(1) as u32);
        move |position| match &table {
            Some(table) => {
                let position = position as u32;
                let entry =
                    if page_size.is_power_of_two() { position >> page_size.ilog2() } else { position / page_size };
                let token = position - entry * page_size;
                [table.int(span.item, entry as usize) as usize, token as usize]
            }
            None => [span.item, span.start + position],
        }
    }

    /// The stretches of `positions` that lie together, each as an item of `rows` and a range of its tokens.
    #[inline]
    pub fn runs(&self, span: Span, positions: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> + use<'a> {
        let (table, page_size) = (self.table.as_ref().map(|table| table.matrix(&[])), self.rows.size(1));
        let Range { mut start, end } = positions;
        std::iter::from_fn(move || {
            if start >= end {
                return None;
            }
            let (item, first) = match &table {
                Some(table) => (table.int(span.item, start / page_size) as usize, start % page_size),
                None => (span.item, span.start + start),
            };
            let len = (end - start).min(page_size - first);
            start += len;
            Some((item, first..first + len))
        })
    }
}
