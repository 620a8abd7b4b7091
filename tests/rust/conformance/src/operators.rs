//! Every operator, and how it is tested.

use std::ops::Deref;
use std::sync::LazyLock;

use mie_ops::declaration::Declaration;

use crate::draw::Draw;
use crate::expected::Answer;
use crate::{Case, generate, reference};

/// Calls a macro with each operator and the name of its generator and reference, in the order of `mie_operator_name`.
#[macro_export]
macro_rules! with_operators {
    ($callback:ident) => {
        $callback! {
            npu_lightning_indexer: indexer,
            lightning_indexer: indexer,
            lightning_indexer_grad: indexer_grad,
            sliding_window_attention: window,
            sparse_window_attention: window,
            npu_sparse_flash_attention: sparse_flash,
            la: laser,
            la_preprocess: laser_preprocess,
            rainfusionattention: rain,
            sparse_block_estimate: estimate,
            ada_block_sparse_attention: ada_block_sparse,
            block_sparse_attention: block_sparse,
            adaln: adaln,
            adaln_v2: adaln,
            layernorm: layernorm,
            hstu_attention: hstu,
            hstu_attention_backward: hstu,
            sparse_flash_mla: sparse_mla,
            norm_rope_cache: cache_write,
            npu_rms_norm: rms_norm,
            npu_rotary_mul: rotary,
            compressor: compressor,
            attention: attention,
            npu_sparse_flash_attention_grad: sparse_flash_grad,
            sparse_flash_mla_grad: sparse_mla_grad,
            npu_block_sparse_attention_backward: block_sparse_grad,
            npu_sparse_lightning_indexer_grad_kl_loss: kl_loss,
            npu_dense_lightning_indexer_grad_kl_loss: kl_loss,
            attention_backward: attention_grad,
            linear: linear,
            experts: experts,
            experts_backward: experts,
            hyper_connection: hyper_connection,
            npu_mla_process: mla_process,
            apply_top_k_top_p_custom: top_k_top_p,
        }
    };
}

pub struct Operator {
    declaration: &'static Declaration,
    pub(crate) generate: fn(&mut Draw, &mut Case),
    pub(crate) reference: fn(&Case) -> Answer,
}

impl Deref for Operator {
    type Target = Declaration;

    fn deref(&self) -> &Declaration {
        self.declaration
    }
}

impl Operator {
    pub fn named(name: &str) -> &'static Self {
        OPERATORS.iter().find(|operator| operator.name == name).unwrap_or_else(|| panic!("there is no {name}"))
    }
}

macro_rules! define_all {
    ($($name:ident: $family:ident,)+) => {
        pub static OPERATORS: LazyLock<[Operator; [$(stringify!($name)),+].len()]> = LazyLock::new(|| {
            [$(Operator {
                declaration: Declaration::named(stringify!($name)),
                generate: generate::$family,
                reference: reference::$family,
            }),+]
        });
    };
}

with_operators!(define_all);
