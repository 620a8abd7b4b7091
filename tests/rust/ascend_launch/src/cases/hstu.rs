//! HSTU attention and its backward.

use mie_ops::*;

use crate::call::defaults;
use crate::{BF16, BOOL, Case, F16, F32, I64, Memory, vary};

const DENSE: &[i64] = &[3, 4, 12, 14];

/// The second history is empty, and the last rows belong to none.
fn forward_with(m: &mut Memory, dtype: mie_dtype) -> mie_hstu_attention_args {
    mie_hstu_attention_args {
        q: m.random(dtype, &[19, 4, 32]),
        k: m.random(dtype, &[24, 2, 32]),
        v: m.random(dtype, &[24, 2, 16]),
        seq_offset_q: m.ints(&[0, 7, 7, 18]),
        seq_offset_k: m.ints(&[0, 9, 9, 22]),
        max_seqlen_q: 12,
        max_seqlen_k: 14,
        alpha: 0.5,
        ..defaults()
    }
}

pub fn forward(m: &mut Memory) -> mie_hstu_attention_args {
    forward_with(m, BF16)
}

fn with_targets(m: &mut Memory) -> mie_hstu_attention_args {
    let (num_context, num_target) = (m.ints(&[2, 0, 1]), m.table(I64, &[3], &[4, 0, 6]));
    mie_hstu_attention_args {
        causal: 1,
        num_context,
        num_target,
        target_group_size: 3,
        rab: m.random(BF16, DENSE),
        ..forward(m)
    }
}

fn with_shared_rab(m: &mut Memory) -> mie_hstu_attention_args {
    mie_hstu_attention_args { rab: m.random(BF16, &[3, 1, 12, 14]), ..forward(m) }
}

type Forward = fn(&mut Memory) -> mie_hstu_attention_args;

pub fn backward(m: &mut Memory, forward: Forward) -> mie_hstu_attention_backward_args {
    let forward = forward(m);
    // SAFETY: `m` keeps the tensor.
    let grad = m.random(unsafe { (*forward.q).dtype }, &[19, 4, 16]);
    mie_hstu_attention_backward_args { grad, forward: m.keep(&[forward]), ..defaults() }
}

pub fn all() -> Vec<Case> {
    let both_ways: [Forward; 6] = [
        |m| forward_with(m, F16),
        with_targets,
        |m| mie_hstu_attention_args { num_context: std::ptr::null(), ..with_targets(m) },
        |m| mie_hstu_attention_args { num_target: std::ptr::null(), target_group_size: 2, ..with_targets(m) },
        |m| mie_hstu_attention_args { mask: m.random(F32, DENSE), scale: 0.25, ..forward_with(m, F32) },
        |m| mie_hstu_attention_args { mask: m.integers(BOOL, &[1, 1, 12, 14], 0, 1), ..forward(m) },
    ];
    let mut cases = vec![];
    for variant in both_ways {
        cases.extend([
            vary!("HstuJaggedForward", |m| variant(m)),
            vary!("HstuJaggedBackward", |m| backward(m, variant)),
        ]);
    }
    cases.push(vary!(
        "HstuJaggedForward",
        |m| with_targets(m),
        rab = m.random(BF16, &[1, 4, 12, 14]),
        target_group_size = 2
    ));
    cases.push(vary!("HstuJaggedBackward", |m| backward(m, with_shared_rab), need_drab = 0));
    cases
}

pub fn empty() -> Vec<Case> {
    let no_keys: Forward = |m| mie_hstu_attention_args {
        k: m.random(BF16, &[0, 2, 32]),
        v: m.random(BF16, &[0, 2, 16]),
        seq_offset_k: m.ints(&[0; 4]),
        ..forward(m)
    };
    vec![vary!("", |m| no_keys(m)), vary!("", |m| backward(m, no_keys))]
}

pub fn refused() -> Vec<Case> {
    let with_context: Forward = |m| mie_hstu_attention_args { causal: 1, contextual_seq_len: 2, ..forward(m) };
    let pairs: Forward = |m| mie_hstu_attention_args { target_group_size: 2, ..with_targets(m) };
    vec![
        vary!(
            "q has a head count of 18, but Ascend needs at most 16",
            |m| forward(m),
            q = m.random(BF16, &[19, 18, 32])
        ),
        vary!("v has a head size of 24", |m| forward(m), v = m.random(BF16, &[24, 2, 24])),
        vary!("max_seqlen_k is 20481", |m| forward(m), max_seqlen_k = 20_481),
        vary!("2049 sequences", |m| forward(m), seq_offset_q = m.ints(&[0; 2050]), seq_offset_k = m.ints(&[0; 2050])),
        vary!("mask is given and causal is true", |m| forward(m), mask = m.random(BF16, DENSE), causal = 1),
        vary!("max_attn_len is 3, but Ascend needs 0", |m| forward(m), causal = 1, max_attn_len = 3),
        vary!("min_full_attn_seq_len is 2, but Ascend needs 0", |m| forward(m), causal = 1, min_full_attn_seq_len = 2),
        vary!("contextual_seq_len is 2, but Ascend needs 0", |m| backward(m, with_context)),
        vary!("mask has dtype float32", |m| forward(m), mask = m.random(F32, DENSE)),
        vary!("rab has dtype float32", |m| forward(m), rab = m.random(F32, DENSE)),
        vary!("needs it expanded to [3, 4, 12, 14]", |m| backward(m, with_shared_rab)),
        vary!("target_group_size is 2, but Ascend's backward needs 1 or 3", |m| backward(m, pairs)),
    ]
}
