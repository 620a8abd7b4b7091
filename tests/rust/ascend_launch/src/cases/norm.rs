//! The three norms.

use mie_ops::*;

use crate::call::defaults;
use crate::{AdalnV2, BF16, Case, F16, F32, Memory, vary};

fn adaln_with(m: &mut Memory, x: &[i64], scale: &[i64], shift: &[i64]) -> mie_adaln_args {
    let [x, scale, shift] = [x, scale, shift].map(|shape| m.random(BF16, shape));
    mie_adaln_args { x, scale, shift, ..defaults() }
}

pub fn adaln(m: &mut Memory) -> mie_adaln_args {
    adaln_with(m, &[2, 5, 48], &[2, 48], &[2, 1, 48])
}

pub fn layernorm(m: &mut Memory, dtype: mie_dtype, shape: [i64; 3]) -> mie_layernorm_args {
    let (input, normalized_shape) = (m.random(dtype, &shape), m.keep(&shape[1..]));
    mie_layernorm_args { input, normalized_shape, normalized_shape_count: 2, ..defaults() }
}

const V1: &str = "AdaLayerNorm";
pub const V2: &str = "AdaLayerNormV2";
const PLAIN: &str = "LayerNormWithImplMode";

pub fn for_a2() -> Vec<Case> {
    vec![
        vary!(V1, |m| adaln(m), weight = m.random(BF16, &[48]), bias = m.random(BF16, &[48]), epsilon = 0.1),
        vary!(V1, |m| adaln_with(m, &[5, 48], &[48], &[1, 48])),
        vary!(V1, |m| adaln_with(m, &[2, 3, 5, 48], &[1, 3, 48], &[2, 1, 1, 48])),
        vary!(V1, |m| adaln_with(m, &[2, 5, 48], &[2, 5, 48], &[2, 48])),
        vary!(V2, |m| adaln(m), bias = m.random(F32, &[48])),
        vary!(V2, |m| AdalnV2(adaln(m))),
        vary!(V2, |m| AdalnV2(adaln_with(m, &[2, 5, 48], &[1, 5, 48], &[2, 5, 48]))),
        vary!(
            PLAIN,
            |m| layernorm(m, BF16, [3, 4, 24]),
            weight = m.random(F32, &[4, 24]),
            bias = m.random(F32, &[4, 24]),
            eps = 0.1
        ),
        vary!(PLAIN, |m| layernorm(m, F16, [3, 4, 24]), impl_mode = 2),
        vary!(PLAIN, |m| layernorm(m, F32, [3, 4, 24])),
    ]
}

pub fn for_950() -> Vec<Case> {
    vec![vary!(V2, |m| adaln(m))]
}

pub fn empty() -> Vec<Case> {
    vec![
        vary!("", |m| adaln_with(m, &[0, 5, 48], &[0, 48], &[0, 48])),
        vary!("", |m| layernorm(m, BF16, [0, 4, 24])),
        vary!("", |m| layernorm(m, BF16, [3, 0, 24])),
    ]
}

pub fn refused() -> Vec<Case> {
    let message = "scale has dtype float32, but Ascend needs the bfloat16 of x";
    vec![vary!(message, |m| adaln(m), scale = m.random(F32, &[2, 48]), shift = m.random(F32, &[2, 48]))]
}
