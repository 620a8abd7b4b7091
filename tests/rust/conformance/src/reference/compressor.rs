//! V4's compressor.

use std::collections::BTreeMap;

use mie_ops::MIE_LAYOUT_TND;

use super::sequences::{Span, assert_unlike_lengths, counts};
use super::softmax::Softmax;
use crate::approx::{Approx, dot};
use crate::dtype::{FLOATS, INDICES};
use crate::expected::{Answer, Expected};
use crate::{Case, DType};

pub fn compressor(case: &Case) -> Answer {
    let (x, is_packed) = (case.tensor("x").of(FLOATS), case.optional("cu_seqlens").is_some());
    let x = if is_packed { x.with_axis(1).as_bsnd(MIE_LAYOUT_TND, 0) } else { x.with_axis(2) };
    let spans = Span::placed(&x, case.optional("cu_seqlens"), case.optional("seqused"));
    case.optional("cu_seqlens").inspect(|offsets| assert_unlike_lengths(&x, &Span::from_offsets(&x, offsets), None));
    let (ratio, coff, [_, tokens, _, hidden]) =
        (case.positive("cmp_ratio"), case.one_of("coff", &[1, 2]) as usize, x.sizes());
    let (ape, state) = (case.tensor("ape").of(&[DType::F32]), case.tensor("state_cache").of(&[DType::F32]));
    let ([rows, width], [_, page, both], table) =
        (ape.sizes(), state.sizes(), case.tensor("state_block_table").of(INDICES));
    let (size, starts) = (width / coff, case.optional("start_pos").map_or(vec![0; spans.len()], counts));
    assert!(rows == ratio && both == 2 * coff * size && [starts.len(), table.sizes::<2>()[0]] == [spans.len(); 2]);
    case.one_of("cache_mode", &[1]);
    let weights = case.optional("wkv").or(case.optional("wgate")).map(|_| {
        ["wkv", "wgate"].map(|name| case.tensor(name).of(&[x.dtype]).shaped(&[width, hidden]).values()).concat()
    });

    let shape = if is_packed {
        vec![tokens.min(tokens / ratio + spans.len()), size]
    } else {
        vec![spans.len(), tokens.div_ceil(ratio), size]
    };
    let (mut out, mut after, mut done) = (Expected::filled(x.dtype, &shape, 0.0), Expected::unchanged(state), 0);
    let mut writers = BTreeMap::new();
    for (item, (span, start)) in spans.iter().zip(starts).enumerate() {
        let project = |token| {
            let (row, bias) = (x.row(&span.index(token, 0)), ape.row(&[(start + token) % ratio]));
            let mut member: Vec<_> = match &weights {
                Some(weights) => weights.chunks(hidden).map(|weight| dot(&row, weight)).collect(),
                None => row.into_iter().map(Approx::exact).collect(),
            };
            assert_eq!(member.len(), both);
            member[width..].iter_mut().zip(bias).for_each(|(gate, bias)| *gate = *gate + Approx::exact(bias));
            member
        };
        let new: Vec<Vec<Approx>> = (0..span.len).map(project).collect();
        let slot = |position: usize| [table.count(&[item, position / page]), position % page];
        for row in start / ratio..(start + span.len) / ratio {
            let member = |position: usize| {
                assert!(position >= start || slot(position)[0] > 0, "a state without a block is read");
                let member = position
                    .checked_sub(start)
                    .map_or_else(|| after.row(&slot(position), both).to_vec(), |token| new[token].clone());
                (member, if position < row * ratio { 0 } else { width - size })
            };
            let members: Vec<_> = (row.saturating_sub(coff - 1) * ratio..(row + 1) * ratio).map(member).collect();
            let pool = |channel: usize| {
                let gates: Vec<_> = members.iter().map(|(member, first)| member[width + first + channel]).collect();
                let terms = Softmax::new(&gates, None).weights.into_iter().zip(&members);
                // Each later member may rescale the sums.
                let terms =
                    terms.map(|(weight, (member, first))| (weight * member[first + channel]).rounded(12 * gates.len()));
                let is_tame = gates.iter().all(|gate| gate.value.is_finite());
                terms.reduce(|sum, term| sum + term).filter(|_| is_tame).unwrap_or(Approx::ANY)
            };
            let index = if is_packed { vec![done] } else { vec![item, row - start / ratio] };
            out.put(&index, &(0..size).map(pool).collect::<Vec<_>>());
            done += 1;
        }
        for (token, member) in new.iter().enumerate().filter(|(token, _)| slot(start + token)[0] > 0) {
            assert_eq!(*writers.entry(slot(start + token)[0]).or_insert(item), item, "two sequences write a block");
            after.put(&slot(start + token), member);
        }
    }
    [out, after].into()
}
