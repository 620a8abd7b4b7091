"""The benchmark's rows: model-sized workloads, each with the best PyTorch forms found for it."""

from collections.abc import Callable
from dataclasses import dataclass

from workloads import deepseek, diffusion, hstu
from workloads.common import Workload

__all__ = ["ROWS", "Row", "Workload", "deepseek", "diffusion", "hstu"]


@dataclass
class Row:
    name: str
    operator: str
    make: Callable[[], Workload]
    # What we aim for on AVX2: the share of the limit, and the speed-up over the best PyTorch form.
    target_share: float = 0.0
    target_speedup: float = 1.0


HISTORIES = [1024, 700, 512, 480, 300, 256, 200, 130, 128, 97, 64, 50, 33, 20, 7, 2]

ROWS = [
    Row("indexer-8k", "npu_lightning_indexer", lambda: deepseek.indexer(1, 1, 8192), 0.70, 1.4),
    Row("indexer-64k", "npu_lightning_indexer", lambda: deepseek.indexer(4, 1, 65536), 0.78, 2.2),
    Row("indexer-prefill", "npu_lightning_indexer", lambda: deepseek.indexer(1, 256, 8192), 0.82, 1.45),
    Row("indexer-compressed", "lightning_indexer", lambda: deepseek.compressed_indexer(256, 4096)),
    Row("indexer-grad", "lightning_indexer_grad", lambda: deepseek.indexer_grad(128, 8192), 0.65, 1.3),
    Row("window-decode", "sliding_window_attention", lambda: deepseek.window(32, 1, 4000), 0.68, 1.5),
    Row("window-prefill", "sliding_window_attention", lambda: deepseek.window(1, 1024, 4000), 0.78, 1.4),
    Row("sparse-window-decode", "sparse_window_attention", lambda: deepseek.sparse_window(32, 1, 4000), 0.75),
    Row("sparse-window-prefill", "sparse_window_attention", lambda: deepseek.sparse_window(1, 256, 16384), 0.75),
    Row("sparse-flash", "npu_sparse_flash_attention", lambda: deepseek.sparse_flash(4, 32768), 0.78, 1.2),
    Row("laser", "la", lambda: diffusion.laser(4, 4096), 0.84, 1.05),
    Row("block-sparse", "block_sparse_attention", lambda: diffusion.block_sparse(4, 64, 13), 0.80, 1.6),
    Row("block-sparse-ada", "ada_block_sparse_attention", lambda: diffusion.ada_block_sparse(4, 64, 13), 0.80, 1.6),
    Row("block-sparse-rain", "rainfusionattention", lambda: diffusion.rain(4, 64, 13), 0.80, 1.6),
    Row("estimate", "sparse_block_estimate", lambda: diffusion.estimate(4, 128), 0.80, 1.0),
    Row("hstu-forward", "hstu_attention", lambda: hstu.attention(HISTORIES, heads=8, dim=64), 0.68, 1.45),
    Row(
        "hstu-backward",
        "hstu_attention_backward",
        lambda: hstu.attention(HISTORIES, heads=8, dim=64, backward=True),
        0.70,
        1.4,
    ),
    Row("adaln-image", "adaln", lambda: diffusion.adaln(1, 1024, 3072), 0.12, 2.3),
    Row("adaln-video", "adaln", lambda: diffusion.adaln(1, 8192, 5120), 0.30, 2.5),
    Row("adaln-v2", "adaln_v2", lambda: diffusion.adaln_v2(1024, 3072)),
    Row("layernorm", "layernorm", lambda: diffusion.layernorm(1024, 3072), 0.15, 1.5),
    Row("laser-preprocess", "la_preprocess", lambda: diffusion.laser_preprocess(8, 4250)),
]
