"""Fused operators for DeepSeek sparse attention, video diffusion, HSTU and quantised weights.

Importing this package registers them as `torch.ops.mie_ops`. The functions here wrap those, under plain names and
under the signatures of the libraries that users come from.
"""

import importlib
from typing import TYPE_CHECKING

from mie_ops import compat, torchair
from mie_ops._functions.adaptive import adaptive_attention
from mie_ops._functions.attention import attention, sparse_attention, sparse_window_attention, window_attention
from mie_ops._functions.cache import compressor, norm_rope_cache, write_cache
from mie_ops._functions.hstu import hstu_attention, hstu_attention_backward
from mie_ops._functions.hyper_connection import hyper_connection
from mie_ops._functions.indexer import indexer_loss, lightning_indexer
from mie_ops._functions.norm import rms_norm, rope
from mie_ops._functions.weights import experts, experts_backward, linear
from mie_ops._torch import library as _library
from mie_ops._torch import registration as _registration
from mie_ops._torch.accelerate import Acceleration, accelerate
from mie_ops._torch.library import cmake_prefix_path, cpu_isa
from mie_ops._torch.precision import get_precision, set_precision
from mie_ops.compat.cann import sparse_flash_mla, sparse_flash_mla_grad
from mie_ops.compat.mindiesd import (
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
from mie_ops.compat.mindspeed import npu_lightning_indexer
from mie_ops.compat.pypto import sliding_window_attention
from mie_ops.compat.torch_npu import (
    npu_kv_quant_sparse_flash_attention,
    npu_quant_lightning_indexer,
    npu_rms_norm,
    npu_rotary_mul,
    npu_sparse_flash_attention,
)
from mie_ops.compat.torch_npu_training import (
    npu_block_sparse_attention_backward,
    npu_dense_lightning_indexer_grad_kl_loss,
    npu_sparse_flash_attention_grad,
    npu_sparse_lightning_indexer_grad_kl_loss,
)

__all__ = [
    "Acceleration",
    "accelerate",
    "ada_block_sparse_attention",
    "adaln",
    "adaln_v2",
    "adaptive_attention",
    "attention",
    "block_sparse_attention",
    "cmake_prefix_path",
    "compat",
    "compressor",
    "cpu_isa",
    "experts",
    "experts_backward",
    "get_precision",
    "hstu_attention",
    "hstu_attention_backward",
    "hyper_connection",
    "indexer_loss",
    "laser_attention",
    "laser_attention_preprocess",
    "layernorm",
    "lightning_indexer",
    "linear",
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
    "rms_norm",
    "rope",
    "set_precision",
    "sliding_window_attention",
    "sparse_attention",
    "sparse_block_estimate",
    "sparse_flash_mla",
    "sparse_flash_mla_grad",
    "sparse_window_attention",
    "window_attention",
    "write_cache",
]
__version__: str = _library.version()

if _library.register_operators():
    _registration.register()
    torchair.register_converters()

if TYPE_CHECKING:
    from mie_ops import distributed as distributed
    from mie_ops import integrations as integrations
else:

    def __getattr__(name: str) -> object:
        if name in ("distributed", "integrations"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
