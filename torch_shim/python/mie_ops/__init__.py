"""Fused operators for DeepSeek sparse attention, video diffusion and HSTU.

Importing this package registers them as `torch.ops.mie_ops`. The functions here wrap those under the signatures of the
libraries that users come from.
"""

import importlib
from typing import TYPE_CHECKING

from mie_ops import _library, _registration, compat
from mie_ops._accelerate import Acceleration, accelerate
from mie_ops._attention import attention
from mie_ops._caches import compressor, norm_rope_cache, npu_rms_norm, npu_rotary_mul
from mie_ops._deepseek import (
    npu_lightning_indexer,
    npu_sparse_flash_attention,
    sliding_window_attention,
    sparse_flash_mla,
    sparse_window_attention,
)
from mie_ops._diffusion import (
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
from mie_ops._hstu import hstu_attention, hstu_attention_backward
from mie_ops._library import cmake_prefix_path, cpu_isa
from mie_ops._precision import get_precision, set_precision
from mie_ops._quantised import npu_kv_quant_sparse_flash_attention, npu_quant_lightning_indexer
from mie_ops._training import (
    npu_block_sparse_attention_backward,
    npu_dense_lightning_indexer_grad_kl_loss,
    npu_sparse_flash_attention_grad,
    npu_sparse_lightning_indexer_grad_kl_loss,
    sparse_flash_mla_grad,
)

__all__ = [
    "Acceleration",
    "accelerate",
    "ada_block_sparse_attention",
    "adaln",
    "adaln_v2",
    "attention",
    "block_sparse_attention",
    "cmake_prefix_path",
    "compat",
    "compressor",
    "cpu_isa",
    "get_precision",
    "hstu_attention",
    "hstu_attention_backward",
    "laser_attention",
    "laser_attention_preprocess",
    "layernorm",
    "norm_rope_cache",
    "npu_block_sparse_attention_backward",
    "npu_dense_lightning_indexer_grad_kl_loss",
    "npu_kv_quant_sparse_flash_attention",
    "npu_lightning_indexer",
    "npu_quant_lightning_indexer",
    "npu_rms_norm",
    "npu_rotary_mul",
    "npu_sparse_flash_attention",
    "npu_sparse_flash_attention_grad",
    "npu_sparse_lightning_indexer_grad_kl_loss",
    "rain_fusion_attention",
    "set_precision",
    "sliding_window_attention",
    "sparse_block_estimate",
    "sparse_flash_mla",
    "sparse_flash_mla_grad",
    "sparse_window_attention",
]
__version__: str = _library.version()

if _library.register_operators():
    _registration.register()

if TYPE_CHECKING:
    from mie_ops import distributed as distributed
    from mie_ops import integrations as integrations
else:

    def __getattr__(name: str) -> object:
        if name in ("distributed", "integrations"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
