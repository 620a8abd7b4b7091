"""mindiesd's public layers, and the wrappers of its operators."""

from mie_ops.compat.mindiesd.attention import attention_forward, attention_forward_varlen
from mie_ops.compat.mindiesd.rows import RMSNorm, fast_layernorm, layernorm_scale_shift, rotary_position_embedding
from mie_ops.compat.mindiesd.sparse import sparse_attention
from mie_ops.compat.mindiesd.wrappers import (
    ada_block_sparse_attention,
    adaln,
    adaln_v2,
    block_sparse_attention,
    laser_attention,
    laser_attention_preprocess,
    layernorm,
    rain_fusion_attention,
    sparse_block_estimate,
)

__all__ = [
    "RMSNorm",
    "ada_block_sparse_attention",
    "adaln",
    "adaln_v2",
    "attention_forward",
    "attention_forward_varlen",
    "block_sparse_attention",
    "fast_layernorm",
    "laser_attention",
    "laser_attention_preprocess",
    "layernorm",
    "layernorm_scale_shift",
    "rain_fusion_attention",
    "rotary_position_embedding",
    "sparse_attention",
    "sparse_block_estimate",
]
