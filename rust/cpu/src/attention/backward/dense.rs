//! `attention_backward`. The mask is read in place, and chunks of keys that it hides from a tile are skipped.

use mie_core::ops::attention::Attention;
use mie_core::ops::attention_grad::AttentionGrad;
use mie_core::{Layout, Output, Result, Sequence, Span, Tensor, try_collect};

use super::scorer::{Queries, Statistics};
use super::slopes::{Rows, backward_geometry};
use super::tiles::{Tiled, Tiles};
use crate::attention::engine::masks::{Causal, Masks};
use crate::attention::engine::survey::Mask;
use crate::attention::ops::blocks::WHOLE_SEQUENCE;
use crate::attention::ops::dense::geometry;
use crate::machine::Machine;
use crate::shared::keys::KeyRun;
use crate::shared::waves::Tile;

pub fn attention_grad(problem: &AttentionGrad, outputs: &[Output], machine: Machine) -> Result<()> {
    let [queries, keys, values] = &problem.forward.views;
    let sequences = try_collect((0..queries.size(0)).map(|item| {
        let [query, key] = [queries, keys].map(|view| Span { item, start: 0, len: view.size(1) });
        Ok(Sequence { query, key })
    }))?;
    let tiles = Tiles {
        tiled: problem,
        geometry: backward_geometry(geometry(keys, values), problem.saved.d_out.dtype()),
        sequences: &sequences,
        gradients: [0, 1, 2].map(|at| Layout::Bnsd.view(outputs[at], 0)),
        block_rows: WHOLE_SEQUENCE,
    };
    tiles.run(machine)
}

impl Tiled for AttentionGrad<'_> {
    fn scores(&self, _: usize) -> f64 {
        let [queries, keys] = [0, 1].map(|side| self.forward.views[side].size(1) as f64);
        queries * if self.forward.args.is_causal { keys.min(queries / 2.0) } else { keys }
    }

    fn rows(&self, tile: &Tile) -> Rows<'_> {
        let Self { forward, saved, statistics: [maxima, sums] } = self;
        let own = |view| Tensor::head_rows(view, tile.sequence, tile.head).slice_rows(tile.rows.clone());
        Rows {
            queries: Queries { rows: own(&forward.views[0]), rope: None, scale: forward.scale },
            statistics: Statistics { maxima: own(maxima), sums: Some(own(sums)) },
            out: own(&saved.out),
            d_out: own(&saved.d_out),
            d_lse: saved.d_lse.as_ref().map(own),
        }
    }

    fn runs(&self, tile: &Tile) -> impl Iterator<Item = KeyRun<'_>> {
        let Attention { views: [queries, keys, values], args, .. } = &*self.forward;
        let key_head = tile.head / (queries.size(2) / keys.size(2));
        let end = if args.is_causal { keys.size(1).min(tile.rows.end) } else { keys.size(1) };
        let [keys, values] = [keys, values].map(|view| view.head_rows(tile.sequence, key_head).slice_rows(0..end));
        std::iter::once(KeyRun::new(keys, values))
    }

    fn masks(&self, tile: &Tile) -> Masks<'_> {
        let entries = self.forward.mask.map(|mask| mask.matrix(&[tile.sequence, tile.head]));
        Masks {
            causal: self.forward.args.is_causal.then_some(Causal { position: tile.rows.start, rows_per_token: 1 }),
            dense: entries.map(|all| Mask { entries: all.slice_rows(tile.rows.clone()).into(), flags_keep: true }),
            ..Masks::default()
        }
    }
}
