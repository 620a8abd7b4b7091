//! The arguments of `sparse_flash_mla`, which make a [`Window`].

use super::window::{Side, Window, check_indices, check_sinks};
use crate::cache::Given;
use crate::check::{BatchSize, absent, finite, in_range, mode, one_of, shape_of};
use crate::{Cache, DType, Format, Layout, Operator, Placement, Result, Tensor, ensure, invalid, limits};

#[derive(Debug, Clone, Copy)]
pub struct Args<'a> {
    pub q: Tensor<'a>,
    pub ori_kv: Option<Tensor<'a>>,
    pub cmp_kv: Option<Tensor<'a>>,
    pub ori_sparse_indices: Option<Tensor<'a>>,
    pub cmp_sparse_indices: Option<Tensor<'a>>,
    pub ori_block_table: Option<Tensor<'a>>,
    pub cmp_block_table: Option<Tensor<'a>>,
    pub cu_seqlens_q: Option<Tensor<'a>>,
    pub cu_seqlens_ori_kv: Option<Tensor<'a>>,
    pub cu_seqlens_cmp_kv: Option<Tensor<'a>>,
    pub seqused_q: Option<Tensor<'a>>,
    pub seqused_ori_kv: Option<Tensor<'a>>,
    pub seqused_cmp_kv: Option<Tensor<'a>>,
    pub cmp_residual_kv: Option<Tensor<'a>>,
    pub ori_topk_length: Option<Tensor<'a>>,
    pub cmp_topk_length: Option<Tensor<'a>>,
    pub sinks: Option<Tensor<'a>>,
    pub softmax_scale: f64,
    pub cmp_ratio: i64,
    pub ori_mask_mode: i64,
    pub cmp_mask_mode: i64,
    pub ori_win_left: i64,
    pub ori_win_right: i64,
    pub layout_q: Layout,
    pub layout_kv: Layout,
    pub topk_value_mode: i64,
    pub return_softmax_lse: bool,
    pub ori_scale: Option<Tensor<'a>>,
    pub ori_rope: Option<Tensor<'a>>,
    pub cmp_scale: Option<Tensor<'a>>,
    pub cmp_rope: Option<Tensor<'a>>,
    pub kv_format: &'a str,
    pub skip_holes: Option<bool>,
}

/// One side's scale, table, offsets and lengths, which are named when they are missing; then its rope, its lists and
/// their lengths.
type SideArgs<'a, 'b> = ([&'static str; 4], [&'b Option<Tensor<'a>>; 7]);

const MASKS: [(i64, &str); 3] = [(0, "no mask"), (3, "causal"), (4, "a causal window")];

/// `tensor` must be given if `layout` is `needs`, and unless it is `optional`, must not be otherwise.
fn goes_with(name: &str, tensor: &Option<Tensor>, chosen: (&str, Layout), needs: Layout, optional: bool) -> Result<()> {
    let (chosen_by, layout) = chosen;
    ensure!(
        tensor.is_some() || layout != needs,
        "{name} is missing, but layout {needs} needs it; {chosen_by} is {layout}"
    );
    ensure!(
        tensor.is_none() || layout == needs || optional,
        "{name} is given, but {chosen_by} is {layout}, not {needs}"
    );
    Ok(())
}

impl<'a> Args<'a> {
    pub fn check(&self) -> Result<Window<'a>> {
        let Self { layout_q, layout_kv, .. } = *self;
        one_of("layout_q", layout_q, Layout::DEEPSEEK_QUERY)?;
        one_of("layout_kv", layout_kv, &[layout_q, Layout::PaBsnd])
            .map_err(|error| error.hint(format_args!("layout_q is {layout_q}")))?;
        let queries = layout_q.chosen_view("layout_q", self.q, 0)?;
        queries.expect_dtype(DType::FLOATS)?;
        queries.expect_size(2, "head count", 1..=limits::HEADS)?;
        queries.expect_size(3, "head size", 1..=limits::HEAD_SIZE)?;
        goes_with("cu_seqlens_q", &self.cu_seqlens_q, ("layout_q", layout_q), Layout::Tnd, false)?;
        let batch = self.cu_seqlens_q.as_ref().map_or(Ok(BatchSize::of_padded(&queries)), BatchSize::of_offsets)?;
        [&self.seqused_q, &self.cmp_residual_kv]
            .into_iter()
            .flatten()
            .try_for_each(|given| given.expect_integers(batch))?;
        self.sinks.iter().try_for_each(|sinks| check_sinks(sinks, &queries))?;
        mode("topk_value_mode", self.topk_value_mode, &[(1, "lists hold positions")])?;
        finite("softmax_scale", self.softmax_scale)?;
        let format = Format::named("kv_format", self.kv_format, &[Format::V4Fp8, Format::NpuV4, Format::V41Fp8])?;

        let (ratio, window) = (in_range("cmp_ratio", self.cmp_ratio, 1..=limits::TOKENS)?, self.window()?);
        let causal = mode("cmp_mask_mode", self.cmp_mask_mode, &MASKS[..2])? != 0;
        let [original, compressed] = self.sides();
        let given = self.ori_kv.ok_or_else(|| invalid!("ori_kv is missing, but every call needs it"))?;
        let original = Side { causal: self.ori_mask_mode != 0, window, ..self.side(given, original, format, batch)? };
        let compressed = match self.cmp_kv {
            Some(given) => Some(Side { causal, ratio, ..self.side(given, compressed, format, batch)? }),
            None => absent(compressed.1.into_iter().chain([&self.cmp_residual_kv]), "cmp_kv").map(|()| None)?,
        };
        ensure!(
            !original.causal || compressed.is_none_or(|side| side.causal || ratio == 1 || side.indices.is_some()),
            "cmp_mask_mode is 0, but must be 3, as ori_mask_mode is {} and queries would see later tokens through \
             cmp_kv; for rows that every query sees, leave cmp_ratio at 1",
            self.ori_mask_mode
        );
        Ok(Window {
            operator: Operator::SparseFlashMla,
            batch: batch.count,
            layouts: [layout_q, layout_kv],
            queries,
            placement: Placement { offsets: self.cu_seqlens_q, lengths: self.seqused_q },
            original,
            compressed,
            format,
            residual: self.cmp_residual_kv,
            sinks: self.sinks,
            mask: None,
            scale: self.softmax_scale,
            returns_lse: self.return_softmax_lse,
            skip_holes: self.skip_holes,
        })
    }

    /// The keys in a window, the query's own included.
    fn window(&self) -> Result<Option<usize>> {
        let Self { ori_mask_mode, ori_win_left: left, ori_win_right: right, .. } = *self;
        if mode("ori_mask_mode", ori_mask_mode, &MASKS)? == 4 {
            ensure!(left >= -1, "ori_win_left is {left}, but must be at least 0, or -1 for no limit");
            ensure!(right == 0, "ori_win_right is {right}, but must be 0, as ori_mask_mode is 4");
            return Ok(usize::try_from(left).ok().map(|left| left.min(limits::TOKENS) + 1));
        }
        for (name, value) in [("ori_win_left", left), ("ori_win_right", right)] {
            ensure!(
                value == -1,
                "{name} is {value}, but must be -1, as ori_mask_mode is {ori_mask_mode}; 4 has a window"
            );
        }
        Ok(None)
    }

    #[rustfmt::skip]
    fn sides(&self) -> [SideArgs<'a, '_>; 2] {
        [
            (
                ["ori_scale", "ori_block_table", "cu_seqlens_ori_kv", "seqused_ori_kv"],
                [&self.ori_scale, &self.ori_block_table, &self.cu_seqlens_ori_kv, &self.seqused_ori_kv,
                 &self.ori_rope, &self.ori_sparse_indices, &self.ori_topk_length],
            ),
            (
                ["cmp_scale", "cmp_block_table", "cu_seqlens_cmp_kv", "seqused_cmp_kv"],
                [&self.cmp_scale, &self.cmp_block_table, &self.cu_seqlens_cmp_kv, &self.seqused_cmp_kv,
                 &self.cmp_rope, &self.cmp_sparse_indices, &self.cmp_topk_length],
            ),
        ]
    }

    /// A side without a mask.
    fn side(
        &self,
        given: Tensor<'a>,
        args: SideArgs<'a, '_>,
        format: Option<Format>,
        batch: BatchSize,
    ) -> Result<Side<'a>> {
        let (names, [scale, table, offsets, lengths, rope, indices, list_lengths]) = args;
        let (q, layout, chosen) = (&self.q, self.layout_kv, ("layout_kv", self.layout_kv));
        let view = layout.chosen_view("layout_kv", given, 0)?;
        view.expect_size(2, "head count", 1..=1)?;
        let parts = Given { rows: &given, scale: (names[0], *scale), rope: *rope, format: ("kv_format", format) }
            .check(layout, q, &[q.dtype()])?;
        parts.rows.expect_size(3, "head size", 1..=limits::HEAD_SIZE)?;
        ensure!(
            parts.width() == q.last_size(),
            "{} has rows of {} channels{}, but must match the head size of q, {}",
            given.name(),
            parts.width(),
            rope.map_or(String::new(), |rope| format!(" with those of {}", rope.name())),
            q.last_size()
        );
        goes_with(names[1], table, chosen, Layout::PaBsnd, false)?;
        goes_with(names[2], offsets, chosen, Layout::Tnd, false)?;
        goes_with(names[3], lengths, chosen, Layout::PaBsnd, true)?;
        if layout == Layout::Bsnd {
            view.expect_size_of(0, "batch size", q)?;
        }
        if let Some(offsets) = offsets {
            offsets.expect_dtype(DType::INDICES)?;
            offsets.expect_shape(&[batch.count + 1], batch)?;
        }
        lengths.iter().try_for_each(|lengths| lengths.expect_integers(batch))?;
        let list_lengths = list_lengths.map(|lengths| {
            ensure!(indices.is_some(), "{} is given, but its side has no sparse indices", lengths.name());
            lengths.expect_dtype(DType::INDICES)?;
            lengths.expect_shape(&q.shape().with(q.rank() - 2, 1)[..q.rank() - 1], shape_of(q))?;
            Ok(self.layout_q.view(lengths.unsqueeze(lengths.rank()), 0))
        });
        Ok(Side {
            given,
            cache: table.map_or(Ok(Cache::unpaged(parts)), |table| Cache::paged(parts, table, batch))?,
            placement: Some(Placement { offsets: *offsets, lengths: *lengths }),
            ratio: 1,
            causal: false,
            window: None,
            indices: indices.map(|indices| check_indices(indices, q, self.layout_q)).transpose()?,
            list_lengths: list_lengths.transpose()?,
        })
    }
}
