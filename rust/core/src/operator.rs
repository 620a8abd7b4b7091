//! The list of operators, and what a validated call tells its backend.

use crate::{DType, Shape};

macro_rules! operators {
    ($($operator:ident = $name:literal,)+) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        pub enum Operator {
            $($operator,)+
        }

        impl Operator {
            pub const ALL: [Self; [$($name),+].len()] = [$(Self::$operator),+];

            /// The name in `torch.ops.mie_ops`, and in C after `mie_`.
            pub const fn c_name(self) -> &'static std::ffi::CStr {
                [$($name),+][self as usize]
            }
        }
    };
}

// `mie_operator_name` counts in this order, so new ones go last.
operators! {
    NpuLightningIndexer = c"npu_lightning_indexer",
    LightningIndexer = c"lightning_indexer",
    LightningIndexerGrad = c"lightning_indexer_grad",
    SlidingWindowAttention = c"sliding_window_attention",
    SparseWindowAttention = c"sparse_window_attention",
    NpuSparseFlashAttention = c"npu_sparse_flash_attention",
    La = c"la",
    LaPreprocess = c"la_preprocess",
    RainFusionAttention = c"rainfusionattention",
    SparseBlockEstimate = c"sparse_block_estimate",
    AdaBlockSparseAttention = c"ada_block_sparse_attention",
    BlockSparseAttention = c"block_sparse_attention",
    Adaln = c"adaln",
    AdalnV2 = c"adaln_v2",
    Layernorm = c"layernorm",
    HstuAttention = c"hstu_attention",
    HstuAttentionBackward = c"hstu_attention_backward",
    SparseFlashMla = c"sparse_flash_mla",
    NormRopeCache = c"norm_rope_cache",
    NpuRmsNorm = c"npu_rms_norm",
    NpuRotaryMul = c"npu_rotary_mul",
    Compressor = c"compressor",
    Attention = c"attention",
    NpuSparseFlashAttentionGrad = c"npu_sparse_flash_attention_grad",
    SparseFlashMlaGrad = c"sparse_flash_mla_grad",
    NpuBlockSparseAttentionBackward = c"npu_block_sparse_attention_backward",
    SparseKlLoss = c"npu_sparse_lightning_indexer_grad_kl_loss",
    DenseKlLoss = c"npu_dense_lightning_indexer_grad_kl_loss",
    AttentionBackward = c"attention_backward",
    Linear = c"linear",
    Experts = c"experts",
    ExpertsBackward = c"experts_backward",
    HyperConnection = c"hyper_connection",
    NpuMlaProcess = c"npu_mla_process",
    ApplyTopKTopP = c"apply_top_k_top_p_custom",
}

impl Operator {
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|operator| operator.name() == name)
    }

    pub fn name(self) -> &'static str {
        self.c_name().to_str().expect("names are ASCII")
    }
}

/// An output that the caller must provide, contiguous.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct OutputSpec {
    pub name: &'static str,
    pub dtype: DType,
    pub shape: Shape,
}

impl OutputSpec {
    pub(crate) fn new(name: &'static str, dtype: DType, shape: &[usize]) -> Self {
        Self { name, dtype, shape: Shape::new(shape) }
    }

    /// Outputs that were not asked for have shape `[0]`.
    pub(crate) fn only_if(self, wanted: bool) -> Self {
        if wanted { self } else { Self::new(self.name, self.dtype, &[0]) }
    }
}
