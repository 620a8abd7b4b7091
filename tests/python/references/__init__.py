"""The operators in float64, written from their definitions and sharing nothing with the kernels.

Each takes the operator's arguments by name, and gives one object per output and written argument,
whose `check(actual)` asserts.
"""

from references import caches, diffusion, estimate, gradients, hstu, indexer, norms, sparse_attention, weights

REFERENCES = {
    "npu_lightning_indexer": indexer.npu_lightning_indexer,
    "lightning_indexer": indexer.lightning_indexer,
    "lightning_indexer_grad": indexer.lightning_indexer_grad,
    "sliding_window_attention": sparse_attention.sliding_window_attention,
    "sparse_window_attention": sparse_attention.sparse_window_attention,
    "npu_sparse_flash_attention": sparse_attention.npu_sparse_flash_attention,
    "sparse_flash_mla": sparse_attention.sparse_flash_mla,
    "norm_rope_cache": caches.norm_rope_cache,
    "npu_rms_norm": caches.npu_rms_norm,
    "npu_rotary_mul": caches.npu_rotary_mul,
    "compressor": caches.compressor,
    "la": diffusion.la,
    "attention": diffusion.attention,
    "attention_backward": gradients.attention_backward,
    "la_preprocess": diffusion.la_preprocess,
    "rainfusionattention": diffusion.rainfusionattention,
    "sparse_block_estimate": estimate.sparse_block_estimate,
    "ada_block_sparse_attention": diffusion.ada_block_sparse_attention,
    "block_sparse_attention": diffusion.block_sparse_attention,
    "adaln": norms.adaln,
    "adaln_v2": norms.adaln_v2,
    "layernorm": norms.layernorm,
    "hstu_attention": hstu.hstu_attention,
    "hstu_attention_backward": hstu.hstu_attention_backward,
    "npu_sparse_flash_attention_grad": gradients.npu_sparse_flash_attention_grad,
    "sparse_flash_mla_grad": gradients.sparse_flash_mla_grad,
    "npu_block_sparse_attention_backward": gradients.npu_block_sparse_attention_backward,
    "npu_sparse_lightning_indexer_grad_kl_loss": gradients.kl_loss,
    "npu_dense_lightning_indexer_grad_kl_loss": gradients.kl_loss,
    "linear": weights.linear,
    "experts": weights.experts,
    "experts_backward": weights.experts_backward,
}
