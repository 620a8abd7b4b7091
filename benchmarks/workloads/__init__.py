"""The benchmark's rows: model-sized workloads, each with the best PyTorch forms found for it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from workloads import caches, deepseek, diffusion, hstu, mindie, training, weights
from workloads.common import Workload

__all__ = ["JOBS", "ROWS", "Row", "Workload", "deepseek", "diffusion", "hstu"]


@dataclass
class Row:
    name: str
    operator: str
    make: Callable[[], Workload]
    # The share of the arithmetic that runs on the bf16 unit, where the library uses one.
    bf16_share: float = 0.0
    # What we aim for on AVX2: the share of the limit, and the speed-up over the best PyTorch form.
    target_share: float = 0.0
    target_speedup: float = 1.0
    # It is printed if a peer is faster.
    reason: str = ""


MEMORY = "Both sides wait for memory, whose speed drifts."
TILE = "Both sides spend most of their time in the same f32 multiply-adds, so there is little to gain."
DECODING = "Decoding FP8 bounds one token, while ggml multiplies int8 weights by a token that it has rounded to int8."
WIDENING = "Exact precision makes an f32 of every weight, while ggml rounds the tokens to int8 and multiplies integers."
REPACKED = "Both sides multiply integers, but we read the weights as they are stored, and ggml may repack them first."
F32_COPY = "The peer keeps an f32 copy of the weights, which is four times as large and needs no decoding."
SHORT = "Short sequences spend most of their time converting, transposing and rounding rows."
ROUNDING = "The pass is bound by instructions, many of them for rounding, and a compiled form is fused as well."
CALL = "The work is so small that the fixed cost of a call is much of the time."
STRIDES = "It only copies short rows that lie far apart, which PyTorch does as well."

# The operators of each job, under the name of their line in the chart.
JOBS = {
    "Linear layers and experts": {"Linear": ["linear"], "Experts": ["experts"]},
    "DeepSeek's attention and the steps around it": {
        "Indexer": ["lightning_indexer", "npu_lightning_indexer"],
        "Sparse attention": ["npu_sparse_flash_attention"],
        "Window attention": ["sliding_window_attention", "sparse_window_attention", "sparse_flash_mla"],
        "Fused projections": ["compressor", "npu_mla_process", "hyper_connection"],
    },
    "Dense, block-sparse and HSTU attention": {
        "Dense attention": ["attention", "la"],
        "Block-sparse attention": ["block_sparse_attention", "ada_block_sparse_attention", "rainfusionattention"],
        "Choosing blocks": ["sparse_block_estimate"],
        "HSTU": ["hstu_attention"],
    },
    "Gradients and losses": {
        "Attention": [
            "attention_backward", "npu_block_sparse_attention_backward", "npu_sparse_flash_attention_grad",
            "sparse_flash_mla_grad", "hstu_attention_backward",
        ],
        "Indexer and its loss": [
            "lightning_indexer_grad", "npu_sparse_lightning_indexer_grad_kl_loss",
            "npu_dense_lightning_indexer_grad_kl_loss",
        ],
        "Experts": ["experts_backward"],
    },
    "Norms, cache writes and sampling": {
        "Norms": ["npu_rms_norm", "adaln", "adaln_v2", "layernorm"],
        "Rope, writes and copies": ["npu_rotary_mul", "norm_rope_cache", "la_preprocess"],
        "Top-k and top-p": ["apply_top_k_top_p_custom"],
    },
}  # fmt: skip

HISTORIES = [1024, 700, 512, 480, 300, 256, 200, 130, 128, 97, 64, 50, 33, 20, 7, 2]

ROWS = [
    Row("linear-bf16-1", "linear", lambda: weights.linear("bf16", 1), 0, 0.75, reason=MEMORY),
    Row("linear-bf16-8", "linear", lambda: weights.linear("bf16", 8), 0, 0.50, reason=TILE),
    Row("linear-bf16-256", "linear", lambda: weights.linear("bf16", 256), 0, 0.62, reason=TILE),
    Row("linear-fp8-1", "linear", lambda: weights.linear("fp8", 1), 0, 0.42, reason=DECODING),
    Row("linear-fp8-4", "linear", lambda: weights.linear("fp8", 4), 0, 0.38, 0.8, reason=WIDENING),
    Row("linear-fp8-16", "linear", lambda: weights.linear("fp8", 16), 0, 0.55, reason=WIDENING),
    Row("linear-fp8-256", "linear", lambda: weights.linear("fp8", 256), 0, 0.62, reason=WIDENING),
    Row("linear-int8-1", "linear", lambda: weights.linear("int8", 1), 0, 0.55, reason=WIDENING),
    Row("linear-int4-1", "linear", lambda: weights.linear("int4", 1), 0, 0.25),
    Row("linear-mxfp4-1", "linear", lambda: weights.linear("mxfp4", 1), 0, 0.25, 0.7, reason=WIDENING),
    Row("linear-mxfp4-fast", "linear", lambda: weights.linear("mxfp4", 1, "fast"), 0, 0.45, 1.2, reason=REPACKED),
    Row("absorb-1", "linear", lambda: weights.absorb(1), 0, 0.35, 1.2, reason=F32_COPY),
    Row("absorb-128", "linear", lambda: weights.absorb(128), 0, 0.55, reason=F32_COPY),
    Row("experts-fp8-1", "experts", lambda: weights.experts("fp8", 1, 16, 8, 7168), 0, 0.42, reason=DECODING),
    Row("experts-fp8-32", "experts", lambda: weights.experts("fp8", 32, 16, 8, 7168), 0, 0.52, reason=WIDENING),
    Row("experts-mxfp4-1", "experts", lambda: weights.experts("mxfp4", 1, 48, 6, 4096), 0, 0.25, reason=WIDENING),
    Row(
        "experts-mxfp4-fast",
        "experts",
        lambda: weights.experts("mxfp4", 1, 48, 6, 4096, "fast"),
        0,
        0.45,
        reason=REPACKED,
    ),
    Row("experts-mxfp4-64", "experts", lambda: weights.experts("mxfp4", 64, 48, 6, 4096), 0, 0.45, reason=WIDENING),
    Row("grad-experts", "experts_backward", lambda: weights.experts_backward("mxfp4", 64, 8, 4, 4096)),
    Row("hyper-connection-1", "hyper_connection", lambda: weights.hyper_connection(1)),
    Row("hyper-connection-8", "hyper_connection", lambda: weights.hyper_connection(8)),
    Row("hyper-connection-256", "hyper_connection", lambda: weights.hyper_connection(256), reason=TILE),
    Row("mla-process-1", "npu_mla_process", lambda: mindie.mla_process(1), 0, 0, 2.0),
    Row("mla-process-16", "npu_mla_process", lambda: mindie.mla_process(16), 0, 0, 2.0),
    Row("sampler-top-k", "apply_top_k_top_p_custom", lambda: mindie.top_k_top_p(8, 50), 0, 0, 2.0),
    Row("sampler-top-p", "apply_top_k_top_p_custom", lambda: mindie.top_k_top_p(8, None), 0, 0, 2.0),
    Row("indexer-8k", "npu_lightning_indexer", lambda: deepseek.indexer(1, 1, 8192), 1, 0.70, 1.4, reason=TILE),
    Row("indexer-64k", "npu_lightning_indexer", lambda: deepseek.indexer(4, 1, 65536), 1, 0.78, 2.2),
    Row("indexer-4-heads", "npu_lightning_indexer", lambda: deepseek.indexer(1, 1, 8192, heads=4), 0, 0.35),
    Row("indexer-prefill", "npu_lightning_indexer", lambda: deepseek.indexer(1, 256, 8192), 1, 0.82, 1.45),
    Row("indexer-compressed", "lightning_indexer", lambda: deepseek.compressed_indexer(256, 4096), 1),
    Row("indexer-grad", "lightning_indexer_grad", lambda: deepseek.indexer_grad(128, 8192), 1 / 3, 0.65, 1.3),
    Row("window-decode", "sliding_window_attention", lambda: deepseek.window(32, 1, 4000), 1, 0.68, 1.5),
    Row(
        "window-8-heads", "sliding_window_attention", lambda: deepseek.window(1, 1, 4000, heads=8), 0, 0.25, reason=CALL
    ),
    Row("window-prefill", "sliding_window_attention", lambda: deepseek.window(1, 1024, 4000), 1, 0.78, 1.4),
    Row("sparse-window-decode", "sparse_window_attention", lambda: deepseek.sparse_window(32, 1, 4000), 0.5, 0.75),
    Row("sparse-window-prefill", "sparse_window_attention", lambda: deepseek.sparse_window(1, 256, 16384), 0.5, 0.75),
    Row(
        "sparse-flash",
        "npu_sparse_flash_attention",
        lambda: deepseek.sparse_flash(4, 32768),
        9 / 17,
        0.78,
        1.2,
        reason=TILE,
    ),
    Row("sparse-flash-8-heads", "npu_sparse_flash_attention", lambda: deepseek.sparse_flash(1, 8192, 8), 0, 0.60, 3.0),
    Row("int8-indexer", "lightning_indexer", lambda: caches.indexer(4, 65536, torch.int8), 0, 1.0),
    Row("fp8-indexer", "lightning_indexer", lambda: caches.indexer(4, 65536, caches.E4M3), 1, 0.76),
    Row("fp8-cold-indexer-8-heads", "lightning_indexer", lambda: caches.indexer(16, 65536, caches.E4M3, heads=8)),
    Row("int8-cold-indexer-8-heads", "lightning_indexer", lambda: caches.indexer(16, 65536, torch.int8, heads=8)),
    Row("bf16-cold-indexer-8-heads", "npu_lightning_indexer", lambda: deepseek.indexer(16, 1, 65536, heads=8)),
    Row("fp8-flash", "npu_sparse_flash_attention", lambda: caches.sparse_flash(4, 32768, 128), 0, 0.76, reason=TILE),
    Row("fp8-cold-flash-8-heads", "npu_sparse_flash_attention", lambda: caches.sparse_flash(16, 32768, 8, lists=16)),
    Row(
        "bf16-cold-flash-8-heads",
        "npu_sparse_flash_attention",
        lambda: caches.sparse_flash(16, 32768, 8, 16, is_fp8=False),
    ),
    Row("fp8-v4", "sparse_flash_mla", lambda: caches.sparse_mla(32, 4096), 0, 0.72),
    Row("fp8-write", "norm_rope_cache", lambda: caches.write(4096), 0, 0, 4.0, reason=ROUNDING),
    Row("rms-norm", "npu_rms_norm", lambda: caches.rms_norm(1024, 7168), 0, 0, 2.0, reason=MEMORY),
    Row("rotary", "npu_rotary_mul", lambda: caches.rotary(512, 128), reason=ROUNDING),
    Row("compressor", "compressor", lambda: caches.compressor(512), 1, reason=TILE),
    Row(
        "attention-causal",
        "attention",
        lambda: diffusion.attention(1, 16, 4, 2048, 128, "causal"),
        0.5,
        0.76,
        1.2,
        reason=TILE,
    ),
    Row("attention-padding", "attention", lambda: diffusion.attention(4, 8, 8, 512, 64, "padding"), 0.5, 0.60, 1.5),
    Row(
        "attention-bias",
        "attention",
        lambda: diffusion.attention(2, 8, 8, 1024, 64, "bias"),
        0.5,
        0.68,
        1.15,
        reason=TILE,
    ),
    Row("laser", "la", lambda: diffusion.laser(4, 4096), 0.5, 0.84, 1.05, reason=TILE),
    Row(
        "laser-decode",
        "la",
        lambda: diffusion.short_laser(1, 32, 1, 4096, 128, key_heads=8),
        0,
        0.40,
        2.5,
        reason=MEMORY,
    ),
    Row(
        "laser-decode-f32",
        "la",
        lambda: diffusion.short_laser(1, 16, 1, 1500, 64, 16, torch.float32),
        0,
        0.10,
        reason=MEMORY,
    ),
    Row(
        "laser-temporal",
        "la",
        lambda: diffusion.short_laser(512, 8, 16, 16, 40, key_heads=8),
        0.5,
        0.22,
        2.2,
        reason=SHORT,
    ),
    Row("block-sparse", "block_sparse_attention", lambda: diffusion.block_sparse(4, 64, 13), 0.5, 0.80, 1.6),
    Row("block-sparse-ada", "ada_block_sparse_attention", lambda: diffusion.ada_block_sparse(4, 64, 13), 0.5, 0.8, 1.6),
    Row("block-sparse-rain", "rainfusionattention", lambda: diffusion.rain(4, 64, 13), 0.5, 0.80, 1.6),
    Row("estimate", "sparse_block_estimate", lambda: diffusion.estimate(4, 128), 1, 0.80, 1.0, reason=TILE),
    Row("grad-flash", "npu_sparse_flash_attention_grad", lambda: training.sparse_flash(32, 8192, 64), 0.4, 0.68, 1.6),
    Row("grad-v4", "sparse_flash_mla_grad", lambda: training.sparse_mla(64, 8192, 64), 0.4),
    Row("grad-blocks", "npu_block_sparse_attention_backward", lambda: training.block_sparse(2, 64, 13), 0.4, 0.75, 1.5),
    Row("grad-dense", "attention_backward", lambda: training.dense(8, 2048), 0.4, reason=TILE),
    Row(
        "loss-sparse",
        "npu_sparse_lightning_indexer_grad_kl_loss",
        lambda: training.sparse_loss(64, 8192, 64),
        0.73,
        0.7,
        2.2,
    ),
    Row("loss-dense", "npu_dense_lightning_indexer_grad_kl_loss", lambda: training.dense_loss(512, 128), 2 / 3),
    Row("hstu-forward", "hstu_attention", lambda: hstu.attention(HISTORIES, heads=8, dim=64), 0.5, 0.68, 1.45),
    Row(
        "hstu-backward",
        "hstu_attention_backward",
        lambda: hstu.attention(HISTORIES, heads=8, dim=64, backward=True),
        0.4,
        0.70,
        1.4,
    ),
    Row(
        "hstu-short", "hstu_attention", lambda: hstu.short_attention(256, 100, heads=4, dim=64), 0.5, 0.33, reason=SHORT
    ),
    Row("adaln-image", "adaln", lambda: diffusion.adaln(1, 1024, 3072), 0, 0.12, 2.3, reason=ROUNDING),
    Row("adaln-video", "adaln", lambda: diffusion.adaln(1, 8192, 5120), 0, 0.30, 2.5, reason=MEMORY),
    Row("adaln-v2", "adaln_v2", lambda: diffusion.adaln_v2(1024, 3072), reason=ROUNDING),
    Row("layernorm", "layernorm", lambda: diffusion.layernorm(1024, 3072), 0, 0.15, 1.5, reason=ROUNDING),
    Row("layernorm-narrow", "layernorm", lambda: diffusion.layernorm(32768, 64), 0, 0.18, 2.0, reason=ROUNDING),
    Row("layernorm-one-row", "layernorm", lambda: diffusion.layernorm(1, 4096), 0, 0.08, 0.7, reason=CALL),
    Row("laser-preprocess", "la_preprocess", lambda: diffusion.laser_preprocess(8, 4250), reason=STRIDES),
]
