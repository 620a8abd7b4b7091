//! `attention` and `la`: a group is a block of tokens of the heads that share a key head, and it visits the keys that its
//! mask shows to any of them.

use std::ops::Range;
use std::sync::OnceLock;

use mie_core::ops::attention::Attention;
use mie_core::ops::laser::Laser;
use mie_core::{Matrix, Output, Result, Stacked, Tensor, try_collect};
use mie_simd::Isa;
use mie_tile::{Encoding, Lookahead, Threads};

use super::blocks::SEGMENT;
use crate::attention::engine::description::{
    Description, Geometry, Group, GroupId, Softmax, Statistics, values_lie_in_keys,
};
use crate::attention::engine::driver::attend;
use crate::attention::engine::few;
use crate::attention::engine::masks::{Causal, Dropout, Masks};
use crate::attention::engine::survey::{Mask, Sight};
use crate::machine::Machine;
use crate::shared::keys::{KeyRun, KeyRuns, key_runs};

/// Rows in a group, where they may see different keys.
const BLOCK_ROWS: usize = 512;
/// With this many items for each thread, one may hold all key heads. Listing tiny groups one by one takes a tenth of
/// their time.
const PLENTY: usize = 32;
const TINY_SCORES: usize = 1 << 14;
/// Reading an entry of a mask takes about as long as this many multiply-adds.
const COST_PER_ENTRY: f64 = 2.0;

pub fn attention(problem: &Attention, outputs: &[Output], machine: Machine) -> Result<()> {
    let Attention { views, mask, scale, args } = *problem;
    let masks = DenseMasks { is_causal: args.is_causal, mask, flags_keep: true, bias: None, dropout: None };
    run(views, scale, masks, [outputs[0], outputs[1]], machine)
}

pub fn laser(problem: &Laser, outputs: &[Output], machine: Machine) -> Result<()> {
    let Laser { qkv, padding, scale, args, .. } = problem;
    let (stored, keep_prob) = (qkv.keys.size(1), args.keep_prob as f32);
    let [keys, values] = [qkv.keys, qkv.values].map(|view| view.narrow(1, 0..stored - padding));
    let dropout = args.drop_mask.map(|bits| Dropout { bits: bits.line(0), first: 0, pitch: stored, keep_prob });
    let (mask, bias) = (problem.atten_mask.or(problem.alibi_mask), problem.atten_mask.and(problem.alibi_mask));
    let masks = DenseMasks { is_causal: false, mask, flags_keep: false, bias, dropout };
    run([qkv.queries, keys, values], *scale, masks, [outputs[1], outputs[0]], machine)
}

pub fn geometry(keys: &Tensor, values: &Tensor) -> Geometry {
    Geometry {
        encoding: Encoding::of(keys.dtype()),
        key_size: keys.size(3),
        rope_size: 0,
        value_size: values.size(3),
        shared: values_lie_in_keys(keys, values),
        softmax: Softmax::Online { segment: SEGMENT },
    }
}

/// The tensors are `[B, N, S, Sk]`.
struct DenseMasks<'a> {
    is_causal: bool,
    mask: Option<Tensor<'a>>,
    flags_keep: bool,
    /// Only beside a mask.
    bias: Option<Tensor<'a>>,
    dropout: Option<Dropout<'a>>,
}

/// The views are `[items, tokens, heads, size]`.
struct Dense<'a> {
    isa: Isa,
    queries: Tensor<'a>,
    keys: Tensor<'a>,
    values: Tensor<'a>,
    scale: f32,
    masks: DenseMasks<'a>,
    out: Output<'a>,
    /// One column, or two for the maxima and the sums.
    lse: Output<'a>,
    /// Heads and tokens in a group.
    heads: usize,
    block: usize,
    repeats: usize,
    /// Of the sequences, key heads and blocks whose masks may differ, and what each such group sees.
    distinct: [usize; 3],
    sights: Vec<OnceLock<Sight>>,
}

fn run(views: [Tensor; 3], scale: f32, masks: DenseMasks, [out, lse]: [Output; 2], machine: Machine) -> Result<()> {
    let [queries, keys, values] = views;
    if queries.is_empty() {
        return Ok(());
    }
    let (tokens, heads) = (queries.size(1), queries.size(2) / keys.size(2));
    // Dropout's bits are in the order of whole heads.
    let is_whole = masks.dropout.is_some() || !masks.is_causal && masks.mask.is_none();
    let block = if is_whole { tokens } else { (BLOCK_ROWS / heads).max(1) };
    let counts = [queries.size(0), keys.size(2), tokens.div_ceil(block)];
    let varies = |axis: usize| axis == 2 || masks.mask.is_some_and(|mask| mask.strides()[axis] != 0);
    let distinct = [0, 1, 2].map(|axis| if varies(axis) { counts[axis] } else { 1 });
    let is_plenty = counts[0] * counts[2] >= PLENTY * machine.threads.count();
    let is_tiny = (block * heads).saturating_mul(keys.size(1)) <= TINY_SCORES;
    let repeats = if is_plenty && is_tiny && distinct[1] == 1 { counts[1] } else { 1 };
    let sights = try_collect((0..distinct.iter().product()).map(|_: usize| Ok(OnceLock::new())))?;
    let (isa, out, lse) =
        (machine.isa, out.transpose(1, 2), if lse.rank() == 3 { lse.unsqueeze(3) } else { lse }.transpose(1, 2));
    let dense = Dense { isa, queries, keys, values, scale, masks, out, lse, heads, block, repeats, distinct, sights };
    dense.survey(machine.threads);
    let blocks = |sequence, head| (0..counts[2]).map(move |index| GroupId { sequence, head, index, count: heads });
    let groups =
        (0..counts[0]).flat_map(|sequence| (0..counts[1] / repeats).flat_map(move |at| blocks(sequence, at * heads)));
    attend(&dense, groups, machine)
}

impl<'a> Dense<'a> {
    fn id(&self, [_, key_heads, blocks]: [usize; 3], at: usize) -> GroupId {
        let (sequence, key_head) = (at / blocks / key_heads, at / blocks % key_heads);
        GroupId { sequence, head: key_head * self.heads, index: at % blocks, count: self.heads }
    }

    fn tokens(&self, id: GroupId) -> Range<usize> {
        id.index * self.block..self.queries.size(1).min((id.index + 1) * self.block)
    }

    #[inline(always)]
    fn rows<Access: Copy>(&self, view: &Tensor<'a, Access>, id: GroupId) -> Stacked<'a, Access> {
        // Token by token, a panel's rows end at nearly the same key.
        let by_head = self.heads == 1 || !self.masks.is_causal;
        view.stacked(id.sequence, [self.tokens(id), id.head..id.head + id.count], by_head)
    }

    fn mask(&self, id: GroupId) -> Option<Mask<'a>> {
        let flags_keep = self.masks.flags_keep;
        self.masks.mask.map(|mask| Mask { entries: self.rows(&mask.transpose(1, 2), id), flags_keep })
    }

    fn sight(&self, id: GroupId) -> &Sight {
        let [sequences, key_heads, blocks] = self.distinct;
        // Each count is either whole or 1.
        let key_head = if key_heads > 1 { id.head / self.heads } else { 0 };
        let at = (id.sequence.min(sequences - 1) * key_heads + key_head) * blocks + id.index;
        self.sights[at].get_or_init(|| {
            let (tokens, all) = (self.tokens(id), self.keys.size(1));
            let keys = 0..if self.masks.is_causal { all.min(tokens.end) } else { all };
            let Some(mask) = self.mask(id) else { return Sight::all(keys) };
            let sight =
                mask.survey(self.isa, keys, tokens.len() * self.heads <= few::most_rows(self.isa, &self.geometry()));
            // A second mask is read run by run, so there must be few.
            self.masks.bias.map_or(sight.clone(), |_| Sight { holes: 0, is_needed: true, hides: true, ..sight })
        })
    }

    /// Reads a large mask on all threads, before planning would on one.
    fn survey(&self, threads: &Threads) {
        let Some(mask) = self.masks.mask else { return };
        let sizes = mask.shape().iter().zip(mask.strides()).filter(|&(_, &stride)| stride != 0);
        let workers = threads.workers_for(sizes.map(|(&size, _)| size as f64).product::<f64>() * COST_PER_ENTRY);
        threads.run(&mut vec![(); workers], self.sights.len(), |(), at| {
            self.sight(self.id(self.distinct, at));
        });
    }

    #[inline(always)]
    fn keys_and_values(&self, id: GroupId) -> (Matrix<'a>, Matrix<'a>) {
        let head = if self.heads == 1 { id.head } else { id.head / self.heads };
        (self.keys.head_rows(id.sequence, head), self.values.head_rows(id.sequence, head))
    }

    fn causal(&self, id: GroupId) -> Option<Causal> {
        let position = self.tokens(id).start;
        let hides = self.masks.is_causal && self.sight(id).keys.end > position + 1;
        hides.then_some(Causal { position, rows_per_token: self.heads })
    }
}

impl Description for Dense<'_> {
    fn geometry(&self) -> Geometry {
        geometry(&self.keys, &self.values)
    }

    fn repeats(&self) -> usize {
        self.repeats
    }

    fn size(&self, id: GroupId) -> [usize; 2] {
        let sight = self.sight(id);
        [id.count * self.tokens(id).len(), sight.keys.len() - sight.holes]
    }

    fn hides(&self, id: GroupId) -> bool {
        self.sight(id).hides || self.causal(id).is_some() || self.masks.dropout.is_some()
    }

    fn group(&self, id: GroupId) -> Group<'_> {
        let (sight, head) = (self.sight(id), id.sequence * self.queries.size(2) + id.head);
        let masks = Masks {
            causal: self.causal(id),
            bias: self.masks.bias.map(|bias| self.rows(&bias.transpose(1, 2), id)),
            dense: self.mask(id).filter(|_| sight.is_needed),
            first_key: sight.keys.start,
            dropout: self.masks.dropout.map(|all| Dropout { first: head * self.queries.size(1) * all.pitch, ..all }),
        };
        Group {
            queries: self.rows(&self.queries, id),
            rope: None,
            scale: self.scale,
            sinks: None,
            masks,
            out: self.rows(&self.out, id),
            statistics: match self.rows(&self.lse, id) {
                terms if terms.columns() == 2 => {
                    Statistics::MaxAndSum([0, 1].map(|at| terms.slice_columns(at..at + 1)))
                }
                lse => Statistics::LogSumExp(lse),
            },
        }
    }

    fn runs(&self, id: GroupId, skipped: usize) -> KeyRuns<'_> {
        let (keys, values) = self.keys_and_values(id);
        let run = move |rows: Range<usize>| KeyRun {
            position: rows.start,
            ..KeyRun::new(keys.slice_rows(rows.clone()), values.slice_rows(rows))
        };
        let sight = self.sight(id);
        match self.mask(id).filter(|_| sight.holes > 0) {
            Some(mask) => key_runs(mask.runs(self.isa, sight.keys.clone()).map(run), skipped),
            None => key_runs(std::iter::once(run(sight.keys.clone())), skipped),
        }
    }

    fn announce(&self, id: GroupId, lookahead: &mut Lookahead) {
        let (keys, values) = self.keys_and_values(id);
        lookahead.push_all(self.rows(&self.queries, id));
        lookahead.push(&keys);
        lookahead.push(&values);
        lookahead.push_all(self.rows(&self.out, id));
    }

    fn fill_padding(&self) {}
}
