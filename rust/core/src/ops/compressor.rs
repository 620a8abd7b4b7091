//! `compressor`: V4 pools every `cmp_ratio` tokens into one row, with a softmax for each channel.

use std::ops::Range;

use crate::check::{BatchSize, absent, in_range, mode, shape_of};
use crate::{
    Cache, DType, Output, OutputSpec, Parts, Placement, Result, Span, Tensor, ensure, invalid, limits, try_collect,
};

#[derive(Debug, Clone, Copy)]
pub struct Args<'a> {
    pub x: Tensor<'a>,
    pub wkv: Option<Tensor<'a>>,
    pub wgate: Option<Tensor<'a>>,
    pub state_cache: Output<'a>,
    pub ape: Tensor<'a>,
    pub cmp_ratio: i64,
    pub state_block_table: Option<Tensor<'a>>,
    pub cu_seqlens: Option<Tensor<'a>>,
    pub seqused: Option<Tensor<'a>>,
    pub start_pos: Option<Tensor<'a>>,
    pub coff: i64,
    pub cache_mode: i64,
}

#[derive(Debug, Clone, Copy)]
pub struct Compressor<'a> {
    pub args: Args<'a>,
    /// The number of sequences.
    pub batch: usize,
    /// `[items, tokens, 1, hidden size]`
    pub tokens: Tensor<'a>,
    /// Of kv and the gate, each `[coff * size, hidden size]`. Without them `tokens` holds both products.
    pub weights: Option<[Tensor<'a>; 2]>,
    pub table: Tensor<'a>,
    pub ratio: usize,
    /// 2 if a row also pools the `ratio` tokens before its own.
    pub coff: usize,
    /// Channels in a pooled row.
    pub size: usize,
}

#[derive(Debug, Clone)]
pub struct CompressorSequence {
    pub tokens: Span,
    /// The position of its first new token.
    pub start: usize,
    /// The positions that are read from the state.
    pub earlier: Range<usize>,
    /// The rows that it completes, in the output.
    pub rows: Span,
}

impl<'a> Args<'a> {
    pub fn check(self) -> Result<Compressor<'a>> {
        let Self { x, ape, state_cache: state, .. } = &self;
        x.expect_dtype(DType::FLOATS)?;
        let (tokens, batch) = match &self.cu_seqlens {
            Some(offsets) => {
                x.expect_rank(2, "[T, H], as cu_seqlens is given")?;
                (x.unsqueeze(0).unsqueeze(2), BatchSize::of_offsets(offsets)?)
            }
            None => {
                x.expect_rank(3, "[B, S, H], as cu_seqlens is missing")?;
                x.expect_size(0, "batch size", 0..=limits::SEQUENCES)?;
                x.expect_size(1, "sequence length", 0..=limits::TOKENS)?;
                (x.unsqueeze(2), BatchSize::of_padded(x))
            }
        };
        [&self.seqused, &self.start_pos].into_iter().flatten().try_for_each(|given| given.expect_integers(batch))?;
        let ratio = in_range("cmp_ratio", self.cmp_ratio, 1..=limits::TOKENS)?;
        let coff =
            mode("coff", self.coff, &[(1, "a row pools its own tokens"), (2, "those of the row before too")])? as usize;
        mode("cache_mode", self.cache_mode, &[(1, "a state that is paged by position")])?;

        ape.expect_dtype(&[DType::F32])?;
        ape.expect_rank(2, "[cmp_ratio, coff * D]")?;
        ape.expect_size_for(0, "row count", ratio, "cmp_ratio")?;
        let width = ape.size(1);
        ape.expect_size(1, "last size", coff..=coff * limits::HEAD_SIZE)?;
        ensure!(width.is_multiple_of(coff), "ape has a last size of {width}, but it must be even, as coff is 2");
        state.expect_dtype(&[DType::F32])?;
        state.expect_rank(3, "[blocks, block size, 2 * coff * D]")?;
        state.expect_size(1, "block size", 1..=limits::TOKENS)?;
        state.expect_size_for(2, "last size", 2 * width, shape_of(ape))?;
        let table =
            self.state_block_table.ok_or_else(|| invalid!("state_block_table is missing, but every call needs it"))?;
        table.expect_table(batch)?;

        let weights = self.wkv.zip(self.wgate).map(<[_; 2]>::from);
        if weights.is_none() {
            absent([&self.wkv], "wgate").and(absent([&self.wgate], "wkv"))?;
            tokens.expect_size_for(3, "last size", 2 * width, format_args!("{} and no weights", shape_of(ape)))?;
        }
        for weight in weights.iter().flatten() {
            tokens.expect_size(3, "hidden size", 1..=limits::HIDDEN_SIZE)?;
            weight.expect_dtype_of(x)?;
            weight.expect_shape(&[width, x.last_size()], format_args!("{} and {}", shape_of(ape), shape_of(x)))?;
        }
        Ok(Compressor { args: self, batch: batch.count, tokens, weights, table, ratio, coff, size: width / coff })
    }
}

impl Compressor<'_> {
    /// Reads and checks the lengths, the positions and the table entries in use.
    pub fn sequences(&self) -> Result<Vec<CompressorSequence>> {
        let (Self { args, ratio, coff, .. }, mut done) = (self, 0);
        let placement = Placement { offsets: args.cu_seqlens, lengths: args.seqused };
        let spans = placement.spans(&Cache::unpaged(Parts::plain(self.tokens)))?;
        placement.totals(&self.tokens).map_or(Ok(()), |totals| totals.refuse_lengths(None))?;
        let sequences = try_collect(spans.into_iter().enumerate().map(|(at, tokens)| {
            let start = args.start_pos.map_or(0, |starts| starts.line(0).int(0, at));
            let start = in_range(format_args!("start_pos[{at}]"), start, 0..=limits::TOKENS - tokens.len)?;
            let (first, end) = (start / ratio, start + tokens.len);
            let (len, is_packed) = (end / ratio - first, args.cu_seqlens.is_some());
            let rows = if is_packed { Span { item: 0, start: done, len } } else { Span { item: at, start: 0, len } };
            let earlier = if len > 0 { first.saturating_sub(coff - 1) * ratio..start } else { start..start };
            done += len;
            self.check_blocks(at, start..end, 0)?;
            self.check_blocks(at, earlier.clone(), 1)?;
            Ok(CompressorSequence { tokens, start, earlier, rows })
        }))?;
        self.check_writers(&sequences).map(|()| sequences)
    }

    /// Of two sequences that write one block, one would pool the other's tokens next time.
    fn check_writers(&self, sequences: &[CompressorSequence]) -> Result<()> {
        let (table, page_size) = (self.table.matrix(&[]), self.args.state_cache.size(1));
        let writers = sequences.iter().enumerate().filter(|(_, own)| own.tokens.len > 0 && sequences.len() > 1);
        let written = writers.flat_map(|(at, own)| {
            let entries = own.start / page_size..(own.start + own.tokens.len).div_ceil(page_size);
            entries.map(move |entry| (table.int(at, entry), at))
        });
        let mut written = try_collect(written.filter(|&(block, _)| block != 0).map(Ok))?;
        written.sort_unstable();
        match written.windows(2).find(|pair| pair[0].0 == pair[1].0 && pair[0].1 != pair[1].1) {
            Some(&[(block, first), (_, second)]) => Err(invalid!(
                "state_block_table gives block {block} to both sequence {first} and sequence {second}, but each must \
                 write blocks of its own; entry 0 drops a write"
            )),
            _ => Ok(()),
        }
    }

    /// Entry 0 means no block, so `least` is 1 for positions that are read.
    fn check_blocks(&self, at: usize, positions: Range<usize>, least: i64) -> Result<()> {
        let (state, table) = (&self.args.state_cache, self.table.matrix(&[]));
        let (blocks, page_size, end) = (state.size(0), state.size(1), positions.end);
        if positions.is_empty() {
            return Ok(());
        }
        let capacity = table.columns().saturating_mul(page_size);
        ensure!(end <= capacity, "state_block_table holds only {capacity} positions, but sequence {at} reaches {end}");
        let entries = table.slice_rows(at..at + 1).slice_columns(0..end.div_ceil(page_size));
        let Some(entry) = entries.find_outside(positions.start / page_size, least..blocks.max(1) as i64) else {
            return Ok(());
        };
        Err(match entries.int(0, entry) {
            0 => invalid!(
                "state_block_table[{at}][{entry}] is 0, which means no block, but a row needs the state of positions {positions:?}"
            ),
            block => invalid!("state_block_table[{at}][{entry}] is {block}, but state_cache has {blocks} blocks"),
        })
    }

    pub(crate) fn outputs(&self) -> Vec<OutputSpec> {
        let (dtype, tokens) = (self.tokens.dtype(), self.tokens.size(1));
        vec![match self.args.cu_seqlens {
            Some(_) => OutputSpec::new("out", dtype, &[tokens.min(tokens / self.ratio + self.batch), self.size]),
            None => OutputSpec::new("out", dtype, &[self.batch, tokens.div_ceil(self.ratio), self.size]),
        }]
    }
}
